"""A validation loss as a function of the training mixture's weights, which add up to 1."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from cs_scaling.laws.forms.base import Arrays, Formula, Unknowns
from cs_scaling.laws.screening import Selection, usable

_NEXT_TO_NOTHING = 0.01


@dataclass(frozen=True)
class Mixing(Formula):
    """Ye et al. 2024, "Data mixing laws". With `logs`, a source's first few percent may count for the most."""

    sources: tuple[str, ...] = ()
    """The columns of weights."""
    y: str = "loss"
    logs: bool = False

    name = "mixing"

    @property
    def formula(self) -> str:
        return f"{self.y} = c + exp(t·w{f' + s·ln(w + {_NEXT_TO_NOTHING})' * self.logs})"

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.sources

    @property
    def output(self) -> str:
        return self.y

    @property
    def names(self) -> tuple[str, ...]:
        return ("c", *(f"{term}.{source}" for term in "ts"[: 1 + self.logs] for source in self.sources))

    def select(self, runs: pd.DataFrame) -> Selection:
        return usable(runs, (self.y,), self.sources)

    def _terms(self, x: Arrays) -> list[np.ndarray]:
        weights = [x[source] for source in self.sources]
        return weights + [np.log(each + _NEXT_TO_NOTHING) for each in weights if self.logs]

    def evaluate(self, c: Arrays, x: Arrays) -> np.ndarray:
        return c["c"] + np.exp(sum(c[name] * term for name, term in zip(self.names[1:], self._terms(x), strict=True)))

    def unknowns(self, x: Arrays, y: np.ndarray) -> Unknowns:
        terms = np.array(self._terms(x))

        def model(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            excess = np.exp(values[:, 1:] @ terms)[:, None]
            return values[:, :1] + excess[:, 0], np.hstack([np.ones_like(excess), excess * terms])

        floors = [share * y.min() for share in (0.5, 0.95)]
        starts = [(floor, *np.linalg.lstsq(terms.T, np.log(y - floor), rcond=1e-6)[0]) for floor in floors]
        return Unknowns(
            np.array(starts), lambda *each: dict(zip(self.names, each, strict=True)), {"c": (0, np.inf)}, model
        )
