"""The runs or budgets that a forecast is asked about."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from cs_scaling.errors import InputError, did_you_mean
from cs_scaling.laws.allocation import FlopCount
from cs_scaling.laws.grouping import count_levels, varies_experts
from cs_scaling.laws.screening import list_rows
from cs_scaling.laws.tables.runs import (
    DERIVED,
    Table,
    at_one_length,
    gives_lengths,
    load_sizes,
    origin,
    require,
    split_runs,
)


def load_targets(at: Table, columns: Mapping[str, str] | None = None, length: float | None = None) -> pd.DataFrame:
    """A table with two of params, tokens and flops in every row, or with flops alone. `length` is the default one."""
    targets = load_sizes(at, columns or {})
    if length and not gives_lengths(targets):
        targets = targets.assign(tokens=length)
    if "experts" in targets and len(bad := targets.index[~targets["experts"].between(1, 1e9)]):
        raise InputError(f"{origin(targets).source}, {list_rows(bad + 1)}: experts must be 1 or more.")
    present = [name for name in DERIVED if name in targets]
    if len(present) < 2 and present != ["flops"]:
        require(targets, ["params", "tokens"])
    enough = targets[present].notna().sum(axis=1) >= 2
    for name in reversed(present):
        sound = targets[name].between(1e-60, 1e60) | (targets[name].isna() & enough)
        if len(bad := targets.index[~sound]):
            raise InputError(
                f"{origin(targets).source}, {list_rows(bad + 1)}: {name} is not a positive number. "
                "Each run to predict needs two of params, tokens and flops."
            )
    return targets


def only_length(runs: pd.DataFrame) -> float | None:
    """In a study of experts, the length that all runs have, and that a target therefore need not give."""
    runs = at_one_length(runs)
    is_one = varies_experts(runs) and "tokens" in runs and count_levels(runs["tokens"].dropna()) == 1
    return float(runs["tokens"].max()) if is_one else None


def are_budgets(targets: pd.DataFrame) -> bool:
    """Whether the targets give compute alone, and so ask for the best run."""
    return "params" not in targets and "tokens" not in targets


def targets_by_group(targets: pd.DataFrame, runs: pd.DataFrame, by: str) -> dict[str, pd.DataFrame]:
    """The targets of each group of runs that has any. Targets without the column `by` go to every group."""
    known = split_runs(runs, by)
    try:
        wanted = split_runs(targets, by)
    except InputError:
        return dict.fromkeys(known, targets)
    for label in wanted:
        if label not in known:
            raise InputError(f"--at asks about {by} {label!r}, and no run has that. {did_you_mean(label, known)}")
    return wanted


def target_sizes(targets: pd.DataFrame, count: FlopCount) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Params, tokens and flops. The one that was not given follows from the fitted table's count, not from 6·N·D."""
    params, tokens, flops = targets.reindex(columns=["params", "tokens", "flops"]).to_numpy(dtype=float).T
    params = np.where(np.isnan(params), count.params_for(flops / tokens), params)
    tokens = np.where(np.isnan(tokens), flops / count.per_token(params), tokens)
    return params, tokens, np.where(np.isnan(flops), count.per_token(params) * tokens, flops)
