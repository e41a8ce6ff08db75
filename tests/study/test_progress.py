"""What a user hears of a sweep that fails, waits or is stopped."""

import json
import math

import pytest

from cs_scaling import run_sweep
from cs_scaling.config.base import Config
from cs_scaling.runner import FunctionRunner
from cs_scaling.store import Store
from cs_scaling.store.leases import LeaseOwner
from cs_scaling.study.progress import Display, pause_after
from cs_scaling.sweep.executors import slurm
from cs_scaling.sweep.launch import launch
from cs_scaling.sweep.worker import WorkerSpec
from tests.study.lawful import without_report
from tests.sweep.counting import Bench, CountingRunner, statuses, total, totals, until


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("cs_scaling.store.backend.FolderBackend.poll_seconds", 0.01)
    with without_report():
        yield Bench(tmp_path)


def grid_file(bench, grid):
    (path := bench.folder / "grid.yaml").write_text(json.dumps(grid))
    return path


@pytest.fixture
def printed(monkeypatch):
    lines = []
    monkeypatch.setattr(Display, "_print", lambda _, text: lines.append(text))
    return lines


FIRST_FAILS = [{"steps": 9, "trouble": "error"}, {"steps": 8}, {"steps": 7}]


def test_a_failure_is_shown_while_later_runs_train_and_not_again_once_mended(bench, cli, printed, monkeypatch):
    run = CountingRunner.run

    def wait_for_the_reason(runner, jobs, monitor):
        if not jobs[0].config["trouble"]:
            until(lambda: any("has failed: RuntimeError: the abacus broke" in line for line in printed), 30)
        return run(runner, jobs, monitor)

    monkeypatch.setattr(CountingRunner, "run", wait_for_the_reason)
    path = grid_file(bench, bench.grid(variants=FIRST_FAILS))
    assert json.loads(cli("sweep", path, "--json")[1])["trained"] == 2
    assert sum("has failed" in line for line in printed) == 1
    printed.clear()
    bench.touch("mended")
    assert cli("sweep", path)[0] == 0
    assert not any("has failed" in line for line in printed)


def test_fail_fast_leaves_the_rest_pending_for_the_next_launch(bench, cli):
    path = grid_file(bench, bench.grid(variants=FIRST_FAILS))
    status, out, error = cli("sweep", path, "--fail-fast", "--json")
    assert (status, "the abacus broke" in error) == (1, True)
    assert [json.loads(out)[key] for key in ("trained", "cached", "failed", "pending")] == [0, 0, 1, 2]
    bench.touch("mended")
    assert run_sweep(path, fail_fast=True)["final"].tolist() == [total(9), total(8), total(7)]


@pytest.mark.parametrize(
    ("trouble", "pack", "ends"), [("diverges", 1, ["diverged", "done"]), ("memory", 2, ["failed", "pending"])]
)
@pytest.mark.filterwarnings("ignore:1 of 2 runs failed")
def test_fail_fast_goes_on_after_a_divergence_and_stops_inside_a_pack(bench, trouble, pack, ends):
    assert run_sweep(bench.grid({"trouble": [trouble, None]}, pack=pack), fail_fast=True)["status"].tolist() == ends


def test_fail_fast_has_the_other_workers_save_and_stop(bench):
    variants = [{"steps": 9, "gate": 5}, {"steps": 8, "trouble": "error", "seconds": 0.3}, {"steps": 7, "seed": 2}]
    plan = bench.plan(bench.grid(None, {"workers": 2}, variants))
    assert statuses(launch(plan, Store(bench.out), fail_fast=True)) == ["pending", "failed", "pending"]
    bench.touch("open")
    bench.touch("mended")
    assert totals(bench.sweep(variants=variants[::2])) == [total(9), total(7, 2)]
    assert {count for (_, step), count in bench.steps().items() if step} == {1}


def test_fail_fast_cancels_slurms_jobs(bench, monkeypatch):
    plan, store, commands = bench.plan(bench.grid({"seed": [1, 2]})), Store(bench.out), []
    monkeypatch.setattr(slurm, "_check", lambda _: None)
    monkeypatch.setattr(slurm, "_slurm_command", lambda *command: commands.append(command[0]))
    store.run(plan.runs[0].info.run_id).fail("it broke")
    assert slurm.run_on_slurm(WorkerSpec(bench.out, "call", plan, (0, 1), fail_fast=True), store) is None
    assert commands == ["scancel"]


@pytest.mark.parametrize("fork", [False, True])
def test_a_lease_from_another_machine_is_explained_and_then_taken_over(bench, printed, monkeypatch, fork):
    grid = bench.grid(fork=fork)
    info, store = bench.plan(grid).runs[0].info, Store(bench.out)
    attempt = (store.trunk_of(info) or store.run(info.run_id)).claim(LeaseOwner("far", 45, machine="node7 boot 1"))
    monkeypatch.setattr(Display, "_print", lambda _, text: printed.append(text) or attempt.release())
    assert run_sweep(grid)["status"].item() == "done"
    assert "1 run leased to another machine (node7)" in printed[0]
    assert "takes over within 45 s" in printed[0]


class Bowl(Config):
    rate: float = 1.0


class BowlRunner(FunctionRunner):
    """The best rate is 16."""

    config_type = Bowl
    trouble = None

    def compute(self, config, outputs):
        if self.trouble and config.rate == self.trouble[0]:
            raise self.trouble[1]
        return {"loss": 2 + math.log(config.rate / 16) ** 2}


@pytest.mark.parametrize("trouble", [(2, KeyboardInterrupt), (8, KeyboardInterrupt), (4, RuntimeError)])
def test_status_says_that_tuning_is_unfinished_until_it_is(bench, cli, monkeypatch, trouble):
    tune = {"axes": ["rate"], "max_flops": 1e9}
    path = grid_file(bench, {"task": f"{__name__}:BowlRunner", "tune": tune, "execution": {"workers": 0}})
    for each, unfinished in [(trouble, True), (None, False), (None, False)]:
        monkeypatch.setattr(BowlRunner, "trouble", each)
        cli("sweep", path)
        assert ("tuning is unfinished" in cli("status")[1]) == unfinished
        assert json.loads(cli("status", "--json")[1])["sweeps"]["grid"]["tuning_unfinished"] == unfinished


def test_looking_takes_a_hundredth_of_a_core_and_one_slow_look_does_not_freeze_the_display():
    assert pause_after(0.25, 0.25, least=1) == 25
    assert pause_after(0, 3, least=1) == pause_after(3, 0.001, least=1) == 1
