"""What a worker does next. The store is the only go-between, so any number of launchers can share a sweep."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice, takewhile

from cs_scaling.runner import Job, Outcome, Result
from cs_scaling.sweep.leases import Attempt, Holder
from cs_scaling.sweep.needs import Need, Needs, trunk_of
from cs_scaling.sweep.plan import Cell, Plan
from cs_scaling.sweep.store import Store, Unit, discard

MOST_DEATHS = 3
"""A job fails once this many workers of one call have died at it in a row, none of them saving a snapshot."""
KILLED = (
    f"Its worker was killed {MOST_DEATHS} times, perhaps for lack of memory. "
    "Under execution, lower workers, pack or micro_batch_size."
)
LOOK_AHEAD = 64
"""How far down a list to look for a pack's other runs, or for another worker."""


@dataclass(frozen=True)
class Claim:
    need: Need
    attempt: Attempt
    job: Job

    def begin(self) -> None:
        discard(self.job.outputs)
        self.job.outputs.mkdir()


class Agenda:
    """Hands out the work towards some of a plan's cells, and records how it ended."""

    def __init__(self, store: Store, plan: Plan, targets: Sequence[Cell], holder: Holder) -> None:
        self._store, self._plan, self._holder = store, plan, holder
        self._needs = Needs(store, plan.cells)
        self._scorings = Counter(run_id for run_id, _ in {cell.key for cell in plan.cells})
        self._last_needs: dict[tuple[str, str], Need] = {}
        self._programs: dict[str, list[Cell]] = defaultdict(list)
        for cell in sorted(targets, key=lambda cell: (-cell.facts.flops, cell.facts.fork_step)):
            self._programs[cell.facts.program].append(cell)  # the longest first, so that all workers end together
        self._compiled: str | None = None

    @property
    def finished(self) -> bool:
        return not self._programs

    def claim(self) -> list[Claim]:
        """The next jobs, to be run as one pack; none while all that is left waits on other workers."""
        for program in self._in_order_of_preference():
            if claims := self._claim_pack(self._unheld(self._programs[program])):
                self._compiled = program
                return claims
            if not self._programs[program]:
                del self._programs[program]
        return []

    def still_needs(self, claim: Claim) -> bool:
        """Work may be finished between a look at the store and a claim."""
        return self._needs.of(claim.need.cell) == claim.need

    def publish(self, claim: Claim, outcome: Outcome) -> None:
        need, facts, outputs = claim.need, claim.need.cell.facts, claim.job.outputs
        if need.stop and outcome.status == "done":
            need.unit.publish_fork(need.stop, outputs)
            return
        need.unit.publish(
            Result(outcome, facts.score_key, self._holder.call, self._plan.task, need.cell.config, outputs)
        )
        if self._plan.execution.keep.weights == "none" and self._scorings[facts.run_id] == 1:
            need.unit.drop_weights()  # now, or the disk would have to hold them all until the end

    def fail(self, claim: Claim, reason: str) -> None:
        discard(claim.job.outputs)  # first, since the disk may be full
        if not claim.attempt.superseded:
            for cell in self._needs.served_by(claim.need):
                self._store.run(cell.facts.run_id).fail(reason)

    def _in_order_of_preference(self) -> Iterator[str]:
        """The program that this worker has compiled, then those that nobody is running, then the rest."""
        if self._compiled in self._programs:
            yield self._compiled
        in_use = []
        for program, cells in list(self._programs.items()):
            if any(map(self._is_under_way, cells[:LOOK_AHEAD])):
                in_use.append(program)
            else:
                yield program
        yield from in_use

    def _is_under_way(self, cell: Cell) -> bool:
        units = (self._store.run(cell.facts.run_id), trunk_of(cell, self._store))
        return any(unit and unit.live_attempt() for unit in units)

    def _unheld(self, cells: list[Cell]) -> Iterator[Need]:
        """The needs that nobody is working on. Settled cells are struck off the list on the way."""

        @cache  # so that a trunk with many cooldowns is looked at once
        def still_on_its_way(trunk: Unit, stop: int) -> bool:
            return not trunk.has_fork(stop) and trunk.live_attempt() is not None

        index = 0
        while index < len(cells):
            cell = cells[index]
            if (last := self._last_needs.get(cell.key)) and last.stop and still_on_its_way(last.unit, last.stop):
                index += 1
            elif need := self._needs.of(cell):
                index, self._last_needs[cell.key] = index + 1, need
                if need.unit.live_attempt() is None:
                    yield need
            else:
                del cells[index]

    def _claim_pack(self, needs: Iterator[Need]) -> list[Claim]:
        first = next(filter(None, map(self._take, needs)), None)
        if first is None:
            return []
        room = first.need.cell.facts.pack - 1
        alike = (need for need in islice(needs, room + LOOK_AHEAD) if need.pack_key == first.need.pack_key)
        claims = [first]
        try:
            claims += islice(filter(None, map(self._take, alike)), room)
        except BaseException:
            for claim in claims:
                claim.attempt.release()
            raise
        return claims

    def _take(self, need: Need) -> Claim | None:
        """Claim a need, and keep the claim if there is a job to run."""
        if (attempt := need.unit.claim(self._holder)) is None:
            return None
        keep = False
        try:
            claim = Claim(need, attempt, self._needs.job(need, attempt.folder))
            keep = self.still_needs(claim) and not self._settle_without_running(claim)
            return claim if keep else None
        finally:
            if not keep:
                attempt.release()

    def _settle_without_running(self, claim: Claim) -> bool:
        if claim.need.inherited:
            self.publish(claim, claim.need.inherited)
            return True
        deaths = list(takewhile(self._died_in_vain, reversed(claim.need.unit.attempts()[:-1])))
        if len(deaths) >= MOST_DEATHS:
            self.fail(claim, deaths[0].last_words() or KILLED)
        return len(deaths) >= MOST_DEATHS

    def _died_in_vain(self, attempt: Attempt) -> bool:
        ours = attempt.holder is not None and attempt.holder.call == self._holder.call
        return ours and not attempt.released and not (attempt.folder / "snapshots").exists()
