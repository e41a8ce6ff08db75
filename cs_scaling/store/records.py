"""The store's JSON records: their format version, and a sweep's plan. An `alias` is a field's stored key."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from cs_scaling.config.design import RecordedForecast, Target
from cs_scaling.config.devices import Hardware
from cs_scaling.config.execution import ExecutionConfig
from cs_scaling.errors import InputError
from cs_scaling.runner import RunInfo
from cs_scaling.store.backend import Backend

FORMAT = 1
"""Covers leases and progress too. A new key needs no new format, if a reader may safely pass over it."""


class DamagedRecordError(ValueError):
    """A stored file is torn, or is none of ours."""


def read_record(backend: Backend, key: str) -> dict[str, Any]:
    """A stored JSON record. One from a newer format is refused."""
    try:
        record = json.loads(backend.get(key))
    except ValueError as error:
        raise DamagedRecordError(f"{key} is not JSON") from error
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise DamagedRecordError(f"{key} has no format version")
    if record["format"] > FORMAT:
        raise InputError(
            f"{backend.root / key} has format {record['format']}, and this cs_scaling reads up to {FORMAT}. "
            "Upgrade cs_scaling, or use another --out folder. Nothing was changed."
        )
    return record


def encode_record(record: dict[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT} | record).encode()


def write_record(backend: Backend, key: str, record: dict[str, Any]) -> None:
    """Store a JSON record, unless it would replace one from a newer format."""
    with suppress(FileNotFoundError, DamagedRecordError):
        read_record(backend, key)
    backend.put(key, encode_record(record))


@dataclass(frozen=True)
class PlannedRun:
    """A run that has been checked and priced: one row of the runs table."""

    variant: str
    config: dict[str, Any]
    info: Annotated[RunInfo, Field(alias="facts")]

    @property
    def key(self) -> tuple[str, str]:
        """Names its result: what is trained, and how that is scored."""
        return self.info.run_id, self.info.score_key

    def number(self, column: str) -> float:
        """A column that is known before the run, or 0 where the task gives no number there."""
        value = self.info.columns.get(column)
        return float(value) if isinstance(value, int | float) else 0.0


@dataclass(frozen=True)
class Plan:
    """A sweep's runs, with all that a worker needs to train them."""

    name: str
    task: str
    modules: tuple[str, ...]
    """The users' modules that define the runs' optimizers and the like, which a worker must import."""
    execution: ExecutionConfig
    hardware: Hardware
    runs: Annotated[tuple[PlannedRun, ...], Field(alias="cells")]
    warnings: tuple[str, ...] = ()
    plugins: tuple[str, ...] = ()
    """The grid's plug-ins, as a grid file in another folder would name them."""
    target: Target | None = None
    recipe: str | None = None
    grid_paths: tuple[str, ...] = ()
    """The grid file, if there is one: from the store's root, in case the two move together, and as a whole path."""
    tuning_unfinished: bool = False
    """Whether tuning, or a target's margin, may still add runs."""
    forecast: RecordedForecast | None = None
    """What its runs are watched against."""
    trains: bool = True
    """False for a plan that only scores kept weights, and is no sweep's own."""
