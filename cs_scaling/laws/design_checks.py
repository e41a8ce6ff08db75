"""The audit's checks of the runs themselves: their span, tuning and consistency. None needs a law."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from cs_scaling.io.units import counted, format_count
from cs_scaling.laws.findings import CannotCheckError, Finding, row_numbers
from cs_scaling.laws.forms.frontiers import is_isoflop, isoflop_minima
from cs_scaling.laws.grouping import (
    RATE_TOLERANCE,
    batch_column,
    collinear,
    count_levels,
    levels,
    replicate_groups,
    size_length_groups,
)
from cs_scaling.laws.recipes import mixed_recipes
from cs_scaling.laws.screening import Selection, flops_mismatch, missing_units, repeated_losses
from cs_scaling.laws.tables.runs import is_sweep, origin

RECIPE_TOLERANCE = 0.01


def failed_runs(finished: Selection) -> Iterator[Finding]:
    no_runs = dict(origin(finished.rows).skipped)
    if excluded := [exclusion for exclusion in finished.excluded if exclusion.row not in no_runs]:
        yield Finding(
            "failed_runs",
            f"Rows left out: {finished.reasons()}.",
            "Finish or rerun them. If the largest runs are the ones that fail, lower their rate.",
            tuple(exclusion.row for exclusion in excluded),
        )


def sizes(best: pd.DataFrame) -> Iterator[Finding]:
    if (count := count_levels(best["params"])) < 5:
        yield Finding(
            "sizes",
            f"The table has {counted(count, 'model size')}. It takes 3 to fit a curve, and 5 to test it.",
            f"Add {5 - count} more, each half or twice its neighbour. Small ones cost little.",
        )


def span(best: pd.DataFrame) -> Iterator[Finding]:
    for name in ("params", "tokens"):
        low, high = best[name].min(), best[name].max()
        if high < 7.5 * low:  # three doublings, less rounding to whole batches
            yield Finding(
                "span",
                f"{name} spans only a factor of {high / low:.2g}, so its exponent and the floor trade off freely.",
                f"Widen it to 10 or more: add runs at {format_count(high / 10)} or {format_count(low * 10)} {name}.",
            )
    if collinear(best):
        yield Finding(
            "span",
            "Tokens follow from size in every run, so the effects of the two cannot be told apart.",
            "Train some sizes for 4 times more and 4 times fewer tokens.",
        )


def learning_rate(finished: pd.DataFrame, best: pd.DataFrame) -> Iterator[Finding]:
    if "lr" not in best or best["lr"].isna().all():
        raise CannotCheckError("the table has no lr")
    yield from _tuning(finished, "learning_rate", "lr", "rate", is_from_recipe(finished, "lr"))


def batch_size(finished: pd.DataFrame, best: pd.DataFrame) -> Iterator[Finding]:
    if not (column := batch_column(best)):
        raise CannotCheckError("the table has no batch_tokens or batch_size")
    yield from _tuning(finished, "batch_size", column, "batch size", is_from_recipe(finished, "batch_size"))


def is_from_recipe(rows: pd.DataFrame, setting: str) -> pd.Series:
    """Which runs have our recipe's value of a setting. It was tuned elsewhere, so one value of it is enough."""
    if not ("from_recipe" in rows and is_sweep(rows)):
        return pd.Series(False, rows.index)
    return rows["from_recipe"].map(lambda names: setting in str(names).split()).astype(bool)


def _tuning(rows: pd.DataFrame, check: str, column: str, word: str, from_recipe: pd.Series) -> Iterator[Finding]:
    rows = rows.assign(
        pair=size_length_groups(rows), level=levels(rows[column], RATE_TOLERANCE), setting=replicate_groups(rows)
    )
    rows = rows.assign(mean=rows.groupby("setting")["loss"].transform("mean"))
    by_pair = rows.groupby("pair")
    best, tried = rows.loc[by_pair["mean"].idxmin()], by_pair["level"].agg(["min", "max"])
    lowest, highest = (best["level"].to_numpy() == tried[end].to_numpy() for end in ("min", "max"))
    alone = lowest & highest
    if (alone & from_recipe[best.index]).all():
        raise CannotCheckError(f"the runs have the recipe's {word}, and try no other")
    excess = (rows["mean"] / by_pair["mean"].transform("min"))[from_recipe] - 1
    if excess.max() > RECIPE_TOLERANCE:
        worst = rows.loc[excess.idxmax()]
        better = best.set_index("pair")[column][worst["pair"]] / worst[column]
        yield Finding(
            check,
            f"{better:.2g} times the recipe's {word} lowers the loss by {excess.max():.1%}, at "
            f"{format_count(worst['params'])} parameters on {format_count(worst['tokens'])} tokens.",
            f"Short runs often favour another {word} than long ones. Check more rungs, with tune.cheapest; if they "
            f"agree, set the {word} under rules.",
            row_numbers(rows.loc[[excess.idxmax()]]),
        )
    if (untuned := alone & ~from_recipe[best.index].to_numpy()).any():
        same = " It is the same in every run." if rows["level"].nunique() == 1 else ""
        yield Finding(
            check,
            f"Only one {word} was tried at {untuned.sum()} of {len(best)} (N, D) pairs.{same}",
            f"Unless it was tuned elsewhere, try half and twice the {word} at a small and a large size: one that "
            "suits some sizes better than others tilts the exponents.",
            row_numbers(best[untuned]),
        )
    for edge, end, further in ((lowest & ~alone, "lowest", "half"), (highest & ~alone, "highest", "twice")):
        if edge.any():
            yield Finding(
                check,
                f"The best {word} is the {end} that finished at {edge.sum()} of {len(best)} (N, D) pairs.",
                f"Try {further} that {word} there, until the best has a worse one on each side.",
                row_numbers(best[edge]),
            )


def isoflop(best: pd.DataFrame) -> Iterator[Finding]:
    if not is_isoflop(best):
        raise CannotCheckError("the runs do not lie on IsoFLOP budgets")
    for budget in isoflop_minima(best).query("problem != '' and sizes >= 3").itertuples():
        yield Finding(
            "isoflop",
            f"At {budget.flops:.3g} FLOPs, {budget.problem}.",
            f"Add {'smaller' if 'smallest' in budget.problem else 'larger'} models at this budget.",
            row_numbers(best[np.isclose(best["flops"], budget.flops, rtol=0.04, atol=0)]),
        )


def _counts(rows: pd.DataFrame, name: str) -> pd.Series:
    """NaN where the table gives none. Trackers write 0 or −1 for that."""
    return rows[name].where(rows[name] > 0) if name in rows else pd.Series(np.nan, rows.index)


def warmup(rows: pd.DataFrame) -> Iterator[Finding]:
    steps = _counts(rows, "steps").fillna(rows["tokens"] / _counts(rows, "batch_tokens"))
    if (share := rows.get("warmup_steps", np.nan) / steps).isna().all():
        raise CannotCheckError("the table lacks warmup_steps, or both steps and batch_tokens")
    if (long := share > 0.2).any():
        yield Finding(
            "warmup",
            f"Warmup fills up to {share.max():.0%} of a run, and over 20% of {long.sum()} of them.",
            "Shorten the warmup or drop the shortest runs: it makes short runs look worse, which favours small models "
            "at small budgets and inflates the exponent of size.",
            row_numbers(rows[long]),
        )


def repeated_data(best: pd.DataFrame) -> Iterator[Finding]:
    if (epochs := best["tokens"] / _counts(best, "unique_tokens")).isna().all():
        raise CannotCheckError("the table has no unique_tokens")
    if (repeats := epochs > 1.05).any():
        yield Finding(
            "repeated_data",
            f"{repeats.sum()} runs repeat their data, for up to {epochs.max():.3g} epochs.",
            "Up to about 4 epochs costs little. Past that, add data or fit --law data_constrained.",
            row_numbers(best[repeats]),
        )


def consistency(finished: pd.DataFrame, best: pd.DataFrame) -> Iterator[Finding]:
    if message := missing_units(best):
        yield Finding("consistency", message, "Add the unit, or write the counts in full.")
    if message := flops_mismatch(best):
        yield Finding("consistency", message, "Name the right columns with --column, or state the convention.")
    if message := repeated_losses(best):
        yield Finding("consistency", message, "Keep one row for each run.")
    if message := mixed_recipes(finished):
        yield Finding("consistency", message, "One law describes one recipe, so audit and fit each alone.")
