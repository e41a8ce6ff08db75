"""What a release promised. Add to these files; never regenerate them to make a test pass."""

import importlib
import inspect
import json
import pkgutil
import shutil
from pathlib import Path

import numpy as np
import pytest

import cs_scaling
from cs_scaling.config.base import Config
from cs_scaling.data import open_corpus
from cs_scaling.store import Store
from cs_scaling.study.study import Study
from cs_scaling.sweep.grid import load_grid
from tests import tiny
from tests.frozen import interface, runs
from tests.frozen.pins import pinned
from tests.study import lawful

HERE = Path(__file__).parent
# As the code that wrote format_1 gave them. The law is fitted to synthetic runs.
STORED_LOSS, LONGER_LOSS, LAW_LOSS = 3.906403818167746, 3.6044991933740675, 2.802885266085082
ROW_TEXT = b" steps.\nA small run doubles the optimizer at f"


def test_every_pinned_name_argument_default_and_flag_is_still_there():
    now = interface.current()
    released = json.loads(interface.PINNED.read_text())
    assert [name for name in released if name not in now] == []
    assert {name: lost for name, facts in released.items() if (lost := set(facts) - set(now[name]))} == {}


def test_every_config_that_a_user_makes_imports_from_the_package():
    modules = [
        importlib.import_module(f"cs_scaling.config.{m.name}") for m in pkgutil.iter_modules(cs_scaling.config.__path__)
    ]
    modules.append(importlib.import_module("cs_scaling.tasks.climate.config"))
    classes = {cls for module in modules for _, cls in inspect.getmembers(module, inspect.isclass)}
    leaves = {cls.__name__ for cls in classes if issubclass(cls, Config) and not cls.__subclasses__()}
    assert {name for name in leaves if not name.startswith("_")} <= set(cs_scaling.__all__)


def test_runs_keep_their_ids_and_their_checkpoints_keep_their_arrays(tmp_path):
    assert runs.current(tmp_path) == json.loads(runs.PINNED.read_text())


def test_the_recipe_s_runs_keep_their_ids(tmp_path):
    """The data is prepared, since a dry run's ids stand on its path until then."""
    design = {"params": ["20k", "3M", "400M"], "tokens_per_param": [20]}
    grid = load_grid({"recipe": "muon_wsd", "base": {"data": lawful.BASE["data"]}, "design": design})
    ids = [run.info.run_id for run in Study(grid, Store(tmp_path)).plan.runs]
    assert ids == pinned("grids", "muon_wsd: ids", ids)


@pytest.fixture
def format_1(tmp_path):
    """A copy of what the first release stored: a run with its weights and its trunk, a token store and a law."""
    shutil.copytree(tiny.CORPUS, tmp_path / "corpus")
    return shutil.copytree(HERE / "format_1", tmp_path / "format_1")


def sweep(cli, folder, *flags):
    status, out, error = cli("sweep", folder / "grid.yaml", "--out", folder / "runs", "--workers", 0, "--json", *flags)
    assert (status, "damaged" in error) == (0, False)
    summary = json.loads(out)
    return summary, cs_scaling.load_runs(summary["results"]).iloc[0]


def test_a_stored_run_is_found_its_weights_are_scored_again_and_its_trunk_goes_on(cli, format_1):
    summary, run = sweep(cli, format_1)
    assert (summary["cached"], summary["flops_spent"], run["loss"]) == (1, 0, pytest.approx(STORED_LOSS, abs=1e-12))

    summary, rescored = sweep(cli, format_1, "--set", "eval_tokens=511")
    assert (summary["flops_spent"], rescored["loss"]) == (0, pytest.approx(STORED_LOSS, abs=0.01))

    summary, longer = sweep(cli, format_1, "--set", "steps=24")
    assert summary["flops_spent"] == pytest.approx(longer["flops"] * (24 - 15) / 24)
    assert longer["loss"] == pytest.approx(LONGER_LOSS, abs=1e-3)


def test_a_sweep_s_stored_plan_still_gives_its_status(cli, tmp_path):
    (tmp_path / "planned").mkdir()
    shutil.copy(HERE / "plan_1.json", tmp_path / "planned" / "plan.json")
    status, out, _ = cli("status", tmp_path, "--json")
    assert (status, json.loads(out)["sweeps"]["planned"]["pending"]) == (0, 1)


def test_a_token_store_opens_with_its_tokens_in_their_order(format_1, tmp_path):
    corpus = open_corpus(cs_scaling.TokenFiles(path=str(format_1 / "tokens")), tmp_path / "cache")
    (row,) = corpus.train_rows(0, np.array([3]), 16).tokens
    assert b"".join(corpus.token_bytes()[token] for token in row) == ROW_TEXT


def test_a_saved_law_opens_and_predicts_the_same(format_1):
    law = cs_scaling.load_law(format_1 / "law.json")
    assert law.predict(params=1e9, tokens=2e10) == pytest.approx(LAW_LOSS, rel=1e-12)
    assert law.intervals["alpha"][0] < law.coefficients["alpha"] < law.intervals["alpha"][1]
    assert law.n_runs == 16


def test_a_store_from_a_newer_format_is_refused_without_being_touched(cli, format_1):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in format_1.rglob("*")}

    (format_1 / "runs" / "store.json").write_text('{"format": 999}')
    before = contents()
    status, _, error = cli("sweep", format_1 / "grid.yaml", "--out", format_1 / "runs")
    assert (status, "Upgrade" in error, contents()) == (2, True, before)
