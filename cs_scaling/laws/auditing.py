"""`audit`: the faults that make scaling studies wrong, and what to do about each."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd

from cs_scaling.errors import InputError
from cs_scaling.laws import checks
from cs_scaling.laws.checks import CannotCheckError, Finding, Study, is_isoflop, row_numbers
from cs_scaling.laws.fitting import fit
from cs_scaling.laws.forms.base import TooFewRunsError
from cs_scaling.laws.forms.frontiers import isoflop_minima
from cs_scaling.laws.law import Law, as_html
from cs_scaling.laws.screening import best_tuned, cells, families, finished_runs, in_step, usable
from cs_scaling.laws.tables.runs import Table, load_runs, origin

EXPONENT_TOLERANCE = 0.05
"""A difference of 0.05 in the exponent moves the best size by a quarter over a hundredfold budget."""


@dataclass(frozen=True, repr=False)
class Audit:
    """What `audit` returns: `findings`, the checks that `passed`, and those `skipped` with the reason.

    `exponents` has the a of N* ∝ C^a by each method and each way of counting parameters that the table allows.
    """

    findings: tuple[Finding, ...]
    passed: tuple[str, ...]
    skipped: Mapping[str, str]
    exponents: Mapping[str, float]
    n_runs: int
    columns: Mapping[str, str]
    warnings: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def _headline(self) -> str:
        return f"Audit of {self.n_runs} runs: {len(self.findings)} findings, {len(self.passed)} checks passed"

    def __repr__(self) -> str:
        return "\n".join([self._headline(), *(f"{f.check}: {f.message} {f.advice}" for f in self.findings)])

    def _repr_html_(self) -> str:
        table = pd.DataFrame([asdict(finding) for finding in self.findings], columns=["check", "message", "advice"])
        with pd.option_context("display.max_colwidth", None):
            return as_html(self._headline(), table, self.warnings)


def audit(table: Table, *, columns: Mapping[str, str] | None = None, where: str | None = None) -> Audit:
    """Check anything that `load_runs` reads. A table too small to fit is a finding, not an error."""
    runs = load_runs(table, columns=columns, where=where)
    finished = finished_runs(runs)
    study = Study(finished, best_tuned(finished).rows)
    law = _fitted(study.best)
    by_method, by_count = (_by_method(law), _by_count(law)) if law and not in_step(law.runs) else ({}, {})
    design = (checks.sizes, checks.span, checks.learning_rate, checks.batch_size, checks.isoflop, checks.warmup)
    planned: dict[str, Callable[[Study], Iterator[Finding]]] = {
        **{check.__name__: check for check in (checks.failed_runs, *design, checks.repeated_data, checks.consistency)},
        "outliers": lambda _: _outliers(_needed(law)),
        "residuals": lambda _: _structure(_needed(law)),
        "optimum": lambda _: _optimum(_needed(law)),
        "method": lambda _: _disagreement("method", by_method),
        "parameter_count": lambda _: _disagreement("parameter_count", by_count),
    }
    findings, passed, skipped = [], [], {}
    for name, check in planned.items():
        try:
            if study.best.empty and name != "failed_runs":
                raise CannotCheckError("no run is usable")
            found = list(check(study))
        except CannotCheckError as reason:
            skipped[name] = str(reason)
            continue
        findings += found
        passed += [] if found else [name]
    exponents = by_method | {f"chinchilla on {name}": a for name, a in by_count.items() if name != "params"}
    source = origin(runs)
    return Audit(
        tuple(findings), tuple(passed), skipped, exponents, len(finished.rows), source.columns, (*source.notes,)
    )


def _fitted(rows: pd.DataFrame, law: str = "chinchilla", **options: Any) -> Law | None:
    with suppress(TooFewRunsError):
        return fit(rows, law, resamples=0, **options) if len(rows) else None
    return None


def _needed(law: Law | None) -> Law:
    if law is None or law.n_runs < 8:
        raise CannotCheckError("there are too few runs to fit a law and test it")
    return law


def _exponent(law: Law) -> float:
    c = law.coefficients
    return c["a"] if "a" in c else c["beta"] / (c["alpha"] + c["beta"])


def _listed(exponents: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.3f}" for name, value in exponents.items())


def _outliers(law: Law) -> Iterator[Finding]:
    miss = np.log1p(law.residuals["error"]).abs().to_numpy()
    # The fit passes through about as many runs as it has coefficients, and those say nothing of the scatter.
    scatter = 1.4826 * np.median(np.sort(miss)[len(law.coefficients) :])
    if not (far := miss > max(5 * scatter, 0.01)).any():
        return
    effect = "Too few runs remain to fit without them."
    if rest := _fitted(law.runs[~far]):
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


def _structure(law: Law) -> Iterator[Finding]:
    """An F-test of whether a cubic in (ln N, ln D) explains the residuals; a quadratic where runs are few."""
    from scipy.special import fdtrc

    points = np.log(law.runs[["params", "tokens"]]).assign(miss=np.log1p(law.residuals["error"]))
    n, d, miss = (points.groupby(cells(law.runs)).mean() - points.mean()).to_numpy().T
    degree = 3 if len(miss) >= 20 else 2
    terms = np.column_stack([n**i * d**j for i in range(degree + 1) for j in range(degree + 1 - i)])
    solution, _, rank, _ = np.linalg.lstsq(terms, miss)
    if len(miss) < rank + 4:
        raise CannotCheckError("there are too few runs to see a pattern")
    explained, left = np.sum((terms @ solution) ** 2), np.sum((miss - terms @ solution) ** 2) + 1e-30
    chance = fdtrc(rank - 1, len(miss) - rank, explained / (rank - 1) / (left / (len(miss) - rank)))
    if chance < 0.01 and (size := np.sqrt(explained / len(miss))) > 0.001:
        largest = law.residuals.nlargest(max(law.n_runs // 10, 1), "flops")["error"].mean()
        yield Finding(
            "residuals",
            f"The Chinchilla law's errors follow a pattern in size and length, of {size:.2%}, which is "
            f"{explained / (explained + left):.0%} of their variance. On the largest runs it is off by {largest:+.2%}.",
            "Its bootstrap intervals understate the error. Predict with `forecast`, and compare --law coupled.",
        )


def _optimum(law: Law) -> Iterator[Finding]:
    tried, best = law.runs["tokens"] / law.runs["params"], law.allocate(law.runs["flops"].max())
    if not tried.min() <= (ratio := best.tokens / best.params) <= tried.max():
        yield Finding(
            "optimum",
            f"At the largest budget the law wants {ratio:.3g} tokens per parameter, and the runs have "
            f"{tried.min():.3g} to {tried.max():.3g}.",
            f"Add {'shorter runs of larger' if ratio < tried.min() else 'longer runs of smaller'} models.",
        )


def _by_method(law: Law) -> dict[str, float]:
    rows = law.runs
    laws = {"chinchilla": law, "coupled": _fitted(rows, "coupled")}
    if is_isoflop(rows, isoflop_minima(rows)):
        laws |= {f"isoflop ({method})": _fitted(rows, "isoflop", method=method) for method in ("akima", "parabola")}
    elif len(rows) >= 10 * (families(rows).max() + 1):  # loss curves, dense enough to have an envelope
        laws["envelope"] = _fitted(rows, "envelope")
    return {name: _exponent(found) for name, found in laws.items() if found}


def _by_count(law: Law) -> dict[str, float]:
    exponents = {"params": _exponent(law)}
    for name in law.runs.columns:
        if "param" in name.casefold() and name != "params" and not name.startswith("config."):
            with suppress(InputError):
                rows = usable(law.runs, [name]).rows
                ratio = rows[name] / rows["params"]  # rules out such columns as tokens per parameter
                if ratio.between(0.01, 100).all() and (other := _fitted(rows.assign(params=rows[name]))):
                    exponents[name] = _exponent(other)
    return exponents


def _disagreement(check: str, exponents: Mapping[str, float]) -> Iterator[Finding]:
    method = check == "method"
    if len(exponents) < 2:
        raise CannotCheckError(f"the table gives the exponent {'by one method' if method else 'for one count'} at most")
    if (spread := max(exponents.values()) - min(exponents.values())) > EXPONENT_TOLERANCE:
        yield Finding(
            check,
            f"The exponent of N* ∝ C^a changes with {'the method' if method else 'how parameters are counted'}: "
            f"{_listed(exponents)}. Over a hundredfold budget, that is a factor of {100**spread:.2g} in size.",
            "Quote the range, and add runs around the optimum at the largest budget."
            if method
            else "Say which count you use. Prefer the weights that multiply every token, the output head included.",
        )
