"""The forecast's prior, on synthetic ladders."""

import numpy as np
import pytest

from cs_scaling.laws import forecast, load_runs
from cs_scaling.laws.ensemble import TINY_DRIFT, EnsembleConfig
from cs_scaling.laws.forecasting import default_config
from cs_scaling.laws.prior import TINY_PRIOR, Prior
from tests.laws.ladders import chinchilla, ladder

WITH_PRIOR = EnsembleConfig().members[-1]
FAR = np.array([8e8]), np.array([2e10])  # a hundred times the largest run of a 3 × 3 ladder


def usual(params, tokens):
    return 1.8 + (1.2e5 / params**0.62 + 1.4e5 / tokens**0.53) ** 0.45


def far_loss(runs, member=WITH_PRIOR):
    return np.exp(member.fit(load_runs(runs)).log_loss(*FAR)).item()


def test_it_steadies_the_far_forecast_of_a_small_noisy_ladder():
    ladders = [ladder(usual, sizes=3, lengths=3, noise=0.005, seed=seed) for seed in range(8)]
    held, free = (
        np.mean([abs(far_loss(runs, member) / usual(*FAR) - 1) for runs in ladders])
        for member in (WITH_PRIOR, EnsembleConfig().members[0])
    )
    assert held < 0.02 < free / 2


def test_it_does_not_depend_on_units():
    runs = ladder(usual, noise=0.005)
    fit = WITH_PRIOR.fit(load_runs(runs * [1e3, 1e-2, 0.3]))
    assert np.exp(fit.log_loss(FAR[0] * 1e3, FAR[1] * 1e-2)) == pytest.approx(0.3 * far_loss(runs), rel=1e-4)


def test_it_yields_to_runs_that_follow_another_law():
    def steep(params, tokens):
        return 0.05 + 3e5 / params**0.8 + 2e6 / tokens**0.75

    found = forecast(ladder(steep, noise=0.002), {"params": [1e9], "tokens": [2.56e10]}).predictions.iloc[0]
    assert found["low"] < steep(1e9, 2.56e10) < found["high"]
    assert found["loss"] == pytest.approx(steep(1e9, 2.56e10), rel=0.02)


def test_runs_that_fall_steeply_only_at_first_do_not_sink_the_floor():
    def slow_start(params, tokens):
        return usual(params, tokens) + 6 * (1e15 / (params * tokens)) ** 0.5

    runs = ladder(slow_start, sizes=3, lengths=3, noise=0.01)
    assert WITH_PRIOR.fit(load_runs(runs)).coefficients["E"] > 1.8 / 2


@pytest.mark.parametrize("seed", range(4))
def test_an_undertuned_top_size_is_named_and_the_range_still_holds_the_law(seed):
    runs = ladder(noise=0.002, seed=seed)
    runs.loc[runs["params"] == runs["params"].max(), "loss"] *= 1.03
    found = forecast(runs, {"params": [1e9], "tokens": [2.56e10]})
    assert any("off the trend" in warning for warning in found.warnings)
    assert found.predictions["low"].item() < chinchilla(1e9, 2.56e10)


def test_in_another_recipe_s_ladder_far_smaller_than_the_published_ones_it_has_no_head_start():
    def odds(runs):
        weights = forecast(runs).members["weight"]
        return weights.iloc[-1] / weights.iloc[:-1].sum()

    runs = ladder(usual, noise=0.003)
    assert odds(runs) / odds(runs * [1e-3, 1e-3, 1]) == pytest.approx(1000, rel=0.05)


def tiny(params, tokens):
    return 1.0 + (0.3 * (params / 3e4) ** -0.46 + 0.55 * (tokens / 3e5) ** -0.5) ** 0.92


def of_the_recipe(runs):
    return runs.assign(run_id=runs.index.astype(str), trunk_id=runs["params"].astype(str), from_recipe="shape lr")


def test_the_recipe_s_tiny_ladders_have_a_prior_of_their_own_which_steadies_them():
    ladders = [ladder(tiny, sizes=4, lengths=4, noise=0.006, seed=seed, smallest=(1e4, 1e5)) for seed in range(6)]

    def error(runs):
        return abs(forecast(runs, {"params": [2e5], "tokens": [5e6]}).predictions["loss"].item() / tiny(2e5, 5e6) - 1)

    assert np.mean([error(of_the_recipe(runs)) for runs in ladders]) < 0.6 * np.mean(list(map(error, ladders)))


def test_the_prior_and_the_least_drift_pass_smoothly_from_the_tiny_ladders_to_the_published_ones():
    def at(largest):
        config = default_config(load_runs(of_the_recipe(ladder(smallest=(largest / 16, 1e6)))))
        return np.array([*config.members[-1].prior.centre, config.least_drift])

    assert at(9e4) == pytest.approx([*TINY_PRIOR.centre, TINY_DRIFT])
    assert at(6e6) == pytest.approx([*Prior().centre, EnsembleConfig.least_drift])
    assert at((1e5 * 5e6) ** 0.5) == pytest.approx(np.sqrt(at(9e4) * at(6e6)), rel=0.02)
