"""The range of the best size, and the limits that move it. The ladders are synthetic."""

import numpy as np
import pytest

from cs_scaling.laws import forecast
from tests.laws.ladders import best_size, chinchilla, ladder

BUDGET = 1e21


@pytest.fixture(scope="module")
def exact():
    return forecast(ladder(), budgets=BUDGET)


def width(row):
    return row["params_high"] / row["params_low"]


def loss_at(params, flops=BUDGET):
    return chinchilla(params, flops / 6 / params)


def test_each_end_of_the_range_costs_what_the_law_says(exact):
    best = exact.predictions.iloc[0]
    assert best["params_low"] < best_size(BUDGET) < best["params_high"]
    for end in ("params_low", "params_high"):
        assert best[f"{end}_cost"] == pytest.approx(loss_at(best[end]) / loss_at(best["params"]) - 1, rel=0.01)
    assert exact.allocate(BUDGET).params_interval == (best["params_low"], best["params_high"])


def test_the_range_grows_with_reach_and_with_noise(exact):
    near, far = width(exact.frontier([2e19, 1e23]))
    assert far > 2 * near
    assert width(forecast(ladder(noise=0.02), budgets=2e19).predictions.iloc[0]) > 1.1 * near


def test_the_range_holds_the_true_best_size_of_noisy_ladders():
    rows = [forecast(ladder(noise=0.005, seed=seed), budgets=1.5e20).predictions.iloc[0] for seed in range(6)]
    assert all(row["params_low"] < best_size(1.5e20) < row["params_high"] < 2.2 * row["params"] for row in rows)


def test_a_given_run_has_no_range_of_sizes():
    table = forecast(ladder(), {"params": [1e9], "tokens": [1e10]}, BUDGET, law="chinchilla").predictions
    assert table["params_low"].isna().tolist() == [True, False]


def test_a_model_that_will_be_served_is_the_smaller_one_that_the_law_asks_for():
    best = forecast(ladder(), budgets=BUDGET, law="chinchilla", inference_tokens="200B").predictions.iloc[0]
    sizes = np.geomspace(1e8, 2e9, 3000)
    losses = chinchilla(sizes, (BUDGET - 2 * sizes * 2e11) / (6 * sizes))
    assert best["params"] == pytest.approx(sizes[losses.argmin()], rel=0.01)
    assert best["params"] * (6 * best["tokens"] + 2 * 2e11) == pytest.approx(BUDGET)


def test_a_limit_on_size_holds_for_the_range_too_and_the_rest_goes_to_tokens():
    best = forecast(ladder(), budgets=BUDGET, law="chinchilla", max_params="300M").predictions.iloc[0]
    assert best["params"] == best["params_high"] == 3e8
    assert best["loss"] == pytest.approx(loss_at(3e8), rel=1e-4)


def test_scarce_data_asks_for_a_larger_model_and_gives_a_higher_loss(exact):
    scarce = forecast(ladder(), budgets=BUDGET, unique_tokens="10B").predictions.iloc[0]
    assert (scarce[["params", "loss"]] > exact.predictions.iloc[0][["params", "loss"]] * [1.2, 1.01]).all()


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_without_a_best_size_the_figure_has_the_runs_own_best():
    runs = ladder(lambda params, tokens: 2 + 1100 / tokens**0.31, noise=0.001)
    found = forecast(runs, {"params": 3e9, "tokens": 6e10})
    line = found.plot().axes[0].lines[0].get_ydata()
    assert found.no_best_size and [line[0], line[-1]] == [runs["loss"][0], runs["loss"].min()]
