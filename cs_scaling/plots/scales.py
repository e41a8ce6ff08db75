"""Ticks and colours for quantities that span orders of magnitude."""

import math
from typing import Literal, cast

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.colorbar import Colorbar
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, FuncFormatter, Locator, MaxNLocator, NullLocator

from cs_scaling.units import format_count

SHADES = ListedColormap(colormaps["viridis"](np.linspace(0, 0.88, 64)))
"""Viridis without its yellow end, which is hard to see on white."""
LABELS = {
    "flops": "Training FLOPs", "params": "Parameters", "tokens": "Tokens", "step": "Step", "lr": "Learning rate",
    "batch_tokens": "Batch size, in tokens", "batch_size": "Batch size",
}  # fmt: skip
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def power_of_ten(value: float) -> str:
    """Three significant digits, as in 3.2×10¹⁸. Plain text, since matplotlib is slow to set mathematics."""
    digits, _, exponent = f"{value:.2e}".partition("e")
    power = "10" + str(int(exponent)).translate(_RAISED)
    return power if float(digits) == 1 else f"{float(digits):g}×{power}"


class _RoundTicks(Locator):
    """A handful of round values on a logarithmic axis, however narrow or wide it is."""

    def __init__(self, most: int, fine: bool) -> None:
        self.most = most
        self.choices: list[tuple[float, ...]] = [*([(1, 1.5, 2, 3, 5, 7)] if fine else []), (1, 2, 5), (1, 3), (1,)]

    def __call__(self) -> list[float]:
        low, high = sorted(cast(Axis, self.axis).get_view_interval())
        if high < 5 * low:
            return [tick for tick in MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(low, high) if low <= tick <= high]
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


def shade_by(ax: Axes, values: pd.Series, quantity: str) -> ScalarMappable:
    """Colours for positive values, with a colour bar if they differ."""
    distinct = np.unique(values.to_numpy(dtype=float))
    if len(distinct) < 2:
        return ScalarMappable(LogNorm(distinct[0] / 2, distinct[0] * 4), SHADES)
    shades = ScalarMappable(LogNorm(distinct[0], distinct[-1]), SHADES)
    mark_bar(ax.figure.colorbar(shades, ax=ax, label=LABELS[quantity], pad=0.02), distinct, quantity)
    return shades


def mark_bar(bar: Colorbar, values: np.ndarray, quantity: str) -> None:
    """Mark each of a few values on a logarithmic colour bar, or else round ones."""
    distinct = np.unique(values)
    round_ticks(bar.ax.yaxis, quantity)
    if len(distinct) <= 9 and np.diff(bar.norm(distinct)).min() > 0.06:
        bar.ax.yaxis.set_major_locator(FixedLocator(distinct.tolist()))
    bar.ax.spines[:].set_visible(False)
    bar.ax.set_box_aspect(30)


def finished(ax: Axes, legend_at: Literal["best", "upper left", "upper right", "lower left"] = "best") -> Figure:
    """The figure, with a legend if anything in it has a label."""
    if ax.get_legend_handles_labels()[0]:
        ax.legend(frameon=False, loc=legend_at)
    return cast(Figure, ax.get_figure(root=True))
