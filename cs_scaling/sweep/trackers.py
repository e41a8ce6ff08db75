"""Sends metrics to TensorBoard and to Weights & Biases. A tracker that fails or hangs is dropped, with a warning."""

import queue
import re
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol, Self

from cs_scaling.config.execution import ExecutionConfig
from cs_scaling.errors import import_extra
from cs_scaling.runner import Columns
from cs_scaling.sweep.needs import Need
from cs_scaling.sweep.plan import Plan

PATIENCE_SECONDS = 30.0
"""How long a finished job waits for a tracker to catch up."""


class Writer(Protocol):
    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def close(self) -> None: ...


def _label(need: Need) -> str:
    variant = re.sub(r"[^\w.=+-]+", "_", need.cell.variant)[:80].strip("._")
    return "-".join(filter(None, [variant, "trunk" if need.stop else "", need.unit.folder.name]))


class TensorBoard:
    def __init__(self, plan: Plan, folder: Path, need: Need) -> None:
        logs = folder / "tensorboard" / _label(need)
        # Files are named by the second in which they were opened, so a quick successor would replace this one.
        suffix = f".{len(list(logs.glob('*')))}"
        self._writer = import_extra("tensorboardX", "tensorboard").SummaryWriter(
            str(logs), flush_secs=10, filename_suffix=suffix
        )

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    def __init__(self, plan: Plan, folder: Path, need: Need) -> None:
        wandb, where = import_extra("wandb", "wandb"), plan.execution.wandb
        assert where is not None
        self._run = wandb.init(
            project=where.project,
            entity=where.entity,
            id=need.unit.folder.name,
            name=_label(need),
            group=plan.name,
            job_type="trunk" if need.stop else "run",
            config=None if need.stop else need.cell.config | need.cell.facts.columns,
            dir=folder,
            resume="allow",
            reinit="create_new",  # a pack has several runs open at once
            # The console and the machine belong to the worker, and say nothing of one run.
            settings=wandb.Settings(
                console="off", silent=True, x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True
            ),
        )

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log(dict(metrics), step=step)

    def close(self) -> None:
        self._run.finish()


def check_installed(execution: ExecutionConfig) -> None:
    if execution.tensorboard:
        import_extra("tensorboardX", "tensorboard")
    if execution.wandb:
        import_extra("wandb", "wandb")


@dataclass(eq=False)
class Track:
    """One job's metrics on their way out."""

    need: Need
    warn: Callable[[str], None]
    closed: bool = False


_Letter = tuple[Track, Callable[[Writer], None], bool, threading.Event]


class Tracker:
    """Calls one service's writers from a thread of its own, so that training never waits for them."""

    def __init__(self, name: str, open_writer: Callable[[Need], Writer]) -> None:
        self._name, self._open, self._dropped = name, open_writer, False
        self._letters: queue.SimpleQueue[_Letter | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()  # a pool's thread that hung would block the exit

    def end(self) -> None:
        self._letters.put(None)

    def send(self, track: Track, task: Callable[[Writer], None], last: bool = False) -> None:
        """A track's last task is waited for, and its writer is then closed."""
        if not self._dropped:
            self._letters.put((track, task, last, done := threading.Event()))
            if last and not done.wait(PATIENCE_SECONDS):
                self._drop(track, f"no answer in {PATIENCE_SECONDS:g} seconds")

    def _serve(self) -> None:
        writers: dict[Track, Writer] = {}
        for track, task, last, done in iter(self._letters.get, None):
            try:
                if not self._dropped:
                    if track not in writers:
                        writers[track] = self._open(track.need)
                    task(writers[track])
                    if last:
                        writers.pop(track).close()
            except Exception as error:
                self._drop(track, f"{type(error).__name__}: {error}"[:200])
            done.set()
        for writer in writers.values():  # left to Python's exit, a writer's queue can block it
            with suppress(Exception):
                writer.close()

    def _drop(self, track: Track, cause: str) -> None:
        self._dropped = True
        track.warn(f"{self._name} failed ({cause}), so the runs went on without it.")


class Trackers:
    """Those that a plan asks for, as one."""

    def __init__(self, plan: Plan, folder: Path) -> None:
        self._trackers = []
        if plan.execution.tensorboard:
            self._trackers.append(Tracker("TensorBoard", partial(TensorBoard, plan, folder)))
        if plan.execution.wandb:
            self._trackers.append(Tracker("Weights & Biases", partial(WeightsAndBiases, plan, folder)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for tracker in self._trackers:
            tracker.end()

    def log(self, track: Track, step: int, metrics: Mapping[str, float]) -> None:
        named = {f"train/{name}": value for name, value in metrics.items()}
        for tracker in self._trackers:
            tracker.send(track, lambda writer: writer.log(step, named))

    def close(self, track: Track, scores: Columns) -> None:
        named = {f"final/{name}": value for name, value in scores.items() if isinstance(value, int | float)}

        def log_scores(writer: Writer) -> None:
            if named and not track.need.stop:
                writer.log(track.need.cell.facts.steps, named)

        if not track.closed:
            track.closed = True
            for tracker in self._trackers:
                tracker.send(track, log_scores, last=True)
