import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import least_squares

from cs_scaling.errors import InputError
from cs_scaling.laws import TooFewRunsError, fit, solver
from experiments.calibration import interval_coverage
from tests.laws.ladders import TRUTH, chinchilla, ladder, with_rates


def said(law, words):
    return any(words in warning for warning in law.warnings)


@pytest.mark.parametrize(("smallest", "unit"), [((1e4, 2.5e5), 1), ((1e10, 1e12), 1), ((2e7, 5e8), 1e-5)])
def test_the_law_is_recovered_at_any_magnitude_with_no_starting_values(smallest, unit):
    law = fit(ladder(lambda n, d: unit * chinchilla(n, d), smallest=smallest), resamples=0)
    assert law.coefficients == pytest.approx(TRUTH | {name: unit * TRUTH[name] for name in "EAB"}, rel=1e-5)
    assert not law.warnings


@pytest.mark.parametrize("objective", ["huber", "squares", "log_squares"])
def test_the_objective_is_the_minimum_that_scipy_finds_from_the_truth(objective):
    runs = ladder(noise=0.005)

    def misses(c):
        predicted = c[0] + np.exp(c[1]) / runs["params"] ** c[3] + np.exp(c[2]) / runs["tokens"] ** c[4]
        return predicted - runs["loss"] if objective == "squares" else np.log(predicted / runs["loss"])

    robust = {"loss": "huber", "f_scale": 1e-3} if objective == "huber" else {}
    start = [1.7, np.log(420), np.log(1100), 0.33, 0.31]
    found = least_squares(misses, start, x_scale="jac", ftol=1e-14, gtol=1e-14, max_nfev=5000, **robust)
    expected = found.cost * (1 if robust else 2)
    assert fit(runs, objective=objective, resamples=0).objective == pytest.approx(expected, rel=1e-6)


def test_a_solver_that_stops_early_says_so(monkeypatch):
    monkeypatch.setattr(solver, "_MAX_STEPS", 3)
    assert said(fit(ladder(noise=0.005), resamples=0), "still creeping")


def test_a_coefficient_at_its_limit_is_flagged():
    law = fit(ladder(lambda n, d: chinchilla(n, d) - 2), resamples=0)
    assert law.coefficients["E"] == 0
    assert said(law, "The chinchilla law's E ended at a limit")


@pytest.mark.parametrize("fixed", [{"E": 1.7}, {"alpha": 0.33}, {"A": 420, "beta": 0.31}])
def test_holding_true_coefficients_recovers_the_others(fixed):
    assert fit(ladder(), fixed=fixed, resamples=0).coefficients == pytest.approx(TRUTH, rel=1e-4)


def test_a_held_coefficient_stays_where_it_is_put():
    law = fit(ladder(), fixed={"E": 1.0}, resamples=20)
    assert law.intervals["E"] == (1.0, 1.0)
    assert law.objective > 1e-6


@pytest.mark.parametrize(
    ("runs", "cure"),
    [
        (ladder(sizes=1, lengths=8), "at least 3 model sizes.*Add runs with about 40M and 80M params"),
        (ladder(sizes=8, lengths=1), "at least 3 token counts"),
        (ladder().iloc[[0, 7, 11]], "5 coefficients.*Add at least 2 more"),
        (pd.concat([ladder().iloc[[0, 7, 11]]] * 3), "Add at least 2 more"),
        (ladder().assign(status="pending"), "no run is usable.*25 because status is pending"),
    ],
)
def test_too_few_runs_are_refused_with_the_runs_to_add(runs, cure):
    with pytest.raises(TooFewRunsError, match=cure):
        fit(runs)


def test_failed_runs_are_left_out_each_with_its_reason():
    runs = ladder().astype({"loss": object}).assign(status="done")
    runs.loc[:4, "loss"] = [0, "crashed", np.inf, 1e4, None]
    runs.loc[5, "status"] = "diverged"
    law = fit(runs, resamples=0)
    reasons = ["zero", "not a number", "infinite", "seems to have failed", "blank", "status is diverged"]
    assert [exclusion.row for exclusion in law.excluded] == [1, 2, 3, 4, 5, 6]
    assert all(reason in exclusion.reason for reason, exclusion in zip(reasons, law.excluded, strict=True))
    assert law.coefficients == pytest.approx(TRUTH, rel=1e-5)


def test_a_run_stuck_at_a_high_loss_is_flagged():
    runs = ladder()
    runs.loc[18, "loss"] = 7.0
    assert said(fit(runs, resamples=0), "row 19 is far above")


def test_the_best_rate_of_each_cell_is_used_and_the_user_told():
    law = fit(with_rates(ladder()), resamples=0)
    assert law.coefficients == pytest.approx(TRUTH, rel=1e-5)
    assert len(law.excluded) == 50
    assert said(law, "The best of each is used")


def test_one_rate_spelt_two_ways_is_one_rate_and_its_seeds_are_all_kept():
    runs = pd.concat([ladder(noise=0.01, seed=1).assign(lr=0.000345), ladder(noise=0.01).assign(lr=0.0003453)])
    assert fit(runs, resamples=0).n_runs == 50


def test_a_rate_is_judged_by_the_mean_of_its_seeds_and_not_the_luckiest():
    runs = ladder()
    tried = [runs.assign(lr=lr, loss=runs["loss"] * luck) for lr, luck in ((1, 0.99), (1, 1.05), (2, 1), (2, 1))]
    assert set(fit(pd.concat(tried), resamples=0).runs["lr"]) == {2}


def test_flops_far_from_six_n_d_are_a_warning_unless_they_are_a_sweeps_own():
    runs = ladder().eval("flops = 12 * params * tokens")
    assert said(fit(runs, resamples=0), "flops is 2 times 6·params·tokens")
    assert not fit(runs.assign(run_id=range(25), trunk_id=range(25)), resamples=0).warnings


def test_counts_in_billions_are_a_warning_until_the_header_says_so():
    runs = ladder().eval("tokens = tokens / 1e9")
    assert said(fit(runs, resamples=0), "tokens is only 0.5 to 8.")
    assert not fit(runs.rename(columns={"tokens": "tokens (B)"}), resamples=0).warnings


def test_mixing_recipes_is_a_warning():
    runs = pd.concat([ladder().assign(**{"config.optimizer.kind": kind}) for kind in ("adamw", "muon")])
    assert said(fit(runs, resamples=0), "--by optimizer.kind")


def test_tokens_that_follow_from_size_are_a_warning():
    assert said(fit(ladder(sizes=8, lengths=8).iloc[::9], resamples=0), "cannot be told apart")


def test_the_bootstrap_is_seeded():
    first, again, other = (fit(ladder(noise=0.005), resamples=50, seed=seed).intervals for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("column", ["run", "trunk_id"])
def test_copies_of_a_run_do_not_narrow_the_intervals(column):
    runs = ladder(noise=0.005).assign(**{column: range(25)})
    copies = pd.concat([runs] * 8)
    once, related, unrelated = (
        np.ptp(fit(table, objective="log_squares", resamples=200).intervals["alpha"])
        for table in (runs, copies, copies.drop(columns=column))
    )
    assert related == pytest.approx(once, rel=1e-3)
    assert unrelated < once / 2


def test_intervals_cover_the_truth_about_as_often_as_they_claim():
    assert 0.83 <= interval_coverage(ladders=40, resamples=100).mean() <= 0.98


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"law": "chincilla"}, "Did you mean 'chinchilla'"),
        ({"objective": "hubber"}, "Did you mean 'huber'"),
        ({"method": "akima"}, "no option 'method'"),
        ({"fixed": {"alfa": 1}}, "Did you mean 'alpha'"),
        ({"resamples": -1}, "from 0 to 100,000"),
    ],
)
def test_a_wrong_option_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        fit(ladder(), **options)


def test_importing_laws_loads_no_heavy_library():
    code = "import sys, cs_scaling.laws; print({'jax', 'matplotlib', 'scipy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
