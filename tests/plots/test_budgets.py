import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from cs_scaling import plots
from cs_scaling.plots.scales import power_of_ten
from tests.laws.ladders import best_size, isoflop_runs

FLOPS = np.geomspace(1e18, 1e21, 4)


@pytest.mark.parametrize("misses", [0, np.tile([0.01, -0.01, 0.002, 0, -0.004], 4)], ids=["exact", "whole steps"])
def test_isoflop_has_a_line_for_each_budget_on_the_axes_that_it_is_given(misses):
    runs, ax = isoflop_runs(), Figure().add_subplot()
    runs["flops"] *= 1 + misses
    assert plots.plot_isoflop(runs, ax=ax) is ax.figure
    lines = [line.get_ydata().tolist() for line in ax.lines if line.get_linestyle() == "-"]
    assert lines == runs["loss"].to_numpy().reshape(4, 5).tolist()


def test_a_loss_that_falls_fourfold_has_marks_at_both_ends():
    ax = plots.plot_frontiers({"": pd.DataFrame({"flops": FLOPS, "loss": [2.2, 1.4, 0.9, 0.55]})}).axes[0]
    assert ax.get_yticks() == pytest.approx([0.7, 1, 1.5, 2])


def test_errors_of_rounding_are_not_magnified_and_a_short_reach_has_few_marks():
    ax = plots.plot_backtest(pd.DataFrame({"fold": 1, "reach": [2, 4], "error": [1e-9, -1e-9]})).axes[0]
    assert ax.get_ylim() == (-0.001, 0.001)
    assert ax.get_xticks() == pytest.approx([2, 2.5, 3, 3.5, 4])


def test_a_range_is_drawn_however_wide_beyond_the_runs_but_not_among_them():
    runs = pd.DataFrame({"flops": FLOPS[:3], "params": 1e8, "loss": [3, 2.7, 2.5]})
    frontier = pd.DataFrame({"flops": FLOPS, "params": 1e8, "loss": [3, 2.7, 2.5, 2.3]})
    frontier = frontier.assign(low=[0.5, 2.6, 2.4, 1.5], high=[18, 2.8, 2.6, 3.5])
    band = plots.plot_frontier(runs, frontier).axes[0].collections[1].get_paths()[0].vertices
    assert (band[:, 0].min(), band[:, 1].min(), band[:, 1].max()) == (FLOPS[1], 1.5, 3.5)


def test_the_allocation_states_its_exponents():
    best = pd.DataFrame({"flops": FLOPS, "params": best_size(FLOPS), "tokens": FLOPS / 6 / best_size(FLOPS)})
    labels = plots.plot_allocation(best, largest=1e20).axes[0].get_legend_handles_labels()[1]
    assert labels == [
        "Tokens, growing as compute^0.52",
        "Parameters, growing as compute^0.48",
        "Beyond the largest run",
    ]


def test_a_recipes_name_is_not_read_as_mathematics():
    figure = plots.plot_frontiers({r"_costs $\bad{ or $2": pd.DataFrame({"flops": FLOPS, "loss": [4, 3, 2.5, 2.2]})})
    figure.savefig(io.BytesIO(), format="pdf")
    assert len(figure.axes[0].get_legend().get_texts()) == 1


@pytest.mark.parametrize(("value", "text"), [(1e18, "10¹⁸"), (3.2e9, "3.2×10⁹"), (9.999e20, "10²¹"), (2e-3, "2×10⁻³")])
def test_powers_of_ten_are_written_as_in_print(value, text):
    assert power_of_ten(value) == text


def test_a_figure_gives_a_notebook_its_own_picture():
    assert plots.plot_isoflop(isoflop_runs())._repr_png_().startswith(b"\x89PNG")
