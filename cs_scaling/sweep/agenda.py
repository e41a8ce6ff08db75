"""What a worker does next. The store is the only go-between, so any number of launchers can share a sweep."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from cs_scaling.runner import Job, Outcome, Result
from cs_scaling.sweep.leases import Attempt, Holder
from cs_scaling.sweep.plan import Cell
from cs_scaling.sweep.store import Store, Unit, discard

MOST_DEATHS = 3
"""A job fails once this many workers of one call have died at it in a row, none getting further than the last."""


@dataclass(frozen=True)
class Need:
    """The next piece of work towards a cell."""

    cell: Cell
    unit: Unit
    stop: int | None = None
    """For a stretch of the cell's trunk, the fork to reach."""
    rescore: Path | None = None
    inherited: Outcome | None = None
    """The trunk's divergence, if it came before the cell's fork."""

    @property
    def pack_key(self) -> tuple[object, ...]:
        """Needs with one key would train the same steps."""
        facts = self.cell.facts
        return (self.stop,) if self.stop else (facts.fork_step, facts.steps, not self.rescore, not self.inherited)


@dataclass(frozen=True)
class Claim:
    need: Need
    attempt: Attempt
    job: Job

    def begin(self) -> None:
        discard(self.job.outputs)
        self.job.outputs.mkdir()


class Agenda:
    """Works towards `targets`. It knows all `cells`, so that it leaves a trunk's forks for the others too."""

    def __init__(self, store: Store, task: str, cells: Sequence[Cell], targets: Sequence[Cell], holder: Holder) -> None:
        self.store, self.task, self.holder = store, task, holder
        self._branches: dict[str | None, list[Cell]] = defaultdict(list)
        for cell in cells:
            if cell.facts.fork_step:
                self._branches[cell.facts.trunk_id].append(cell)
        programs: dict[str, list[Cell]] = defaultdict(list)
        for cell in sorted(targets, key=lambda cell: -cell.facts.flops):  # the longest first, so that all end together
            programs[cell.facts.program].append(cell)
        self._programs = list(programs.values())
        self._current: list[Cell] = []

    @property
    def finished(self) -> bool:
        return not any(self._programs)

    def claim(self) -> list[Claim]:
        """The next jobs, to be run as one pack; none while all that is left waits on other workers."""
        for cells in self._in_order_of_preference():
            if claims := self._claim_among(cells):
                self._current = cells
                return claims
        return []

    def _in_order_of_preference(self) -> Iterator[list[Cell]]:
        """The program that this worker has compiled, then those that nobody has, then the rest."""
        yield self._current
        taken = []
        for cells in filter(None, self._programs):
            if any(unit.live_attempt() for cell in cells[:64] for unit in self._units(cell)):
                taken.append(cells)
            else:
                yield cells
        yield from taken

    def _units(self, cell: Cell) -> list[Unit]:
        trunk = [self.store.trunk(cell.facts.trunk_id)] if cell.facts.fork_step and cell.facts.trunk_id else []
        return [self.store.run(cell.facts.run_id), *trunk]

    def _claim_among(self, cells: list[Cell]) -> list[Claim]:
        claims: list[Claim] = []
        index = 0
        while index < len(cells) and not (claims and len(claims) >= claims[0].need.cell.facts.pack):
            if (need := self.need(cells[index])) is None:
                del cells[index]
                continue
            index += 1
            if (not claims or need.pack_key == claims[0].need.pack_key) and (claim := self._take(need)):
                claims.append(claim)
        return claims

    def _settled(self, cell: Cell) -> bool:
        run = self.store.run(cell.facts.run_id)
        return run.result(cell.facts.score_key) is not None or run.failure() is not None

    def need(self, cell: Cell) -> Need | None:
        """None once the cell has a result or has failed."""
        if self._settled(cell):
            return None
        (run, *trunks), fork = self._units(cell), cell.facts.fork_step
        if weights := run.weights():
            return Need(cell, run, rescore=weights)
        if not trunks or fork in (stored := trunks[0].forks()) or run.snapshots():
            return Need(cell, run)
        if (ended := trunks[0].result()) and ended.outcome.step <= fork:
            return Need(cell, run, inherited=ended.outcome)
        siblings = sorted(self._branches[cell.facts.trunk_id], key=lambda other: other.facts.fork_step)
        waiting = (other for other in siblings if other.facts.fork_step not in stored and not self._settled(other))
        return Need(cell, trunks[0], stop=next(waiting, cell).facts.fork_step)

    def _take(self, need: Need) -> Claim | None:
        if (attempt := need.unit.claim(self.holder)) is None:
            return None
        claim = Claim(need, attempt, self._job(need, attempt))
        try:
            if self.need(need.cell) != need:  # another worker finished it between our look and our claim
                pass
            elif need.inherited:
                self.publish(claim, need.inherited)
            elif self._deaths(need.unit) >= MOST_DEATHS:
                self.fail(claim, f"Its worker was killed {MOST_DEATHS} times, perhaps for lack of memory.")
            else:
                return claim
        except BaseException:
            attempt.release()
            raise
        attempt.release()
        return None

    def _deaths(self, unit: Unit) -> int:
        deaths = 0
        for attempt in unit.attempts()[:-1]:
            died = attempt.holder is not None and attempt.holder.call == self.holder.call and not attempt.released
            deaths = deaths + 1 if died and not (attempt.folder / "snapshots").exists() else 0
        return deaths

    def _job(self, need: Need, attempt: Attempt) -> Job:
        _, *trunks = self._units(need.cell)
        shared = need.stop or need.cell.facts.fork_step
        found = [fork for trunk in trunks for fork in trunk.forks().items() if fork[0] <= shared]
        found += [own for own in need.unit.snapshots() if own[0] <= (need.stop or need.cell.facts.steps)]
        best_first = tuple(sorted(found, reverse=True))
        return Job(need.cell.config, attempt.folder, attempt.folder / "outputs", best_first, need.stop, need.rescore)

    def publish(self, claim: Claim, outcome: Outcome) -> None:
        need = claim.need
        if need.stop and outcome.status == "done":
            need.unit.publish_fork(need.stop, claim.job.outputs)
        else:
            key, config = need.cell.facts.score_key, need.cell.config
            need.unit.publish(Result(outcome, key, self.holder.call, self.task, config, claim.job.outputs))

    def fail(self, claim: Claim, reason: str) -> None:
        """Record a failure for the job's cell or, for a trunk, for every cell that waits on this stretch."""
        need = claim.need
        if claim.attempt.superseded:
            return
        siblings = self._branches[need.cell.facts.trunk_id] if need.stop else [need.cell]
        for cell in [cell for cell in siblings if (other := self.need(cell)) and other.stop == need.stop]:
            self.store.run(cell.facts.run_id).fail(reason)
