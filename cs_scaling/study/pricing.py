"""What a grid would cost, before anything is spent."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cs_scaling.config.key_paths import look_up
from cs_scaling.config.partitioned import Partitioned
from cs_scaling.config.training import TrainingConfig
from cs_scaling.io.units import format_bytes
from cs_scaling.runner import Runner
from cs_scaling.store import Plan, PlannedRun, Store, SweepStatus, flops_to_finish
from cs_scaling.study import checks
from cs_scaling.study.compiling import Compilation, compile_run
from cs_scaling.study.study import Study
from cs_scaling.study.timing import Time, estimate_time
from cs_scaling.sweep.grid import Grid
from cs_scaling.train.runner import TrainingRunner

MOST_RECIPES = 100
"""How many different optimizers, and sources of data, are looked into."""


@dataclass(frozen=True)
class Price:
    plan: Plan
    status: SweepStatus
    flops_requested: float
    """Of every run, each trained alone."""
    flops_shared: float
    """Of every run, with common steps trained once. `status.flops_left` is the same, less what the store holds."""
    flops_cap: float | None
    """Where tuning or a margin may add runs, the most that the sweep can then cost."""
    time: Time | None
    memory_bytes: float
    """Of the largest run, on each of its devices."""
    disk_bytes: float
    """Weights and forks at their most, which is before the keep policy applies."""
    disk_kept_bytes: float
    obstacles: tuple[str, ...]
    """What prevents more sharing."""
    routings: tuple[str, ...]
    warnings: tuple[str, ...]
    compilation: Compilation | None = None


def price(grid: Grid, store: Store) -> Price:
    """Price the grid without writing anything. Of a tuned sweep, this is the rounds that can be foreseen."""
    study = Study(grid, store, dry_run=True)
    status, plan, runner = study.catch_up(), study.plan, study.runner
    weak = () if grid.file.forecast else checks.weak_design(plan.runs)
    caps = [
        grid.file.tune.max_flops if grid.file.tune and study.is_tuning else None,
        plan.target.spend if plan.target else None,
    ]
    return Price(
        plan,
        status,
        sum(run.info.flops for run in plan.runs),
        flops_to_finish(plan.runs, {}),
        max(filter(None, caps), default=None) if study.may_grow else None,
        estimate_time(plan, status, store),
        max(run.info.memory_bytes for run in plan.runs),
        *_disk(plan),
        obstacles=tuple(dict.fromkeys(_obstacles(grid, plan.runs, runner))),
        routings=tuple(dict.fromkeys(_routings(plan.runs, runner))),
        warnings=(*plan.warnings, *weak, *_unprepared_repeats(plan.runs, runner), *store.warnings),
    )


def with_compilation(price: Price, store: Store) -> Price:
    """The price with what the compiler makes of the run that is planned to need the most memory."""
    largest = max(price.plan.runs, key=lambda run: (run.info.memory_bytes, run.info.flops))
    found, usable = compile_run(price.plan, largest, store.data), price.plan.hardware.memory_bytes
    warnings = price.warnings
    if found.memory_bytes > usable:
        warnings += (
            f"Compiled, the run {found.run_id} needs {format_bytes(found.memory_bytes)} on each device, which has "
            f"{format_bytes(usable)}. It will try smaller micro-batches and remat; failing that, give it more devices.",
        )
    return replace(price, compilation=found, warnings=warnings)


def _disk(plan: Plan) -> tuple[float, float]:
    runs, keep = {run.info.run_id: run.info for run in plan.runs}.values(), plan.execution.keep
    forks = {(run.trunk_id, run.fork_step): run.snapshot_bytes for run in runs if run.trunk_id and run.fork_step}
    largest = max(run.flops for run in runs)
    weights = {
        "all": sum(run.output_bytes for run in runs),
        "largest": sum(run.output_bytes for run in runs if run.flops == largest),
        "none": 0.0,
    }
    trunks = {"all": sum(forks.values()), "last": sum({at[0]: size for at, size in forks.items()}.values()), "none": 0}
    return weights["all"] + trunks["all"], weights[keep.weights] + trunks[keep.trunks]


def _one_of_each_optimizer(runs: Sequence[PlannedRun], runner: Runner[Any]) -> Iterator[Any]:
    """A config for each kind of model, optimizer, schedule and warmup."""
    chosen = {}
    for run in runs:
        optimizer = run.config["optimizer"]
        schedule = optimizer["lr_scheduler"] or {}
        key = [optimizer.get(name) for name in ("kind", "groups", "blend_frac")] + [bool(run.config.get("stages"))]
        key.append(look_up(run.config, ("model", "kind")))
        chosen[repr(key + [schedule.get(name) for name in ("kind", "warmup_frac", "decay_frac", "style")])] = run
    return (runner.config_type.model_validate(run.config) for run in list(chosen.values())[:MOST_RECIPES])


def _obstacles(grid: Grid, runs: Sequence[PlannedRun], runner: Runner[Any]) -> Iterator[str]:
    if not isinstance(runner, TrainingRunner) or len(runs) < 2:
        return
    by_size = defaultdict(list)
    for run in runs:
        by_size[run.number("params")].append(run)
    related = [run for some in by_size.values() if len({c.number("tokens") for c in some}) > 1 for run in some]
    if not related:
        yield "No shape is trained for two lengths, and only such runs can share steps."
        return
    found = [] if grid.file.execution.share else ["Sharing is turned off, by --no-share or execution.share."]
    found += [
        f"The rule for {name} gives each length its own value; with a rule in params alone they would share a trunk."
        for name, rule in grid.file.rules.items()
        if rule.tokens and rule.tokens.power
    ]
    for config in _one_of_each_optimizer(related, runner):
        staged = getattr(config, "stages", None) and "A stage table depends on the run's length."
        found += filter(None, [staged or config.optimizer.sharing_obstacle()])
    trunks = [run.info.trunk_id for run in related]
    if not found and len(set(trunks)) == len(trunks):
        found.append("The lengths of each shape differ in more than length, such as rate, batch or seed.")
    yield from found


def _routings(runs: Sequence[PlannedRun], runner: Runner[Any]) -> Iterator[str]:
    if isinstance(runner, TrainingRunner):
        for config in _one_of_each_optimizer(runs, runner):
            if isinstance(config.optimizer, Partitioned):
                table = config.optimizer.routing(runner.task_spec(config).infos)
                whose = f", for {config.model.kind}" if isinstance(config, TrainingConfig) else ""
                yield f"Routing under {config.optimizer.kind}{whose}:\n{table}"


def _unprepared_repeats(runs: Sequence[PlannedRun], runner: Runner[Any]) -> Iterator[str]:
    if issubclass(runner.config_type, TrainingConfig):
        unknown = sorted((c for c in runs if not c.number("epochs")), key=lambda run: run.number("tokens"))
        for run in list({repr(run.config["data"]): run for run in unknown}.values())[:MOST_RECIPES]:
            yield from checks.likely_repeats(runner.config_type.model_validate(run.config).data, run.number("tokens"))
