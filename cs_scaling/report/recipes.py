"""The recipes that a report shows side by side, each under a short name."""

import pandas as pd

from cs_scaling.errors import InputError
from cs_scaling.laws.recipes import LABEL_COLUMNS, find_recipes
from cs_scaling.laws.tables.runs import column_name, split_runs

MAX_RECIPES = 8


def split_recipes(runs: pd.DataFrame, by: str | None) -> tuple[dict[str, pd.DataFrame], list[str]]:
    """Each recipe's rows by its name, and any warning. A table of one recipe gives it the name ""."""
    if by:
        if (count := runs[column_name(runs, by)].astype(str).nunique()) > MAX_RECIPES:
            raise InputError(f"--by {by}: {count:,} values, and a report holds {MAX_RECIPES}. Pick some with --where.")
        return {label or f"no {by}": rows for label, rows in split_runs(runs, by).items()}, []
    columns, groups = find_recipes(runs)
    names = [name.removeprefix("config.") for name in columns]
    if not columns:
        return {"": runs}, []
    if (count := groups.max() + 1) > MAX_RECIPES:
        return {"": runs}, [
            f"Runs of one size and length differ in {', '.join(names)}, which makes {count} recipes. That is too many "
            "to show apart, so one law is fitted to all. Choose among them with `cs-scaling report --where` or `--by`."
        ]
    parts = [runs[groups == group] for group in pd.unique(groups)]
    # A variant without a name is called by all its settings, as in `optimizer={kind: muon, ...}`, which is too long.
    named = "variant" in runs and not runs["variant"].astype(str).str.contains("=").any()
    if named and runs["variant"].nunique(dropna=False) == count:
        variants = [rows["variant"].dropna().unique() for rows in parts]
        if all(len(found) == 1 for found in variants) and len({found[0] for found in variants}) == count:
            return {found[0]: rows for found, rows in zip(variants, parts, strict=True)}, []
    return {_name(rows.iloc[0], columns): rows for rows in parts}, []


def _name(row: pd.Series, columns: list[str]) -> str:
    def part(column: str) -> str:
        value = "none" if pd.isna(row[column]) else row[column]
        if column.endswith(".kind") or column.casefold() in LABEL_COLUMNS:
            return str(value)
        short = column.rpartition(".")[2]
        unique = sum(other.endswith(f".{short}") for other in columns) == 1
        return f"{short if unique else column.removeprefix('config.')} = {value}"

    return ", ".join(map(part, columns))
