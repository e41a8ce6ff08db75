"""A file's cells, whatever its format, with no meaning given to them yet."""

import csv
import io
import itertools
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from cs_scaling.errors import InputError
from cs_scaling.files import read_text
from cs_scaling.laws.tables.columns import recognise
from cs_scaling.units import format_bytes

MAX_BYTES = 256_000_000
MAX_ROWS = 1_000_000
MAX_COLUMNS = 5_000
_HEADER_LINES = 50
_PACKED = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\x80\x04", b"\x80\x05")
_NOT_A_RUN = re.compile(r"(grand )?totals?:?|sum|mean|average|:?-{3,}:?", re.IGNORECASE)


def check_size(source: object, rows: int, columns: int = 0) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"{source}: more than the limit of {MAX_ROWS:,} rows. Keep fewer points of each loss curve.")
    if columns > MAX_COLUMNS:
        raise InputError(f"{source}: more than the limit of {MAX_COLUMNS:,} columns. A table has one run to a row.")


def read_cells(path: Path, named: Collection[str] = ()) -> pd.DataFrame:
    """Read CSV, TSV, JSON, JSON Lines or Parquet, told apart by content. `named` are headers known to be there."""
    try:
        with path.open("rb") as file:
            magic = file.read(4) if path.is_file() else b""  # a pipe can be read only once
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}. Give a table or a sweep's folder.") from error
    if magic == b"PAR1":
        return _read_parquet(path)
    if magic.startswith(_PACKED):
        raise InputError(f"{path}: this is a workbook, an archive or a pickle. Unpack it, or save the table as CSV.")
    text = read_text(path, MAX_BYTES).lstrip("\ufeff").rstrip("\x1a\0")
    text = re.sub(r"(?m)^(```|//).*", "", text)  # a fence or a remark around pasted data
    if not text.strip():
        raise InputError(f"{path}: the file is empty. A table has a header, then one run to a row.")
    if re.match(r"\s*(\{|\[\s*[\[{\]])", text):
        return _read_json(text, path)
    check_size(path, text.count("\n") - 1)
    return _read_delimited(text, path, named)


def _read_parquet(path: Path) -> pd.DataFrame:
    import pyarrow
    import pyarrow.parquet

    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path}: larger than the limit of {format_bytes(MAX_BYTES)}. Is it the right file?")
    try:
        file = pyarrow.parquet.ParquetFile(path)
        check_size(path, file.metadata.num_rows, file.metadata.num_columns)
        return file.read().flatten().to_pandas(ignore_metadata=True)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: damaged Parquet ({error}). Write the file again.") from error


def _read_json(text: str, path: Path) -> pd.DataFrame:
    decoder, gap = json.JSONDecoder(parse_int=_json_integer), re.compile(r"[\s,]*")
    values: list[Any] = []
    position = len(text) - len(text.lstrip())
    check_size(path, text.count("}\n{"))
    try:
        while position < len(text):
            value, position = decoder.raw_decode(text, position)
            values.append(value)
            position = gap.match(text, position).end()  # type: ignore[union-attr]
        return _json_table(values[0] if len(values) == 1 else values, path)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}. Mend that line.") from error
    except RecursionError as error:
        raise InputError(f"{path}: the JSON is nested too deeply. Write a list with one object a run.") from error


def _json_integer(digits: str) -> float:
    return int(digits) if len(digits) < 18 else float(digits)


def _json_table(value: Any, path: Path) -> pd.DataFrame:
    if isinstance(value, dict):
        parts = list(value.values())
        lists = [part for part in parts if isinstance(part, list) and part and isinstance(part[0], dict)]
        if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
            value = [value["columns"], *value["data"]]
        elif len(lists) == 1:
            value = lists[0]
        elif parts and all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts):
            value = [list(value), *map(list, zip(*parts, strict=True))]
        elif parts and all(isinstance(part, dict) for part in parts):
            by_column = sum(recognise(key) is not None for key in value) >= 2
            value = pd.DataFrame(value, dtype=object).to_dict("records") if by_column else parts
        else:
            value = [value]
    check_size(path, len(value))
    if all(isinstance(row, dict) for row in value):
        check_size(path, 0, len({key for row in value for key in row}))
        return pd.json_normalize(value)
    if all(isinstance(row, list) and len(row) == len(value[0]) for row in value):
        return pd.DataFrame(value[1:], columns=[str(name) for name in value[0]])
    raise InputError(f'{path}: the JSON is not a table. Write a list like [{{"params": 1e6, "loss": 3.1, ...}}, ...].')


def _records(text: str, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, [cell.strip().strip("\ufeff\u200b") for cell in cells]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Is a quotation mark left open?") from error


def _find_header(text: str, path: Path, named: Collection[str]) -> tuple[str, int, list[str]]:
    """The delimiter and line that give the most known column names, so that a title above them is passed over."""

    def promise(candidate: tuple[str, int, list[str]]) -> tuple[int, int]:
        delimiter, _, cells = candidate
        known = sum(cell in named or recognise(cell) is not None for cell in cells[:MAX_COLUMNS])
        if delimiter == " " and known < 2:
            return 0, 0
        return known, sum(bool(re.match(r"[^\W\d]", cell)) for cell in cells)

    head = text[:100_000]
    candidates = [
        (delimiter, line, cells)
        for delimiter in ",\t;|"
        for line, cells in itertools.islice(_records(head, delimiter, path), _HEADER_LINES)
    ]
    best = max(candidates, key=promise)
    if len(best[2]) < 2:  # spaces separate columns only where nothing else does, since they also separate words
        spaced = itertools.islice(_records(head, " ", path), _HEADER_LINES)
        best = max([best, *((" ", line, cells) for line, cells in spaced)], key=promise)
    if not promise(best)[1]:
        raise InputError(f"{path}: no header was found. Name the columns in the first line: params,tokens,loss")
    return best


def _read_delimited(text: str, path: Path, named: Collection[str]) -> pd.DataFrame:
    check_size(path, 0, max(map(text.partition("\n")[0].count, ",\t;")))
    delimiter, header_line, header = _find_header(text, path, named)
    width = len(header)
    rows: list[list[str]] = []
    for line, cells in _records(text, delimiter, path):
        first = next(filter(None, cells), "")
        remark = first.startswith("#") and not any(cells[1:])
        if line <= header_line or not first or cells == header or remark or first.startswith("# "):
            continue
        if _NOT_A_RUN.fullmatch(cells[0] or first) and not (rows and rows[-1][0] == first):
            continue
        if any(cells[width:]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells under a header of {width}. "
                f'Put quotation marks around any cell that holds {delimiter!r}, as in "1{delimiter}300".'
            )
        if any(cell.count("\n") and cell.count(delimiter) >= width - 1 > 0 for cell in cells) and len(cells) != width:
            raise InputError(f"{path}: a quotation mark left open swallows the rows up to line {line}. Close it.")
        rows.append(cells[:width] + [""] * (width - len(cells)))
    return pd.DataFrame(rows, columns=[header[0].lstrip("# ") or header[0], *header[1:]], dtype=object)
