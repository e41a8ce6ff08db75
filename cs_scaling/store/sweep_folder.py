"""A sweep's own folder in the store."""

import json
import os
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from cs_scaling.errors import InputError
from cs_scaling.io.bucket_path import BucketPath
from cs_scaling.runner import Columns
from cs_scaling.store.backend import Backend
from cs_scaling.store.records import DamagedRecordError, Plan, read_record, write_record

PLAN, RESULTS, EVALUATIONS = "plan.json", "results.csv", "evaluations.json"
SWEEP_FILES = {PLAN, RESULTS, EVALUATIONS, "report.html", "report.json", "logs", "tensorboard", "wandb"}


class StoredSweep:
    """A sweep's own folder: its plan, which `status` and `report` read, its table, its report and its logs."""

    def __init__(self, backend: Backend, name: str) -> None:
        self._backend, self.name, self.folder = backend, name, backend.root / name
        self.log_folder = backend.cache(name)
        self.results, self.report = self.folder / RESULTS, self.folder / "report.html"
        self.big_run = self.folder / "big.yaml"

    def exists(self) -> bool:
        with suppress(PermissionError):  # such as lost+found
            return self._backend.exists(f"{self.name}/{PLAN}")
        return False

    def plan(self) -> Plan:
        try:
            return _plan_json().validate_python(read_record(self._backend, f"{self.name}/{PLAN}")["plan"])
        except (FileNotFoundError, DamagedRecordError, KeyError, ValidationError) as error:
            cure = "Run the sweep again to rewrite it; no run is lost."
            raise InputError(f"{self.folder / PLAN} is missing or damaged. {cure}") from error

    def grid_paths(self, grid: Path) -> tuple[str, ...]:
        """How a plan names its grid file."""
        if isinstance(self.folder, BucketPath):
            return (str(grid),)
        return os.path.relpath(grid, self.folder.parent.resolve()), str(grid)

    def other_grid(self, grid: Path) -> Path | None:
        """The file that this sweep came from, unless that is `grid`, or is gone and so may have been moved there."""
        start = self.folder.parent.resolve() if isinstance(self.folder, Path) else Path.cwd()
        try:
            paths = [(start / path).resolve() for path in self.plan().grid_paths]
        except InputError:
            return None
        there = [path for path in paths if path.is_file()]
        return None if any(grid.is_file() and path.samefile(grid) for path in there) else next(iter(there), None)

    def may_have(self, run_id: str) -> bool:
        """Whether the sweep has this run, or continues it. A plan that cannot be read may have any run."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            return run_id in _planned_ids(self._backend.get(f"{self.name}/{PLAN}"))
        return True

    def save_plan(self, plan: Plan) -> None:
        record = {"plan": _plan_json().dump_python(plan, mode="json", by_alias=True)}
        write_record(self._backend, f"{self.name}/{PLAN}", record)

    def final_results(self) -> bytes | None:
        """Its table, if that was written after the last launch began."""
        with suppress(FileNotFoundError):
            if self.results.stat().st_mtime_ns > (self.folder / PLAN).stat().st_mtime_ns:
                return self.results.read_bytes()
        return None

    def copy_files_to(self, other: "StoredSweep") -> None:
        """Its table, evaluations and report, and the big run's grid file."""
        for name in (RESULTS, EVALUATIONS, self.report.name, "report.json", self.big_run.name):
            with suppress(FileNotFoundError):
                other._backend.put(f"{other.name}/{name}", self._backend.get(f"{self.name}/{name}"))

    def save_results(self, csv: str) -> None:
        self._backend.put(f"{self.name}/{RESULTS}", csv.encode())

    def evaluations(self) -> dict[str, Columns]:
        """The columns that `evaluate` has added, by run id. The runs keep the scores, so none is lost with this."""
        with suppress(OSError, DamagedRecordError, KeyError):
            return dict(read_record(self._backend, f"{self.name}/{EVALUATIONS}")["runs"])
        return {}

    def add_evaluations(self, new: dict[str, Columns]) -> None:
        old = self.evaluations()
        runs = {run_id: old.get(run_id, {}) | new.get(run_id, {}) for run_id in old | new}
        write_record(self._backend, f"{self.name}/{EVALUATIONS}", {"runs": runs})

    def report_record(self) -> dict[str, Any]:
        """What the report was made from; empty if that is missing or damaged."""
        with suppress(OSError, DamagedRecordError):
            return read_record(self._backend, f"{self.name}/report.json")
        return {}

    def save_report_record(self, record: dict[str, Any]) -> None:
        write_record(self._backend, f"{self.name}/report.json", record)

    def worker_log(self, launch_id: str) -> Path:
        return self.log_folder / "logs" / f"{launch_id}.log"

    def tensorboard_logs(self, label: str) -> Path:
        return self.log_folder / "tensorboard" / label

    def save_logs(self) -> None:
        """Workers write them on their own disk."""
        with suppress(OSError):
            for name in ("logs", "tensorboard"):
                self._backend.push(f"{self.name}/{name}", "**/*")


@cache
def _plan_json() -> TypeAdapter[Plan]:
    return TypeAdapter(Plan)


@lru_cache(maxsize=64)  # a worker asks after every run
def _planned_ids(record: bytes) -> frozenset[str]:
    infos = (run["facts"] for run in json.loads(record)["plan"]["cells"])
    return frozenset(name for info in infos for name in (info["run_id"], *info.get("needs", ())))
