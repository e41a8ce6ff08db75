import numpy as np
import pandas as pd
import pytest

from cs_scaling.errors import InputError
from cs_scaling.laws import TooFewRunsError, audit, fit, forecast
from cs_scaling.laws.ensemble import Fold
from cs_scaling.laws.members import variance
from cs_scaling.plots.laws import plot_backtest, plot_residuals
from experiments.calibration import range_coverage
from tests.laws.ladders import best_size, chinchilla, ladder

FAR = {"params": [1e9], "tokens": [2.56e10]}  # ten times the largest run of a 5 × 5 ladder


@pytest.fixture(scope="module")
def exact():
    return forecast(ladder(), at={"N": [2e9, 1e9], "D": [1e10, 3e10]}, budgets=[1e22])


def half_width(table):
    return ((table["high"] - table["low"]) / 2 / table["loss"]).to_numpy()


def test_predictions_are_the_runs_in_order_and_then_the_budgets(exact):
    table = exact.predictions
    assert table["params"].tolist() == pytest.approx([2e9, 1e9, best_size(1e22)], rel=1e-3)
    assert table["flops"].tolist() == pytest.approx([1.2e20, 1.8e20, 1e22])
    assert table["loss"].tolist() == pytest.approx(chinchilla(table["params"], table["tokens"]).tolist(), rel=1e-4)
    assert table["reach"][0] == pytest.approx(2e19 / (3.2e8 * 8e9))


def test_the_range_widens_with_distance_even_after_a_perfect_backtest(exact):
    growth = np.array([1, 3, 10, 100])
    widths = half_width(exact.predict(3.2e8 * growth, 8e9 * growth))
    assert exact.backtest["error"].abs().max() < 1e-4
    assert widths[0] > 0.005
    assert np.all(np.diff(widths) > 0.005)


def test_a_shape_unlike_any_run_has_a_wider_range_at_the_same_compute(exact):
    usual, odd = half_width(exact.predict([8e7, 8e5], [2e9, 2e11]))
    assert odd > 3 * usual


def test_reaching_far_past_the_backtest_is_a_warning(exact):
    assert "and the backtest only 32 times" in exact.warnings[0]


def test_a_best_size_unlike_any_run_is_called_a_guess(exact):
    short = ladder(sizes=3, lengths=3, smallest=(2e8, 5e8))
    warning = forecast(short, {"flops": 1e20}, law="chinchilla").warnings[-1]
    assert f"{1e20 / 6 / best_size(1e20) ** 2:.3g} tokens per parameter, and the runs have 0.625 to 10." in warning
    assert not any("is a guess" in warning for warning in exact.warnings)


def test_the_form_that_backtests_best_gets_the_weight():
    def coupled(n, d):
        return 1.5 + (9e3 / n**0.5 + 4e4 / d**0.45) ** 0.5

    result = forecast(ladder(coupled), FAR)
    assert "one law (coupled), which outweighs the others" in result.method
    assert result.predictions["loss"][0] == pytest.approx(coupled(1e9, 2.56e10), rel=1e-4)


def test_a_poor_backtest_widens_the_range(exact):
    noisy = forecast(ladder(noise=0.05), FAR)
    assert half_width(noisy.predictions) > 2 * half_width(exact.predict(**FAR))
    assert any("these runs say little" in warning for warning in noisy.warnings)


def test_a_backtest_s_miss_counts_as_drift_only_beyond_what_noise_explains():
    def drift(miss, variance):
        fold = Fold(pd.DataFrame(index=[0]), np.array([[miss]]), np.array([variance]), np.array([0.5]), np.ones(1))
        return fold.drift(np.ones(1), pd.Series([1.0]), scatter=0.006)

    assert drift(0.012, 0.008**2) == 0 < drift(0.012, 0)
    assert drift(0.2, 0.008**2) == pytest.approx(0.2 / 0.5 * (np.pi / 2) ** 0.5, rel=0.01)


def test_a_law_that_bends_among_the_largest_runs_widens_the_range(exact):
    def bent(params, tokens):
        return chinchilla(params, tokens) * (1 + 0.01 * np.log(np.maximum(params * tokens / 1e17, 1)) ** 2)

    assert forecast(ladder(bent, noise=0.002), FAR).ensemble.drift > 2 * exact.ensemble.drift


def test_runs_that_no_law_describes_are_called_a_poor_fit_everywhere(exact):
    runs = ladder()
    runs["loss"] *= np.resize([1.06, 0.94], 25)  # a chessboard, which no smooth law can follow
    result = forecast(runs, law="chinchilla")
    assert result.mean_error == pytest.approx(0.06, abs=0.01)
    assert result.warnings[0].startswith("Poor fit")
    assert fit(runs, resamples=0).warnings[0].startswith("Poor fit")
    assert "fit" in [finding.check for finding in audit(runs).findings]
    assert not any("Poor fit" in warning for warning in exact.warnings)


def test_any_two_sizes_are_predicted_as_they_are_written_in_a_file(exact):
    for given in ({"params": "1B", "tokens": "20B"}, {"params": 1e9, "flops": 1.2e20}):
        assert exact.predict(**given)["loss"].item() == pytest.approx(chinchilla(1e9, 2e10), rel=1e-4)
    assert exact.frontier("1e22")["params"].item() == pytest.approx(best_size(1e22), rel=1e-3)
    with pytest.raises(InputError, match="Give two of"):
        exact.predict(params=1e9)
    with pytest.raises(InputError, match=r"budgets=1e\+21"):
        forecast(ladder(), 1e21)


def test_reach_is_counted_in_the_tables_own_flops():
    runs = ladder(sizes=4, lengths=3).eval("flops = 6 * params * tokens * (1 + 400 / params ** 0.3)")
    assert forecast(runs, law="chinchilla").predictions["reach"].item() == pytest.approx(10)


def test_runs_that_share_a_trunk_count_as_less_evidence():
    runs = ladder()
    runs["loss"] *= np.repeat([1.005, 0.995, 1.005, 0.995, 1.0], 5)
    apart, together = (forecast(table, FAR, law="chinchilla") for table in (runs, runs.assign(trunk_id=runs["params"])))
    far = np.array(FAR["params"]), np.array(FAR["tokens"])
    noise = [variance(each.ensemble.fits[0].log_losses(*far)) ** 0.5 for each in (apart, together)]
    assert noise[1] > 1.2 * noise[0]
    assert half_width(together.predict(3.2e8, 8e9)) > 1.05 * half_width(apart.predict(3.2e8, 8e9))


def test_the_backtest_does_not_see_the_runs_that_it_predicts():
    runs = ladder()
    runs.loc[24, "loss"] *= 1.1
    errors = forecast(runs, law="chinchilla").backtest.loc[24, "error"]
    assert errors.tolist() == pytest.approx([1 / 1.1 - 1] * 4, abs=1e-4)
    assert forecast(runs).backtest.loc[24, "error"].max() < 1 / 1.1 - 1 + 0.005


def test_a_diverged_large_run_does_not_move_the_forecast():
    runs = ladder()
    runs.loc[24, "loss"] = 7.0
    result = forecast(runs, FAR)
    assert [exclusion.row for exclusion in result.excluded] == [25]
    assert result.predictions["loss"][0] == pytest.approx(chinchilla(1e9, 2.56e10), rel=1e-4)


@pytest.mark.parametrize("rows", [[0, 7, 24], [0, 4, 20, 24], [0, 2, 12, 14, 21, 24], [20, 21, 22, 23, 24]])
def test_little_evidence_is_declared_and_gives_a_wide_range_that_holds(rows, exact):
    result = forecast(ladder(noise=0.002).iloc[rows], FAR, [1e21])
    run = result.predictions.iloc[0]
    assert any("evidence" in warning for warning in result.warnings)
    assert half_width(result.predictions)[0] > 1.5 * half_width(exact.predict(**FAR))
    assert run["low"] < chinchilla(1e9, 2.56e10) < run["high"]


def test_two_runs_are_refused():
    with pytest.raises(TooFewRunsError, match="at least 3 usable runs"):
        forecast(ladder().iloc[[0, 12]])


def test_a_ladder_at_fixed_tokens_per_parameter_is_forecast_along_its_line():
    result = forecast(ladder(sizes=7, lengths=7).iloc[::8], budgets=1e22)
    run = result.predictions.iloc[0]
    assert run["tokens"] / run["params"] == pytest.approx(25)
    assert run["loss"] == pytest.approx(chinchilla(run["params"], run["tokens"]), rel=1e-3)
    assert any("cannot tell the effect of size" in warning for warning in result.warnings)


def test_runs_of_one_length_give_a_tight_range_at_that_length_and_a_wide_one_at_another():
    table = forecast(ladder(sizes=8, lengths=1), {"params": [1e10, 2.56e9], "tokens": [5e8, 2e9]}).predictions
    assert table["loss"][0] == pytest.approx(chinchilla(1e10, 5e8), rel=1e-4)
    assert half_width(table)[0] < 0.021 < 0.08 < half_width(table)[1]


def test_a_target_is_completed_by_the_tables_own_count_of_flops():
    runs = ladder(sizes=4, lengths=3).eval("flops = 12 * params * tokens")
    for given in (["params", "tokens"], ["params", "flops"], ["tokens", "flops"]):
        whole = pd.DataFrame({"params": [1e9], "tokens": [1e10], "flops": [1.2e20]})
        np.testing.assert_allclose(forecast(runs, whole[given], law="chinchilla").predictions[whole.columns], whole)


def test_so_is_a_blank_cell_where_each_target_gives_another_two():
    runs = ladder(sizes=4, lengths=3).eval("flops = 12 * params * tokens")
    mixed = {"params": [None, 1e9, 1e9], "tokens": [1e10, None, 1e10], "flops": [1.2e20, 1.2e20, None]}
    found = forecast(runs, mixed, law="chinchilla").predictions
    np.testing.assert_allclose(found[["params", "tokens", "flops"]], [[1e9, 1e10, 1.2e20]] * 3)


def test_a_target_without_a_size_is_refused_and_not_skipped():
    with pytest.raises(InputError, match="row 2: params is not a positive number"):
        forecast(ladder(), {"params": [1e9, None], "tokens": [1e10, 1e10]})


def test_ranges_hold_new_runs_of_synthetic_ladders_without_being_vague():
    found = range_coverage(10, sizes=6, lengths=6)
    assert found["inside"].mean() >= 0.85
    assert found["half_width"][10] < 0.05


def test_figures_show_the_numbers(exact):
    band = exact.plot().axes[0].collections[1].get_paths()[0].vertices
    assert band[:, 0].max() > 1e22
    assert sum(len(dots.get_offsets()) for dots in plot_backtest(exact.backtest).axes[0].collections) == 1 + 3 + 10 + 15
    residuals = fit(ladder(noise=0.01), resamples=0).residuals
    drawn = plot_residuals(residuals).axes[0].collections[0].get_offsets()
    np.testing.assert_array_equal(drawn, residuals[["flops", "error"]])


def test_the_band_starts_where_the_best_size_is_one_that_was_trained():
    result = forecast(ladder(noise=0.01, smallest=(2e8, 5e7)))
    assert result.allocate(result.runs["flops"].min()).params < 2e8
    band = result.plot().axes[0].collections[1].get_paths()[0].vertices
    assert result.allocate(band[:, 0].min()).params >= 2e8
    assert band[:, 0].max() > result.runs["flops"].max()


def test_dense_runs_warn_that_they_cannot_forecast_experts():
    def warns(experts):
        found = forecast(ladder(), {"params": [1e9], "tokens": [2e10], "experts": [experts]})
        return any("Every fitted run is dense" in warning for warning in found.warnings)

    assert (warns(1), warns(8)) == (False, True)
