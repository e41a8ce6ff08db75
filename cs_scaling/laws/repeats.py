"""What repeated data is worth, by Muennighoff et al. 2023, "Scaling data-constrained language models"."""

import numpy as np
import pandas as pd

from cs_scaling.laws.tables.runs import is_sweep

REPEAT_DECAY = 15.39
"""The paper's R*: the number of repeats over which their worth falls by a factor of e."""


def worth(total: np.ndarray, unique: np.ndarray, decay: np.ndarray | float) -> np.ndarray:
    """U + U·R*·(1 − exp(−R/R*)), where R = total/U − 1 counts the repeats."""
    return unique * (1 - decay * np.expm1((1 - total / unique) / decay))


def effective_tokens(tokens: np.ndarray, unique: np.ndarray | float) -> np.ndarray:
    """The fresh tokens that would do as much. Within one epoch, or where `unique` is NaN, that is `tokens`."""
    with np.errstate(invalid="ignore"):
        return np.where(tokens > unique, worth(tokens, np.fmin(unique, tokens), REPEAT_DECAY), tokens)


def data_sizes(runs: pd.DataFrame) -> np.ndarray:
    """Each run's unique tokens, or NaN. Where unique_tokens equals tokens throughout, only a sweep's epochs tell."""
    sizes = pd.Series(np.nan, runs.index)
    if "unique_tokens" in runs and (runs["unique_tokens"].fillna(runs["tokens"]) != runs["tokens"]).any():
        sizes = runs["unique_tokens"]
    elif is_sweep(runs) and "epochs" in runs:
        sizes = runs["tokens"] / pd.to_numeric(runs["epochs"], errors="coerce")
        # A mixture's epochs are those of its most repeated source, and the run may have met more tokens than that.
        sizes = sizes.clip(lower=runs.get("unique_tokens"))
    return sizes.where(sizes > 0).to_numpy(dtype=float)


def available_tokens(runs: pd.DataFrame) -> float:
    """The most unique tokens that any run had, or infinity where the table does not tell."""
    sizes = data_sizes(runs)
    return np.inf if np.isnan(sizes).all() else float(np.nanmax(sizes))


def as_fresh(runs: pd.DataFrame) -> pd.DataFrame:
    """The runs with their effective tokens, and the FLOPs that those would take."""
    tokens = runs["tokens"].to_numpy()
    effective = effective_tokens(tokens, data_sizes(runs))
    return runs.assign(tokens=effective, flops=runs["flops"] * (effective / tokens))
