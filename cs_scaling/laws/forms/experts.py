"""The loss of a mixture of E experts. N counts the parameters active for a token, and a dense model has E = 1."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Self

import numpy as np
import pandas as pd

from cs_scaling.laws.forms.base import Arrays, Formula, Unknowns
from cs_scaling.laws.forms.surfaces import Coupled, check_ladder
from cs_scaling.laws.grouping import count_levels
from cs_scaling.laws.screening import Selection, TooFewRunsError, loss_runs
from cs_scaling.laws.solver import with_slopes
from cs_scaling.laws.tables.runs import at_one_length, gives_lengths, origin, require

USUAL_SATURATION = {"E_start": 2.0, "E_max": 300.0}
"""Near our refits of Clark et al.'s two learnt routers. They stand in where too few numbers of experts were tried."""
_LEVELS_FOR_SATURATION = 5
_SATURATION_BOUNDS = {"E_start": (-2.0, 2.7), "E_max": (3.0, 12.0)}
"""Of their logs."""
_SATURATION_START = tuple(np.log(list(USUAL_SATURATION.values())))


def saturated(experts: np.ndarray, c: Arrays) -> np.ndarray:
    """Ê, which runs from E_start in a dense model to E_max: 1/Ê = 1/(E − 1 + 1/(1/E_start − 1/E_max)) + 1/E_max."""
    return 1 / (1 / (experts - 1 + 1 / (1 / c["E_start"] - 1 / c["E_max"])) + 1 / c["E_max"])


@dataclass(frozen=True)
class ExpertLaw(Formula):
    default_resamples = 200

    def bind(self, runs: pd.DataFrame) -> Self:
        require(runs, ["experts"])
        is_shown = count_levels(runs["experts"]) >= _LEVELS_FOR_SATURATION
        return self if is_shown else replace(self, fixed={**USUAL_SATURATION, **self.fixed})

    def select(self, runs: pd.DataFrame) -> Selection:
        return loss_runs(runs, also=["experts"])

    def check(self, rows: pd.DataFrame) -> None:
        for name, least in (("experts", 2), ("params", 3)):
            if (count := count_levels(rows[name])) < least:
                raise TooFewRunsError(
                    f"{origin(rows).source}: the {self.name} law needs runs at {least} values of {name}, and the "
                    f"usable ones have {count}. Train 4 sizes, each dense and with 4 and 16 experts."
                )
        super().check(rows)


@dataclass(frozen=True)
class Routed(ExpertLaw):
    """Clark et al. 2022, "Unified scaling laws for routed language models": for runs of one length.

    With `floor`, the formula gives L − E in place of L.
    """

    floor: bool = False

    name = "routed"
    inputs = ("params", "experts")
    default_objective = "log_squares"

    @property
    def formula(self) -> str:
        return f"log₁₀ {'(L − E)' if self.floor else 'L'} = a·log₁₀ N + b·log₁₀ Ê + c·log₁₀ N·log₁₀ Ê + d"

    @property
    def names(self) -> tuple[str, ...]:
        return ("a", "b", "c", "d", "E_start", "E_max", *["E"] * self.floor)

    def select(self, runs: pd.DataFrame) -> Selection:
        selection = super().select(at_one_length(runs))
        rows = selection.rows
        if not gives_lengths(runs):
            return replace(selection, rows=rows.drop(columns=["tokens", "flops"]))
        has_lengths = count_levels(rows["tokens"]) > count_levels(rows["params"], 0.05)
        return selection.warn(
            "The routed law ignores that these runs differ in length; use joint_experts." * has_lengths
        )

    def evaluate(self, c: Arrays, x: Arrays) -> np.ndarray:
        n, e = np.log10(x["params"]), np.log10(saturated(x["experts"], c))
        return c.get("E", 0) + 10 ** (c["a"] * n + c["b"] * e + c["c"] * n * e + c["d"])

    def unknowns(self, x: Arrays, y: np.ndarray) -> Unknowns:
        n0 = np.log10(x["params"]).mean()

        def decode(a: np.ndarray, b: np.ndarray, c: np.ndarray, d: np.ndarray, *rest: np.ndarray) -> dict:
            found = {"a": a, "b": b - c * n0, "c": c, "d": d - a * n0, "E_start": np.exp(rest[0])}
            return found | {"E_max": np.exp(rest[1])} | ({"E": rest[2]} if self.floor else {})

        floors = [share * y.min() for share in (0.3, 0.8)] if self.floor else [0.0]
        starts = [(-0.1, -0.03, 0, np.log10(y.mean() - floor), *_SATURATION_START, floor) for floor in floors]
        return Unknowns(np.array(starts)[:, : len(self.names)], decode, _SATURATION_BOUNDS | {"E": (0, np.inf)})


@dataclass(frozen=True)
class JointExperts(ExpertLaw):
    """Ludziejewski et al. 2025, "Joint MoE scaling laws". At each number of experts it is Chinchilla's law."""

    name = "joint_experts"
    formula = "L = a·Ê^delta·N^(alpha + gamma·ln Ê) + b·Ê^omega·D^(beta + zeta·ln Ê) + c"
    names = ("a", "alpha", "delta", "gamma", "b", "beta", "omega", "zeta", "c", "E_start", "E_max")
    inputs = ("params", "tokens", "experts")

    def check(self, rows: pd.DataFrame) -> None:
        super().check(rows)
        check_ladder(rows, self.name, 5, separate_exponents=True)

    def evaluate(self, c: Arrays, x: Arrays) -> np.ndarray:
        e = np.log(saturated(x["experts"], c))
        size = c["a"] * np.exp(c["delta"] * e) * x["params"] ** (c["alpha"] + c["gamma"] * e)
        return size + c["b"] * np.exp(c["omega"] * e) * x["tokens"] ** (c["beta"] + c["zeta"] * e) + c["c"]

    def unknowns(self, x: Arrays, y: np.ndarray) -> Unknowns:
        n0, d0 = np.log(x["params"]).mean(), np.log(x["tokens"]).mean()

        def decode(*values: np.ndarray) -> dict[str, np.ndarray]:
            c = dict(zip(self.names, values, strict=True))
            size = {"a": np.exp(c["a"] - c["alpha"] * n0), "delta": c["delta"] - c["gamma"] * n0}
            data = {"b": np.exp(c["b"] - c["beta"] * d0), "omega": c["omega"] - c["zeta"] * d0}
            return c | size | data | {name: np.exp(c[name]) for name in USUAL_SATURATION}

        starts = []
        for share, exponent in product((0.3, 0.85), (-0.15, -0.6)):
            term = (np.log((y.mean() - share * y.min()) / 2), exponent, 0, 0)
            starts.append((*term, *term, share * y.min(), *_SATURATION_START))
        bounds = {"alpha": (-2.5, -0.01), "beta": (-2.5, -0.01), "c": (0, np.inf)}
        return Unknowns(np.array(starts), decode, _SATURATION_BOUNDS | bounds)


@dataclass(frozen=True)
class CoupledExperts(Coupled):
    """The coupled law, with experts worth a factor on N and one on D. A forecast's prior applies to it as it is."""

    name = "coupled_experts"
    formula = "L = E + (A/(N·e^mu)^alpha + B/(D·e^nu)^beta)^k, where e = Ê/E_start"
    inputs = ("params", "tokens", "experts")

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.ties, "mu", "nu")

    def evaluate(self, c: Arrays, x: Arrays) -> np.ndarray:
        e = saturated(x["experts"], USUAL_SATURATION) / USUAL_SATURATION["E_start"]
        return super().evaluate(c, {"params": x["params"] * e ** c["mu"], "tokens": x["tokens"] * e ** c["nu"]})

    def unknowns(self, x: Arrays, y: np.ndarray) -> Unknowns:
        dense = Coupled().unknowns(x, y)

        def decode(*values: np.ndarray) -> dict[str, np.ndarray]:
            return dense.decode(*values[:6]) | {"mu": values[6], "nu": values[7]}

        model = with_slopes(lambda values: self.evaluate(decode(*values.T[:, :, None]), x))
        bounds = {**dense.bounds, "mu": (-1.0, 1.0), "nu": (-1.0, 1.0)}
        return Unknowns(np.pad(dense.starts, ((0, 0), (0, 2))), decode, bounds, model)
