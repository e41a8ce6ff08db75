"""ClimateBench's normalised errors (Watson-Parris et al. 2022), and the predictions that a run keeps."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cs_scaling.errors import InputError

SCORED_YEARS = (2080, 2100)
GLOBAL_WEIGHT = 5
PREDICTIONS, FORMAT = "predictions.npz", 1


class Nrmse(NamedTuple):
    spatial: float
    global_: float
    total: float


def nrmse(predicted_THW: np.ndarray, true_THW: np.ndarray, latitude: np.ndarray) -> Nrmse:
    """With ⟨·⟩ the mean weighted by cos(latitude) and a bar the mean over time:

    spatial = √⟨(x̄ − ȳ)²⟩ / |⟨ȳ⟩|,  global = √(time mean of (⟨x⟩ − ⟨y⟩)²) / |⟨ȳ⟩|,  total = spatial + 5·global.
    All are NaN where ⟨ȳ⟩ is 0.
    """

    def over_globe(maps: np.ndarray) -> np.ndarray:
        return np.average(maps.mean(axis=-1, dtype=np.float64), axis=-1, weights=np.cos(np.radians(latitude)))

    error = np.subtract(predicted_THW, true_THW, dtype=np.float64)
    scale = abs(float(over_globe(true_THW).mean())) or np.nan
    spatial = float(np.sqrt(over_globe(error.mean(axis=0) ** 2))) / scale
    global_ = float(np.sqrt(np.mean(over_globe(error) ** 2))) / scale
    return Nrmse(spatial, global_, spatial + GLOBAL_WEIGHT * global_)


def scored_samples(years: np.ndarray | None, count: int) -> np.ndarray:
    """Those of 2080 to 2100; all of them, if the data has none of those years or does not say."""
    late = np.flatnonzero((years >= SCORED_YEARS[0]) & (years <= SCORED_YEARS[1])) if years is not None else ()
    return np.asarray(late) if len(late) else np.arange(count)


@dataclass(frozen=True)
class MeanMaps:
    """Each target's maps, averaged over the scored samples."""

    predicted: np.ndarray
    true: np.ndarray
    latitude: np.ndarray
    period: str


def save_predictions(folder: Path, predictions: np.ndarray, maps: MeanMaps, synthetic: bool) -> None:
    means = {"mean_predicted": maps.predicted, "mean_true": maps.true, "latitude": maps.latitude}
    labels = {"format": FORMAT, "period": maps.period, "synthetic": synthetic}
    np.savez(folder / PREDICTIONS, predictions=predictions, **means, **labels)  # type: ignore[arg-type]


def load_maps(folder: Path) -> MeanMaps:
    with np.load(folder / PREDICTIONS, allow_pickle=False) as kept:
        if kept["format"] > FORMAT:
            raise InputError(f"{folder / PREDICTIONS} was written by a newer cs_scaling; upgrade to open it.")
        return MeanMaps(kept["mean_predicted"], kept["mean_true"], kept["latitude"], str(kept["period"]))
