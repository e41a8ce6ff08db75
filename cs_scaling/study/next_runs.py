"""From a study's finished runs to the runs that are most worth adding."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from cs_scaling.config.data import CHEAP_EPOCHS
from cs_scaling.laws import Forecast
from cs_scaling.laws.allocation import Allocation
from cs_scaling.laws.next_runs import Choice, ForecastVariance, choose_runs
from cs_scaling.runner import Runner
from cs_scaling.store import Plan, PlannedRun, flops_to_finish
from cs_scaling.study.settings import LONGEST_WARMUP
from cs_scaling.study.shaping import model_of
from cs_scaling.study.trends import LEAST_STEPS, SweepRecipe, learn_recipe, near_best, rows_to_scale_up, with_tokens
from cs_scaling.sweep.grid import Grid

SIZE_STEP, LENGTH_STEP = 1.4, 1.25
VARIANT = "suggested"


@dataclass(frozen=True)
class NextRuns:
    """`runs` are the new ones, the cheapest first, and `best` the well-tuned ones that they follow."""

    runs: list[PlannedRun]
    flops: float
    choice: Choice
    best: list[PlannedRun]
    recipe: SweepRecipe


@dataclass(frozen=True)
class RunChooser:
    grid: Grid
    plan: Plan
    runner: Runner[Any]
    forks: Callable[[str], Sequence[int]]
    """The steps from which a trunk can go on."""

    def choose(
        self, runs: pd.DataFrame, done: Sequence[PlannedRun], found: Forecast, aim: Allocation, budget: float
    ) -> NextRuns:
        """Those within `budget` that most narrow `found` at `aim`. The index of `runs` numbers the runs in `done`."""
        runs = rows_to_scale_up(runs, aim.experts)
        recipe = learn_recipe(runs, [done[index] for index in runs.index], self.plan.recipe)
        best = [done[index] for index in near_best(runs).index]
        follows_length = any(rule.tokens for rule in self.grid.file.rules.values())
        described = self._described(_candidates(recipe, best, aim, budget, follows_length))
        known = {run.info.run_id for run in self.plan.runs}
        candidates = [run for run in described if run.info.run_id not in known and _is_sound(run, best, aim)]
        forks = {trunk: self.forks(trunk) for trunk in {run.info.trunk_id for run in candidates} if trunk}

        def cost(chosen: Sequence[int]) -> float:
            return flops_to_finish([candidates[index] for index in chosen], forks)

        sizes = np.reshape([(run.number("params"), run.number("tokens")) for run in candidates], (-1, 2))
        variance = ForecastVariance(found.ensemble.with_experts(aim.experts), sizes, (aim.params, aim.tokens))
        choice = choose_runs(variance, len(candidates), cost, budget)
        chosen = sorted((candidates[index] for index in choice.chosen), key=lambda run: run.info.flops)
        return NextRuns(chosen, cost(choice.chosen), choice, best, recipe)

    def _described(self, configs: Iterator[dict[str, Any]]) -> list[PlannedRun]:
        planned = {}
        for config in configs:
            try:
                info = self.runner.describe(self.runner.config_type.model_validate(config))
            except ValueError:
                continue
            planned[info.run_id] = PlannedRun(
                VARIANT, config, info if self.plan.execution.share else replace(info, fork_step=0)
            )
        return list(planned.values())


def _candidates(
    recipe: SweepRecipe, best: Sequence[PlannedRun], aim: Allocation, budget: float, follows_length: bool
) -> Iterator[dict[str, Any]]:
    """Each known size at other lengths, and new sizes from half the smallest up to the target's."""
    by_model = defaultdict(list)
    for run in best:
        by_model[model_of(run.config["model"])].append(run)
    known = sorted(model.params(recipe.vocab_size) for model in by_model)
    models = dict.fromkeys(by_model)
    for size in [known[0] / 2, *_series(known[-1] * SIZE_STEP, aim.params, SIZE_STEP)]:
        try:
            models[recipe.model(size)] = None
        except ValueError:
            continue
    ratios = [run.number("tokens") / run.number("params") for run in best] + [aim.tokens / aim.params]
    for model in models:
        params, affordable = model.params(recipe.vocab_size), budget / recipe.flops_per_token(model)
        trunk = max((run.number("tokens") for run in by_model[model]), default=0)
        for tokens in _series(min(ratios) * params, min(2 * max(ratios) * params, affordable + trunk), LENGTH_STEP):
            gaps = [(abs(math.log(run.number("tokens") / tokens)), run) for run in reversed(by_model[model])]
            gap, like = min(gaps, key=lambda pair: pair[0], default=(math.inf, None))
            if gap < math.log(LENGTH_STEP) / 2:
                continue
            if like and not follows_length:  # a known run made longer or shorter shares its trunk
                yield with_tokens(like.config, tokens, int(like.number("batch_tokens")))
            else:
                yield recipe.run(model, tokens, least_steps=0)  # a cut batch would later pass for a trend


def _series(low: float, high: float, step: float) -> list[float]:
    """From `low` up to `high`, in steps that widen where there would be more than 16."""
    return np.geomspace(low, high, min(16, 2 + int(math.log(high / low, step)))).tolist() if low < high else []


def _is_sound(run: PlannedRun, best: Sequence[PlannedRun], aim: Allocation) -> bool:
    """Whether a law could be trusted on this run as on the others: it is neither too short nor short of data."""
    return (
        run.info.flops <= aim.flops
        and run.info.steps >= min(LEAST_STEPS, *(other.info.steps for other in best))
        and run.number("warmup_steps") <= LONGEST_WARMUP * run.info.steps
        and run.number("epochs") <= max(CHEAP_EPOCHS, *(other.number("epochs") for other in best))
    )
