"""Which rows belong together: by size and length, by rate and batch, or by descent. A label is a number from 0."""

import numpy as np
import pandas as pd

RATE_TOLERANCE = 0.02


def levels(values: np.ndarray | pd.Series, tolerance: float) -> np.ndarray:
    """Number the distinct values from the smallest up, taking those within a relative tolerance as one."""
    position, distinct = pd.factorize(np.nan_to_num(np.asarray(values, dtype=float), posinf=1e300), sort=True)
    ends = distinct.searchsorted(distinct + np.abs(distinct) * tolerance, "right")
    is_first, index = np.zeros(len(distinct), bool), 0
    while index < len(distinct):
        is_first[index], index = True, ends[index]
    return (is_first.cumsum() - 1)[position]


def count_levels(values: np.ndarray | pd.Series, tolerance: float = 0.01) -> int:
    return int(levels(values, tolerance).max(initial=-1)) + 1


def joint_groups(*labels: np.ndarray) -> np.ndarray:
    """One label for each distinct combination of labels."""
    combined = np.zeros(len(labels[0]), int)
    for label in labels:
        combined = pd.factorize(combined * (label.max(initial=0) + 1) + label, sort=True)[0]
    return combined


def size_length_groups(rows: pd.DataFrame) -> np.ndarray:
    """A label for each (N, D). Tokens get the wider tolerance, since they are rounded to whole batches."""
    return joint_groups(levels(rows["params"], 0.001), levels(rows["tokens"], 0.01))


def experts_of(rows: pd.DataFrame) -> np.ndarray:
    """Each run's number of experts, which is 1 in a dense one."""
    return rows["experts"].fillna(1).to_numpy(dtype=float) if "experts" in rows else np.ones(len(rows))


def varies_experts(rows: pd.DataFrame) -> bool:
    return len(np.unique(experts_of(rows))) > 1


def tuning_groups(rows: pd.DataFrame) -> np.ndarray:
    """A label for the runs that compete to be best: one (N, D), one number of experts, and one number of epochs."""
    labels = [size_length_groups(rows)]
    if "unique_tokens" in rows:
        labels.append(levels(np.fmax(rows["tokens"] / rows["unique_tokens"], 1), RATE_TOLERANCE))
    if "experts" in rows:
        labels.append(levels(experts_of(rows), 0))
    return joint_groups(*labels)


def related_groups(rows: pd.DataFrame) -> np.ndarray:
    """A label for each set of related rows: the branches of one trunk, or the checkpoints of one run."""
    labels = np.arange(len(rows))
    for name in ("run", "run_id", "trunk_id"):
        if name in rows:
            codes = pd.factorize(rows[name])[0]
            if name == "run" and "params" in rows:  # one name given to several sizes is not one run
                codes = np.where(codes < 0, -1, joint_groups(codes + 1, levels(rows["params"], 0.001)))
            if len(pd.unique(codes[codes >= 0])) < (codes >= 0).sum():
                labels = np.where(codes < 0, labels, labels.max(initial=0) + 1 + codes)
    return pd.factorize(labels)[0]


def run_groups(rows: pd.DataFrame) -> np.ndarray:
    """A label for each run's checkpoints. The branches of a trunk are separate runs."""
    return related_groups(rows.drop(columns="trunk_id", errors="ignore"))


def batch_column(rows: pd.DataFrame) -> str | None:
    return next((name for name in ("batch_tokens", "batch_size") if name in rows and rows[name].notna().any()), None)


def replicate_groups(rows: pd.DataFrame) -> np.ndarray:
    """A label for each (N, D, rates, batch size); its rows are replicates. An optimizer may have several rates."""
    rates = [name for name in rows.columns if name.endswith("peak_value") and rows[name].dtype.kind in "iuf"]
    tuned = [name for name in ("lr", *rates, batch_column(rows)) if name in rows]
    return joint_groups(tuning_groups(rows), *(levels(rows[name], RATE_TOLERANCE) for name in tuned))


def above_best(rows: pd.DataFrame, averaged: np.ndarray, rivals: np.ndarray, tolerance: float = 0.0) -> pd.Series:
    """Whether each row's loss, averaged by the first label, exceeds the lowest such mean under the second."""
    mean = rows["loss"].groupby(averaged).transform("mean")
    return mean > mean.groupby(rivals).transform("min") * (1 + tolerance)


def outperformed(rows: pd.DataFrame) -> np.ndarray:
    """The runs at whose size and length another rate or batch size has a lower mean loss."""
    return above_best(rows, replicate_groups(rows), tuning_groups(rows)).to_numpy()


def collinear(rows: pd.DataFrame) -> bool:
    """Whether D is one power of N throughout, as at a fixed number of tokens per parameter or a single budget."""
    logs = np.log(rows[["params", "tokens"]].to_numpy(dtype=float))
    return bool(np.ptp(logs, axis=0).min() > 0 and abs(np.corrcoef(logs.T)[0, 1]) > 0.998)
