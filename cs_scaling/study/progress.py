"""Live progress on standard error: a bar in a terminal, and a line now and then in a log or a notebook."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from cs_scaling.io.units import counted, format_count, format_duration
from cs_scaling.store import Plan, PlannedRun, Store, SweepStatus, sweep_status
from cs_scaling.study.reporting import import_report_libraries
from cs_scaling.study.watching import tracks
from cs_scaling.sweep.executors.local import runs_in_this_process

if TYPE_CHECKING:
    from cs_scaling.laws.watching import Track

LOG_SECONDS = 15
FAILURES_SHOWN = 20


def describe(status: SweepStatus, seconds_left: float | None) -> str:
    counts = status.counts
    parts = [f"{counts['done']}/{len(status.runs)} done"]
    parts += [f"{counts[name]} {name}" for name in ("running", "diverged", "failed") if counts[name]]
    if speeds := [log.metrics["tokens_per_second"] for log in status.live if "tokens_per_second" in log.metrics]:
        parts.append(f"{format_count(sum(speeds))} tokens/s")
    if shares := [log.metrics["mfu"] for log in status.live if "mfu" in log.metrics]:
        parts.append(f"{sum(shares) / len(shares):.0%} MFU")
    if seconds_left is not None:
        parts.append(f"about {format_duration(seconds_left)} left")
    return ", ".join(parts)


def describe_wait(status: SweepStatus, store: Store) -> str | None:
    """Only its silence shows that a worker on another machine is gone, as it is after a crash or in a copied store."""
    running = (each.run.info for each in status.runs if each.status == "running")
    stored = {each for info in running for each in (store.run(info.run_id), store.trunk_of(info)) if each}
    owners = [attempt.owner for each in stored if (attempt := each.live_attempt()) and attempt.owner]
    if not (far := [owner for owner in owners if owner.other_host is not None]):
        return None
    hosts = ", ".join(sorted({str(owner.other_host) for owner in far})[:5])
    return (
        f"Waiting for {counted(len(far), 'run')} leased to another machine ({hosts}). If its worker is gone, as in a "
        f"copied store, this sweep takes over within {format_duration(max(owner.lease_seconds for owner in far))}."
    )


def _tries(run: PlannedRun, store: Store) -> int:
    return sum(len(each.attempts()) for each in (store.run(run.info.run_id), store.trunk_of(run.info)) if each)


class Display:
    def __init__(self, bar: Progress, shown: bool, warn: Callable[[str], None]) -> None:
        self._bar, self._shown, self._warn = bar, shown, warn
        self._task = bar.add_task("", total=1.0, visible=False)
        self._warned: set[str] = set()
        self._reasons_shown: set[str | None] = set()
        self._off_track: set[str] = set()
        self._logged = time.monotonic() - LOG_SECONDS + 2
        self._most_left = 0.0
        self._first: tuple[float, float] | None = None

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._warn(message)

    def preparing(self, label: str, fraction: float) -> None:
        self._show(f"{label}: {fraction:.0%}", fraction)

    @contextmanager
    def watching(self, plan: Plan, store: Store, status: SweepStatus) -> Iterator[None]:
        """Follow the store from another thread, for at most 1% of a core, while the plan is trained."""
        if all(run.result for run in status.runs):
            yield
            return
        if wait := describe_wait(status, store):
            self._print(wait)
        ended = threading.Event()
        failed_before = {each.run.key: _tries(each.run, store) for each in status.runs if each.status == "failed"}

        def watch(latest: SweepStatus) -> None:
            pause = cost = 0.0
            while not ended.wait(pause):
                began = time.thread_time()
                with suppress(OSError):  # workers are renaming and removing as we look
                    latest = sweep_status(plan.runs, Store(store.root), latest)
                    self.training(latest, tracks(plan, latest.runs, store))
                    self._show_new_failures(latest, failed_before, store)
                before, cost = cost, time.thread_time() - began
                pause = pause_after(before, cost, store.backend.poll_seconds)

        with ThreadPoolExecutor() as threads:
            threads.submit(watch, status)
            if not runs_in_this_process(plan):
                threads.submit(import_report_libraries)
            try:
                yield
            finally:
                ended.set()

    def training(self, status: SweepStatus, watched: Mapping[str, "Track"] | None = None) -> None:
        """Time left follows the pace since work began, which unlike the steps' own includes compiling and scoring."""
        now, left = time.monotonic(), status.flops_left
        if left > self._most_left:
            self._most_left, self._first = left, None
        if self._first is None and left < self._most_left:
            self._first = (now, left)
        seconds = status.seconds_left
        if self._first and left < self._first[1] and now - self._first[0] > 10:
            seconds = (now - self._first[0]) * left / (self._first[1] - left)
        settled = sum(each.ended for each in status.runs) / len(status.runs)
        text = describe(status, seconds)
        if watched:
            off = {name: each for name, each in watched.items() if each.since}
            worst = max(watched.values(), key=lambda each: abs(each.gap))
            text += f", {worst.gap:+.1%} off track" if off else f", on track for {worst.loss:.4g}"
            for name in off.keys() - self._off_track:
                self._print(f"Run {name} is {off[name]}")
            self._off_track = set(off)
        self._show(text, 1 - left / self._most_left if self._most_left else settled)

    def _show_new_failures(self, status: SweepStatus, before: Mapping[tuple[str, str], int], store: Store) -> None:
        """Each reason once. `before` has the tries of runs that failed in an earlier launch, and will be retried."""
        for each in status.runs:
            if each.status != "failed" or each.reason in self._reasons_shown:
                continue
            is_new = each.run.key not in before or _tries(each.run, store) > before[each.run.key]
            if is_new and len(self._reasons_shown) < FAILURES_SHOWN:
                self._reasons_shown.add(each.reason)
                self._print(f"Run {each.run.info.run_id} has failed: {each.reason}")

    def _print(self, text: str) -> None:
        if self._shown:
            self._bar.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def _show(self, text: str, fraction: float) -> None:
        if not self._bar.disable:
            self._bar.update(self._task, description=text, completed=fraction, visible=True, refresh=True)
        elif time.monotonic() - self._logged >= LOG_SECONDS:
            self._logged = time.monotonic()
            self._print(text)


@contextmanager
def live_display(shown: bool, warn: Callable[[str], None]) -> Iterator[Display]:
    console = Console(stderr=True, force_jupyter=False)
    bar = Progress(
        BarColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        disable=not (shown and console.is_terminal),
    )
    if bar.disable:
        yield Display(bar, shown, warn)
    else:
        with bar:
            yield Display(bar, shown, warn)


def pause_after(before: float, last: float, least: float) -> float:
    """Seconds to wait, from the CPU time of the last two looks. A single slow one, as for an import, sets no pace."""
    return max(least, 100 * min(before, last))
