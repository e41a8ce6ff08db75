"""What every config shares: it is a checked, frozen value with a meaning that can be hashed."""

import hashlib
import json
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from cs_scaling.io.files import is_url
from cs_scaling.io.units import parse_number


@dataclass(frozen=True)
class Unhashed:
    """Marks a field that is no part of a run's id, such as a path."""


@dataclass(frozen=True)
class AddedLater:
    """Marks a field that is left out of a run's id at the value that keeps the behaviour from before it existed."""

    old_behaviour: object


UNLESS_SET = Field(exclude_if=lambda value: not value)
"""Marks a field that stored plans and the runs table show only where it is used."""


def later(default: Any) -> Any:
    """The default of a field that was added later: at this value, ids, stored plans and the runs table omit it."""
    field = Field(default, exclude_if=lambda value: value == default)
    field.metadata.append(AddedLater(default))
    return field


class Config(BaseModel):
    """A frozen, hashable value that refuses unknown keys. Use tuples for sequences."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        defer_build=True,  # keeps importing fast
        use_attribute_docstrings=True,
    )

    numerics: ClassVar[int] = 1
    """Raised when a correction changes this component's results, so that stored runs are not mistaken for new."""
    _rivals: ClassVar[tuple[tuple[str, ...], ...]] = ()
    """Sets of fields that say one thing in different units."""

    def replace(self, **changes: object) -> Self:
        """A copy with some fields changed, checked like a new config. A value displaces the same in another unit."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        for rivals in self._rivals:
            if any(changes.get(name) is not None for name in rivals):
                given |= dict.fromkeys(rivals)
        return self.model_validate(given | changes)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """With an `update`, the same as `replace`. Pydantic's own would keep a misspelt key or a beta of 2."""
        return self.replace(**update) if update else super().model_copy(deep=deep)

    def meaning(self) -> dict[str, Any]:
        """What this config does, as plain JSON values: the input to a run's id."""
        return self.meaning_without(())

    def meaning_without(self, names: Collection[str]) -> dict[str, Any]:
        """The meaning of all fields but those that the caller hashes in a resolved form."""
        meaning: dict[str, Any] = {"numerics": self.numerics}
        for name, added in _hashed_fields(type(self)):
            value = getattr(self, name)
            if name not in names and (added is None or value != added.old_behaviour):
                meaning[name] = _meaning_of(value)
        return meaning


C = TypeVar("C", bound=Config)


def unchecked(config: C, **changes: object) -> C:
    """A copy that holds what no user could give, such as traced numbers."""
    return BaseModel.model_copy(config, update=changes)


def unhashed_fields(cls: type[Config]) -> set[str]:
    return {name for name, field in cls.model_fields.items() if Unhashed() in field.metadata}


@cache
def _hashed_fields(cls: type[Config]) -> list[tuple[str, AddedLater | None]]:
    return [
        (name, next((mark for mark in field.metadata if isinstance(mark, AddedLater)), None))
        for name, field in cls.model_fields.items()
        if name not in unhashed_fields(cls)
    ]


def _meaning_of(value: object) -> object:
    if isinstance(value, float):
        return int(value) if value.is_integer() else value  # 1 and 1.0 mean the same
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, Config):
        return value.meaning()
    if isinstance(value, tuple | list):
        return [_meaning_of(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _meaning_of(item) for key, item in value.items()}
    raise TypeError(f"{value!r} cannot be part of a run's id; use numbers, text, tuples and configs")


def omit(meaning: Mapping[str, Any], *names: str) -> dict[str, Any]:
    """A meaning without some of its entries."""
    return {name: value for name, value in meaning.items() if name not in names}


_CANONICAL = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=_meaning_of)


def digest(*parts: object) -> str:
    """A short, stable hash of configs and plain values. It starts with a letter, so nothing reads it as a number."""
    return "r" + hashlib.sha256(_CANONICAL.encode(parts).encode()).hexdigest()[:15]


def _read_count(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected a whole number, found {str(value).lower()}")
    if not isinstance(value, str | float):
        return value
    number = parse_number(str(value))
    if number != number.to_integral_value():
        raise ValueError(f"expected a whole number, found {value}")
    return int(number)


def _refuse_a_switch(value: object) -> object:
    if isinstance(value, bool):  # pydantic would read `weight_decay: true` as 1
        raise ValueError(f"expected a number, found {str(value).lower()}")
    return value


def anchor(path: str, info: ValidationInfo) -> str:
    folder = (info.context or {}).get("folder")
    if folder is None or is_url(path):
        return path
    return _joined(folder, os.path.expanduser(path))  # noqa: PTH111 - a Path is slow to make


@lru_cache(maxsize=1024)  # every run of a grid has the same few paths
def _joined(folder: Path, path: str) -> str:
    return str(folder / path)


def _as_text(value: object) -> object:
    if isinstance(value, Path):
        return str(value)
    return getattr(value, "spelling", value)  # the grid reader keeps how each number was typed


LARGEST_COUNT = 10**30
"""Above any budget, and low enough that a product of a few counts is still a finite float."""

Whole = Annotated[int, Field(ge=0, le=LARGEST_COUNT), BeforeValidator(_read_count)]
"""A whole number from 0 up; `2e9`, `2_000_000_000` and `2B` are all accepted."""

Count = Annotated[int, Field(ge=1, le=LARGEST_COUNT), BeforeValidator(_read_count)]
"""The same, from 1 up."""

Number = Annotated[float, BeforeValidator(_refuse_a_switch)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_refuse_a_switch)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_refuse_a_switch)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_refuse_a_switch)]
BelowOne = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_refuse_a_switch)]

Text = Annotated[str, Field(min_length=1), BeforeValidator(_as_text)]
"""A name, which stays text even if it looks like a number, as `12e45` does."""

Location = Annotated[Text, AfterValidator(anchor)]
"""A path or a glob. In a grid file, a relative one starts at the file's folder."""
