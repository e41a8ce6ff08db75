"""`compare`: how much compute each recipe saves against a baseline, across scale."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from cs_scaling.errors import InputError, did_you_mean
from cs_scaling.laws.allocation import FlopCount
from cs_scaling.laws.bootstrap import MANY_UNITS, MIN_UNITS, check_resampling, jackknife_margin, resample
from cs_scaling.laws.design_checks import learning_rate
from cs_scaling.laws.display import Displayed
from cs_scaling.laws.findings import CannotCheckError
from cs_scaling.laws.forms.base import Arrays, Formula
from cs_scaling.laws.forms.curves import Power
from cs_scaling.laws.forms.surfaces import Chinchilla
from cs_scaling.laws.grouping import (
    above_best,
    collinear,
    count_levels,
    joint_groups,
    levels,
    replicate_groups,
    size_length_groups,
)
from cs_scaling.laws.members import Z_90
from cs_scaling.laws.recipes import mixed_recipes
from cs_scaling.laws.screening import Exclusion, TooFewRunsError, best_tuned, finished_runs, without_diverged
from cs_scaling.laws.seeds import SAME_SIZE, USUAL_LUCK, has_one_seed, luck_between
from cs_scaling.laws.solver import OBJECTIVES
from cs_scaling.laws.tables.runs import Table, load_runs, origin, split_runs

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_RECIPES = 50
SCALES = 5
MAX_MULTIPLIER = 1000
"""A multiplier past this factor, either way, is given as this."""
_TWO_SEEDS_APART = Z_90 * np.sqrt(2) * USUAL_LUCK
"""Nine pairs of seeds in ten are nearer than this in ln(loss)."""
_SAME_BUDGET = 0.1
_BASELINES = ("baseline", "base", "adamw", "adam")


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Displayed):
    """What `compare` returns. A multiplier of 2 means that a recipe reaches the baseline's loss on half the FLOPs.

    `multipliers` has a row for each `recipe` at each of the baseline's budgets: `flops`, the baseline's `loss`, the
    `multiplier`, its 90% interval `low` to `high`, and whether it is `extrapolated` beyond the recipe's runs.
    `overall` has each recipe's geometric mean over those budgets, and `tuning` says how well each was tuned.
    """

    by: str
    baseline: str
    multipliers: pd.DataFrame
    overall: pd.DataFrame
    tuning: pd.DataFrame
    excluded: tuple[Exclusion, ...]
    warnings: tuple[str, ...]
    columns: Mapping[str, str]

    def plot(self, *, ax: "Axes | None" = None) -> "Figure":
        """Each recipe's multiplier against compute, with its interval."""
        from cs_scaling.plots.budgets import plot_multipliers

        return plot_multipliers(self.multipliers, self.baseline, ax=ax)

    def to_dict(self) -> dict[str, Any]:
        scales = {
            name: rows.drop(columns="recipe").to_dict("records") for name, rows in self.multipliers.groupby("recipe")
        }
        overall = self.overall.set_index("recipe").to_dict("index")
        return {
            "by": self.by,
            "baseline": self.baseline,
            "recipes": {name: found | {"scales": scales[name]} for name, found in overall.items()},
            "tuning": self.tuning.set_index("recipe").to_dict("index"),
            "columns": dict(self.columns),
            "excluded": [asdict(exclusion) for exclusion in self.excluded],
            "warnings": list(self.warnings),
        }

    def _display(self) -> tuple[str, pd.DataFrame, tuple[str, ...]]:
        headline = f"Compute multipliers by {self.by}, against {self.baseline}"
        return headline, self.multipliers, self.warnings


def compare(
    table: Table,
    by: str,
    *,
    baseline: str | None = None,
    resamples: int = 400,
    seed: int = 0,
    columns: Mapping[str, str] | None = None,
    where: str | None = None,
) -> Comparison:
    """Compare the recipes that the column `by` names, each at its best rate, batch and split of the budget.

    The baseline is by default the recipe named `baseline` or `adamw`, or else the first in the table.
    """
    check_resampling(resamples, seed)
    runs = load_runs(table, columns=columns, where=where)
    source, groups = origin(runs).source, split_runs(runs, by)
    if not 2 <= len(groups) <= MAX_RECIPES:
        raise InputError(
            f"{source}: {by} has {len(groups)} different values, and a comparison takes 2 to {MAX_RECIPES}."
        )
    usual = next((name for known in _BASELINES for name in groups if name.casefold() == known), next(iter(groups)))
    baseline = usual if baseline is None else str(baseline)
    if baseline not in groups:
        raise InputError(f"{source}: no run has {by} = {baseline!r}. {did_you_mean(baseline, groups)}")

    finished = {name: finished_runs(rows) for name, rows in groups.items()}
    best = {name: without_diverged(best_tuned(selection)) for name, selection in finished.items()}
    warnings = [warning for selection in finished.values() for warning in selection.warnings]
    for name, selection in finished.items():
        if mixed := mixed_recipes(selection.rows):
            warnings.append(f"{name}: {mixed}")
    scales, overall = {}, {}
    for name in [name for name in groups if name != baseline]:
        try:
            pair = {baseline: best[baseline].rows, name: best[name].rows}
            scales[name], overall[name], notes = _multipliers(pair, resamples, seed)
            warnings += notes
        except TooFewRunsError as error:
            warnings.append(str(error))
    if not scales:
        raise TooFewRunsError(f"{source}: {warnings[-1]}")
    usable = [name for name in groups if len(best[name].rows)]
    tuning = pd.DataFrame({"recipe": name, **_tuning_effort(finished[name].rows, best[name].rows)} for name in usable)
    excluded = {exclusion for selection in best.values() for exclusion in selection.excluded}
    return Comparison(
        by=by,
        baseline=baseline,
        multipliers=pd.concat(scales, names=["recipe", None]).reset_index("recipe").reset_index(drop=True),
        overall=pd.DataFrame({"recipe": name, **mean} for name, mean in overall.items()),
        tuning=tuning,
        excluded=tuple(sorted(excluded, key=lambda exclusion: exclusion.row)),
        warnings=tuple(dict.fromkeys([*warnings, *_tuning_warnings(tuning)])),
        columns=origin(runs).columns,
    )


def _tuning_effort(rows: pd.DataFrame, best: pd.DataFrame) -> dict[str, float]:
    """Usable runs, rates and batches tried for each size and length, and the share whose best rate is bracketed."""
    n_pairs = len(set(size_length_groups(rows)))
    try:
        open_ended = {row for finding in learning_rate(rows, best) for row in finding.rows}
        bracketed = 1 - len(open_ended) / n_pairs
    except CannotCheckError:
        bracketed = np.nan
    return {"runs": len(rows), "settings": len(set(replicate_groups(rows))) / n_pairs, "bracketed": bracketed}


def _tuning_warnings(tuning: pd.DataFrame) -> Iterator[str]:
    if tuning["settings"].max() == 1:
        yield "Each recipe has one rate and batch at each size, so this may compare their tuning and not the recipes."
        return
    most = tuning.sort_values(["bracketed", "settings"], na_position="first").iloc[-1]
    for own in tuning.itertuples():
        if own.bracketed < most.bracketed - 0.25 or (own.settings < 0.7 * most.settings and own.bracketed != 1):
            shares = np.nan_to_num([own.bracketed, most.bracketed])
            yield (
                f"{own.recipe} was tuned less than {most.recipe}, so it may be better than it looks: it has "
                f"{own.settings:.2g} settings at each size and length against {most.settings:.2g}, and its best rate "
                f"is bracketed at {shares[0]:.0%} of them against {shares[1]:.0%}. Add rates for it."
            )


def _multipliers(
    pair: dict[str, pd.DataFrame], resamples: int, seed: int
) -> tuple[pd.DataFrame, dict[str, float], list[str]]:
    """A row for each of the baseline's budgets, their geometric mean, and warnings.

    `pair` has the best-tuned runs of the baseline and then of the other recipe, by name. Both get the same form and
    the same resamples, so that what the form misses in both cancels.
    """
    base_name, name = pair
    form, (base, other) = _shared_form(pair)
    warnings = []
    low, high = max(base["flops"].min(), other["flops"].min()), min(base["flops"].max(), other["flops"].max())
    if low >= high:
        warnings.append(f"{name} and {base_name} have no budget in common, so this compares extrapolations.")
        low, high = pair[base_name]["flops"].min(), pair[base_name]["flops"].max()
    # The ends of a grid of sizes and lengths have only its corners, so the scales start a little inside.
    budgets = np.geomspace(low, high, SCALES + 1)[1:]
    wide = np.geomspace(low / MAX_MULTIPLIER, high * MAX_MULTIPLIER, 160)
    base_fit, other_fit = (form.estimate(rows, OBJECTIVES["log_squares"], np.ones(len(rows))) for rows in (base, other))

    def multipliers(of_base: Arrays, of_other: Arrays, luck: float = 0.0) -> np.ndarray:
        """At each budget and then overall [fit, budget + 1], with the baseline's ln(loss) higher by `luck`."""
        losses, curves = np.exp(luck) * _frontier(form, of_base, base, budgets), _frontier(form, of_other, other, wide)
        needed = [np.interp(-loss, -curve, np.log(wide)) for loss, curve in zip(losses, curves, strict=True)]
        each = (budgets / np.exp(needed)).clip(1 / MAX_MULTIPLIER, MAX_MULTIPLIER)
        return np.column_stack([each, np.exp(np.log(each).mean(axis=1))])

    def with_luck(luck: float) -> np.ndarray:
        return multipliers(base_fit.coefficients, other_fit.coefficients, luck)[0]

    def refit(weights: np.ndarray) -> np.ndarray:
        return multipliers(base_fit.refit(weights[:, : len(base)]), other_fit.refit(weights[:, len(base) :]))

    found, units = with_luck(0), _units(base, other)
    if resamples and (count := units.max() + 1) < 4:
        warnings.append(f"The interval for {name} is rough: it rests on {count} independent sizes or runs.")
    if resamples and has_one_seed(base) and has_one_seed(other):
        warnings.append(_one_seed_warning(name, base_name, found[-1], with_luck(_TWO_SEEDS_APART)[-1] / found[-1]))
    margin = luck_between(base, other).margin
    lows, highs = _resampled_intervals(found, refit, units, resamples, seed)
    # Both kinds of interval hold the runs' own scatter, so the wider counts and they are not added.
    ends = {"low": np.minimum(lows, with_luck(-margin)), "high": np.maximum(highs, with_luck(margin))}
    table = pd.DataFrame({"multiplier": found, **ends})
    scales = table[:-1].assign(flops=budgets, loss=_frontier(form, base_fit.coefficients, base, budgets)[0])
    trained = (budgets / scales["multiplier"]).between(other["flops"].min() / 1.05, other["flops"].max() * 1.05)
    return scales[["flops", "loss", *table.columns]].assign(extrapolated=~trained), table.iloc[-1].to_dict(), warnings


def _one_seed_warning(name: str, base_name: str, multiplier: float, by_luck: float) -> str:
    verdict = "is within that" if 1 / by_luck < multiplier < by_luck else "is beyond that, if seeds differ no more here"
    return (
        f"One seed each cannot tell {name} from {base_name} with a luckier seed, and the interval leaves that luck "
        f"out. Seeds that differ by a usual {USUAL_LUCK:.1%} of the loss give multipliers of {1 / by_luck:.2f} to "
        f"{by_luck:.2f}; {multiplier:.2f} {verdict}. Train both with the same 3 seeds, as with "
        "--set design.seeds=3."
    )


def _shared_form(pair: dict[str, pd.DataFrame]) -> tuple[Formula, list[pd.DataFrame]]:
    """The richest form that both recipes support, and the rows of each to fit it to."""
    for name, rows in pair.items():
        if (count := count_levels(rows["flops"], _SAME_BUDGET)) < 3:
            raise TooFewRunsError(f"{name} has finished runs at {count} budgets, and a comparison needs 3. Add some.")
    if all(map(_tells_size_from_length, pair.values())):
        return Chinchilla(), list(pair.values())
    best = [_best_by_budget(rows) for rows in pair.values()]
    shows_a_floor = min(count_levels(rows["flops"], _SAME_BUDGET) for rows in best) > 4
    return Power() if shows_a_floor else Power(fixed={"E": 0.0}), best


def _tells_size_from_length(rows: pd.DataFrame) -> bool:
    enough = min(count_levels(rows["params"]), count_levels(rows["tokens"])) >= 3
    return enough and len(set(size_length_groups(rows))) >= 7 and not collinear(rows)


def _best_by_budget(rows: pd.DataFrame) -> pd.DataFrame:
    """At each budget the best size, with its seeds."""
    return rows[~above_best(rows, size_length_groups(rows), levels(rows["flops"], _SAME_BUDGET))]


def _units(base: pd.DataFrame, other: pd.DataFrame) -> np.ndarray:
    """What is drawn together: a size's runs, which share a shape, a tuning and often trunks, unless sizes are few."""
    both = pd.concat([base, other])
    sizes = levels(both["params"], SAME_SIZE)
    return sizes if sizes.max() + 1 >= MIN_UNITS else pd.factorize(joint_groups(sizes, levels(both["tokens"], 0.05)))[0]


def _frontier(form: Formula, coefficients: Arrays, rows: pd.DataFrame, budgets: np.ndarray) -> np.ndarray:
    """The best loss [fit, budget], among the numbers of tokens per parameter that were tried."""
    fits = {name: np.reshape(values, (-1, 1, 1)) for name, values in coefficients.items()}
    tried, count, flops = rows["tokens"] / rows["params"], FlopCount.of(rows), budgets[:, None]
    ratios = np.geomspace(tried.min(), tried.max(), 25)
    params = np.sqrt(flops / (6 * ratios))
    for _ in range(4):  # from 6·N·D to the table's own count
        params = np.sqrt(flops * params / (count.per_token(params) * ratios))
    with np.errstate(all="ignore"):
        return form.evaluate(fits, {"params": params, "tokens": ratios * params, "flops": flops}).min(axis=2)


def _resampled_intervals(
    found: np.ndarray, refit: Callable[[np.ndarray], np.ndarray], units: np.ndarray, resamples: int, seed: int
) -> np.ndarray:
    """[end, multiplier]. Most draws from a few sizes leave a law undetermined, so those get a jackknife instead."""
    if not resamples or (count := units.max() + 1) < MIN_UNITS:
        return np.full((2, len(found)), np.nan)
    if count < MANY_UNITS:
        margin = jackknife_margin(lambda weights: np.log(refit(weights)), units)
        return (found * np.exp([-margin, margin])).clip(1 / MAX_MULTIPLIER, MAX_MULTIPLIER)
    draws = resample(lambda weights: {"multipliers": refit(weights)}, [units], resamples, seed)
    return np.transpose([draws.interval(each) for each in draws.values["multipliers"].T])
