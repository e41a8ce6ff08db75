"""Ticks and colours for quantities that span orders of magnitude."""

import math
from typing import cast

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.ticker import FixedLocator, FuncFormatter, Locator, MaxNLocator, NullLocator

from cs_scaling.io.units import format_count
from cs_scaling.plots.style import axes, plain

SHADES = ListedColormap(colormaps["viridis"](np.linspace(0, 0.88, 64)))
"""Viridis without its yellow end, which is hard to see on white."""
LABELS = {
    "flops": "Training FLOPs", "params": "Parameters", "tokens": "Tokens", "step": "Step", "lr": "Learning rate",
    "batch_tokens": "Batch size, in tokens", "batch_size": "Batch size", "loss": "Loss",
}  # fmt: skip
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def label(column: str) -> str:
    """What an axis calls a column: our words for it, or else the user's name."""
    return plain(LABELS.get(column, column))


def power_of_ten(value: float) -> str:
    """Three significant digits, as in 3.2×10¹⁸. Plain text, since matplotlib is slow to set mathematics."""
    digits, _, exponent = f"{value:.2e}".partition("e")
    power = "10" + str(int(exponent)).translate(_RAISED)
    return power if float(digits) == 1 else f"{float(digits):g}×{power}"


class _RoundTicks(Locator):
    """A handful of round values on a logarithmic axis, however narrow or wide it is."""

    def __init__(self, most: int, fine: bool) -> None:
        self.most, self.evenly_below = most, 3 if fine else 5
        self.even = MaxNLocator(7 if fine else 5, steps=[1, 2, 5, 10])
        self.choices: list[tuple[float, ...]] = [*([(1, 1.5, 2, 3, 5, 7)] if fine else []), (1, 2, 5), (1, 3), (1,)]

    def __call__(self) -> list[float]:
        low, high = sorted(cast(Axis, self.axis).get_view_interval())
        if high < self.evenly_below * low:
            return [tick for tick in self.even.tick_values(low, high) if low <= tick <= high]
        decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        for steps in self.choices:
            ticks = [tick for power in decades for step in steps if low <= (tick := step * 10.0**power) <= high]
            if len(ticks) <= self.most:
                break
        return ticks[:: math.ceil(len(ticks) / 8)]


def round_ticks(axis: Axis, quantity: str) -> None:
    """Mark a logarithmic axis as people write that quantity: 10¹⁸ FLOPs, 30M parameters, a loss of 2.5."""
    counted = quantity in ("params", "tokens", "step", "batch_tokens")
    write = power_of_ten if quantity == "flops" else format_count if counted else "{:.5g}".format
    axis.set_major_locator(_RoundTicks(5 if quantity == "flops" else 7, fine=quantity == "loss"))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: write(value)))


def scaled_axes(ax: Axes | None, x: str, y: str, *, ylabel: str = "", log: tuple[bool, bool] = (True, True)) -> Axes:
    """Axes for the columns `x` and `y`, with round ticks on those that are logarithmic."""
    ax = axes(ax, label(x), ylabel or label(y), logx=log[0], logy=log[1])
    for axis, quantity, logarithmic in zip((ax.xaxis, ax.yaxis), (x, y), log, strict=True):
        if logarithmic:
            round_ticks(axis, quantity)
    return ax


def shade_by(ax: Axes, values: pd.Series, quantity: str) -> ScalarMappable:
    """Colours for positive values, with a colour bar if they differ."""
    distinct = np.unique(values.to_numpy(dtype=float))
    if len(distinct) < 2:
        return ScalarMappable(LogNorm(distinct[0] / 2, distinct[0] * 4), SHADES)
    shades = ScalarMappable(LogNorm(distinct[0], distinct[-1]), SHADES)
    bar = ax.figure.colorbar(shades, ax=ax, label=label(quantity), pad=0.02)
    round_ticks(bar.ax.yaxis, quantity)
    if len(distinct) <= 9 and np.diff(shades.norm(distinct)).min() > 0.06:  # few values, so each gets a mark
        bar.ax.yaxis.set_major_locator(FixedLocator(distinct.tolist()))
    bar.ax.spines[:].set_visible(False)
    bar.ax.set_box_aspect(30)
    return shades
