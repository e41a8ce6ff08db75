"""Figures of the runs themselves."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from numpy.lib.stride_tricks import sliding_window_view

from cs_scaling.errors import InputError
from cs_scaling.plots.scales import scaled_axes, shade_by
from cs_scaling.plots.style import PALETTE, finished, plain

_WORST_SHOWN, _EARLY = 0.3, 0.05
_LONG_CURVE = 30


def plot_loss_curves(
    curves: pd.DataFrame,
    x: str = "tokens",
    *,
    smooth: bool = True,
    ylabel: str = "Training loss",
    ax: Axes | None = None,
) -> Figure:
    """A line for each `run_id`: its `loss` against `x`, shaded by `params`, as `load_curves` gives them.

    A run whose `status` is diverged is dashed, and may leave the frame. `smooth` averages each point of a long curve
    with a few neighbours. The frame may cut off the first twentieth of such a curve.
    """
    usable = curves[np.isfinite(curves["loss"]) & (curves["loss"] > 0) & (curves[x] > 0)].sort_values(x)
    if usable.empty:
        raise InputError(f"There is no curve to draw: no row has a positive loss and {x}.")
    ax = scaled_axes(ax, x, "loss")
    ax.set_ylabel(plain(ylabel))
    points = usable[[x, "loss"]].to_numpy(dtype=float)
    positions = list(usable.groupby("run_id").indices.values())  # of each run's points
    ends = usable.iloc[[rows[-1] for rows in positions]]
    broken = (usable["status"] == "diverged").to_numpy() if "status" in usable else np.zeros(len(usable), bool)
    sound = np.array([not broken[rows[0]] for rows in positions])
    colours: Any = PALETTE[0]
    if "params" in ends and (ends["params"] > 0).all():
        colours = shade_by(ax, ends["params"], "params").to_rgba(ends["params"].to_numpy())[sound]
    width, alpha = (1.2, 0.9) if len(positions) <= 60 else (0.7, 0.6)
    lines = [_smoothed(points[rows]) if smooth else points[rows] for rows in positions if not broken[rows[0]]]
    ax.add_collection(LineCollection(lines, colors=colours, linewidths=width, alpha=alpha))
    dots = np.reshape([line[-1] for line in lines], (-1, 2))
    ax.scatter(dots[:, 0], dots[:, 1], s=12 * width, c=colours, linewidths=0, zorder=3)
    if lost := [points[rows] for rows in positions if broken[rows[0]]]:
        style = {"colors": PALETTE[1], "linewidths": width, "linestyles": "--", "alpha": alpha, "label": "Diverged"}
        ax.add_collection(LineCollection(lost, **style))  # type: ignore[arg-type]
    # The first steps fall so far that they would squeeze the rest.
    along = usable.groupby("run_id")[x]
    early = ((usable[x] < _EARLY * along.transform("max")) & (along.transform("size") >= _LONG_CURVE)).to_numpy()
    framed = points[~early] if broken.all() else points[~broken & ~early]
    ax.set(xlim=(points[~early, 0].min() / 1.1, points[:, 0].max() * 1.3))
    ax.set(ylim=(framed[:, 1].min() / 1.04, framed[:, 1].max() * (1.2 if lost else 1.04)))
    return finished(ax, "lower left")


def _smoothed(points: np.ndarray) -> np.ndarray:
    """Both coordinates are averaged, in logarithms, so that a power law stays where it is."""
    if len(np.unique(points[:, 0])) < _LONG_CURVE or points[-11, 0] == points[-1, 0]:
        return points
    logs = np.log(points)
    # Mirroring keeps the ends where they are, so the last is first moved onto the trend of its neighbours.
    logs[-1, 1] = np.polyfit(logs[-11:, 0] - logs[-1, 0], logs[-11:, 1], 1)[1]
    padded = np.pad(logs, [(5, 5), (0, 0)], mode="reflect", reflect_type="odd")
    window = np.hanning(13)[1:-1]
    return np.exp(sliding_window_view(padded, 11, axis=0) @ window / window.sum())


def plot_track(expected: pd.DataFrame, seen: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """Each `run_id`'s `loss` against `tokens`, over the expected `loss` with its band from `low` to `high`."""
    ax = scaled_axes(ax, "tokens", "loss")
    ax.fill_between(expected["tokens"], expected["low"], expected["high"], color=PALETTE[1], alpha=0.15, linewidth=0)
    ax.plot(expected["tokens"], expected["loss"], "--", color=PALETTE[1], label="Expected, with its 90% band")
    for number, (_, rows) in enumerate(seen.groupby("run_id")):
        ax.plot(rows["tokens"], rows["loss"], "o-", color=PALETTE[0], markersize=3, label=None if number else "Trained")
    return finished(ax, "upper right")


def plot_norms(curves: pd.DataFrame, spikes: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """Each `run_id`'s `gradient_norm` and `update_norm` against `step`, with a cross for each row of `spikes`."""
    ax = scaled_axes(ax, "step", "Norm", log=(False, True))
    for colour, name in zip(PALETTE, ("gradient_norm", "update_norm"), strict=False):
        for number, (_, rows) in enumerate(curves.groupby("run_id")):
            label = None if number else name.partition("_")[0].capitalize()
            ax.plot(rows["step"], rows[name], color=colour, linewidth=1.2, label=label)
        if len(spikes):
            ax.scatter(spikes["step"], spikes[name], marker="x", color=colour, zorder=3)
    return finished(ax)


def plot_sensitivity(runs: pd.DataFrame, x: str = "lr", *, ax: Axes | None = None) -> Figure:
    """What a wrong `x`, such as the rate, costs: a line for each `params` and `tokens`, relative to its best `loss`.

    Seeds are averaged, and where both rate and batch size vary the other is at its best. A run whose `status` is
    diverged is a cross at the top.
    """
    tuned = list(dict.fromkeys([x, *(name for name in ("lr", "batch_tokens", "batch_size") if name in runs)]))
    done = runs[(runs["loss"] > 0) & np.isfinite(runs["loss"]) & (runs[x] > 0)]
    pair = ["params", "tokens"]
    losses = done.groupby([*pair, *tuned], dropna=False)["loss"].mean().groupby([*pair, x]).min().reset_index()
    losses = losses[losses.groupby(pair)[x].transform("size") > 1]
    if losses.empty:
        raise InputError(f"There is nothing to draw: no size and length was trained with two values of {x}.")
    losses = losses.assign(excess=losses["loss"] / losses.groupby(pair)["loss"].transform("min") - 1)

    ax = scaled_axes(ax, x, "Loss above the best", log=(True, False))
    shaded = "params" if losses["params"].nunique() > 1 else "tokens"
    shades = shade_by(ax, losses[shaded], shaded).to_rgba(losses[shaded].to_numpy())
    points, positions = losses[[x, "excess"]].to_numpy(), losses.groupby(pair).indices
    colours = shades[[rows[0] for rows in positions.values()]]
    width, alpha = (1.2, 0.85) if len(positions) <= 30 else (0.7, 0.5)
    lines = [points[rows] for rows in positions.values()]
    ax.add_collection(LineCollection(lines, colors=colours, linewidths=width, alpha=alpha))
    sizes = np.where(losses["excess"] == 0, 36, 9 * width)
    ax.scatter(losses[x], losses["excess"], s=sizes, c=shades, linewidths=0, zorder=3)
    top = float(np.clip(losses["excess"].max(), 0.002, _WORST_SHOWN))
    if "status" in runs and len(lost := runs.loc[(runs["status"] == "diverged") & (runs[x] > 0), x].unique()):
        ax.scatter(lost, np.full(len(lost), 1.06 * top), marker="x", color=PALETTE[1], zorder=4)
        place = {"xytext": (4, -15), "textcoords": "offset points", "ha": "right"}
        ax.annotate("diverged", (lost.max(), 1.06 * top), color=PALETTE[1], **place)  # type: ignore[arg-type]
    ax.set(ylim=(-0.04 * top, 1.1 * top))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    return finished(ax)
