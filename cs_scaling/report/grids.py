"""Tables as the page shows them: cells of text, and the numbers by which they sort."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from cs_scaling.report.words import format_flops
from cs_scaling.units import format_count

MAX_ROWS = 10_000
MAX_COLUMNS = 16
_FIRST = ("status", "run", "variant", "params", "tokens", "flops", "loss", "lr", "batch_tokens", "seed")
_ALWAYS = ("status", "params", "tokens", "flops", "loss", "lr")
_UNSHOWN = (
    "run_id", "trunk_id", "reason", "params_non_embedding", "params_total", "unique_tokens", "pack", "micro_batches",
    "config.tokens", "config.seed", "config.optimizer.lr_scheduler.peak_value",
)  # fmt: skip
_COUNTS = ("params", "tokens", "unique_tokens", "tokens_per_second")


@dataclass(frozen=True)
class Cell:
    text: str
    number: float | None = None


@dataclass(frozen=True)
class Grid:
    header: list[str]
    numeric: list[bool]
    rows: list[tuple[Cell, ...]]
    total: int
    """Rows in all, of which only the first may be shown."""


def grid(table: pd.DataFrame) -> Grid:
    if any(name is not None for name in table.index.names):
        table = table.reset_index(allow_duplicates=True)
    shown = [(str(name), column) for name, column in table.iloc[:MAX_ROWS].items()]
    cells = [[_cell(name, value) for value in column.tolist()] for name, column in shown]
    numeric = [all(cell.text[:1] in "0123456789+-−" for cell in column) for column in cells]
    numeric = [right and any(cell.text for cell in column) for right, column in zip(numeric, cells, strict=True)]
    return Grid([name for name, _ in shown], numeric, list(zip(*cells, strict=True)), len(table))


def _cell(column: str, value: object) -> Cell:
    if value is None or value is pd.NA or (isinstance(value, float) and math.isnan(value)):
        return Cell("")
    if isinstance(value, bool) or not isinstance(value, int | float | np.number) or not math.isfinite(value):
        return Cell(str(value))
    number = float(value)
    if column in _COUNTS:
        return Cell(format_count(number), number)
    if column == "flops" or abs(number) >= 1e9:
        return Cell(format_flops(number), number)
    if column.endswith("loss"):
        return Cell(f"{number:#.5g}".removesuffix("."), number)
    return Cell(f"{number:.0f}" if number.is_integer() or abs(number) >= 1000 else f"{number:.4g}", number)


def runs_grid(runs: pd.DataFrame, recipes: Mapping[str, pd.Index], notes: Mapping[int, str]) -> Grid:
    """Every run, by the columns in which runs differ. `notes` say why a row is not in the fit, by its number."""
    names = dict.fromkeys([*(name for name in _FIRST if name in runs), *runs.columns])
    told = [name for name in names if name not in _UNSHOWN and _tells_apart(runs, name)]
    told.sort(key=lambda name: (name not in _FIRST, not name.startswith("config.")) if "params" in runs else (0, 0))
    table = runs[[*told[:MAX_COLUMNS], *(["run_id"] if "run_id" in runs else [])]]
    table = table.rename(columns=lambda name: name.removeprefix("config."))
    numbers = pd.Series(runs.index + 1, runs.index)
    if len(recipes) > 1:
        recipe = pd.concat([pd.Series(name, rows) for name, rows in recipes.items()])
        table.insert(int("status" in told), "recipe", recipe, allow_duplicates=True)
    table.insert(0, "row", numbers, allow_duplicates=True)
    note = numbers.map(notes).astype(object)
    note = runs["reason"].astype(object).combine_first(note) if "reason" in runs else note
    if note.notna().any():
        table.insert(len(table.columns), "note", note, allow_duplicates=True)
    return grid(table)


def _tells_apart(runs: pd.DataFrame, name: str) -> bool:
    column = runs[name].dropna()
    if column.empty or not column.astype(str).str.len().any():
        return False
    # A task's own measurements are worth showing even for a single run.
    measured = "params" not in runs and not name.startswith("config.") and name != "flops"
    partial = name.startswith("config.") and len(column) < len(runs)
    return (
        measured or partial or (name in _ALWAYS and bool(column.astype(bool).any())) or column.astype(str).nunique() > 1
    )


def common_settings(runs: pd.DataFrame) -> Sequence[tuple[str, str]]:
    """The config's values that every run shares."""
    settings = runs.loc[:, runs.columns.str.startswith("config.")].dropna(axis=1).astype(str)
    shared = settings.loc[:, settings.nunique() == 1].iloc[0]
    return [(str(name).removeprefix("config."), value) for name, value in shared.items()]
