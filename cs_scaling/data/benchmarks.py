"""Benchmark files, in the three JSON Lines shapes of llm-foundry, DCLM and nanochat."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any

from cs_scaling.config.base import digest
from cs_scaling.errors import InputError
from cs_scaling.io.bucket_path import AnyPath
from cs_scaling.io.files import Stamp, location, reading, stamp, too_large
from cs_scaling.io.json_records import stream_records
from cs_scaling.io.text import TextStream, has_surrogates

MAX_BYTES, MAX_ITEMS, MAX_CHOICES = 200_000_000, 200_000, 1000
_SHAPES = (("query", "choices", "gold"), ("context_options", "continuation", "gold"), ("context", "continuation"))


@dataclass(frozen=True)
class Item:
    """A question as pairs of a context and an answer, of which `gold` is right. A lone pair is decoded greedily."""

    line: int
    pairs: tuple[tuple[str, str], ...]
    gold: int


@dataclass(frozen=True, eq=False)
class BenchmarkFile:
    path: AnyPath
    items: tuple[Item, ...]
    warnings: tuple[str, ...]

    @cached_property
    def fingerprint(self) -> str:
        """Of the items, however the file spells them."""
        return digest([(item.pairs, item.gold) for item in self.items])

    @property
    def is_greedy(self) -> bool:
        return len(self.items[0].pairs) == 1

    @cached_property
    def chance(self) -> float:
        """The accuracy of guessing."""
        return 0.0 if self.is_greedy else math.fsum(1 / len(item.pairs) for item in self.items) / len(self.items)


def read_benchmark(path: str) -> BenchmarkFile:
    if (file := location(path)).is_dir():
        raise InputError(f"{file}: this is a folder. Give a benchmark's JSON Lines file.")
    return _read(file, stamp(file))


@lru_cache(maxsize=64)  # every run of a grid names the same few files
def _read(path: AnyPath, its_stamp: Stamp) -> BenchmarkFile:
    if its_stamp[1] > MAX_BYTES:
        raise too_large(path, MAX_BYTES)
    items: list[Item] = []
    warnings: list[str] = []
    with reading(path) as file:
        for line, record in islice(stream_records(TextStream(file, path, warnings.append)), MAX_ITEMS + 1):
            try:
                items.append(Item(line, *_pairs(record)))
            except ValueError as error:
                raise InputError(f"{path}, line {line}: {error}. Correct or remove that item.") from None
            if (len(items[-1].pairs) == 1) != (len(items[0].pairs) == 1):
                raise InputError(f"{path}, line {line}: items with choices and without are mixed. Use a file for each.")
    if not 0 < len(items) <= MAX_ITEMS:
        raise InputError(
            f"{path}: a benchmark has from 1 to {MAX_ITEMS:,} items, and this has {'more' if items else 'none'}."
        )
    return BenchmarkFile(path, tuple(items), tuple(dict.fromkeys(warnings)))


def _pairs(record: Any) -> tuple[tuple[tuple[str, str], ...], int]:
    keys = record.keys() if isinstance(record, dict) else set()
    shape = next((shape for shape in _SHAPES if keys >= set(shape)), None)
    if shape is None:
        nearest = max(_SHAPES, key=lambda shape: len(keys & set(shape)))
        if keys & set(nearest):
            raise ValueError(f"an item with {min(keys & set(nearest))} also needs {min(set(nearest) - keys)}")
        raise ValueError(f"an item is an object with the keys {'; or '.join(', '.join(shape) for shape in _SHAPES)}")
    contexts, answers = (_texts(record, key) for key in shape[:2])
    if not all(answer.strip() for answer in answers):
        raise ValueError(f"{shape[1]} has an empty answer")
    pairs = tuple((context.rstrip(" "), answer.lstrip(" ")) for context in contexts for answer in answers)
    gold = record["gold"] if "gold" in shape else 0
    gold = int(gold) if isinstance(gold, str) and gold.strip().isdecimal() and len(gold) < 10 else gold
    if isinstance(gold, bool) or not isinstance(gold, int | float) or gold not in range(len(pairs)):
        raise ValueError(f"gold is {gold!r:.40}, and must be a whole number from 0 to {len(pairs) - 1}")
    return pairs, int(gold)


def _texts(record: dict[str, Any], key: str) -> list[str]:
    is_list = key in ("choices", "context_options")
    if is_list and not (isinstance(record[key], list) and 2 <= len(record[key]) <= MAX_CHOICES):
        raise ValueError(f"{key} must list from 2 to {MAX_CHOICES:,} texts")
    texts = record[key] if is_list else [record[key]]
    for text in texts:
        if not isinstance(text, str):
            raise ValueError(f"{key} has {text!r:.40}, which is no text; put it in quotes")
        if has_surrogates(text):
            raise ValueError(f"{key} has half of a surrogate pair, which is no character")
    return texts
