"""A climate sweep's part of the report."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cs_scaling.plots.scales import scaled_axes
from cs_scaling.plots.section import Section
from cs_scaling.plots.style import NotebookFigure, figure_of, plain
from cs_scaling.runner import Result
from cs_scaling.tasks.climate.config import TARGETS
from cs_scaling.tasks.climate.dataset import SYNTHETIC
from cs_scaling.tasks.climate.evaluation import load_predictions

UNITS = dict(zip(TARGETS, ("K", "K", "mm/day", "mm/day"), strict=True))


def sections(runs: pd.DataFrame, results: Mapping[str, Result]) -> list[Section]:
    """The scores, maps and epochs of the run with the least loss."""
    done = runs[(runs["status"] == "done") & runs["run_id"].isin(list(results))]
    if done.empty:
        return []
    best = done.loc[done["loss"].idxmin()]
    result, synthetic = results[best["run_id"]], best["data_source"] == "synthetic"
    label = " (synthetic data)" if synthetic else ""
    kept = load_predictions(result.folder)
    scores = {part: [best[f"nrmse_{part}.{name}"] for name in TARGETS] for part in ("spatial", "global", "total")}
    paragraphs = [
        f"The run with the least loss is {best['run_id']}: {best['config.model.filters']:.0f} filters and "
        f"{best['config.model.units']:.0f} units, {best['params_per_target']:,.0f} parameters in each branch, "
        f"{best['epochs']:.0f} epochs of {best['unique_tokens']:,.0f} samples. Its mean squared error is "
        f"{best['loss']:.3g}, against {best['baseline_mse']:.3g} for predicting the training set's mean maps."
        + f" {SYNTHETIC}"
        * synthetic,
        f"The table has its normalised errors (NRMSE) over {kept['period']}; the total is spatial + 5 × global. "
        "Wherever this report says tokens, they are samples seen.",
    ]
    epochs = _plot_epochs(pd.DataFrame(result.outcome.details["epochs"]), f"Training{label}")
    figure = _plot_maps(kept["mean_true"], kept["mean_predicted"], kept["latitude"])
    figure.suptitle(f"Means over {kept['period']}{label}")
    figures = [
        (figure, f"The truth, the prediction and their difference, as means over {kept['period']}{label}."),
        (epochs, f"The training error of each epoch{label}."),
    ]
    table = pd.DataFrame({"target": TARGETS, **scores})
    return [Section(f"The best emulator{label}", paragraphs, figures, table)]


def _plot_maps(true: np.ndarray, predicted: np.ndarray, latitude: np.ndarray) -> Figure:
    """A row for each target, north up: the truth and the prediction on one scale, and the error on its own."""
    titles = [f"{name} ({unit})" for name, unit in UNITS.items()]
    figure = NotebookFigure(figsize=(7.2, 0.5 + 1.35 * len(titles)), layout="constrained")
    northward = np.argsort(latitude)
    rows = figure.subplots(len(titles), 3, squeeze=False)
    for row, title, truth, prediction in zip(rows, titles, true, predicted, strict=True):
        shared, error = max(np.abs(truth).max(), np.abs(prediction).max()), prediction - truth
        panels = ((title, truth, shared), ("predicted", prediction, shared), ("error", error, np.abs(error).max()))
        for ax, (name, values, limit) in zip(row, panels, strict=True):
            image = ax.imshow(values[northward], "RdBu_r", vmin=-limit, vmax=limit, origin="lower", aspect="auto")
            ax.set(xticks=[], yticks=[])
            ax.set_title(plain(name), fontsize="small")
            if ax is not row[0]:
                figure.colorbar(image, ax=ax)
    return figure


def _plot_epochs(epochs: pd.DataFrame, title: str) -> Figure:
    ax = scaled_axes(None, "Epoch", "loss", ylabel="Mean squared error", log=(False, True))
    ax.plot(epochs["epoch"], epochs["mse"], marker=".")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set_title(title)
    return figure_of(ax)
