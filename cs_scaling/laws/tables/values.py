"""A table's cells as numbers or as text."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from cs_scaling.errors import InputError
from cs_scaling.io.decimals import EVIDENCE_ROWS, MISSING, Kind, decimal_marks, own_unit, to_numbers
from cs_scaling.laws.tables.columns import NUMERIC, TEXT, Match

_PLAIN_NUMBER = re.compile(r"(?!0\d)[+-]?[\d.,]+(e[+-]?\d+)?", re.IGNORECASE)
"""Labels such as 1B or 007 are not."""
_MOST_LABELS = 1000
"""A column with more texts holds names or paths."""


def typed(cells: pd.DataFrame, matches: Sequence[Match], source: str, *, by_hand: bool) -> pd.DataFrame:
    """Our columns as floats or text, under our names; the user's other columns as numbers where they all are.

    Labels that may have been typed `by_hand` are given one spelling each.
    """
    numeric = [cells[match.theirs] for match in matches if match.ours in NUMERIC]
    written = (column.iloc[:EVIDENCE_ROWS] for column in numeric if column.dtype.kind == "O")
    marks = decimal_marks(cell for column in written for cell in column)
    ours = {match.ours for match in matches}
    columns: dict[str, Any] = {}
    for name, column in cells.items():
        meanings = [match for match in matches if match.theirs == name]
        for match in meanings:
            if match.ours in TEXT:
                columns[match.ours] = _text(column)
            else:
                place = f"{source}, column {name!r}"
                columns[match.ours] = to_numbers(column, place, marks, _kind(match)) * _scales(column, match, place)
        # A run's config stays whole.
        if not meanings or name.startswith("config.") or any(match.stands_in for match in meanings):
            kept = _text(column) if name in TEXT else _numbers_or_text(column, marks)
            if by_hand and name not in TEXT and kept.dtype.kind == "O":
                kept = _spelt_alike(kept)
            columns[f"{name} (unused)" if name in ours else name] = kept
    return pd.DataFrame(columns, index=cells.index)


def as_label(value: object) -> str:
    """A value as a file would write it: 3 for 3.0, and nothing for a missing one."""
    if value is None or value is pd.NA or (isinstance(value, float) and np.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    return str(value)


def label_key(label: str) -> str:
    """What the spellings of one label share: `Pile`, `pile.` and `ｐｉｌｅ`. Case does tell `A` from `a`."""
    plain = unicodedata.normalize("NFKC", label).strip().removesuffix(".")
    return plain.casefold() if sum(map(str.isalpha, plain)) > 1 else plain


def first_unreadable(column: pd.Series, numbers: pd.Series) -> str | None:
    """The first cell that holds something, but gave no number."""
    written = (cell for cell in column[numbers.isna()] if isinstance(cell, str))
    return next((cell[:40] for cell in written if cell.strip().casefold() not in MISSING), None)


def _spelt_alike(labels: pd.Series) -> pd.Series:
    """Each label in its commonest spelling."""
    spellings = labels.value_counts().index
    if len(spellings) > _MOST_LABELS:
        return labels
    commonest: dict[str, str] = {}
    usual = {label: commonest.setdefault(label_key(label), label) for label in spellings}
    return labels if len(commonest) == len(spellings) else labels.map(usual)


def _scales(column: pd.Series, match: Match, place: str) -> np.ndarray | float:
    """The header's unit for each cell that has none of its own."""
    if match.scale == 1 or column.dtype.kind != "O":
        return match.scale
    own = np.array(list(map(cache(own_unit), column.astype(str))))
    # Under `tokens (B)`, 500M is the whole count, but 1.2k may be 1,200 billions.
    doubtful = (own > 1) & (own < match.scale) & ((own == 1e3) | (match.ours == "flops"))
    if doubtful.any():
        raise InputError(
            f"{place}: {column.iloc[doubtful.argmax()]!r} could be the whole count, or a count of the header's unit. "
            "Give the unit in the header or in the cells, and not in both."
        )
    return np.where(own > 1, 1.0, match.scale)


def _kind(match: Match) -> Kind:
    if match.ours in ("loss", "lr"):
        return "small"
    return "count" if match.scale == 1 else "any"


def _text(column: pd.Series) -> pd.Series:
    """Text, less the apostrophe that keeps a spreadsheet from reading a cell as a formula."""
    codes, distinct = pd.factorize(column.map(as_label) if column.dtype == object else column, use_na_sentinel=False)
    cells = (unicodedata.normalize("NFC", as_label(cell)).strip() for cell in distinct)
    plain = [cell[1:] if cell.startswith(("'=", "'+", "'-", "'@")) else cell for cell in cells]
    return pd.Series([cell or None for cell in plain]).take(codes).set_axis(column.index)


def _numbers_or_text(column: pd.Series, marks: set[str]) -> pd.Series:
    if column.dtype.kind != "O":
        return column
    text = _text(column)
    written = [cell for cell in text.dropna().unique() if cell.casefold() not in MISSING]
    if not written or not all(map(_PLAIN_NUMBER.fullmatch, written)):
        return text
    try:
        numbers = to_numbers(text, str(column.name), marks)
    except InputError:
        return text
    if np.isnan(numbers[text.isin(written).to_numpy()]).any():
        return text
    integers = bool(np.all(np.abs(numbers) < 2**53)) and all(cell.lstrip("+-").isdigit() for cell in written)
    return pd.Series(numbers.astype(int) if integers else numbers, index=column.index)
