"""`suggest`: a grid file with the runs that are most worth adding to a finished one."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from cs_scaling.config.base import omit
from cs_scaling.config.devices import parse_budget
from cs_scaling.errors import InputError
from cs_scaling.io.files import typed_path
from cs_scaling.io.units import counted
from cs_scaling.laws import forecast, load_runs
from cs_scaling.laws.allocation import Allocation
from cs_scaling.laws.display import as_html, as_text
from cs_scaling.store import DEFAULT_ROOT, Store
from cs_scaling.store.status import sweep_table
from cs_scaling.study.grid_writing import grid_text, save_grid
from cs_scaling.study.next_runs import RunChooser
from cs_scaling.study.study import Study
from cs_scaling.sweep.grid import GridSource, load_grid

MOST_LISTED = 2000
"""Past this many earlier runs, only the best-tuned are listed again, since a grid file's size is limited."""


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
    runs = load_runs(sweep_table(study.stored, done), where=where)
    planned = [done[index].run for index in runs.index]
    found = forecast(runs, **(loaded.file.target.limits if loaded.file.target else {}))
    usual = loaded.file.target.budget if loaded.file.target else 10 * max(budget, runs["flops"].max())
    aim = found.allocate(usual if target is None else target)

    chooser = RunChooser(loaded, study.plan, study.runner, lambda trunk: store.trunk(trunk).forks())
    new = chooser.choose(runs, [each.run for each in done], found, aim, budget)
    chosen, choice = new.runs, new.choice
    if not choice.chosen:
        raise InputError(
            f"No run within {budget:.3g} FLOPs would narrow this forecast. The largest so far took "
            f"{runs['flops'].max():.3g}; give a budget of about that or more."
        )
    table = pd.DataFrame([run.info.columns | {"flops": run.info.flops} for run in chosen])
    warnings = [*new.recipe.warnings]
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
        new.flops,
        aim,
        math.expm1(choice.before),
        math.expm1(choice.after),
        tuple(warnings),
    )
    earlier = planned if len(planned) <= MOST_LISTED else new.best[-MOST_LISTED:]
    listed = [(run.variant or "earlier", run.config) for run in [*chosen, *earlier]]
    comments = [result.headline, f"The others are the finished runs of {loaded.file.name!r}, which its store holds."]
    carried = loaded.file.model_dump(mode="json", include={"target", "recipe"}, exclude_none=True)
    carried |= {"target": omit(carried["target"], "margin", "spend")} if "target" in carried else {}
    save_grid(result.path, grid_text(study.plan, listed, comments, **carried))
    return result
