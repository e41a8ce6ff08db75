"""Writing reports: read a sweep or a table, analyse its runs, and hand both to `report`.

pandas, matplotlib and SciPy are imported only once there is a page to make, so that a finished sweep reruns quickly.
"""

from __future__ import annotations

import hashlib
import importlib
import inspect
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cs_scaling.config.design import RecordedForecast
from cs_scaling.errors import InputError
from cs_scaling.io.bucket_path import AnyPath, BucketPath
from cs_scaling.io.files import GivenPath, from_record, location, reachable
from cs_scaling.plots.section import Section
from cs_scaling.runner import Runner
from cs_scaling.store import Plan, Store, SweepStatus, sweep_status
from cs_scaling.store.locate import holds_sweeps, open_sweeps
from cs_scaling.store.status import sweep_table
from cs_scaling.store.sweep_folder import StoredSweep
from cs_scaling.study.checks import collapsed_routers
from cs_scaling.sweep.plugins import import_plugin, runner_type

if TYPE_CHECKING:
    import pandas as pd

    from cs_scaling.laws.tables.runs import Table
    from cs_scaling.report.inputs import StudyData

_FORECAST_KEYS = ("loss", "low", "high")


@dataclass(frozen=True)
class Summary:
    """The sentences with which a report opens, and what its fits warn of."""

    answer: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    big_run: dict[str, Any] | None = None
    """Of a sweep with a target: its figures, the answer's sentences on them as `notes`, and its `command`."""


def write_report(
    table: Table,
    path: str | os.PathLike[str],
    *,
    by: str | None = None,
    budget: float | str | None = None,
    columns: Mapping[str, str] | None = None,
    where: str | None = None,
) -> list[str]:
    """Write the report of anything that `load_runs` reads, and return the sentences with which it opens.

    `by` names the column that tells recipes apart. `budget` is the compute to plan for, by default the sweep's
    target or ten times the largest run's. A sweep's folder also gives its loss curves and its task's own sections.
    """
    return make_report(load_study(table, columns, where), path, by, budget).answer


def write_sweep_report(
    store: Store, plan: Plan, status: SweepStatus, recorded: RecordedForecast | None = None
) -> Summary:
    """Write a sweep's report unless it is up to date."""
    stored = store.sweep(plan.name)
    inputs, cached = _inputs_hash(store, plan, status, recorded), _ReportCache.load(stored)
    if cached.inputs == inputs and cached.page == _file_hash(stored.report):
        return cached.summary
    summary = make_report(_decided(_sweep_data(store, plan, status, recorded), plan, store), stored.report)
    inputs = _inputs_hash(store, plan, status, recorded)  # now with the big run's file
    stored.save_report_record(asdict(_ReportCache(inputs, _file_hash(stored.report), summary, _stored(recorded))))
    return summary


def make_report(data: StudyData, path: GivenPath, by: str | None = None, budget: float | str | None = None) -> Summary:
    target = reachable(path)
    if target.is_dir() or target.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path}: a report is one HTML file. Give a name such as report.html.")
    from cs_scaling.report.page import write_page
    from cs_scaling.study.analysis import analyse

    if by or budget is not None:
        data = replace(data, decision=None)
    budget = data.budget if budget is None else budget
    analysis = analyse(data.runs, by, budget, tests_forecast=data.recorded_forecast is not None, limits=data.limits)
    warnings, big_run = list(dict.fromkeys([*analysis.warnings, *data.decision_warnings])), None
    if decision := data.decision:
        big_run = decision.values | {"notes": decision.sentences, "command": decision.command}
    return Summary(write_page(data, analysis, target), warnings, big_run)


def import_report_libraries() -> None:
    """Importing pandas, matplotlib and SciPy is much of a first report's time, so it is done while workers train."""
    for module in ("scipy.special", "cs_scaling.report.page", "cs_scaling.study.analysis"):
        importlib.import_module(module)


def load_study(table: Table, columns: Mapping[str, str] | None = None, where: str | None = None) -> StudyData:
    """Read a sweep's folder, or anything else that `load_runs` reads."""
    from cs_scaling.laws.mixture_table import varies_mixture
    from cs_scaling.laws.tables.runs import load_runs, origin, require
    from cs_scaling.report.inputs import StudyData
    from cs_scaling.study.analysis import checkpoint_curves

    if isinstance(table, str | os.PathLike | BucketPath) and holds_sweeps(table):
        store, plan = _one_sweep(table)
        stored = _ReportCache.load(store.sweep(plan.name)).expected
        recorded = RecordedForecast.model_validate(stored) if stored else None
        data = _sweep_data(store, plan, sweep_status(plan.runs, store), recorded, columns, where)
        data = data if columns or where else _decided(data, plan, store)
        return replace(data, warnings=(*data.warnings, *store.warnings))
    runs = load_runs(table, columns=columns, where=where)
    require(runs, [] if varies_mixture(runs) else ["loss", "params", "tokens"])
    source = origin(runs).source
    title = Path(source).name if source != "the table" else "Scaling study"
    return StudyData(title, runs, checkpoint_curves(runs), is_sweep=False)


def load_curves(sweep: str | os.PathLike[str]) -> pd.DataFrame:
    """The curves of the sweep in a folder such as `runs/study`, runs under way included, at about 100 points a run.

    The columns are `run_id`, `variant`, `status` and `params`, as in the runs table, and then each point's `step`,
    `tokens` and `flops` so far, and `lr`. `loss`, `gradient_norm` and `update_norm` are means since the point before.
    Where a run was scored on the way, `validation.loss` and the like have its scores.
    """
    from cs_scaling.study.curves import curve_tables

    store, plan = _one_sweep(sweep)
    return curve_tables(sweep_status(plan.runs, store).runs, store)[0]


def _one_sweep(folder: GivenPath) -> tuple[Store, Plan]:
    store, plans = open_sweeps(folder)
    if len(plans) > 1:
        named = ", ".join(str(location(folder) / plan.name) for plan in plans[:10])
        raise InputError(f"{folder} holds {len(plans)} sweeps. Name one: {named}")
    return store, plans[0]


def _sweep_data(
    store: Store,
    plan: Plan,
    status: SweepStatus,
    recorded: RecordedForecast | None,
    columns: Mapping[str, str] | None = None,
    where: str | None = None,
) -> StudyData:
    from cs_scaling.laws.tables.runs import load_runs
    from cs_scaling.report.inputs import StudyData
    from cs_scaling.study.curves import curve_tables, watch_of

    table = sweep_table(store.sweep(plan.name), status.runs)
    table.attrs = {"cs_scaling": {"source": plan.name}}
    runs = load_runs(table, columns=columns, where=where) if "params" in table or columns or where else table
    statuses = [status.runs[row] for row in runs.index]

    def task_sections() -> list[Section]:
        results = {s.run.info.run_id: s.result for s in statuses if s.result}
        for plugin in plan.plugins if ":" in plan.task else ():  # one of them may be where the task is
            import_plugin(plugin, Path.cwd())
        runner = runner_type(plan.task, Path.cwd())
        if inspect.getattr_static(runner, "sections") is not vars(Runner)["sections"]:  # its own may read outputs
            store.backend.map(store.fetch_outputs, results.values())
        return runner.sections(table.loc[runs.index], results)

    curves, spikes = curve_tables(statuses, store)
    warnings = (*plan.warnings, *collapsed_routers(statuses))
    data = StudyData(plan.name, runs, curves, True, warnings, task_sections, status.seconds_left, recorded)
    if plan.target:
        data = replace(data, budget=plan.target.budget, limits=plan.target.limits)
    details = {s.run.info.run_id: s.result.outcome.details for s in statuses if s.result}
    loads = {run_id: each["expert_loads"] for run_id, each in details.items() if "expert_loads" in each}
    return replace(data, spikes=spikes, watch=watch_of(plan, statuses, store), expert_loads=loads)


def _decided(data: StudyData, plan: Plan, store: Store) -> StudyData:
    """For a sweep with a target that has ended, write the big run's grid file, and add what to say of it."""
    if not plan.target or data.runs["status"].isin(["pending", "running"]).any():
        return data
    from cs_scaling.study.decision import decide

    decision, warnings = decide(plan, data.runs, store)
    return replace(data, decision=decision, decision_warnings=warnings)


@dataclass(frozen=True)
class _ReportCache:
    """What is kept beside a sweep's report. The fields are its keys."""

    inputs: str = ""
    page: str = ""
    """The page's own hash, so that one that was edited, cut short or written over is made again."""
    summary: Summary = field(default_factory=Summary)
    expected: dict[str, float] | None = None
    """The recorded forecast that the report tests."""

    @classmethod
    def load(cls, stored: StoredSweep) -> _ReportCache:
        """An empty one, if the record is missing or damaged."""
        kept = stored.report_record()
        with suppress(KeyError, TypeError):
            expected = kept["expected"] and {key: kept["expected"][key] for key in _FORECAST_KEYS}
            return cls(kept["inputs"], kept["page"], from_record(Summary, kept.get("summary", {})), expected)
        return cls()


def record_forecast(stored: StoredSweep, recorded: RecordedForecast | None) -> None:
    """Keep a sweep's forecast as it starts, so that a report made before its end does not test an earlier one."""
    if _stored(recorded) != _ReportCache.load(stored).expected:
        stored.save_report_record(asdict(_ReportCache(expected=_stored(recorded))))


def _stored(recorded: RecordedForecast | None) -> dict[str, float] | None:
    return {key: getattr(recorded, key) for key in _FORECAST_KEYS} if recorded else None


def _file_hash(path: AnyPath) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else ""


def _inputs_hash(store: Store, plan: Plan, status: SweepStatus, recorded: RecordedForecast | None) -> str:
    """A hash of all that a sweep's report depends on. A result never changes, so the launch that made it names it."""
    runs = [
        (s.run.key, s.run.variant, s.run.config, s.run.info.columns, s.status, s.reason, s.result and s.result.call)
        for s in status.runs
    ]
    parts = _code_hash(), plan.name, plan.task, plan.warnings, status.flops_left, _stored(recorded), runs
    big_run = store.sweep(plan.name).big_run
    decided_by = plan.target and (plan.target, plan.execution, plan.hardware, big_run, Path.cwd(), _file_hash(big_run))
    return hashlib.sha256(
        json.dumps([parts, decided_by, store.sweep(plan.name).evaluations()], default=str).encode()
    ).hexdigest()


@cache
def _code_hash() -> str:
    """Stands for the version, and also notices a change in a clone, where the version stays the same."""
    package = Path(__file__).parent.parent
    files = sorted([*package.rglob("*.py"), *package.glob("report/templates/*")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
