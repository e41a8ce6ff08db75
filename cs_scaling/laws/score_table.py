"""A table's benchmark scores, as accuracies beside the losses that may explain them."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from cs_scaling.errors import InputError
from cs_scaling.io.decimals import to_numbers
from cs_scaling.laws.grouping import run_groups
from cs_scaling.laws.tables.columns import find_column
from cs_scaling.laws.tables.runs import column_name, origin, require

ACCURACY = re.compile(r"(?P<task>.+[._/ ])(acc|acc_norm|accuracy)", re.IGNORECASE)
_PERCENT = re.compile(r"[\s_]*[(\[]?(in[ _])?(%|(?<![a-z])(percent(age)?|pct)(?![a-z]))[)\]]?", re.IGNORECASE)
"""How a header says so."""
_A_LOSS = re.compile(r"(^|[\W_])(bpb|loss|nll|ppl)$", re.IGNORECASE)
_LEAST_CHECKPOINTS, _AVERAGED, _END = 6, 5, 0.1
"""A run with so many rows is a curve. Its final values are the mean of its last few, within this share of its end."""
_MOST_POINTS = 5000


@dataclass(frozen=True, eq=False)
class ScoreTable:
    """`finals` has a row for each run, and `points` also their checkpoints. Both have the column `accuracy`.

    That is the score over `top`, which is 1 or 100; or, for a score that `is_error`, 1 less that.
    """

    score: str
    via: str | None
    top: float
    is_error: bool
    finals: pd.DataFrame
    points: pd.DataFrame
    odd_rows: pd.Index
    """Those whose score is left out."""

    @classmethod
    def of(cls, runs: pd.DataFrame, score: str, via: str | None) -> Self:
        """Without `via`, a score such as `copa.acc` goes through `copa.bpb`, if the table has that."""
        score, source = column_name(runs, score), origin(runs).source
        if score in ("loss", via) or _A_LOSS.search(score):
            raise InputError(
                f"--score {score}: that is a loss. Name a column of accuracies, or give it as --column loss={score}."
            )
        runs, top = _with_scores(runs, score)
        if via:
            runs = _with_numbers(runs, via := column_name(runs, via))
            if not (runs[via] > 0).any():
                raise InputError(
                    f"{source}: {via} has no number above 0. --via takes a loss, so negate a log-likelihood."
                )
        elif via := _beside(runs, score, "bpb"):
            runs = _with_numbers(runs, via)
            via = via if (runs[via] > 0).sum() > runs[score].count() / 2 else None
        runs = runs.assign(loss=runs[via]) if via and "loss" not in runs else runs
        require(runs, ["loss", "params", "tokens"])
        if not abs(usual := runs[score].median()) <= 100:
            raise InputError(
                f"{source}: {score} has {f'values such as {usual:g}' if np.isfinite(usual) else 'no numbers'}. A "
                "score is a fraction or a percent."
            )
        is_error = not _task(score) and bool(re.search(r"(^|[\W_])err", score, re.IGNORECASE))
        accuracy = 1 - runs[score] / top if is_error else runs[score] / top
        odd = _failed_scorings(accuracy, runs["loss"])
        runs = runs.assign(accuracy=accuracy.mask(odd))
        via = None if via is None or runs[via].equals(runs["loss"]) else via
        finals, points = _finals_and_points(runs, list({score, "accuracy", "loss", via or "loss"}))
        return cls(score, via, top, is_error, finals, points, runs.index[odd])

    def as_score(self, accuracy: np.ndarray) -> np.ndarray:
        return self.top * (1 - accuracy if self.is_error else accuracy)

    def fact(self, name: str) -> float | None:
        """The benchmark's `chance`, as a fraction, or its number of `items`, which a sweep's table has."""
        if not (column := _beside(self.finals, self.score, name)):
            return None
        runs, top = _with_scores(self.finals, column) if name == "chance" else (_with_numbers(self.finals, column), 1)
        return None if np.isnan(value := runs[column].max()) else float(value / top)


def _with_numbers(runs: pd.DataFrame, column: str) -> pd.DataFrame:
    return runs.assign(**{column: to_numbers(runs[column], f"{origin(runs).source}, column {column!r}")})


def _with_scores(runs: pd.DataFrame, column: str) -> tuple[pd.DataFrame, float]:
    """With the column as numbers, and what a perfect score is there: 100 if they are percents, or else 1."""
    scores = _with_numbers(runs, column)[column]  # in which 55% is 0.55
    is_signed = runs[column].map(lambda cell: isinstance(cell, str) and "%" in cell).astype(bool)
    bare = scores[~is_signed].dropna()
    are_percents = _PERCENT.search(column) or bare.empty or (bare > 1).sum() > max(1, 0.1 * len(bare))
    top = 100.0 if are_percents else 1.0
    return runs.assign(**{column: scores.mask(is_signed, top * scores)}), top


def _failed_scorings(accuracy: pd.Series, loss: pd.Series) -> pd.Series:
    """Marks what is no accuracy, or is far below that of the next few runs with a higher loss."""
    possible = accuracy.between(-0.5, 1)
    ordered = accuracy[possible][loss[possible].dropna().sort_values(ascending=False).index]
    shortfall = ordered.rolling(5, min_periods=2).median().shift() - ordered
    too_low = shortfall > max(0.1, 8 * ordered.diff().abs().median())
    return (accuracy.notna() & ~possible) | too_low.reindex(accuracy.index, fill_value=False)


def _task(score: str) -> str | None:
    """What an accuracy's name starts with: `copa.` for `copa.acc (%)`."""
    return match["task"] if (match := ACCURACY.fullmatch(_PERCENT.sub("", score))) else None


def _beside(runs: pd.DataFrame, score: str, ending: str) -> str | None:
    return find_column(task + ending, runs.columns) if (task := _task(score)) else None


def _finals_and_points(runs: pd.DataFrame, measured: list[str]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Checkpoints lie above the law of finished runs. Past a run's first tenth, they lie on their map to the score."""
    run = pd.Series(run_groups(runs), runs.index)
    tokens = runs["tokens"].groupby(run)
    is_curve, share = tokens.transform("nunique") >= _LEAST_CHECKPOINTS, runs["tokens"] / tokens.transform("max")
    from_end = tokens.rank(method="first", ascending=False)
    last_few = (from_end <= _AVERAGED) & (share >= 1 - _END)
    means = runs.loc[last_few, measured].groupby(run).transform("mean")
    finals = runs[~is_curve | (from_end == 1)].copy()
    finals.update(means[is_curve[last_few]])
    points = runs[~is_curve | (share >= _END)]
    return finals, points.iloc[:: 1 + len(points) // _MOST_POINTS]
