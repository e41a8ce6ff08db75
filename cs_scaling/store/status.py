"""Where a sweep stands, read from the store: each run's status, the FLOPs left, and all that as the runs table."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from cs_scaling.config.key_paths import flatten
from cs_scaling.runner import Columns, Result, Series, Spike
from cs_scaling.store.leases import ProgressLog
from cs_scaling.store.records import PlannedRun
from cs_scaling.store.store import Store
from cs_scaling.store.sweep_folder import StoredSweep

if TYPE_CHECKING:
    import pandas as pd

FIRST_COLUMNS = (
    "run_id", "trunk_id", "status", "variant", "params", "params_non_embedding", "params_total", "tokens",
    "unique_tokens", "flops", "loss", "bits_per_byte", "train_loss", "lr", "batch_tokens", "steps", "seed",
    "tokens_per_second",
)  # fmt: skip


@dataclass(frozen=True)
class RunStatus:
    run: PlannedRun
    status: Literal["pending", "running", "done", "diverged", "failed"]
    result: Result | None = None
    reason: str | None = None

    @property
    def ended(self) -> bool:
        return self.status not in ("pending", "running")

    def row(self, *evaluations: Mapping[str, Columns]) -> dict[str, object]:
        """The columns that `evaluate` has added, by run id, come last and replace none."""
        info, settings = self.run.info, flatten(self.run.config, "config.")
        row: dict[str, object] = {
            "run_id": info.run_id,
            "trunk_id": info.trunk_id or info.run_id,
            "status": self.status,
            "variant": self.run.variant,
            "flops": info.flops,
            **info.columns,
            **(self.result.outcome.columns | self.result.outcome.scores if self.result else {}),
            "reason": self.reason,
            **{path: json.dumps(value) if isinstance(value, list) else value for path, value in settings},
        }
        for added in evaluations:
            row |= {name: value for name, value in added.get(info.run_id, {}).items() if name not in row}
        return row


def runs_table(runs: Iterable[RunStatus], *evaluations: Mapping[str, Columns]) -> "pd.DataFrame":
    """One row for each run, whatever its status. A task that has no parameters gets none of the laws' columns."""
    import pandas as pd

    table = pd.DataFrame([run.row(*evaluations) for run in runs])
    first = [name for name in FIRST_COLUMNS if name in table or "params" in table]
    rest = sorted((name for name in table if name not in first), key=lambda name: name.startswith("config."))
    return table.reindex(columns=[*first, *rest])


def sweep_table(sweep: StoredSweep, runs: Iterable[RunStatus]) -> "pd.DataFrame":
    """The runs table of a sweep's runs, with all that `evaluate` has added to it."""
    return runs_table(runs, sweep.evaluations())


@dataclass(frozen=True)
class SweepStatus:
    runs: tuple[RunStatus, ...]
    flops_left: float
    """What finishing costs, counting shared steps once and stored steps not at all."""
    live: tuple[ProgressLog, ...]
    """Of the attempts under way."""
    flops_failed: float = 0.0
    """The part of what is left that only another launch will try."""

    @property
    def counts(self) -> Counter[str]:
        return Counter(run.status for run in self.runs)

    @property
    def seconds_left(self) -> float | None:
        """At the pace of the attempts under way."""
        pace = sum(progress.flops / progress.seconds for progress in self.live if progress.seconds)
        return (self.flops_left - self.flops_failed) / pace if pace else None


def sweep_status(runs: Sequence[PlannedRun], store: Store, earlier: SweepStatus | None = None) -> SweepStatus:
    """Look the runs up in the store. A result never changes, so those in an `earlier` status are not read again."""
    known = {each.run.key: each.result for each in earlier.runs} if earlier else {}
    started = {*store.run_ids(), *store.trunk_ids()}
    reached: dict[str, list[int]] = {}  # for each unfinished run and trunk, the steps from which it could go on
    live: dict[str, ProgressLog] = {}

    def result_of(run: PlannedRun) -> Result | None:
        return store.run(run.info.run_id).result(run.info.score_key)

    unknown = [run for run in runs if run.info.run_id in started and not known.get(run.key)]
    known |= zip((run.key for run in unknown), store.backend.map(result_of, unknown), strict=True)

    def look_up(run: PlannedRun) -> RunStatus:
        info = run.info
        if info.run_id not in started and info.trunk_id not in started:
            return RunStatus(run, "pending")
        own = store.run(info.run_id)
        if result := known.get(run.key):
            return RunStatus(run, result.outcome.status, result, result.outcome.reason)
        for stored in (own, store.trunk_of(info)):
            if stored and stored.id in started and stored.id not in reached:
                reached[stored.id] = [*stored.forks(), *(step for step, _ in stored.checkpoints())]
                if attempt := stored.live_attempt():
                    live[stored.id] = attempt.progress()
                    reached[stored.id].append(live[stored.id].step)
        if info.run_id in started and (failure := own.failure()):
            return RunStatus(run, "failed", reason=failure)
        on_its_trunk = info.trunk_id in live and live[info.trunk_id].step < info.fork_step
        return RunStatus(run, "running" if info.run_id in live or on_its_trunk else "pending")

    def needs_only_scoring(run_id: str) -> bool:
        return run_id in started and bool(store.run(run_id).result() and store.run(run_id).outputs_with_weights())

    statuses = tuple(map(look_up, runs))
    to_train = [each for each in statuses if not each.result and not needs_only_scoring(each.run.info.run_id)]
    left = coming = flops_to_finish((each.run for each in to_train), reached)
    if any(each.ended for each in to_train):
        coming = flops_to_finish((each.run for each in to_train if not each.ended), reached)
    return SweepStatus(statuses, left, tuple(live.values()), left - coming)


def flops_to_finish(runs: Iterable[PlannedRun], reached: Mapping[str, Sequence[int]]) -> float:
    """The cost of some runs, given the steps that each run and trunk has reached, by its id."""
    total = 0.0
    forks: dict[str, dict[int, float]] = defaultdict(dict)
    for info in {run.info.run_id: run.info for run in runs}.values():
        own = reached.get(info.run_id) or []
        total += info.flops * (1 - max([info.fork_step, *own]) / info.steps)
        if info.trunk_id and info.fork_step and not own:
            forks[info.trunk_id][info.fork_step] = info.flops / info.steps
    for trunk, step_flops in forks.items():
        stored, last = reached.get(trunk) or [], 0
        for fork in sorted(step_flops):
            total += step_flops[fork] * (fork - max([last, *(step for step in stored if step <= fork)]))
            last = fork
    return total


def history_of(status: RunStatus, store: Store) -> tuple[Series, list[Spike]]:
    """A run's curve and spikes: from its result, or as last reported by the run or by its trunk."""
    if status.result:
        return status.result.outcome.curve, status.result.outcome.spikes
    info = status.run.info
    for stored, end in ((store.run(info.run_id), info.steps), (store.trunk_of(info), info.fork_step)):
        logs = (attempt.progress() for attempt in reversed(stored.attempts())) if stored else ()
        if log := next((log for log in logs if log.curve), None):
            points = sum(step <= end for step in log.curve["step"])
            curve = {name: values[:points] for name, values in log.curve.items()}
            return curve, [spike for spike in log.spikes if spike["step"] < end]
    return {}, []


class Watchdog:
    """Tells workers that keep dying on their way forward from those that get nowhere."""

    def __init__(self, runs: Sequence[PlannedRun], store: Store) -> None:
        self._runs, self._store = runs, store
        self._latest: SweepStatus | None = None
        self._fewest_runs, self._fewest_flops = math.inf, math.inf

    def saw_progress(self) -> bool:
        """Whether the runs are nearer their end than at any earlier asking."""
        self._latest = status = sweep_status(self._runs, self._store, self._latest)
        runs_left = sum(not run.ended for run in status.runs)
        nearer = runs_left < self._fewest_runs or status.flops_left < self._fewest_flops
        self._fewest_runs = min(self._fewest_runs, runs_left)
        self._fewest_flops = min(self._fewest_flops, status.flops_left)
        return nearer
