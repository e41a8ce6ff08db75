import json

import numpy as np
import pandas as pd
import pytest

from cs_scaling import InputError
from cs_scaling.laws import compare
from tests.laws.ladders import chinchilla, isoflop_runs, ladder, with_rates


def gaining(multiplier):
    """The law of a recipe that does on C FLOPs what the baseline does on `multiplier` times as many."""
    return lambda params, tokens: chinchilla(params * multiplier**0.5, tokens * multiplier**0.5)


def table(**recipes):
    return pd.concat([runs.assign(recipe=name) for name, runs in recipes.items()], ignore_index=True)


def test_planted_multipliers_are_recovered_against_adamw_wherever_it_stands():
    found = compare(table(muon=ladder(gaining(2)), adamw=ladder(), sgd=ladder(gaining(0.4))), "recipe", resamples=20)
    assert found.baseline == "adamw"
    assert found.multipliers["multiplier"].tolist() == pytest.approx([2] * 5 + [0.4] * 5, rel=0.002)
    assert found.multipliers["extrapolated"].tolist() == [False] * 9 + [True]


def test_intervals_hold_the_planted_multiplier_in_most_noisy_ladders_and_rule_out_no_gain():
    pairs = [table(a=ladder(noise=0.005, seed=i), b=ladder(gaining(1.5), noise=0.005, seed=99 - i)) for i in range(12)]
    found = pd.concat([compare(pair, "recipe", resamples=100).overall for pair in pairs])
    assert ((found["low"] < 1.5) & (found["high"] > 1.5)).sum() >= 9
    assert (found["low"] > 1.2).all()


def test_a_gain_that_fades_is_seen_to_fade_in_a_ladder_of_one_ratio():
    params = 1e7 * 2.0 ** np.arange(7)
    base = pd.DataFrame({"params": params, "tokens": 20 * params}).eval("flops = 6 * params * tokens")
    worth = 3e16 * (base["flops"] / 1e16) ** 0.9  # the baseline's FLOPs for the same loss
    runs = table(a=base.assign(loss=1.7 + 1e3 * base["flops"] ** -0.15), b=base.assign(loss=1.7 + 1e3 * worth**-0.15))
    found = compare(runs, "recipe").multipliers
    assert found["multiplier"].to_numpy() == pytest.approx(
        3 ** (1 / 0.9) * (found["flops"] / 1e16) ** (-1 / 9), rel=0.01
    )


def test_isoflop_runs_are_compared_at_their_optima():
    runs = isoflop_runs()
    better = runs.assign(loss=gaining(3)(runs["params"], runs["flops"] / 6 / runs["params"]))
    found = compare(table(a=runs, b=better), "recipe", baseline="b", resamples=20)
    assert found.overall["multiplier"].item() == pytest.approx(1 / 3, rel=0.01)


@pytest.mark.parametrize(
    ("rates", "warned"), [((0.5, 1, 2), False), ((0.25, 0.5, 1, 2, 4), False), ((0.25, 0.5, 1), True), ((1,), True)]
)
def test_a_recipe_is_tuned_less_where_its_best_rate_is_not_bracketed(rates, warned):
    found = compare(table(a=with_rates(ladder(), rates), b=with_rates(ladder())), "recipe", resamples=0)
    assert [warning.startswith("a was tuned less than b") for warning in found.warnings] == [True] * warned
    assert found.overall["multiplier"].item() == pytest.approx(1, rel=0.002)


def test_a_recipe_with_too_few_runs_is_named_and_the_others_are_compared():
    found = compare(table(a=ladder(), b=ladder(gaining(2)), c=ladder()[:1]), "recipe", resamples=0)
    assert found.overall["recipe"].tolist() == ["b"]
    assert any(warning.startswith("c has finished runs at 1 budgets") for warning in found.warnings)


@pytest.mark.parametrize(
    ("names", "baseline", "message"), [(["a"], None, "takes 2 to 50"), (["adamw", "b"], "adam", "Did you mean 'adamw'")]
)
def test_one_recipe_or_an_unknown_baseline_is_refused(names, baseline, message):
    with pytest.raises(InputError, match=message):
        compare(table(**dict.fromkeys(names, ladder())), "recipe", baseline=baseline)


def test_the_figure_draws_each_recipe_s_multipliers():
    found = compare(table(a=ladder(), _b=ladder(gaining(2))), "recipe", resamples=10)
    (ax,) = found.plot().axes
    assert [text.get_text().strip() for text in ax.get_legend().get_texts()] == ["a", "_b"]
    assert ax.lines[1].get_ydata() == pytest.approx([2] * 5, rel=0.002)


def test_the_command_takes_a_config_path_without_its_prefix(cli, tmp_path):
    runs = table(adamw=ladder(), muon=ladder(gaining(2))).rename(columns={"recipe": "config.optimizer.kind"})
    runs.to_csv(path := tmp_path / "runs.csv", index=False)
    assert "muon: 2× overall" in cli("compare", path, "--by", "optimizer.kind")[1]
    found = json.loads(cli("compare", path, "--by", "optimizer.kind", "--baseline", "muon", "--json")[1])
    assert found["recipes"]["adamw"]["multiplier"] == pytest.approx(0.5, rel=0.002)


def test_another_setting_that_varies_within_a_recipe_is_a_warning():
    swept = pd.concat([ladder().assign(weight_decay=decay) for decay in (0, 0.1)])
    found = compare(table(a=ladder(), b=swept), "recipe", resamples=0)
    assert found.warnings[0].startswith("b: The runs differ in weight_decay")


def test_a_recipe_that_gives_no_rate_is_tuned_less_than_one_that_was_swept():
    (warning,) = compare(table(a=ladder(), b=with_rates(ladder())), "recipe", resamples=0).warnings
    assert warning.startswith("a was tuned less than b")
