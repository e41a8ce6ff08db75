"""A long table's shortcuts give the answers of the whole table. A low limit keeps the tables here short."""

import numpy as np
import pytest

from cs_scaling import fit, forecast
from cs_scaling.laws import long_tables
from cs_scaling.laws.forms.surfaces import Chinchilla
from cs_scaling.laws.screening import seem_diverged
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


def test_a_size_that_the_sample_misses_still_counts(monkeypatch):
    monkeypatch.setattr(long_tables, "LONG_TABLE", 1000)
    monkeypatch.setattr(long_tables, "SAMPLE", 400)
    runs = loss_curves(12_000).query("params < 3e7").reset_index(drop=True)
    assert not Chinchilla().can_fit(runs)
    runs.loc[np.setdiff1d(runs.index, long_tables.sample_of(len(runs)))[0], "params"] = 1e8
    assert Chinchilla().can_fit(runs)


@pytest.mark.parametrize("count", [0, 40, 3000])
def test_diverged_runs_are_those_far_above_most_smaller_ones(count):
    runs = loss_curves(3000).sample(count, random_state=0)
    runs["loss"] *= np.resize([1, 1, 1, 1.6, 2, 4], count)
    judges = runs.sort_values("loss")[:: 1 + count // 300].reset_index().to_numpy().T
    number, params, tokens, loss = (judges[column].astype(float) for column in (0, 2, 3, 4))
    wanted = []
    for run in runs.itertuples():
        smaller = loss[(params <= run.params) & (tokens <= run.tokens) & (number != run.Index)]
        wanted.append(np.sum(run.loss > 1.5 * smaller) > len(smaller) / 2)
    assert seem_diverged(runs).tolist() == wanted and any(wanted) == bool(count)
