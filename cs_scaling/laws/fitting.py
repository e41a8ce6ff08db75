"""`fit`: one named law, with intervals."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from cs_scaling.errors import InputError, did_you_mean
from cs_scaling.laws.bootstrap import MIN_UNITS, check_resampling, resample
from cs_scaling.laws.forms import make_form
from cs_scaling.laws.forms.base import Estimate, Formula, TooFewRunsError
from cs_scaling.laws.forms.surfaces import Surface
from cs_scaling.laws.grouping import in_step
from cs_scaling.laws.law import Law
from cs_scaling.laws.screening import Selection, list_rows, seem_diverged
from cs_scaling.laws.solver import OBJECTIVES
from cs_scaling.laws.tables.runs import Table, load_runs, origin

POOR_FIT = 0.03
"""The mean error past which a law does not describe its runs."""


def fit(
    table: Table,
    law: str | Callable[..., Any] = "chinchilla",
    *,
    objective: str | None = None,
    resamples: int | None = None,
    seed: int = 0,
    columns: Mapping[str, str] | None = None,
    where: str | None = None,
    **options: Any,
) -> Law:
    """Fit a law, given by name or as a function, to anything that `load_runs` reads.

    `objective` is `huber` (on the log of the loss; the default for most laws), `squares` or `log_squares`.
    `resamples` is the size of the bootstrap, 1,000 for most laws; 0 skips it. `options` are the law's own, such as
    `x` and `y` for `power`, `method` for `isoflop`, or `fixed={"E": 0}`.
    """
    form = make_form(law, options)
    objective = objective or form.default_objective
    if objective not in OBJECTIVES:
        raise InputError(f"There is no objective {objective!r}. {did_you_mean(objective, OBJECTIVES)}")
    resamples = form.default_resamples if resamples is None else resamples
    check_resampling(resamples, seed)
    runs = load_runs(table, columns=columns, where=where)
    form = form.bind(runs)
    selection = form.select(runs)
    rows = selection.rows
    with explaining_exclusions(selection):
        form.check(rows)
    estimate = form.estimate(rows, OBJECTIVES[objective], np.ones(len(rows)))
    draws = resample(estimate, form.units(rows), resamples, seed)
    used = origin(runs).columns
    fitted = Law(form, estimate.coefficients, estimate.objective, objective, rows, selection.excluded, (), used, draws)
    return replace(fitted, warnings=(*selection.warnings, *_doubts(fitted, estimate, resamples)))


@contextmanager
def explaining_exclusions(selection: Selection) -> Iterator[None]:
    """Make a refusal for too few runs also say which rows were left out."""
    try:
        yield
    except TooFewRunsError as error:
        if not selection.excluded:
            raise
        raise TooFewRunsError(f"{str(error).removesuffix('.')}. Rows left out: {selection.reasons(3)}.") from None


def poor_fit(what: str, mean_error: float) -> Iterator[str]:
    """A warning, if a law of the loss misses the very runs that it was fitted to."""
    if mean_error > POOR_FIT:
        yield (
            f"Poor fit: {what} misses the runs that it was fitted to by {mean_error:.1%} on average, where a sound "
            "ladder gives about 1%. Do not rely on what it predicts. Look for runs that are badly tuned, far too "
            "short, repeating their data, or already at the lowest loss that the task allows."
        )


def _doubts(law: Law, estimate: Estimate, resamples: int) -> Iterator[str]:
    if law.form.output == "loss":
        yield from poor_fit(f"the {law.name} law", law.mean_error)
    if not estimate.converged:
        yield "The solver was still creeping when it stopped: these runs barely determine the coefficients."
    for name in estimate.at_bounds:
        yield f"{name} ended at a limit of its range ({law.coefficients[name]:.3g}), so these runs do not determine it."
    if resamples and law.draws.units < MIN_UNITS:
        yield f"There are no intervals: they need {MIN_UNITS} independent runs, and the table has {law.draws.units}."
    elif resamples and law.draws.units < 8:
        yield f"The intervals are rough: they rest on {law.draws.units} independent runs, trunks or budgets."
    if isinstance(law.form, Formula) and law.n_runs <= law.form.free + 1:
        yield f"{law.n_runs} runs for {law.form.free} coefficients: a close fit says nothing about the law. Add runs."
    if isinstance(law.form, Surface):
        if in_step(law.runs):
            yield (
                "Tokens follow from size in these runs, so the effects of the two cannot be told apart, and "
                "allocations are guesses. Train some sizes for 4 times more and 4 times fewer tokens."
            )
        if (diverged := seem_diverged(law.runs)).any():
            yield (
                f"The loss in {list_rows(law.runs.index[diverged] + 1)} is far above that of smaller runs. "
                "If those runs failed, leave them out with --where."
            )
