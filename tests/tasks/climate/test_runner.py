import io
import shutil

import numpy as np
import pytest

from cs_scaling import InputError, run_sweep
from cs_scaling.models.kernels import Kernels
from cs_scaling.runner import Job, Monitor
from cs_scaling.store import Store
from cs_scaling.sweep.grid import load_grid
from cs_scaling.sweep.plan import expand, make_plan
from cs_scaling.sweep.plugins import make_runner
from cs_scaling.tasks.climate.config import ClimateConfig
from cs_scaling.tasks.climate.emulator import load_emulator
from cs_scaling.tasks.climate.runner import ClimateRunner
from tests.conftest import ROOT
from tests.tasks.climate.made_up import arrays, write

SMALL = {"filters": 2, "units": 3}


def grid_of(base, execution=None, **sections):
    return {"task": "climate", "base": base, "execution": {"workers": 0} | (execution or {}), **sections}


def sweep(out, base, execution=None, **sections):
    runs = run_sweep(grid_of(base, execution, **sections), out, progress=False)
    assert set(runs["status"]) == {"done"}, runs["reason"].tolist()
    return runs


def planned(grid, out, dry_run=False):
    grid = load_grid(grid)
    runner = make_runner(grid, Store(out), dry_run)
    return make_plan(grid, runner, expand(grid)), runner


def result(out, runs, row=0):
    return Store(out).run(runs["run_id"][row]).result()


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Seven samples in batches of four, so that each epoch ends in a batch of three."""
    folder = tmp_path_factory.mktemp("data")
    for seed, split in enumerate(("train", "validation", "test")):
        write(folder / f"{split}.npz", seed=seed)
    optimizer = {"lr_scheduler": {"kind": "warmup_decay", "peak_value": 0.01}}
    return {"data": {"path": str(folder)}, "model": SMALL, "optimizer": optimizer, "batch_size": 4, "epochs": 5}


@pytest.fixture(scope="module")
def trained(base, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs")
    return out, sweep(out, base)


def test_the_table_counts_samples_and_the_result_counts_epochs(trained):
    row, details = trained[1].iloc[0], result(*trained).outcome.details
    branch = (36 * 2 + 2) + 4 * 3 * (2 + 3 + 1) + (3 * 24 + 24)
    assert row[["params", "tokens", "unique_tokens", "steps"]].tolist() == [4 * branch, 35, 7, 10]
    assert row[["config.optimizer.kind", "data_source"]].tolist() == ["rmsprop", "files"]
    assert [(epoch["epoch"], epoch["batches"]) for epoch in details["epochs"]] == [(n, 2) for n in range(1, 6)]
    assert details["parameters"]["pr90"] == branch


def test_kept_weights_predict_what_was_scored(trained):
    out, runs = trained
    emulator, validation = load_emulator(out / "store" / runs["run_id"][0]), arrays(seed=1)
    errors = emulator.predict(validation["inputs"]) - validation["targets"]
    assert runs["loss"][0] == pytest.approx(np.mean(errors**2), rel=1e-5)
    mean = arrays()["targets"].mean(axis=0)
    assert runs["baseline_mse"][0] == pytest.approx(np.mean((mean - validation["targets"]) ** 2), rel=1e-5)
    kept = np.load(result(out, runs).folder / "predictions.npz")["predictions"]
    np.testing.assert_allclose(kept, emulator.predict(arrays(seed=2)["inputs"]), atol=1e-5)
    card = emulator.card
    assert (card["grid"], card["storage_layout"], card["target_names"][0]) == ([4, 6], "NTCHW", "tas")
    np.testing.assert_allclose(card["standardisation"]["std"], arrays()["inputs"].std(axis=(0, 1, 3, 4)), rtol=1e-4)
    with pytest.raises(InputError, match=r"expected \(samples, 3, 4, 4, 6\)"):
        emulator.predict(validation["inputs"][0])


def test_an_epochs_error_weighs_every_sample_once(base, tmp_path):
    still = base | {"optimizer": {"lr_scheduler": {"kind": "warmup_decay", "peak_value": 0}}}
    runs, train = sweep(tmp_path, still), arrays()
    errors = load_emulator(tmp_path / "store" / runs["run_id"][0]).predict(train["inputs"]) - train["targets"]
    epochs = result(tmp_path, runs).outcome.details["epochs"]
    assert [epoch["mse"] for epoch in epochs] == pytest.approx([np.mean(errors**2)] * 5, rel=1e-5)


def test_each_epoch_and_seed_has_its_own_order(base, tmp_path):
    runner = planned(grid_of(base), tmp_path)[1]

    def orders(seed):
        config = ClimateConfig(**base, seed=seed)
        batch = runner.task(config, Kernels()).batches(runner.task_spec(config).phases[0], np.arange(4), np.arange(4))
        return batch["targets"][batch["weights"] > 0][:, 0, 0, 0].reshape(2, 7).tolist()

    first, second = orders(0)
    assert first != second and first != orders(1)[0]
    assert sorted(first) == sorted(second) == sorted(arrays()["targets"][:, 0, 0, 0])


@pytest.mark.parametrize(
    "execution",
    [{"mesh": {"data": 3, "fsdp": 2}}, pytest.param({"processes": 2, "workers": 1}, marks=pytest.mark.slow)],
    ids=["six devices", "two processes"],
)
def test_many_devices_match_one(base, trained, tmp_path, execution):
    runs = sweep(tmp_path, base, execution)
    assert runs["mesh"][0] != "1x1x1"
    for column in ("loss", "train_loss", "nrmse_total.tas"):
        assert runs[column][0] == pytest.approx(trained[1][column][0], rel=1e-5)
    assert (result(tmp_path, runs).folder / "weights/card.json").exists()


def test_a_run_stopped_within_an_epoch_resumes_exactly(base, trained, tmp_path):
    plan, runner = planned(grid_of(base), tmp_path)
    config, halfway, end = plan.runs[0].config, tmp_path / "halfway", tmp_path / "end"
    halfway.mkdir(), end.mkdir()
    runner.run([Job(config, tmp_path, halfway, stop=3)], Monitor())
    heard, monitor = [], Monitor()
    monitor.advanced = lambda job, progress: heard.append(progress.flops)
    (resumed,) = runner.run([Job(config, tmp_path, end, snapshots=((3, halfway),))], monitor)
    assert sum(heard) == pytest.approx(0.7 * plan.runs[0].info.flops)
    assert (resumed.scores, resumed.details) == (result(*trained).outcome.scores, result(*trained).outcome.details)


def test_ids_follow_content_and_a_new_test_file_only_rescores(base, tmp_path):
    def info(**changes):
        return planned(grid_of(base | changes), tmp_path)[0].runs[0].info

    original, moved = info(), {"path": str(shutil.copytree(base["data"]["path"], tmp_path / "moved"))}
    assert info(data=moved) == original
    write(tmp_path / "moved/test.npz", seed=9)
    assert info(data=moved).run_id == original.run_id and info(data=moved).score_key != original.score_key
    write(tmp_path / "moved/train.npz", seed=8)
    assert info(data=moved).run_id != original.run_id and info(data=moved).program == original.program
    assert info(epochs=9).trunk_id == original.trunk_id is not None
    assert info(train_samples=4).columns["tokens"] == 20 and info(train_samples=4).trunk_id != original.trunk_id


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"model": SMALL | {"parameters_per_target": 9}}, "grid make 242"), ({"train_samples": 8}, "the data has 7")],
)
def test_wrong_sizes_are_refused_before_training(base, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        planned(grid_of(base | changes), tmp_path)


def test_the_papers_grid_file_is_priced_without_its_data(tmp_path):
    (tmp_path / "sweeps").mkdir()
    plan, _ = planned(shutil.copy(ROOT / "sweeps/climate.yaml", tmp_path / "sweeps"), tmp_path / "runs", dry_run=True)
    info = plan.runs[0].info
    assert (info.steps, info.columns["params"], info.columns["tokens"]) == (30 * 46, 4 * 364_764, 30 * 726)
    assert "is not here" in plan.warnings[0] and not (tmp_path / "runs").exists()


def test_on_synthetic_data_it_beats_the_mean_on_unseen_scenarios_and_says_that_it_is_synthetic(tmp_path):
    base = {
        "data": {"kind": "synthetic", "height": 4, "width": 6},
        "model": {"filters": 6, "units": 8},
        "optimizer": {"lr_scheduler": {"peak_value": 0.01}},
        "epochs": 10,
    }
    with pytest.warns(UserWarning, match="synthetic"):
        runs = sweep(tmp_path, base)
    assert runs["loss"][0] < 0.1 * runs["baseline_mse"][0]
    assert runs["data_source"][0] == "synthetic"
    (section,) = ClimateRunner.sections(runs, {runs["run_id"][0]: result(tmp_path, runs)})
    assert all("synthetic" in text for text in (section.title, *(caption for _, caption in section.figures)))
    assert "least loss" in section.paragraphs[0] and "synthetic" in section.paragraphs[0]  # which opens the report
    assert "2080–2100" in section.figures[0][1] and section.table["total"][0] == runs["nrmse_total.tas"][0]
    section.figures[0][0].savefig(io.BytesIO())
    assert section.title in (tmp_path / "sweep/report.html").read_text(encoding="utf-8")


def test_the_full_size_model_takes_real_steps(tmp_path):
    base = {"data": {"kind": "synthetic", "height": 96, "width": 144, "scenarios": 1}, "train_samples": 3}
    base |= {"model": {"parameters_per_target": 364_764}, "batch_size": 2, "epochs": 9}
    plan, runner = planned(grid_of(base, {"steps_per_call": 1}), tmp_path)
    losses, monitor = [], Monitor()
    monitor.advanced = lambda job, progress: losses.append(progress.metrics["loss"])
    runner.run([Job(plan.runs[0].config, tmp_path, tmp_path / "outputs", stop=6)], monitor)
    assert len(losses) == 6 and 2 * losses[4] + losses[5] < 0.9 * (2 * losses[0] + losses[1])
