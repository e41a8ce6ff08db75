"""The ladder that makes a forecast as narrow as a study's budget allows.

A forecast's error grows with its reach, and cheap runs are enough to backtest it. So the ladder's largest runs are
made as large as can be paid for, and the rest fill in the sizes and lengths below them.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from cs_scaling.config.design import LadderDesign
from cs_scaling.config.transformer import TransformerConfig
from cs_scaling.study.recipe import COOLDOWN, LEAST_BATCH_TOKENS, USUAL_TOKENS_PER_PARAM, Recipe

LEAST_REACH = 10
"""Runs any nearer to the big one cost more than they tell; what is left to spend buys seeds."""
MOST_SEEDS = 3
LEAST_STEPS, WIDEST_SPAN = 90, 32
MOST_LENGTHS = 5
_SIZE_STEP = 1.05
LARGEST_HEAD_SHARE = 0.6
RATE_CHECKS, RATE_CHECKS_FROM_PARAMS = 2, 1e6
"""How many rungs also try other learning rates, in a ladder that goes beyond the sizes where the rate was measured."""


class Standard(NamedTuple):
    """The least that a ladder must have."""

    sizes: int
    span: float
    """Its largest size over its smallest."""
    lengths: int
    """Of its smallest size."""


SOUND, THIN = Standard(5, 8, 4), Standard(4, 3, 3)


@dataclass(frozen=True)
class Ladder:
    design: LadderDesign
    flops: float
    """With shared steps counted once, and with the rate checks."""
    most_flops: float
    """Of any one run."""
    rate_checks: int
    is_thin: bool


def guess_params(flops: float) -> float:
    return math.sqrt(flops / (6 * USUAL_TOKENS_PER_PARAM))


@dataclass(frozen=True)
class LadderSearch:
    recipe: Recipe
    vocab_size: int
    seq_len: int

    def best(self, budget: float, spend: float) -> Ladder | None:
        """The ladder for a big run of `budget` with the largest runs that `spend` pays for."""
        for standard in (SOUND, THIN):
            for ladder in self._shrinking(min(budget / LEAST_REACH, spend), standard):
                if ladder.flops <= spend:
                    seeds = min(MOST_SEEDS, int(spend / ladder.flops))
                    return replace(ladder, design=ladder.design.replace(seeds=seeds), flops=seeds * ladder.flops)
        return None

    def cheapest(self, standard: Standard) -> Ladder:
        return min(self._shrinking(200 * self._least_flops, standard), key=lambda ladder: ladder.flops)

    @property
    def _least_flops(self) -> float:
        """Of the smallest model's shortest run."""
        return self._per_token(1) * LEAST_STEPS * self._least_batch

    @property
    def _least_batch(self) -> int:
        return max(LEAST_BATCH_TOKENS, self.seq_len)

    def _shrinking(self, most: float, standard: Standard) -> Iterator[Ladder]:
        """The ladders that meet the standard, with largest runs that cost ever less."""
        while most > self._least_flops:
            if ladder := self._up_to(_rounded_down(most), standard):
                yield ladder
            most /= 1.03

    def _up_to(self, most: float, standard: Standard) -> Ladder | None:
        """The ladder whose runs cost at most this much each."""
        sizes, shortest = self._sizes(most, standard), LEAST_STEPS * self._least_batch
        ratios = [round(USUAL_TOKENS_PER_PARAM * 2**power) for power in range(-2, 3)]
        longest = most / self._per_token(sizes[-1])
        if sizes[0] * ratios[0] >= shortest and sizes[-1] * USUAL_TOKENS_PER_PARAM <= longest:
            lengths = {"tokens_per_param": ratios, "max_flops": most}
            tokens = {size: [size * each for each in ratios] for size in sizes}
        else:  # lengths in proportion to size would leave the smallest models too few steps, or the largest none
            unit = self._least_batch * 2 ** int(math.log2(max(longest / shortest, 1)))
            halved = [longest // unit * unit / 2**power for power in reversed(range(MOST_LENGTHS))]
            same = [int(each) for each in halved if each >= shortest]
            lengths, tokens = {"tokens": same, "max_flops": most}, dict.fromkeys(sizes, same)
        flops = [[cost for each in tokens[size] if (cost := each * self._per_token(size)) <= most] for size in sizes]
        if len(flops[0]) < standard.lengths or len(flops[-1]) < 2:
            return None
        trunks = sum((1 - COOLDOWN) * max(runs) + COOLDOWN * sum(runs) for runs in flops)
        checks = RATE_CHECKS if sizes[-1] > RATE_CHECKS_FROM_PARAMS else 0
        checking = 2 * sum(sorted(cost for runs in flops for cost in runs)[:checks])
        design = LadderDesign.model_validate({"params": sizes, **lengths})
        return Ladder(design, trunks + checking, most, checks, standard is THIN)

    def _sizes(self, most: float, standard: Standard) -> list[int]:
        """Evenly spaced counts of the recipe's own shapes. The largest is about the best size for `most` FLOPs."""
        top, ratio = guess_params(most), USUAL_TOKENS_PER_PARAM
        while top > self._size(1) and (ratio + 1) * self._size(top) * self._per_token(top) > most:
            top /= _SIZE_STEP  # attention makes a token cost more than 6·N
        bottom = max(top / WIDEST_SPAN, self._size(1))
        while bottom < top / standard.span and self._counts(bottom).head_share > LARGEST_HEAD_SHARE:
            bottom = min(1.2 * bottom, top / standard.span)
        bottom = self._size(bottom)
        while self._size(top) < standard.span * bottom * 0.95:
            top *= _SIZE_STEP
        count = max(standard.sizes, round(math.log2(top / bottom)) + 1)
        return sorted({self._size(params) for params in np.geomspace(bottom, self._size(top), count)})

    def _counts(self, params: float) -> "_Counts":
        return _counts(self.recipe, self.vocab_size, self.seq_len, round(math.log(params, _SIZE_STEP)))

    def _size(self, params: float) -> int:
        return self._counts(params).params

    def _per_token(self, params: float) -> float:
        return self._counts(params).flops_per_token


class _Counts(NamedTuple):
    params: int
    """To three digits, as the grid file gives it."""
    flops_per_token: float
    head_share: float


@cache
def _counts(recipe: Recipe, vocab_size: int, seq_len: int, rank: int) -> _Counts:
    """Of the recipe's shape that is nearest to one of a series of sizes, on which the search keeps landing."""
    model = TransformerConfig.model_validate(recipe.shape(_SIZE_STEP**rank, vocab_size) | {"qk_norm": True})
    params = model.params(vocab_size)
    head_share = 1 - model.params_non_embedding / params
    return _Counts(round(float(f"{params:.3g}")), model.flops_per_token(vocab_size, seq_len), head_share)


def _rounded_down(flops: float) -> float:
    unit = 10 ** (math.floor(math.log10(flops)) - 1)
    return math.floor(flops / unit) * unit


def nearest_power_of_two(value: float) -> int:
    return int(2 ** max(0, round(math.log2(value))))
