"""Forecasting a benchmark's score: forecast a loss, map it to the score, and let a backtest weigh the ways."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from cs_scaling.laws.ensemble import Ensemble, Fold
from cs_scaling.laws.grouping import run_groups
from cs_scaling.laws.members import Z_90
from cs_scaling.laws.score_map import LEAST_POINTS, ScoreMap
from cs_scaling.laws.score_table import ScoreTable
from cs_scaling.laws.screening import TooFewRunsError, finished_runs, list_rows
from cs_scaling.laws.tables.runs import origin

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAP_DOUBT = 0.15
"""The least deviation of a map beyond the runs, as a share of the gain that it promises over the best of them."""
LEAST_GAIN = 0.02
"""Scores that rise by less than this over the runs are still at chance."""

_ENDS = {"loss": "", "low": "_low", "high": "_high"}
Fitted = tuple[Ensemble, Sequence[Fold]]


@dataclass(frozen=True, eq=False)
class Way:
    """One loss on the way to the score.

    `backtest` has, for each hidden run: its `observed` accuracy, that `predicted` from the smaller runs alone, that
    which their map gives for its true loss (`mapped`), and the `gain` of this over the best of them.
    """

    column: str
    ensemble: Ensemble
    map: ScoreMap
    backtest: pd.DataFrame

    @property
    def error(self) -> float:
        """The root mean square in the backtest."""
        return float(np.sqrt(((self.backtest["predicted"] - self.backtest["observed"]) ** 2).mean()))

    @cached_property
    def map_doubt(self) -> float:
        missed = ((self.backtest["mapped"] - self.backtest["observed"]) ** 2).mean() - self.map.noise**2
        gain = (self.backtest["gain"] ** 2).mean()
        return float(np.clip(np.sqrt(missed / gain), MAP_DOUBT, 1)) if missed > 0 and gain > 0 else MAP_DOUBT

    def accuracy(self, loss: np.ndarray, margin: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """With its deviation from the loss's `margin` and from the map's error."""
        centre, best = self.map(loss), self.map(self.map.points["loss"].min())
        of_loss = (self.map(loss * np.exp(-margin)) - self.map(loss * np.exp(margin))) / 2 / Z_90
        return centre, np.hypot(of_loss, np.fmax(self.map.deviation(loss), self.map_doubt * (centre - best)))


@dataclass(frozen=True, eq=False)
class ScoreForecast:
    """The first of the `ways` is through the task's own loss, if there is one."""

    table: ScoreTable
    ways: tuple[Way, ...]

    @cached_property
    def weights(self) -> np.ndarray:
        """Inverse to the squares of the backtest's errors, and equal without one."""
        errors = np.array([way.error for way in self.ways])
        weights = 1 / (errors**2 + 1e-12) if np.isfinite(errors).all() else np.ones(len(errors))
        return weights / weights.sum()

    @property
    def noise(self) -> float:
        """Of one run's accuracy: its scatter about the best map."""
        return min(way.map.noise for way in self.ways)

    @cached_property
    def is_at_chance(self) -> bool:
        """Whether the quarter of the points with the lowest loss scores no better than the highest, or than guessing.

        All runs answer the same items, so against guessing their sampling noise does not average out.
        """
        points = self.ways[0].map.points.sort_values("loss")["accuracy"]
        count, chance, items = max(2, len(points) // 4), self.table.fact("chance"), self.table.fact("items")
        best, worst = points[:count].mean(), points[-count:].mean()
        runs = min(count, len(self.ways[0].ensemble.runs) / 4)
        has_risen = best - worst > max(LEAST_GAIN, 3 * self.noise * np.sqrt(2 / max(runs, 1)))
        beats_guessing = chance is None or not items or best - chance > 2 * np.sqrt(best * (1 - best) / items)
        return not (has_risen and beats_guessing)

    def columns(self, params: np.ndarray, tokens: np.ndarray, unique: Any, experts: np.ndarray) -> dict[str, Any]:
        ensembles = [way.ensemble.given(unique, experts) for way in self.ways]
        losses = [(each.loss(params, tokens), each.margin(params, tokens)) for each in ensembles]
        centres, deviations = np.swapaxes([way.accuracy(*of) for way, of in zip(self.ways, losses, strict=True)], 0, 1)
        centre = self.weights @ centres
        variance = (self.weights @ deviations) ** 2 + self.weights @ (centres - centre) ** 2 + self.noise**2
        ends = np.clip(centre + Z_90 * np.sqrt(variance) * [[-1], [1]], min(0, self.table.finals["accuracy"].min()), 1)
        scores = np.vstack([self.table.as_score(centre), np.sort(self.table.as_score(ends), axis=0)])
        found = dict(
            zip(("score", "score_low", "score_high"), scores * (np.nan if self.is_at_chance else 1), strict=True)
        )
        loss, margin = losses[0]
        via = {"via": loss, "via_low": loss * np.exp(-margin), "via_high": loss * np.exp(margin)}
        return found | (via if self.table.via else {})

    def plot(self, predictions: pd.DataFrame, ax: "Axes | None") -> "Figure":
        from cs_scaling.plots.scores import plot_score

        way, as_score = self.ways[0], self.table.as_score
        if self.table.via:
            predictions = predictions.assign(**{name: predictions[f"via{end}"] for name, end in _ENDS.items()})
        points = way.map.points.assign(score=as_score(way.map.points["accuracy"]))
        span = pd.concat([points["loss"], predictions["low"]])
        losses = np.linspace(span.min(), span.max(), 0 if self.is_at_chance else 100)
        curve = pd.DataFrame({"loss": losses, "score": as_score(way.map(losses))})
        return plot_score(points, curve, predictions, (way.column, self.table.score), ax=ax)

    def warnings(self) -> Iterator[str]:
        score, via = self.table.score, self.table.via
        if len(odd := self.table.odd_rows):
            yield f"{score} in {list_rows(odd + 1)} is out of range, or far below that of weaker runs, and is left out."
        if self.table.top > 1 and np.nanmax(self.table.as_score(self.table.points["accuracy"].to_numpy())) <= 1:
            yield f"{score} is read as percents, and none is over 1%. If they are fractions, remove that unit."
        if self.is_at_chance:
            instead = f"Go by {via}, which is forecast as `via`" if via else "Give --via the task's bits per byte"
            yield (
                f"{score} can't be forecast yet: every run is still at chance, or no better than the weakest. "
                f"{instead}."
            )
        elif not np.isfinite(self.ways[0].error):
            yield f"There are too few runs to backtest {score}, so its range is a guess."

    def to_dict(self) -> dict[str, Any]:
        ways = [
            {"via": way.column, "weight": weight, "backtest_error": self.table.top * way.error}
            for way, weight in zip(self.ways, self.weights, strict=True)
        ]
        noise = self.table.top * self.noise
        return {
            "column": self.table.score,
            "via": self.table.via,
            "read_as": ("error" if self.table.is_error else "accuracy") + (", in percent" * (self.table.top > 1)),
            "at_chance": self.is_at_chance,
            "ways": ways,
            "noise": noise,
        }


def forecast_score(table: ScoreTable, of_loss: Fitted, fit: Callable[[pd.DataFrame], Fitted]) -> ScoreForecast:
    """`of_loss` is the forecast of the loss itself, and `fit` makes one of any rows' `loss`."""
    ways = [_way(table, "loss", *of_loss)]
    if via := table.via:
        rows = of_loss[0].runs[lambda runs: runs[via] > 0]
        ways.insert(0, _way(table, via, *fit(rows.assign(loss=rows[via]))))
    return ScoreForecast(table, tuple(ways))


def _way(table: ScoreTable, column: str, ensemble: Ensemble, folds: Sequence[Fold]) -> Way:
    points = finished_runs(table.points.assign(loss=table.points[column])).rows.dropna(subset="accuracy")
    if len(points) < LEAST_POINTS:
        raise TooFewRunsError(
            f"{origin(points).source}: forecasting {table.score} needs {LEAST_POINTS} finished runs that have it and "
            f"{column}, and there are {len(points)}."
        )
    run = pd.Series(run_groups(points), points.index)
    whole_run = (points["params"] * points["tokens"]).groupby(run).transform("max")
    tested = [pd.DataFrame(columns=["observed", "predicted", "mapped", "gain"], dtype=float)]
    for fold in folds:
        seen = points[whole_run < 0.999 * (fold.hidden["params"] * fold.hidden["tokens"]).min()]
        if len(seen) >= LEAST_POINTS:
            its_map, loss = ScoreMap.fit(seen), fold.hidden["loss"].to_numpy()
            found = {"observed": fold.hidden["accuracy"], "mapped": (mapped := its_map(loss))}
            found["predicted"] = its_map(loss * np.exp(ensemble.weights @ fold.errors))
            tested.append(pd.DataFrame(found | {"gain": mapped - its_map(seen["loss"].min())}))
    return Way(column, ensemble, ScoreMap.fit(points), pd.concat(tested).dropna())
