import json
import random

import numpy as np
import pytest
from scipy.optimize import minimize_scalar

from cs_scaling.errors import InputError
from cs_scaling.laws import Allocation, fit, load_law
from tests.laws.ladders import best_size, chinchilla, ladder


@pytest.fixture(scope="module")
def law():
    return fit(ladder(), resamples=0)


def cheapest(loss_at_size):
    return np.exp(minimize_scalar(lambda x: loss_at_size(np.exp(x)), bounds=(10, 24), options={"xatol": 1e-8}).x)


def test_predictions_are_numbers_for_numbers_and_arrays_for_arrays(law):
    assert law.predict(params=7 * 10**9, tokens=15 * 10**12) == pytest.approx(chinchilla(7e9, 15e12))
    assert law.predict(params=[1e9, 2e9], tokens=1e10) == pytest.approx(chinchilla(np.array([1e9, 2e9]), 1e10))


def test_numbers_may_be_written_as_in_a_file(law):
    assert law.predict(params=["1B", "7B"], tokens="2e10") == pytest.approx(chinchilla(np.array([1e9, 7e9]), 2e10))
    assert law.allocate("1e22", unique_tokens="10B").tokens == pytest.approx(1e10)


@pytest.mark.parametrize(
    ("params", "message"), [(-1, "must be above 0"), ("large", "'large' is not a number"), ([1, 2, 3], "do not match")]
)
def test_a_senseless_prediction_is_refused(law, params, message):
    with pytest.raises(InputError, match=message):
        law.predict(params=params, tokens=[1e9, 2e9])


def test_the_allocation_is_the_closed_form(law):
    best = law.allocate(1e22)
    assert best.params == pytest.approx(best_size(1e22), rel=1e-5)
    assert 6 * best.params * best.tokens == pytest.approx(1e22)
    for size in best.nearly_as_good:
        assert chinchilla(size, 1e22 / 6 / size) == pytest.approx(1.005 * best.loss, rel=1e-4)


def test_an_inference_load_is_paid_from_the_budget(law):
    best = law.allocate(1e23, inference_tokens=1e12)
    assert 6 * best.params * best.tokens + 2 * best.params * 1e12 == pytest.approx(1e23)
    assert best.params == pytest.approx(cheapest(lambda n: chinchilla(n, (1e23 - 2e12 * n) / 6 / n)), rel=1e-4)


def test_a_cap_on_data_moves_the_budget_into_size(law):
    best = law.allocate(1e22, unique_tokens=1e10)
    assert (best.params, best.tokens) == pytest.approx((1e22 / 6e10, 1e10), rel=1e-6)


def test_a_target_loss_gives_the_budget_that_reaches_it(law):
    assert law.allocate(loss=chinchilla(best_size(1e22), 1e22 / 6 / best_size(1e22))).flops == pytest.approx(1e22, 1e-4)
    with pytest.raises(InputError, match=r"levels off at 1\.7"):
        law.allocate(loss=1.6)


@pytest.mark.parametrize("overhead", [lambda n: 900 + 0 * n, lambda n: 1 + 40 / n**0.3], ids=["steady", "attention"])
def test_allocation_follows_the_tables_exact_flops(overhead):
    runs = ladder()
    runs["flops"] = 6 * runs["params"] * runs["tokens"] * overhead(runs["params"])
    best = fit(runs, resamples=0).allocate(1e21)
    assert 6 * best.params * best.tokens * overhead(best.params) == pytest.approx(1e21, rel=0.005)
    assert best.params == pytest.approx(cheapest(lambda n: chinchilla(n, 1e21 / 6 / n / overhead(n))), rel=0.01)


def test_the_best_size_has_an_interval_that_widens_with_the_budget():
    law = fit(ladder(noise=0.003), resamples=100)
    (low, high), (far_low, far_high) = (law.allocate(flops).params_interval for flops in (1e19, 1e25))
    assert low < best_size(1e19) < high
    assert far_high / far_low > high / low


@pytest.mark.parametrize("request_", [{}, {"flops": -1}, {"flops": np.nan}, {"flops": 1e20, "loss": 2}])
def test_a_senseless_allocation_is_refused(law, request_):
    with pytest.raises(InputError, match="budget"):
        law.allocate(**request_)


def test_a_backtest_does_not_see_the_runs_that_it_predicts():
    runs = ladder()
    runs.loc[24, "loss"] *= 1.1
    largest = fit(runs, objective="log_squares", resamples=0).backtest.loc[24]
    assert largest["error"].tolist() == pytest.approx([1 / 1.1 - 1] * 4, abs=1e-6)
    assert largest["reach"].tolist() == [2, 4, 16, 32]


def test_a_notebook_shows_the_formula_and_keeps_a_columns_name_as_text():
    runs = ladder().rename(columns={"tokens": "<b>x"}).iloc[:5]
    law = fit(runs, "power", x="<b>x", resamples=0)
    assert "loss = E + A/<b>x^alpha" in repr(law)
    assert "&lt;b&gt;x" in law._repr_html_()


def test_a_saved_law_keeps_every_digit(law, tmp_path):
    law.save(tmp_path / "law.json")
    assert json.loads((tmp_path / "law.json").read_text())["coefficients"] == law.coefficients
    assert load_law(tmp_path / "law.json").allocate(3.8e25) == law.allocate(3.8e25)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": "cs_scaling.law", "version": 2, "laid out": "anew"}', "newer cs_scaling, in format 2.*Upgrade"),
        ('{"format": "cs_scaling.law", "version": 1}', "damaged"),
        ('{"law": "chinchilla"}', "not a saved law"),
        ("params,tokens,loss", "not a saved law"),
    ],
)
def test_a_file_that_is_newer_damaged_or_no_law_is_refused_as_such(content, message, tmp_path):
    (tmp_path / "law.json").write_text(content)
    with pytest.raises(InputError, match=rf"law\.json: .*{message}"):
        load_law(tmp_path / "law.json")


def test_a_law_is_not_saved_over_a_folder(law, tmp_path):
    with pytest.raises(InputError, match="is a folder"):
        law.save(tmp_path)


def damage(content, chance):
    """Replace or remove one value, at any depth."""
    key = chance.choice(list(content) if isinstance(content, dict) else range(len(content)))
    if content[key] and isinstance(content[key], dict | list) and chance.random() < 0.7:
        damage(content[key], chance)
    elif chance.random() < 0.2:
        del content[key]
    else:
        content[key] = chance.choice([None, 0, 3, "x", [], {}, [[1]]])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_damaged_law_works_or_is_refused_but_never_crashes(tmp_path):
    fit(ladder(noise=0.01), resamples=5).save(path := tmp_path / "law.json")
    text, chance, outcomes = path.read_text(), random.Random(0), set()
    for _ in range(150):
        damage(saved := json.loads(text), chance)
        path.write_text(json.dumps(saved))
        try:
            outcomes.add(type(load_law(path).allocate(1e21)))
        except InputError:
            outcomes.add(InputError)
    assert outcomes == {Allocation, InputError}


def test_a_saved_law_still_knows_that_its_runs_repeat_their_data(tmp_path):
    runs = ladder(lambda params, tokens: chinchilla(params, 1e7), noise=0.001).assign(unique_tokens=1e7)
    (law := fit(runs, resamples=0)).save(tmp_path / "law.json")
    assert law.no_best_size != fit(runs.drop(columns="unique_tokens"), resamples=0).no_best_size
    assert load_law(tmp_path / "law.json").no_best_size == law.no_best_size


@pytest.mark.parametrize(
    "options",
    [{"fixed": value} for value in ({"E": "low"}, {"E": np.nan}, {"E": None}, ["E"], None)]
    + [{"law": "hyperparameters", "tolerance": value} for value in (-1, "1%")],
)
def test_an_option_that_is_no_usable_number_is_named(options):
    with pytest.raises(InputError, match=f"^{list(options)[-1]} "):
        fit(ladder(), **options)
