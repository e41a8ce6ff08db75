import json
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from cs_scaling import InputError, RecordedForecast, run_sweep
from cs_scaling.io.units import parse_number
from cs_scaling.plots.section import Section
from cs_scaling.report import load_curves, write_report
from cs_scaling.store import RunStatus
from cs_scaling.study.reporting import write_sweep_report
from tests.conftest import ROOT
from tests.laws.ladders import best_size, chinchilla, ladder
from tests.report.pages import Page
from tests.report.synthetic import SyntheticRunner, grid, stored_sweep

LOSS = chinchilla(2e7, 5e8)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """Five sizes by five lengths at four rates, of which the highest diverges, and one run that fails."""
    root = tmp_path_factory.mktemp("tuned")
    ladder = grid(axes={"optimizer.peak_value": [5e-4, 1e-3, 2e-3, 2e-2]})
    variants = [{"grid": ladder.pop("grid")}, {"size": 123_456, "fails": True, "warning": "The corpus is tiny."}]
    with pytest.warns(UserWarning):
        run_sweep(ladder | {"variants": variants}, root, progress=False)
    return root


@pytest.fixture
def single(tmp_path):
    """The store, plan and status of three seeds of one run."""
    run_sweep(grid(1, 1, {"seed": [0, 1, 2]}), tmp_path, progress=False)
    return stored_sweep(tmp_path)


@pytest.fixture
def undrawn(monkeypatch):
    """For tests of the words, which need not wait for figures."""
    monkeypatch.setattr("cs_scaling.report.page.SECTIONS", ())


def test_it_opens_with_the_best_run_under_the_planted_law(tuned):
    page = Page(tuned / "synthetic" / "report.html")
    lead = r"For (\S+) FLOPs, 10 times the largest run, train (\S+) parameters on (\S+) tokens, and expect a loss of"
    found = re.search(rf"Scaling report synthetic {lead} (\S+) \(90% range (\S+) to (\S+)\)", page.text)
    flops, params, tokens, loss, low, high = (float(parse_number(number)) for number in found.groups())
    assert flops == pytest.approx(10 * 6 * 3.2e8 * 8e9, rel=0.03)
    assert (params, 6 * params * tokens) == pytest.approx((best_size(flops), flops), rel=0.02)
    assert low < loss == pytest.approx(chinchilla(params, tokens), rel=0.001)
    assert loss < high
    assert "L = 1.7 + 420 / N^0.33 + 1100 / D^0.31 fits 25 runs with a mean error of 0.00%" in page.text


def test_it_has_every_section_and_the_plans_warnings(tuned):
    page = Page(tuned / "synthetic" / "report.html")
    assert page.titles == [
        "Read with care", "Loss curves", "IsoFLOP curves", "The frontier", "Allocation", "The Chinchilla law",
        "Rate sensitivity", "Backtest", "Audit", "Runs",
    ]  # fmt: skip
    assert "The corpus is tiny." in page.text
    assert "could not be made" not in page.text


def test_every_run_is_listed_with_its_status_and_why_it_is_not_fitted(tuned):
    page = Page(tuned / "synthetic" / "report.html")
    assert "75 of 101 runs done, 25 diverged, 1 failed" in page.text
    assert [row["row"] for row in page.runs] == [str(number) for number in range(1, 102)]
    notes = {(row["status"], row["lr"]): row["note"] for row in page.runs}
    assert notes["done", "0.001"] == ""
    assert "another rate" in notes["done", "0.002"]
    assert notes["diverged", "0.02"] == "the loss became nan at step 3"
    assert "the node went away" in notes["failed", "0.001"]


def test_curves_come_as_one_long_table(tuned):
    curves = load_curves(tuned / "synthetic")
    assert curves.groupby("status")["run_id"].agg(["nunique", "size"]).to_numpy().tolist() == [[25, 75], [75, 7500]]
    assert curves["flops"].to_numpy() == pytest.approx(6 * curves["params"] * curves["tokens"])
    best = curves.loc[curves["loss"].idxmin()]
    assert (best["params"], best["tokens"], best["loss"]) == pytest.approx((3.2e8, 8e9, chinchilla(3.2e8, 8e9)))


def test_a_report_that_is_up_to_date_loads_no_library_to_say_so(tuned):
    script = (
        "import sys; from cs_scaling.study.reporting import write_sweep_report;"
        "from cs_scaling.store.locate import open_sweeps; from cs_scaling.store import sweep_status;"
        "store, [plan] = open_sweeps(sys.argv[1]); status = sweep_status(plan.runs, store);"
        "print(write_sweep_report(store, plan, status).answer[0]);"
        "print(sorted({'matplotlib', 'scipy', 'pandas', 'jinja2', 'cs_scaling.laws'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", script, tuned], capture_output=True, text=True, check=True, cwd=ROOT)
    answer, loaded = done.stdout.splitlines()
    assert answer in Page(tuned / "synthetic" / "report.html").text
    assert loaded == "[]"


@pytest.mark.usefixtures("undrawn")
def test_it_is_made_again_when_the_page_the_plan_or_the_code_changes(single, monkeypatch):
    store, plan, status = single
    path = store.sweep(plan.name).report
    for damage in (path.unlink, lambda: path.write_text("<html>"), lambda: path.with_suffix(".json").write_text("{")):
        damage()
        write_sweep_report(store, plan, status)
        assert len(Page(path).runs) == 3
    plan = replace(plan, warnings=("Something new.",))
    write_sweep_report(store, plan, status)
    assert "Something new." in Page(path).text

    made = path.stat().st_ino
    write_sweep_report(store, plan, status)
    assert path.stat().st_ino == made
    monkeypatch.setattr("cs_scaling.study.reporting._code_hash", lambda: "the next release")
    write_sweep_report(store, plan, status)
    assert path.stat().st_ino != made


@pytest.mark.usefixtures("undrawn")
def test_a_record_of_a_newer_format_is_refused_untouched(single):
    record = single[0].sweep("synthetic").report.with_suffix(".json")
    record.write_text(newer := json.dumps({"format": 99}))
    with pytest.raises(InputError, match="format 99"):
        write_sweep_report(*single)
    assert record.read_text() == newer


def test_too_few_runs_are_said_to_be_with_what_to_add(single):
    page = Page(single[0].sweep("synthetic").report)
    assert f"There are too few runs for a law. The lowest loss is {LOSS:.4g}, from 20M parameters" in page.text
    assert "needs at least 3 model sizes, and the usable runs have 1. Add runs" in page.text
    assert "could not be made" not in page.text


@pytest.mark.parametrize("done", [0, 1])
def test_a_sweep_under_way_says_so_first(single, done):
    store, plan, status = single
    path = store.sweep(plan.name).report
    waiting = [RunStatus(s.run, name) for s, name in zip(status.runs, ["pending"] * 2 + ["running"], strict=True)]
    part = replace(status, runs=(*status.runs[:done], *waiting[done:]))
    answer = write_sweep_report(store, plan, part).answer
    assert answer[0].startswith(f"The sweep is not finished: {done} of 3 runs done, 1 running, {2 - done} pending.")
    assert [row["status"] for row in Page(path).runs][1:] == ["pending", "running"]
    assert "note" not in Page(path).runs[0]
    assert "could not be made" not in Page(path).text


@pytest.mark.usefixtures("undrawn")
@pytest.mark.parametrize(
    ("forecast", "verdict"), [(LOSS / 1.01, "held: .* 1.00% above"), (LOSS / 0.95, "missed: .* 5.00% below")]
)
def test_a_recorded_forecast_is_judged_by_the_mean_of_the_seeds(single, forecast, verdict):
    recorded = RecordedForecast(loss=forecast, low=0.98 * forecast, high=1.02 * forecast)
    [first, *_] = write_sweep_report(*single, recorded).answer
    assert re.match(f"The forecast {verdict} the forecast of {forecast:.4g}", first)
    assert f"the mean loss of 3 runs is {LOSS:.4g}" in first


def test_a_later_report_still_knows_the_forecast_until_the_grid_drops_it(single):
    path, stored = single[0].sweep("synthetic").report, {"loss": LOSS, "low": LOSS - 0.1, "high": LOSS + 0.1}
    answer = write_sweep_report(*single, RecordedForecast(**stored, params=20_000_000)).answer
    assert json.loads(path.with_suffix(".json").read_text())["expected"] == stored
    path.unlink()
    assert write_report(path.parent, path) == answer
    assert Page(path).titles[0] == "The recorded forecast"
    assert "forecast" not in write_sweep_report(*single).answer[0]


@pytest.mark.usefixtures("undrawn")
def test_a_fit_or_a_section_that_breaks_is_a_warning_and_the_rest_stands(single, monkeypatch):
    monkeypatch.setattr("cs_scaling.study.analysis.fit", lambda *_, **__: 1 / 0)
    monkeypatch.setattr(SyntheticRunner, "sections", lambda *_: [][0])
    write_report(single[0].sweep("synthetic").report.parent, single[0].sweep("synthetic").report)
    page = Page(single[0].sweep("synthetic").report)
    assert "The law could not be made: ZeroDivisionError" in page.text
    assert "The task's own sections could not be made: IndexError" in page.text
    assert len(page.runs) == 3


@pytest.mark.usefixtures("undrawn")
def test_a_task_adds_its_own_sections_as_text(single, monkeypatch):
    def sections(runs, results):
        return [Section("<i>Own</i>", [f"{len(results)} <b>results</b>"], table=runs[["seed"]] + 40)]

    monkeypatch.setattr(SyntheticRunner, "sections", sections)
    write_report(single[0].sweep("synthetic").report.parent, single[0].sweep("synthetic").report)
    assert "<i>Own</i> 3 <b>results</b> seed 40 41 42" in Page(single[0].sweep("synthetic").report).text


@pytest.mark.usefixtures("undrawn")
def test_a_task_that_counts_no_flops_gets_a_law(tmp_path, monkeypatch):
    describe = SyntheticRunner.describe
    monkeypatch.setattr(SyntheticRunner, "describe", lambda *given: replace(describe(*given), flops=0.0))
    run_sweep(grid(3, 3), tmp_path, progress=False)
    page = Page(tmp_path / "synthetic" / "report.html")
    assert "The Chinchilla law fits 9 runs" in page.text
    assert page.runs[0]["flops"] == "6e16"


def test_two_optimizers_get_a_law_each(tmp_path):
    run_sweep(grid(4, 3, {"optimizer.kind": ["adamw", "muon"]}), tmp_path, progress=False)
    page = Page(tmp_path / "synthetic" / "report.html")
    assert "muon has the lowest forecast loss of 2 recipes" in page.text
    assert "To match muon, adamw needs 2.25 times the compute" in page.text
    assert "adamw: L = 1.7 + 420 / N^0.33" in page.text
    assert f"muon: L = 1.7 + {420 / 1.5**0.33:.4g} / N^0.33" in page.text
    assert [row["recipe"] for row in page.runs] == ["adamw", "muon"] * 12
    assert "could not be made" not in page.text


def test_a_poor_fit_is_the_first_thing_that_the_report_says(tmp_path, undrawn):
    runs = ladder(sizes=3, lengths=5)
    runs["loss"] *= np.resize([1.08, 0.92], 15)
    assert "do not rely on the forecast" in write_report(runs, tmp_path / "report.html")[0]


@pytest.mark.parametrize(
    ("gain", "verdict"), [(0.8, "new has the lowest forecast loss"), (0.999, "the ranges of new and old overlap")]
)
def test_a_comparison_opens_with_the_multiplier_and_names_only_a_clear_winner(tmp_path, monkeypatch, gain, verdict):
    monkeypatch.setattr("cs_scaling.report.page.SECTIONS", ())
    old = ladder(sizes=4, lengths=4, noise=0.002)
    runs = pd.concat([old.assign(recipe="old"), old.assign(recipe="new", loss=gain * old["loss"])])
    first, second, *_ = write_report(runs, tmp_path / "report.html", by="recipe")
    assert first.startswith("To match new, old needs") and verdict in second
