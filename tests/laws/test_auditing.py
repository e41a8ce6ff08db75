import numpy as np
import pandas as pd
import pytest

from cs_scaling.laws import audit
from tests.laws.ladders import isoflop_runs, ladder, with_rates

SOUND = ladder(noise=0.002).assign(warmup_steps=100, steps=10_000, unique_tokens=1e12)


def found(runs, check):
    return [finding for finding in audit(runs).findings if finding.check == check]


def test_a_sound_study_has_no_findings():
    result = audit(with_rates(SOUND))
    assert result.findings == ()
    assert set(result.skipped) == {"batch_size", "isoflop", "parameter_count"}


@pytest.mark.parametrize(
    ("check", "runs", "words"),
    [
        ("sizes", SOUND.iloc[:15], "3 model sizes"),
        ("span", SOUND.query("tokens <= 2e9"), "tokens spans only a factor of 4"),
        ("span", SOUND.iloc[::6], "cannot be told apart"),
        ("failed_runs", SOUND.assign(status=["failed"] + ["done"] * 24), "1 because status is failed"),
        ("failed_runs", SOUND.assign(status="pending"), "25 because status is pending"),
        ("learning_rate", SOUND.assign(lr=1e-3), "Only one rate was tried at 25 of 25"),
        ("learning_rate", with_rates(SOUND, (0.25, 0.5)), "is the highest"),
        ("learning_rate", with_rates(SOUND, (2, 4)), "is the lowest"),
        ("batch_size", with_rates(SOUND, (2, 4), 256).rename(columns={"lr": "batch_tokens"}), "is the lowest"),
        ("isoflop", pd.concat([isoflop_runs(), isoflop_runs([1e22], (3, 6, 12))]), "1e+22 FLOPs, its smallest"),
        ("warmup", SOUND.assign(steps=SOUND["tokens"] / 2.5e6), "up to 50% of a run, and over 20% of 10"),
        ("repeated_data", SOUND.assign(unique_tokens=1e9), "15 runs repeat their data, for up to 8 epochs"),
        ("consistency", SOUND.eval("flops = params * tokens"), "0.167"),
        ("residuals", ladder(lambda n, d: 1.5 + (9e3 / n**0.5 + 4e4 / d**0.45) ** 0.3, sizes=7, lengths=7), "pattern"),
        ("optimum", ladder(smallest=(2e7, 5e11)), "the law wants"),
        ("method", ladder(lambda n, d: 1 + (2e6 / n**0.8 + 1e4 / d**0.4) ** 0.3, smallest=(2e6, 5e8)), "the method"),
        ("parameter_count", SOUND.eval("params_total = params + 2e4 * params ** 0.5"), "params_total"),
    ],
)
def test_a_planted_fault_is_found(check, runs, words):
    assert any(words in finding.message for finding in found(runs, check))


def test_an_outlier_is_named_with_how_far_it_moves_the_answer():
    runs = SOUND.assign(loss=SOUND["loss"] * np.where(SOUND.index == 12, 1.1, 1))
    (finding,) = found(runs, "outliers")
    assert finding.rows == (13,)
    assert "the best size moves by" in finding.message


def test_a_sound_isoflop_study_gives_one_exponent_by_every_method():
    result = audit(isoflop_runs())
    assert {"isoflop", "method"} <= set(result.passed)
    assert list(result.exponents.values()) == pytest.approx([0.31 / 0.64] * 4, abs=0.002)


def test_a_table_too_small_to_fit_is_a_finding_and_not_an_error():
    result = audit(SOUND.iloc[:2])
    assert "1 model size" in repr(result)
    assert "outliers" in result.skipped


@pytest.mark.parametrize("unknown", [np.nan, 0, -1])
def test_a_column_without_counts_skips_its_check_and_does_not_pass_it(unknown):
    assert {"warmup", "repeated_data"} <= set(audit(SOUND.assign(steps=unknown, unique_tokens=unknown)).skipped)


def test_steps_that_are_not_given_follow_from_the_batch():
    (finding,) = found(SOUND.assign(steps=-1, batch_tokens=2.5e6), "warmup")
    assert "up to 50% of a run" in finding.message
