"""What every law provides, and the fitting that those with a formula share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from cs_scaling.errors import InputError, did_you_mean
from cs_scaling.io.units import as_float
from cs_scaling.laws.arguments import as_arrays
from cs_scaling.laws.grouping import count_levels, related_groups
from cs_scaling.laws.long_tables import is_long, sample_of
from cs_scaling.laws.screening import Selection, TooFewRunsError
from cs_scaling.laws.solver import Model, Objective, Problem, solve, with_slopes
from cs_scaling.laws.tables.runs import origin

Arrays = Mapping[str, Any]
"""Coefficients or inputs by name. They broadcast, so that one call evaluates many fits at many runs."""
Refit = Callable[[np.ndarray], dict[str, np.ndarray]]
"""From weights [refit, row] to each coefficient under each row of them."""
FOLD_REACHES = (1.5, 3.0, 10.0, 30.0)
"""Each fold of a backtest hides the runs within this factor of the largest."""


@dataclass(frozen=True)
class Estimate:
    """The best coefficients, and how to find them again under other weights.

    A formula also gives the coefficients at steps [step, unknown] from the best, and the `slopes` of its predictions'
    logs there [unknown, row], which are 0 for an unknown at its bound.
    """

    coefficients: dict[str, float]
    objective: float
    refit: Refit
    converged: bool = True
    at_bounds: tuple[str, ...] = ()
    nearby: Refit | None = None
    slopes: np.ndarray | None = None


@dataclass(frozen=True)
class Form(ABC):
    """A kind of law. Its fields are its options, which are saved with a fitted law."""

    name: ClassVar[str]
    default_objective: ClassVar[str] = "huber"
    default_resamples: ClassVar[int] = 1000

    @property
    @abstractmethod
    def formula(self) -> str: ...

    @property
    def inputs(self) -> tuple[str, ...]:
        return ("params", "tokens")

    @property
    def output(self) -> str:
        return "loss"

    @property
    def is_surface(self) -> bool:
        """Whether it gives the loss of any size and length, so that a budget can be split between them."""
        return self.output == "loss" and set(self.inputs) - {"unique_tokens"} == {"params", "tokens"}

    def bind(self, runs: pd.DataFrame) -> "Form":
        """This form, with the options that depend on the table settled."""
        return self

    @abstractmethod
    def select(self, runs: pd.DataFrame) -> Selection:
        """The rows to fit."""

    @abstractmethod
    def check(self, rows: pd.DataFrame) -> None:
        """Raise TooFewRunsError where these rows cannot determine the coefficients."""

    def can_fit(self, rows: pd.DataFrame) -> bool:
        try:
            self.check(rows)
        except TooFewRunsError:
            return False
        return True

    @abstractmethod
    def estimate(self, rows: pd.DataFrame, objective: Objective, weights: np.ndarray) -> Estimate: ...

    @abstractmethod
    def evaluate(self, c: Arrays, x: Arrays) -> np.ndarray:
        """The output under coefficients `c` at inputs `x`."""

    def outputs(self, c: Arrays, x: Arrays) -> dict[str, np.ndarray]:
        """Everything that the law predicts, by name."""
        return {self.output: self.evaluate(c, x)}

    def features(self, rows: pd.DataFrame) -> Arrays:
        """The inputs of `evaluate` for these rows."""
        return {name: rows[name].to_numpy(dtype=float) for name in self.inputs}

    def arguments(self, given: Arrays) -> Arrays:
        """The inputs of `evaluate` from those that a user passed to `predict`."""
        if set(given) != set(self.inputs):
            wanted = ", ".join(f"{name}=..." for name in self.inputs)
            raise InputError(f"The {self.name} law predicts from ({wanted}); got ({', '.join(given)}).")
        return as_arrays(given)

    def scale(self, rows: pd.DataFrame) -> np.ndarray:
        """How large each run is, for a backtest: N·D for a law in both, or else its first input."""
        names = ["params", "tokens"] if {"params", "tokens"} <= set(self.inputs) else [self.inputs[0]]
        return rows[names].to_numpy(dtype=float).prod(axis=1)

    def folds(self, rows: pd.DataFrame) -> Iterator[np.ndarray]:
        """The smaller runs that each fold of a backtest may see, for the distinct folds that leave enough to fit."""
        scale, counts = self.scale(rows), {len(rows), 0}
        for reach in FOLD_REACHES:
            seen = scale <= scale.max() / reach * 1.01
            if seen.sum() not in counts and self.can_fit(rows[seen]):
                yield seen
            counts.add(seen.sum())

    def units(self, rows: pd.DataFrame) -> np.ndarray:
        """A label for each set of rows that the bootstrap draws together."""
        return related_groups(rows)


@dataclass(frozen=True)
class Unknowns:
    """A law as the solver sees it: well-scaled unknowns, one for each coefficient and in the same order."""

    starts: np.ndarray
    decode: Callable[..., dict[str, np.ndarray]]
    bounds: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    model: Model | None = None  # where slopes by formula are worth having
    model_of: Callable[[np.ndarray], Model] | None = None  # the same for some of the rows


@dataclass(frozen=True)
class Formula(Form):
    """A law with a formula, found by the solver. `fixed` holds coefficients at given values."""

    fixed: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        try:
            fixed = {name: as_float(value) for name, value in self.fixed.items()}
        except (AttributeError, TypeError, ValueError):
            fixed = {"": np.nan}
        if np.isnan(list(fixed.values())).any():
            raise InputError(f'fixed takes a number for each coefficient, as in {{"E": 0}}; got {self.fixed!r}.')
        object.__setattr__(self, "fixed", fixed)

    @property
    @abstractmethod
    def names(self) -> tuple[str, ...]: ...

    @abstractmethod
    def unknowns(self, x: Arrays, y: np.ndarray) -> Unknowns: ...

    @property
    def free(self) -> int:
        return len(self.names) - len(self.fixed)

    def check(self, rows: pd.DataFrame) -> None:
        distinct = len(rows.drop_duplicates(list(self.inputs)))
        if distinct <= self.free or max(count_levels(rows[name]) for name in self.inputs) < 2:
            raise TooFewRunsError(
                f"{origin(rows).source}: the {self.name} law has {self.free} coefficients to fit, and the table has "
                f"{distinct} usable runs that differ in {' or '.join(self.inputs)}. "
                f"Add at least {max(self.free + 1 - distinct, 1)} more, at new values."
            )

    def estimate(self, rows: pd.DataFrame, objective: Objective, weights: np.ndarray) -> Estimate:
        for name in self.fixed:
            if name not in self.names:
                raise InputError(f"The {self.name} law has no coefficient {name!r}. {did_you_mean(name, self.names)}")
        x, y = self.features(rows), rows[self.output].to_numpy(dtype=float)
        unknowns = self.unknowns(x, y)

        def decode(values: np.ndarray) -> dict[str, np.ndarray]:
            with np.errstate(all="ignore"):
                held = {name: np.full(len(values), value, float) for name, value in self.fixed.items()}
                return unknowns.decode(*values.T) | held

        def predict(values: np.ndarray, x: Arrays = x) -> np.ndarray:
            return self.evaluate({name: value[:, None] for name, value in decode(values).items()}, x)

        low, high = np.array([unknowns.bounds.get(name, (-np.inf, np.inf)) for name in self.names], float).T
        problem = Problem(unknowns.model or with_slopes(predict), y, unknowns.starts, low, high)
        if self.fixed:
            problem = replace(self._hold_fixed(problem, unknowns), model=with_slopes(predict))
        starts = problem.starts
        if warm := is_long(len(y)):  # a sample finds the hollow, and all rows its lowest point
            sample = sample_of(len(y))
            if unknowns.model_of and not self.fixed:
                of_sample = unknowns.model_of(sample)
            else:
                of_sample = with_slopes(partial(predict, x={name: values[sample] for name, values in x.items()}))
            rough = solve(
                replace(problem, model=of_sample, observed=y[sample]), objective, starts, weights[None, sample]
            )
            starts = rough.unknowns[[rough.objective.argmin()]]
        found = solve(problem, objective, starts, weights[None, :], warm=warm)
        if not np.isfinite(found.objective.min()):
            raise InputError(
                f"{origin(rows).source}: the {self.name} law gives no finite prediction of {self.output} from any "
                "start. Check the columns used; for values that are not all positive, use --objective squares."
            )
        near_best = found.objective <= found.objective.min() * (1 + 1e-6) + 1e-20
        best = found.unknowns[[found.objective.argmin()]]
        bounded = (best[0] <= low) | (best[0] >= high)
        with np.errstate(all="ignore"):
            (predicted,), (slopes,) = problem.model(best)
            slopes = np.nan_to_num(slopes / predicted) * ((problem.low < best) & (best < problem.high)).T
        return Estimate(
            {name: float(value[0]) for name, value in decode(best).items()},
            float(found.objective.min()),
            lambda weights: decode(solve(problem, objective, best, weights, warm=True).unknowns),
            bool(found.converged[near_best].any()),
            tuple(name for name, hit in zip(self.names, bounded, strict=True) if hit and name not in self.fixed),
            lambda steps: decode(np.clip(best + steps, low, high)),
            slopes,
        )

    def _hold_fixed(self, problem: Problem, unknowns: Unknowns) -> Problem:
        """Pin the unknowns of fixed coefficients. An exponent is its own unknown, and other starts depend on it."""
        starts, low, high = problem.starts.copy(), problem.low.copy(), problem.high.copy()
        decoded = unknowns.decode(*starts.T)
        for name, value in self.fixed.items():
            index = self.names.index(name)
            pinned = value if np.array_equal(decoded[name], starts[:, index]) else starts[0, index]
            starts[:, index] = low[index] = high[index] = pinned
        return replace(problem, starts=np.unique(starts, axis=0), low=low, high=high)
