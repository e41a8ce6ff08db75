"""Whether a place can hold a store: the atomic operations on which leases and results depend."""

import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from cs_scaling.errors import InputError
from cs_scaling.io.bucket_client import concurrently
from cs_scaling.io.bucket_path import AnyPath
from cs_scaling.io.files import GivenPath, reachable, refusing_as_input, write_atomically
from cs_scaling.store.backend import Backend, open_backend

RACES, RIVALS = 5, 8
_BUCKET_DRIVERS = {"gcsfuse": "gs", "s3fs": "s3", "mountpoint-s3": "s3", "goofys": "s3", "geesefs": "s3"}
_CLOUD_DRIVERS = ("rclone", "blobfuse", "blobfuse2")
"""These may stand for something that no URL of ours reaches."""
_NOT_ATOMIC = "two workers may train one run, or see half of a checkpoint"


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    """What was found and, after a failure, what to do."""


class _NotAtomicError(Exception):
    pass


def check_store(root: GivenPath) -> list[Check]:
    """Try the store's operations in a scratch folder under a path or URL, and leave nothing behind."""
    try:
        place = reachable(root).absolute()
    except (InputError, OSError) as error:
        return [Check("access", False, str(error))]
    made = [each for each in (place, *place.parents) if isinstance(each, Path) and not each.exists()]
    backend, key = open_backend(place), f".check-{uuid.uuid4().hex[:12]}"
    checks = [Check("file system", False, warning) for warning in mount_warnings(place)]
    trials: dict[str, Callable[[Backend, str], str]] = {
        "access": _read_and_write, "claims": _claim, "publishing": _publish, "heartbeat": _heartbeat,
    }  # fmt: skip
    for name, trial in trials.items():
        try:
            checks.append(Check(name, True, trial(backend, f"{key}/{name}")))
        except _NotAtomicError as error:
            checks.append(Check(name, False, f"{error}, so {_NOT_ATOMIC}. Keep the store elsewhere."))
        except OSError as error:
            checks.append(Check(name, False, str(error)))
            break
    with suppress(OSError):
        backend.delete(key)
        for folder in made:
            folder.rmdir()
    return checks


def require_atomic(backend: Backend) -> list[str]:
    """Refuse, at little cost, to train in a bucket where claims cannot be made or would not hold. Gives warnings."""
    if isinstance(root := backend.root, Path):
        return mount_warnings(root)
    probe = root / f".check-{uuid.uuid4().hex[:12]}"
    with refusing_as_input(f"{root} cannot be written to. "):
        wins = [probe.create(b"first"), probe.create(b"second")]
        probe.unlink()
    if wins != [True, False]:
        raise InputError(
            f"{root}: this server ignores conditional writes, so {_NOT_ATOMIC}. Upgrade it, or use another."
        )
    return []


def mount_warnings(root: AnyPath) -> list[str]:
    """One for a folder on a mounted bucket, which serves one worker at a time."""
    if not isinstance(root, Path):
        return []
    mounts = []
    with suppress(OSError):
        real = root.resolve()
        mounts = [each for each in psutil.disk_partitions(all=True) if real.is_relative_to(each.mountpoint)]
    for mount in sorted(mounts, key=lambda each: len(each.mountpoint))[-1:]:
        names = (mount.fstype.removeprefix("fuse."), mount.device) if "fuse" in mount.fstype else ()
        for driver in names:
            fault = f"{root} is on a bucket mounted by {driver}, where a rename is not atomic, so {_NOT_ATOMIC}."
            if scheme := _BUCKET_DRIVERS.get(driver):
                return [f"{fault} Give --out the same place as {scheme}://BUCKET/PATH; its runs are found there."]
            if driver in _CLOUD_DRIVERS:
                return [f"{fault} Use one worker, or give --out an s3:// or gs:// URL."]
    return []


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise _NotAtomicError(otherwise)


def _read_and_write(backend: Backend, key: str) -> str:
    began = time.perf_counter()
    for content in (b"old", b"new"):
        backend.put(f"{key}/folder/file", content)
        _require(backend.get(f"{key}/folder/file") == content, "A read did not give what was just written")
    seconds = (time.perf_counter() - began) / 2
    _require(backend.list(key) == ["folder"], "A listing lacked what was just written")
    backend.delete(f"{key}/folder")
    _require(not backend.list(key), "A listing had what was just removed")
    return f"A write and a read take {1000 * seconds:.0f} ms, and listings are up to date."


def _race(backend: Backend, key: str, enter: Callable[[str, bytes], bool]) -> str:
    entries = [str(rival).encode() for rival in range(RIVALS)]
    for race in (f"{key}/{number}" for number in range(RACES)):
        wins = concurrently(partial(enter, race), entries)
        _require(sum(wins) == 1, f"{sum(wins)} of {RIVALS} racing writers won")
        stored = (backend.fetch(race) / "file").read_bytes()
        _require(stored == entries[wins.index(True)], "A loser's write was kept")
    return f"Of {RIVALS} racing writers exactly one won, {RACES} times in {RACES}."


def _claim(backend: Backend, key: str) -> str:
    return _race(backend, key, lambda race, content: backend.create(race, "file", content))


def _publish(backend: Backend, key: str) -> str:
    def enter(race: str, content: bytes) -> bool:
        write_atomically((folder := backend.local(f"{key}/{uuid.uuid4().hex}")) / "file", content)
        return backend.put_if_absent(race, folder)

    return _race(backend, key, enter)


def _heartbeat(backend: Backend, key: str) -> str:
    backend.put(lease := f"{key}/lease", b"held")
    backend.touch(lease)
    _require(backend.touched_within(lease, 30), "A fresh heartbeat looked old")
    backend.delete(lease)
    with suppress(FileNotFoundError, FileExistsError):
        backend.touch(lease)
    _require(not backend.exists(lease), "A heartbeat brought back a released lease")
    return "It keeps a lease alive, and brings none back."
