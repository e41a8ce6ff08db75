"""What a grid would cost, before anything is spent."""

from dataclasses import dataclass

from cs_scaling.sweep.grid import Grid
from cs_scaling.sweep.plan import make_plan, make_runner
from cs_scaling.sweep.store import Store
from cs_scaling.sweep.survey import flops_to_finish, survey


@dataclass(frozen=True)
class Price:
    runs: int
    cached: int
    flops_requested: float
    """Of every run, each trained alone."""
    flops_shared: float
    """Of every run, with common steps trained once."""
    flops_to_spend: float
    """The same, less what the store holds."""
    warnings: tuple[str, ...]


def price(grid: Grid, store: Store) -> Price:
    plan = make_plan(grid, make_runner(grid, store, dry_run=True))
    found = survey(plan, store)
    return Price(
        runs=len(plan.cells),
        cached=sum(standing.result is not None for standing in found.standings),
        flops_requested=sum(cell.facts.flops for cell in plan.cells),
        flops_shared=flops_to_finish(plan.cells, {}),
        flops_to_spend=found.flops_left,
        warnings=(*plan.warnings, *store.warnings),
    )
