"""A long table's shortcuts give the answers of the whole table. A low limit keeps the tables here short."""

import numpy as np
import pytest

from cs_scaling import fit, forecast
from cs_scaling.laws import long_tables
from experiments.fit_speed import loss_curves


@pytest.fixture
def both_ways(monkeypatch):
    def answers(ask):
        whole = ask(loss_curves(2000))
        monkeypatch.setattr(long_tables, "LONG_TABLE", 1000)
        monkeypatch.setattr(long_tables, "SAMPLE", 400)
        assert len(long_tables.sample_of(2000)) == 400
        return whole, ask(loss_curves(2000))

    return answers


def test_a_fit_has_the_same_coefficients_and_intervals(both_ways):
    whole, sampled = both_ways(lambda table: fit(table, resamples=60))
    assert sampled.n_runs == whole.n_runs
    assert sampled.coefficients == pytest.approx(whole.coefficients, rel=1e-4)
    for name, interval in whole.intervals.items():
        assert sampled.intervals[name] == pytest.approx(interval, abs=0.01 * np.ptp(interval))


def test_a_longer_table_is_resampled_less_often_but_never_more_than_its_law_asks():
    asked = [(1000, 5000), (1000, 20_000), (1000, 100_000), (50, 100_000)]
    assert [long_tables.usual_resamples(*each) for each in asked] == [1000, 250, 100, 50]


def test_a_forecast_has_the_same_loss_range_and_size(both_ways):
    whole, sampled = both_ways(lambda table: forecast(table, budgets=1e22).predictions.iloc[0])
    assert sampled[["loss", "low", "high"]].tolist() == pytest.approx(whole[["loss", "low", "high"]].tolist(), rel=1e-3)
    assert sampled["params"] == pytest.approx(whole["params"], rel=0.01)
