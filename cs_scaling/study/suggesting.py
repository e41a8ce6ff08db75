"""From a finished grid to the runs that are most worth adding."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cs_scaling.config.devices import parse_budget
from cs_scaling.errors import InputError
from cs_scaling.io.files import typed_path
from cs_scaling.io.units import counted
from cs_scaling.laws import forecast, load_runs
from cs_scaling.laws.allocation import Allocation
from cs_scaling.laws.display import as_html, as_text
from cs_scaling.laws.next_runs import ForecastVariance, choose_runs
from cs_scaling.store import DEFAULT_ROOT, PlannedRun, Store, flops_to_finish
from cs_scaling.store.status import runs_table
from cs_scaling.study.checks import CHEAP_EPOCHS
from cs_scaling.study.grid_writing import grid_text, save_grid
from cs_scaling.study.settings import LONGEST_WARMUP
from cs_scaling.study.shaping import model_of
from cs_scaling.study.study import Study
from cs_scaling.study.trends import LEAST_STEPS, SweepRecipe, learn_recipe, near_best, with_tokens
from cs_scaling.sweep.grid import Grid, GridSource, load_grid

MOST_LISTED = 2000
"""Past this many earlier runs, only the best-tuned are listed again, since a grid file's size is limited."""
SIZE_STEP, LENGTH_STEP = 1.4, 1.25
VARIANT = "suggested"


@dataclass(frozen=True, eq=False)
class Suggestion:
    """What `suggest` returns. `runs` are the new ones, and `flops` is their cost given the trunks in the store.

    `error_before` and `error_after` are the forecast's expected 90% error at `target`, as a share of the loss. They
    leave out the target run's own scatter, which no other run can shrink.
    """

    path: Path
    runs: pd.DataFrame
    flops: float
    target: Allocation
    error_before: float
    error_after: float
    warnings: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        target = {name: getattr(self.target, name) for name in ("flops", "params", "tokens", "loss")}
        return vars(self) | {"path": str(self.path), "runs": self.runs.to_dict("records"), "target": target}

    @property
    def headline(self) -> str:
        return (
            f"{counted(len(self.runs), 'more run')} for {self.flops:.3g} FLOPs should take the error of the forecast "
            f"at {self.target.flops:.3g} FLOPs from ±{self.error_before:.2%} to ±{self.error_after:.2%}."
        )

    def __repr__(self) -> str:
        return as_text(self.headline, self.runs, self.warnings)

    def _repr_html_(self) -> str:
        return as_html(self.headline, self.runs, self.warnings)


def suggest(
    grid: GridSource,
    budget: float | str,
    path: str | os.PathLike[str] | None = None,
    *,
    target: float | str | None = None,
    out: str | os.PathLike[str] = DEFAULT_ROOT,
    set: Mapping[str, object] | None = None,
    where: str | None = None,
) -> Suggestion:
    """Write the runs within `budget` FLOPs that most narrow the forecast at `target` FLOPs, as a grid file.

    The grid must have been swept under `out`. The new file also lists its finished runs, which the store already
    holds, so that the new table and report cover the whole study. The target is by default the grid's, or else ten
    times the larger of the budget and the largest run. The file is NAME-next.yaml beside the grid.
    """
    loaded, store, budget = load_grid(grid, set), Store(out), parse_budget(budget)
    study = Study(loaded, store, dry_run=True)
    status = study.catch_up()
    done = [each for each in status.runs if each.status == "done"]
    if not done:
        raise InputError(
            f"{loaded.source}: none of its runs is finished in {out}, and suggestions follow from results. "
            "Sweep it first, or give the --out and --set that it was swept with."
        )
    runs = load_runs(runs_table(done), where=where)
    planned = [done[index].run for index in runs.index]
    recipe, found = learn_recipe(runs, planned, study.plan.recipe), forecast(runs)
    usual = loaded.file.target.budget if loaded.file.target else 10 * max(budget, runs["flops"].max())
    aim = found.allocate(usual if target is None else target)

    best = [done[index].run for index in near_best(runs).index]
    configs = _candidates(recipe, best, aim, budget, follows_length=_follows_length(loaded))
    known = {run.info.run_id for run in study.plan.runs}
    candidates = [c for c in _described(study, configs) if c.info.run_id not in known and _is_sound(c, best, aim)]
    forks = {trunk: store.trunk(trunk).forks() for trunk in {c.info.trunk_id for c in candidates} if trunk}

    def cost(chosen: Sequence[int]) -> float:
        return flops_to_finish([candidates[index] for index in chosen], forks)

    sizes = np.reshape([(run.number("params"), run.number("tokens")) for run in candidates], (-1, 2))
    variance = ForecastVariance(found.ensemble, sizes, (aim.params, aim.tokens))
    choice = choose_runs(variance, len(candidates), cost, budget)
    if not choice.chosen:
        raise InputError(
            f"No run within {budget:.3g} FLOPs would narrow this forecast. The largest so far took "
            f"{runs['flops'].max():.3g}; give a budget of about that or more."
        )
    chosen = sorted((candidates[index] for index in choice.chosen), key=lambda run: run.info.flops)
    table = pd.DataFrame([run.info.columns | {"flops": run.info.flops} for run in chosen])
    warnings = [*recipe.warnings]
    if aim.nearly_as_good is None:
        warnings.append(
            "These runs cannot tell the effect of size from that of length, so the target and the errors are guesses. "
            "Train 3 sizes at 3 lengths first."
        )
    if unfinished := sum(each.result is None for each in status.runs):
        warnings.append(f"{unfinished} of the grid's runs are not finished, and are left out of the new grid.")
    result = Suggestion(
        loaded.folder / f"{loaded.file.name}-next.yaml" if path is None else typed_path(path),
        table[["params", "tokens", "flops", "lr", "batch_tokens"]],
        cost(choice.chosen),
        aim,
        math.expm1(choice.before),
        math.expm1(choice.after),
        tuple(warnings),
    )
    earlier = planned if len(planned) <= MOST_LISTED else best[-MOST_LISTED:]
    listed = [(run.variant or "earlier", run.config) for run in [*chosen, *earlier]]
    comments = [result.headline, f"The others are the finished runs of {loaded.file.name!r}, which its store holds."]
    carried = loaded.file.model_dump(mode="json", include={"target", "recipe"}, exclude_none=True)
    save_grid(result.path, grid_text(study.plan, listed, comments, **carried))
    return result


def _follows_length(grid: Grid) -> bool:
    return any(rule.tokens for rule in grid.file.rules.values())


def _candidates(
    recipe: SweepRecipe, best: Sequence[PlannedRun], aim: Allocation, budget: float, follows_length: bool
) -> Iterator[dict[str, Any]]:
    """Each known size at other lengths, and new sizes from half the smallest up to the target's."""
    by_model = defaultdict(list)
    for run in best:
        by_model[model_of(run.config["model"])].append(run)
    known = sorted(model.params(recipe.vocab_size) for model in by_model)
    models = dict.fromkeys(by_model)
    for size in [known[0] / 2, *_series(known[-1] * SIZE_STEP, aim.params, SIZE_STEP)]:
        try:
            models[recipe.model(size)] = None
        except ValueError:
            continue
    ratios = [run.number("tokens") / run.number("params") for run in best] + [aim.tokens / aim.params]
    for model in models:
        params, affordable = model.params(recipe.vocab_size), budget / recipe.flops_per_token(model)
        trunk = max((run.number("tokens") for run in by_model[model]), default=0)
        for tokens in _series(min(ratios) * params, min(2 * max(ratios) * params, affordable + trunk), LENGTH_STEP):
            gaps = [(abs(math.log(run.number("tokens") / tokens)), run) for run in reversed(by_model[model])]
            gap, like = min(gaps, key=lambda pair: pair[0], default=(math.inf, None))
            if gap < math.log(LENGTH_STEP) / 2:
                continue
            if like and not follows_length:  # a known run made longer or shorter shares its trunk
                yield with_tokens(like.config, tokens, int(like.number("batch_tokens")))
            else:
                yield recipe.run(model, tokens, least_steps=0)  # a cut batch would later pass for a trend


def _series(low: float, high: float, step: float) -> list[float]:
    """From `low` up to `high`, in steps that widen where there would be more than 16."""
    return np.geomspace(low, high, min(16, 2 + int(math.log(high / low, step)))).tolist() if low < high else []


def _described(study: Study, configs: Iterator[dict[str, Any]]) -> list[PlannedRun]:
    planned = {}
    for config in configs:
        try:
            info = study.runner.describe(study.runner.config_type.model_validate(config))
        except ValueError:
            continue
        planned[info.run_id] = PlannedRun(
            VARIANT, config, info if study.plan.execution.share else replace(info, fork_step=0)
        )
    return list(planned.values())


def _is_sound(run: PlannedRun, best: Sequence[PlannedRun], aim: Allocation) -> bool:
    """Whether a law could be trusted on this run as on the others: it is neither too short nor short of data."""
    return (
        run.info.flops <= aim.flops
        and run.info.steps >= min(LEAST_STEPS, *(other.info.steps for other in best))
        and run.number("warmup_steps") <= LONGEST_WARMUP * run.info.steps
        and run.number("epochs") <= max(CHEAP_EPOCHS, *(other.number("epochs") for other in best))
    )
