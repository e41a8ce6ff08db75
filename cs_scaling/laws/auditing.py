"""`audit`: the faults that make scaling studies wrong, and what to do about each."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import pandas as pd

from cs_scaling.laws import design_checks, law_checks
from cs_scaling.laws.display import as_html
from cs_scaling.laws.findings import CannotCheckError, Finding
from cs_scaling.laws.fitting import Law
from cs_scaling.laws.grouping import collinear
from cs_scaling.laws.screening import best_tuned, finished_runs
from cs_scaling.laws.tables.runs import Table, load_runs, origin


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
    best = best_tuned(finished).rows
    law = law_checks.fit_if_possible(best)
    by_method, by_count = {}, {}
    if law and not collinear(law.runs):
        by_method, by_count = law_checks.exponents_by_method(law), law_checks.exponents_by_count(law)
    checks = {  # generators, so none has run yet
        "failed_runs": design_checks.failed_runs(finished),
        "sizes": design_checks.sizes(best),
        "span": design_checks.span(best),
        "learning_rate": design_checks.learning_rate(finished.rows, best),
        "batch_size": design_checks.batch_size(finished.rows, best),
        "isoflop": design_checks.isoflop(best),
        "warmup": design_checks.warmup(best),
        "repeated_data": design_checks.repeated_data(best),
        "consistency": design_checks.consistency(finished.rows, best),
        "fit": _on_law(law_checks.goodness_of_fit, law),
        "outliers": _on_law(law_checks.outliers, law),
        "residuals": _on_law(law_checks.residuals, law),
        "optimum": _on_law(law_checks.optimum, law),
        "method": law_checks.disagreement("method", by_method),
        "parameter_count": law_checks.parameter_count(best, by_count),
    }
    findings, passed, skipped = [], [], {}
    for name, check in checks.items():
        try:
            if best.empty and name != "failed_runs":
                raise CannotCheckError("no run is usable")
            found = list(check)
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


def _on_law(check: Callable[[Law], Iterator[Finding]], law: Law | None) -> Iterator[Finding]:
    if law is None or law.n_runs < 8:
        raise CannotCheckError("there are too few runs to fit a law and test it")
    yield from check(law)
