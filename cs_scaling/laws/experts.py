"""What a forecast needs for runs with experts: the laws to average, and the size of a model with all its experts."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from cs_scaling.errors import InputError
from cs_scaling.io.decimals import to_numbers
from cs_scaling.laws.ensemble import EMPHASIS, EnsembleConfig
from cs_scaling.laws.forms.experts import CoupledExperts, ExpertLaw, JointExperts, Routed
from cs_scaling.laws.grouping import collinear, count_levels, experts_of
from cs_scaling.laws.members import Member
from cs_scaling.laws.prior import Prior
from cs_scaling.laws.tables.columns import recognise
from cs_scaling.laws.tables.runs import origin

_TABLES_FADE = -0.6
"""The share of a model that is its tables goes about as N to this power, since the width grows as N^0.4."""


def expert_config(rows: pd.DataFrame) -> EnsembleConfig:
    """Ludziejewski et al.'s law, whole and with exponents that ignore the experts, and the fit with a prior.

    Where length follows from size, or is the same throughout: Clark et al.'s law, without a floor and with one.
    """
    joint = [JointExperts(fixed={"gamma": 0.0, "zeta": 0.0}), JointExperts()]
    has_lengths = count_levels(rows["tokens"]) > 1 and not collinear(rows)
    family: list[ExpertLaw] = [*joint] if has_lengths else [Routed(), Routed(floor=True)]
    forms = [form.bind(rows) for form in family]
    forms[0].check(rows)
    members = [Member(form, 0.5) for form in forms if form.can_fit(rows)]
    return EnsembleConfig((*members, *[Member(CoupledExperts(), EMPHASIS, prior=Prior())] * has_lengths))


@dataclass(frozen=True)
class TotalParams:
    """At one number of experts, all the parameters as N·(ratio + tables·N^−0.6)."""

    ratio: float
    tables: float

    @classmethod
    def of(cls, runs: pd.DataFrame, experts: float) -> Self | None:
        """None where the table has no totals for this number of experts."""
        rows = runs[experts_of(runs) == experts]
        matches = (recognise(name) for name in rows.columns if "total" in name.casefold())
        if match := next((match for match in matches if match and match.ours == "params"), None):
            totals = match.scale * to_numbers(rows[match.theirs], f"{origin(runs).source}, column {match.theirs!r}")
            params = rows["params"].to_numpy()[known := totals > 0]
            ratios = totals[known] / params
            if count_levels(params) > 1:
                tables, ratio = np.polyfit(params**_TABLES_FADE, ratios, 1, w=np.sqrt(params))
                return cls(ratio, tables)
            if len(ratios):
                return cls(ratios.mean(), 0.0)
        return cls(1.0, 0.0) if experts == 1 else None

    def at(self, params: float) -> float:
        return params * max(1.0, self.ratio + self.tables * params**_TABLES_FADE)

    def params_for(self, total: float) -> float:
        """The active size at which the whole has so many."""
        from scipy.optimize import brentq

        return brentq(lambda params: self.at(params) - total, 1e-30, total * (1 + 1e-9), rtol=1e-9)


def largest_within(runs: pd.DataFrame, experts: float, total: float) -> float:
    """The most active parameters that a model of so many experts can have, with no more than `total` in all."""
    if np.isinf(total):
        return total
    if (count := TotalParams.of(runs, experts)) is None:
        raise InputError(
            f"{origin(runs).source}: a limit on total parameters needs a column params_total, with a number for the "
            f"runs of {experts:g} experts."
        )
    return count.params_for(total)
