"""A table's benchmark scores, as accuracies beside the losses that may explain them."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from cs_scaling.errors import InputError
from cs_scaling.io.decimals import to_numbers
from cs_scaling.laws.grouping import related_groups
from cs_scaling.laws.screening import list_rows
from cs_scaling.laws.tables.columns import find_column
from cs_scaling.laws.tables.runs import column_name, origin, require

ACCURACY = re.compile(r"(?P<task>.+[._/ ])(acc|acc_norm|accuracy)", re.IGNORECASE)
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

    @classmethod
    def of(cls, runs: pd.DataFrame, score: str, via: str | None) -> Self:
        """Without `via`, a score such as `copa.acc` goes through `copa.bpb`, if the table has that."""
        score, source = column_name(runs, score), origin(runs).source
        via = column_name(runs, via) if via else _beside(runs, score, "bpb")
        if score in ("loss", via):
            raise InputError(f"--score {score}: that is a loss. Name a column of accuracies, or leave --score out.")
        runs = runs.assign(
            **{name: to_numbers(runs[name], f"{source}, column {name!r}") for name in (score, via) if name}
        )
        runs = runs.assign(loss=runs[via]) if via and "loss" not in runs else runs
        require(runs, ["loss", "params", "tokens"])
        values = runs[score]
        if values.isna().all() or len(wild := runs.index[values.abs() > 100]):
            found = "no numbers" if values.isna().all() else f"a value beyond 100 in {list_rows(wild + 1)}"
            raise InputError(f"{source}: {score} has {found}. A score is a fraction or a percent.")
        top = 100.0 if values.max() > 1 else 1.0
        is_error = bool(re.search(r"(^|[\W_])err", score, re.IGNORECASE))
        runs = runs.assign(accuracy=1 - values / top if is_error else values / top)
        via = None if via is None or runs[via].equals(runs["loss"]) else via
        return cls(
            score, via, top, is_error, *_finals_and_points(runs, [score, "accuracy", "loss", *filter(None, [via])])
        )

    def as_score(self, accuracy: np.ndarray) -> np.ndarray:
        return self.top * (1 - accuracy if self.is_error else accuracy)

    def fact(self, name: str) -> float | None:
        """The benchmark's `chance` or its number of `items`, which a sweep's table has."""
        column = _beside(self.finals, self.score, name)
        return float(pd.to_numeric(self.finals[column], errors="coerce").max()) if column else None


def _beside(runs: pd.DataFrame, score: str, ending: str) -> str | None:
    return find_column(match["task"] + ending, runs.columns) if (match := ACCURACY.fullmatch(score)) else None


def _finals_and_points(runs: pd.DataFrame, measured: list[str]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Checkpoints lie above the law of finished runs. Past a run's first tenth, they lie on their map to the score."""
    run = pd.Series(related_groups(runs.drop(columns="trunk_id", errors="ignore")), runs.index)
    tokens = runs["tokens"].groupby(run)
    is_curve, share = tokens.transform("nunique") >= _LEAST_CHECKPOINTS, runs["tokens"] / tokens.transform("max")
    from_end = tokens.rank(method="first", ascending=False)
    last_few = (from_end <= _AVERAGED) & (share >= 1 - _END)
    means = runs.loc[last_few, measured].groupby(run).transform("mean")
    finals = runs[~is_curve | (from_end == 1)].copy()
    finals.update(means[is_curve[last_few]])
    points = runs[~is_curve | (share >= _END)]
    return finals, points.iloc[:: 1 + len(points) // _MOST_POINTS]
