"""What a worker does next. Each has a scheduler of its own, which learns what the others do from the store alone."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice, takewhile
from pathlib import Path

from cs_scaling.runner import Job, Outcome, Result
from cs_scaling.store import Plan, PlannedRun, Store, StoredRun
from cs_scaling.store.bucket import Parts
from cs_scaling.store.leases import Attempt, LeaseOwner, ProgressLog
from cs_scaling.store.retention import drop_unshared_weights

MAX_DEATHS = 3
"""A job fails once this many workers of one launch have died at it in a row, none of them saving a checkpoint."""
KILLED = (
    f"Its worker was killed {MAX_DEATHS} times, perhaps for lack of memory. "
    "Under execution, lower workers, pack or micro_batch_size."
)
LOOK_AHEAD = 64
"""How far down a queue to look for a pack's other runs, or for another worker."""


@dataclass(frozen=True)
class WorkItem:
    """The next piece of work towards a run: by default, training it to its end."""

    run: PlannedRun
    stored: StoredRun
    """What must be claimed: the run itself, or its trunk."""
    stop: int | None = None
    """Train up to this step, and keep a checkpoint there: a trunk's fork, or one of `keep.steps`."""
    rescore: Path | None = None
    """Only score the weights that are kept here."""
    inherited: Outcome | None = None
    """Only record this: the trunk diverged before the run's fork."""

    @property
    def is_trunk(self) -> bool:
        return self.stored.id != self.run.info.run_id

    @property
    def pack_key(self) -> tuple[object, ...]:
        """Items with one key would train the same steps of the same program."""
        info = self.run.info
        return (info.program, self.stop) if self.stop else (info.program, info.fork_step, info.steps, not self.rescore)


@dataclass(frozen=True, eq=False)
class Claim:
    """A work item whose lease this worker holds, with the job that the runner is given for it."""

    item: WorkItem
    attempt: Attempt
    job: Job
    progress: ProgressLog

    def warn(self, message: str) -> None:
        if message not in self.progress.warnings:
            self.progress.warnings.append(message)
            self.attempt.save_progress(self.progress)


class Scheduler:
    """Hands out the work towards some of a plan's runs, and records how it ended."""

    def __init__(
        self, store: Store, plan: Plan, targets: Sequence[PlannedRun], owner: LeaseOwner, fail_fast: bool = False
    ) -> None:
        self._fail_fast, self._saw_failure = fail_fast, False
        self._store, self._plan, self._owner = store, plan, owner
        self._queues: dict[str, list[PlannedRun]] = defaultdict(list)  # by compiled program
        for run in sorted(targets, key=lambda run: (-run.info.flops, run.info.fork_step)):
            self._queues[run.info.program].append(run)  # the longest first, so that all workers end together
        self._branches: dict[str | None, list[PlannedRun]] = defaultdict(list)  # by trunk
        for run in sorted((run for run in plan.runs if run.info.fork_step), key=lambda run: run.info.fork_step):
            self._branches[run.info.trunk_id].append(run)  # not only targets: a trunk stops at every run's fork
        self._scorings = Counter(run_id for run_id, _ in {run.key for run in plan.runs})
        self._ended: set[tuple[str, str]] = set()
        self._last_items: dict[tuple[str, str], WorkItem] = {}
        self._compiled: str | None = None

    @property
    def finished(self) -> bool:
        return not self._queues or self.halted

    @property
    def halted(self) -> bool:
        """Whether a run has failed, and the sweep is to stop there."""
        return self._fail_fast and self._saw_failure

    def next_item(self, run: PlannedRun) -> WorkItem | None:
        """What a run needs now; None once it has a result or has failed."""
        if self._has_ended(run):
            return None
        own, trunk, fork_step = self._store.run(run.info.run_id), self._store.trunk_of(run.info), run.info.fork_step
        if outputs := own.outputs_with_weights():
            return WorkItem(run, own, rescore=outputs)
        if not self._plan.trains:
            own.fail("Its weights are gone or damaged. Its sweep would train them again.")
            return None
        if trunk is None or trunk.has_fork(fork_step) or own.checkpoints() or own.forks():
            return WorkItem(run, own, stop=self._next_to_keep(own, fork_step, run.info.steps))
        if (diverged := trunk.result()) and diverged.outcome.step <= fork_step:
            return WorkItem(run, own, inherited=diverged.outcome)
        stop = self._next_fork_needed(trunk, fork_step)
        return WorkItem(run, trunk, stop=self._next_to_keep(trunk, 0, stop) or stop)

    def _next_fork_needed(self, trunk: StoredRun, own_fork: int) -> int:
        """On its way to one run's fork, a trunk stops at each earlier one that an unfinished run still lacks."""
        made = set(trunk.forks())
        lacking = (run for run in self._branches[trunk.id] if run.info.fork_step not in made)
        return min(own_fork, next((run.info.fork_step for run in lacking if not self._has_ended(run)), own_fork))

    def _next_to_keep(self, stored: StoredRun, start: int, stop: int) -> int | None:
        """Steps that are already behind are not trained again."""
        if not (wanted := self._plan.execution.keep.steps):
            return None
        reached = max([start, *(step for step in stored.forks() if step <= stop)])
        saved = max([0, *(step for step, _ in stored.checkpoints() if step <= stop)])
        return min((step for step in wanted if reached < step <= stop and step >= saved), default=None)

    def claim(self) -> list[Claim]:
        """The next jobs, to be run as one pack; none while all that is left waits on other workers."""
        for program in self._programs_by_preference():
            if claims := self._claim_pack(self._unclaimed(self._queues[program])):
                self._compiled = program
                return claims
            if not self._queues[program]:
                del self._queues[program]
        return []

    def publish(self, claim: Claim, outcome: Outcome, parts: Parts | None = None) -> None:
        run, stored, outputs = claim.item.run, claim.item.stored, claim.job.outputs
        if claim.item.stop and outcome.status == "done":
            stored.publish_fork(claim.item.stop, outputs, parts)
            return
        if outcome.status == "diverged" and self._plan.execution.keep.weights == "all":
            stored.keep_checkpoints()  # to go back to
        launch_id, task = self._owner.launch_id, self._plan.task
        stored.publish(Result(outcome, run.info.score_key, launch_id, task, run.config, outputs, run.info), parts)
        if self._plan.execution.keep.weights == "none" and self._scorings[run.info.run_id] == 1:
            drop_unshared_weights(self._store, self._plan, run.info.run_id)  # now, or the disk must hold them all

    def fail(self, claim: Claim, reason: str) -> None:
        """Fail the claim's run or, for a trunk, every run that would train these steps on as many devices."""
        claim.attempt.discard_outputs()  # first, since the disk may be full
        if claim.attempt.superseded:
            return
        failed, info = claim.item, claim.item.run.info
        related = self._branches[info.trunk_id] if failed.is_trunk else [failed.run]
        items = [self.next_item(run) for run in related if run.info.devices == info.devices]
        for run in [item.run for item in items if item and (item.stored, item.stop) == (failed.stored, failed.stop)]:
            self._store.run(run.info.run_id).fail(reason)
            self._saw_failure = True

    def _has_ended(self, run: PlannedRun) -> bool:
        if run.key not in self._ended:
            stored = self._store.run(run.info.run_id)
            if stored.exists() and ((result := stored.result(run.info.score_key)) or stored.failure()):
                self._ended.add(run.key)
                self._saw_failure |= result is None
        return run.key in self._ended

    def _programs_by_preference(self) -> Iterator[str]:
        """The program that this worker has compiled, then those that nobody is running, then the rest."""
        if self._compiled in self._queues:
            yield self._compiled
        in_use = []
        for program, runs in list(self._queues.items()):
            if any(map(self._is_under_way, runs[:LOOK_AHEAD])):
                in_use.append(program)
            else:
                yield program
        yield from in_use

    def _is_under_way(self, run: PlannedRun) -> bool:
        own, trunk = self._store.run(run.info.run_id), self._store.trunk_of(run.info)
        return bool(own.live_attempt() or (trunk and trunk.live_attempt()))

    def _unclaimed(self, queue: list[PlannedRun]) -> Iterator[WorkItem]:
        """The items that nobody is working on. Runs that have ended are struck off the queue on the way."""

        @cache  # so that a trunk with many cooldowns is looked at once
        def fork_is_coming(trunk: StoredRun, step: int) -> bool:
            return not trunk.has_fork(step) and trunk.live_attempt() is not None

        index = 0
        while index < len(queue):
            run = queue[index]
            if (last := self._last_items.get(run.key)) and last.stop and fork_is_coming(last.stored, last.stop):
                index += 1
            elif item := self.next_item(run):
                index, self._last_items[run.key] = index + 1, item
                if item.stored.live_attempt() is None:
                    yield item
            else:
                del queue[index]

    def _claim_pack(self, items: Iterator[WorkItem]) -> list[Claim]:
        first = next(filter(None, map(self._try_claim, items)), None)
        if first is None:
            return []
        claims, room = [first], first.item.run.info.pack - 1
        alike = (item for item in islice(items, room + LOOK_AHEAD) if item.pack_key == first.item.pack_key)
        try:
            claims += islice(filter(None, map(self._try_claim, alike)), room)
        except BaseException:
            for claim in claims:
                claim.attempt.release()
            raise
        return claims

    def _try_claim(self, item: WorkItem) -> Claim | None:
        """Take an item's lease, and keep it if there is a job to run."""
        if self.halted or (attempt := item.stored.claim(self._owner)) is None:
            return None
        keep = False
        try:
            job = self._job(item, attempt)
            claim = Claim(item, attempt, job, ProgressLog(step=job.snapshots[0][0] if job.snapshots else 0))
            # Another worker may have finished the item between our look at the store and our claim.
            keep = self.next_item(item.run) == item and not self._end_without_running(claim)
            return claim if keep else None
        finally:
            if not keep:
                attempt.release()

    def _job(self, item: WorkItem, attempt: Attempt) -> Job:
        """It resumes from the furthest fork or checkpoint that is not past its end."""
        info, end = item.run.info, item.stop or item.run.info.steps
        starts = [own for own in item.stored.checkpoints() if own[0] <= end]
        kept = self._store.run(info.run_id).kept_checkpoints(info).items()
        best_first = tuple(sorted([*starts, *(each for each in kept if each[0] <= end)], reverse=True))
        branches = (run.info for run in self._branches[info.trunk_id]) if item.is_trunk else ()
        scored = {each.eval_every for each in branches if each.fork_step >= end}
        job = Job(item.run.config, attempt.folder, attempt.outputs, best_first, item.stop, item.rescore, info.devices)
        return replace(job, eval_every=tuple(sorted(scored - {0})))

    def _end_without_running(self, claim: Claim) -> bool:
        if claim.item.inherited:
            self.publish(claim, claim.item.inherited)
            return True
        deaths = list(takewhile(self._died_in_vain, reversed(claim.item.stored.attempts()[:-1])))
        if len(deaths) >= MAX_DEATHS:
            self.fail(claim, deaths[0].error() or KILLED)
        return len(deaths) >= MAX_DEATHS

    def _died_in_vain(self, attempt: Attempt) -> bool:
        ours = attempt.owner is not None and attempt.owner.launch_id == self._owner.launch_id
        return ours and not attempt.released and not attempt.has_saved
