import io
import sys

import pandas as pd
import pytest

from cs_scaling import InputError, run_sweep
from cs_scaling.rollout import best_settings
from cs_scaling.rollout.runner import RolloutRunner
from cs_scaling.store import Store
from cs_scaling.sweep.grid import load_grid
from cs_scaling.sweep.plan import expand, make_plan
from cs_scaling.sweep.plugins import make_runner

BY_HAND = {"lengths": {"sigma": 0}, "n_lanes": 8, "batch_size": 8, "n_steps": 10}


def sweep(out, base, workers=0, **sections):
    return run_sweep({"task": "rollout", "base": base, **sections}, out, workers=workers, progress=False)


def plan(out, base, dry_run=False, **sections):
    grid = load_grid({"task": "rollout", "base": base, **sections})
    return make_plan(grid, make_runner(grid, Store(out), dry_run), expand(grid))


def sections(out, runs):
    results = {run_id: Store(out).run(run_id).result() for run_id in runs["run_id"]}
    return {section.title: section for section in RolloutRunner.sections(runs, results)}


def test_a_sweep_finds_the_best_setting_under_each_limit(tmp_path):
    runs = sweep(tmp_path, BY_HAND | {"limits": {"max_lag": 0}}, grid={"max_staleness": [0, 1, 2]})
    assert runs["wall_time"].tolist() == [20, 11, 11]
    assert best_settings(runs)["max_staleness"].tolist() == [1]
    saved = pd.read_csv(tmp_path / "sweep/results.csv")
    assert best_settings(saved, max_lag=0)[["max_staleness", "throughput"]].to_numpy().tolist() == [[0, 4]]
    found = sections(tmp_path, runs)
    assert "max_staleness 0" in found["The best setting"].paragraphs[0]
    assert "No run dropped" in found["Dropping favours short responses"].paragraphs[0]
    assert "Lanes and trainer over time" in (tmp_path / "sweep/report.html").read_text()


def test_the_report_shows_timelines_throughput_and_the_bias_of_dropping(tmp_path):
    grid = {"max_staleness": [0, 1], "drop_stale": [False, True], "n_lanes": [8, 16], "seed": [0, 1]}
    runs = sweep(tmp_path, {"limits": {"max_lag": 1, "wasted_frac": 1}}, grid=grid)
    bias = runs[runs["config.max_staleness"] == 1].groupby("config.drop_stale")["length_bias"]
    assert bias.max()[True] < -0.1 < bias.min()[False]
    assert best_settings(runs, max_lag=1)["drop_stale"].tolist() == [True, True]
    assert best_settings(runs, max_lag=1, wasted_frac=0)["max_staleness"].tolist() == [0, 0]

    found = sections(tmp_path, runs)
    assert [len(section.figures) for section in found.values()] == [0, 2, 2, 2]
    assert "per unit of time, at n_lanes 16." in found["The best setting"].paragraphs[0]
    synchronous = found["Throughput"].figures[1][0].axes[0].lines[0]
    means = runs[runs["config.max_staleness"] == 0].groupby("config.n_lanes")["throughput"].mean()
    assert list(synchronous.get_ydata()) == pytest.approx(means.tolist())
    timeline = found["Lanes and trainer over time"].figures[1][0]
    assert {"training step", "dropped"} <= {text.get_text() for text in timeline.axes[0].get_legend().texts}
    timeline.savefig(io.BytesIO())


def test_batches_with_their_own_train_times_compete(tmp_path):
    variants = [{"batch_size": 8, "train_time": 1.0}, {"batch_size": 16, "train_time": 4.0}]
    best = best_settings(sweep(tmp_path, BY_HAND, variants=variants))
    assert best[["batch_size", "train_time"]].to_numpy().tolist() == [[8, 1]]


def test_the_report_says_when_no_setting_keeps_to_the_limits(tmp_path):
    runs = sweep(tmp_path, BY_HAND | {"limits": {"max_lag": 0}})
    assert "No setting keeps to" in sections(tmp_path, runs)["The best setting"].paragraphs[0]


def test_a_runs_id_follows_the_lengths_and_not_their_file(tmp_path):
    def run_id(name, text):
        (tmp_path / name).write_text(text)
        lengths = {"kind": "file", "path": str(tmp_path / name), "resample": True}
        return plan(tmp_path, {"lengths": lengths}).runs[0].info.run_id

    assert run_id("a.txt", "1\n2\n") == run_id("b.json", "[1, 2]") != run_id("a.txt", "1\n3\n")


def test_too_few_lengths_are_refused_while_planning_but_a_dry_run_needs_none(tmp_path):
    base = {"lengths": {"kind": "file", "path": str(tmp_path / "lengths.txt")}}
    assert "is not here" in plan(tmp_path, base, dry_run=True).warnings[0]
    with pytest.raises(InputError, match="cannot be read"):
        plan(tmp_path, base)
    (tmp_path / "lengths.txt").write_text("1\n2\n")
    with pytest.raises(InputError, match="its 2 lengths run out"):
        plan(tmp_path, base)


def test_a_worker_runs_a_policy_from_a_plugin_and_editing_it_makes_a_new_run(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    file = tmp_path / "eager_policy.py"
    base, plugins = BY_HAND | {"max_staleness": 0, "may_start": "eager_policy:may_start"}, [str(file)]
    file.write_text("def may_start(*_):\n    return True\n")
    runs = sweep(tmp_path / "runs", base, workers=1, plugins=plugins)
    assert runs["wall_time"].tolist() == [11]
    file.write_text("def may_start(*_):\n    return False\n")
    assert plan(tmp_path, base, plugins=plugins).runs[0].info.run_id != runs["run_id"][0]
    with pytest.raises(InputError, match="has no function may_begin"):
        plan(tmp_path, base | {"may_start": "eager_policy:may_begin"}, plugins=plugins)


def test_editing_what_a_partial_binds_makes_a_new_run(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])

    def run_id(bound):
        (tmp_path / "bound_policy.py").write_text(f"from functools import partial\nmay_start = partial(max, {bound})\n")
        base, plugins = {"may_start": "bound_policy:may_start"}, [str(tmp_path / "bound_policy.py")]
        return plan(tmp_path, base, plugins=plugins).runs[0].info.run_id

    assert run_id(1) != run_id(10)
