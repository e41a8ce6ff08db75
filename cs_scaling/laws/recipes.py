"""Telling apart the recipes in one table, since a single law through two optimizers describes neither."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from cs_scaling.laws.grouping import (
    joint_groups,
    levels,
    outperformed,
    related_groups,
    replicate_groups,
    size_length_groups,
)
from cs_scaling.laws.tables.columns import NUMERIC
from cs_scaling.laws.tables.runs import is_sweep, origin
from cs_scaling.laws.tables.values import as_label

LABEL_COLUMNS = ("group", "data", "dataset", "optimizer", "recipe", "study", "schedule", "scheduler", "router")
"""The columns in which an outside table names its recipes."""
_OUTSIDE_SETTING = re.compile(r"weight.?decay|wd|(adam.?)?beta.?[12]|momentum|dropout|seq.?len(gth)?|warmup.*")
"""Of an outside table's other columns, those that are surely settings, and no measurements."""
_NOT_A_RECIPE = re.compile(
    r"config\.(\w*seed|tokens|steps|batch_size|batch_tokens|eval_tokens|.*peak_value|.*unique_tokens"
    r"|model\.(hidden_size|num_hidden_layers|intermediate_size|long_window_layers))"
)
"""What a ladder varies by design: size, length, tuning and seed."""
REPLICATE = re.compile(r"seed|repl|repeat|trial", re.IGNORECASE)
_NO_CAUSE = re.compile(rf"{REPLICATE.pattern}|loss|per.?sec|^(run|run_id|trunk_id|status)$", re.IGNORECASE)
"""Columns that may go with the loss, but only name a run or measure it."""
_MEASURED_OR_SHAPE = re.compile(
    r"acc(?!um)|ppl|perplex|bpb|bits.?per|nats|nll|entropy|score|error|reward|metric|grad.?norm|outlier|diverged|spike"
    r"|mfu|flop|throughput|speed|time|second|hour|memory|cost|(?<!up)date|index|unnamed|node|gpu"
    r"|(param|width|depth|layer|head|hidden|dim|d.?model|d.?ff)(?!.*drop)"
    r"|^rank$|^(summary|train)[./]|(^|[\W_])(id|f1|em|bleu|eval|val|test)([\W_]|$)",
    re.IGNORECASE,
)
"""Numbers that go with the loss in a sound ladder: what is measured of a run, and the shape that gives its size."""
_MOST_VALUES = 12
_LEAST_UNEXPLAINED = 0.2
"""The share of a setting's variance that size and length must leave. They explain nearly all of a measurement's."""
_LEAST_GAP = 0.005
_MAX_P_VALUE = 0.001


def find_recipes(runs: pd.DataFrame) -> tuple[list[str], np.ndarray]:
    """The fewest columns that account for runs of one size, length and tuning differing, and each row's recipe."""
    is_label = {name: runs[name].dtype.kind in "Ob" for name in runs.columns if _is_setting(name)}

    def precedence(name: str) -> tuple[bool, bool, bool, int]:
        """A kind comes before all that follows from it, and a config's field before a column made from it."""
        return not _is_a_kind(name), not is_label[name], not name.startswith("config."), name.count(".")

    # A switch such as QK norm adds a few parameters, so a label may differ between runs of nearly one size.
    nearly_alike = joint_groups(levels(runs["params"], 0.05), levels(runs["tokens"], 0.05))
    alike = replicate_groups(runs)
    columns, recipes = [], np.zeros(len(runs), int)
    for name in sorted(is_label, key=precedence):
        values = pd.factorize(runs[name], use_na_sentinel=False)[0]
        if not values.any():
            continue
        # Another kind or other data is another recipe at any size. Any other setting may simply follow size.
        names_one = name.startswith("config.data.") or name.casefold() in ("dataset", "optimizer")
        at_any_size = _is_a_kind(name) or (is_label[name] and names_one)
        if is_label[name] and values.max() + 1 == len(runs) and not (at_any_size or is_sweep(runs)):
            continue  # a name for each run, such as its output folder
        peers = recipes if at_any_size else joint_groups(recipes, nearly_alike if is_label[name] else alike)
        if joint_groups(peers, values).max() > joint_groups(peers).max():
            columns.append(name)
            recipes = joint_groups(recipes, values)
    return columns, recipes


def _is_a_kind(column: str) -> bool:
    return column.endswith(".kind") or column == "experts"


def mixed_recipes(rows: pd.DataFrame, fitted: Collection[str] = ()) -> str | None:
    """A warning where the runs differ in more than size, length, rate, batch, seed and the `fitted` columns."""
    if columns := [name for name in find_recipes(rows)[0] if name not in fitted]:
        names = ", ".join(name.removeprefix("config.") for name in columns)
        return (
            f"The runs differ in {names}, and are fitted together as if that made no difference. "
            f"{_how_to_separate(rows[columns[0]])}"
        )
    if (
        len(rows)
        and not (is_sweep(rows) or "experts" in fitted)
        and (found := _unnamed_setting(rows[~outperformed(rows)]))
    ):
        name, gap = found
        return (
            f"Beyond size and length, the loss differs by {gap:.1%} with {name.removeprefix('config.')}. If that is a "
            f"setting, these are different recipes, and are fitted as one. {_how_to_separate(rows[name])}"
        )
    return None


def _how_to_separate(column: pd.Series) -> str:
    name, value = str(column.name).removeprefix("config."), as_label(column.value_counts().index[0])
    by, left = (name, name) if re.fullmatch(r"[\w./-]+", name) else (f'"{name}"', f"'{name}'")
    if column.dtype.kind in "iuf" and column.nunique() > _MOST_VALUES:
        return f'Keep a narrow range, as with --where "{left} >= {column.quantile(0.75):.4g}", or give the law a term.'
    right = f"'{value}'" if column.dtype.kind == "O" else value
    return f'Keep one value, as with --where "{left} == {right}", or take each alone with --by {by}.'


def _unnamed_setting(rows: pd.DataFrame) -> tuple[str, float] | None:
    """The column that most surely moves the loss beyond size and length, and the gap between its best and worst value.

    What a quadratic in (ln N, ln D) leaves of ln(loss) is put to an F-test, in which related rows count once: between
    the values of a column that has few, each in several runs, and along those of any other column of numbers.
    """
    in_use = {*NUMERIC, *origin(rows).columns.values()}
    names = [
        name for name in rows.columns if not (name in in_use or _NO_CAUSE.search(name) or _NOT_A_RECIPE.fullmatch(name))
    ]
    if not names:
        return None
    n, d, loss = np.log(rows[["params", "tokens", "loss"]].to_numpy(dtype=float)).T
    n, d = n - n.mean(), d - d.mean()
    terms = np.column_stack([n**0, n, d, n * n, n * d, d * d])
    residuals = pd.Series(_unexplained(terms, loss))
    pair, related, found, trends = size_length_groups(rows), related_groups(rows), [], []
    for name, column in rows[names].items():
        values = pd.factorize(column, use_na_sentinel=False)[0]
        if not values.any():
            continue
        # A number such as the depth, or a label such as "large", may only say where in the ladder a run lies.
        differs_in_a_pair = joint_groups(pair, values).max() > pair.max()
        is_label = column.dtype.kind in "Ob"
        most = len(rows) // 3 if is_label and differs_in_a_pair else min(_MOST_VALUES, len(rows) // 3)
        if values.max() < most and (
            differs_in_a_pair or (is_label and all(_overlap(values, axis) for axis in (n, d, n + d, d - n)))
        ):
            found.append((*_effect(residuals.groupby([values, related]).mean()), name))
        elif column.dtype.kind in "iuf" and not _MEASURED_OR_SHAPE.search(name):
            trends.append((*_trend(column.to_numpy(dtype=float, na_value=np.nan), terms, loss, related), name))
    found += [(p_value * len(trends), gap, name) for p_value, gap, name in trends]  # of many, one would pass by chance
    sure = [(p_value, name, gap) for p_value, gap, name in found if p_value < _MAX_P_VALUE and gap > _LEAST_GAP]
    return min(sure)[1:] if sure else None


def _unexplained(terms: np.ndarray, values: np.ndarray) -> np.ndarray:
    return values - terms @ np.linalg.lstsq(terms, values)[0]


def _trend(values: np.ndarray, terms: np.ndarray, loss: np.ndarray, related: np.ndarray) -> tuple[float, float]:
    """The p-value of a parabola in these values adding nothing to the terms, and the widest gap along it."""
    from scipy.special import fdtrc

    known = np.abs(values) < 1e100
    values, terms, loss, related = values[known], terms[known], loss[known], related[known]
    if (within := len(np.unique(related)) - terms.shape[1] - 2) < 3 or not np.ptp(values):
        return 1.0, 0.0
    x = np.log(values) if values.min() > 0 else values
    if not x.std() or _unexplained(terms, x := (x - x.mean()) / x.std()).var() < _LEAST_UNEXPLAINED:
        return 1.0, 0.0
    parabola = np.column_stack([x, x * x])
    means = pd.DataFrame(_unexplained(terms, np.column_stack([loss, parabola]))).groupby(related).mean().to_numpy()
    weights = np.linalg.lstsq(means[:, 1:], means[:, 0], rcond=1e-8)[0]
    explained = means[:, 1:] @ weights
    left = ((means[:, 0] - explained) ** 2).sum() + 1e-30
    return fdtrc(2, within, (explained**2).sum() / 2 * within / left), np.expm1(np.ptp(parabola @ weights))


def _overlap(values: np.ndarray, axis: np.ndarray) -> bool:
    """Whether two of the values have runs on the same stretch of this axis."""
    ends = pd.Series(axis).groupby(values).agg(["min", "max"]).sort_values("min").to_numpy()
    return bool((ends[1:, 0] < ends[:-1, 1] + 0.01).any())


def _effect(residuals: pd.Series) -> tuple[float, float]:
    """For residuals indexed by value and run: the p-value of the values' means being equal, and the widest gap."""
    from scipy.special import fdtrc

    means = residuals.groupby(level=0).transform("mean")
    between = means.index.levshape[0] - 1
    within = len(residuals) - between - 1
    explained, left = ((means - residuals.mean()) ** 2).sum(), ((residuals - means) ** 2).sum() + 1e-30
    return fdtrc(between, within, explained / between * within / left), np.expm1(means.max() - means.min())


def _is_setting(column: str) -> bool:
    if column.startswith("config."):
        return not _NOT_A_RECIPE.fullmatch(column)
    return column.casefold() in (*LABEL_COLUMNS, "experts") or bool(_OUTSIDE_SETTING.fullmatch(column.casefold()))
