"""Numbers and tables as the page writes them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
import pandas as pd

from cs_scaling.io.units import format_count, format_flops

MAX_ROWS = 10_000
MAX_COLUMNS = 16
REAL_SHAPE = "The run at the top of the page has a shape that can be built, so its figures differ a little."
_LONG_SETTING = 60
_FIRST = ("status", "run", "variant", "experts", "params", "tokens", "flops", "loss", "lr", "batch_tokens", "seed")
_ALWAYS = ("status", "params", "tokens", "flops", "loss", "lr")
_HIDDEN = (
    "run_id", "trunk_id", "reason", "params_non_embedding", "params_total", "unique_tokens", "pack", "micro_batches",
    "config.tokens", "config.seed", "config.optimizer.lr_scheduler.peak_value",
)  # fmt: skip
_COUNTS = ("params", "tokens", "unique_tokens", "tokens_per_second")


@dataclass(frozen=True)
class TextTable:
    header: list[str]
    numeric: list[bool]
    rows: list[tuple[tuple[str, float | None], ...]]
    """Each cell's text, and the number by which it sorts."""
    total: int
    """Rows in all, of which only the first may be shown."""


def format_loss(loss: float) -> str:
    return f"{loss:#.4g}".removesuffix(".")


def format_range(low: float, high: float) -> str:
    return " to ".join(dict.fromkeys(map(format_count, (low, high))))


def size_range(run: pd.Series) -> str:
    """For a budget's row of a forecast's predictions."""
    return (
        f"The best size has a 90% range of {format_range(run['params_low'], run['params_high'])} parameters; at those "
        f"ends the loss is {run['params_low_cost']:.1%} and {run['params_high_cost']:.1%} higher."
    )


def format_table(table: pd.DataFrame) -> TextTable:
    if any(name is not None for name in table.index.names):
        table = table.reset_index(allow_duplicates=True)
    shown = [(str(name), column) for name, column in table.iloc[:MAX_ROWS].items()]
    cells = [[_format_cell(name, value) for value in column.tolist()] for name, column in shown]
    numeric = [_looks_numeric(column) for column in cells]
    return TextTable([name for name, _ in shown], numeric, list(zip(*cells, strict=True)), len(table))


def _looks_numeric(column: Sequence[tuple[str, float | None]]) -> bool:
    starts = {text[0] for text, _ in column if text}
    return bool(starts) and starts <= set("0123456789+-−")


def _format_cell(column: str, value: object) -> tuple[str, float | None]:
    if value is None or value is pd.NA or (isinstance(value, float) and math.isnan(value)):
        return "", None
    if isinstance(value, bool) or not isinstance(value, int | float | np.number) or not math.isfinite(value):
        return str(value), None
    number = float(value)
    if column in _COUNTS:
        return format_count(number), number
    if column == "flops" or abs(number) >= 1e9:
        return format_flops(number), number
    if column.endswith("loss"):
        return f"{number:#.5g}".removesuffix("."), number
    return f"{number:.0f}" if number.is_integer() or abs(number) >= 1000 else f"{number:.4g}", number


def format_runs(runs: pd.DataFrame, recipes: Mapping[str, pd.Index], notes: Mapping[int, str]) -> TextTable:
    """Every run, by the columns in which runs differ. `notes` say why a row is not in the fit, by its number."""
    numbers = pd.Series(runs.index + 1, runs.index)
    note = numbers.map(notes).astype(object)
    note = runs["reason"].astype(object).combine_first(note) if "reason" in runs else note
    note = note.mask(runs["status"].isin(["pending", "running"])) if "status" in runs else note
    names = _columns_to_show(runs)
    columns = [("row", numbers), *((name.removeprefix("config."), runs[name]) for name in names)]
    if note.notna().any():
        columns.insert(1 + len([*takewhile(_is_setting, names)]), ("note", note))
    if len(recipes) > 1:
        recipe = pd.concat([pd.Series(name, rows) for name, rows in recipes.items()]).reindex(runs.index)
        columns = [(name, column) for name, column in columns if column.tolist() != recipe.tolist()]
        columns.insert(1 + ("status" in names), ("recipe", recipe))
    columns += [("run_id", runs["run_id"])] if "run_id" in runs else []
    return format_table(pd.concat([column.rename(name) for name, column in columns], axis=1))


def _is_setting(name: str) -> bool:
    return name in _FIRST or name.startswith(("weight.", "config."))


def _columns_to_show(runs: pd.DataFrame) -> list[str]:
    """The usual columns, the settings that vary, then other measurements; of two that are equal, the first.

    A setting too long to read, such as a mixture's list of sources, comes last.
    """
    settings = [name for name in runs.columns if name.startswith("config.")]
    first = [*(name for name in _FIRST if name in runs), *(name for name in runs if name.startswith("weight."))]
    long = {name for name in settings if runs[name].iloc[:MAX_ROWS].astype(str).str.len().max() > _LONG_SETTING}
    kept: dict[tuple[object, ...], str] = {}
    for name in sorted(dict.fromkeys([*first, *settings, *runs.columns]), key=lambda name: name in long):
        column = runs[name].iloc[:MAX_ROWS]
        values = tuple(
            None if missing else str(value).removesuffix(".0")
            for value, missing in zip(column, column.isna(), strict=True)
        )
        # A task without laws has measurements of its own, which are worth showing even for a single run.
        always = name in _ALWAYS if "params" in runs else name not in (*settings, "flops")
        varies = len(set(values) if name in settings else set(values) - {None}) > 1
        if name not in _HIDDEN and any(values) and (always or varies):
            kept.setdefault((name,) if always else values, name)
            kept.setdefault(values, name)
    return list(dict.fromkeys(kept.values()))[:MAX_COLUMNS]


def common_settings(runs: pd.DataFrame) -> Sequence[tuple[str, str]]:
    """The config's values that every run shares."""
    settings = runs.loc[:, runs.columns.str.startswith("config.")].dropna(axis=1).astype(str)
    shared = settings.loc[:, settings.nunique() == 1].iloc[0]
    return [(str(name).removeprefix("config."), value) for name, value in shared.items()]
