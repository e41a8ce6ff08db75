"""Periodic snapshots, written while training goes on."""

import shutil
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from cs_scaling.runner import Job, Monitor
from cs_scaling.train import checkpoints
from cs_scaling.train.run import Run
from cs_scaling.train.step import State

SHORTEST_SECONDS, LONGEST_SECONDS = 10.0, 900.0
SECONDS_PER_SECOND_SAVING = 100


class Saver:
    """A snapshot that cannot be written is a warning: the run may yet finish without it."""

    def __init__(self, monitor: Monitor, seconds: float | None) -> None:
        self._monitor, self._fixed_seconds = monitor, seconds
        self._last, self._cost = time.monotonic(), 0.0
        self._writers: list[threading.Thread] = []

    def due(self) -> bool:
        fitting = min(max(SECONDS_PER_SECOND_SAVING * self._cost, SHORTEST_SECONDS), LONGEST_SECONDS)
        return time.monotonic() - self._last >= (self._fixed_seconds or fitting)

    def save(self, runs: Iterable[tuple[Run, State]]) -> None:
        self.wait()
        self._last = time.monotonic()
        for run, state in runs:
            self.wait()  # Orbax writes one checkpoint at a time
            folder = run.job.folder / f"saving-{run.step}"
            try:
                finish = checkpoints.start_saving(folder, state, run.losses)
            except (OSError, ValueError) as error:
                self._give_up(run.job, folder, error)
            else:
                arguments = (run.job, run.step, folder, finish)
                self._writers.append(threading.Thread(target=self._finish, args=arguments, name="checkpoint writer"))
                self._writers[-1].start()

    def wait(self) -> None:
        while self._writers:
            self._writers.pop().join()

    def _finish(self, job: Job, step: int, folder: Path, finish: Callable[[], None]) -> None:
        try:
            finish()
            self._monitor.saved(job, step, folder)
        except Exception as error:  # TensorStore reports a full disk in several ways
            self._give_up(job, folder, error)
        self._cost = time.monotonic() - self._last

    def _give_up(self, job: Job, folder: Path, error: Exception) -> None:
        shutil.rmtree(folder, ignore_errors=True)  # the result may need the room
        cause = "No space left on device" if "No space left" in str(error) else str(error)[:200]
        self._monitor.warn(job, f"A checkpoint could not be written: {cause}")
