"""`plan`: from a budget and some data to a study's grid file, with its price."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from cs_scaling.config.data import BYTES, CHEAP_EPOCHS, DataConfig
from cs_scaling.config.design import LadderDesign, Target
from cs_scaling.config.devices import device_in, parse_budget
from cs_scaling.config.execution import ExecutionConfig
from cs_scaling.config.models import model_kinds
from cs_scaling.config.problems import explain, refusal
from cs_scaling.data import paths, peek_corpus
from cs_scaling.errors import InputError, did_you_mean
from cs_scaling.io.files import location, typed_path
from cs_scaling.io.units import format_count, format_duration, format_flops
from cs_scaling.io.yaml_file import parse_yaml
from cs_scaling.laws.ensemble import expected_margins
from cs_scaling.laws.prior import tininess
from cs_scaling.store import DEFAULT_ROOT, Store
from cs_scaling.study import checks
from cs_scaling.study.grid_writing import save_grid
from cs_scaling.study.ladders import LEAST_REACH, SOUND, THIN, Ladder, LadderSearch, guess_params, nearest_power_of_two
from cs_scaling.study.pacing import Pace, choose_pace, devices_to_finish, lateness
from cs_scaling.study.planned_grid import MOST_CPU_FLOPS, planned_grid_text
from cs_scaling.study.pricing import Price, price
from cs_scaling.study.recipe import MUON_WSD, best_batch
from cs_scaling.sweep.grid import load_grid
from cs_scaling.sweep.hardware import NODE_DEVICES, find_hardware
from cs_scaling.sweep.plugins import import_plugin
from cs_scaling.train.layout import HEADROOM
from cs_scaling.train.memory import STATE_BYTES

USUAL_SHARE, LARGEST_SHARE = 0.05, 0.25
"""Of the budget, what a study costs by default: the first, or up to the second where that buys too small a ladder."""
SMALL_STUDY_FLOPS = 2.5e12
BYTES_PER_TOKEN = 4
FIRST_SHARE = 1 / 9
"""Of what may be spent, for a study that can stop early: two more rounds then use the rest."""
_PRICINGS = 8


@dataclass(frozen=True)
class PlannedStudy:
    """What `plan` wrote, and what sweeping it will cost from an empty store.

    `expected_margins` are the least half-widths of the forecast's 90% range, as shares of the loss, from runs that are
    very smooth and from runs that are ordinary. `notes` say all this in words.
    """

    grid: Path
    budget: float
    runs: int
    flops_study: float
    seconds: float
    reach: float
    expected_margins: tuple[float, float]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]

    def __repr__(self) -> str:
        return "\n".join([*self.notes, *(f"warning: {warning}" for warning in self.warnings)])


def plan(
    budget: float | str,
    path: str | os.PathLike[str],
    *,
    data: str | os.PathLike[str] | None = None,
    tokenizer: str | None = None,
    vocab_size: int | None = None,
    model: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    plugins: Sequence[str | os.PathLike[str]] = (),
    device: str | None = None,
    devices: int | None = None,
    days: float | None = None,
    spend: float | str | None = None,
    margin: float | str | None = None,
    out: str | os.PathLike[str] = DEFAULT_ROOT,
) -> PlannedStudy:
    """Write the grid file of a study for a big run of `budget`, in FLOPs or as "2000 H100-hours", and price it.

    `data` is text or token files; by default, Python's standard library. The study costs at most `spend`; with a
    `margin`, such as "3%", it starts small, and stops once its range is that narrow. `days` is how long the big run may
    take. `model` is the kind of one of `plugins`, a config.json whose family is scaled down, or a mapping such as
    {"num_experts": 8}. Nothing is tokenized or trained, and nothing is written under `out`.
    """
    flops, store, file = parse_budget(budget), Store(out), typed_path(path)
    usual = max(USUAL_SHARE * flops, min(LARGEST_SHARE * flops, SMALL_STUDY_FLOPS))
    allowed = usual if spend is None else parse_budget(spend, "--spend")
    target = _checked(
        Target, {"budget": flops, "days": days} | ({"margin": margin, "spend": allowed} if margin else {})
    )
    execution = _execution(target, device or device_in(budget), devices)
    source = _data_source(data, tokenizer, vocab_size, flops)
    facts = peek_corpus(data_config := _checked(DataConfig, source), store.data)
    params = guess_params(flops)
    search = LadderSearch(MUON_WSD, facts.vocab_size, _context_for(params))
    modules = [str(typed_path(each).absolute()) if str(each).endswith(".py") else str(each) for each in plugins]
    for module in modules:
        import_plugin(module, Path.cwd())
    fields, aim = _model_fields(model), allowed / 1.01  # whole steps move each run's cost a little
    if target.margin:  # a first ladder, to which the sweep adds what the margin needs
        aim = min(aim, max(FIRST_SHARE * aim, 1.05 * search.cheapest(SOUND).flops))
    for _ in range(_PRICINGS):  # the search counts our transformer's FLOPs, and another model's may be more
        if (ladder := search.best(flops, aim)) is None:
            raise InputError(_too_little(search, flops, allowed, spend is not None))
        body = planned_grid_text(target, source, fields, modules, search, ladder, execution, allowed)
        cost = price(load_grid({"name": file.stem, **parse_yaml(body, str(file)).value}), store)
        if cost.flops_shared <= allowed:
            break
        aim = ladder.flops * allowed / cost.flops_shared / 1.01
    else:
        raise InputError(f"No ladder of this model was found within {format_flops(allowed)} FLOPs. Raise --spend.")
    top = max(cost.plan.runs, key=lambda run: run.info.flops)
    largest, held = top.info.flops, params * top.number("params_total") / top.number("params")
    expected = expected_margins(flops / largest, tininess(max(ladder.design.params)))
    hardware, tokens = cost.plan.hardware, flops / (6 * params)
    pace = choose_pace(target, cost.plan.execution, hardware, held, tokens, best_batch(tokens), search.seq_len)
    notes = tuple(_notes(target, ladder.design, cost, flops / largest, expected, params, pace))
    unique = facts.epoch_tokens or checks.text_bytes(data_config) / (1 if facts.vocab_size <= 257 else BYTES_PER_TOKEN)
    warnings = [*facts.warnings, *_warnings(search, ladder, tokens, unique, cost, target)]
    warnings += lateness(target, hardware, pace)
    if hardware.platform != "cpu" and STATE_BYTES * held > HEADROOM * hardware.memory_bytes * pace.devices:
        warnings.append(
            f"The big run will not fit in the memory of {hardware.counted(pace.devices)}. Give more --devices."
        )
    save_grid(file, "".join(f"# {note}\n" for note in notes[:3]) + body)
    seconds = cost.time.seconds if cost.time else 0.0
    runs = len(cost.plan.runs)
    return PlannedStudy(file, flops, runs, cost.flops_shared, seconds, flops / largest, expected, notes, (*warnings,))


def _checked(kind: Any, given: dict[str, Any]) -> Any:
    try:
        return TypeAdapter(kind).validate_python(given, context={"folder": Path.cwd()})
    except ValueError as error:
        raise refusal([problem.at("") for problem in explain(error, ExecutionConfig, {})]) from None


def _execution(target: Target, device: str | None, devices: int | None) -> ExecutionConfig:
    """Without a number of devices, a deadline decides it. More GPUs than a node has are reached through Slurm."""
    named = None if device is None or device.lower() == "cpu" else device
    given = {"device": named, "devices": devices, "platform": "cpu" if device and not named else None}
    execution: ExecutionConfig = _checked(ExecutionConfig, given)
    hardware = find_hardware(execution, dry_run=True)
    if named and target.days and not devices:
        execution = execution.replace(devices=devices_to_finish(target.budget, target.days, hardware))
    on_a_cluster = named and hardware.platform == "gpu" and (execution.devices or 0) > NODE_DEVICES
    return execution.replace(executor="slurm") if on_a_cluster else execution


def _model_fields(model: str | os.PathLike[str] | Mapping[str, Any] | None) -> dict[str, Any]:
    """The grid's `model`."""
    if model is None or isinstance(model, Mapping):
        return dict(model or {})
    if (name := str(model)) in model_kinds.classes:
        return {"kind": name}
    if name.lstrip().startswith("{"):
        return dict(parse_yaml(name, "--model").value)
    if not typed_path(name).exists():
        hint = did_you_mean(name, model_kinds.classes)
        raise InputError(f"--model {name}: no config.json, and no kind of model. Name its file with --plugin. {hint}")
    return {"config": str(typed_path(name).absolute())}


def _data_source(
    data: str | os.PathLike[str] | None, tokenizer: str | None, vocab_size: int | None, flops: float
) -> dict[str, Any]:
    """The grid's `data`. Text gets a vocabulary that suits the big run; token files come with their own."""
    source: dict[str, Any] = {"kind": "python_source"}
    if data is not None:
        pattern = str(location(data).absolute())
        source = {"kind": "tokens" if paths.holds_tokens(pattern) else "text", "path": pattern}
    if tokenizer and tokenizer not in (BYTES, "bpe") and location(tokenizer).exists():
        tokenizer = str(location(tokenizer).absolute())
    if source["kind"] == "tokens":
        return source | {name: value for name, value in [("tokenizer", tokenizer), ("vocab_size", vocab_size)] if value}
    if vocab_size and tokenizer not in (None, "bpe"):
        raise InputError(f"The tokenizer {tokenizer} has its own vocabulary; remove --vocab-size, or --tokenizer.")
    suited = _vocab_size_for(flops)
    if tokenizer == "bpe" or (tokenizer is None and (vocab_size or suited >= 1024)):
        return source | {"tokenizer": {"kind": "bpe", "vocab_size": vocab_size or max(512, suited)}}
    return source | {"tokenizer": tokenizer or BYTES}


def _vocab_size_for(flops: float) -> int:
    """The usual 32,768 at 2B parameters, growing more slowly than the model. Up to 65,536, an id fits 16 bits."""
    return min(65536, nearest_power_of_two(32768 * (guess_params(flops) / 2e9) ** 0.45))


def _context_for(params: float) -> int:
    """From 64 tokens for the smallest models to the usual 2,048, and 4,096 from 10B parameters on."""
    return 4096 if params > 1e10 else min(2048, max(64, nearest_power_of_two(64 * (params / 1.5e5) ** 0.45)))


def _too_little(search: LadderSearch, flops: float, allowed: float, has_spend: bool) -> str:
    least = search.cheapest(THIN)
    cost = 1.1 * least.flops
    has_spend = has_spend or cost > SMALL_STUDY_FLOPS  # by default, so much is spent only on a far larger budget
    budget = max(1.1 * LEAST_REACH * least.most_flops, 0 if has_spend else cost / LARGEST_SHARE)
    cures = [f"--budget {format_flops(budget, 2)} or more"] if flops < budget else []
    cures += [f"--spend {format_flops(cost, 2)} or more"] if has_spend and allowed < cost else []
    smaller = ", or use a smaller vocabulary, such as --tokenizer bytes" if search.vocab_size > 512 else ""
    return (
        f"{format_flops(allowed)} FLOPs buy no study for a big run of {format_flops(flops)}: the smallest that gives "
        f"a forecast costs {format_flops(least.flops, 2)}. Give {' and '.join(cures) or 'a larger --spend'}{smaller}."
    )


def _notes(
    target: Target,
    design: LadderDesign,
    cost: Price,
    reach: float,
    margin: tuple[float, float],
    params: float,
    pace: Pace,
) -> Iterator[str]:
    sizes = f"{len(design.params)} sizes, from {format_count(design.params[0])} to {format_count(design.params[-1])}"
    yield f"A study for a big run of {format_flops(target.budget)} FLOPs: {len(cost.plan.runs)} runs of {sizes}."
    share = cost.flops_shared / target.budget
    yield f"It costs {format_flops(cost.flops_shared)} FLOPs, which is {100 * share:.2g}% of the big run."
    yield (
        f"The forecast will reach {reach:,.0f} times its largest run. Expect a 90% range of ±{margin[0]:.1%} "
        f"to ±{margin[1]:.1%} of the loss; a thin or noisy ladder's can be several times that."
    )
    if target.margin and target.spend:
        yield (
            f"The sweep then adds runs until that is ±{target.margin:.1%}, or it has cost {format_flops(target.spend)}."
        )
    if cost.time:
        yield f"The study takes {cost.time}. That rests on {cost.time.basis}."
    yield (
        f"At a guess, the big run has {format_count(float(f'{params:.2g}'))} parameters, and takes "
        f"{format_duration(pace.seconds)} on {cost.plan.hardware.counted(pace.devices)}."
    )


def _warnings(
    search: LadderSearch, ladder: Ladder, tokens: float, unique: float, cost: Price, target: Target
) -> Iterator[str]:
    if ladder.is_thin:
        sound = format_flops(1.1 * search.cheapest(SOUND).flops, 2)
        yield f"This ladder is thin, so its range will be wide. A sound one takes --spend {sound}, and a larger budget."
    if math.isinf(unique):
        yield (
            f"The big run needs about {format_count(tokens)} tokens. How many the compressed data holds is known once "
            "the sweep has tokenized it; the forecast then allows for any repeats."
        )
    elif (epochs := tokens / unique) > CHEAP_EPOCHS:
        yield (
            f"The data has about {format_count(unique)} tokens, so the big run would repeat it for {epochs:,.0f} "
            f"epochs. The forecast allows for that, but past {CHEAP_EPOCHS} epochs repeats are worth ever less: "
            f"give --data at least {format_count(tokens / CHEAP_EPOCHS)} tokens."
        )
    elif epochs > 1:
        yield f"The big run would repeat its data, for about {epochs:.1f} epochs. The forecast allows for that."
    if cost.memory_bytes > cost.plan.hardware.memory_bytes:
        yield "The largest rung may not fit in its devices' memory. Give more --devices."
    if cost.plan.hardware.platform == "tpu" and cost.plan.hardware.count > NODE_DEVICES:
        yield "A slice of several hosts also needs execution.distributed and devices_per_run; see docs/clusters.md."
    if cost.plan.hardware.platform == "cpu" and target.budget > MOST_CPU_FLOPS:
        yield "This is priced for a CPU. To plan for other hardware, give --device, such as H100, and --devices."
