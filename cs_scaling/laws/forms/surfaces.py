"""The loss as a function of parameters N and tokens D."""

import itertools
from abc import abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
import pandas as pd

from cs_scaling.io.units import format_count
from cs_scaling.laws.forms.base import Arrays, Formula, Unknowns
from cs_scaling.laws.grouping import count_levels, size_length_groups
from cs_scaling.laws.long_tables import is_long, sample_of
from cs_scaling.laws.screening import Selection, TooFewRunsError, loss_runs
from cs_scaling.laws.tables.runs import origin

_EXPONENT = (0.01, 2.5)
_BOUNDS = {"E": (0.0, np.inf), "alpha": _EXPONENT, "beta": _EXPONENT, "k": (0.15, 5.0)}


def _log_add_exp(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    """`np.logaddexp`, which is several times slower since it is not vectorised."""
    with np.errstate(invalid="ignore"):
        return np.maximum(u, v) + np.log(1 + np.exp(np.fmin(-np.abs(u - v), 0)))


@dataclass(frozen=True)
class Surface(Formula):
    """L = E + (exp((a − alpha·n)/k) + exp((b − beta·d)/k))^k, with n and d the centred logs of N and D.

    Each law here is this one with some unknowns tied. Centring keeps a and b apart from the exponents, and dividing
    by k keeps the exponents apart from k, so the solver needs few steps.
    """

    ties: ClassVar[tuple[str, ...]]
    """The coefficient whose unknown serves as each of E, a, b, alpha, beta and k. Without a sixth, k is 1."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.ties))

    @abstractmethod
    def coefficients(self, *full: np.ndarray) -> dict[str, np.ndarray]:
        """The law's own coefficients from E, a, b, alpha, beta and k, where a and b are for N = D = 1."""

    def select(self, runs: pd.DataFrame) -> Selection:
        return loss_runs(runs)

    def check(self, rows: pd.DataFrame) -> None:
        if not (is_long(len(rows)) and self.can_fit(rows.iloc[sample_of(len(rows))])):
            check_ladder(rows, self.name, self.free, separate_exponents="beta" in self.names and not self.fixed)

    def unknowns(self, x: Arrays, y: np.ndarray) -> Unknowns:
        n0, d0 = np.log(x["params"]).mean(), np.log(x["tokens"]).mean()
        n, d = np.log(x["params"]) - n0, np.log(x["tokens"]) - d0
        unit, coupled = float(np.exp(np.log(y).mean())), len(self.ties) == 6
        source = [self.names.index(name) for name in self.ties]

        def model(values: np.ndarray, n: np.ndarray = n, d: np.ndarray = d) -> tuple[np.ndarray, np.ndarray]:
            floor, a, b, alpha, beta, *rest = values.T[source, :, None]
            u, v = a - alpha * n, b - beta * d
            if coupled:
                (k,) = rest
                u, v = u / k, v / k
                mix = _log_add_exp(u, v)
                excess = np.exp(k * mix)
                size = excess * np.exp(u - mix)
                data = excess - size
                rest = [excess * mix - size * u - data * v]
            else:
                size, data = np.exp(u), np.exp(v)
                excess = size + data
            slopes = np.zeros((*values.shape, len(n)))
            for index, slope in zip(source, (unit, size, data, -size * n, -data * d, *rest), strict=True):
                slopes[:, index] += slope
            return unit * floor + excess, slopes

        def decode(*values: np.ndarray) -> dict[str, np.ndarray]:
            floor, a, b, alpha, beta, *k = (values[index] for index in source)
            return self.coefficients(unit * floor, a + alpha * n0, b + beta * d0, alpha, beta, *k)

        starts = []
        for share, alpha, beta in itertools.product((0.3, 0.85), (0.15, 0.6), (0.15, 0.6)):
            floor = share * y.min() / unit
            half = np.log(unit * (1 - floor) / 2)
            start = {"E": floor, "A": half, "B": half, "alpha": alpha, "beta": beta, "k": 0.6}
            starts.append([start[name] for name in self.names])
        return Unknowns(
            np.unique(starts, axis=0), decode, _BOUNDS, model, lambda rows: partial(model, n=n[rows], d=d[rows])
        )


def check_ladder(rows: pd.DataFrame, law: str, free: int, *, separate_exponents: bool) -> None:
    """Refuse runs that cannot tell the effects of size and of data apart, and say which runs would."""
    source = origin(rows).source
    if rows.empty:
        raise TooFewRunsError(f"{source}: no run is usable. A law needs finished runs of 3 sizes, each at 3 lengths.")
    least = 3 if separate_exponents else 2
    for name, kind in (("params", "model size"), ("tokens", "token count")):
        if (count := count_levels(rows[name])) < least:
            wanted = " and ".join(format_count(rows[name].max() * 2**step) for step in range(1, least - count + 1))
            other = "tokens" if name == "params" else "params"
            raise TooFewRunsError(
                f"{source}: the {law} law needs at least {least} {kind}s, and the usable runs have {count}. "
                f"Add runs with about {wanted} {name}, or fit one variable alone: --law power --x {other}"
            )
    if (count := size_length_groups(rows).max() + 1) < max(free, 1):
        raise TooFewRunsError(
            f"{source}: the {law} law has {free} coefficients, and the table has usable runs at {count} pairs of size "
            f"and length. Add at least {free - count} more: train the smaller sizes on 2 and 4 times their tokens."
        )


@dataclass(frozen=True)
class Chinchilla(Surface):
    """Hoffmann et al. 2022, "Training compute-optimal large language models"."""

    name = "chinchilla"
    formula = "L = E + A/N^alpha + B/D^beta"
    ties = ("E", "A", "B", "alpha", "beta")

    def evaluate(self, c: Arrays, x: Arrays) -> np.ndarray:
        return c["E"] + c["A"] * x["params"] ** -c["alpha"] + c["B"] * x["tokens"] ** -c["beta"]

    def coefficients(self, *full: np.ndarray) -> dict[str, np.ndarray]:
        floor, a, b, alpha, beta = full
        return {"E": floor, "A": np.exp(a), "B": np.exp(b), "alpha": alpha, "beta": beta}


@dataclass(frozen=True)
class Overtraining(Surface):
    """Gadre et al. 2024, "Language models scale reliably with over-training and on downstream tasks"."""

    name = "overtraining"
    formula = "L = E + A/N^alpha + B/D^alpha"
    ties = ("E", "A", "B", "alpha", "alpha")

    def evaluate(self, c: Arrays, x: Arrays) -> np.ndarray:
        return c["E"] + c["A"] * x["params"] ** -c["alpha"] + c["B"] * x["tokens"] ** -c["alpha"]

    def coefficients(self, *full: np.ndarray) -> dict[str, np.ndarray]:
        floor, a, b, alpha, _ = full
        return {"E": floor, "A": np.exp(a), "B": np.exp(b), "alpha": alpha}


@dataclass(frozen=True)
class Kaplan(Surface):
    """Kaplan et al. 2020, "Scaling laws for neural language models", with a floor added."""

    name = "kaplan"
    formula = "L = E + ((A/N)^(alpha/beta) + B/D)^beta"
    ties = ("E", "A", "B", "alpha", "beta", "beta")

    def evaluate(self, c: Arrays, x: Arrays) -> np.ndarray:
        with np.errstate(divide="ignore"):  # A or B is 0 where size or data does not help
            size, data = np.log(c["A"] / x["params"]) * c["alpha"] / c["beta"], np.log(c["B"] / x["tokens"])
        return c["E"] + np.exp(c["beta"] * _log_add_exp(size, data))

    def coefficients(self, *full: np.ndarray) -> dict[str, np.ndarray]:
        floor, a, b, alpha, beta, _ = full
        return {"E": floor, "A": np.exp(a / alpha), "B": np.exp(b / beta), "alpha": alpha, "beta": beta}


@dataclass(frozen=True)
class Coupled(Surface):
    """Chinchilla's form where k = 1, and Kaplan's where beta = 1."""

    name = "coupled"
    formula = "L = E + (A/N^alpha + B/D^beta)^k"
    ties = ("E", "A", "B", "alpha", "beta", "k")

    def evaluate(self, c: Arrays, x: Arrays) -> np.ndarray:
        return c["E"] + (c["A"] * x["params"] ** -c["alpha"] + c["B"] * x["tokens"] ** -c["beta"]) ** c["k"]

    def coefficients(self, *full: np.ndarray) -> dict[str, np.ndarray]:
        floor, a, b, alpha, beta, k = full
        return {"E": floor, "A": np.exp(a / k), "B": np.exp(b / k), "alpha": alpha / k, "beta": beta / k, "k": k}
