"""A sweep's runs against the curve that its grid file expects, and that curve from a ladder's."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cs_scaling.config.design import ExpectedCurve
from cs_scaling.config.training import TrainingConfig
from cs_scaling.store import Plan, PlannedRun, RunStatus, Store, sweep_status
from cs_scaling.store.status import history_of

if TYPE_CHECKING:
    from cs_scaling.laws import Forecast
    from cs_scaling.laws.watching import Track


def curves_to_expect(
    found: "Forecast", plan: Plan, store: Store, params: float, tokens: float, experts: float
) -> tuple[ExpectedCurve, ...]:
    """From the curves of those of the plan's runs that the forecast was fitted to, and that have so many experts."""
    from cs_scaling.laws.grouping import experts_of
    from cs_scaling.laws.watching import LadderRun, expected_curves

    fitted = set(found.runs[experts_of(found.runs) == experts].get("run_id", ()))
    runs = [run for run in plan.runs if run.info.run_id in fitted]
    ladder = [
        LadderRun(
            each.run.number("params"), each.run.number("tokens"), float(outcome.scores["loss"] or 0), outcome.curve
        )
        for each in sweep_status(runs, store).runs
        if each.result and (outcome := each.result.outcome).curve
    ]
    law = found.ensemble.with_experts(experts)
    shared = min(map(shared_fraction, runs), default=0)
    return tuple(expected_curves(ladder, law.loss, law.margin, params, tokens, shared))


def shared_fraction(run: PlannedRun) -> float:
    """Of the run, in which its course is that of any longer one, whether or not the sweep shares those steps."""
    config = TrainingConfig.model_validate(run.config)
    trunk = None if config.stages or config.optimizer.sharing_obstacle() else config.optimizer.trunk(run.info.steps)
    return trunk[1] / run.info.steps if trunk else 0.0


def tracks(plan: Plan, runs: Sequence[RunStatus], store: Store) -> dict[str, "Track"]:
    """By run id, for the runs that have come far enough to be compared, and have not ended well."""
    if not (plan.forecast and plan.forecast.curves):
        return {}
    from cs_scaling.laws.watching import track

    begun = {each.run.info.run_id: each for each in runs if each.status != "done"}
    found = {
        name: track(history_of(each, store)[0], each.run.number("tokens"), plan.forecast)
        for name, each in begun.items()
    }
    return {name: each for name, each in found.items() if each}
