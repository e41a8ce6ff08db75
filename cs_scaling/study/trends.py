"""A sweep's recipe: the run that it would train at any size and length, learnt from the runs that it did train."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from cs_scaling.config.key_paths import KeyPath, assign, dotted, leaves, look_up, split
from cs_scaling.config.models import Model
from cs_scaling.config.training import TrainingConfig
from cs_scaling.config.transformer import TransformerConfig
from cs_scaling.errors import InputError
from cs_scaling.laws.forms.hyperparameters import Hyperparameters
from cs_scaling.laws.grouping import experts_of, replicate_groups, size_length_groups
from cs_scaling.laws.mixture_table import ladder_rows, varies_mixture
from cs_scaling.laws.screening import finished_runs
from cs_scaling.laws.solver import OBJECTIVES
from cs_scaling.store import PlannedRun
from cs_scaling.study.recipe import RECIPES, Recipe
from cs_scaling.study.settings import BATCH_SIZE, LONGEST_WARMUP, RATE, name_of, rounded
from cs_scaling.study.shaping import as_a_family, model_of, shaped
from cs_scaling.study.sizing import SHAPE, Family, shape_for, usual_depth, usual_head_dim, vocab_size_of

LEAST_STEPS = 100
"""With this many, whole steps come within half a percent of a budget."""
_TRENDING = ("peak_value", "warmup_steps", "weight_decay", "initializer_range")
_OWN: set[KeyPath] = {
    ("model", name) for name in (*SHAPE, "long_window_layers", "num_attention_heads", "moe_intermediate_size")
}
_OWN |= {(name,) for name in ("tokens", "steps", "batch_size", "batch_tokens", "seed")}
"""What each run has of its own, and so says nothing about its recipe."""


@dataclass(frozen=True)
class Trend:
    """c · N^p · D^q."""

    c: float
    p: float = 0.0
    q: float = 0.0
    source: str = "best runs"

    @classmethod
    def of(cls, rows: pd.DataFrame, values: Sequence[float]) -> "Trend":
        if min(values) == max(values):
            return cls(values[0])
        table = rows[["params", "tokens"]].astype(float).assign(lr=np.asarray(values, float))
        found = Hyperparameters().estimate(table, OBJECTIVES["log_squares"], np.ones(len(rows))).coefficients
        return cls(found["c"], found["p"], found["q"])

    def at(self, params: float, tokens: float) -> float:
        return self.c * params**self.p * tokens**self.q

    def __str__(self) -> str:
        powers = [f"{name}^{power:.2f}" for name, power in (("N", self.p), ("D", self.q)) if abs(power) >= 0.005]
        return f"the {self.source}' trend, as {'·'.join(powers)}" if powers else f"as in all the {self.source}"


@dataclass(frozen=True)
class SweepRecipe:
    """`template` is the config of the best large run, and `trends` are the settings that move with scale."""

    template: dict[str, Any]
    vocab_size: int
    seq_len: int
    epochs_per_token: float
    """0 where the size of the data is not known."""
    family: Family
    depth: Trend | None
    """Where the sweep's depths follow a course of their own."""
    trends: dict[KeyPath, Trend]
    named: Recipe | None
    followed: frozenset[str]
    """The settings that the sweep took from its named recipe, and that a new run takes from there too."""
    warnings: tuple[str, ...] = ()

    def model(self, params: float) -> Model:
        def usual(params: float) -> dict[str, int]:
            if self.named and "shape" in self.followed:
                return self.named.shape(params, self.vocab_size)
            family = self.family
            if self.depth:
                family = replace(family, num_hidden_layers=max(1, round(self.depth.at(params, 1))))
            return shape_for(round(params), self.vocab_size, family)

        kept = {name: value for name, value in self.template["model"].items() if ("model", name) not in _OWN}
        return model_of(shaped(kept, params, self.vocab_size, usual))

    def flops_per_token(self, model: Model) -> float:
        return model.flops_per_token(self.vocab_size, self.seq_len)

    def best_batch_size(self, params: float, tokens: float) -> int:
        """For a run that shares no trunk, and so may have the batch that suits its length."""
        if self.named and "batch_size" in self.followed:
            return self.named.batch_size(params, self.seq_len, tokens)
        return int(self._moved(BATCH_SIZE, params, tokens))

    def _moved(self, path: KeyPath, params: float, tokens: float) -> float:
        trend = self.trends[path]
        return rounded(path, trend.at(params, tokens), self.seq_len) if trend.p or trend.q else trend.c

    def run(
        self, model: Model, tokens: float, least_steps: int = LEAST_STEPS, batch_size: int | None = None
    ) -> dict[str, Any]:
        """The config for this model on about this many tokens, with a smaller batch if `least_steps` needs one."""
        config: dict[str, Any] = self.template | {"model": model.model_dump(mode="json")}
        params = model.params(self.vocab_size)
        for path in self.trends:
            config = assign(config, path, self._moved(path, params, tokens))
        rows = batch_size or (config["batch_size"] if BATCH_SIZE in self.trends else self.best_batch_size(params, 0))
        if tokens < least_steps * rows * self.seq_len:
            rows = 2 ** max(0, math.floor(math.log2(tokens / least_steps / self.seq_len)))
        config = with_tokens(config | {"batch_size": rows, "batch_tokens": None}, tokens, rows * self.seq_len)
        for path, value in self.named.optimizer(params, rows * self.seq_len, tokens).items() if self.named else ():
            config = assign(config, path, value) if name_of(path) in self.followed else config
        longest = int(LONGEST_WARMUP * config["tokens"] / (rows * self.seq_len))
        for path, value in list(leaves(config)):
            if path[-1] == "warmup_steps" and (value or 0) > longest:
                config = assign(config, path, longest)
        return config


def with_tokens(config: dict[str, Any], tokens: float, batch_tokens: int) -> dict[str, Any]:
    """The config with the nearest length in whole steps."""
    return config | {"tokens": max(1, round(tokens / batch_tokens)) * batch_tokens, "steps": None}


def _other_axes(rows: pd.DataFrame) -> list[str]:
    """The settings that differ among runs of one size, length, rate and batch."""
    names = [name for name in rows.columns if name.startswith("config.") and split(name)[1:] not in _OWN]
    values = rows[names].groupby(replicate_groups(rows)).nunique()
    return [name for name in names if (values[name] > 1).any()]


def near_best(runs: pd.DataFrame) -> pd.DataFrame:
    """The finished runs whose settings are as good as any at their size and length, the lowest loss last."""
    rows = finished_runs(runs).rows
    keys = [replicate_groups(rows), *(rows[name] for name in _other_axes(rows))]
    mean = rows["loss"].groupby(keys, dropna=False).transform("mean")
    near = mean <= mean.groupby(size_length_groups(rows)).transform("min") * (1 + Hyperparameters.tolerance)
    return rows[near].sort_values("loss", ascending=False, kind="stable")


def rows_to_scale_up(runs: pd.DataFrame, experts: float) -> pd.DataFrame:
    """Those with the big run's number of experts; and of a study of mixtures, its ladder."""
    rows = runs[experts_of(runs) == experts]
    return rows[ladder_rows(rows)] if varies_mixture(rows) else rows


def learn_recipe(runs: pd.DataFrame, planned: Sequence[PlannedRun], named: str | None = None) -> SweepRecipe:
    """From a runs table and the plan behind it. Where that has other runs, the table gives only rate and batch."""
    best, by_id = near_best(runs), {run.info.run_id: run for run in planned}
    if own := "run_id" in best and best["run_id"].isin(by_id).all():
        _refuse_mixed_recipes([by_id[name] for name in finished_runs(runs).rows["run_id"] if name in by_id])
        chosen = [by_id[name] for name in best["run_id"]]
    else:
        _refuse_mixed_recipes(planned)
        chosen = sorted(planned, key=lambda run: run.info.flops)
    last, rows = chosen[-1], pd.DataFrame([run.info.columns for run in chosen])
    config = TrainingConfig.model_validate(last.config)
    vocab_size = vocab_size_of(last.info.columns, config.model.hidden_size)

    followed = set(str(last.info.columns.get("from_recipe", "")).split())
    if not own:  # the table's own rate and batch come first
        followed -= {name for name, column in (("lr", "lr"), ("batch_size", "batch_tokens")) if column in best}
    trends, warnings = {}, []
    if "batch_size" not in followed:
        trends[BATCH_SIZE] = Trend.of(rows, (rows["batch_tokens"] // config.row_tokens).tolist())
    for path, value in leaves(last.config):
        values = [look_up(run.config, path) for run in chosen]
        varies = path not in _OWN and any(other != value for other in values)
        if name_of(path) in followed:
            continue
        if (varies or path == RATE) and str(path[-1]).endswith(_TRENDING) and all(values):
            trends[path] = Trend.of(rows, values)
        elif varies:
            warnings.append(f"The runs differ in {dotted(path)}; the best run's {value} is used.")
    for name in _other_axes(finished_runs(runs).rows):
        warnings.append(
            f"The forecast averages over {name.removeprefix('config.')}, while the written run takes its best "
            "value, and so may do better. To forecast one value, choose it with --where."
        )
    if not own:
        trends = {path: replace(trend, source="recipe's runs") for path, trend in trends.items()}
        for column, path, unit in (("lr", RATE, 1), ("batch_tokens", BATCH_SIZE, config.row_tokens)):
            if column in best and path in trends and (best[column] > 0).all():
                trend = Trend.of(best, (best[column] / unit).tolist())
                trends[path] = trend if trend.p or trend.q else Trend(rounded(path, trend.c, 1))
        if "batch_size" in best and "batch_tokens" not in best:
            warnings.append(
                "The table's batch_size is not used, since its sequences may be of any length. The run has the "
                "recipe's batch, which may not suit the table's rate; add a column batch_tokens."
            )
        warnings.append(
            "The table's runs are not the recipe's. The forecast holds only if both have the same data, tokenizer "
            "and architecture."
        )
    model = last.config["model"]
    if isinstance(config.model, TransformerConfig) and model.get("num_attention_heads") and "scaled_from" not in model:
        model = as_a_family(config.model) | {"vocab_size": config.model.vocab_size}
    if model.get("long_window_layers") is not None and "scaled_from" not in model:
        warnings.append("model.long_window_layers goes back to its default, since the depth may change.")
    family, depth = _family(chosen, rows, vocab_size)
    template = last.config | {"model": model, "seed": min(run.config["seed"] for run in chosen)}
    epochs_per_token = last.number("epochs") / last.number("tokens")
    return SweepRecipe(
        template,
        vocab_size,
        config.row_tokens,
        epochs_per_token,
        family,
        depth,
        trends,
        RECIPES.get(named),
        frozenset(followed),
        tuple(warnings),
    )


class MixedRecipesError(InputError):
    """Its arguments are a setting and two of its values."""

    def advice(self, *command: str) -> str:
        setting, one, other = self.args
        choice = " ".join([*command, f'--where "{setting} == {one!r}"'])
        return f"The runs mix recipes: {setting} is {one!r} in some and {other!r} in others. Choose one, as in {choice}"

    def __str__(self) -> str:
        return f"{self.advice()}."


def _refuse_mixed_recipes(planned: Sequence[PlannedRun]) -> None:
    if not all({"model", "seq_len", "data"} <= run.config.keys() for run in planned):
        raise InputError("Only a language model's config can be written for another size and length.")
    if any(run.config["stages"] for run in planned):
        raise InputError(
            "These runs follow a stage table, which cannot be stretched to another length; edit it by hand."
        )
    labels = dict(label for run in reversed(planned) for label in _labels(run))  # some runs omit a field at its default
    for path, value in sorted(labels.items(), key=lambda label: label[0][-1] != "kind"):
        if other := next((run for run in planned if look_up(run.config, path) != value), None):
            raise MixedRecipesError(dotted(path), value, look_up(other.config, path))


def _labels(run: PlannedRun) -> Iterator[tuple[KeyPath, object]]:
    """The settings that make another recipe, and have no trend."""
    for path, value in leaves(run.config):
        if path[:2] not in _OWN and (isinstance(value, str | bool | list) or path[0] in ("data", "seq_len")):
            yield path, value


def _family(planned: Sequence[PlannedRun], rows: pd.DataFrame, vocab_size: int) -> tuple[Family, Trend | None]:
    """What the sweep's shapes have in common, since its law is a law of such shapes."""
    models = sorted((model_of(run.config["model"]) for run in planned), key=lambda model: model.params(vocab_size))
    depths = [model_of(run.config["model"]).num_hidden_layers for run in planned]
    has_one_shape = len({model.hidden_size for model in models}) == len(set(depths)) == 1
    ours = [model for model in models if isinstance(model, TransformerConfig)]
    family = _heads_and_mlp(ours, has_one_shape) if ours else Family()
    if has_one_shape:  # which does not show what is held as models grow
        return family, None
    if len(set(depths)) == 1:
        return replace(family, num_hidden_layers=depths[0]), None
    usual = all(0.6 < model.num_hidden_layers / usual_depth(model.hidden_size) < 1.7 for model in models)
    return family, None if usual else Trend.of(rows.assign(tokens=1), depths)


def _heads_and_mlp(models: Sequence[TransformerConfig], has_one_shape: bool) -> Family:
    largest = models[-1]
    family = Family(heads_per_key=largest.heads // largest.key_value_heads)
    ratio = float(np.median([model.active_mlp_size / model.hidden_size for model in models]))
    if not 0.7 < ratio / family.mlp_ratio < 1.3:
        family = replace(family, mlp_ratio=ratio)
    if has_one_shape:
        return family
    if all(model.key_value_heads == largest.key_value_heads < largest.heads for model in models):
        family = replace(family, num_key_value_heads=largest.key_value_heads, heads_per_key=1)
    unusual = any(model.head_dim != usual_head_dim(model.hidden_size) for model in models)
    return replace(family, head_dim=largest.head_dim) if unusual and len({m.head_dim for m in models}) == 1 else family
