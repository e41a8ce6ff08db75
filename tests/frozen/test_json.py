"""The keys of each command's --json. Those of `status`, `report` and `export` are in test_store.py."""

import shutil

import numpy as np
import pandas as pd
import pytest

from tests.frozen.pins import lost, lost_keys, pinned


@pytest.fixture
def table(tmp_path, monkeypatch):
    """Synthetic runs of two recipes, in runs.csv. Each has a run without a loss, so that something is excluded."""
    sizes = [(2e7 * 2**i, 5e8 * 2**j) for i in range(4) for j in range(4)]
    rows = [
        {"recipe": name, "params": n, "tokens": d, "lr": 1e-3, "loss": 1.7 + 420 / (k * n) ** 0.33 + 1100 / d**0.31}
        for name, k in [("old", 1), ("new", 2)]
        for n, d in [*sizes, (1e7, np.nan)]
    ]
    monkeypatch.chdir(tmp_path)
    runs = pd.DataFrame(rows).fillna({"tokens": 1e9})
    runs.assign(accuracy=0.25 + 0.75 / (1 + np.exp(1.5 * (runs["loss"] - 3)))).to_csv("runs.csv", index=False)
    web = np.linspace(0.1, 0.9, 12)
    mixtures = {"weight.web": web, "weight.code": 1 - web, "loss": 2 + np.exp(-2 * web)}
    pd.DataFrame(mixtures).to_csv("mixtures.csv", index=False)


@pytest.mark.parametrize(
    "command",
    [
        "fit runs.csv --where recipe==old --budget 1e21 --resamples 20",
        "fit runs.csv --by recipe --resamples 0",
        "forecast runs.csv --where recipe==old --budget 1e21",
        "audit runs.csv --where recipe==old",
        "compare runs.csv --by recipe",
        "forecast runs.csv --where recipe==old --budget 1e21 --score accuracy",
        "mix mixtures.csv --at mixtures.csv",
        "plan --budget 5e12 --device H100",
    ],
)
def test_the_commands_on_a_table_keep_their_keys(ask, table, command):
    assert lost_keys("json_keys", command, ask(*command.split())) == []


def test_a_tuned_design_keeps_its_ids_and_columns_and_the_commands_on_it_their_keys(ask, copy_of, monkeypatch):
    monkeypatch.chdir(copy_of("study_1"))
    shutil.unpack_archive("runs.zip", "runs")
    summary = ask("sweep", "ladder.yaml")
    runs = pd.read_csv(summary["results"])
    assert summary["trained"] == 0
    assert runs["run_id"].tolist() == pinned("grids", "study: ids after tuning", runs["run_id"].tolist())
    assert lost_keys("json_keys", "sweep", summary) == []
    assert lost("json_keys", "results.csv", runs.columns) == []

    price = ask("sweep", "ladder.yaml", "--dry-run")
    assert [run["run_id"] for run in price["plan"]] == runs["run_id"].tolist()
    assert lost_keys("json_keys", "sweep --dry-run", price) == []
    for command in ("forecast runs/ladder --budget 1e11 --write-grid big.yaml", "suggest ladder.yaml --budget 2e9"):
        assert lost_keys("json_keys", command, ask(*command.split())) == []
    first, second = runs["run_id"][:2]
    for verb, *rest in [("list",), ("show", first), ("diff", first, second), ("remove", first, "--dry-run")]:
        assert lost_keys("json_keys", f"runs {verb}", ask("runs", verb, *rest)) == []
    assert lost_keys("json_keys", "runs merge", ask("runs", "merge", "runs", "--out", "merged")) == []


def test_the_rollout_task_keeps_its_columns(ask, tmp_path):
    (tmp_path / "lanes.yaml").write_text("task: rollout\nbase: {n_lanes: 2, batch_size: 2, n_steps: 4}\n")
    summary = ask("sweep", tmp_path / "lanes.yaml", "--out", tmp_path, "--workers", 0)
    assert lost("json_keys", "results.csv of rollout", pd.read_csv(summary["results"]).columns) == []


def test_prepare_keeps_its_keys_for_text(ask, tmp_path):
    (tmp_path / "text.txt").write_text("A few words.\n" * 10)
    assert lost_keys("json_keys", "prepare", ask("prepare", tmp_path / "text.txt", "--out", tmp_path / "out")) == []


def test_prepare_keeps_its_keys_for_climate(ask, tmp_path):
    xr = pytest.importorskip("xarray")
    time = {"time": np.arange(1850, 1862)}
    inputs = dict.fromkeys(("CO2", "CH4", "SO2", "BC"), ("time", np.ones(12)))
    maps = (("member", "time", "lat", "lon"), np.ones((1, 12, 2, 2)))
    outputs = dict.fromkeys(("tas", "diurnal_temperature_range", "pr", "pr90"), maps)
    xr.Dataset(inputs, time).to_netcdf(tmp_path / "inputs_1pctCO2.nc")
    xr.Dataset(outputs, time | {"lat": [-45, 45], "lon": [0, 180]}).to_netcdf(tmp_path / "outputs_1pctCO2.nc")
    prepared = ask("prepare", tmp_path, "--out", tmp_path / "out", "--train", "1pctCO2")
    assert lost_keys("json_keys", "prepare climate", prepared) == []


def test_schema_still_describes_each_section_of_a_grid_file(ask):
    assert lost("json_keys", "schema: properties", ask("schema")["properties"]) == []
