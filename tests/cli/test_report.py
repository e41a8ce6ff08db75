import json
import random

import pandas as pd
import pytest

from cs_scaling import run_sweep
from tests.laws.ladders import ladder
from tests.report.pages import Page
from tests.report.synthetic import grid


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_an_outside_table_takes_the_table_options(cli, tmp_path):
    runs = ladder(sizes=3, lengths=3).rename(columns={"loss": "score"})
    runs = pd.concat([runs.assign(data="c4", run=runs["params"]), runs.assign(data="pile", score=9)])
    runs.to_csv("theirs.csv", index=False)
    status, out, _ = cli(
        "report", "theirs.csv", "--column", "loss=score", "--where", "data == 'c4'", "--budget", "1e20"
    )
    page = Page(tmp_path / "theirs-report.html")
    assert status == 0
    assert out.startswith("For 1e20 FLOPs, 104 times the largest run, train")
    assert out.splitlines()[0] in page.text
    assert "loss is score" in page.text
    assert len(page.runs) == 9
    assert "Loss curves" in page.titles  # the rows of a named run are its checkpoints
    assert "could not be made" not in page.text


def test_every_sweep_under_a_root_gets_its_report_again(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("cs_scaling.report.page.SECTIONS", ())
    for name in ("one", "two"):
        run_sweep(grid(1, 2, name=name), progress=False)
        (tmp_path / "runs" / name / "report.html").unlink()
    status, out, _ = cli("report", "--json", "--where", "tokens > 6e8")
    assert status == 0
    for name, written in zip(("one", "two"), json.loads(out)["reports"], strict=True):
        assert written["report"] == str(tmp_path / "runs" / name / "report.html")
        assert [row["row"] for row in Page(tmp_path / written["report"]).runs] == ["2"]
    status, _, err = cli("report", "runs", "--out", "both.html")
    assert (status, "holds 2 sweeps. Name one" in err) == (2, True)


def test_the_answer_comes_with_the_warnings_of_its_fits_also_on_a_rerun(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("cs_scaling.report.page.SECTIONS", ())
    (tmp_path / "grid.yaml").write_text(json.dumps(grid(3, 3, base={"noise": 0.1})))
    for command in ("sweep grid.yaml", "sweep grid.yaml --workers auto", "report"):
        _, out, err = cli(*command.split(), "--json")
        warnings = json.loads(out).get("reports", [json.loads(out)])[0]["warnings"]
        assert all("Poor fit" in text for text in (err, " ".join(warnings))), command


@pytest.mark.parametrize(("given", "cure"), [(".", "Give the grid file"), ("sweeps/a.yaml", "cs-scaling examples")])
def test_what_is_no_grid_file_gets_its_cure(cli, given, cure):
    status, _, err = cli("sweep", given)
    assert (status, cure in err) == (2, True)


def test_a_task_without_laws_shows_its_own_sections(tmp_path):
    rollouts = {"name": "rollout", "task": "rollout", "base": {"n_steps": 10}, "grid": {"max_staleness": [0, 1]}}
    runs = run_sweep(rollouts, workers=0, progress=False)
    page = Page(tmp_path / "runs" / "rollout" / "report.html")
    assert len(page.runs) == len(runs)
    assert page.figures
    assert "too few runs" not in page.text
    assert "could not be made" not in page.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.csv"], "absent.csv"),
        (["study.yaml"], "Give its sweep's folder, such as runs/study"),
        (["sizes.csv"], "no column gives loss"),
        (["runs.csv", "--out", "runs.csv"], "a report is one HTML file"),
        (["runs.csv", "--budget", "-3"], "must be above 0"),
        (["runs.csv", "--by", "optimiser"], "there is no column 'optimiser'"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(cli, tmp_path, arguments, message):
    ladder().to_csv("runs.csv", index=False)
    ladder().drop(columns="loss").to_csv("sizes.csv", index=False)
    (tmp_path / "study.yaml").write_text("base: {seq_len: 64, batch_size: 8}")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, _, err = cli("report", *arguments)
    assert (status, message in err) == (2, True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("seed", range(8))
def test_a_table_full_of_holes_gives_a_whole_report(cli, tmp_path, seed):
    chance = random.Random(seed)
    runs = ladder(sizes=2, lengths=2).assign(lr=1e-3, status="done", run="a").astype(object)
    for _ in range(2 * seed):
        runs.iat[chance.randrange(4), chance.randrange(6)] = chance.choice(["", "nan", "inf", "0", "-1", "1e300"])
    runs.to_csv("holes.csv", index=False)
    assert cli("report", "holes.csv")[0] == 0
    page = Page(tmp_path / "holes-report.html")
    assert len(page.runs) == 4
    assert "could not be made" not in page.text
