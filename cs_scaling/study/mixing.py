"""`mix`: the best data mixture, and the grid file that trains on it."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cs_scaling.config.devices import parse_budget
from cs_scaling.io.files import typed_path
from cs_scaling.laws.best_mixture import BestMixture, Targets, best_mixture
from cs_scaling.laws.tables.runs import Table, load_runs
from cs_scaling.study.grid_writing import sweep_command
from cs_scaling.study.mixture_grid import write_big_mixture, write_small_mixture
from cs_scaling.study.scaling_up import plan_behind
from cs_scaling.sweep.grid import GridSource


def mix(
    table: Table,
    targets: Targets = "loss",
    at: Table | None = None,
    *,
    budget: float | str | None = None,
    tokens: float | str | None = None,
    max_epochs: float | None = None,
    unique_tokens: Mapping[str, float | str] | None = None,
    write_grid: str | os.PathLike[str] | None = None,
    recipe: GridSource | None = None,
    columns: Mapping[str, str] | None = None,
    where: str | None = None,
) -> BestMixture:
    """Find the weights of the sources that lower a loss most, from a table with columns `weight.SOURCE`.

    `targets` is a column, several, or a mapping from columns to their weights. `at` has mixtures to predict. With the
    big run's `tokens`, no source is repeated for more than `max_epochs`, usually 4; `unique_tokens` has their sizes,
    which a sweep's table knows. A `budget` takes its tokens from a ladder in the table, and forecasts that run.
    `write_grid` names a file for the winner, for which a table from elsewhere needs a `recipe`: a grid file with the
    mixture's sources.
    """
    runs = load_runs(table, columns=columns, where=where)
    limits: dict[str, Any] = {"max_epochs": max_epochs, "unique_tokens": unique_tokens}
    found = best_mixture(runs, targets, None if at is None else load_runs(at), budget=budget, tokens=tokens, **limits)
    if write_grid is None:
        return found
    (plan, store), path = plan_behind(runs, recipe), typed_path(write_grid)
    if budget is None:
        written = write_small_mixture(found, plan, tokens, path)
        return replace(found, grid=written | {"command": sweep_command(path, store.root)})
    big = write_big_mixture(found, plan, store, parse_budget(budget), path)
    return replace(found, grid=big.to_dict(), warnings=(*found.warnings, *big.warnings))
