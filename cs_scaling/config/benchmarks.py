"""The benchmarks on which a language model is scored."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from cs_scaling.config.base import Config, Location, Text, Whole

_TAKEN = ("config", "loss", "bits_per_byte", "weight", "tokens", "unique_tokens", "validation")


def _names_columns(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,79}", name):
        raise ValueError(f"{name!r} cannot begin a column's name; use letters, digits, _ and -")
    if name.partition(".")[0].casefold() in _TAKEN:
        raise ValueError(f"other columns begin with {name!r}; give the benchmark another name")
    return name


class Benchmark(Config):
    """A JSON Lines file of items, which gives the columns NAME.acc, NAME.acc_norm and NAME.bpb."""

    name: Annotated[Text, AfterValidator(_names_columns)]
    path: Location
    shots: Annotated[Whole, Field(le=100)] = 0
    """How many of the file's other items, with their answers, come before each."""


def _by_name(value: object) -> object:
    """A file that is given no name has its own."""
    if isinstance(value, Mapping):
        parts = {name: each if isinstance(each, Mapping) else {"path": each} for name, each in value.items()}
        return [{"name": name, **each} for name, each in parts.items()]
    listed = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return [{"name": name_of(each), "path": each} if isinstance(each, str | Path) else each for each in listed]


def name_of(path: str | Path) -> str:
    return re.sub(r"[^\w-]+", "_", Path(path).name.partition(".")[0]).lstrip("-") or "benchmark"


def _distinct(benchmarks: tuple[Benchmark, ...]) -> tuple[Benchmark, ...]:
    names = [each.name for each in benchmarks]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"two benchmarks are named {twice!r}; give each a name of its own")
    return benchmarks


_Written = str | list[str | Benchmark] | dict[str, str | dict[str, Any]] | None
Benchmarks = Annotated[
    tuple[Benchmark, ...], BeforeValidator(_by_name, json_schema_input_type=_Written), AfterValidator(_distinct)
]
