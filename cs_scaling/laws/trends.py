"""Whether the runs show the trends that a law assumes. A law fits any table, including one that has no best size."""

import math
from collections.abc import Iterator
from typing import Self

import numpy as np
import pandas as pd

from cs_scaling.io.units import format_count
from cs_scaling.laws.allocation import CostModel, FlopCount, LossAt
from cs_scaling.laws.forms.surfaces import Chinchilla, Coupled
from cs_scaling.laws.grouping import count_levels, size_length_groups
from cs_scaling.laws.long_tables import sample_of
from cs_scaling.laws.repeats import as_fresh
from cs_scaling.laws.screening import TooFewRunsError, list_rows, seem_diverged
from cs_scaling.laws.solver import OBJECTIVES
from cs_scaling.laws.tables.runs import origin

_DOUBTFUL_GAINS = (0.002, 0.02)
"""A fall in ln(loss) for each doubling is no help below these. Between them, it must stand out from the scatter."""
_LEAST_SPAN = 0.5
"""The doublings over which runs must differ to say anything of a trend."""
_FAR_OUTSIDE = 10
_OFF_TREND = 0.02
"""The least miss in ln(loss), one doubling beyond the other sizes, that is worth a warning."""


class NoBestSizeError(TooFewRunsError):
    """The runs cannot say which size is best for a budget. The message says why, and which runs would."""

    reason = ""
    """The message without the table's name."""

    @classmethod
    def of(cls, rows: pd.DataFrame, reason: str) -> Self:
        error = cls(f"{origin(rows).source}: there is no best size. {reason}")
        error.reason = reason
        return error


def missing_trend(rows: pd.DataFrame) -> str | None:
    """Why these runs give no best size, if size or length does not lower their loss. No law is assumed."""
    if rows.empty:
        return None
    size, length, loss = _logs(_sound(rows))
    by_size, by_length = _gain(loss, size, length), _gain(loss, length, size)
    gains = [gain for gain in (by_size, by_length) if gain is not None]
    if not gains and (by_compute := _gain(loss, size + length, np.zeros(len(loss)))) is not None:
        gains = [by_compute]
    if gains and max(gains) <= 0:
        return _does_not_fall(rows, "as the runs grow", rises=min(gains) < 0)
    if by_size is not None and by_size <= 0:
        return (
            f"Size does not help in these runs: at equal tokens, the loss {_course(by_size)} from "
            f"{_span(rows['params'])} parameters. Larger models may be short of tokens, or badly tuned. Tune the "
            f"learning rate at each size, train each for about {format_count(4 * rows['tokens'].max())} tokens, and "
            f"add sizes of about {format_count(rows['params'].min() / 4)} parameters."
        )
    if by_length is not None and by_length <= 0:
        return (
            f"Longer training does not help in these runs: at equal size, the loss {_course(by_length)} from "
            f"{_span(rows['tokens'])} tokens. The models may be too small, or have run out of data. Add runs of about "
            f"{format_count(rows['tokens'].min() / 4)} tokens, and sizes of about "
            f"{format_count(4 * rows['params'].max())} parameters on data that is not repeated."
        )
    return None


def no_fall_with(rows: pd.DataFrame, name: str) -> Iterator[str]:
    """A warning for a law in one variable, if the loss does not fall with it."""
    gain = _clear_gain(np.log(rows["loss"].to_numpy()), np.log2(rows[name].to_numpy()), np.zeros(len(rows)))
    if gain is not None and gain <= 0:
        yield _does_not_fall(rows, f"with {name}", rises=gain < 0)


def _sound(rows: pd.DataFrame) -> pd.DataFrame:
    return as_fresh(rows)[~seem_diverged(rows)]


def _logs(rows: pd.DataFrame) -> np.ndarray:
    """log₂ N, log₂ D and the mean ln(loss) of each size and length."""
    logs = np.log(rows[["params", "tokens", "loss"]]).groupby(size_length_groups(rows)).mean()
    return (logs / [math.log(2), math.log(2), 1]).to_numpy().T


def _gain(loss: np.ndarray, x: np.ndarray, other: np.ndarray) -> float | None:
    """The fall in `loss` for a unit of `x` at equal `other`: 0 if it is lost in the scatter, None if they move as one.

    Size often helps only the longer runs, so the upper half of `other` may show a gain that the whole does not.
    """
    upper = other >= np.median(other)
    whole = _clear_gain(loss, x, other)
    if whole is not None and whole <= 0 and upper.sum() >= 4:
        return gain if (gain := _clear_gain(loss[upper], x[upper], other[upper]) or 0) > 0 else whole
    return whole


def _clear_gain(loss: np.ndarray, x: np.ndarray, other: np.ndarray) -> float | None:
    centred = other - other.mean() if np.ptp(other) > 0.05 else np.zeros(len(other))
    controls = np.vander(centred, 3 if len(loss) >= 6 else 2)
    both = np.column_stack([x, loss])
    solution, _, rank, _ = np.linalg.lstsq(controls, both, rcond=1e-3)
    x, loss = (both - controls @ solution).T
    if np.ptp(x) < _LEAST_SPAN:
        return None
    gain = -(x @ loss) / (x @ x)
    error = math.sqrt(np.sum((loss + gain * x) ** 2) / max(len(x) - rank - 1, 1) / (x @ x))
    return float(gain) if abs(gain) > np.clip(2 * error, *_DOUBTFUL_GAINS) else 0.0


def _course(gain: float) -> str:
    return f"rises by {math.expm1(-gain):.1%} with each doubling" if gain else "does not clearly fall"


def _span(values: pd.Series) -> str:
    return f"{format_count(values.min())} to {format_count(values.max())}"


def _does_not_fall(rows: pd.DataFrame, when: str, *, rises: bool) -> str:
    low, high = rows["loss"].min(), rows["loss"].max()
    course = "rises" if rises else "shows no clear trend"
    score = " Is it a score, such as an accuracy? If so, name the loss with --column loss=NAME."
    return (
        f"The loss does not fall {when}: it {course}, between {low:.4g} and {high:.4g}."
        f"{score if rises or high <= 1 else ''} "
        "A law needs runs that learn: check the loss curves, tune the learning rate, and train 3 sizes at 3 lengths, "
        "each 4 times apart."
    )


def optimum_out_of_reach(rows: pd.DataFrame, surface: LossAt) -> str | None:
    """Why there is no best size, if a fit wants far fewer parameters or tokens than even the smallest run has."""
    best = CostModel(FlopCount.of(rows)).allocate(surface, rows["flops"].max())
    for name, noun, wanted in (("params", "parameters", best.params), ("tokens", "tokens", best.tokens)):
        if wanted < rows[name].min() / _FAR_OUTSIDE:
            return (
                f"More {noun} help too little in these runs: even at the largest run's compute, the fit wants far "
                f"fewer than the {_span(rows[name])} that were tried. Add runs of about "
                f"{format_count(rows[name].min() / 4)} {noun}, until the best at one budget lies between worse ones."
            )
    return None


def off_trend_runs(rows: pd.DataFrame) -> pd.Index:
    """Those of the largest size, if `largest_off_trend` warns of it."""
    sound, top, miss, _ = _largest_against_trend(rows)
    return rows.index[(rows["params"] >= sound["params"][top].min()) & bool(miss)]


def largest_off_trend(rows: pd.DataFrame) -> Iterator[str]:
    """A warning, if the smaller sizes predict the largest badly, or are too few to and the largest does worse."""
    sound, top, miss, expected = _largest_against_trend(rows)
    if miss:
        advice = "Tune its learning rate" if miss > 0 else "Check that the smaller sizes are as well tuned"
        yield (
            f"The largest size, {format_count(sound['params'].max())} parameters, is off the trend: its loss in "
            f"{list_rows(sound.index[top] + 1)} is {abs(math.expm1(miss)):.1%} {'above' if miss > 0 else 'below'} "
            f"{expected}, and it sways a forecast most. {advice}, or compare the result without it: "
            f'--where "params < {math.floor(sound["params"][top].min())}"'
        )


def _largest_against_trend(rows: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray, float, str]:
    """The runs that are judged, which of them are largest, their miss in ln(loss), and what they miss."""
    sound = _sound(rows.iloc[sample_of(len(rows))])
    top = _largest(sound)
    smaller = sound[~top]
    if Coupled().can_fit(smaller) and len(set(size_length_groups(smaller))) >= Coupled().free + 2:
        return sound, top, _miss_of_largest(sound, top), "what the smaller sizes predict"
    return sound, top, _rise_to_largest(sound, top), "that of the size before it at equal tokens"


def _largest(rows: pd.DataFrame) -> np.ndarray:
    return (rows["params"] > rows["params"].max() / 1.2).to_numpy()


def _miss_of_largest(rows: pd.DataFrame, top: np.ndarray) -> float:
    """The lesser miss in ln(loss) of two laws fitted to the smaller sizes; 0 unless both far exceed their scatter."""
    smaller, misses, ratios = rows[~top], [], rows["tokens"] / rows["params"]
    if ratios[top].max() < ratios[~top].min():  # shorter for its size than any other run, where every law is loose
        return 0.0
    doublings = max(math.log2(rows["params"].max() / smaller["params"].max()), 1)
    # A law passes through three sizes whatever their luck, so the scatter then shows none of it.
    least = _OFF_TREND * math.sqrt(doublings) * (1.25 if count_levels(smaller["params"]) == 3 else 1)
    for form in (Chinchilla(), Coupled()):
        found = form.estimate(smaller, OBJECTIVES["log_squares"], np.ones(len(smaller)))
        errors = np.log(rows["loss"].to_numpy() / form.evaluate(found.coefficients, form.features(rows)))
        spare = len(smaller) - form.free
        scatter = math.sqrt(np.sum(errors[~top] ** 2) / spare)
        misses.append(float(np.median(errors[top])))
        if abs(misses[-1]) < max(least, (3.5 + 8 / spare) * scatter) or misses[0] * misses[-1] < 0:
            return 0.0
    return min(misses, key=abs)


def _rise_to_largest(rows: pd.DataFrame, top: np.ndarray) -> float:
    """How much higher ln(loss) is at the largest size than at the one before; 0 unless it clearly is."""
    pair = pd.concat([rows[top], rows[~top][_largest(rows[~top])]])
    size, length, loss = _logs(pair)
    return max(-(_gain(loss, size, length) or 0), 0) * float(np.ptp(size))
