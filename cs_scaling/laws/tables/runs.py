"""`load_runs`: from a file, a folder or a DataFrame to the runs table."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from cs_scaling.errors import InputError, did_you_mean
from cs_scaling.io.bucket_path import AnyPath, BucketPath
from cs_scaling.io.delimited import commented_out
from cs_scaling.io.files import GivenPath, reachable
from cs_scaling.io.nested import spread_dicts
from cs_scaling.io.summaries import summary_rows
from cs_scaling.io.tables import MAX_BYTES, check_size, detect_format, read_table, read_workbook
from cs_scaling.laws.tables.columns import ESSENTIAL, find_column, is_unit, match_columns, recognise, with_unit
from cs_scaling.laws.tables.values import as_label, first_unreadable, typed
from cs_scaling.laws.tables.where import matching_rows

Table: TypeAlias = GivenPath | pd.DataFrame | Sequence[Mapping[str, Any]] | Mapping[str, Any]
"""A file, a sweep's folder, a DataFrame, a list of rows or a mapping of columns."""

DERIVED = {"flops": "6·params·tokens", "tokens": "flops/(6·params)", "params": "flops/(6·tokens)"}
_ABOUT_A_LOSS = re.compile(r"scal|weight|coef|std|aux|spike|type|fn|func|z.?loss", re.IGNORECASE)
"""What marks a column such as `loss_scale` as no loss."""


@dataclass(frozen=True)
class Origin:
    """Where a runs table came from: its source, the user's name for each of our columns, and notes on that choice."""

    source: str = "the table"
    columns: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    skipped: list[tuple[int, str]] = field(default_factory=list)
    """The file's rows that are no runs, each by its number and with the reason."""
    unreadable: dict[str, str] = field(default_factory=dict)
    """For each of our columns with cells that gave no number, the first of them."""


def origin(runs: pd.DataFrame) -> Origin:
    return Origin(**runs.attrs.get("cs_scaling", {}))


def is_sweep(runs: pd.DataFrame) -> bool:
    """Whether one of our sweeps wrote the table, so that its counts are exact and its settings are all `config.`."""
    return {"run_id", "trunk_id"} <= set(runs.columns)


def gives_lengths(runs: pd.DataFrame) -> bool:
    return "tokens" in runs or "flops" in runs


def at_one_length(runs: pd.DataFrame) -> pd.DataFrame:
    """A table of sizes and experts need not give the one length of all its runs. Any then stands in for it."""
    if gives_lengths(runs) or not {"params", "experts"} <= set(runs.columns):
        return runs
    return runs.assign(tokens=(tokens := 1e11), flops=6 * tokens * runs["params"])


def load_runs(table: Table, *, columns: Mapping[str, str] | None = None, where: str | None = None) -> pd.DataFrame:
    """Read a table of runs, and give its columns our names.

    Of `params`, `tokens` and `flops`, any two give the third. `columns` maps our names to the table's, as in
    `{"loss": "smooth loss"}`, and `where` keeps the rows that meet a condition such as `"data == 'c4'"`.
    Failed runs stay in the table: a fit leaves them out and says why. The row that messages call n has index n − 1.
    """
    chosen = dict(columns or {})
    cells, before = _cells(table, chosen)
    runs = _interpreted(cells, before, chosen, derive=True)
    return _where(runs, where) if where else runs


def load_sizes(table: Table, columns: Mapping[str, str]) -> pd.DataFrame:
    """Read the sizes that a table gives, and derive none. Choices of column apply where it has those columns."""
    cells, before = _cells(table, columns)
    losses = [name for name in cells.columns if (match := recognise(name)) and match.ours == "loss"]
    chosen = {
        ours: name
        for ours, name in columns.items()
        if ours in (*DERIVED, "experts") and find_column(name, cells.columns)
    }
    cells = cells.rename(columns={name: f"{name} (unused)" for name in losses})
    return _interpreted(cells, before, chosen, derive=False).drop(columns="loss", errors="ignore")


def _where(runs: pd.DataFrame, condition: str) -> pd.DataFrame:
    named: dict[str, pd.Series] = {}
    kept = runs[matching_rows(condition, lambda name: named.setdefault(name, runs[column_name(runs, name)]))]
    if kept.empty:
        found = "; ".join(f"{name} has {_some_values(column)}" for name, column in named.items())
        raise InputError(f'{origin(runs).source}: no row meets --where "{condition}". Check its values: {found}.')
    return kept


def _some_values(column: pd.Series, limit: int = 8) -> str:
    if column.dtype.kind in "iuf" and column.nunique() > limit:
        return f"{column.min():.4g} to {column.max():.4g}"
    labels = column.dropna().astype(object).map(as_label).unique()
    more = f" and {len(labels) - limit:,} more" if len(labels) > limit else ""
    return ", ".join(repr(label[:60]) for label in labels[:limit]) + more or "none"


def _interpreted(cells: pd.DataFrame, before: Origin, chosen: Mapping[str, str], *, derive: bool) -> pd.DataFrame:
    if cells.empty:
        raise InputError(f"{before.source}: the table has no rows. It needs a header, then one run to a row.")
    matches, notes = match_columns(list(cells.columns), chosen, before.source)
    runs = typed(cells, matches, before.source, by_hand=not is_sweep(cells))
    unreadable = {ours: cell for ours, cell in before.unreadable.items() if ours not in chosen}
    for match in matches:
        if match.ours in ESSENTIAL and (cell := first_unreadable(cells[match.theirs], runs[match.ours])):
            unreadable[match.ours] = cell
    used = {match.ours: before.columns.get(match.theirs, match.theirs) for match in matches}
    if not derive or chosen.keys() & DERIVED.keys():  # what followed from the old choice must follow from the new
        runs = runs.drop(columns=[name for name, rule in DERIVED.items() if used.get(name) == rule])
    if derive and DERIVED.keys() <= set(runs.columns) and (runs["flops"] == 0).all():  # as from a task that counts none
        runs = runs.drop(columns="flops")
    if "experts" in runs:  # a dense run is left blank, or given none
        runs["experts"] = runs["experts"].fillna(1).replace(0, 1)
    if derive:
        used |= _complete(runs)
    if before.columns and "loss" not in chosen:
        notes = before.notes
    runs.attrs = {"cs_scaling": asdict(replace(before, columns=used, notes=notes, unreadable=unreadable))}
    return runs


def column_name(runs: pd.DataFrame, name: str) -> str:
    """The column that a user means: by our name, by the file's, or by a config path without its prefix."""
    ours = {theirs: ours for ours, theirs in origin(runs).columns.items() if ours in runs}
    if found := find_column(name, runs.columns):
        return found
    if found := find_column(name, ours):
        return ours[found]
    if (match := recognise(name)) and match.ours in runs:
        return match.ours
    raise InputError(f"{origin(runs).source}: there is no column {name!r}. {did_you_mean(name, runs.columns)}")


def split_runs(runs: pd.DataFrame, by: str) -> dict[str, pd.DataFrame]:
    """The table's rows for each value of a column, in order of first appearance."""
    labels = runs[column_name(runs, by)].astype(object).map(as_label)
    return {label: runs[labels == label] for label in labels.unique()}


def require(runs: pd.DataFrame, names: Sequence[str]) -> None:
    """Refuse a table that lacks one of these columns, with the flag that would supply it."""
    for name in names:
        if name not in runs:
            spare = [column for column in runs.columns if column not in ESSENTIAL and not _ABOUT_A_LOSS.search(column)]
            rule = " Any two of params, tokens and flops will do." if name in DERIVED else ""
            if rule and origin(runs).columns.get("flops") == "total_flos":
                rule += " Hugging Face's Trainer logs tokens only with include_num_input_tokens_seen."
            raise InputError(
                f"{origin(runs).source}: no column gives {name}.{rule} The columns are "
                f'{", ".join(map(repr, runs.columns[:40]))}. Name the right one: --column {name}="'
                f'{next((column for column in spare if name[:4] in column.lower()), "NAME")}"'
            )


def _cells(table: Table, chosen: Mapping[str, str]) -> tuple[pd.DataFrame, Origin]:
    if isinstance(table, str | os.PathLike | BucketPath):
        path = reachable(table)
        if path.is_dir():
            from cs_scaling.store.locate import results_in  # a plain table is read without loading the configs

            path = results_in(path)
        cells, before = _read_file(path, chosen.values())
    else:
        cells, before = _frame(table), origin(table) if isinstance(table, pd.DataFrame) else Origin()
    cells = _named_once(cells, before.source)
    return cells if is_sweep(cells) else _named_once(spread_dicts(cells), before.source), before


def _read_file(path: AnyPath, chosen: Collection[str]) -> tuple[pd.DataFrame, Origin]:
    """The cells of a file's runs. A workbook's tables are joined, with a column that names each row's sheet."""
    if path.suffix.lower() in (".yaml", ".yml") and path.exists():
        raise InputError(f"{path}: a grid file is not a table. Give its sweep's folder, such as runs/{path.stem}.")

    def is_known(name: str) -> object:
        return find_column(name, chosen) or recognise(name)

    if detect_format(path, MAX_BYTES, "Give a table or a sweep's folder.") == "workbook":
        sheets = read_workbook(path, is_known)
    else:
        cells, file_format = read_table(path, is_known)
        if file_format != "delimited":
            return cells, Origin(str(path))
        sheets = {"": cells}
    tables, skipped, start = [], [], 0
    for name, sheet in sheets.items():
        sheet = _with_units(sheet)
        sheet.index = pd.RangeIndex(start, start := start + len(sheet))
        reasons = _other_rows(sheet)
        skipped += [(index + 1, reason) for index, reason in sorted(reasons.items())]
        table = _named_once(sheet.drop(index=list(reasons)), str(path))
        tables.append(table.assign(sheet=name) if len(sheets) > 1 and "sheet" not in table else table)
    return pd.concat(tables), Origin(str(path), skipped=skipped)


def _with_units(cells: pd.DataFrame) -> pd.DataFrame:
    """The cells, with any row of units folded into the header."""
    if len(cells) and all(map(is_unit, cells.iloc[0])):
        return cells.iloc[1:].set_axis(list(map(with_unit, cells.columns, cells.iloc[0])), axis="columns")
    return cells


def _other_rows(cells: pd.DataFrame) -> dict[int, str]:
    """The index of each row that is no run, and what it is."""
    commented = cells.index[sorted(commented_out(cells.to_numpy().tolist()))]
    cells = cells.drop(index=commented)
    measured = [i for i, name in enumerate(cells.columns) if (match := recognise(name)) and match.ours in ESSENTIAL]
    summaries = cells.index[sorted(summary_rows(cells.to_numpy().tolist(), measured or range(cells.shape[1])))]
    reasons = dict.fromkeys(commented, "the row is commented out with #")
    return reasons | dict.fromkeys(summaries, "the row is a total or an average of others")


def _frame(table: Any) -> pd.DataFrame:
    """A table given in Python, with an index that numbers its rows."""
    if isinstance(table, list | tuple) and any(isinstance(row, str | os.PathLike) for row in table):
        raise InputError("Give one table, not a list of files. To join some: pd.concat(map(load_runs, paths))")
    is_one_row = isinstance(table, Mapping) and all(map(np.isscalar, table.values()))
    try:
        cells = pd.DataFrame([table] if is_one_row else table)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{table!r:.60} is not a table ({error}). Give a path, a DataFrame, a list of rows or a mapping of columns."
        ) from error
    check_size(Origin.source, *cells.shape)
    if any(name is not None and name not in cells for name in cells.index.names):
        cells = cells.reset_index()
    if not (pd.api.types.is_integer_dtype(cells.index) and cells.index.is_unique):
        cells = cells.reset_index(drop=True)
    return cells


def _named_once(cells: pd.DataFrame, source: str) -> pd.DataFrame:
    """The columns that have a name. Of two with one name, the second gets its position too, unless they are equal."""
    named: dict[str, pd.Series] = {}
    for position, header in enumerate(cells.columns):
        name, values = str(header).strip(), cells.iloc[:, position]
        if name in named and not values.equals(named[name]):
            if (match := recognise(name)) and match.ours in ESSENTIAL:
                raise InputError(f"{source}: two different columns are both named {name!r}. Rename one.")
            name = f"{name} ({position + 1})"
        if name:
            named[name] = values
    return pd.DataFrame(named)


def _complete(runs: pd.DataFrame) -> dict[str, str]:
    """Fill in whichever of params, tokens and flops is absent or blank, and say which columns are new."""
    absent = [name for name in DERIVED if name not in runs]
    if len(absent) > 1:
        return {}
    params, tokens, flops = (runs.get(name, np.nan) for name in ("params", "tokens", "flops"))
    implied = {"flops": 6 * params * tokens, "tokens": flops / (6 * params), "params": flops / (6 * tokens)}
    for name, values in implied.items():
        runs[name] = runs[name].fillna(values) if name in runs else values
    return {name: DERIVED[name] for name in absent}
