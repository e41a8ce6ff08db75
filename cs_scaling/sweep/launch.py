"""Carries out a plan: starts workers for what the store lacks, and applies the retention policy when they end."""

import sys
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from cs_scaling.io.bucket_client import patiently
from cs_scaling.store import Plan, RunStatus, Store, StoredRun, SweepStatus, sweep_status
from cs_scaling.store.checks import require_atomic
from cs_scaling.store.leases import ProgressLog
from cs_scaling.store.retention import apply_retention
from cs_scaling.sweep.executors.local import run_locally
from cs_scaling.sweep.executors.slurm import run_on_slurm
from cs_scaling.sweep.plugin_versions import PluginVersions
from cs_scaling.sweep.trackers import check_installed
from cs_scaling.sweep.worker import WorkerSpec


@dataclass(frozen=True)
class Launch:
    """What one launch did."""

    status: SweepStatus
    trained: int
    """Runs that it brought to an end, be it done or diverged."""
    flops_spent: float
    warnings: tuple[str, ...]


def launch(plan: Plan, store: Store, earlier: SweepStatus | None = None, fail_fast: bool = False) -> Launch:
    """Finished and diverged runs are left alone, failed ones are tried again, and interrupted ones resume.

    With `fail_fast`, the first failure stops the other runs, which stay pending.
    """
    with patiently():
        return _launch(plan, store, earlier, fail_fast)


def _launch(plan: Plan, store: Store, earlier: SweepStatus | None, fail_fast: bool) -> Launch:
    store.create()
    before = sweep_status(plan.runs, store, earlier)
    if targets := tuple(index for index, run in enumerate(before.runs) if run.result is None):
        store.warnings += require_atomic(store.backend)
    try:
        if plan.trains:
            store.sweep(plan.name).save_plan(plan)
    except OSError as error:
        store.warnings.append(f"The plan could not be saved for `status`: {error.strerror or error}.")
    with suppress(OSError):
        PluginVersions(plan, store).adopt()
        store.save_data_notes()
    import_path = tuple(str(Path(entry).absolute()) for entry in sys.path)
    spec = WorkerSpec(str(store.root), uuid.uuid4().hex[:12], plan, targets, import_path, fail_fast=fail_fast)
    own = [store.run(run.info.run_id) for run in spec.runs]
    kept = store.backend.map(StoredRun.outputs_with_weights, own)
    to_train = {run.key for run, weights in zip(spec.runs, kept, strict=True) if not weights}  # the rest are scored

    breakdown = None
    if targets:
        check_installed(plan.execution)
        store.backend.map(StoredRun.clear_failure, own)
        breakdown = run_on_slurm(spec, store) if plan.execution.executor == "slurm" else run_locally(spec, store)
        store.sweep(plan.name).save_logs()

    after = sweep_status(plan.runs, store, before)
    halted = fail_fast and after.counts["failed"]
    runs = tuple(each if each.ended or halted else _give_up(store, each, breakdown) for each in after.runs)
    if plan.trains:
        apply_retention(store, plan, runs)
    worked_on = {stored for run in spec.runs for stored in (store.run(run.info.run_id), store.trunk_of(run.info))}

    def logs_of(stored: StoredRun) -> list[ProgressLog]:
        return [each.progress() for each in stored.attempts() if each.owner and each.owner.launch_id == spec.launch_id]

    logs = [log for found in store.backend.map(logs_of, filter(None, worked_on)) for log in found]
    return Launch(
        replace(after, runs=runs),
        trained=sum(each.result.call == spec.launch_id for each in runs if each.result and each.run.key in to_train),
        flops_spent=sum(log.flops for log in logs),
        warnings=tuple(dict.fromkeys([*store.warnings, *(warning for log in logs for warning in log.warnings)])),
    )


def _give_up(store: Store, unfinished: RunStatus, breakdown: str | None) -> RunStatus:
    """`breakdown` says why the workers could not go on."""
    if breakdown and unfinished.status == "pending":  # one that is running is another launcher's
        with suppress(OSError):
            store.run(unfinished.run.info.run_id).fail(breakdown)
    return RunStatus(
        unfinished.run, "failed", reason=breakdown or "It failed, and another launcher is trying it again."
    )
