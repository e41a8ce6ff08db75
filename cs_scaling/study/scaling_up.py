"""`forecast --write-grid`: from any runs table to the big run's grid file."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import pandas as pd

from cs_scaling.config.design import Target
from cs_scaling.config.devices import parse_budget
from cs_scaling.config.problems import explain, refusal
from cs_scaling.errors import InputError
from cs_scaling.io.files import is_url, location, typed_path
from cs_scaling.laws import Forecast, forecast, load_runs
from cs_scaling.laws.tables.runs import Table, origin
from cs_scaling.store import DEFAULT_ROOT, Plan, Store
from cs_scaling.store.locate import is_sweep_folder
from cs_scaling.study.big_run import BigRun, write_big_run
from cs_scaling.study.study import Study
from cs_scaling.sweep.grid import GridSource, load_grid
from cs_scaling.sweep.plugins import import_plugins_of


def write_grid(
    table: Table,
    budget: float | str,
    path: str | os.PathLike[str],
    *,
    recipe: GridSource | None = None,
    columns: Mapping[str, str] | None = None,
    where: str | None = None,
    devices: int | None = None,
    days: float | None = None,
    inference_tokens: float | str = 0,
    unique_tokens: float | str | None = None,
    max_params: float | str | None = None,
    max_params_total: float | str | None = None,
) -> BigRun:
    """Write a grid file for the best run at a budget, with the forecast of its loss.

    `table` is a sweep's folder or its results.csv. Any other table needs `recipe`: a grid with the data and optimizer.
    `devices` and `days` are how many the run may have and take, by default as in the sweep's grid file.
    `inference_tokens`, `unique_tokens`, `max_params` and `max_params_total` are as for `forecast`.
    """
    runs = load_runs(table, columns=columns, where=where)
    found = forecast(
        runs,
        budgets=budget,
        inference_tokens=inference_tokens,
        unique_tokens=unique_tokens,
        max_params=max_params,
        max_params_total=max_params_total,
    )
    return scale_up(found, runs, parse_budget(budget), path, recipe, devices, days)


def scale_up(
    found: Forecast,
    runs: pd.DataFrame,
    budget: float,
    path: str | os.PathLike[str],
    recipe: GridSource | None,
    devices: int | None,
    days: float | None,
) -> BigRun:
    """`write_grid` for a forecast that is already made. Its warnings join the run's."""
    plan, store = plan_behind(runs, recipe)
    big = write_big_run(found, runs, _paced(plan, devices, days), store, budget, typed_path(path))
    return replace(big, warnings=(*found.warnings, *big.warnings))


def _paced(plan: Plan, devices: int | None, days: float | None) -> Plan:
    """The plan as if its grid file had given these for the big run."""
    try:
        if devices is not None:
            execution = plan.execution.replace(devices=devices, devices_per_run="auto", mesh=None)
            plan = replace(plan, execution=execution, hardware=replace(plan.hardware, count=devices))
        return plan if days is None else replace(plan, target=Target(budget=1, days=days))
    except ValueError as error:
        raise refusal([problem.at("") for problem in explain(error, Target, {})]) from None


def plan_behind(runs: pd.DataFrame, recipe: GridSource | None) -> tuple[Plan, Store]:
    """The plan of the given grid, or of the sweep that wrote the table, with its store."""
    source = origin(runs).source
    folder = (location(source) if is_url(source) else Path(source)).resolve().parent
    in_a_sweep = is_sweep_folder(folder)
    store = Store(folder.parent if in_a_sweep else DEFAULT_ROOT)
    if recipe is not None:
        return Study(load_grid(recipe), store, dry_run=True).plan, store
    if in_a_sweep and "run_id" in runs:
        plan = store.sweep(folder.name).plan()
        import_plugins_of(plan, folder if isinstance(folder, Path) else Path.cwd())
        return plan, store
    raise InputError(
        f"{origin(runs).source} is not in a sweep's folder, so nothing says what data and optimizer to train with. "
        "Give the sweep's own results.csv, or add --recipe GRID: a grid file whose base has your data, model and "
        "optimizer. The table then gives size and length, and rate and batch if it has lr and batch_tokens."
    )
