"""Telling apart the recipes in one table, since a single law through two optimizers describes neither."""

import re

import numpy as np
import pandas as pd

from cs_scaling.errors import InputError
from cs_scaling.laws.screening import RECIPE_COLUMNS, combine, levels, settings
from cs_scaling.laws.tables.runs import column_name, split_runs

MAX_RECIPES = 8
_NOT_A_RECIPE = re.compile(
    r"config\.(seed|tokens|steps|batch_size|batch_tokens|eval_tokens|.*peak_value|.*unique_tokens"
    r"|model\.(hidden_size|num_hidden_layers|intermediate_size|long_window_layers))"
)


def split_recipes(runs: pd.DataFrame, by: str | None) -> tuple[dict[str, pd.DataFrame], list[str]]:
    """Each recipe's rows by its name, and any warning. A table of one recipe gives it the name ""."""
    if by:
        if (count := runs[column_name(runs, by)].astype(str).nunique()) > MAX_RECIPES:
            raise InputError(f"--by {by}: {count:,} values, and a report holds {MAX_RECIPES}. Pick some with --where.")
        return {label or f"no {by}": rows for label, rows in split_runs(runs, by).items()}, []
    columns, groups = _differences(runs)
    names = [name.removeprefix("config.") for name in columns]
    if not columns:
        return {"": runs}, []
    if (count := groups.max() + 1) > MAX_RECIPES:
        return {"": runs}, [
            f"Runs of one size and length differ in {', '.join(names)}, which makes {count} recipes. That is too many "
            "to show apart, so one law is fitted to all. Choose among them with `cs-scaling report --where` or `--by`."
        ]
    parts = [runs[groups == group] for group in pd.unique(groups)]
    if "variant" in runs and runs["variant"].nunique(dropna=False) == count:
        variants = [rows["variant"].dropna().unique() for rows in parts]
        if all(len(found) == 1 for found in variants) and len({found[0] for found in variants}) == count:
            return {found[0]: rows for found, rows in zip(variants, parts, strict=True)}, []
    return {_name(rows.iloc[0], columns): rows for rows in parts}, []


def _differences(runs: pd.DataFrame) -> tuple[list[str], np.ndarray]:
    """The fewest columns that account for runs of one size, length and tuning differing, and each row's recipe."""
    candidates = [
        name
        for name in runs.columns
        if (name.startswith("config.") and not _NOT_A_RECIPE.fullmatch(name)) or name.casefold() in RECIPE_COLUMNS
    ]
    is_label = {name: runs[name].dtype.kind in "Ob" for name in candidates}
    # A switch such as QK norm adds a few parameters, so a label may differ between runs of nearly one size.
    nearby, exact = combine(levels(runs["params"], 0.05), levels(runs["tokens"], 0.05)), settings(runs)
    columns, groups = [], np.zeros(len(runs), int)
    for name in sorted(candidates, key=lambda name: (not name.endswith(".kind"), not is_label[name], name.count("."))):
        codes = pd.factorize(runs[name], use_na_sentinel=False)[0]
        if not codes.any():
            continue
        always = name.endswith(".kind") or (is_label[name] and name.startswith("config.data."))
        within = groups if always else combine(groups, nearby if is_label[name] else exact)
        if combine(within, codes).max() > combine(within).max():
            columns.append(name)
            groups = combine(groups, codes)
    return columns, groups


def _name(row: pd.Series, columns: list[str]) -> str:
    def part(column: str) -> str:
        value = "none" if pd.isna(row[column]) else row[column]
        if column.endswith(".kind") or column.casefold() in RECIPE_COLUMNS:
            return str(value)
        short = column.rpartition(".")[2]
        unique = sum(other.endswith(f".{short}") for other in columns) == 1
        return f"{short if unique else column.removeprefix('config.')} = {value}"

    return ", ".join(map(part, columns))
