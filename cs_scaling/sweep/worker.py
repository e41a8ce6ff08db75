"""A worker claims jobs from the store and runs them. `python -m cs_scaling.sweep.worker` reads its orders as JSON."""

import importlib
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from cs_scaling.runner import Job, Monitor, Rendezvous, Runner, Setting, Team
from cs_scaling.sweep.agenda import Agenda, Claim
from cs_scaling.sweep.leases import Holder
from cs_scaling.sweep.monitor import ClaimMonitor
from cs_scaling.sweep.plan import Plan
from cs_scaling.sweep.store import Store
from cs_scaling.sweep.tasks import runner_type

WAIT_SECONDS = 0.2
STOPPED = 75
"""The exit status of a worker that stopped with work left."""


@dataclass(frozen=True)
class Orders:
    root: Path
    call: str
    plan: Plan
    targets: tuple[int, ...]
    """Which of the plan's cells to work towards."""
    import_path: tuple[str, ...] = ()
    cores: tuple[int, ...] = ()
    rendezvous: Rendezvous | None = None

    @property
    def grace_seconds(self) -> float:
        """How long a worker that is told to stop may take to save."""
        return 4 + max(cell.facts.snapshot_bytes * cell.facts.pack for cell in self.plan.cells) / 50e6


class Worker:
    """In a team, the leader claims and writes, and tells the others what to run."""

    def __init__(self, orders: Orders, stop: threading.Event) -> None:
        plan, self.orders, self.stop = orders.plan, orders, stop
        for module in plan.modules:
            importlib.import_module(module)
        self.store = Store(orders.root)
        setting = Setting(plan.execution, plan.hardware, self.store.data)
        self.runner: Runner[Any] = runner_type(plan.task, Path.cwd())(setting)
        self.team = self.runner.join(orders.rendezvous) if orders.rendezvous else Team()
        self._jobs = TypeAdapter(list[Job] | None)

    def work(self) -> bool:
        """Go on until every target is settled, or until told to stop; says whether it was the former."""
        finished = self._lead() if self.team.leader else self._follow()
        return self.team.share(str(finished)) == "True"

    def _tell(self, jobs: list[Job] | None) -> list[Job] | None:
        if self.team.size == 1:
            return jobs
        return self._jobs.validate_json(self.team.share(self._jobs.dump_json(jobs).decode()))

    def _follow(self) -> bool:
        follower = Monitor()
        follower.should_stop = self.stop.is_set  # type: ignore[method-assign]
        while (jobs := self._tell(None)) is not None:
            if jobs:
                self.runner.run(jobs, follower)
        return False

    def _lead(self) -> bool:
        plan = self.orders.plan
        self.store.create()
        holder = Holder(self.orders.call, plan.execution.lease_seconds)
        agenda = Agenda(self.store, plan.task, plan.cells, [plan.cells[i] for i in self.orders.targets], holder)
        while not (self.stop.is_set() or agenda.finished):
            if claims := agenda.claim():
                with ClaimMonitor(claims, plan.execution.lease_seconds, self.stop) as monitor:
                    self._run(agenda, claims, monitor)
            elif not agenda.finished:
                self._tell([])  # a team that heard nothing for long would time out
                self.stop.wait(WAIT_SECONDS)
        self._tell(None)
        return agenda.finished

    def _run(self, agenda: Agenda, claims: Sequence[Claim], monitor: ClaimMonitor) -> None:
        try:
            for claim in claims:
                claim.begin()
            self._tell([claim.job for claim in claims])
            outcomes = self.runner.run([claim.job for claim in claims], monitor)
            monitor.flush()
            for claim, outcome in zip(claims, outcomes, strict=True):
                if outcome is not None:
                    agenda.publish(claim, outcome)
                elif self.team.size > 1 and not (claim.attempt.superseded or claim.job.rescore):
                    self.stop.set()  # another process of the team was told to stop
            return
        except Exception as error:  # whatever it was, the other runs go on
            reason = _reason(error)
            with suppress(OSError):
                print(traceback.format_exc(), file=sys.stderr)  # noqa: T201 - the worker's log
        for claim in claims:
            if len(claims) > 1:
                self._run(agenda, [claim], monitor)  # a pack may fail where each of its runs would not
            else:
                agenda.fail(claim, reason)
        if self.team.size > 1:
            raise RuntimeError(reason)  # the others may be stuck in a collective; a new team takes over


def _reason(error: Exception) -> str:
    text = str(error).strip()
    if "No space left" in text:
        return "No space left on device. Free some and run the sweep again; finished runs are kept."
    return text[:1000] if isinstance(error, MemoryError) and text else f"{type(error).__name__}: {text[:1000]}"


def serve(orders: Orders, stop: threading.Event) -> bool:
    """Be a worker process: take the cores and import path of the orders, and work."""
    if orders.cores and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, orders.cores)  # before JAX starts, since it sizes its thread pools by this
    sys.path += [entry for entry in orders.import_path if entry not in sys.path]
    return Worker(orders, stop).work()


def main() -> None:
    orders, stop = TypeAdapter(Orders).validate_json(sys.stdin.buffer.readline()), threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())

    def stop_with_the_launcher() -> None:
        os.read(0, 1)  # the pipe closes when the launcher ends, however it ends
        stop.set()
        time.sleep(orders.grace_seconds)
        os._exit(1)

    threading.Thread(target=stop_with_the_launcher, daemon=True).start()
    try:
        finished = serve(orders, stop)
    except Exception:
        with suppress(OSError):
            traceback.print_exc()
        os._exit(1)  # a usual exit would wait for a team that may never come
    sys.exit(0 if finished else STOPPED)


if __name__ == "__main__":
    main()
