"""Measured lengths from a file, which is told apart by its content."""

import csv
import io
import json
import math
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cs_scaling.errors import InputError, did_you_mean
from cs_scaling.files import read_text
from cs_scaling.units import format_bytes

MAX_BYTES = 200_000_000
_HEAD_LINES = 50
_MEANS_LENGTH = re.compile(r"((response|completion|output|generation|num|n) )*(len|lengths?|tokens|durations?|seconds)")
_SUMMARY = re.compile(r"(grand )?totals?:?|sum|mean|average|-{3,}", re.IGNORECASE)
_NUMERIC = re.compile(r"[+-]?[.,]?\d[\d.,_'’\s]*(e[+-]?\d+)?", re.IGNORECASE)
_VALUE = re.compile(rf"{_NUMERIC.pattern}|nan|[+-]?inf|n/?a|null|#.+[!?]|#n/a|\S+ \d+\.\d+", re.IGNORECASE)
"""What stands where a number should, and so is never passed over as a header."""
_REMARK = re.compile(r"^(```|//|#(?!\S+[!?]$|N/A|[,;\t])).*", re.MULTILINE)
_WRITTEN_WITH = {
    ".": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?(e[+-]?\d+)?", re.IGNORECASE),
    ",": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?(e[+-]?\d+)?", re.IGNORECASE),
}

Cells = tuple[str, Sequence[int], Sequence[object]]
"""What places are called, each cell's place, and the cells."""


def read_lengths(path: Path, column: str | None = None) -> np.ndarray:
    """The file's lengths in order, each positive and finite."""
    try:
        with path.open("rb") as file:
            magic = file.read(4)
        size = path.stat().st_size
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}. Give a file of response lengths.") from error
    if size > MAX_BYTES:
        raise InputError(f"{path}: larger than the limit of {format_bytes(MAX_BYTES)}. Keep a sample, and resample it.")
    if magic.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"\x80")):
        raise InputError(f"{path}: this is a workbook, an archive or a pickle. Save the lengths as CSV or .npy.")
    if magic in (b"\x93NUM", b"PAR1"):
        unit, places, cells = _binary_cells(path, magic == b"PAR1", column)
    else:
        text = _REMARK.sub("", unicodedata.normalize("NFKC", read_text(path, MAX_BYTES).strip("\ufeff\x1a\0")))
        reader = _json_cells if re.match(r"\s*[\[{]", text) else _delimited_cells
        unit, places, cells = reader(text, path, column)
    if not len(cells):
        raise InputError(f"{path}: holds no lengths. Write one positive number to a line.")
    values = _numbers(cells, path)
    for index in np.flatnonzero(~(np.isfinite(values) & (values > 0)))[:1]:
        raise InputError(
            f"{path}, {unit} {places[index]}: expected a positive length, found {str(cells[index])!r:.40}. "
            "Mend or remove it."
        )
    return values


def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", name.casefold()))


def _choose(names: Sequence[str], column: str | None, path: Path) -> int:
    if column is None:
        named = [i for i, name in enumerate(names) if name.strip()]
        found = named if len(named) == 1 else [i for i in named if _MEANS_LENGTH.fullmatch(_words(names[i]))]
    else:
        found = [i for i, name in enumerate(names) if _words(name) == _words(column)]
        if not found:
            raise InputError(f"{path}: has no column {column!r}. {did_you_mean(column, names[:30])}")
    if len(found) != 1:
        raise InputError(f"{path}: which of {', '.join(names)[:300]} holds the lengths? Name one as column.")
    return found[0]


def _binary_cells(path: Path, parquet: bool, column: str | None) -> Cells:
    try:
        if parquet:
            from pyarrow.parquet import ParquetFile

            file = ParquetFile(path)
            names = file.schema_arrow.names
            values = file.read([names[_choose(names, column, path)]]).column(0).to_numpy()
        else:
            values = np.load(path, mmap_mode="r", allow_pickle=False)
    except InputError:
        raise
    except Exception as error:  # Arrow and NumPy's header parser raise many kinds
        raise InputError(f"{path}: cannot be read as numbers: {error}. Write the file again.") from error
    if values.dtype.kind not in "iuf" or sum(size > 1 for size in values.shape) > 1:
        raise InputError(f"{path}: expected one row of numbers, found {values.dtype} of shape {values.shape}.")
    return "item", range(1, values.size + 1), values.ravel().tolist()


def _json_cells(text: str, path: Path, column: str | None) -> Cells:
    try:
        try:
            items = json.loads(text)
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":
                raise
            items = json.loads("[" + re.sub(r"(?<=\S)(\s*\n)(?=\s*\S)", r",\1", text) + "]")  # JSON Lines
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON: {error}. Mend it there.") from error
    if isinstance(items, dict):
        lists = {name: value for name, value in items.items() if isinstance(value, list)}
        wraps_records = len(lists) == 1 and all(isinstance(item, dict) for item in next(iter(lists.values())))
        wanted = None if wraps_records else column
        items = list(lists.values())[_choose(list(lists), wanted, path)] if lists else [items]
    if items and isinstance(items[0], dict):
        key = list(items[0])[_choose(list(items[0]), column, path)]
        items = [item.get(key) if isinstance(item, dict) else item for item in items]
    return "item", range(1, len(items) + 1), items


def _rows(text: str, delimiter: str, path: Path) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip().strip("\ufeff\u200b") for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Write one length to a line.") from error
    return [(line, cells) for line, cells in rows if any(cells)]


def _delimited_cells(text: str, path: Path, column: str | None) -> Cells:
    head = [line for line in text.split("\n", _HEAD_LINES)[:_HEAD_LINES] if re.search(r"\d", line)]
    delimiter = next((mark for mark in "\t;|" if 2 * sum(mark in line for line in head) > len(head)), ",")
    rows = _rows(text, delimiter, path)
    first = next((i for i, (_, cells) in enumerate(rows) if any(map(_VALUE.fullmatch, cells))), len(rows))
    # Of the lines above the first number, the last with the most words: a title has fewer, as has a row of units.
    header = max(
        (cells for _, cells in reversed(rows[:first])), key=lambda row: sum(map(bool, map(_words, row))), default=[]
    )
    if not header and len(rows) > 1 and delimiter == "," and all(len(cells) == 2 and cells[1] for _, cells in rows):
        raise InputError(f"{path}: are these two columns, or decimal commas? Add a header that names each column.")
    if len(header) < 2 and len(rows) > first + 1 and delimiter == "," and not any('"' in line for line in head):
        rows = [(line, [",".join(cells).rstrip(",")]) for line, cells in rows]  # one column, so commas are in numbers
    rows = [(n, cells) for n, cells in rows[first:] if cells != header and not _SUMMARY.fullmatch(cells[0])]
    if not header and column is not None:
        raise InputError(f"{path}: has no header, so no column {column!r}. Remove column, or add the header.")
    if not header and len(rows) == 1:
        cells = [part for cell in rows[0][1] for part in cell.split()]
        return "item", range(1, len(cells) + 1), cells
    index = _choose(header, column, path) if header and rows else 0
    for line, cells in rows:
        if any(cells[max(1, len(header)) :]):
            raise InputError(f"{path}, line {line}: more cells than the header names. Give each column a name.")
    return "line", [line for line, _ in rows], [cells[index] if index < len(cells) else "" for _, cells in rows]


def _numbers(cells: Sequence[object], path: Path) -> np.ndarray:
    """NaN where a cell holds no number. The decimal mark is the one under which all cells read."""
    if set(map(type, cells)) <= {float}:
        return np.array(cells, float)
    texts = [re.sub(r"(?<=\d)[\s_'’](?=\d{3}(?!\d))", "", str(cell).strip()) for cell in cells]
    distinct = [text for text in set(texts) if _NUMERIC.fullmatch(text)]
    reads = {mark: sum(bool(shape.fullmatch(text)) for text in distinct) for mark, shape in _WRITTEN_WITH.items()}
    mark = "," if reads[","] > reads["."] else "."
    if reads[","] == reads["."] and all("," in text for text in distinct) and distinct:
        raise InputError(
            f"{path}: the comma in {min(distinct)!r} could mark thousands or decimals. "
            "Save the numbers with a decimal point and no thousands marks."
        )
    plain = str.maketrans({",": None} if mark == "." else {".": None, ",": "."})
    values = {text: float(text.translate(plain)) for text in distinct if _WRITTEN_WITH[mark].fullmatch(text)}
    return np.array([values.get(text, math.nan) for text in texts])
