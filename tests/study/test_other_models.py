"""Studies of models other than our dense transformer. The losses are synthetic but for the mesh's test."""

import json
import subprocess
import sys

import numpy as np
import pytest

from cs_scaling import InputError, TrainingConfig, plan, write_grid
from cs_scaling.study.grid_writing import grid_text
from cs_scaling.sweep.plugins import import_plugin
from tests import tiny
from tests.config.test_families import QWEN3
from tests.conftest import ROOT
from tests.laws.ladders import ladder
from tests.study import lawful

PLUGIN = ROOT / "sweeps" / "min_gru.py"


@pytest.fixture(autouse=True)
def registered(own_models):
    import_plugin(str(PLUGIN), ROOT)


def big_run(tmp_path, model, budget=1e19, limits=None, **sections):
    design = {"params": ["1M", "2M", "4M", "8M"], "tokens_per_param": [20, 40, 80]}
    base = lawful.BASE | {"model": model, "batch_tokens": 2**14}
    lawful.sweep(tmp_path, base=base, design=design, plugins=[str(PLUGIN)], **sections)
    big = write_grid(tmp_path / "ladder", budget, tmp_path / "big.yaml", **(limits or {}))
    (run,) = lawful.plan(tmp_path / "big.yaml").runs
    assert run.info.flops == pytest.approx(budget, rel=0.01) and run.info.columns["params"] == big.forecast.params
    return TrainingConfig.model_validate(run.config).model, run.info.columns


def test_a_plug_in_is_sized_planned_and_priced(cli, tmp_path):
    flags = "--model", "min_gru", "--plugin", PLUGIN, "--write-grid", tmp_path / "study.yaml", "--json"
    status, out, _ = cli("plan", "--budget", "5e12", "--spend", "8e11", "--out", tmp_path, *flags)
    assert status == 0 and 4e11 < json.loads(out)["flops_study"] <= 8e11
    runs = lawful.plan(tmp_path / "study.yaml").runs
    assert {run.config["model"]["kind"] for run in runs} == {"min_gru"}
    assert all("shape" in run.info.columns["from_recipe"] for run in runs)


@pytest.mark.slow
def test_a_plug_in_s_big_run_is_written(tmp_path):
    model, columns = big_run(tmp_path, {"kind": "min_gru"}, 3e17, target={"budget": 3e17})
    assert model.kind == "min_gru" and columns["params"] > 2e7
    command = [sys.executable, "-c", "from cs_scaling.cli import main; main()", "report", tmp_path / "ladder"]
    assert "For 3e17 FLOPs" in subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout


def test_a_family_s_big_run_has_the_published_proportions_whatever_the_ladder_rounded(tmp_path):
    model, _ = big_run(tmp_path, QWEN3, 1e20)
    assert (model.family, model.heads // model.key_value_heads, model.head_dim) == ("qwen3", 2, 128)
    assert model.heads * model.head_dim == 2 * model.hidden_size == model.mlp_size / 1.5


def test_the_big_run_has_the_best_experts_that_fit_the_limit(tmp_path, monkeypatch):
    real = lawful.LawfulRunner._one

    def with_experts(self, job, monitor):
        outcome, experts = real(self, job, monitor), job.config["model"].get("num_experts", 1)
        outcome.scores["loss"] = 1.7 + (outcome.scores["loss"] - 1.7) * experts**-0.06
        return outcome

    monkeypatch.setattr(lawful.LawfulRunner, "_one", with_experts)
    model, columns = big_run(tmp_path, {}, limits={"max_params_total": "300M"}, grid={"model.num_experts": [1, 4, 64]})
    assert model.experts == 4 and 2.5e8 < columns["params_total"] <= 3e8
    swept = lawful.Store(tmp_path).sweep("ladder").plan()
    (tmp_path / "again.yaml").write_text(grid_text(swept, [(run.variant, run.config) for run in swept.runs], []))
    assert [run.config for run in lawful.plan(tmp_path / "again.yaml").runs] == [run.config for run in swept.runs]


def test_a_dense_recipe_is_not_written_under_a_forecast_of_experts(tmp_path):
    with pytest.raises(InputError, match="it is to have 8 experts, and the recipe's model has 1"):
        write_grid(ladder().assign(experts=8), 1e21, tmp_path / "big.yaml", recipe=lawful.grid())


def test_plan_scales_a_config_json_down_and_names_an_unknown_model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3))
    study = plan(1e19, tmp_path / "study.yaml", model=tmp_path / "config.json", device="H100", out=tmp_path)
    models = [run.config["model"] for run in lawful.plan(study.grid).runs]
    assert {(model["family"], model["dtype"]) for model in models} == {("qwen3", "bfloat16")}
    assert study.flops_study <= 0.05 * 1e19
    with pytest.raises(InputError, match="Did you mean 'min_gru'"):
        plan(1e19, tmp_path / "study.yaml", model="mingru")


@pytest.mark.slow
def test_the_example_trains_alike_on_8_devices_and_on_one(tmp_path, stored):
    run = {"model": None, "model.kind": "min_gru", "model.hidden_size": 16, "model.num_hidden_layers": 2}
    run |= {"steps": 10, "optimizer": {"kind": "muon", "lr_scheduler": tiny.BASE["optimizer"]["lr_scheduler"]}}
    one = tiny.sweep(tmp_path / "one", run)
    eight = tiny.sweep(tmp_path / "eight", run, execution={"mesh": {"data": 2, "fsdp": 4}})
    assert eight["mesh"].item() == "2x4x1" and eight["loss"].item() == pytest.approx(one["loss"].item(), abs=1e-5)
    np.testing.assert_allclose(
        *(stored(tmp_path / out, one["run_id"].item())[1] for out in ("one", "eight")), atol=1e-5
    )


def test_a_dry_run_names_the_model_where_it_varies_and_routes_each(cli, tmp_path):
    def dry_run(*kinds):
        base = {"model": {"hidden_size": 32, "num_hidden_layers": 2}, "optimizer": {"kind": "muon"}, "steps": 100}
        (tmp_path / "grid.yaml").write_text(json.dumps({"base": base, "grid": {"model.kind": kinds}}))
        status, out, error = cli("sweep", tmp_path / "grid.yaml", "--dry-run", "--out", tmp_path / "runs")
        assert status == 0, error
        return out

    out = dry_run("transformer", "min_gru")
    assert out.split()[:3] == ["run", "model", "width/depth"]
    assert "Routing under muon, for transformer:" in out and "Routing under muon, for min_gru:" in out
    assert dry_run("min_gru").split()[:2] == ["run", "width/depth"]
