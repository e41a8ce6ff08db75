"""The audit's checks of a fitted law: its errors, its optimum, and how its exponent changes with the method."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from cs_scaling.errors import InputError
from cs_scaling.io.units import format_count
from cs_scaling.laws.design_checks import is_from_recipe
from cs_scaling.laws.findings import CannotCheckError, Finding, row_numbers
from cs_scaling.laws.fitting import POOR_FIT, Law, fit
from cs_scaling.laws.forms.frontiers import is_isoflop
from cs_scaling.laws.grouping import related_groups, size_length_groups
from cs_scaling.laws.screening import TooFewRunsError, usable

EXPONENT_TOLERANCE = 0.05
"""A difference of 0.05 in the exponent moves the best size by a quarter over a hundredfold budget."""


def fit_if_possible(rows: pd.DataFrame, law: str = "chinchilla", **options: Any) -> Law | None:
    with suppress(TooFewRunsError):
        return fit(rows, law, resamples=0, **options) if len(rows) else None
    return None


def _exponent(law: Law) -> float:
    c = law.coefficients
    return c["a"] if "a" in c else c["beta"] / (c["alpha"] + c["beta"])


def outliers(law: Law) -> Iterator[Finding]:
    miss = np.log1p(law.residuals["error"]).abs().to_numpy()
    # The fit passes through about as many runs as it has coefficients, and those say nothing of the scatter.
    scatter = 1.4826 * np.median(np.sort(miss)[len(law.coefficients) :])
    if not (far := miss > max(5 * scatter, 0.01)).any():
        return
    effect = "Too few runs remain to fit without them."
    if (rest := fit_if_possible(law.runs[~far])) and (law.no_best_size or rest.no_best_size):
        effect = f"The runs give {'no' if rest.no_best_size else 'a'} best size without them."
    elif rest:
        budget = 10 * law.runs["flops"].max()
        before, after = law.allocate(budget), rest.allocate(budget)
        effect = (
            f"Without them, the exponent of N* ∝ C^a goes from {_exponent(law):.3f} to {_exponent(rest):.3f}; at "
            f"{budget:.3g} FLOPs the best size moves by {after.params / before.params - 1:+.0%} and its loss by "
            f"{after.loss / before.loss - 1:+.2%}."
        )
    yield Finding(
        "outliers",
        f"The law misses {far.sum()} of {law.n_runs} runs by {np.expm1(miss[far].min()):.1%} or more, where the "
        f"scatter is {scatter:.2%}. {effect}",
        "Look at their loss curves. Rerun those that spiked, and leave out with --where those far from your regime.",
        row_numbers(law.runs[far]),
    )


def goodness_of_fit(law: Law) -> Iterator[Finding]:
    if law.mean_error > POOR_FIT:
        yield Finding(
            "fit",
            f"The Chinchilla law misses the runs by {law.mean_error:.1%} on average; a sound ladder gives about 1%.",
            "Do not rely on the law. Leave out with --where the runs that are badly tuned, far too short, repeating "
            "their data, or already at the lowest loss that the task allows.",
        )


def residuals(law: Law) -> Iterator[Finding]:
    """An F-test of whether a cubic in (ln N, ln D) explains the residuals; a quadratic where runs are few."""
    from scipy.special import fdtrc

    points = np.log(law.runs[["params", "tokens"]]).assign(miss=np.log1p(law.residuals["error"]))
    n, d, miss = (points.groupby(size_length_groups(law.runs)).mean() - points.mean()).to_numpy().T
    degree = 3 if len(miss) >= 20 else 2
    terms = np.column_stack([n**i * d**j for i in range(degree + 1) for j in range(degree + 1 - i)])
    solution, _, rank, _ = np.linalg.lstsq(terms, miss)
    if len(miss) < rank + 4:
        raise CannotCheckError("there are too few runs to see a pattern")
    explained, left = np.sum((terms @ solution) ** 2), np.sum((miss - terms @ solution) ** 2) + 1e-30
    p_value = fdtrc(rank - 1, len(miss) - rank, explained / (rank - 1) / (left / (len(miss) - rank)))
    if p_value < 0.01 and (size := np.sqrt(explained / len(miss))) > 0.001:
        largest = law.residuals.nlargest(max(law.n_runs // 10, 1), "flops")["error"].mean()
        yield Finding(
            "residuals",
            f"The Chinchilla law's errors follow a pattern in size and length, of {size:.2%}, which is "
            f"{explained / (explained + left):.0%} of their variance. On the largest runs it is off by {largest:+.2%}.",
            "Its bootstrap intervals understate the error. Predict with `forecast`, and compare --law coupled.",
        )


def optimum(law: Law) -> Iterator[Finding]:
    if law.no_best_size:
        yield Finding("optimum", "The runs give no best size.", law.no_best_size)
        return
    tried, best = law.runs["tokens"] / law.runs["params"], law.allocate(law.runs["flops"].max())
    if not tried.min() <= (ratio := best.tokens / best.params) <= tried.max():
        yield Finding(
            "optimum",
            f"At the largest budget the law wants {format_count(ratio)} tokens per parameter, and the runs have "
            f"{format_count(tried.min())} to {format_count(tried.max())}.",
            f"Add {'shorter runs of larger' if ratio < tried.min() else 'longer runs of smaller'} models.",
        )


def exponents_by_method(law: Law) -> dict[str, float]:
    rows = law.runs
    laws = {"chinchilla": law, "coupled": fit_if_possible(rows, "coupled")}
    if is_isoflop(rows):
        laws |= {
            f"isoflop ({method})": fit_if_possible(rows, "isoflop", method=method) for method in ("akima", "parabola")
        }
    elif len(rows) >= 10 * (related_groups(rows).max() + 1):  # loss curves, dense enough to have an envelope
        laws["envelope"] = fit_if_possible(rows, "envelope")
    return {name: _exponent(found) for name, found in laws.items() if found}


def exponents_by_count(law: Law) -> dict[str, float]:
    exponents = {"params": _exponent(law)}
    for name in law.runs.columns:
        if "param" in name.casefold() and name != "params" and not name.startswith("config."):
            with suppress(InputError):
                rows = usable(law.runs, [name]).rows
                ratio = rows[name] / rows["params"]  # rules out such columns as tokens per parameter
                if ratio.between(0.01, 100).all() and (other := fit_if_possible(rows.assign(params=rows[name]))):
                    exponents[name] = _exponent(other)
    return exponents


def parameter_count(best: pd.DataFrame, exponents: Mapping[str, float]) -> Iterator[Finding]:
    if is_from_recipe(best, "shape").all():
        raise CannotCheckError("the recipe counts the weights that multiply every token, as this check would advise")
    yield from disagreement("parameter_count", exponents)


def disagreement(check: str, exponents: Mapping[str, float]) -> Iterator[Finding]:
    method = check == "method"
    if len(exponents) < 2:
        raise CannotCheckError(f"the table gives the exponent {'by one method' if method else 'for one count'} at most")
    if (spread := max(exponents.values()) - min(exponents.values())) > EXPONENT_TOLERANCE:
        listed = ", ".join(f"{name} {value:.3f}" for name, value in exponents.items())
        yield Finding(
            check,
            f"The exponent of N* ∝ C^a changes with {'the method' if method else 'how parameters are counted'}: "
            f"{listed}. Over a hundredfold budget, that is a factor of {100**spread:.2g} in size.",
            "Quote the range, and add runs around the optimum at the largest budget."
            if method
            else "Say which count you use. Prefer the weights that multiply every token, the output head included.",
        )
