import numpy as np
import pandas as pd
import pytest

from cs_scaling.laws import audit, fit, forecast, load_runs
from cs_scaling.laws.recipes import mixed_recipes
from tests.laws.ladders import TRUTH, chinchilla, ladder

RUNS = ladder(sizes=4, lengths=3)


def swept(column, values):
    """The ladder at each value, with a loss 2% higher at each than at the one before."""
    parts = [RUNS.assign(**{column: value}, loss=RUNS["loss"] * 1.02**i) for i, value in enumerate(values)]
    return pd.concat(parts, ignore_index=True)


@pytest.mark.parametrize(
    ("column", "values", "flag"),
    [
        ("config.optimizer.weight_decay", [0, 0.1], "--by optimizer.weight_decay"),
        ("config.optimizer.kind", ["adamw", "muon"], "--by optimizer.kind"),
        ("Weight Decay", [0, 0.1], '--by "Weight Decay"'),
        ("dataset", ["c4", "pile"], "--by dataset"),
    ],
)
def test_runs_that_differ_in_another_setting_are_not_pooled_in_silence(column, values, flag):
    assert flag in fit(swept(column, values), resamples=0).warnings[0]


def test_the_forecast_and_the_audit_say_so_too():
    runs = swept("config.optimizer.beta2", [0.9, 0.99])
    assert "differ in optimizer.beta2" in forecast(runs, law="chinchilla").warnings[0]
    assert [finding.check for finding in audit(runs).findings if "optimizer.beta2" in finding.message] == [
        "consistency"
    ]


@pytest.mark.parametrize("column", ["seed", "config.seed", "tokens_per_second"])
def test_seeds_and_measurements_make_no_recipe(column):
    law = fit(swept(column, [1, 2]).assign(**{"config.model.head_dim": lambda runs: runs["params"]}), resamples=0)
    assert (law.n_runs, law.warnings) == (24, ())


def test_an_optimizers_second_rate_is_tuned_like_its_first():
    law = fit(swept("config.optimizer.adam_peak_value", [0.01, 0.03]).assign(lr=0.02), resamples=0)
    assert [exclusion.row for exclusion in law.excluded] == list(range(13, 25))
    assert law.coefficients == pytest.approx(TRUTH, rel=1e-4)


@pytest.mark.parametrize(
    ("column", "values", "where"),
    [
        ("activation", ["gelu", "relu"], "activation == 'gelu'"),
        ("Clip (norm)", [1.0, 0.5, 0.1], "'Clip (norm)' == 1"),
        ("qk_norm", [True, False], "qk_norm == True"),
    ],
)
def test_a_setting_of_any_name_is_found_by_its_effect_and_the_flag_offered_parts_it(column, values, where):
    runs = swept(column, values).assign(node=lambda runs: runs.index % 5)
    (warning,) = fit(runs, resamples=0).warnings
    assert f"differs by {1.02 ** (len(values) - 1) - 1:.1%} with {column}." in warning
    assert f'--where "{where}"' in warning
    assert fit(runs, where=where, resamples=0).coefficients == pytest.approx(TRUTH, rel=1e-4)


def test_families_are_found_where_none_of_their_sizes_coincide():
    other = ladder(lambda n, d: 1.03 * chinchilla(n, d), sizes=4, lengths=3, smallest=(3e7, 7e8))
    runs = pd.concat([RUNS.assign(family="a"), other.assign(family="b")])
    assert "--by family" in fit(runs, resamples=0).warnings[0]


def test_another_dataset_is_another_recipe_even_at_other_sizes():
    runs = RUNS.assign(dataset=["c4"] * 6 + ["pile"] * 6)
    assert "--by dataset" in fit(runs, resamples=0).warnings[0]


def test_columns_that_follow_size_or_name_a_run_make_no_recipe():
    runs = swept("config.random_seed", [1, 2])
    runs.loc[runs["params"] == 4e7, "loss"] *= 1.03  # one unlucky shape
    names = {"model": runs["params"].map("gpt-{:g}".format), "config.output_dir": runs.index.map("out/{}".format)}
    assert fit(runs.assign(**names, depth=runs["params"] / 1e7), fixed={"E": 1.7}, resamples=0).warnings == ()


def searched(column, draw, effect, seeds):
    """Noisy ladders in which each run has its own draw of a setting."""
    runs = pd.concat([ladder(noise=0.003, seed=seed) for seed in range(seeds)], ignore_index=True)
    values = draw(np.random.default_rng(7), len(runs))
    return runs.assign(**{column: values}, loss=runs["loss"] * effect(values))


@pytest.mark.parametrize(
    ("column", "draw", "effect", "seeds"),
    [
        ("data_pct", lambda rng, n: rng.integers(20, 101, n), lambda x: (x / 100) ** -0.04, 3),
        ("num_registers", lambda rng, n: 2 ** rng.integers(0, 4, n), lambda x: x**-0.025, 1),
        ("init_std", lambda rng, n: rng.lognormal(-4, 1, n), lambda x: 1 + 0.01 * (np.log(x) + 4) ** 2, 1),
        ("config.label_noise", lambda rng, n: rng.integers(0, 5, n) / 10, lambda x: 1 + 0.1 * x, 1),
        ("tokenizer", lambda rng, n: [f"v{i % 15}" for i in range(n)], lambda x: [1 + len(v) / 50 for v in x], 4),
    ],
)
def test_a_setting_with_many_values_or_one_for_each_run_is_named(column, draw, effect, seeds):
    assert f"with {column.removeprefix('config.')}." in mixed_recipes(load_runs(searched(column, draw, effect, seeds)))


def test_a_column_of_experts_is_known_as_a_setting():
    runs = load_runs(searched("num_experts", lambda rng, n: 2 ** rng.integers(0, 4, n), lambda x: x**-0.025, 1))
    assert "The runs differ in experts" in mixed_recipes(runs)


@pytest.mark.parametrize("seed", range(5))
def test_measurements_and_idle_columns_are_not_named(seed):
    runs, rng = ladder(noise=0.01, seed=seed), np.random.default_rng(seed + 100)
    idle = {f"knob_{i}": rng.integers(1, 100, len(runs)) for i in range(30)}
    luck = runs["loss"] / chinchilla(runs["params"], runs["tokens"])
    measured = {"hellaswag": 1 / runs["loss"], "lambada": np.exp(runs["loss"]), "grad_norm": luck, "aux": 0.0}
    assert mixed_recipes(load_runs(runs.assign(**idle, **measured))) is None
