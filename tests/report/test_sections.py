"""What the page says and draws of synthetic tables."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from cs_scaling import forecast, load_runs
from cs_scaling.report import sections, summary
from cs_scaling.report.formatting import format_runs
from cs_scaling.report.inputs import Decision, MixtureTables
from cs_scaling.study.analysis import analyse
from cs_scaling.study.reporting import load_study
from tests.laws.ladders import chinchilla, ladder

DECISION = Decision(["Train this."], "cs-scaling sweep big.yaml", {})


def study(runs):
    data = load_study(runs)
    return data, analyse(data.runs)


@pytest.fixture(scope="module")
def rough():
    """One recipe that fits poorly, with a benchmark at chance."""
    runs = ladder(sizes=3, lengths=4).assign(**{"copa.acc": np.resize([0.49, 0.5, 0.51, 0.5, 0.5], 12)})
    return study(runs.assign(loss=runs["loss"] * np.resize([1.08, 0.92, 1], 12)))


def test_experts_have_one_forecast_and_each_number_one_colour():
    parts = [ladder(lambda n, d, e=e: chinchilla(n * e**0.3, d), sizes=3, lengths=3).assign(experts=e) for e in (8, 1)]
    data, analysis = study(pd.concat(parts, ignore_index=True).assign(run=lambda t: t["params"] + t["experts"]))
    assert analysis.failures == []
    assert sections.frontier(data, analysis) is sections.allocation(data, analysis) is None
    assert len(sections.backtest(data, analysis).figures) == 1
    joint, multipliers = (
        {line.get_label(): line.get_color() for line in figure.axes[0].get_legend().get_lines()}
        for section in (sections.experts, sections.recipes)
        for figure, _ in section(data, analysis).figures
    )
    assert joint == multipliers and joint["dense"] != joint["8 experts"]
    assert [warning.split(": ")[0] for warning in analysis.warnings if "are rough" in warning] == ["8 experts; dense"]


def test_a_poor_fit_comes_even_before_the_decision(rough):
    data, analysis = rough
    first, second, *_ = summary.answer(replace(data, decision=DECISION), analysis, ())
    assert "do not rely on the forecast" in first and second == "Train this."


def test_a_scores_own_warnings_are_shown(rough):
    data, analysis = rough
    own = [warning for warning in forecast(data.runs, score="copa.acc").warnings if "copa.acc" in warning]
    assert own and set(own) <= set(analysis.warnings)


@pytest.mark.parametrize(
    ("given", "found", "caveat"),
    [
        ({"decision": DECISION}, {}, "a shape that can be built"),
        ({"decision": DECISION, "limits": {"inference_tokens": 1e12}}, {}, "also pay for serving"),
        ({}, {"mixture": MixtureTables([], pd.DataFrame(), pd.DataFrame(), list)}, "not for the best one"),
    ],
)
def test_the_allocation_says_why_it_is_not_the_opening_run(rough, given, found, caveat):
    assert len(sections.allocation(*rough).paragraphs) == 1
    assert caveat in sections.allocation(replace(rough[0], **given), replace(rough[1], **found)).paragraphs[1]


def test_without_a_forecast_the_tasks_own_answer_comes_first():
    said = summary.answer(*study(ladder(sizes=1, lengths=2)), ["It is the best. Its error is 1."])
    assert said[:3] == ["It is the best.", "Its error is 1.", "There are too few runs for a law."]


def test_a_mixtures_weights_come_before_its_long_list_of_sources():
    own = {"config.data.sources": ["x" * 80, "y" * 80], "weight.web": [0.2, 0.7], "weight.code": [0.8, 0.3]}
    header = format_runs(
        load_runs(ladder(sizes=1, lengths=2).assign(**own, seconds=[3, 4])), {}, {2: "left out"}
    ).header
    assert header[-5:] == ["weight.web", "weight.code", "note", "seconds", "data.sources"]
