"""Figures of mixtures of experts."""

from collections.abc import Mapping, Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cs_scaling.plots.scales import scaled_axes
from cs_scaling.plots.style import axes, colours_of, figure_of, finished


def plot_experts(
    runs: pd.DataFrame, frontier: pd.DataFrame, *, colours: Mapping[float, str] | None = None, ax: Axes | None = None
) -> Figure:
    """`loss` against `flops` for each number of `experts`: runs as dots, and `Forecast.by_experts` as lines."""
    ax = scaled_axes(ax, "flops", "loss")
    numbers = sorted(frontier["experts"].unique())
    colours = colours or colours_of(numbers)
    for experts in numbers:
        own, line, colour = runs[runs["experts"] == experts], frontier[frontier["experts"] == experts], colours[experts]
        ax.plot(own["flops"], own["loss"], "o", color=colour, markersize=3.5, alpha=0.7)
        ax.plot(line["flops"], line["loss"], color=colour, label="dense" if experts == 1 else f"{experts:g} experts")
    return finished(ax, "upper right")


def plot_expert_loads(loads: Sequence[Sequence[float]], *, ax: Axes | None = None) -> Figure:
    """A row for each layer and a column for each expert, coloured by its load. An even share is 1."""
    ax = axes(ax, "Expert", "Layer")
    norm = TwoSlopeNorm(1, 0, max(2, *map(max, loads)))
    image = ax.imshow(loads, cmap="RdBu_r", norm=norm, aspect="auto", interpolation="none")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.grid(False)
    figure_of(ax).colorbar(image, ax=ax, label="Load")
    return figure_of(ax)
