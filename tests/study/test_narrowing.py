"""Studies that stop when their answer is good enough. The losses are synthetic."""

import pytest

from cs_scaling import InputError, forecast, plan
from cs_scaling.store import flops_to_finish
from cs_scaling.sweep.grid import load_grid
from tests.study import lawful

BUDGET = 1e21


def study(out, **target):
    runs = lawful.sweep(out, target={"budget": BUDGET, **target}, rules={"lr": {"value": 1e-3}})
    expected = forecast(runs, budgets=BUDGET).predictions.iloc[0]
    return runs, expected["high"] / expected["loss"] - 1, lawful.Store(out).sweep("ladder").plan()


@pytest.fixture(autouse=True)
def one_best_rate(monkeypatch):
    monkeypatch.setattr(lawful, "best_rate", lambda _: 1e-3)


def test_runs_are_added_until_the_range_is_narrow_enough_and_a_rerun_finds_them_all(tmp_path, monkeypatch):
    first, margin, _ = study(tmp_path, margin=0.2, spend=1e20)
    assert len(first) == 20
    runs, narrower, stored = study(tmp_path, margin=f"{85 * margin}%", spend=5e20)
    assert narrower <= 0.85 * margin and runs["flops"].max() > first["flops"].max()
    assert flops_to_finish(stored.runs, {}) < 2.5e20 and not stored.tuning_unfinished
    monkeypatch.setattr(lawful.LawfulRunner, "run", None)
    assert study(tmp_path, margin=f"{85 * margin}%", spend=5e20)[0]["run_id"].tolist() == runs["run_id"].tolist()


def test_it_stops_at_what_may_be_spent_and_says_so(tmp_path):
    with pytest.warns(UserWarning, match="stops short of target.margin. Its range is ±"):
        runs, _, stored = study(tmp_path, margin=0.001, spend=4e19)
    assert len(runs) > 20 and flops_to_finish(stored.runs, {}) <= 4e19
    with pytest.raises(InputError, match="margin and spend go together"):
        study(tmp_path, margin=0.01)


def test_plan_starts_such_a_study_small(tmp_path):
    planned = plan(1e18, tmp_path / "study.yaml", margin="3%", out=tmp_path)
    target = load_grid(planned.grid).file.target
    assert (target.margin, target.spend) == (0.03, 5e16) and planned.flops_study <= 5e16 / 9
