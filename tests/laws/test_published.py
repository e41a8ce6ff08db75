"""Other people's studies. These skip where the tables are absent."""

import pytest

from cs_scaling.laws import audit
from experiments import forecast_benchmark
from experiments.reproduce_studies import STUDIES


@pytest.mark.parametrize("study", STUDIES, ids=lambda study: study.__name__)
def test_a_published_answer_is_reproduced(study, studies):
    answers = list(study(studies))
    assert answers
    assert [answer for answer in answers if not answer.holds] == []


def test_forecasts_of_published_studies_are_close_and_their_ranges_hold(studies):
    score = forecast_benchmark.overall(forecast_benchmark.benchmark(studies))
    assert score["standard_error"] == pytest.approx(0.0315, abs=1e-4)
    assert score["error"] <= 0.015
    assert score["inside"] >= 0.85
    assert score["half_width"] <= 0.03


def test_the_audit_finds_the_outliers_that_besiroglu_et_al_left_out(studies):
    (finding,) = (
        finding for finding in audit(studies / "chinchilla_epoch.csv").findings if finding.check == "outliers"
    )
    assert {1, 2, 3, 4} <= set(finding.rows)
    assert len(finding.rows) < 8
