"""The store's layout: what is kept under which key.

store.json                        the format's version
store/<run id>/result/            the outcome, twice over, and the outputs; it appears all at once
store/<run id>/scores/<key>/      the same for each further way of scoring the run
store/<run id>/forks/<step>/      checkpoints that are kept
store/<run id>/failure.json       why the last attempt failed
store/<run id>/attempts/<n>/      a lease, its progress, and its checkpoints in snapshots/<step>/
trunks/<trunk id>/forks/<step>/   checkpoints that runs branch from; a trunk has attempts and a result too
plugin-versions/<plug-in>/        hashes of the code that made what each run and trunk holds
data/  compiled/                  prepared data, and JAX's compilation cache
slurm-jobs/<job name>/            the workers' spec in orders.json, and Slurm's scripts and logs
<sweep's name>/                   plan.json, results.csv, report.html, report.json, evaluations.json, big.yaml, and logs

Stored keys keep their first names: `cells` are a plan's runs, `facts` a run's info, and `call` a launch's id.
"""

import math
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from cs_scaling.errors import InputError
from cs_scaling.io.bucket_path import AnyPath, BucketPath
from cs_scaling.io.files import GivenPath, from_record, reachable, refusing_as_input, write_atomically
from cs_scaling.runner import WEIGHTS, Outcome, Result, RunInfo
from cs_scaling.store.backend import Backend, numbered, open_backend
from cs_scaling.store.bucket import Parts
from cs_scaling.store.leases import Attempt, LeaseOwner, claim
from cs_scaling.store.records import FORMAT, DamagedRecordError, encode_record, read_record, write_record
from cs_scaling.store.sweep_folder import StoredSweep

DEFAULT_ROOT = "runs"
PLUGIN_VERSIONS = "plugin-versions"
RESERVED_NAMES = {"store", "store.json", "trunks", "data", "compiled", "slurm-jobs", PLUGIN_VERSIONS}
CHECKPOINTS_KEPT = 2
"""The one before the newest is there in case the newest turns out damaged."""
_NOTES, _PARTIAL = "*/*.json", ".partial"
_COPIES = ("result.json", "result.copy.json")


class Store:
    """Opening a store writes nothing. After `create`, it also repairs what it finds torn."""

    def __init__(self, root: GivenPath) -> None:
        self.root = reachable(root).absolute()
        if self.root.exists() and not self.root.is_dir():
            raise InputError(f"{root} is a file; give a folder for the runs.")
        self.backend, self.in_bucket = open_backend(self.root), isinstance(self.root, BucketPath)
        self.compiled = self.backend.cache("compiled")
        self.warnings: list[str] = []
        self.writable, self._mark = False, {}
        try:
            self._mark = read_record(self.backend, "store.json")
        except (FileNotFoundError, NotADirectoryError):
            pass
        except DamagedRecordError:
            if not self.run_ids() and not self.trunk_ids():
                mark = self.root / "store.json"
                raise InputError(
                    f"{mark} is not a run store's, and is left as it is. Use another --out folder."
                ) from None
        if self._mark.get("uploads") and not self.in_bucket:
            raise InputError(
                f"{root} is a copy or a mount of a store in a bucket, whose runs are laid out otherwise, and is left "
                "as it is. Give the store's s3:// or gs:// URL."
            )

    def create(self) -> None:
        """Mark the root with this version's format, before anything is written in that format."""
        mark = {"format": FORMAT} | ({"uploads": True} if self.in_bucket else {})
        if not mark.items() <= self._mark.items():
            with refusing_as_input(f"{self.root} cannot be written to. "):
                write_record(self.backend, "store.json", mark)
        self.writable, self._mark = True, mark

    @cached_property
    def data(self) -> Path:
        """The folder of prepared data. A bucket keeps only its notes, which spare other machines reading it all."""
        self.backend.pull("data", _NOTES)
        return self.backend.cache("data")

    def save_data_notes(self) -> None:
        self.backend.push("data", _NOTES)

    @property
    def workspace(self) -> Path:
        """Where the folders of jobs and checkpoints are, as this process sees them."""
        return self.backend.local("")

    def fetch(self, folder: Path) -> Path:
        """Bring a checkpoint's or a result's files to their place in the workspace."""
        return self.backend.fetch(self.key_of(folder))

    def fetch_outputs(self, result: Result) -> None:
        """Have `result.folder` hold the outputs, though perhaps not the weights."""
        self.backend.fetch(self.key_of(result.folder), without=WEIGHTS)

    def place_of(self, folder: Path) -> AnyPath:
        """Where the user finds a folder of the workspace."""
        return self.root / self.key_of(folder)

    def run(self, run_id: str) -> "StoredRun":
        return StoredRun(self, f"store/{run_id}")

    def trunk(self, trunk_id: str) -> "StoredRun":
        return StoredRun(self, f"trunks/{trunk_id}")

    def trunk_of(self, run: RunInfo) -> "StoredRun | None":
        """Where the run's first steps are trained, if it shares them."""
        return self.trunk(run.trunk_id) if run.trunk_id and run.fork_step else None

    def sweep(self, name: str) -> StoredSweep:
        return StoredSweep(self.backend, name)

    def run_ids(self) -> list[str]:
        """Of the runs that were ever started. For a large plan, one listing is far quicker than asking of each."""
        return [name for name in self.backend.list("store") if not name.endswith(_PARTIAL)]

    def half_removed(self) -> list["StoredRun"]:
        """What is left of runs whose removal was cut short."""
        return [self.run(name) for name in self.backend.list("store") if name.endswith(_PARTIAL)]

    def trunk_ids(self) -> list[str]:
        return self.backend.list("trunks")

    def sweep_names(self) -> list[str]:
        return sorted(name for name in self.backend.list("") if self.sweep(name).exists())

    def plugin_notes(self, plugin: str) -> AnyPath:
        return self.root / PLUGIN_VERSIONS / plugin

    def attempt_in(self, folder: Path) -> Attempt:
        return Attempt(self.backend, self.key_of(folder))

    def run_in(self, folder: Path) -> "StoredRun":
        """The run or trunk of an attempt's folder."""
        return StoredRun(self, self.key_of(folder.parent.parent))

    def discard(self, checkpoint: Path) -> bool:
        """Remove a checkpoint, and say whether it was still there."""
        if there := self.backend.exists(key := self.key_of(checkpoint)):
            self.backend.delete(key)
        return there

    def key_of(self, local: Path) -> str:
        return local.relative_to(self.workspace).as_posix()

    def save_slurm_spec(self, job_name: str, spec: dict[str, Any]) -> Path:
        """Keep the spec of a Slurm job's workers. Gives the folder for the job's scripts and logs."""
        write_record(self.backend, f"slurm-jobs/{job_name}/orders.json", {"orders": spec})
        return self.backend.cache(f"slurm-jobs/{job_name}")

    def slurm_spec(self, job_name: str) -> dict[str, Any]:
        return dict(read_record(self.backend, f"slurm-jobs/{job_name}/orders.json")["orders"])


@dataclass(frozen=True)
class StoredRun:
    """A run in the store. A trunk is stored as one too: it leaves forks, and has a result only if it diverges."""

    store: Store
    key: str

    @property
    def id(self) -> str:
        return self.key.partition("/")[2]

    @property
    def _backend(self) -> Backend:
        return self.store.backend

    @property
    def folder(self) -> AnyPath:
        return self.store.root / self.key

    def exists(self) -> bool:
        return self._backend.exists(self.key)

    def holds_work(self) -> bool:
        """Whether there is a result to serve, or a checkpoint to go on from."""
        return self._backend.exists(f"{self.key}/result") or bool(self.forks() or self.checkpoints())

    def plugin_versions(self, plugin: str) -> set[str]:
        with suppress(FileNotFoundError, DamagedRecordError, KeyError):
            return set(read_record(self._backend, f"{PLUGIN_VERSIONS}/{plugin}/{self.key}.json")["versions"])
        return set()

    def save_plugin_versions(self, plugin: str, versions: set[str]) -> None:
        write_record(self._backend, f"{PLUGIN_VERSIONS}/{plugin}/{self.key}.json", {"versions": sorted(versions)})

    def attempts(self) -> list[Attempt]:
        """Oldest first."""
        return [Attempt(self._backend, key) for key in numbered(self._backend, f"{self.key}/attempts").values()]

    def live_attempt(self) -> Attempt | None:
        return next((attempt for attempt in self.attempts()[-1:] if attempt.alive), None)

    def claim(self, owner: LeaseOwner) -> Attempt | None:
        return claim(self._backend, f"{self.key}/attempts", owner)

    def result(self, score_key: str | None = None) -> Result | None:
        """How the run ended, with the scores for this key; None until both exist. Without a key, as first scored."""
        first = self._read_result(self.result_key())
        if first is None or score_key in (None, first.score_key) or first.outcome.status == "diverged":
            return first
        later = self._read_result(self.result_key(score_key))
        if later is None:
            return None
        unscored = {name: values for name, values in first.outcome.curve.items() if not name.startswith("validation.")}
        curve = later.outcome.curve or unscored
        return replace(later, outcome=replace(first.outcome, scores=later.outcome.scores, curve=curve))

    def _read_result(self, key: str) -> Result | None:
        if not self._backend.exists(key):
            return None
        store, files, unread = self.store, self._backend.contents(key), None
        folder, first_copy = self._backend.local(key), store.root / files / _COPIES[0]
        for name in _COPIES:
            try:
                record = read_record(self._backend, f"{files}/{name}")
                info = from_record(RunInfo, record["info"]) if record.get("info") else None
                parts = {"outcome": from_record(Outcome, record["outcome"]), "folder": folder, "info": info}
                result = from_record(Result, record | parts)
            except (FileNotFoundError, DamagedRecordError, KeyError, TypeError):
                continue
            except OSError as error:  # which proves no damage
                unread = error
                continue
            if name != _COPIES[0] and not unread:
                store.warnings.append(f"{first_copy} was damaged; its copy was used, and nothing is lost.")
                if store.writable:
                    with suppress(OSError):
                        write_record(self._backend, f"{files}/{_COPIES[0]}", record)
            return result
        if unread:
            raise unread
        store.warnings.append(f"Both copies of {first_copy} were damaged, so the run is done again.")
        if store.writable:
            with suppress(FileNotFoundError):  # the outputs may be sound, so they are only set aside
                aside = f"{key.rpartition('/')[0]}/damaged.{folder.name}.{uuid.uuid4().hex[:12]}.partial"
                self._backend.put_if_absent(aside, self._backend.fetch(key))
                self._backend.delete(key)
        return None

    def publish(self, result: Result, parts: Parts | None = None) -> None:
        """Move `result.folder` into the store, with the outcome in it. The first to be published wins."""
        record = {name: value for name, value in vars(result).items() if name != "folder"}
        record |= {"outcome": vars(result.outcome), "info": result.info and vars(result.info)}
        for name in _COPIES:
            write_atomically(result.folder / name, encode_record(record))
        self._backend.put_if_absent(self._key_to_publish(result.score_key), result.folder, parts)
        self.clean_up()

    def result_key(self, score_key: str | None = None) -> str:
        """Of its first result, or of a later scoring."""
        return f"{self.key}/scores/{score_key}" if score_key else f"{self.key}/result"

    def score_keys(self) -> list[str]:
        """Those of its later scorings."""
        return [name for name in self._backend.list(f"{self.key}/scores") if not name.endswith(_PARTIAL)]

    def _key_to_publish(self, score_key: str) -> str:
        is_rescoring = (first := self.result()) is not None and first.score_key != score_key
        return self.result_key(score_key if is_rescoring else None)

    def add_to_result(self, score_key: str, outputs: Path, parts: Parts) -> None:
        """Like the other `add_to` methods: a follower's part of what its leader publishes."""
        self._backend.put_part(self._key_to_publish(score_key), outputs, parts)

    def outputs_with_weights(self) -> Path | None:
        """Their place in the workspace, to which `Store.fetch` brings them."""
        return next((self._backend.local(key).parent for key in self.weight_keys()), None)

    def weight_keys(self) -> list[str]:
        published = (self._backend.contents(self.result_key(name)) for name in (None, *self.score_keys()))
        return [f"{key}/{WEIGHTS}" for key in published if self._backend.exists(f"{key}/{WEIGHTS}")]

    def drop_weights(self) -> None:
        for key in self.weight_keys():
            self._backend.delete(key)

    def leftover_keys(self, with_checkpoints: bool) -> list[str]:
        """What attempts that have ended left in their folders, and what a removal that was cut short left."""
        ended = [attempt.key for attempt in self.attempts() if not attempt.alive]
        names = [(key, name) for key in ended for name in self._backend.list(key)]
        found = [f"{key}/{name}" for key, name in names if with_checkpoints or name != "snapshots"]
        parents = [self.key, f"{self.key}/forks", self.result_key()]
        hidden = [f"{key}/{name}" for key in parents for name in self._backend.list(key) if name.startswith(".")]
        return [key for key in found if self._backend.size(key)] + [key for key in hidden if key.endswith(_PARTIAL)]

    def failure(self) -> str | None:
        with suppress(OSError, DamagedRecordError, KeyError):
            return str(read_record(self._backend, f"{self.key}/failure.json")["reason"])
        return None

    def fail(self, reason: str) -> None:
        write_record(self._backend, f"{self.key}/failure.json", {"reason": reason})

    def clear_failure(self) -> None:
        self._backend.delete(f"{self.key}/failure.json")

    def forks(self) -> list[int]:
        """The steps at which a checkpoint is kept to branch from: a trunk's forks, or a run's own."""
        return list(numbered(self._backend, f"{self.key}/forks"))

    def fork_key(self, step: int) -> str:
        return f"{self.key}/forks/{step}"

    def fork(self, step: int) -> Path:
        return self._backend.local(self.fork_key(step))

    def kept_checkpoints(self, info: RunInfo | None) -> dict[int, Path]:
        """By their steps: this run's own, and its trunk's up to where it leaves that."""
        trunk = self.store.trunk_of(info) if info else None
        shared = {step: trunk.fork(step) for step in trunk.forks() if step <= info.fork_step} if info and trunk else {}
        return shared | {step: self.fork(step) for step in self.forks()}

    def keep_checkpoints(self) -> None:
        """Turn the periodic checkpoints into kept ones."""
        for step, checkpoint in self.checkpoints():
            if not self.has_fork(step) and (files := self.store.fetch(checkpoint)).is_dir():
                self.publish_fork(step, files)

    def has_fork(self, step: int) -> bool:
        return self._backend.exists(self.fork_key(step))

    def publish_fork(self, step: int, checkpoint: Path, parts: Parts | None = None) -> None:
        self._backend.put_if_absent(self.fork_key(step), checkpoint, parts)
        self.clean_up(up_to=step)

    def add_to_fork(self, step: int, checkpoint: Path, parts: Parts) -> None:
        self._backend.put_part(self.fork_key(step), checkpoint, parts)

    def drop_fork(self, step: int) -> None:
        self._backend.delete(self.fork_key(step))

    def checkpoints(self) -> list[tuple[int, Path]]:
        """Every attempt's periodic checkpoints with their steps, oldest first."""
        each = (numbered(self._backend, f"{attempt.key}/snapshots") for attempt in self.attempts())
        return sorted((step, self._backend.local(key)) for found in each for step, key in found.items())

    def publish_checkpoint(self, attempt: Attempt, step: int, checkpoint: Path, parts: Parts | None = None) -> None:
        self._backend.put_if_absent(f"{attempt.key}/snapshots/{step}", checkpoint, parts)
        for old in [folder for its_step, folder in self.checkpoints() if its_step <= step][:-CHECKPOINTS_KEPT]:
            self.store.discard(old)

    def add_to_checkpoint(self, attempt: Attempt, step: int, checkpoint: Path, parts: Parts) -> None:
        self._backend.put_part(f"{attempt.key}/snapshots/{step}", checkpoint, parts)

    def clean_up(self, up_to: float = math.inf) -> None:
        """Remove periodic checkpoints up to a step, and whatever attempts that have ended left half written."""
        for attempt in self.attempts():
            if not (folders := self._backend.list(attempt.key)):
                continue
            # An owner that is only silent may wake and publish, so its folders stay until it could no longer win.
            dead = attempt.released or (attempt.owner is not None and attempt.owner.is_known_dead())
            run_has_ended = up_to == math.inf
            ended = dead or (run_has_ended and not attempt.alive)
            for name in self._backend.list(f"{attempt.key}/snapshots"):
                is_whole = name.isdecimal()
                if (is_whole and int(name) <= up_to) or (not is_whole and ended):
                    self._backend.delete(f"{attempt.key}/snapshots/{name}")
            for name in set(folders) - {"snapshots"} if ended else ():
                self._backend.delete(f"{attempt.key}/{name}")
