from dataclasses import replace

import numpy as np
import pytest

from cs_scaling.laws import fit, forecast
from cs_scaling.laws.next_runs import ForecastVariance, choose_runs
from tests.laws.ladders import chinchilla, ladder

RUNGS = np.array([(size, size * ratio) for size in 1e7 * 2.0 ** np.arange(8) for ratio in (5, 20, 80, 320)])
COSTS = 6 * RUNGS.prod(axis=1)
TARGET = (2e9, 6e10)


@pytest.fixture(scope="module")
def ensemble():
    return forecast(ladder(sizes=4, lengths=4), law="chinchilla").ensemble


def test_the_expected_error_is_that_of_least_squares_refitted_to_noisy_runs(ensemble):
    plain = replace(ensemble, weights=np.array([1.0, 0, 0]), scatter=1e-4, least_drift=0.0)
    runs, random, misses = ladder(sizes=4, lengths=4), np.random.default_rng(0), []
    for _ in range(60):
        luck = 1e-4 * (random.normal(size=16) + random.normal(size=4).repeat(4)) / np.sqrt(2)
        law = fit(runs.assign(loss=runs["loss"] * np.exp(luck)), objective="log_squares", resamples=0)
        misses.append(np.log(law.predict(params=TARGET[0], tokens=TARGET[1]) / chinchilla(*TARGET)))
    assert ForecastVariance(plain, RUNGS, TARGET).variances([[]])[0] ** 0.5 == pytest.approx(np.std(misses), rel=0.2)


def test_where_drift_is_all_the_error_the_budget_goes_to_one_large_run(ensemble):
    expected = ForecastVariance(replace(ensemble, scatter=1e-6, seen_drift=0.01), RUNGS, TARGET)
    (chosen,) = choose_runs(expected, len(RUNGS), lambda some: COSTS[list(some)].sum(), 5e19).chosen
    assert 4e19 < COSTS[chosen] <= 5e19


def test_where_scatter_is_all_the_error_many_runs_share_the_budget(ensemble):
    expected = ForecastVariance(replace(ensemble, scatter=0.01, least_drift=0.0), RUNGS, TARGET)
    choice = choose_runs(expected, len(RUNGS), lambda some: COSTS[list(some)].sum(), 5e19)
    assert len(choice.chosen) > 3
    assert COSTS[list(choice.chosen)].sum() <= 5e19
    assert choice.after < choice.before / 2
