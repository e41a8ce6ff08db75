"""Sweeps in the calling process: what is run, what is kept, and what survives damage."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from cs_scaling.errors import InputError
from cs_scaling.store import Store, StoredRun, sweep_status
from tests.sweep.counting import Bench, CountingRunner, contents, statuses, total, totals


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def test_a_rerun_trains_only_what_is_new(bench):
    assert bench.sweep({"seed": [1, 2]}).trained == 2
    again = bench.sweep({"seed": [1, 2, 3]}, name="other")
    assert (again.trained, again.flops_spent, totals(again)) == (1, 4, [6, 12, 18])
    assert set(bench.steps().values()) == {1}


@pytest.mark.parametrize(("share", "steps"), [(True, 18 + 3 * 2), (False, 5 + 10 + 20)])
def test_common_steps_are_trained_once_and_priced_so(bench, share, steps):
    grid = bench.grid({"steps": [5, 10, 20]}, {"share": share}, fork=True)
    assert sweep_status(bench.plan(grid).runs, Store(bench.out)).flops_left == pytest.approx(steps)
    launched = bench.launch(grid)
    assert totals(launched) == [total(5), total(10), total(20)]
    assert launched.flops_spent == bench.steps().total() == steps


def test_a_budget_added_later_starts_from_the_nearest_fork(bench):
    bench.sweep({"steps": [10, 20]}, fork=True)
    later = bench.sweep({"steps": [14, 30]}, fork=True)
    assert (totals(later), later.flops_spent) == ([total(14), total(30)], (14 - 8) + (30 - 18))


def test_the_next_call_retries_the_failed_and_not_the_diverged(bench):
    troubles = {"trouble": [None, "error", "diverges"]}
    first = bench.sweep(troubles)
    assert statuses(first) == ["done", "failed", "diverged"]
    assert first.status.runs[1].reason == "RuntimeError: the abacus broke"
    bench.touch("mended")
    second = bench.sweep(troubles)
    assert (statuses(second), second.trained) == (["done", "done", "diverged"], 1)


@pytest.mark.parametrize(("trouble", "status"), [("diverges", "diverged"), ("error", "failed")])
def test_a_trunk_that_ends_early_is_tried_once_for_all_its_runs(bench, trouble, status):
    assert statuses(bench.sweep({"steps": [5, 10, 20]}, fork=True, trouble=trouble)) == [status] * 3
    assert bench.steps()[1, 0] == 1


def test_a_trunk_that_fails_spares_the_runs_that_have_left_it_and_later_goes_on_from_their_fork(bench, monkeypatch):
    run, stops = CountingRunner.run, []

    def failing(self, jobs, monitor):
        stops.append(jobs[0].stop)
        if jobs[0].stop == 8:
            (jobs[0].outputs / "half a fork").touch()
            raise RuntimeError("the disk is full")
        return run(self, jobs, monitor)

    lengths = {"steps": [5, 10, 20]}  # they fork at 3, 8 and 18
    with monkeypatch.context() as patch:
        patch.setattr(CountingRunner, "run", failing)
        first = bench.sweep(lengths, fork=True)
    assert (statuses(first), stops) == (["done", "failed", "failed"], [3, 8, None])
    assert [each.reason for each in first.status.runs[1:]] == ["RuntimeError: the disk is full"] * 2
    assert not list(bench.out.rglob("half a fork"))
    second = bench.sweep(lengths, fork=True)
    assert (totals(second), second.flops_spent) == ([total(5), total(10), total(20)], (18 - 3) + 2 + 2)


def test_a_trunk_that_fails_on_few_devices_is_still_tried_on_many(bench):
    variants = [{"steps": 5, "devices": 1}, {"steps": 10, "devices": 2}]
    assert statuses(bench.sweep(variants=variants, fork=True, trouble="memory")) == ["failed"] * 2
    assert bench.steps()[1, 0] == 2


def test_runs_of_one_length_are_packed_up_to_the_limit(bench):
    bench.sweep({"seed": [1, 2, 3, 4], "steps": [1, 2]}, pack=3)
    assert sorted(entry["pack"] for entry in bench.book("steps") if entry["step"] == 0) == [1, 1, 3, 3, 3, 3, 3, 3]


def test_a_run_that_is_out_of_memory_fails_alone_even_in_a_pack(bench):
    launched = bench.sweep({"trouble": [None, "memory", "none"]}, pack=3)
    assert statuses(launched) == ["done", "failed", "done"]
    assert launched.status.runs[1].reason == "Out of memory. Count less."


def test_a_worker_finishes_one_program_before_it_compiles_the_next(bench):
    variants = [{"program": "a", "seed": 1}, {"program": "b", "seed": 2}]
    bench.sweep({"steps": [2, 3, 4]}, variants=variants)
    assert [entry["seed"] for entry in bench.book("steps")] == [1] * 9 + [2] * 9


@pytest.mark.parametrize(
    ("axis", "base"), [("seed", {"steps": 1}), ("seed", {"steps": 3, "fork": True}), ("program", {"steps": 1})]
)
def test_looks_at_the_store_grow_linearly_with_the_runs(tmp_path, monkeypatch, axis, base):
    looks, attempts = [], StoredRun.attempts
    monkeypatch.setattr(StoredRun, "attempts", lambda unit: looks.append(unit) or attempts(unit))
    monkeypatch.setattr("cs_scaling.sweep.scheduler.LOOK_AHEAD", 4)
    counts = []
    for runs in (10, 40):
        variants = [{"seed": n, "program": str(n) if axis == "program" else ""} for n in range(runs)]
        Bench(tmp_path, tmp_path / str(runs)).sweep(variants=variants, **base)
        counts.append(len(looks) - sum(counts))
    assert counts[1] < 4.5 * counts[0]


def test_a_new_score_uses_the_kept_weights(bench):
    bench.sweep()
    rescored = bench.sweep(score="other")
    assert rescored.status.runs[0].result.outcome.scores == {"other": 6}
    assert (rescored.trained, bench.steps().total()) == (0, 4)


@pytest.mark.parametrize(("policy", "kept"), [("all", [5, 10]), ("largest", [10]), ("none", [])])
def test_the_policy_says_which_weights_stay(bench, policy, kept):
    launched = bench.sweep({"steps": [5, 10]}, {"keep": {"weights": policy}})
    assert totals(launched) == [total(5), total(10)]
    assert sorted(int(path.read_text()) for path in bench.out.rglob("total")) == [total(steps) for steps in kept]


@pytest.mark.parametrize(("policy", "kept"), [("all", [3, 8]), ("last", [8]), ("none", [])])
def test_the_policy_says_which_forks_stay_and_snapshots_never_do(bench, policy, kept):
    bench.touch("open")
    bench.sweep({"steps": [5, 10]}, {"keep": {"weights": "none", "trunks": policy}}, fork=True, gate=4)
    assert sorted(int(path.parent.name) for path in bench.out.rglob("total")) == kept


def test_a_trunk_stays_while_a_failed_run_needs_it(bench):
    keep = {"keep": {"trunks": "none"}}
    grid = bench.grid(execution=keep, fork=True, trouble="error", steps=3)  # it fails after its fork, at step 1
    assert statuses(bench.launch(grid)) == ["failed"]
    bench.touch("mended")
    assert (totals(bench.launch(grid)), bench.steps()[1, 0]) == ([total(3)], 1)


@pytest.mark.parametrize("remains", [b"", b'{"format": 1, "outcome": {"sta', b"\0" * 64, b"\xff\xfe", b"[]"])
def test_a_torn_result_is_mended_from_its_copy_and_reported(bench, remains):
    bench.sweep()
    next(bench.out.rglob("result.json")).write_bytes(remains)
    again = bench.sweep()
    assert (totals(again), again.trained) == ([6], 0)
    assert "result.json was damaged" in again.warnings[0]
    assert not bench.sweep().warnings


def test_a_result_with_both_copies_torn_is_trained_again_and_reported(bench):
    bench.sweep({"seed": [1, 2]})
    for copy in next(bench.out.glob("store/*/result")).glob("*.json"):
        copy.write_text("{")
    again = bench.sweep({"seed": [1, 2]})
    assert (totals(again), again.trained) == ([6, 12], 1)
    assert "done again" in again.warnings[0]


@pytest.mark.parametrize("name", ["store.json", "result.json", "plan.json", "failure.json"])
def test_a_newer_store_is_refused_untouched(bench, name):
    bench.sweep({"trouble": [None, "error"]})
    marked = next(bench.out.rglob(name))
    marked.write_text(json.dumps(json.loads(marked.read_text()) | {"format": 2}))
    before = contents(bench.out)
    with pytest.raises(InputError, match=rf"{name} has format 2.*Upgrade"):
        bench.sweep({"seed": [1, 2], "trouble": [None, "error"]})
    assert contents(bench.out) == before


def test_a_result_with_a_key_that_a_later_version_added_is_not_taken_for_damaged(bench):
    bench.sweep()
    for copy in bench.out.glob("store/*/result/*.json"):
        copy.write_text(copy.read_text().replace('"outcome": {', '"later": 1, "outcome": {"later": 1, '))
    again = bench.sweep()
    assert (totals(again), again.trained, again.warnings) == ([6], 0, ())


def test_a_torn_format_mark_is_written_again_and_someone_else_s_file_of_that_name_is_not(bench):
    bench.out.mkdir()
    (mark := bench.out / "store.json").write_text('{"shop": "open"}')
    with pytest.raises(InputError, match="is not a run store's"):
        bench.sweep()
    assert mark.read_text() == '{"shop": "open"}'
    mark.unlink()
    bench.sweep()
    mark.write_text("")
    assert (bench.sweep().trained, json.loads(mark.read_text())) == (0, {"format": 1})


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("a small file system cannot be mounted here; it takes root on Linux")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_run_that_fills_the_disk_fails_alone_and_says_why(tmp_path, small_disk):
    variants = [{"seed": 1, "steps": 9, "weight_bytes": 2_000_000}, {"seed": 2}]
    launched = Bench(tmp_path, small_disk).sweep(variants=variants)
    assert statuses(launched) == ["failed", "done"]
    assert "No space left on device. Free some" in launched.status.runs[0].reason


@pytest.mark.parametrize("workers", [0, 1])
def test_a_full_disk_loses_no_finished_run_and_is_reported(tmp_path, small_disk, workers):
    bench, filler = Bench(tmp_path, small_disk), Path(small_disk / "filler")
    bench.sweep()
    with pytest.raises(OSError, match="No space left"):
        filler.write_bytes(bytes(2_000_000))
    full = bench.sweep({"seed": [1, 2]}, {"workers": workers})
    assert statuses(full) == ["done", "failed"]
    assert "No space left on device" in full.status.runs[1].reason
    filler.unlink()
    freed = bench.sweep({"seed": [1, 2]})
    assert (totals(freed), freed.trained) == ([6, 12], 1)
