import json

import pytest

from cs_scaling import InputError, forecast
from cs_scaling.study.suggesting import suggest
from tests.study import lawful

BUDGET, TARGET = 1e20, 1e21


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    (folder / "ladder.yaml").write_text(json.dumps(lawful.grid()))
    return folder, lawful.sweep(folder / "runs")


@pytest.mark.filterwarnings("ignore:A run may need")
def test_the_written_grid_costs_what_was_said_and_narrows_the_forecast(swept, cli):
    folder, before = swept
    flags = ("--out", folder / "runs", "--json")
    status, out, _ = cli("suggest", folder / "ladder.yaml", "--budget", BUDGET, "--target", TARGET, *flags)
    found = json.loads(out)
    assert (status, found["path"]) == (0, str(folder / "ladder-next.yaml"))

    with lawful.without_report():
        spent = json.loads(cli("sweep", found["path"], "--workers", 0, *flags)[1])
    assert (spent["cached"], spent["trained"]) == (len(before), len(found["runs"]))
    assert 0.8 * BUDGET < spent["flops_spent"] == pytest.approx(found["flops"])
    assert found["flops"] <= BUDGET
    assert found["flops"] < sum(run["flops"] for run in found["runs"])  # shared steps are charged once
    ranges = [forecast(table, budgets=TARGET).predictions.eval("high - low")[0] for table in (before, spent["results"])]
    assert ranges[1] < 0.75 * ranges[0]  # the target is then about half as many factors of e away
    for run in found["runs"]:
        assert run["lr"] == pytest.approx(lawful.best_rate(run["params"]), rel=0.01)


def test_short_suggested_runs_keep_the_batch_that_the_ladder_has(tmp_path):
    batch = 2**20
    grid = lawful.grid(base=lawful.BASE | {"batch_tokens": batch}, design=lawful.LADDER | {"tokens_per_param": [5, 10]})
    lawful.sweep(tmp_path, grid)
    assert set(suggest(grid, 1e16, tmp_path / "next.yaml", target=1e19, out=tmp_path).runs["batch_tokens"]) == {batch}


def test_runs_of_one_size_give_a_suggestion_with_a_warning(swept, tmp_path):
    found = suggest(lawful.grid(), 1e17, tmp_path / "next.yaml", out=swept[0] / "runs", where="params < 15e6")
    assert ["the errors are guesses" in warning for warning in found.warnings] == [True]


def test_a_grid_that_has_not_run_or_a_budget_that_buys_nothing_is_refused(swept, tmp_path):
    with pytest.raises(InputError, match="Sweep it first"):
        suggest(lawful.grid(), BUDGET, tmp_path / "next.yaml", out=tmp_path)
    with pytest.raises(InputError, match=r"No run within 1e\+09 FLOPs"):
        suggest(lawful.grid(), 1e9, tmp_path / "next.yaml", out=swept[0] / "runs")
    assert not list(tmp_path.iterdir())
