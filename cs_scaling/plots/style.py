"""What all figures share."""

from collections.abc import Hashable, Iterable
from io import BytesIO
from itertools import cycle
from typing import Any, Literal, cast

from matplotlib.axes import Axes
from matplotlib.figure import Figure

PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
"""Okabe and Ito's colours, which colour-blind readers can tell apart."""


class NotebookFigure(Figure):
    """Shows in a notebook even if pyplot, which tells IPython how to draw figures, was never used."""

    def _repr_png_(self) -> bytes:
        self.savefig(png := BytesIO(), format="png")
        return png.getvalue()


def colours_of(groups: Iterable[Hashable]) -> dict[Any, str]:
    """A colour for each group, which differ for up to eight. Figures that are given the same mapping agree."""
    return dict(zip(dict.fromkeys(groups), cycle((*PALETTE, "#882255"))))


def axes(ax: Axes | None, xlabel: str, ylabel: str, *, logx: bool = False, logy: bool = False) -> Axes:
    """Label and style `ax`, or the axes of a new figure. pyplot and its global settings are left alone."""
    if ax is None:
        ax = NotebookFigure(figsize=(6.4, 4.2), layout="constrained").add_subplot()
        ax.set_prop_cycle(color=PALETTE)
    ax.set(xlabel=xlabel, ylabel=ylabel, xscale="log" if logx else "linear", yscale="log" if logy else "linear")
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.2)
    return ax


def plain(label: object) -> str:
    """A user's text as a label, so that matplotlib neither reads `$` as mathematics nor hides a leading `_`."""
    text = str(label).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def finished(ax: Axes, legend_at: Literal["best", "upper left", "upper right", "lower left"] = "best") -> Figure:
    """The figure, with a legend if anything in it has a label. Its frame keeps its marks from passing for data."""
    if ax.get_legend_handles_labels()[0]:
        ax.legend(edgecolor="0.6", framealpha=0.4, loc=legend_at)
    return figure_of(ax)


def figure_of(ax: Axes) -> Figure:
    return cast(Figure, ax.get_figure(root=True))
