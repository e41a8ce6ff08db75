"""How to split a budget between model size and tokens."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from cs_scaling.errors import InputError
from cs_scaling.io.units import positive
from cs_scaling.laws.arguments import Amount

LossAt = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""The loss at (params, tokens)."""

NEARLY_AS_GOOD = 0.005


@dataclass(frozen=True)
class Allocation:
    """The best size and length for `flops`, which covers training and any inference load.

    `nearly_as_good` is the range of sizes within 0.5% of the best loss at this budget, and `params_interval` is the
    90% range of the best size, which for a `Law` is its bootstrap's; each is None where the law can't give it.
    `params` are those active for a token, in a model with so many `experts`.
    """

    flops: float
    params: float
    tokens: float
    loss: float
    nearly_as_good: tuple[float, float] | None = None
    params_interval: tuple[float, float] | None = None
    experts: float = 1.0


@dataclass(frozen=True)
class FlopCount:
    """A table's FLOPs as 6·N·D·exp(excess·(N/params)^−decay): attention's share fades as models grow."""

    excess: float = 0.0
    decay: float = 0.0
    params: float = 1.0

    @classmethod
    def of(cls, rows: pd.DataFrame) -> "FlopCount":
        excess = np.log(rows["flops"] / (6 * rows["params"] * rows["tokens"])).to_numpy()
        typical, size = float(np.median(excess)), np.log(rows["params"].to_numpy())
        if abs(typical) < 0.005:  # rounding in the table
            return cls()
        if np.any(excess * typical <= 0) or np.ptp(size) < 0.01:
            return cls(typical)
        slope, level = np.polyfit(size - size.mean(), np.log(np.abs(excess)), 1)
        return cls(math.copysign(math.exp(level), typical), float(np.clip(-slope, 0, 1)), math.exp(size.mean()))

    def per_token(self, params: np.ndarray | float) -> np.ndarray:
        """Training FLOPs for one token."""
        growth = np.minimum((np.asarray(params) / self.params) ** -self.decay, 10)  # keeps the cost rising with N
        return 6 * np.asarray(params) * np.exp(self.excess * growth)

    def params_for(self, per_token: np.ndarray | float) -> np.ndarray:
        """The size at which a token costs this much."""
        params = np.asarray(per_token) / 6
        for _ in range(50):  # the cost is nearly proportional to the size, so this converges
            params = params * per_token / self.per_token(params)
        return params


@dataclass(frozen=True)
class CostModel:
    """What a run costs: training, and a third as much for each token of inference to come."""

    count: FlopCount = FlopCount()
    inference_tokens: float = 0.0
    max_tokens: float = math.inf
    max_params: float = math.inf
    max_params_total: float = math.inf
    """What this allows depends on the number of experts, so whoever knows that lowers `max_params` to match."""

    def limited(
        self,
        inference_tokens: Amount = 0,
        unique_tokens: Amount | None = None,
        max_params: Amount | None = None,
        max_params_total: Amount | None = None,
    ) -> "CostModel":
        """With those of the options of `allocate` that a user gave."""
        cost = self
        if inference_tokens:
            cost = replace(cost, inference_tokens=positive("inference_tokens", inference_tokens, "1e12"))
        if unique_tokens is not None:
            cost = replace(cost, max_tokens=positive("unique_tokens", unique_tokens, "1e11"))
        if max_params_total is not None:
            cost = replace(cost, max_params_total=positive("max_params_total", max_params_total, "30B"))
        return cost if max_params is None else replace(cost, max_params=positive("max_params", max_params, "7B"))

    def tokens(self, flops: np.ndarray | float, params: np.ndarray) -> np.ndarray:
        return np.clip(flops / self.count.per_token(params) - self.inference_tokens / 3, 0, self.max_tokens)

    def largest(self, flops: float) -> float:
        """The largest size allowed, or that leaves a hundredth of the budget for training once it has been served."""
        if not self.inference_tokens:
            return self.max_params
        return min(self.max_params, self.count.params_for(0.99 * 3 * flops / self.inference_tokens).item())

    def _losses(self, surface: LossAt, flops: float, params: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            tokens = self.tokens(flops, params)
            losses = surface(params, tokens)
        return np.where(np.isfinite(losses) & (tokens > 0), losses, np.inf)

    def best_params(self, surface: LossAt, flops: float) -> np.ndarray:
        """The best size under each of the surfaces that `surface` evaluates at once, by ever finer grids."""
        grid = np.linspace(0, math.log(max(flops / 6, 2)), 129)[None, :]
        for _ in range(10):
            losses = self._losses(surface, flops, np.exp(grid))
            grid = np.broadcast_to(grid, losses.shape)
            best = np.take_along_axis(grid, losses.argmin(axis=1)[:, None], axis=1)
            grid = np.maximum(best + np.ptp(grid, axis=1, keepdims=True) * np.linspace(-1, 1, 17) / 16, 0)
        return np.minimum(np.exp(best[:, 0]), self.max_params)

    def run(self, surface: LossAt, flops: float, params: float) -> Allocation:
        """What the budget buys at this size."""
        size = np.array([params])
        if not math.isfinite(loss := self._losses(surface, flops, size).item()):
            raise InputError(f"A budget of {flops:.3g} FLOPs leaves nothing for training. Give a larger one.")
        return Allocation(flops, float(params), self.tokens(flops, size).item(), loss)

    def allocate(self, surface: LossAt, flops: float) -> Allocation:
        best = self.run(surface, flops, self.best_params(surface, flops).item())
        sizes = np.minimum(best.params * np.exp(np.linspace(-7, 7, 2801)), self.max_params)
        near = sizes[self._losses(surface, flops, sizes).ravel() <= best.loss + abs(best.loss) * NEARLY_AS_GOOD]
        return replace(best, nearly_as_good=(float(near[0]), float(near[-1])))

    def best_loss(self, surface: LossAt, flops: float) -> float:
        return self._losses(surface, flops, self.best_params(surface, flops)).item()


def budget_for(best_loss: Callable[[float], float], loss: float) -> float:
    """The smallest budget that reaches `loss`."""
    low, high = 1.0, 1e45
    if (floor := best_loss(high)) > loss:
        raise InputError(f"No budget reaches a loss of {loss:g}: the law levels off at {floor:.4g}. Aim above that.")
    for _ in range(44):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if best_loss(middle) > loss else (low, middle)
    return high
