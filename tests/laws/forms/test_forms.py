import math
from functools import partial

import numpy as np
import pandas as pd
import pytest

from cs_scaling.errors import InputError
from cs_scaling.laws import TooFewRunsError, fit, forecast, load_law
from cs_scaling.laws.forms import FORMS
from tests.laws.ladders import TRUTH, best_size, chinchilla, isoflop_runs, ladder


def curve(x, values, y, function):
    return pd.DataFrame({x: values, y: function(values)})


def repeated(n, d, unique=1e9):
    useful = np.minimum(n, (0.33 * 420 / (0.31 * 1100) * np.minimum(unique, d) ** 0.31) ** (1 / 0.33))
    fresh = np.minimum(unique, d)
    params = useful + useful * 5 * (1 - np.exp(-(n / useful - 1) / 5))
    return chinchilla(params, fresh + fresh * 15 * (1 - np.exp(-(d / fresh - 1) / 15)))


def rate_grid():
    cells = ladder(sizes=3, lengths=3)
    lr, batch = 2 * cells["params"] ** -0.7 * cells["tokens"] ** 0.3, 0.5 * cells["tokens"] ** 0.6
    steps = [(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)]
    return pd.concat(
        cells.assign(lr=lr * 2.0**i, batch_tokens=batch * 2.0**j, loss=cells["loss"] * 1.01 ** (abs(i) + abs(j)))
        for i, j in steps
    )


def schedule(end):
    return np.interp(np.arange(1001), [0, 100, 600, 1000], [0, 1e-3, 1e-3, end])


def multi_power(rates, step):
    total, k = np.cumsum(rates), np.arange(1, step + 1)
    settled = 1 - (1 + 0.8 * rates[k] ** -0.5 * (total[step] - total[k - 1])) ** -0.6
    return 2.5 + 0.3 * total[step] ** -0.45 - 200 * np.sum((rates[k - 1] - rates[k]) * settled)


def loss_curves():
    points = [(str(end), step, schedule(end)[step], multi_power(schedule(end), step))
              for end in (1e-3, 4e-4, 5e-5) for step in range(100, 1001, 50)]  # fmt: skip
    return pd.DataFrame(points, columns=["schedule", "step", "lr", "loss"])


def own(N, D, E, A, B, alpha, beta):
    return E + A / N**alpha + B / D**beta


def bent(x):
    return 0.4 + 2 * x**-0.05 * (1 + (x / 600) ** (1 / 0.1)) ** (-3 * 0.1)


def with_experts(loss, **shape):
    """`loss` takes the saturated number of experts, for E_start = 2 and E_max = 300."""
    saturated = {count: 1 / (1 / (count - 1 + 1 / (1 / 2 - 1 / 300)) + 1 / 300) for count in (1, 4, 16)}
    return pd.concat(ladder(partial(loss, e), **shape).assign(experts=count) for count, e in saturated.items())


LOSSES = np.linspace(2, 4, 12)
CASES = {
    "chinchilla": (ladder(), {}, TRUTH),
    "overtraining": (ladder(lambda n, d: 1.5 + 150 / n**0.25 + 200 / d**0.25), {}, {"E": 1.5, "B": 200, "alpha": 0.25}),
    "kaplan": (
        ladder(lambda n, d: 0.5 + ((6.4e13 / n) ** (0.076 / 0.103) + 1.8e13 / d) ** 0.103),
        {},
        {"E": 0.5, "A": 6.4e13, "B": 1.8e13, "alpha": 0.076, "beta": 0.103},
    ),
    "coupled": (
        ladder(lambda n, d: 1.5 + (9e3 / n**0.5 + 4e4 / d**0.45) ** 0.6),
        {},
        {"A": 9e3, "beta": 0.45, "k": 0.6},
    ),
    "power": (curve("flops", np.logspace(15, 22, 9), "loss", lambda c: 1.2 + 900 / c**0.15), {}, {"E": 1.2, "A": 900}),
    "broken": (curve("x", np.geomspace(100, 2000, 20), "loss", bent), {"x": "x"}, {"c1": 3, "d1": 600, "f1": 0.1}),
    "isoflop": (isoflop_runs(), {}, {"a": 0.31 / 0.64, "b": 0.33 / 0.64}),
    "envelope": (isoflop_runs(factors=(0.3, 1, 3)), {}, {"a": 0.31 / 0.64, "E": 1.7, "alpha": 0.33 * 0.31 / 0.64}),
    "data_constrained": (ladder(repeated, sizes=6, lengths=7).assign(unique_tokens=1e9), {}, {"R_D": 15, "R_N": 5}),
    "hyperparameters": (rate_grid(), {}, {"c": 2, "p": -0.7, "q": 0.3, "c_batch": 0.5, "r": 0.6}),
    "multi_power": (loss_curves(), {}, {"L0": 2.5, "alpha": 0.45, "B": 200}),
    "downstream": (
        curve("loss", LOSSES, "error", lambda x: 0.85 - 2.2 * np.exp(-0.7 * x)),
        {},
        {"epsilon": 0.85, "k": 2.2, "gamma": 0.7},
    ),
    "accuracy": (
        curve("loss", LOSSES, "accuracy", lambda x: 0.9 - 0.65 / (1 + np.exp(-4 * (x - 2.8)))),
        {"law": "downstream"},
        {"a": -0.65, "b": 0.9, "k": 4, "x0": 2.8},
    ),
    "routed": (
        with_experts(lambda e, n, _: 13 * n ** (-0.08 + 0.01 * np.log10(e)) * e**-0.12, lengths=1),
        {},
        {"a": -0.08, "b": -0.12, "c": 0.01, "d": np.log10(13)},
    ),
    "joint_experts": (
        with_experts(lambda e, n, d: 1.7 + 480 * e**-0.2 / n**0.33 + 1100 * e**0.05 / d**0.31),
        {},
        {"alpha": -0.33, "beta": -0.31, "delta": -0.2, "omega": 0.05, "c": 1.7},
    ),
    "own": (ladder(), {"law": own}, TRUTH),
}


@pytest.fixture(scope="module", params=dict.fromkeys([*FORMS, *CASES]))
def case(request):
    runs, options, truth = CASES[request.param]
    return fit(runs, **{"law": request.param} | options, resamples=8), truth


def test_every_law_recovers_planted_coefficients_with_intervals(case):
    law, truth = case
    # The multi-power sum is pooled, which is good to about a percent in the coefficients.
    tolerance = 0.02 if law.name == "multi_power" else 1e-3
    assert {name: law.coefficients[name] for name in truth} == pytest.approx(truth, rel=tolerance)
    assert law.intervals.keys() == law.coefficients.keys()


def test_every_law_is_the_same_after_saving_and_can_be_drawn(case, tmp_path):
    law, _ = case
    law.save(tmp_path / "law.json")
    loaded = load_law(tmp_path / "law.json", function=own if law.name == "own" else None)
    np.testing.assert_equal(loaded.to_dict(), law.to_dict())
    ax = loaded.plot().axes[0]
    assert len(ax.collections[0].get_offsets()) == len(law.residuals)
    assert np.isfinite(ax.lines[0].get_ydata()).all()


def test_the_multi_power_law_predicts_a_schedule_that_it_has_not_seen():
    law, rates = (
        fit(loss_curves(), "multi_power", resamples=0),
        np.interp(np.arange(2001), [0, 100, 2000], [0, 1e-3, 1e-4]),
    )
    expected = [multi_power(rates, step) for step in (500, 2000)]
    assert law.predict(lr=rates, step=[500, 2000]) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("method", ["akima", "parabola"])
def test_an_unbracketed_budget_is_left_out_with_the_reason(method):
    runs = pd.concat([isoflop_runs(), isoflop_runs([1e22], (0.05, 0.1, 0.2))], ignore_index=True)
    law = fit(runs, "isoflop", method=method, resamples=0)
    assert [exclusion.row for exclusion in law.excluded] == [21, 22, 23]
    assert "1e+22 FLOPs is left out: its largest size is its best" in law.warnings[0]
    assert law.allocate(1e23).params == pytest.approx(best_size(1e23), rel=0.05)


def test_a_concave_budget_is_left_out_with_the_reason():
    concave = isoflop_runs([1e22]).assign(loss=[2.01, 2.0, 2.3, 2.3, 2.01])
    law = fit(pd.concat([isoflop_runs(), concave]), "isoflop", method="parabola", resamples=0)
    assert "concave" in law.excluded[0].reason


def test_a_frontier_reaches_a_target_loss_and_refuses_other_loads():
    law = fit(CASES["envelope"][0], "envelope", resamples=0)
    assert law.allocate(loss=chinchilla(best_size(1e23), 1e23 / 6 / best_size(1e23))).flops == pytest.approx(1e23, 1e-3)
    with pytest.raises(InputError, match="knows only the optimum"):
        law.allocate(1e23, inference_tokens=1e12)


def test_a_batch_size_is_predicted_by_name():
    law = fit(rate_grid(), "hyperparameters", resamples=0)
    assert law.predict(params=1e9, tokens=1e11, of="batch_tokens") == pytest.approx(0.5 * 1e11**0.6)


def test_rates_at_one_length_give_a_law_in_size_alone():
    law = fit(rate_grid(), "hyperparameters", where="tokens == 1B", resamples=0)
    assert [law.coefficients[name] for name in "pqr"] == pytest.approx([-0.7, 0, 0])


@pytest.mark.parametrize(
    ("law", "runs", "message"),
    [
        ("hyperparameters", ladder().assign(lr=1e-3), "several rates"),
        ("data_constrained", ladder().assign(unique_tokens=1e12), "no run repeats"),
        ("isoflop", isoflop_runs([1e20]), "needs 2 budgets"),
        ("envelope", ladder(sizes=1), "Add sizes"),
        ("power", ladder().iloc[:3], "Add at least 1 more"),
        ("multi_power", loss_curves().iloc[:19], "never changes"),
    ],
)
def test_a_law_refuses_runs_that_cannot_determine_it(law, runs, message):
    with pytest.raises(TooFewRunsError, match=message):
        fit(runs, law)


def test_a_law_of_ones_own_allocates_backtests_and_forecasts():
    runs = ladder(sizes=4, lengths=3)
    law = fit(runs, own, resamples=0)
    assert law.allocate(1e22).params == pytest.approx(best_size(1e22), rel=1e-3)
    assert law.backtest["error"].abs().max() < 1e-5
    predicted = forecast(runs, {"params": [1e9], "tokens": [1e10]}, law=own).predictions
    assert predicted["loss"][0] == pytest.approx(chinchilla(1e9, 1e10), rel=1e-4)


def test_a_law_of_ones_own_may_have_negative_coefficients_and_any_column():
    runs = curve("depth", np.arange(1.0, 9), "loss", lambda depth: 4 - 0.6 * np.log(depth))
    law = fit(runs, lambda depth, a, b: a + b * np.log(depth), resamples=0)
    assert law.coefficients == pytest.approx({"a": 4, "b": -0.6}, rel=1e-5)


def test_a_function_that_cannot_take_arrays_is_refused_with_the_cure():
    with pytest.raises(InputError, match=r"Use np\.exp"):
        fit(ladder(), lambda params, a: math.exp(a / params))
