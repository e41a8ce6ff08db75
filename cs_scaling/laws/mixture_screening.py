"""Which runs a mixing law is fitted to, and why the others are left out."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from cs_scaling.laws.forms.mixing import Mixing
from cs_scaling.laws.grouping import RATE_TOLERANCE, batch_column, joint_groups, levels, run_groups
from cs_scaling.laws.mixture_table import commonest, mixture_groups, scale_groups, weights_of
from cs_scaling.laws.recipes import find_recipes
from cs_scaling.laws.screening import Selection, list_rows
from cs_scaling.laws.solver import OBJECTIVES

_DIVERGED = 1.5
"""A run whose every loss is this many times what the others predict."""


def small_runs(finished: Selection, targets: Sequence[str]) -> Selection:
    """Those of the size, length, rate and batch at which most mixtures were tried."""
    selection = finished
    if "tokens" in (rows := selection.rows):
        ends = rows["tokens"].groupby([run_groups(rows), mixture_groups(weights_of(rows))]).transform("max")
        selection = selection.without(rows["tokens"] < ends, "it is an earlier checkpoint of its run")
    mixtures = mixture_groups(weights_of(rows := selection.rows))
    selection = selection.without(~commonest(scale_groups(rows), mixtures), "most mixtures have another size or length")
    mixtures = mixture_groups(weights_of(rows := selection.rows))
    tuned = [levels(rows[name], RATE_TOLERANCE) for name in ("lr", batch_column(rows)) if name in rows]
    tuning = joint_groups(np.zeros(len(rows), int), *tuned)
    by_loss = (-rows[targets[0]].groupby(tuning).transform("mean")).rank(method="dense").to_numpy()
    selection = selection.without(~commonest(by_loss, mixtures), "most mixtures have another rate or batch size")
    return _without_diverged(selection.warn(_other_settings(selection.rows)), targets)


def _other_settings(rows: pd.DataFrame) -> str | None:
    others = rows.drop(columns=rows.filter(regex=r"^config\.data\.sources").columns).assign(params=1.0, tokens=1.0)
    if names := [name.removeprefix("config.") for name in find_recipes(others)[0]]:
        return (
            f"The runs also differ in {', '.join(names)}, which is taken for the mixtures' effect. Choose with --where."
        )
    return None


def _without_diverged(selection: Selection, targets: Sequence[str]) -> Selection:
    weights, rows = weights_of(selection.rows), selection.rows
    form, diverged = Mixing(sources=tuple(weights.columns), y=" "), np.ones(len(rows), bool)
    for column in targets:
        found = form.estimate(weights.assign(**{form.y: rows[column]}), OBJECTIVES["huber"], np.ones(len(rows)))
        diverged &= rows[column].to_numpy() > _DIVERGED * form.evaluate(found.coefficients, form.features(weights))
    if not diverged.any():
        return selection
    selection = selection.without(
        diverged, "its loss is far above that of like mixtures, so the run seems to have failed"
    )
    return selection.warn(
        f"The loss in {list_rows(rows.index[diverged] + 1)} is far above the others', and is left out."
    )
