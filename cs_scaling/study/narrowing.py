"""A study that goes on until its answer is good enough, and puts each next FLOP where it narrows the answer most.

As in tuning, each round follows from the losses before it alone, so a second launch finds all of them in the store.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from cs_scaling.errors import InputError
from cs_scaling.io.units import format_flops
from cs_scaling.runner import Runner
from cs_scaling.store import Plan, SweepStatus, flops_to_finish
from cs_scaling.store.status import runs_table
from cs_scaling.sweep.grid import Grid
from cs_scaling.sweep.plan import RunSpec

MAX_ROUNDS = 12
GROWTH = 2
"""A round may cost this many times all before it. Smaller rounds could not afford a run beyond the largest."""
LEAST_GAIN = 0.01
"""The share of the forecast's error that a round must promise to remove."""


class Narrower:
    """Holds the runs that it has added, in `specs`."""

    def __init__(self, grid: Grid, runner: Runner[Any]) -> None:
        self._grid, self._runner, self._rounds = grid, runner, 0
        self.specs: list[RunSpec] = []
        self.warnings: list[str] = []

    def extend(self, plan: Plan, status: SweepStatus) -> bool:
        """Add the runs that these results call for, and say whether there are any. Every run must have ended."""
        try:
            new = self._next_round(plan, status)
        except InputError as error:
            new, self.warnings = [], [f"The study stops short of target.margin. {error}"]
        self.specs, self._rounds = [*self.specs, *new], self._rounds + 1
        return bool(new)

    def _next_round(self, plan: Plan, status: SweepStatus) -> list[RunSpec]:
        from cs_scaling.laws import forecast, load_runs
        from cs_scaling.study.next_runs import RunChooser

        target = plan.target
        assert target and target.margin and target.spend
        if status.counts["failed"]:
            raise InputError("It waits for the runs that failed; run the sweep again to go on.")
        runs = load_runs(runs_table(status.runs))
        found = forecast(runs, budgets=target.budget, **target.limits)
        if (margin := (found.predictions["high"] / found.predictions["loss"]).item() - 1) <= target.margin:
            return []
        spent = flops_to_finish(plan.runs, {})
        chooser = RunChooser(self._grid, plan, self._runner, _kept_forks(plan).__getitem__)
        if self._rounds == MAX_ROUNDS:
            raise InputError(
                f"Its range is still ±{margin:.1%} after {MAX_ROUNDS} rounds. Give the design larger runs."
            )
        aim, allowed = found.allocate(target.budget), min(GROWTH * spent, target.spend - spent)
        new = chooser.choose(runs, plan.runs, found, aim, allowed) if allowed > 0 else None
        if new is None or new.choice.after > (1 - LEAST_GAIN) * new.choice.before:
            raise InputError(
                f"Its range is ±{margin:.1%} after {format_flops(spent)} FLOPs, and no run within target.spend of "
                f"{format_flops(target.spend)} would narrow that. Raise either."
            )
        followed = {"from_recipe": " ".join(sorted(new.recipe.followed))} if plan.recipe else {}
        return [RunSpec(run.variant, run.variant, run.config, columns={**followed}) for run in new.runs]


def _kept_forks(plan: Plan) -> dict[str, Sequence[int]]:
    """By the plan, and not by the store, which may hold a later round's."""
    forks: dict[str, Any] = defaultdict(list)
    for info in (run.info for run in plan.runs if plan.execution.keep.trunks == "all"):
        forks[info.trunk_id or ""] += [info.fork_step] * bool(info.fork_step)
    return forks
