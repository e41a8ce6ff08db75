"""The ladders here are synthetic, but for Clark et al.'s."""

import json
from functools import partial

import numpy as np
import pandas as pd
import pytest

from cs_scaling import InputError, NoBestSizeError, fit, forecast, write_report
from tests.laws.ladders import ladder

PUBLISHED = {
    "S-Base": (61, -0.0838, -0.1234, 0.0104, 1.1216, 2.39, 218),
    "RL-R": (62, -0.0835, -0.1279, 0.0117, 1.1143, 1.99, 425),
    "Hash": (59, -0.0887, -0.1464, 0.0134, 1.1730, 4.99, 369),
}


def truth(params, tokens, experts):
    e = 1 / (1 / (experts - 1 + 1 / (1 / 2 - 1 / 300)) + 1 / 300)
    return 1.7 + 480 * e**-0.2 / params**0.33 + 1100 * e**0.01 / tokens**0.31


def total(params, experts):
    return params * (0.4 + 0.6 * experts)


@pytest.fixture(scope="module")
def runs():
    parts = [ladder(lambda n, d, e=e: truth(n, d, e), noise=0.001, seed=e).assign(experts=e) for e in (1, 4, 16)]
    return pd.concat(parts, ignore_index=True).assign(params_total=lambda t: total(t["params"], t["experts"]))


@pytest.fixture(scope="module")
def found(runs):
    return forecast(runs, budgets=1e21)


@pytest.mark.parametrize("router", PUBLISHED)
def test_clark_s_runs_are_refitted_and_their_largest_forecast(studies, router):
    table = pd.read_csv(studies / "routed.csv").query("router in (@router, 'Dense')")
    law, (rows, *linear, start, most) = fit(table, "routed", resamples=0), PUBLISHED[router]
    assert law.n_runs == rows
    assert [law.coefficients[name] for name in "abcd"] == pytest.approx(linear, abs=1e-4)
    assert [law.coefficients["E_start"], law.coefficients["E_max"]] == pytest.approx([start, most], rel=0.003)
    large = table[table["params"] >= 8e8]
    predicted = forecast(table.drop(large.index), large).predictions
    assert np.abs(predicted["loss"].to_numpy() / large["loss"] - 1).mean() < 0.019
    assert predicted["tokens"].isna().all()


def test_routers_fitted_as_one_are_warned_of_and_one_length_gives_no_best_size(studies):
    assert "differ in router" in fit(studies / "routed.csv", "routed", resamples=0).warnings[0]
    with pytest.raises(NoBestSizeError, match="All runs have one length"):
        forecast(studies / "routed.csv", budgets=1e21, where="router in ('Hash', 'Dense')")


def test_the_joint_law_is_recovered(runs):
    exact = runs.assign(loss=truth(runs["params"], runs["tokens"], runs["experts"]))
    c = fit(exact, "joint_experts", resamples=0).coefficients
    assert [c[name] for name in ("alpha", "beta", "delta", "omega", "c")] == pytest.approx(
        [-0.33, -0.31, -0.2, 0.01, 1.7], abs=2e-3
    )


@pytest.mark.parametrize("limit", [np.inf, 4e9, 6e8])
def test_the_chosen_run_is_about_the_best_within_the_limit(found, limit):
    best = found.allocate(1e21, max_params_total=None if np.isinf(limit) else limit)
    sizes, experts = np.geomspace(1e7, 1e11, 2000)[:, None], np.array([1, 4, 16])
    lowest = np.where(total(sizes, experts) <= limit, truth(sizes, 1e21 / 6 / sizes, experts), np.inf).min()
    assert total(best.params, best.experts) <= limit * 1.0001
    assert truth(best.params, best.tokens, best.experts) == pytest.approx(lowest, rel=0.002)
    assert best.experts == {np.inf: 16, 6e8: 1}.get(limit, best.experts)


def test_a_forecast_has_a_backtest_and_a_range_that_holds_the_truth(found):
    (run,) = found.predictions.itertuples()
    assert run.low < truth(run.params, run.tokens, 16) < run.high < 1.05 * run.loss
    assert run.params_total == pytest.approx(total(run.params, 16))
    assert set(found.backtest["experts"]) == {1, 4, 16} and found.folds["mean_error"].max() < 0.01
    assert any("--max-params-total" in warning for warning in found.warnings)


def test_what_the_question_lacks_is_named(runs, found):
    with pytest.raises(InputError, match="needs `experts` too"):
        found.predict(1e9, 1e10)
    with pytest.raises(InputError, match="needs a column params_total"):
        forecast(runs.drop(columns="params_total"), budgets=1e21, max_params_total=1e9)
    assert "--by experts" in " ".join(fit(runs, resamples=0).warnings)


def test_the_command_reads_a_blank_as_dense_and_lists_each_number_of_experts(cli, tmp_path, runs):
    table = runs.assign(experts=runs["experts"].where(runs["experts"] > 1), params_total=runs["params_total"] / 1e9)
    table.rename(columns={"experts": "num_experts", "params_total": "Total params (B)"}).to_csv(tmp_path / "runs.csv")
    status, out, _ = cli("forecast", tmp_path / "runs.csv", "--budget", "1e21", "--max-params-total", "4B", "--json")
    each = json.loads(out)["by_experts"]
    assert status == 0 and [run["experts"] for run in each] == [1, 4, 16]
    assert each[-1]["params_total"] == pytest.approx(4e9)
    assert "The best run with each number of experts" in cli("forecast", tmp_path / "runs.csv", "--budget", "1e21")[1]


@pytest.mark.slow
def test_the_report_names_the_best_number_of_experts(tmp_path, runs):
    assert "the best of those tried is 16 experts" in write_report(runs, tmp_path / "report.html", budget=1e21)[0]
    page = (tmp_path / "report.html").read_text()
    assert "The best run with each number of experts" in page and "could not be made" not in page


def test_a_stray_run_with_experts_is_left_out_of_a_dense_forecast(runs):
    dense, found = runs[runs["experts"] == 1], forecast(runs[:26], budgets=1e21)
    assert found.predictions["loss"].item() == forecast(dense, budgets=1e21).predictions["loss"].item()
    assert "left out, in row 26" in found.warnings[0]


def test_runs_with_one_number_of_experts_say_nothing_of_another(runs):
    found = forecast(runs.query("experts == 4"), {"params": 1e9, "tokens": 2e10, "experts": 8})
    assert "the forecast is for that number whichever is asked" in found.warnings[0]
    for ask in (partial(found.predict, 1e9, 2e10), partial(found.allocate, 1e21)):
        assert np.all(ask(experts=4).experts == 4)
        with pytest.raises(InputError, match="Every fitted run has experts = 4"):
            ask(experts=8)
