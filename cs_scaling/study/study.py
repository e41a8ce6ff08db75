"""A study: a grid file in, the runs table and the report out."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from cs_scaling.config.design import RecordedForecast
from cs_scaling.config.training import TrainingConfig
from cs_scaling.errors import InputError
from cs_scaling.io.bucket_client import BucketAwayError, patiently
from cs_scaling.io.tables import csv_text
from cs_scaling.store import DEFAULT_ROOT, Plan, Store, SweepStatus, sweep_status
from cs_scaling.store.checks import mount_warnings
from cs_scaling.store.status import sweep_table
from cs_scaling.study.checks import collapsed_routers, repeated_data, unlike_scores
from cs_scaling.study.narrowing import Narrower
from cs_scaling.study.progress import Display, live_display
from cs_scaling.study.reporting import Summary, record_forecast, write_sweep_report
from cs_scaling.study.resolver import Resolver
from cs_scaling.study.tuning import Tuner
from cs_scaling.sweep.grid import Grid, GridSource, execution_settings, load_grid
from cs_scaling.sweep.launch import Launch, launch
from cs_scaling.sweep.plan import RunSpec, make_plan
from cs_scaling.sweep.plugin_versions import PluginVersions
from cs_scaling.sweep.plugins import make_runner

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class StudyResult:
    launch: Launch
    """All of the study's launches, added up."""
    runs: "pd.DataFrame"
    summary: Summary


class Study:
    """`plan` has every run that is known to be wanted. Under `tune` or `target.margin` it grows as results come in."""

    def __init__(
        self, grid: Grid, store: Store, dry_run: bool = False, progress: Callable[[str, float], None] | None = None
    ) -> None:
        self.grid, self.store, self.stored = grid, store, store.sweep(grid.file.name)
        self.runner = make_runner(grid, store, dry_run, progress)
        self._resolver = Resolver(grid, self.runner)
        requests = self._resolver.resolve_grid()
        self._specs = [spec for _, specs in requests for spec in specs]
        self.plan = self._plan_of(self._specs)
        self._tuner = Tuner(grid.file.tune, self._resolver, self.runner, requests) if grid.file.tune else None
        self._narrower = Narrower(grid, self.runner) if grid.file.target and grid.file.target.margin else None
        self.is_tuning = self._tuner is not None
        self.may_grow = bool(self._tuner or self._narrower)
        if self.may_grow:
            self.plan = replace(self._plan_of(self._tuner.specs) if self._tuner else self.plan, tuning_unfinished=True)

    def run(self, display: Display, fail_fast: bool = False) -> StudyResult:
        """Train what the store lacks, and write the table and the report. Ctrl-C leaves the table of what is done."""
        self._refuse_another_grids_folder()
        record_forecast(self.stored, forecast := self.plan.forecast)
        try:
            launched = self._launch_rounds(display, fail_fast)
        except KeyboardInterrupt:
            with suppress(BucketAwayError):
                self._write_table(sweep_status(self.plan.runs, self.store))
            raise
        if self.grid.file.forecast and not forecast:
            stale = "the forecast is for another size or length, so the report does not test it."
            launched = replace(launched, warnings=(*launched.warnings, f"{self.grid.where(('forecast',))}: {stale}"))
        launched = replace(launched, warnings=(*launched.warnings, *collapsed_routers(launched.status.runs)))
        for warning in (*self.plan.warnings, *launched.warnings):
            display.warn(warning)
        with patiently():
            runs = self._write_table(launched.status)
            return StudyResult(launched, runs, write_sweep_report(self.store, self.plan, launched.status, forecast))

    def catch_up(self) -> SweepStatus:
        """Extend the plan until it has runs that the store lacks, or can grow no more."""
        status = sweep_status(self.plan.runs, self.store)
        while all(run.result for run in status.runs) and self._extend(status):
            status = sweep_status(self.plan.runs, self.store, status)
        return status

    def _extend(self, status: SweepStatus) -> bool:
        """Add the runs that tuning, and then the target's margin, call for. Says whether there are any."""
        if not self.may_grow:
            return False
        if self._tuner and self.is_tuning:
            self.is_tuning, self._specs = self._tuner.extend(status), self._tuner.specs
        self.may_grow = self.is_tuning or bool(self._narrower and self._narrower.extend(self.plan, status))
        added = self._narrower.specs if self._narrower else []
        plan = self._plan_of([*self._specs, *added]) if self.may_grow else self.plan
        said = [warning for each in (self._tuner, self._narrower) if each for warning in each.warnings]
        unfinished = self.may_grow or bool(status.counts["failed"])
        self.plan = replace(plan, warnings=tuple(dict.fromkeys([*plan.warnings, *said])), tuning_unfinished=unfinished)
        return self.may_grow

    def _plan_of(self, specs: Sequence[RunSpec]) -> Plan:
        plan = make_plan(self.grid, self.runner, specs)
        found = [*plan.warnings, *self._resolver.warnings, *PluginVersions(plan, self.store).warnings()]
        if issubclass(self.runner.config_type, TrainingConfig):  # other tasks train for many epochs by design
            found += [*repeated_data(plan.runs), *unlike_scores(plan.runs)]
        grid_paths = self.stored.grid_paths(self.grid.path) if self.grid.path else ()
        forecast = self._forecast_to_test(plan)
        if plan.execution.stop_off_track and not (forecast and forecast.curves):
            raise InputError(
                f"{self.grid.where(('execution', 'stop_off_track'))}: there is no expected curve for these runs to be "
                "held to. A sweep with a target, or `forecast --write-grid`, writes one for the big run."
            )
        return replace(plan, warnings=tuple(dict.fromkeys(found)), grid_paths=grid_paths, forecast=forecast)

    def _refuse_another_grids_folder(self) -> None:
        """A copy of the grid file may share the folder, while it means the same."""
        if not self.grid.path or not (other := self.stored.other_grid(self.grid.path)):
            return
        self.catch_up()
        theirs, ours = self.stored.plan(), self.plan
        rows = [[(run.variant, run.key) for run in plan.runs] for plan in (theirs, ours)]
        if rows[0] != rows[1] or theirs.execution.keep != ours.execution.keep:
            raise InputError(
                f"{self.grid.source}: {self.stored.folder} holds the table and report of another grid file, {other}. "
                f"Give this one a name of its own, such as `name: {ours.name}-2` or --set name={ours.name}-2; the two "
                "still share their runs. To replace that sweep instead, remove its folder, which holds no run."
            )

    def _launch_rounds(self, display: Display, fail_fast: bool) -> Launch:
        """One launch or, in a study that grows, one for each round that the store lacks."""
        rounds: list[Launch] = []
        while not rounds or self._extend(rounds[-1].status):
            status = self.catch_up()
            launched_plan = self.plan
            will_write = not all(run.result for run in status.runs)
            for warning in (*self.plan.warnings, *(mount_warnings(self.store.root) if will_write else ())):
                display.warn(warning)
            with display.watching(self.plan, self.store, status):
                rounds.append(launch(self.plan, self.store, status, fail_fast))
        if self.plan != launched_plan:  # tuning's last word, which `status` and `report` must find too
            self.stored.save_plan(self.plan)
        return Launch(
            rounds[-1].status,
            sum(each.trained for each in rounds),
            sum(each.flops_spent for each in rounds),
            tuple(dict.fromkeys(warning for each in rounds for warning in each.warnings)),
        )

    def _forecast_to_test(self, plan: Plan) -> RecordedForecast | None:
        """The grid file's forecast, unless the run has been given another size or length since."""
        if (forecast := self.grid.file.forecast) is None:
            return None
        sizes = {name: size for name in ("params", "tokens") if (size := getattr(forecast, name))}
        misses = (abs(run.number(name) / size - 1) for run in plan.runs for name, size in sizes.items())
        return forecast if all(miss < 0.02 for miss in misses) else None

    def _write_table(self, status: SweepStatus) -> "pd.DataFrame":
        self.stored.save_results(csv_text(runs := sweep_table(self.stored, status.runs)))
        return runs


def run_sweep(
    grid: GridSource,
    out: str | os.PathLike[str] = DEFAULT_ROOT,
    *,
    set: Mapping[str, object] | None = None,
    workers: int | None = None,
    executor: str | None = None,
    share: bool | None = None,
    progress: bool = True,
    fail_fast: bool = False,
) -> "pd.DataFrame":
    """Run a grid file, or a mapping with its contents, and return the runs table.

    The arguments are the `sweep` command's flags; `set` maps dotted paths to values. A failed run is a warning and
    a row with that status.
    """
    loaded = load_grid(grid, {**(set or {}), **execution_settings(workers, executor, share)})
    with live_display(progress, lambda message: warnings.warn(message, stacklevel=5)) as display:
        runs = Study(loaded, Store(out), progress=display.preparing).run(display, fail_fast).runs
    for reason, rows in runs[runs["status"] == "failed"].groupby("reason"):
        warnings.warn(f"{len(rows)} of {len(runs)} runs failed: {reason}", stacklevel=2)
    return runs
