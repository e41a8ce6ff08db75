"""A table of runs on different data mixtures: its columns `weight.SOURCE`, and which rows share a mixture."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from cs_scaling.errors import InputError, did_you_mean
from cs_scaling.io.decimals import to_numbers
from cs_scaling.laws.grouping import joint_groups, levels
from cs_scaling.laws.screening import list_rows
from cs_scaling.laws.tables.runs import origin

WEIGHT = "weight."
MAX_SOURCES = 200


def weight_columns(runs: pd.DataFrame) -> dict[str, str]:
    """Each source's column, by the source's name."""
    return {name[len(WEIGHT) :].strip(): name for name in runs.columns if name.casefold().startswith(WEIGHT)}


def weights_of(runs: pd.DataFrame, sources: Sequence[str] | None = None) -> pd.DataFrame:
    """By source, adding up to 1 in each row, whether given as shares, percents or tokens. A blank is 0."""
    columns, place = weight_columns(runs), origin(runs).source
    if not (2 if sources is None else 1) <= len(columns) <= MAX_SOURCES:
        raise InputError(
            f"{place}: mixtures need a column for each of 2 to {MAX_SOURCES} sources, named as weight.web and "
            f"weight.code are, and the table has {len(columns)}."
        )
    for name in columns if sources else ():
        if name not in (sources or ()):
            raise InputError(f"{place}: no run has the source {name!r}. {did_you_mean(name, sources or ())}")
    weights = pd.DataFrame(0.0, runs.index, list(sources or columns))
    for name, column in columns.items():
        given = runs[column].notna()
        weights.loc[given, name] = to_numbers(runs.loc[given, column], f"{place}, column {column!r}")
        if len(bad := runs.index[~weights[name].between(0, 1e30)]):
            raise InputError(f"{place}, {list_rows(bad + 1)}: {column} must be a number from 0 up.")
    if len(empty := runs.index[weights.sum(axis=1) == 0]):
        raise InputError(f"{place}, {list_rows(empty + 1)}: every weight is 0 or blank.")
    return weights.div(weights.sum(axis=1), axis="index")


def mixture_groups(weights: pd.DataFrame) -> np.ndarray:
    return np.unique(weights.round(6).to_numpy(), axis=0, return_inverse=True)[1].ravel()


def scale_groups(runs: pd.DataFrame) -> np.ndarray:
    """A label for each size and length, of those two that the table has. A larger one has a higher label."""
    labels = (levels(runs[name], tolerance) for name, tolerance in (("params", 0.01), ("tokens", 0.07)) if name in runs)
    return joint_groups(np.zeros(len(runs), int), *labels)


def commonest(groups: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Marks the group in which the other label has most values; of equals, the one with the highest label."""
    return groups == pd.Series(others).groupby(groups).nunique()[::-1].idxmax()


def ladder_rows(runs: pd.DataFrame) -> np.ndarray:
    """Marks the runs of the mixture that was trained at most sizes and lengths."""
    return commonest(mixture_groups(weights_of(runs)), scale_groups(runs))


def varies_mixture(runs: pd.DataFrame) -> bool:
    """Whether more mixtures were tried than there are sources, so that they are a study of their own."""
    columns = list(weight_columns(runs).values())
    return 1 < len(columns) < len(runs[columns].drop_duplicates()) and runs[columns].notna().any(axis=1).all()


def usual_targets(runs: pd.DataFrame) -> list[str]:
    """The headline loss if all runs share its validation data, and otherwise all the validation sets alike."""
    if "loss" in runs and not ("loss.mixture" in runs and runs["loss"].equals(runs["loss.mixture"])):
        return ["loss"]
    return [name for name in runs.columns if name.startswith("loss.") and name != "loss.mixture"]
