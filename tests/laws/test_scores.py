"""The ladders here are synthetic, but for OLMo's."""

import json

import numpy as np
import pandas as pd
import pytest

from cs_scaling import InputError, forecast, load_runs, write_report
from cs_scaling.laws.score_table import ScoreTable
from experiments.beyond_loss import olmo_scores
from tests.laws.ladders import chinchilla, ladder

BIG = {"params": 3e9, "tokens": 6e10}


def accuracy(bpb):
    return 0.25 + 0.75 / (1 + np.exp(5 * (bpb - 0.9)))


def scored(seed=0, noise=0.005):
    runs, random = ladder(noise=0.002, seed=seed), np.random.default_rng(seed)
    return runs.assign(
        **{"task.bpb": 0.3 * runs["loss"], "task.acc": accuracy(0.3 * runs["loss"]) + random.normal(0, noise, 25)}
    )


@pytest.fixture(scope="module")
def found():
    return forecast(scored(), BIG, score="task.acc")


def test_a_score_is_forecast_through_the_task_s_own_loss_with_a_range(found):
    (run,), bpb = found.predictions.itertuples(), 0.3 * chinchilla(*BIG.values())
    assert run.score_low < accuracy(bpb) < run.score_high < run.score_low + 0.2
    assert run.score == pytest.approx(accuracy(bpb), abs=0.02) and run.via_low < bpb < run.via_high
    assert run.score > found.runs["task.acc"].max() + 0.1
    assert found.predict(**BIG)["score"].item() == run.score


def test_percents_and_errors_give_the_same_answer_in_their_own_terms(found, cli, tmp_path):
    runs, run = scored(), found.predictions.iloc[0]
    runs.assign(Error=100 - 100 * runs["task.acc"], own=runs["task.bpb"]).to_csv(tmp_path / "runs.csv")
    pd.DataFrame([BIG]).to_csv(tmp_path / "at.csv")
    arguments = "forecast", tmp_path / "runs.csv", "--at", tmp_path / "at.csv", "--score", "error", "--via", "own"
    (error,) = json.loads(cli(*arguments, "--json")[1])["predictions"]
    wanted = 100 - 100 * run[["score", "score_high", "score_low"]].to_numpy()
    assert [error["score"], error["score_low"], error["score_high"]] == pytest.approx(wanted, rel=1e-3)
    assert "The score (error, in percent) through own" in cli(*arguments)[1]


def test_a_noisier_benchmark_gets_a_wider_range(found):
    noisy, quiet = forecast(scored(noise=0.03), BIG, score="task.acc").predictions.iloc[0], found.predictions.iloc[0]
    assert noisy["score_high"] - noisy["score_low"] > 1.3 * (quiet["score_high"] - quiet["score_low"])


def test_the_backtest_prefers_the_loss_that_explains_the_score():
    runs = scored()
    misleading = runs["loss"] * np.exp(0.1 * np.sin(np.log2(runs["params"]) * 2))
    ways = forecast(runs.assign(other=misleading), score="task.acc", via="other").to_dict()["score"]["ways"]
    assert [way["via"] for way in ways] == ["other", "loss"] and ways[1]["weight"] > 0.8


@pytest.mark.parametrize(
    "columns",
    [
        {"task.acc": 0.25 + np.random.default_rng(0).normal(0, 0.015, 25)},
        {"task.acc": 0.5 + 0.2 / ladder()["loss"] ** 0.5 * 3 - 0.3, "task.chance": 0.5, "task.items": 100},
    ],
    ids=["flat", "within the sampling noise of guessing"],
)
def test_at_chance_there_is_no_score_and_bits_per_byte_are_given(columns):
    found = forecast(scored().assign(**columns), BIG, score="task.acc")
    assert found.predictions[["score", "score_low", "score_high"]].isna().all(axis=None)
    assert found.predictions["via"].item() == pytest.approx(0.3 * chinchilla(*BIG.values()), rel=0.03)
    assert "task.acc can't be forecast yet" in found.warnings[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score": "task.ac"}, "Did you mean 'task.acc'"),
        ({"score": "params"}, "A score is a fraction or a percent"),
        ({"score": "loss"}, "that is a loss"),
        ({"score": "task.bpb"}, "that is a loss"),
        ({"score": "task.acc", "via": "negated"}, "negate a log-likelihood"),
        ({"via": "task.bpb"}, "Add --score"),
        ({"score": "few"}, "needs 5 finished runs that have it"),
    ],
)
def test_a_column_that_is_no_score_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        forecast(scored().assign(negated=-1.0, few=pd.Series([0.3, 0.4])), **options)


@pytest.mark.slow
def test_olmo_s_7b_and_13b_scores_follow_from_its_ladder(studies):
    scores = olmo_scores(studies)
    assert len(scores) == 16 and scores["error"].abs().mean() <= 2.0 and scores["inside"].mean() >= 0.8


@pytest.mark.slow
def test_the_report_has_a_section_on_benchmarks(tmp_path):
    write_report(scored().assign(flat_acc=0.25), tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "Benchmarks" in page and "still at chance<" in page and "could not be made" not in page


@pytest.mark.parametrize("odd", [0, -1, 54])
def test_one_failed_scoring_is_named_and_left_out(found, odd):
    runs = scored()
    runs.loc[24, "task.acc"] = odd
    spoilt = forecast(runs, BIG, score="task.acc")
    assert spoilt.predictions["score"].item() == pytest.approx(found.predictions["score"].item(), abs=0.02)
    assert "task.acc in row 25 is out of range, or far below" in spoilt.warnings[-1]


def test_an_accuracy_is_no_error_rate_for_its_task_s_name():
    runs = scored().rename(columns={"task.acc": "find_errors.acc"})
    assert forecast(runs, BIG, score="find_errors.acc").to_dict()["score"]["read_as"] == "accuracy"


@pytest.mark.parametrize(
    ("header", "cells", "top"),
    [
        ("acc", ["0.2", "0.5", "0.9"], 1),
        ("acc (%)", ["0.2", "0.5", "0.9"], 100),
        ("acc_pct", ["0.2", "0.5", "0.9"], 100),
        ("Percent correct", ["0.2", "0.5", "0.9"], 100),
        ("percentile_task", ["0.2", "0.5", "0.9"], 1),
        ("acc", ["0.2%", "0.5 %", "0.9%"], 100),
        ("acc (%)", ["0.2%", "0.5", "0.9%"], 100),
        ("acc", ["20%", "0.5", "0.9"], 1),
    ],
)
def test_a_header_or_a_sign_says_that_small_scores_are_percents(header, cells, top):
    table = ScoreTable.of(load_runs(ladder()[:3].assign(**{header: cells})), header, None)
    assert table.top == top
    assert table.finals["accuracy"].tolist() == pytest.approx([0.2 / top, 0.5 / top, 0.9 / top])


def test_a_row_of_units_says_so_too(tmp_path):
    (tmp_path / "runs.csv").write_text("params,tokens,loss,acc\nM,B,nats,%\n20,1,3.5,0.4\n40,1,3.3,0.8\n")
    table = ScoreTable.of(load_runs(tmp_path / "runs.csv"), "acc", None)
    assert table.finals["accuracy"].tolist() == pytest.approx([0.004, 0.008])


def test_fractions_under_a_header_of_percents_are_warned_of():
    found = forecast(scored().rename(columns={"task.acc": "task.acc (%)"}), BIG, score="task.acc")
    assert "task.acc (%) is read as percents, and none is over 1%" in found.warnings[-2]
    assert found.to_dict()["score"]["via"] == "task.bpb"


@pytest.mark.parametrize("chance", [0.25, 25, "25%", np.nan])
def test_percents_are_compared_with_chance_in_any_unit(found, chance):
    runs = scored().assign(**{"task.acc": 100 * scored()["task.acc"], "task.chance": chance, "task.items": 5000})
    score = forecast(runs, BIG, score="task.acc").predictions["score"].item()
    assert score == pytest.approx(100 * found.predictions["score"].item(), rel=1e-4)


def test_curves_may_name_their_score_accuracy():
    curves = ladder(lengths=7).assign(run="one name", accuracy=lambda runs: 100 * accuracy(0.3 * runs["loss"]))
    finals = ScoreTable.of(load_runs(curves), "accuracy", None).finals
    assert finals["accuracy"].tolist() == pytest.approx(curves["accuracy"][6::7] / 100)


def test_the_score_of_a_run_without_a_loss_is_not_called_a_failed_scoring():
    runs = scored()
    runs.loc[0, "loss"] = np.nan
    assert ScoreTable.of(load_runs(runs), "task.acc", None).odd_rows.empty
