"""Keeps a worker's claims alive, and writes down what its jobs report."""

import threading
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Self

from cs_scaling.runner import Job, Monitor, Outcome, Progress
from cs_scaling.sweep.agenda import Claim
from cs_scaling.sweep.leases import Diary
from cs_scaling.sweep.store import discard
from cs_scaling.sweep.trackers import Track, Trackers

WRITE_SECONDS = 1.0
BEATS_PER_LEASE = 5


class Listener(Monitor):
    """For a team's other processes, which write nothing."""

    def __init__(self, stop: threading.Event) -> None:
        self._stop = stop

    def should_stop(self) -> bool:
        return self._stop.is_set()


class ClaimMonitor(Listener):
    """A context in which the claims are held; they are released on leaving it."""

    def __init__(
        self, claims: Sequence[Claim], lease_seconds: float, stop: threading.Event, trackers: Trackers
    ) -> None:
        super().__init__(stop)
        self._claims = {claim.job.folder: claim for claim in claims}
        self._diaries = {c.job.folder: Diary(step=c.job.snapshots[0][0] if c.job.snapshots else 0) for c in claims}
        self._written = dict.fromkeys(self._claims, 0.0)
        self._tracks = {c.job.folder: Track(c.need, partial(self.warn, c.job)) for c in claims}
        self._trackers, self._left = trackers, threading.Event()
        self._heart = threading.Thread(target=self._beat, args=(lease_seconds / BEATS_PER_LEASE,), daemon=True)

    def __enter__(self) -> Self:
        self._heart.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._left.set()
        for folder, claim in self._claims.items():
            self._trackers.close(self._tracks[folder], {})
            claim.attempt.write(self._diaries[folder])
            if kind is not WorkerBrokenError:
                claim.attempt.release()

    def _beat(self, seconds: float) -> None:
        while not self._left.wait(seconds):
            for claim in self._claims.values():
                claim.attempt.beat()

    def ended(self, job: Job, outcome: Outcome | None) -> None:
        """Call this before publishing, since the launcher ends its workers once all results are in."""
        self._trackers.close(self._tracks[job.folder], outcome.scores if outcome else {})
        self._claims[job.folder].attempt.write(self._diaries[job.folder])

    def should_stop(self) -> bool:
        return super().should_stop() or all(claim.attempt.superseded for claim in self._claims.values())

    def advanced(self, job: Job, progress: Progress) -> None:
        diary = self._diaries[job.folder]
        diary.step, diary.metrics = progress.step, dict(progress.metrics)
        diary.flops += progress.flops
        diary.seconds += progress.seconds
        self._trackers.log(self._tracks[job.folder], progress.step, diary.metrics)
        if time.monotonic() - self._written[job.folder] >= WRITE_SECONDS:
            self._written[job.folder] = time.monotonic()
            self._claims[job.folder].attempt.write(diary)

    def saved(self, job: Job, step: int, snapshot: Path) -> None:
        claim = self._claims[job.folder]
        claim.need.unit.keep_snapshot(claim.attempt, step, snapshot)
        claim.attempt.write(self._diaries[job.folder])

    def unreadable(self, job: Job, snapshot: Path, reason: str) -> None:
        if snapshot.exists():  # otherwise it was only cleared away
            self.warn(job, f"The checkpoint {snapshot} was damaged ({reason}), so its steps were trained again.")
            discard(snapshot)

    def warn(self, job: Job, message: str) -> None:
        diary = self._diaries[job.folder]
        if message not in diary.warnings:
            diary.warnings.append(message)
            self._claims[job.folder].attempt.write(diary)


class WorkerBrokenError(Exception):
    """A team's process failed, or a device is lost. It counts as a death: a new worker tries again, a few times."""
