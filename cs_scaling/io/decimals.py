"""A file's cells as numbers, with the decimal mark settled by the evidence of the other cells."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable
from typing import Literal

import numpy as np

from cs_scaling.errors import InputError
from cs_scaling.io.units import parse_number

Kind = Literal["count", "small", "any"]
"""What a column holds. With no other evidence, `2,345` is 2345 as a count, and 2.345 as a small number."""

MISSING = {"", "-", "–", "—", "na", "n/a", "nan", "null", "none", "#n/a", "<na>"}
EVIDENCE_ROWS = 2000
"""How many cells of a column are enough to show how its file writes numbers."""

_WORDS = {"thousand": "k", "million": "m", "billion": "b", "bn": "b", "trillion": "t"}
_SHAPE = re.compile(r"([+-]?[\d.,]*\d[.,]?)((?:e[+-]?\d{1,3})?[kmbgt%]?)")
_UNCERTAINTY = re.compile(r"(?<=[^\s(])\s*((±|\+/?-|\\pm)\s*[\d.,]+(e[+-]?\d+)?%?|\((±\s*)?[\d.,]+\))\s*$")
_TWO_NUMBERS = re.compile(r"\d[.,]?\s+(?!\d{3}(?!\d))\d")  # a space inside one number comes before three digits
_READS_BOTH_WAYS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_WRITTEN_WITH = {
    ".": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?"),
    ",": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?"),
}


def to_numbers(cells: Collection[object], place: str, marks: Collection[str] = (), kind: Kind = "any") -> np.ndarray:
    """Floats, with NaN for a cell that holds no number. `marks` is the evidence of the rest of the file."""
    if getattr(cells, "dtype", None) in (np.float64, np.int64):
        return np.array(cells, float)
    if not _point_may_mark_thousands(cells, marks, kind) and (numbers := _plain_numbers(cells)) is not None:
        return numbers
    written = [cell if isinstance(cell, str | float) else str(cell) for cell in cells]
    distinct = dict.fromkeys(written)
    marks = decimal_marks(distinct) or marks
    values = {cell: _to_number(cell, place, marks, kind) for cell in distinct}
    return np.array([values[cell] for cell in written], dtype=float)


def decimal_marks(cells: Iterable[object]) -> set[str]:
    """The marks that some cell proves to be decimal: `2,35` and `1.300.000` prove the comma, `2,345` nothing.

    Programs write `1.2e18` with a point in any country, so it counts only where there is no other evidence.
    """
    plain: set[str] = set()
    scientific: set[str] = set()
    for cell in cells:
        if isinstance(cell, str) and (parts := _split(cell)) and len(possible := _possible_marks(parts[0])) == 1:
            (scientific if parts[1].startswith("e") else plain).update(possible)
    return plain or scientific


def own_unit(cell: object) -> float:
    """The factor of a cell's suffix: 1e6 for `25M`, and 1 where it has none."""
    parts = _split(cell) if isinstance(cell, str) else None
    return float(parse_number("1" + parts[1][-1])) if parts and parts[1][-1:].isalpha() else 1.0


def _point_may_mark_thousands(cells: Iterable[object], marks: Collection[str], kind: Kind) -> bool:
    if marks or kind != "count":
        return "," in marks
    return any(isinstance(cell, str) and _READS_BOTH_WAYS.fullmatch(cell) for cell in cells)


def _plain_numbers(cells: Collection[object]) -> np.ndarray | None:
    """The cells as floats, where Python reads each as it is."""
    try:
        return np.fromiter(np.asarray(cells, dtype=object), float)
    except (ValueError, TypeError, OverflowError):
        return None


def _split(cell: str) -> tuple[str, str] | None:
    """The digits of a number, and its exponent or suffix."""
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", r"^\g<0>", cell[:200])
    text = unicodedata.normalize("NFKC", text).casefold().replace("−", "-")
    text = _UNCERTAINTY.sub("", text)
    if _TWO_NUMBERS.search(text):
        return None
    text = re.sub(r"[\s_'’=\"]", "", text)
    text = re.sub(r"^10\^", "1e", text)
    text = re.sub(r"[x×*·]10(\^|\*\*)", "e", text)
    text = re.sub("|".join(_WORDS), lambda word: _WORDS[word[0]], text)
    match = _SHAPE.fullmatch(text)
    return (match[1], match[2]) if match else None


def _possible_marks(digits: str) -> list[str]:
    return [mark for mark, shape in _WRITTEN_WITH.items() if shape.fullmatch(digits)]


def _to_number(cell: str | float, place: str, marks: Collection[str], kind: Kind) -> float:
    if isinstance(cell, float):
        return cell
    if not (parts := _split(cell)):
        return math.inf if cell.casefold() in ("inf", "infinity") else math.nan
    digits, suffix = parts
    if not (possible := _possible_marks(digits)):
        return math.nan
    mark = _settle(digits[-4], suffix, marks, kind) if _READS_BOTH_WAYS.fullmatch(digits) else possible[0]
    if mark is None:
        whole, fraction = digits[:-4], digits[-3:] + suffix
        raise InputError(
            f"{place}: {cell!r} could be {whole}{fraction} or {whole}.{fraction}, and no other cell shows whether "
            "that mark is for thousands or decimals. Save the numbers with a decimal point and no thousands marks; "
            f"a decimal is plain with a fourth place, as in {whole}.{digits[-3:]}0."
        )
    digits = digits.replace("," if mark == "." else ".", "").replace(",", ".")
    return float(parse_number(digits + suffix.rstrip("%"))) / (100 if suffix.endswith("%") else 1)


def _settle(written: str, suffix: str, marks: Collection[str], kind: Kind) -> str | None:
    """The decimal mark for a cell such as `1,300`, which is `written` with a mark that reads both ways."""
    bare_count = kind == "count" and not suffix
    if suffix.startswith("e"):
        return written
    if bare_count and written == ",":
        return "."
    if len(marks) == 1:
        return next(iter(marks))
    if kind == "small" or (written == "." and not bare_count):
        return written
    return None
