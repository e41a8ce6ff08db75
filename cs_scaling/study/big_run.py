"""From a ladder to the big run's config."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from cs_scaling.config.data import CHEAP_EPOCHS
from cs_scaling.config.design import RecordedForecast, Target
from cs_scaling.config.key_paths import dotted, look_up
from cs_scaling.config.models import Model
from cs_scaling.config.training import TrainingConfig
from cs_scaling.errors import InputError
from cs_scaling.io.bucket_path import AnyPath
from cs_scaling.io.units import format_count
from cs_scaling.laws import Forecast
from cs_scaling.laws.allocation import CostModel
from cs_scaling.store import Plan, Store
from cs_scaling.study.grid_writing import grid_text, save_grid, sweep_command
from cs_scaling.study.pacing import Pace, choose_pace, lateness
from cs_scaling.study.recipe import critical_batch
from cs_scaling.study.sizing import usual_depth
from cs_scaling.study.trends import SweepRecipe, learn_recipe, rows_to_scale_up
from cs_scaling.study.watching import curves_to_expect


@dataclass(frozen=True)
class BigRun:
    """What `write_grid` wrote. The forecast is for this very config, whose size is the nearest to the best."""

    path: AnyPath
    config: TrainingConfig
    flops: float
    forecast: RecordedForecast
    notes: tuple[str, ...]
    """Where each choice comes from; they also head the file."""
    warnings: tuple[str, ...]
    devices: int | None = None
    """How many its batch was chosen for, if the sweep or the caller says what there is."""
    command: str = ""
    """What to type to train it."""

    def to_dict(self) -> dict[str, Any]:
        written = {"path": str(self.path), "flops": self.flops, "config": self.config.model_dump(mode="json")}
        return written | self.forecast.model_dump(mode="json") | {"notes": list(self.notes), "command": self.command}


def write_big_run(
    found: Forecast,
    runs: pd.DataFrame,
    plan: Plan,
    store: Store,
    budget: float,
    path: AnyPath,
    name: str | None = None,
    *,
    watched: bool = True,
) -> BigRun:
    """Write the best run for a budget, by the recipe of the sweep that `plan` and `runs` describe."""
    best = found.allocate(budget)
    recipe = learn_recipe(rows_to_scale_up(runs, best.experts), plan.runs, plan.recipe)
    try:
        model = _model_within(recipe, best.params, found.cost)
        if "experts" in runs and model.experts != best.experts:
            raise ValueError(f"it is to have {best.experts:g} experts, and the recipe's model has {model.experts}")
        params = model.params(recipe.vocab_size)
        tokens = budget / recipe.flops_per_token(model) - found.cost.inference_tokens / 3
        pace = _pace(plan, recipe, budget, model, tokens)
        config = recipe.run(model, tokens, batch_size=pace.batch_size if pace else None)
        run = TrainingConfig.model_validate(config)
    except ValueError as error:
        raise InputError(f"The best run for {budget:.3g} FLOPs cannot be written with this recipe: {error}") from None
    flops = run.total_tokens * recipe.flops_per_token(model)
    predicted = found.predict(params, run.total_tokens * (pace.worth if pace else 1), flops, best.experts).iloc[0]
    recorded = RecordedForecast(
        **{key: float(predicted[key]) for key in ("loss", "low", "high")},
        params=params,
        tokens=run.total_tokens,
        nearly_as_good=best.nearly_as_good and (round(best.nearly_as_good[0]), round(best.nearly_as_good[1])),
        params_low=best.params_interval and round(best.params_interval[0]),
        params_high=best.params_interval and round(best.params_interval[1]),
        curves=curves_to_expect(found, plan, store, params, run.total_tokens, best.experts) if watched else (),
    )
    notes = _notes(recipe, config, recorded, flops, plan.name)
    keep = plan.execution.keep.replace(weights="all", steps=())  # the ladder's choices do not suit the big run
    execution = plan.execution.replace(keep=keep)
    if pace and plan.hardware.platform != "cpu":
        execution, notes = execution.replace(devices_per_run=pace.devices), (*notes, *_batch_notes(run, pace))
    sections = {"name": name, "forecast": recorded.model_dump(mode="json", exclude_none=True)}
    save_grid(path, grid_text(replace(plan, execution=execution), [("", config)], notes, **sections))
    warnings = (*recipe.warnings, *_warnings(found, recipe, run), *lateness(plan.target, plan.hardware, pace))
    devices = pace.devices if pace else None
    return BigRun(path, run, flops, recorded, notes, warnings, devices, sweep_command(path, store.root))


def _model_within(recipe: SweepRecipe, params: float, limits: CostModel) -> Model:
    """The shape nearest to `params` that is within the limits."""
    for model in (recipe.model(params / 1.02**step) for step in range(200)):
        active, total = model.params(recipe.vocab_size), model.params_total(recipe.vocab_size)
        if active <= limits.max_params and total <= limits.max_params_total:
            return model
    raise ValueError(f"its smallest model has {active:,} parameters, and {total:,} in all, which is over the limit")


def _pace(plan: Plan, recipe: SweepRecipe, budget: float, model: Model, tokens: float) -> Pace | None:
    """None for a sweep that says nothing of the big run: it keeps the trend of the sweep's own batches."""
    if not (plan.target or plan.recipe or plan.execution.devices):
        return None
    target = Target(budget=budget, days=plan.target and plan.target.days)
    batch_tokens = recipe.best_batch_size(model.params(recipe.vocab_size), tokens) * recipe.seq_len
    held = model.params_total(recipe.vocab_size)
    return choose_pace(target, plan.execution, plan.hardware, held, tokens, batch_tokens, recipe.seq_len)


def _batch_notes(run: TrainingConfig, pace: Pace) -> Iterator[str]:
    critical = format_count(critical_batch(run.total_tokens))
    yield f"The batch has {format_count(run.step_tokens)} tokens; the critical batch is about {critical}."
    if pace.worth < 0.99:
        yield (
            f"It is above the best batch, to keep {pace.devices} devices busy. That wastes {1 - pace.worth:.0%} of the "
            "tokens, which the forecast allows for; fewer devices or more days would waste less."
        )


def _warnings(found: Forecast, recipe: SweepRecipe, run: TrainingConfig) -> Iterator[str]:
    depth, width = run.model.num_hidden_layers, run.model.hidden_size
    if depth < usual_depth(width) / 3:
        yield (
            f"Depth {depth} is low for width {width}, but the forecast is for shapes like the ladder's. A ladder that "
            "also grows in depth would do better at this budget."
        )
    if (epochs := recipe.epochs_per_token * run.total_tokens) > CHEAP_EPOCHS and math.isinf(found.unique_tokens):
        yield (
            f"The run repeats its data for {format_count(epochs)} epochs, which the forecast ignores. Add data, or "
            "expect a higher loss."
        )


def _notes(
    recipe: SweepRecipe, config: dict[str, Any], recorded: RecordedForecast, flops: float, sweep: str
) -> tuple[str, ...]:
    params, tokens = recorded.params or 0, recorded.tokens or 0
    notes = [
        f"The best run for {flops:.3g} FLOPs by the sweep {sweep!r}: {format_count(params)} parameters on "
        f"{format_count(tokens)} tokens.",
        f"Its loss is forecast at {recorded.loss:.4g}, with a 90% range of {recorded.low:.4g} to {recorded.high:.4g}.",
    ]
    if recorded.params_low and recorded.params_high:
        low, high = format_count(recorded.params_low), format_count(recorded.params_high)
        notes.append(f"The best size has a 90% range of {low} to {high}.")
    for path, trend in recipe.trends.items():
        value = look_up(config, path)
        cut = ", cut to suit so short a run" if value < 0.75 * trend.at(params, tokens) - 1 else ""
        notes.append(f"{dotted(path)} is {value:.10g}: {trend}{cut}.")
    if recipe.named and recipe.followed:
        notes.append(f"From the recipe {recipe.named.name}, at this size: {', '.join(sorted(recipe.followed))}.")
    return tuple(notes)
