"""The forecasting method: a few fits averaged by their skill in a backtest, and a range that grows with distance."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from cs_scaling.laws.backtest import folds
from cs_scaling.laws.forms.base import Formula
from cs_scaling.laws.forms.surfaces import Chinchilla, Coupled, Kaplan
from cs_scaling.laws.solver import OBJECTIVES

Z_90 = 1.6449
BLIND_DRIFT = 0.03
"""The drift away from runs that all lie on one line in (ln N, ln D), which no backtest along that line can measure."""

_MEAN_TO_DEVIATION = np.sqrt(np.pi / 2)
_ANGLES = np.arange(16) * np.pi / 8
_DIRECTIONS = np.sqrt(2) * np.array([np.cos(_ANGLES), np.sin(_ANGLES)])  # one of them is (1, 1): compute itself


@dataclass(frozen=True)
class Member:
    """A law fitted with each run weighted by its compute to the power `emphasis`."""

    form: Formula
    emphasis: float

    def coefficients(self, rows: pd.DataFrame) -> dict[str, float]:
        weights = (_compute(rows) / _compute(rows).max()) ** self.emphasis
        return self.form.estimate(rows, OBJECTIVES["huber"], weights / weights.mean()).coefficients

    def log_loss(self, coefficients: dict[str, float], params: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            inputs = {"params": params, "tokens": tokens, "flops": 6 * params * tokens}
            return np.log(self.form.evaluate(coefficients, inputs))


@dataclass(frozen=True)
class Method:
    """Every choice that was made by looking at published studies.

    A member's weight is its backtest error to the power −`sharpness`. `floor` is the least deviation that a range
    assumes, both for one run's scatter and for the drift over each factor of e beyond the runs. With no backtest,
    the drift is `untested` times the scatter.
    """

    members: tuple[Member, ...] = (
        Member(Chinchilla(), 0.0),
        *(Member(form, emphasis) for form in (Chinchilla(), Coupled(), Kaplan()) for emphasis in (0.5, 1.0)),
    )
    sharpness: float = 4.0
    floor: float = 0.005
    untested: float = 2.0


@dataclass(frozen=True)
class Trial:
    """One fold: the hidden runs, each member's miss in ln(loss) [member, run], and how far each run lay."""

    hidden: pd.DataFrame
    misses: np.ndarray
    distance: np.ndarray
    reach: np.ndarray


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Fitted members with their weights. `scatter` and `drift` are the two parts of the range, in ln(loss)."""

    members: tuple[Member, ...]
    coefficients: tuple[dict[str, float], ...]
    weights: np.ndarray
    runs: pd.DataFrame
    scatter: float
    drift: float

    def loss(self, params: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        return np.exp(np.tensordot(self.weights, _log_losses(self.members, self.coefficients, params, tokens), 1))

    def margin(self, params: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Half the 90% range of ln(loss). Far out, the members' disagreement can exceed the backtest's drift."""
        each = _log_losses(self.members, self.coefficients, params, tokens)
        disagreement = np.sqrt(self.weights @ (each - self.weights @ each) ** 2)
        drift = np.maximum(self.drift * distance(self.runs, params, tokens), disagreement)
        return Z_90 * np.sqrt(self.scatter**2 + drift**2 + (BLIND_DRIFT * _sideways(self.runs, params, tokens)) ** 2)


def distance(runs: pd.DataFrame, params: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """How far outside the runs' outline in (ln N, ln D) each point lies; at least ln of its reach in compute."""
    outline = (np.log(runs[["params", "tokens"]].to_numpy(dtype=float)) @ _DIRECTIONS).max(axis=0)
    return (np.log(np.column_stack([params, tokens])) @ _DIRECTIONS - outline).max(axis=1).clip(min=0)


def _sideways(runs: pd.DataFrame, params: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Where the runs lie on one line, each point's distance from it, in the units of `distance`."""
    logs = np.log(runs[["params", "tokens"]].to_numpy(dtype=float))
    _, spread, axes = np.linalg.svd(logs - logs.mean(axis=0), full_matrices=False)
    off = np.sqrt(2) * np.abs((np.log(np.column_stack([params, tokens])) - logs.mean(axis=0)) @ axes[1])
    return off * (spread[1] < 0.04 * spread[0])


def run_trials(rows: pd.DataFrame, members: Sequence[Member]) -> list[Trial]:
    """Backtest every member, on the folds that leave enough runs for all of them."""
    trials, scale = [], _compute(rows)
    for seen in folds(rows, max((member.form for member in members), key=lambda form: form.free)):
        known, hidden = rows[seen], rows[~seen]
        misses = _misses(members, [member.coefficients(known) for member in members], hidden)
        how_far = distance(known, hidden["params"].to_numpy(), hidden["tokens"].to_numpy())
        trials.append(Trial(hidden, misses, how_far, scale[~seen] / scale[seen].max()))
    return trials


def combine(
    rows: pd.DataFrame, method: Method, coefficients: Sequence[dict[str, float]], trials: Sequence[Trial]
) -> Ensemble:
    """Weigh the fitted members, and size the range, by how they did in the trials."""
    weights = np.ones(len(method.members))
    if trials:
        # A geometric mean gives each fold an equal say, though the far ones have much larger errors.
        log_error = np.mean([np.log(np.abs(trial.misses).mean(axis=1) + 1e-5) for trial in trials], axis=0)
        weights = np.exp(-method.sharpness * (log_error - log_error.min()))
    weights /= weights.sum()
    residuals = np.abs(weights @ _misses(method.members, coefficients, rows))
    spare = max(len(rows) - method.members[0].form.free, 1)
    scatter = _MEAN_TO_DEVIATION * np.average(residuals, weights=np.sqrt(_compute(rows))) * np.sqrt(len(rows) / spare)
    scatter = max(float(scatter), method.floor)
    drifts = []
    for trial in trials:
        deviation = _MEAN_TO_DEVIATION * np.abs(weights @ trial.misses).mean()
        drifts.append(np.sqrt(max(deviation**2 - scatter**2, 0)) / trial.distance.mean())
    drift = max(float(np.median(drifts)), method.floor) if trials else method.untested * scatter
    return Ensemble(method.members, tuple(coefficients), weights, rows, scatter, drift)


def _compute(rows: pd.DataFrame) -> np.ndarray:
    return (rows["params"] * rows["tokens"]).to_numpy()


def _log_losses(
    members: Sequence[Member], coefficients: Sequence[dict[str, float]], params: np.ndarray, tokens: np.ndarray
) -> np.ndarray:
    return np.array([member.log_loss(c, params, tokens) for member, c in zip(members, coefficients, strict=True)])


def _misses(members: Sequence[Member], coefficients: Sequence[dict[str, float]], rows: pd.DataFrame) -> np.ndarray:
    params, tokens, loss = rows[["params", "tokens", "loss"]].to_numpy(dtype=float).T
    return _log_losses(members, coefficients, params, tokens) - np.log(loss)
