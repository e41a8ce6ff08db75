"""A worker claims jobs from the store and runs them. `python -m cs_scaling.sweep.worker` reads its spec as JSON."""

import gc
import importlib
import math
import os
import signal
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from cs_scaling.io.bucket_client import patiently
from cs_scaling.io.files import is_url
from cs_scaling.runner import Job, ProcessGroup, Rendezvous, RunContext, Runner
from cs_scaling.store import Plan, PlannedRun, Store
from cs_scaling.store.leases import LeaseOwner
from cs_scaling.store.retention import drop_torn_compilations
from cs_scaling.sweep.inputs import ChangedInputError, InputGuard
from cs_scaling.sweep.monitors import ClaimMonitor, FollowerMonitor, WorkerBrokenError
from cs_scaling.sweep.plugin_versions import PluginVersions
from cs_scaling.sweep.plugins import runner_type
from cs_scaling.sweep.scheduler import Claim, Scheduler
from cs_scaling.sweep.trackers import open_trackers
from cs_scaling.sweep.transfers import transfers_for

SHORTEST_PAUSE, LONGEST_PAUSE = 0.1, 5.0
SLURM_IDLE_SECONDS = 0.3
"""A Slurm job gives up its nodes sooner than wait for another worker's trunk."""
STOPPED = 75
"""The exit status of a worker that stopped with work left, through no fault of its own."""
DISK_FULL = "No space left on device. Free some and run the sweep again; finished runs are kept."


@dataclass(frozen=True)
class WorkerSpec:
    """All that a launcher tells a worker. It travels as JSON."""

    root: str | Path
    launch_id: Annotated[str, Field(alias="call")]
    plan: Plan
    targets: tuple[int, ...]
    """Which of the plan's runs to work towards."""
    import_path: tuple[str, ...] = ()
    cores: tuple[int, ...] = ()
    rendezvous: Rendezvous | None = None
    slurm_job: Annotated[str | None, Field(alias="job")] = None
    fail_fast: bool = False

    @property
    def runs(self) -> list[PlannedRun]:
        return [self.plan.runs[index] for index in self.targets]

    @property
    def grace_seconds(self) -> float:
        """How long a worker that is told to stop may take to save."""
        saving = 4 + max(run.info.snapshot_bytes * run.info.pack for run in self.runs) / 50e6
        return 3 * saving if is_url(str(self.root)) else saving  # and to upload that, after the one under way

    def must_halt(self, store: Store) -> bool:
        """Whether a run has failed, and the sweep is to stop there."""
        return self.fail_fast and any(store.run(run.info.run_id).failure() for run in self.runs)

    def by_devices(self) -> dict[int, "WorkerSpec"]:
        """A spec for each number of devices that the runs take, the largest first."""
        targets = defaultdict(list)
        for index in self.targets:
            targets[self.plan.runs[index].info.devices].append(index)
        return {size: replace(self, targets=tuple(targets[size])) for size in sorted(targets, reverse=True)}


class Worker:
    """One process, or a group that trains each run together. Its leader claims and writes, and the others follow."""

    def __init__(self, spec: WorkerSpec, stop: threading.Event, replaceable: bool = False) -> None:
        self.spec, self.stop, self.replaceable = spec, stop, replaceable
        plan = self.plan = spec.plan
        for module in plan.modules:
            importlib.import_module(module)
        with patiently(stop):
            self.store = Store(spec.root)
            context = RunContext(
                plan.execution, plan.hardware, self.store.data, cores=len(spec.cores), store=str(spec.root)
            )
        self.runner: Runner[Any] = runner_type(plan.task, Path.cwd())(context)
        self.inputs, self._plugins = InputGuard(self.runner), PluginVersions(plan, self.store)
        self.group = self.runner.join(spec.rendezvous) if spec.rendezvous else ProcessGroup()
        self.transfers = transfers_for(self.store, self.group)

    def work(self) -> bool:
        """Go on until every target has ended, or until told to stop; says whether it was the former."""
        with patiently(self.stop):
            finished = self._lead() if self.group.leader else self._follow()
        return self.group.share(str(finished)) == "True"

    def _lead(self) -> bool:
        spec, plan = self.spec, self.spec.plan
        self.store.create()
        drop_torn_compilations(self.store)
        owner = LeaseOwner(spec.launch_id, plan.execution.lease_seconds, spec.slurm_job)
        scheduler = Scheduler(self.store, plan, spec.runs, owner, spec.fail_fast)
        with open_trackers(plan, self.store) as trackers:
            while claims := self._wait_for_claims(scheduler):
                with ClaimMonitor(self, claims, trackers) as monitor:
                    self._run_or_fail(scheduler, claims, monitor)
        self._broadcast(None)
        if spec.slurm_job:  # the launcher may not see this disk
            self.store.sweep(plan.name).save_logs()
        return scheduler.finished

    def _follow(self) -> bool:
        while (leaders := self._broadcast(None)) is not None:
            if jobs := list(map(self.transfers.own, leaders)):
                try:
                    self._run_as_follower(jobs)
                except Exception as error:
                    raise self._broken(jobs, error) from error
        return False

    def _run_as_follower(self, jobs: list[Job]) -> None:
        runs = [next(run for run in self.spec.runs if run.config == job.config) for job in jobs]
        for job, run in zip(jobs, runs, strict=True):
            self.inputs.verify(run)
            self.transfers.fetch(job)
        outcomes = self.runner.run(jobs, FollowerMonitor(self))
        self.transfers.wait()
        for job, run, outcome in zip(jobs, runs, outcomes, strict=True):
            if outcome and (parts := self.transfers.parts(job)):
                stored = self.store.run_in(job.folder)
                if job.stop and outcome.status == "done":
                    stored.add_to_fork(job.stop, job.outputs, parts)
                else:
                    stored.add_to_result(run.info.score_key, job.outputs, parts)
        self.transfers.clear()

    def _broadcast(self, jobs: list[Job] | None) -> list[Job] | None:
        """The leader's jobs, on every process. None dismisses the group."""
        if self.group.size == 1:
            return jobs
        adapter: TypeAdapter[list[Job] | None] = TypeAdapter(list[Job] | None)
        return adapter.validate_json(self.group.share(adapter.dump_json(jobs).decode()))

    def _wait_for_claims(self, scheduler: Scheduler) -> list[Claim]:
        """The next pack; none when it is time to leave."""
        waited, patience = 0.0, SLURM_IDLE_SECONDS if self.spec.slurm_job else math.inf
        while not self.stop.is_set() and waited < patience:
            if (claims := scheduler.claim()) or scheduler.finished:
                return claims
            self._broadcast([])  # followers that heard nothing for long would time out
            pause = min(max(waited / 20, SHORTEST_PAUSE), LONGEST_PAUSE)
            self.stop.wait(pause)
            waited += pause
        return []

    def _run_or_fail(self, scheduler: Scheduler, claims: Sequence[Claim], monitor: ClaimMonitor) -> None:
        """Whatever goes wrong with these jobs, the other runs go on."""
        try:
            return self._run(scheduler, claims, monitor)
        except Exception as error:
            # A group's other processes may be stuck in a collective, and a lost device would fail every queued run.
            if self.group.size > 1 or (self.replaceable and not self.runner.is_sound()):
                raise self._broken([claim.job for claim in claims], error) from error
            reason = failure_reason(error)
            _log_error()
        if len(claims) == 1:
            return scheduler.fail(claims[0], reason)
        for claim in claims:  # a pack may fail where each of its runs would not
            if scheduler.next_item(claim.item.run) == claim.item and not (self.stop.is_set() or scheduler.halted):
                self._run_or_fail(scheduler, [claim], monitor)
        return None

    def _run(self, scheduler: Scheduler, claims: Sequence[Claim], monitor: ClaimMonitor) -> None:
        monitor.changed_input = None
        for claim in claims:
            self.inputs.verify(claim.item.run)
            self._plugins.record(claim.item.run, claim.item.stored)
            claim.attempt.discard_outputs()
            claim.job.outputs.mkdir(parents=True)
        self._broadcast(jobs := [claim.job for claim in claims])
        for job in jobs:
            self.transfers.fetch(job)
        outcomes = self.runner.run(jobs, monitor)
        self.transfers.wait()
        if monitor.changed_input:
            raise monitor.changed_input
        for claim in claims:
            self.inputs.confirm(claim.item.run)
        for claim, outcome in zip(claims, outcomes, strict=True):
            monitor.ended(claim, outcome)  # first, since the launcher ends its workers once all results are in
            if outcome is not None:
                scheduler.publish(claim, outcome, self.transfers.parts(claim.job))
            elif claim in monitor.off_track:
                scheduler.fail(claim, monitor.off_track[claim])
                claim.item.stored.keep_checkpoints()
            elif self.group.size > 1 and not (claim.attempt.superseded or claim.job.rescore):
                self.stop.set()  # another process of the group was told to stop

    def _broken(self, jobs: Sequence[Job], error: Exception) -> WorkerBrokenError:
        for job in jobs:
            self.store.attempt_in(job.folder).save_error(failure_reason(error))
        return WorkerBrokenError(failure_reason(error))


def failure_reason(error: Exception) -> str:
    """What the runs table says of a run that failed with this error."""
    text = str(error).strip()
    if "No space left" in text or "Disk quota exceeded" in text:
        return DISK_FULL
    explains_itself = isinstance(error, MemoryError | ChangedInputError) and text
    return text[:1000] if explains_itself else f"{type(error).__name__}: {text[:1000]}"


def _log_error() -> None:
    with suppress(OSError):
        traceback.print_exc()


def serve(spec: WorkerSpec, stop: threading.Event) -> bool:
    """Be a worker process: take the spec's cores and import path, and work. An error ends the process."""
    if spec.cores and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, spec.cores)  # before JAX starts, since it sizes its thread pools by this
    gc.set_threshold(50_000)  # importing and tracing make many objects, and little garbage
    sys.path += [entry for entry in spec.import_path if entry not in sys.path]
    try:
        return Worker(spec, stop, replaceable=True).work()
    except Exception as error:
        _log_error()
        os._exit(STOPPED if isinstance(error, WorkerBrokenError) else 1)  # a usual exit would wait for the group


def main() -> None:
    spec, stop = TypeAdapter(WorkerSpec).validate_json(sys.stdin.buffer.readline()), threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())

    def stop_with_the_launcher() -> None:
        os.read(0, 1)  # the pipe closes when the launcher ends, however it ends
        stop.set()
        time.sleep(spec.grace_seconds)
        os._exit(1)

    threading.Thread(target=stop_with_the_launcher, daemon=True).start()
    sys.exit(0 if serve(spec, stop) else STOPPED)


if __name__ == "__main__":
    main()
