"""The examples of docs/own-task.md, saved outside the package and run as the page says."""

import json
import re
import sys

import numpy as np
import pytest

from cs_scaling import run_sweep
from cs_scaling.store import Store
from tests.conftest import ROOT


@pytest.fixture
def folder(tmp_path, monkeypatch):
    page = (ROOT / "docs/own-task.md").read_text(encoding="utf-8")
    for name, text in re.findall(r"```(?:py|yml)\n# (\S+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(text, encoding="utf-8")
    monkeypatch.setattr(sys, "path", sys.path[:])
    yield tmp_path
    for module in ("curve_fitting", "regression"):
        sys.modules.pop(module, None)


def test_a_function_runs_in_a_worker_and_gets_a_law_and_the_store(folder, cli):
    arguments = ("sweep", folder / "curves.yaml", "--out", folder / "runs", "--workers", 1)
    status, out, _ = cli(*arguments)
    assert status == 0 and "9 trained" in out and "The Chinchilla law fits 9 runs" in out and "do not rely" not in out
    assert json.loads(cli("fit", folder / "runs", "--resamples", 0, "--json")[1])["n_runs"] == 9
    assert "9 cached" in cli(*arguments)[1]
    runs = run_sweep(folder / "curves.yaml", folder / "runs", progress=False).set_index(["params", "tokens"])
    assert runs["loss"][3, 1600] - 0.1**2 == pytest.approx(1 / 192, rel=0.02)  # the best parabola's error on |x|
    assert len(np.loadtxt(folder / "runs/store" / runs["run_id"][9, 100] / "result/coefficients.txt")) == 9


@pytest.mark.parametrize(
    ("loss", "status", "reason"),
    [("np.nan", "diverged", "the loss was nan"), ("x", "failed", "must be one number"), ("1 / 0", "failed", "ZeroDiv")],
)
def test_a_functions_bad_result_is_recorded_with_its_reason(folder, loss, status, reason):
    module = folder / "curve_fitting.py"
    module.write_text(module.read_text().replace('"loss": loss', f'"loss": {loss}'))
    settings = {"degree": 2, "points": 10}
    runs = run_sweep(folder / "curves.yaml", folder / "runs", set=settings, workers=0, progress=False)
    assert runs["status"].tolist() == [status] and reason in runs["reason"][0]


def test_a_users_model_learns_on_the_trainer_and_its_lengths_share_a_trunk(folder):
    runs = run_sweep(folder / "regression.yaml", folder / "runs", workers=0, progress=False)
    assert runs["loss"][1] < runs["loss"][0] < 0.5  # predicting 0 gives 1.05
    assert runs["loss"][1] < 0.05
    assert Store(folder / "runs").trunk(runs["trunk_id"][0]).forks()
