"""Damped Gauss–Newton within bounds, on many problems at once: every start, or every resample."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cs_scaling.laws.long_tables import is_long

Model = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From unknowns [problem, unknown] to predictions [problem, row] and their slopes [problem, unknown, row]."""

MEAN_TO_DEVIATION = np.sqrt(np.pi / 2)
"""Normal residuals' deviation over their mean size."""

_TOLERANCE = 1e-9
_MAX_STEPS = 400
_ELEMENTS_AT_ONCE = 32_768  # problems × rows, so that the arrays of a step stay in the cache
_WARM_DAMPING = 0.03
"""Near a long table's minimum, so many rows lie within Huber's delta that Newton's steps are sound from the first."""


@dataclass(frozen=True)
class Objective:
    """The sum over rows of Huber's function of the residual, or of its square where there is no `delta`."""

    logarithmic: bool
    delta: float | None = None

    def residuals(self, predicted: np.ndarray, observed: np.ndarray) -> np.ndarray:
        return np.log(predicted / observed) if self.logarithmic else predicted - observed

    def costs(self, residuals: np.ndarray) -> np.ndarray:
        if self.delta is None:
            return residuals**2
        clipped = np.clip(residuals, -self.delta, self.delta)
        return clipped * (residuals - clipped / 2)


OBJECTIVES = {
    "huber": Objective(logarithmic=True, delta=1e-3),
    "squares": Objective(logarithmic=False),
    "log_squares": Objective(logarithmic=True),
}


@dataclass(frozen=True)
class Problem:
    """A model, what it should predict, where to start [start, unknown], and the bounds on the unknowns."""

    model: Model
    observed: np.ndarray
    starts: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True)
class Solutions:
    unknowns: np.ndarray
    objective: np.ndarray
    converged: np.ndarray


def with_slopes(predict: Callable[[np.ndarray], np.ndarray]) -> Model:
    """A model whose slopes come from forward differences."""

    def model(unknowns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        step, predicted = 1e-7, predict(unknowns)
        slopes = [(predict(unknowns + nudge) - predicted) / step for nudge in step * np.eye(unknowns.shape[1])]
        return predicted, np.stack(slopes, axis=1)

    return model


def solve(
    problem: Problem, objective: Objective, starts: np.ndarray, weights: np.ndarray, *, warm: bool = False
) -> Solutions:
    """Minimise from each start [problem, unknown] under its weights [problem, row]; either may be a single row.

    Starts are `warm` if they solve a like problem.
    """
    count = max(len(starts), len(weights))
    starts, weights = (np.broadcast_to(array, (count, array.shape[1])) for array in (starts, weights))
    size = max(1, _ELEMENTS_AT_ONCE // weights.shape[1])
    damping = _WARM_DAMPING if warm and is_long(weights.shape[1]) else 1.0
    with np.errstate(all="ignore"):
        parts = [
            _descend(problem, objective, starts[i : i + size], weights[i : i + size], damping)
            for i in range(0, count, size)
        ]
    return Solutions(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))


def _descend(
    problem: Problem, objective: Objective, starts: np.ndarray, weights: np.ndarray, first_damping: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    def measure(unknowns: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        predicted, slopes = problem.model(unknowns)
        residuals = objective.residuals(predicted, problem.observed)
        slopes = slopes / predicted[:, None, :] if objective.logarithmic else slopes
        cost = np.einsum("pr,pr->p", weights, objective.costs(residuals))
        return np.where(np.isfinite(cost + slopes.sum(axis=(1, 2))), cost, np.inf), residuals, slopes

    unknowns = np.clip(starts, problem.low, problem.high)
    cost, residuals, slopes = measure(unknowns, weights)
    active, converged, done = np.arange(len(cost)), np.zeros(len(cost), bool), ~np.isfinite(cost)
    damping = np.full(len(cost), first_damping)
    for _ in range(_MAX_STEPS):
        if done.all():
            break
        if done.any():
            active, damping, weights, residuals, slopes = (
                each[~done] for each in (active, damping, weights, residuals, slopes)
            )
        step, decrease = _step(problem, objective, unknowns[active], residuals, slopes, weights, damping)
        trial = np.clip(unknowns[active] + step, problem.low, problem.high)
        new_cost, new_residuals, new_slopes = measure(trial, weights)
        better = new_cost < cost[active]
        # A short step proves nothing under heavy damping, unless no step at all goes downhill.
        done = ((decrease <= _TOLERANCE * cost[active] + 1e-26) & (damping <= 1)) | (damping > 1e12)
        converged[active[done]] = True
        unknowns[active[better]], cost[active[better]] = trial[better], new_cost[better]
        new_residuals[~better], new_slopes[~better] = residuals[~better], slopes[~better]
        residuals, slopes = new_residuals, new_slopes
        damping = np.maximum(damping * np.where(better, 0.3, 4), 1e-9)
    return unknowns, cost, converged


def _step(
    problem: Problem,
    objective: Objective,
    unknowns: np.ndarray,
    residuals: np.ndarray,
    slopes: np.ndarray,
    weights: np.ndarray,
    damping: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """A step for each problem, and the fall in cost that its slope promises.

    Huber's function has no curvature past delta. Reweighting lends it some, which is safe and slow; Newton's method
    lends none, which is fast near the minimum. The damping moves between the two.
    """
    pull = curvature = weights
    if objective.delta is not None:
        share = objective.delta / np.maximum(np.abs(residuals), objective.delta)
        pull = weights * share
        curvature = np.where(share < 1, pull * np.minimum(damping, 1)[:, None], pull)
    gradient = (slopes @ (pull * residuals)[:, :, None])[:, :, 0]
    hessian = (slopes * curvature[:, None, :]) @ slopes.transpose(0, 2, 1)
    free = ~(((unknowns <= problem.low) & (gradient >= 0)) | ((unknowns >= problem.high) & (gradient <= 0)))
    gradient, hessian = gradient * free, hessian * free[:, :, None] * free[:, None, :]
    diagonal = np.einsum("puu->pu", hessian)
    scale = diagonal + 1e-6 * diagonal.max(axis=1, keepdims=True) + 1e-100
    diagonal += (1e-3 * damping[:, None]) * scale
    step = -np.linalg.solve(hessian, gradient[:, :, None])[:, :, 0]
    return step, -np.einsum("pu,pu->p", gradient, step)
