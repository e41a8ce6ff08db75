"""Gives a run the recipe's values for the settings that it leaves open, and tells which those are."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from cs_scaling.config.base import omit
from cs_scaling.config.design import ScalingRule
from cs_scaling.config.key_paths import KeyPath, look_up
from cs_scaling.config.models import Model, model_kinds
from cs_scaling.config.training import TrainingConfig
from cs_scaling.config.transformer import TransformerConfig
from cs_scaling.runner import Columns
from cs_scaling.study import settings
from cs_scaling.study.recipe import Recipe
from cs_scaling.study.settings import BATCH_SIZE, BATCH_TOKENS, SCHEDULE
from cs_scaling.study.shaping import shaped
from cs_scaling.study.sizing import SHAPE
from cs_scaling.sweep.plan import RunSpec

_RECIPE_KINDS = {("model",): "transformer", ("optimizer",): "muon", SCHEDULE: "warmup_stable_decay"}
_RIVALS: dict[str | int, KeyPath] = {
    "warmup_steps": ("warmup_steps", "warmup_frac"),
    "decay_frac": ("decay_frac", "decay_steps"),
}


def with_recipe(
    recipe: Recipe,
    spec: RunSpec,
    config: TrainingConfig,
    params: int,
    shortest: float,
    rules: Mapping[KeyPath, ScalingRule],
) -> RunSpec:
    """With the recipe's values for this size, but for those that the run or a rule has of its own."""
    ruled = {path for path, rule in rules.items() if rule.value}
    batch_tokens = config.step_tokens
    if not (config.batch_size or config.batch_tokens or ruled & {BATCH_SIZE, BATCH_TOKENS}):
        batch_tokens = (rows := recipe.batch_size(params, config.row_tokens)) * config.row_tokens
        spec = filled_in(spec, {BATCH_TOKENS: batch_tokens} if BATCH_TOKENS in rules else {BATCH_SIZE: rows})
    values = recipe.optimizer(params, batch_tokens, shortest)
    return filled_in(spec, {path: value for path, value in values.items() if path not in ruled})


def recipe_columns(
    recipe: Recipe, spec: RunSpec, config: TrainingConfig, params: int, shortest: float, vocab_size: int
) -> Columns:
    """Which of the run's settings are the recipe's. The audit trusts those, and the big run takes them from it."""
    same = {"shape": _has_the_shape_of(recipe, config.model, vocab_size)}
    if look_up(spec.config, ("optimizer", "kind")) == "muon":
        same["batch_size"] = config.step_tokens == config.row_tokens * recipe.batch_size(params, config.row_tokens)
        values = recipe.optimizer(params, config.step_tokens, shortest)
        same |= {settings.name_of(path): look_up(spec.config, path) == value for path, value in values.items()}
    return {"from_recipe": " ".join(name for name, is_same in same.items() if is_same)}


def _is_transformer(model: Mapping[str, Any]) -> bool:
    return issubclass(model_kinds.class_of(model) or Model, TransformerConfig)


@lru_cache(maxsize=1024)
def _has_the_shape_of(recipe: Recipe, model: Model, vocab_size: int) -> bool:
    """Experts are given the dense model's shape, whatever their router adds to it."""
    dense = model.replace(num_experts=1) if isinstance(model, TransformerConfig) and model.experts > 1 else model
    fields = dense.model_dump(mode="json")
    try:
        usual = shaped(
            omit(fields, *SHAPE), dense.params(vocab_size), vocab_size, lambda n: recipe.shape(n, vocab_size)
        )
    except ValueError:
        return False
    return all(fields.get(name) == usual[name] for name in SHAPE if name in usual)


def filled_in(spec: RunSpec, values: Mapping[KeyPath, object]) -> RunSpec:
    """With the recipe's values where the run has none. Another kind of model, optimizer or schedule is left alone."""
    for path, value in values.items():
        around = (path[:depth] for depth in range(1, len(path)))
        parts = [(part, _RECIPE_KINDS[at]) for at in around if (part := look_up(spec.config, at)) is not None]
        is_ours = all(
            isinstance(part, dict)
            and (_is_transformer(part) if kind == "transformer" else part.get("kind", kind) == kind)
            for part, kind in parts
        )
        given = (look_up(spec.config, (*path[:-1], name)) for name in _RIVALS.get(path[-1], path[-1:]))
        if is_ours and all(each is None for each in given):
            spec = spec.with_value(path, value, ("recipe",))
    return spec
