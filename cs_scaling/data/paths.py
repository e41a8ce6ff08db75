"""From the paths that people type to lists of files, in an order that no file system or locale changes."""

import glob
import os
import re
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import islice
from pathlib import Path

from cs_scaling.errors import InputError
from cs_scaling.io.bucket_client import BucketError
from cs_scaling.io.bucket_path import AnyPath, BucketPath
from cs_scaling.io.files import is_file, location, unreadable
from cs_scaling.store.locate import is_written_by_sweeps

MARKER = ".cs_scaling_data"
"""Lies in the folders that we write, so that they are never read as text."""

TOKEN_SUFFIXES = (".bin", ".npy")
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".parquet": "parquet"}
_TABLES = (".csv", ".tsv")
TEXT_SUFFIXES = (".txt", ".md", *_FORMATS, *_COMPRESSED)
_NOT_TEXT = (
    *TOKEN_SUFFIXES, ".png", ".jpg", ".jpeg", ".gif", ".webp", ".ico", ".pdf", ".doc", ".docx", ".xlsx", ".epub",
    ".zip", ".mp3", ".mp4", ".wav", ".pyc", ".so", ".o", ".db", ".pkl", ".idx", ".crc",
)  # fmt: skip
_INDEX_NAME = re.compile(r"(.*[._-])?(idx|index|indices|offsets|lengths|sizes)(\.npy|\.bin)?", re.IGNORECASE)
_CERTAINLY_AN_INDEX = re.compile(r".*(\.idx|indexmap.*|(doc|document|sample|shuffle|dataset)_(idx|index)\.npy)")
_NOT_LIBRARY = {"test", "tests", "idle_test", "site-packages", "dist-packages", "__pycache__"}
_GENERATED = "encodings"  # near-identical tables, which would stand on both sides of the split
_OF_THIS_INSTALLATION = ("_sysconfigdata", "config-", "sitecustomize")


class MissingFiles(InputError):
    """The data is not on this machine, which a dry run allows."""


def format_of(path: AnyPath) -> str:
    """By the file's name: text, jsonl or parquet."""
    return _FORMATS.get(_inner_suffix(path), "text")


def _inner_suffix(path: AnyPath) -> str:
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


def make_own_folder(folder: Path) -> None:
    if not _is_own(folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / MARKER).touch()


def _is_own(folder: AnyPath) -> bool:
    return is_file(folder / MARKER)


def _is_store(folder: AnyPath) -> bool:
    """Also after a copy that left out hidden files."""
    return _is_own(folder) or all(is_file(folder / name) for name in ("store.json", "token_ends.bin"))


def python_source_files() -> list[AnyPath]:
    """The standard library's modules."""

    def wanted(name: str) -> bool:
        return name not in _NOT_LIBRARY and name != _GENERATED and not name.startswith(_OF_THIS_INSTALLATION)

    root = Path(sysconfig.get_path("stdlib"))
    files = [path for path in _walk(root, wanted) if path.suffix == ".py"] if root.is_dir() else []
    if not files:
        raise MissingFiles(f"{root}: this Python has no source files. Use your own: data: {{kind: text, path: ...}}.")
    return files


def text_files(patterns: Sequence[str]) -> tuple[list[AnyPath], list[str]]:
    """The files that `patterns` name, and warnings about those that were left out or may not be meant."""
    files, skipped = [], []
    is_ours = cache(_is_store)
    for pattern in patterns:
        found, named, matched = [], location(pattern), matches(pattern)
        if is_ours(named):
            raise InputError(f"{pattern}: holds tokens, not text. Use data: {{kind: tokens, path: ...}}.")
        for match in matched:
            for path in _walk(match) if match.is_dir() else [match]:
                if path == named:
                    found.append(path)
                elif any(map(is_ours, path.parents)):
                    continue
                elif path.suffix.lower() in _NOT_TEXT:
                    skipped.append(path)
                else:
                    found.append(path)
        if not found:
            raise InputError(f"{pattern}: holds no text files. For .bin or .npy files, use kind: tokens.")
        files += found
    warnings = [f"Left out {len(skipped)} files that are not text, such as {skipped[0]}."] if skipped else []
    return list(dict.fromkeys(files)), warnings + _odd_file_warnings(files)


def _odd_file_warnings(files: Sequence[AnyPath]) -> list[str]:
    """Warnings about files that are read as plain text, though they hardly look like a corpus's documents."""
    plain = [path for path in files if format_of(path) == "text"]
    warnings = []
    if tables := [path for path in plain if _inner_suffix(path) in _TABLES]:
        warnings.append(
            f"{tables[0]}: a table is read whole, as one document. "
            "For a document a row, save it as JSON Lines or Parquet."
        )
    if len(plain) < len(files) and (notes := [path for path in plain if path.stem.upper() in ("README", "LICENSE")]):
        warnings.append(f"{notes[0]}: is read as a document too. To leave it out, name the data with a glob.")
    return warnings


def holds_tokens(pattern: str) -> bool:
    """Whether a path or a glob names a prepared folder, or has a token file among its first hundred files."""
    found = matches(pattern)
    if _is_store(found[0]):
        return True
    files = (path for match in found for path in (_walk(match) if match.is_dir() else [match]))
    return any(path.suffix.lower() in TOKEN_SUFFIXES for path in islice(files, 100))


def token_paths(patterns: Sequence[str]) -> list[AnyPath]:
    """The token files and the folders written by `prepare` that `patterns` name."""
    paths, is_store = [], cache(_is_store)
    for pattern in patterns:
        found = []
        for match in matches(pattern):
            if match.is_dir() and not _is_store(match):
                found += [path for path in _walk(match) if path.suffix.lower() in TOKEN_SUFFIXES]
            else:
                found.append(match)
        if not found:
            raise InputError(f"{pattern}: holds no .bin or .npy files. For text, use kind: text.")
        paths += [path.parent if path.is_file() and is_store(path.parent) else path for path in found]
    return list(dict.fromkeys(paths))


def without_indexes(found: Sequence[AnyPath], patterns: Sequence[str]) -> tuple[list[AnyPath], list[str]]:
    """The paths that hold tokens, and a warning about those left out. Megatron's .idx stands for its .bin.

    A file that is only named like an index is kept if its name was typed in full.
    """
    kept, skipped, typed = [], [], set(map(location, patterns))
    for path in found:
        if path.suffix == ".idx" and path.with_suffix(".bin").is_file():
            kept.append(path.with_suffix(".bin"))
        elif path.is_dir():
            kept.append(path)
        elif _CERTAINLY_AN_INDEX.fullmatch(path.name) or (_INDEX_NAME.fullmatch(path.name) and path not in typed):
            skipped.append(path)
        else:
            kept.append(path)
    if not kept:
        raise InputError(f"{skipped[0]}: by its name it is an index, not tokens. Name the file of tokens, in full.")
    names = ", ".join(path.name for path in skipped[:3]) + ", ..." * (len(skipped) > 3)
    warning = f"{', '.join(patterns)}: left out {names}, which by name are indexes and not tokens."
    return list(dict.fromkeys(kept)), [warning] if skipped else []


def matches(pattern: str) -> list[AnyPath]:
    """The files and folders that a path, a glob, or the prefix of Megatron's .bin and .idx names."""
    path = location(pattern)
    try:
        found = _on_disk(path) if isinstance(path, Path) else _in_bucket(path)
    except BucketError as error:
        raise MissingFiles(str(error)) from error
    if not found:
        raise MissingFiles(f"{pattern}: no such file. Check the path; in a grid file it starts at the file's folder.")
    for match in found:
        if not (match.is_file() or match.is_dir()):
            raise InputError(f"{match}: not an ordinary file or folder. Save the data to a file first.")
    return found


def _on_disk(path: Path) -> list[AnyPath]:
    if os.path.exists(path):  # noqa: PTH110 - pathlib's raises for a name that is too long
        return [path]
    if pair := _megatron_pair(path):
        return pair
    # The part that exists is taken literally, since a grid file's folder may have brackets in its name.
    root = next((parent for parent in path.parents if os.path.isdir(parent)), path.parent)  # noqa: PTH112
    names = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207 - skips hidden
    return sorted((root / name for name in names if not _in_run_store(root, Path(name))), key=lambda match: match.parts)


def _in_bucket(path: BucketPath) -> list[AnyPath]:
    if path.exists():
        return [path]
    if pair := _megatron_pair(path):
        return pair
    root = next((parent for parent in path.parents if parent.is_dir()), BucketPath(path.bucket))
    found = (match for match in root.glob(path.below(root)) if not _in_run_store(root, Path(match.below(root))))
    return sorted(found, key=lambda match: match.parts)


def _megatron_pair(prefix: AnyPath) -> list[AnyPath]:
    pair = [prefix.parent / f"{prefix.name}{suffix}" for suffix in (".bin", ".idx")]
    return pair if all(map(is_file, pair)) else []


def _in_run_store(root: AnyPath, name: Path) -> bool:
    """What sweeps write is no data, unless the pattern itself leads there."""
    return any(is_written_by_sweeps(root / part) for part in (name, *name.parents[:-1]))


def _walk(
    folder: AnyPath, wanted: Callable[[str], bool] = bool, above: frozenset[AnyPath] = frozenset()
) -> Iterator[AnyPath]:
    real = folder.resolve()
    if real in above:  # a link back up the tree
        return
    try:
        entries: list[AnyPath] = sorted(folder.iterdir(), key=lambda entry: entry.name)
    except OSError as error:
        raise unreadable(folder, error) from error
    for entry in entries:
        if entry.name.startswith(".") or not wanted(entry.name) or is_written_by_sweeps(entry):
            continue
        if entry.is_dir():
            yield from _walk(entry, wanted, above | {real})
        elif entry.is_file() or not entry.exists():  # a broken link is missing data, to be reported
            yield entry
