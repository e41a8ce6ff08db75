import numpy as np
import pandas as pd
import pytest

from cs_scaling import InputError
from cs_scaling.plots import plot_loss_curves, plot_sensitivity
from tests.laws.ladders import ladder, with_rates


def test_smoothing_calms_a_curve_and_keeps_its_trend():
    tokens = np.arange(1.0, 101) ** 2
    curve = pd.DataFrame({"run_id": "a", "tokens": tokens, "loss": tokens**-0.1 * (1 + 0.05 * (-1) ** np.arange(100))})
    [raw], [smooth] = (plot_loss_curves(curve, smooth=s).axes[0].collections[0].get_segments() for s in (False, True))
    assert raw[:, 1].tolist() == curve["loss"].tolist()
    assert smooth[5:, 1] == pytest.approx(smooth[5:, 0] ** -0.1, rel=0.01)
    assert smooth[[0, -1], 0] == pytest.approx([1, 10_000])


@pytest.mark.parametrize(("points", "is_whole"), [(6, True), (100, False)])
def test_only_a_long_curve_has_its_start_cut_off(points, is_whole):
    tokens = np.geomspace(1, 100, points)
    ax = plot_loss_curves(pd.DataFrame({"run_id": "a", "tokens": tokens, "loss": 5 / tokens**0.1})).axes[0]
    assert (ax.get_xlim()[0] < 1, ax.get_ylim()[1] > 5) == (is_whole, is_whole)


def test_a_diverged_run_does_not_stretch_the_frame():
    sound = pd.DataFrame({"run_id": "a", "status": "done", "params": 10, "tokens": [1, 2, 3], "loss": [5, 4, 3]})
    ax = plot_loss_curves(pd.concat([sound, sound.assign(run_id="b", status="diverged", loss=[5, 1e9, np.nan])])).axes[
        0
    ]
    assert ax.get_ylim()[1] < 7
    assert ax.get_legend_handles_labels()[1] == ["Diverged"]


def test_sensitivity_is_each_rates_loss_above_the_best_with_the_batch_at_its_best():
    runs = with_rates(ladder(sizes=2, lengths=1)).assign(batch_size=8)
    runs = pd.concat([runs, runs.assign(batch_size=64, loss=2 * runs["loss"])])
    lines = plot_sensitivity(runs).axes[0].collections[0].get_segments()
    assert np.array(lines) == pytest.approx(np.array([[(5e-4, 0.02), (1e-3, 0), (2e-3, 0.02)]] * 2))


def test_with_nothing_to_draw_they_say_why():
    with pytest.raises(InputError, match="two values of lr"):
        plot_sensitivity(ladder().assign(lr=1e-3))
    with pytest.raises(InputError, match="no curve"):
        plot_loss_curves(ladder().assign(run_id="a", loss=np.nan))
