import json
import subprocess
import sys

import pytest

from cs_scaling.store import Store
from cs_scaling.study import compiling, pricing
from cs_scaling.study.study import Study
from cs_scaling.sweep.grid import load_grid
from tests import tiny
from tests.study import lawful

WSD = {"kind": "warmup_stable_decay", "warmup_steps": 10, "decay_frac": 0.2}
ROLLOUT = {"n_lanes": 2, "batch_size": 2, "n_steps": 4}


@pytest.fixture
def dry_run(cli, tmp_path):
    def run(grid, *flags, as_json=True):
        (path := tmp_path / "grid.yaml").write_text(json.dumps(grid))
        status, out, err = cli("sweep", path, "--dry-run", "--out", tmp_path / "runs", *flags, *["--json"] * as_json)
        assert status == 0, err
        return json.loads(out) if as_json else out

    return run


def lengths(schedule=WSD, **sections):
    """One shape for 100, 200 and 400 steps, on data that is not here."""
    data = {"kind": "tokens", "path": "absent/*.bin", "vocab_size": 1000}
    return {
        "base": {"data": data, "optimizer": {"lr_scheduler": schedule}},
        "grid": {"steps": [100, 200, 400]},
    } | sections


def test_a_dry_run_writes_nothing_and_loads_neither_jax_nor_pandas(tmp_path):
    grid = {"base": {"optimizer": {"kind": "muon"}}, "design": {"params": ["1M", "2M"]}, "tune": {"max_flops": 1e18}}
    (tmp_path / "grid.yaml").write_text(json.dumps(grid))
    script = (
        "import atexit, sys; from cs_scaling.cli import main;"
        "atexit.register(lambda: print({'jax', 'pandas'} & set(sys.modules)));"
        "main(['sweep', 'grid.yaml', '--dry-run'])"
    )
    out = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    assert out.endswith("set()\n")
    assert [path.name for path in tmp_path.iterdir()] == ["grid.yaml"]
    assert ["blocks/mlp/up", "hidden", "muon"] in [line.split() for line in out.splitlines()]
    assert "up to 1e+18 FLOPs" in out


def test_sharing_and_disk_are_priced_by_trunk_and_branches(dry_run):
    found = dry_run(lengths(execution={"keep": {"weights": "largest", "trunks": "last"}}))
    weights = 4 * found["plan"][0]["params_total"]
    assert found["flops_shared"] / found["flops_requested"] == pytest.approx((320 + 20 + 40 + 80) / 700)
    assert (found["disk_bytes"], found["disk_kept_bytes"]) == (3 * weights + 3 * 3 * weights, weights + 3 * weights)
    assert found["memory_bytes"] > 3 * weights
    assert found["sharing_obstacles"] == []
    assert {"runs", "trained", "cached", "diverged", "failed", "flops_spent", "results"} <= found.keys()


@pytest.mark.parametrize(
    ("grid", "obstacle"),
    [
        (lengths({}), "warmup_cosine_decay depends on the run's length"),
        (lengths({"kind": "warmup_stable_decay"}), "warmup_frac gives each length its own warmup"),
        (lengths(execution={"share": False}), "turned off"),
        (lengths(rules={"lr": {"value": 1e-3, "tokens": {"power": -0.1}}}), "The rule for lr"),
        (lengths(grid={"steps": [100], "seed": [0, 1]}), "No shape is trained for two lengths"),
        (lengths(grid={}, variants=[{"steps": 100}, {"steps": 200, "seed": 1}]), "differ in more than length"),
    ],
)
def test_what_prevents_sharing_is_named(dry_run, grid, obstacle):
    found = dry_run(grid)
    assert found["flops_shared"] == pytest.approx(found["flops_requested"])
    assert [obstacle in text for text in found["sharing_obstacles"]] == [True]


def test_time_on_a_named_device_rests_on_a_stated_share_of_its_peak(dry_run):
    found = dry_run(lawful.grid(execution={"device": "h100"}), "--set", "design.params=[1B]")
    compiling = 40 * sum({run["devices"] for run in found["plan"]})
    assert found["device_seconds"] == pytest.approx(found["flops_to_spend"] / (0.35 * 989e12) + compiling)
    assert found["seconds"] < found["device_seconds"]
    assert (found["device"], "35% of its bfloat16 peak" in found["time_basis"]) == ("H100", True)


def test_time_and_cost_follow_what_another_sweep_left_in_the_store(dry_run, tmp_path):
    lawful.sweep(tmp_path / "runs", name="earlier", design={"params": "10M", "tokens_per_param": 40})
    found = dry_run(lawful.grid(design={"params": "10M", "tokens_per_param": [40, 80]}))
    assert found["cached"] == 1
    assert found["flops_to_spend"] == pytest.approx(0.6 * found["plan"][1]["flops"], rel=0.01)
    assert found["seconds"] == pytest.approx(found["flops_to_spend"] / 1e12 + 6)  # the speed that the runs reported
    assert "runs in the store" in found["time_basis"]
    assert "guess" in dry_run(lawful.grid(execution={"device": "H100"}))["time_basis"]


@pytest.mark.parametrize(
    ("design", "doubt"),
    [
        ({"params": ["10M", "80M"]}, "cannot pin a law down"),
        ({"params": ["1M", "2M", "5M", "10M", "20M", "40M"], "tokens_per_param": 20}, "Tokens follow from size"),
        ({"params": ["10M", "12M", "15M", "20M"]}, "sizes span only a factor of"),
        ({"params": ["10M", "30M", "90M"]}, "3 sizes fit a curve"),
        ({"params": "10M", "tokens_per_param": 20, "seeds": 3}, None),
        (lawful.LADDER, None),
    ],
)
def test_a_design_that_cannot_pin_the_law_down_is_a_warning(dry_run, design, doubt):
    assert [doubt in text for text in dry_run(lawful.grid(design=design))["warnings"]] == [True] * bool(doubt)


def test_a_warmup_that_fills_short_runs_is_a_warning(dry_run):
    found = dry_run(lawful.grid(rules={"warmup_steps": {"value": 200}}))
    assert ["Warmup fills up to 5" in text for text in found["warnings"]] == [True]


def test_repeats_are_a_warning_before_the_text_is_tokenized_and_in_the_real_sweep(dry_run, tmp_path, monkeypatch):
    monkeypatch.delattr(lawful.LawfulRunner, "_checked_facts")
    tokens = 10 * (tiny.CORPUS / "train.txt").stat().st_size
    sections = {"base": tiny.base({"steps": None, "tokens": tokens}), "design": None, "rules": None}
    assert any("at least 10 epochs" in text for text in dry_run(lawful.grid(**sections))["warnings"])
    with pytest.warns(UserWarning, match="1 of 1 runs repeat their data, for up to 10 epochs"):
        lawful.sweep(tmp_path / "runs", **sections)


@pytest.mark.parametrize(
    ("axis", "warned"),
    [
        ({"data.validation": [None, tiny.BASE["data"]["validation"]]}, True),
        ({"data.unique_tokens": [10_000, 20_000]}, False),
        ({"eval_tokens": [256, 512]}, False),
    ],
)
def test_losses_that_measure_different_text_are_a_warning(tmp_path, axis, warned):
    plan = Study(load_grid({"base": tiny.base(), "grid": axis}), Store(tmp_path)).plan
    assert any("losses cannot be compared" in text for text in plan.warnings) == warned


def test_a_task_that_counts_its_length_in_epochs_is_not_warned_of_repeats(dry_run):
    found = dry_run({"task": "climate", "base": {"data": {"kind": "synthetic"}, "epochs": 30}})
    assert found["plan"][0]["epochs"] == 30
    assert not any("repeat" in text for text in found["warnings"])


def test_a_long_list_of_runs_is_cut_in_the_middle(dry_run):
    out = dry_run(lengths(grid={"steps": list(range(100, 200))}), as_json=False)
    assert "(76 more)" in out
    assert len(out.splitlines()) < 40


@pytest.mark.parametrize(
    ("grid", "flags", "complaint"),
    [
        (lengths(execution={"device": "H100"}), [], "add --dry-run"),
        (lengths(), ["--dry-run"], "--set execution.device=H100"),
        (lengths(execution={"device": "H100"}), ["--dry-run"], 'pip install "cs-scaling[compile]"'),
        (lengths(execution={"device": "TPU-v5e"}), ["--dry-run"], 'pip install "cs-scaling[tpu]"'),
        ({"task": "rollout", "base": ROLLOUT, "execution": {"device": "H100"}}, ["--dry-run"], "no training step"),
    ],
)
def test_compile_says_what_it_lacks(cli, tmp_path, monkeypatch, grid, flags, complaint):
    monkeypatch.setattr(compiling, "_is_installed", lambda module: False)
    (tmp_path / "grid.yaml").write_text(json.dumps(grid))
    status, _, error = cli("sweep", tmp_path / "grid.yaml", "--out", tmp_path / "runs", "--compile", *flags)
    assert (status, complaint in error) == (2, True), error


def test_the_run_with_the_most_memory_is_compiled_and_one_that_does_not_fit_is_a_warning(dry_run, monkeypatch):
    def compile_run(plan, run, cache):
        assert run.config["model"]["hidden_size"] == 512
        return compiling.Compilation(run.info.run_id, "micro_batch_size: 4", 75 * 10**9, {"all-gather": 2e9})

    monkeypatch.setattr(pricing, "compile_run", compile_run)
    grid = lengths(execution={"device": "H100", "pack": 1}, grid={"model.hidden_size": [128, 512, 256], "steps": [99]})
    found = dry_run(grid, "--compile")
    assert (found["memory_bytes_compiled"], found["collective_bytes"]) == (75e9, {"all-gather": 2e9})
    assert "needs 75 GB on each device, which has 72 GB" in found["warnings"][-1]
    assert "2 GB by all-gather" in dry_run(grid, "--compile", as_json=False)
    assert dry_run(grid)["memory_bytes_compiled"] is None


def test_the_runs_still_to_train_are_pending(dry_run):
    found = dry_run(lengths())
    assert (found["runs"], found["cached"], found["pending"]) == (3, 0, 3)
