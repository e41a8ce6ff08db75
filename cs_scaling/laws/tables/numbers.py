"""Columns of text as numbers, with the decimal mark settled by the evidence of the whole table."""

import math
import re
import unicodedata
from collections.abc import Iterable

import numpy as np
import pandas as pd

from cs_scaling.errors import InputError
from cs_scaling.units import parse_number

MISSING = {"", "-", "–", "—", "na", "n/a", "nan", "null", "none", "#n/a", "<na>"}
_WORDS = {"thousand": "k", "million": "m", "billion": "b", "bn": "b", "trillion": "t"}
_SHAPE = re.compile(r"([+-]?[\d.,]*\d[.,]?)((?:e[+-]?\d{1,3})?[kmbgt%]?)")
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_WRITTEN_WITH = {
    ".": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?"),
    ",": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?"),
}


def _split(cell: object) -> tuple[str, str] | None:
    """The digits of a number, and its exponent or suffix."""
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", r"^\g<0>", str(cell)[:200])
    text = re.sub(r"[\s_'’=\"]", "", unicodedata.normalize("NFKC", text).casefold()).replace("−", "-")
    text = re.sub(r"^10\^", "1e", text)
    text = re.sub(r"[x×*·]10(\^|\*\*)", "e", text)
    text = re.sub("|".join(_WORDS), lambda word: _WORDS[word[0]], text)
    match = _SHAPE.fullmatch(text)
    return (match[1], match[2]) if match else None


def decimal_marks(cells: Iterable[object]) -> set[str]:
    """The marks that some cell proves to be decimal: `2,35` and `1.300.000` prove the comma, `2,345` nothing."""
    marks: set[str] = set()
    for cell in cells:
        if isinstance(cell, str) and (parts := _split(cell)):
            possible = [mark for mark, shape in _WRITTEN_WITH.items() if shape.fullmatch(parts[0])]
            marks.update(possible if len(possible) == 1 else ())
    return marks


def _plain_numbers(column: pd.Series) -> np.ndarray | None:
    """The column as floats, where Python reads every cell as it is."""
    try:
        return np.array(column.to_numpy(dtype=object, na_value=np.nan), dtype=float)
    except (ValueError, TypeError, OverflowError):
        return None


def to_numbers(column: pd.Series, place: str, marks: Iterable[str] = (), *, whole: bool = False) -> np.ndarray:
    """Floats, with NaN for a cell that holds no number. `marks` is the table's evidence; `whole` marks a count."""
    marks = set(marks)
    if "," not in marks and (numbers := _plain_numbers(column)) is not None:
        return numbers
    cells = [cell if isinstance(cell, str | float) else str(cell) for cell in column]
    distinct = dict.fromkeys(cells)
    marks = decimal_marks(distinct) or marks
    values = {cell: _to_number(cell, place, marks, whole) for cell in distinct}
    return np.array([values[cell] for cell in cells], dtype=float)


def _to_number(cell: str | float, place: str, marks: set[str], whole: bool) -> float:
    if isinstance(cell, float):
        return cell
    if not (parts := _split(cell)):
        return math.inf if cell.casefold() in ("inf", "infinity") else math.nan
    digits, suffix = parts
    possible = [mark for mark, shape in _WRITTEN_WITH.items() if shape.fullmatch(digits)]
    if not possible:
        return math.nan
    mark = _settle(cell, digits, suffix, place, marks, whole) if _EITHER.fullmatch(digits) else possible[0]
    digits = digits.replace("," if mark == "." else ".", "").replace(",", ".")
    return float(parse_number(digits + suffix.rstrip("%"))) / (100 if suffix.endswith("%") else 1)


def _settle(cell: str, digits: str, suffix: str, place: str, marks: set[str], whole: bool) -> str:
    """The decimal mark of a cell such as `1,300`, which reads both ways."""
    written = digits[-4]
    if suffix.startswith("e"):
        return written
    if whole and not suffix and written == ",":
        return "."
    if len(marks) == 1:
        return next(iter(marks))
    if written == ".":
        return "."
    raise InputError(
        f"{place}: {cell!r} could be {digits.replace(',', '')}{suffix} or {digits.replace(',', '.')}{suffix}, and "
        "the rest of the table does not settle it. Save the numbers with a decimal point and no thousands marks."
    )
