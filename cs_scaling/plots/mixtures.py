"""The figure of a study of data mixtures."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from cs_scaling.plots.style import PALETTE, axes, figure_of, plain

_MARKS = {"best": ("*", 14, PALETTE[1]), "uniform": ("|", 14, "black"), "natural": ("d", 6, PALETTE[3])}


def plot_mixtures(tried: pd.DataFrame, losses: np.ndarray, compared: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """A row for each source, which are the columns of both tables: each run's weight of it, shaded by the run's loss.

    `compared` has any of the rows `best`, `uniform` and `natural`.
    """
    is_own = ax is None
    ax, places = axes(ax, "Weight", ""), np.arange(tried.shape[1])
    if is_own:
        figure_of(ax).set_figheight(min(20, max(4.2, 1.4 + 0.3 * len(places))))
    spread = np.linspace(-0.25, 0.25, len(tried))[:, None]
    shades = np.repeat(losses, len(places))
    dots = ax.scatter(tried.to_numpy().ravel(), (places + spread).ravel(), 14, shades, cmap="viridis", linewidths=0)
    for name, weights in compared.iterrows():
        marker, size, colour = _MARKS[str(name)]
        ax.plot(weights, places, marker, markersize=size, color=colour, label=str(name).capitalize())
    ax.set_yticks(places, list(map(plain, tried.columns)))
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.invert_yaxis()
    ax.legend(frameon=False, ncols=3, loc="lower left", bbox_to_anchor=(0, 1))
    figure_of(ax).colorbar(dots, ax=ax, label="Loss")
    return figure_of(ax)
