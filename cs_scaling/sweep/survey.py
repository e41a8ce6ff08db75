"""Where a plan stands, read from the store."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from cs_scaling.runner import Result
from cs_scaling.sweep.leases import Diary
from cs_scaling.sweep.plan import Cell, Plan
from cs_scaling.sweep.store import Store, Unit

Status = Literal["pending", "running", "done", "diverged", "failed"]


@dataclass(frozen=True)
class Standing:
    cell: Cell
    status: Status
    result: Result | None = None
    reason: str | None = None

    @property
    def open(self) -> bool:
        return self.status in ("pending", "running")


@dataclass(frozen=True)
class Survey:
    standings: tuple[Standing, ...]
    flops_left: float
    """What finishing costs, counting shared steps once and stored steps not at all."""
    live: tuple[Diary, ...]
    """Of the attempts under way."""

    @property
    def counts(self) -> Counter[str]:
        return Counter(standing.status for standing in self.standings)

    @property
    def seconds_left(self) -> float | None:
        """At the pace of the attempts under way."""
        pace = sum(diary.flops / diary.seconds for diary in self.live if diary.seconds)
        return self.flops_left / pace if pace else None


def survey(plan: Plan, store: Store, earlier: Survey | None = None) -> Survey:
    """Look at every cell, but for those that had a result in an earlier survey."""
    known = {s.cell.key: s.result for s in earlier.standings} if earlier else {}
    live: dict[Unit, Diary | None] = {}

    def under_way(unit: Unit) -> Diary | None:
        if unit not in live:
            attempt = unit.live_attempt()
            live[unit] = attempt.diary() if attempt else None
        return live[unit]

    def reached(unit: Unit) -> list[int]:
        """The steps from which work could go on."""
        diary = under_way(unit)
        return [*unit.forks(), *(step for step, _ in unit.snapshots()), *([diary.step] if diary else [])]

    standings, left, progress = [], {}, {}
    for cell in plan.cells:
        run, trunk = store.run(cell.facts.run_id), cell.facts.trunk_id
        begun = (cell.key in known and known[cell.key] is not None) or run.folder.exists()
        if begun and (result := known.get(cell.key) or run.result(cell.facts.score_key)):
            standings.append(Standing(cell, result.outcome.status, result, result.outcome.reason))
            continue
        reason = run.failure() if begun else None
        if not (begun and run.weights()):
            left[cell.facts.run_id] = cell
            progress[cell.facts.run_id] = reached(run) if begun else []
        running = begun and under_way(run) is not None
        if trunk and cell.facts.fork_step and trunk not in progress:
            progress[trunk] = reached(store.trunk(trunk)) if store.trunk(trunk).folder.exists() else []
        standings.append(Standing(cell, "failed" if reason else "running" if running else "pending", reason=reason))
    standings = _with_trunks_under_way(standings, {unit.folder.name: d for unit, d in live.items() if d})
    return Survey(tuple(standings), flops_to_finish(left.values(), progress), tuple(filter(None, live.values())))


def _with_trunks_under_way(standings: list[Standing], live: Mapping[str, Diary]) -> list[Standing]:
    """A run is running while its own first steps are, as a trunk."""

    def on_its_way(standing: Standing) -> bool:
        diary = live.get(standing.cell.facts.trunk_id or "")
        return standing.status == "pending" and diary is not None and diary.step < standing.cell.facts.fork_step

    return [Standing(standing.cell, "running") if on_its_way(standing) else standing for standing in standings]


def flops_to_finish(cells: Iterable[Cell], reached: Mapping[str, Sequence[int]]) -> float:
    """The cost of some runs, given the steps that each run and trunk has reached."""
    total = 0.0
    forks: dict[str, dict[int, float]] = defaultdict(dict)
    for facts in {cell.facts.run_id: cell.facts for cell in cells}.values():
        own = reached.get(facts.run_id) or []
        total += facts.flops * (1 - max([facts.fork_step, *own]) / facts.steps)
        if facts.trunk_id and facts.fork_step and not own:
            forks[facts.trunk_id][facts.fork_step] = facts.flops / facts.steps
    for trunk, step_flops in forks.items():
        stored, last = reached.get(trunk) or [], 0
        for fork in sorted(step_flops):
            total += step_flops[fork] * (fork - max([last, *(step for step in stored if step <= fork)]))
            last = fork
    return total
