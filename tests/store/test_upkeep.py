"""`runs`, on both backends, with a task that only counts."""

import itertools
import json
import shutil

import pytest

from cs_scaling import InputError, collect_garbage, diff_runs, list_runs, merge_stores, remove_runs, show_run
from cs_scaling.store import Store
from cs_scaling.store.leases import LeaseOwner
from tests import tiny
from tests.study.lawful import TASK, without_report
from tests.sweep.counting import Bench, contents, total, totals

LENGTHS = {"steps": [4, 6]}
UNPREPARED = "The store has not prepared this data, so it is new, edited or moved. If only moved, it keeps its runs."


@pytest.fixture
def bench(tmp_path, root):
    return Bench(tmp_path, root)


@pytest.fixture
def other(tmp_path):
    (tmp_path / "far").mkdir()
    return Bench(tmp_path / "far")


def agree(_):
    return True


def ids(launched):
    return [each.run.info.run_id for each in launched.status.runs]


def test_list_has_each_run_once_with_its_sweeps_or_with_none(bench, cli):
    old, _ = ids(bench.sweep(LENGTHS))
    bench.sweep({"steps": [6, 8]})
    bench.sweep(name="again", steps=8)
    table = list_runs(bench.out).sort_values("config.steps")
    assert table[["sweeps", "final"]].values.tolist() == [
        ["", total(4)],
        ["count", total(6)],
        ["again count", total(8)],
    ]
    assert list_runs(bench.out, where="steps < 5")["run_id"].tolist() == [old]
    listed = json.loads(cli("runs", "list", "--out", bench.out, "--where", "final > 10", "--json")[1])["runs"]
    assert sorted(run["final"] for run in listed) == [total(6), total(8)]
    assert f"{old} " in cli("runs", "list", "--out", bench.out)[1]
    assert "config.steps" in cli("runs", "show", old[:8], "--out", bench.out)[1]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [(["show", "r"], "2 runs start with"), (["show", "x"], "has no run 'x'"), (["remove"], "Name the runs")],
)
def test_a_vague_request_is_refused(other, cli, arguments, complaint):
    other.sweep(LENGTHS)
    status, _, error = cli("runs", *arguments, "--out", other.out)
    assert (status, complaint in error) == (2, True)
    assert "is no run store" in cli("runs", "list", "--out", other.folder)[2]


def test_remove_shows_what_would_go_and_asks_first(bench, cli):
    short, long = ids(bench.sweep(LENGTHS, weight_bytes=50_000))
    command = ("runs", "remove", "--where", "steps == 4", "--out", bench.out)
    status, printed, error = cli(*command)
    assert (status, short in printed, long in printed, "add --yes" in error) == (2, True, False, True)
    proposed = json.loads(cli(*command, "--dry-run", "--json")[1])
    assert 50_000 < proposed["bytes"] < 60_000
    assert not remove_runs([short], bench.out, confirm=lambda _: False).removals
    assert bench.sweep(LENGTHS).trained == 0
    assert "Freed" in cli(*command, "--yes")[1]
    assert [Store(bench.out).run(run).exists() for run in (short, long)] == [False, True]
    assert totals(bench.sweep(LENGTHS)) == [total(4), total(6)]


def test_a_run_that_is_live_or_becomes_so_while_the_user_thinks_is_not_touched(bench):
    first, second = ids(bench.sweep(LENGTHS))
    store = Store(bench.out)
    store.run(first).claim(LeaseOwner("one", 60))
    done = remove_runs([first, second], bench.out, confirm=lambda _: store.run(second).claim(LeaseOwner("two", 60)))
    assert (done.removals, done.spared) == ((), dict.fromkeys([first, second], "it is running"))
    assert bench.sweep(LENGTHS).trained == 0


def test_gc_frees_what_no_sweep_keeps_and_leaves_every_result(bench):
    dropped = ids(bench.sweep(LENGTHS, fork=True, seed=2, weight_bytes=10_000))
    kept = ids(bench.sweep(LENGTHS, fork=True))
    assert [
        each.stored.id for each in collect_garbage(bench.out, where="steps == 4", confirm=agree).removals
    ] == dropped[:1]
    freed = collect_garbage(bench.out, confirm=agree)
    assert ([each.what for each in freed.removals], freed.size > 30_000) == (["weights", "checkpoints"], True)
    assert [show_run(run, bench.out)["has_weights"] for run in (*dropped, *kept)] == [False, False, True, True]
    assert show_run(kept[1], bench.out)["kept_steps"] == [2, 4]
    assert not collect_garbage(bench.out, confirm=agree).removals
    assert bench.sweep(LENGTHS, fork=True, seed=2).trained == 0


def test_nothing_is_removed_while_a_sweep_s_plan_cannot_be_read(other):
    other.sweep(LENGTHS)
    (other.out / "count/plan.json").write_text("{")
    with pytest.raises(InputError, match="may need any run"):
        collect_garbage(other.out, confirm=agree)


def stock(bench, other):
    """Two machines with a run in common, two sweeps of one name, a second scoring, and an unfinished run."""
    bench.sweep({"steps": [4, 6]}, fork=True)
    other.sweep({"steps": [6, 8]}, fork=True)
    other.sweep(name="scored", steps=6, score="again", fork=True)
    with other.launcher(other.grid(None, {"workers": 1}, name="stopped", seed=3, steps=9, gate=5)) as launcher:
        other.at_the_gate()
        launcher.send_signal(2)
        launcher.wait()


def assert_merged(bench):
    before = sum(bench.steps().values())
    assert totals(bench.sweep({"steps": [4, 6, 8]}, fork=True, name="all")) == [total(4), total(6), total(8)]
    assert totals(bench.sweep(name="scored", steps=6, score="again")) == [total(6)]
    assert sum(bench.steps().values()) == before
    assert totals(bench.sweep({"steps": [10]}, fork=True, name="more")) == [total(10)]
    assert totals(bench.sweep(name="stopped", seed=3, steps=9)) == [total(9, 3)]
    assert sum(bench.steps().values()) == before + (10 - 6) + (9 - 5)


def test_merge_brings_results_scores_forks_and_checkpoints_and_only_reads_its_source(bench, other, cli, tmp_path):
    stock(bench, other)
    untouched = contents(other.out)
    assert "The sweep count is called count-2 here" in cli("runs", "merge", other.out, "--out", bench.out)[1]
    assert contents(other.out) == untouched
    again = merge_stores(other.out, bench.out)
    assert (again.copied, again.sweeps["count"]) == ([], "count-2")
    assert not collect_garbage(bench.out, confirm=agree).removals
    merge_stores(bench.out, back := tmp_path / "back")
    assert list_runs(back).equals(list_runs(bench.out))
    assert_merged(bench)


class Killed(BaseException):
    pass


def killed_at_each_write(monkeypatch, act):
    """Call `act` with its first write to the store cut off, then its second, and so on. Yields after each."""
    for fatal in itertools.count():
        writes = itertools.count()
        with monkeypatch.context() as patched:
            for name in ("os.rename", "os.replace", "os.unlink", "os.rmdir"):
                real = getattr(shutil.os, name[3:])

                def write(*arguments, real=real, writes=writes, fatal=fatal, **options):
                    if next(writes) >= fatal:  # nor does a dead process clean up
                        raise Killed
                    return real(*arguments, **options)

                patched.setattr(name, write)
            try:
                return act()
            except Killed:
                pass
        yield


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["merge", "gc"])
def test_a_kill_at_any_write_loses_nothing_and_the_command_then_finishes(tmp_path, other, monkeypatch, verb):
    stock(start := Bench(tmp_path, tmp_path / "start"), other)
    if verb == "gc":
        merge_stores(other.out, start.out)
        start.sweep(LENGTHS, seed=5, fork=True, name="edited")
        start.sweep(LENGTHS, fork=True, name="edited")
    bench, results = Bench(tmp_path), set(list_runs(start.out).query("status == 'done'")["run_id"])
    monkeypatch.setattr("cs_scaling.store.upkeep.LEASE_SECONDS", 0)  # as the lease of a dead process is

    def act():
        return merge_stores(other.out, bench.out) if verb == "merge" else collect_garbage(bench.out, confirm=agree)

    shutil.copytree(start.out, bench.out)
    kills = 0
    for kills, _ in enumerate(killed_at_each_write(monkeypatch, act), 1):  # noqa: B007
        assert results <= set(list_runs(bench.out).query("status == 'done'")["run_id"])
        act()
        assert_merged(bench)
        collect_garbage(bench.out, confirm=agree)
        assert not list(bench.out.glob("*/*/**/total*.partial")) + list(bench.out.glob("*/*/**/*.partial/total"))
        shutil.rmtree(bench.out)
        shutil.copytree(start.out, bench.out)
    assert kills > 10


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("diff")
    with without_report():
        tiny.sweep(folder / "runs", task=TASK, grid={"seed": [0, 1], "steps": [20, 40]})
    return folder, TASK


@pytest.mark.parametrize(
    ("changes", "edited", "reasons"),
    [
        ({"seed": 1, "optimizer.beta2": 0.9}, False, ["They differ in optimizer.beta2."]),
        ({}, True, [UNPREPARED, "Paths and scoring are no part of an id: data.path."]),
        ({"eval_tokens": 256}, False, None),
        (
            {"optimizer.beta2": 0.9, "eval_every_steps": 5, "eval_tokens": 256, "model.family": "llama"},
            False,
            [
                "They differ in optimizer.beta2.",
                "Paths and scoring are no part of an id: eval_tokens, eval_every_steps, model.family.",
            ],
        ),
    ],
)
def test_diff_says_why_a_grid_would_train_again(trained, tmp_path, cli, changes, edited, reasons):
    folder, task = trained
    if edited:
        (tmp_path / "train.txt").write_text((tiny.CORPUS / "train.txt").read_text() + "More.")
        changes = {"data.path": str(tmp_path / "train.txt")}
    (grid := tmp_path / "grid.yaml").write_text(json.dumps({"task": task, "base": tiny.base(changes)}))
    assert [each.reasons for each in diff_runs(str(grid), out=folder / "runs")] == ([reasons] if reasons else [])
    assert (reasons or ["has every run"])[0] in cli("runs", "diff", grid, "--out", folder / "runs")[1]


def test_diff_gives_both_values_of_each_setting(trained):
    first, *_, last = list_runs(out := trained[0] / "runs")["run_id"]
    assert diff_runs(first, last, out)[0].settings == {"seed": (0, 1), "steps": (20, 40)}
    assert len(diff_runs(first, out=out)[0].settings) == 1


def test_diff_names_data_whose_content_has_changed(tmp_path):
    for more in ("", "More."):
        (text := tmp_path / "train.txt").write_text((tiny.CORPUS / "train.txt").read_text() + more)
        with without_report():
            run_id = tiny.sweep(tmp_path / "runs", {"data.path": str(text)}, task=TASK)["run_id"].item()
    assert diff_runs(run_id, out=tmp_path / "runs")[0].reasons == ["The content of their data differs."]


@pytest.mark.filterwarnings("error")
def test_a_finished_sweep_s_table_is_listed_only_while_it_is_true(trained, tmp_path):
    out = shutil.copytree(trained[0] / "runs", tmp_path / "runs")
    quick = list_runs(out)
    remove_runs([quick["run_id"][0]], out, confirm=agree)
    slow = list_runs(out)
    assert (quick["status"].tolist(), slow["status"].tolist()) == (["done"] * 4, ["pending", "done", "done", "done"])
    columns = ["run_id", "sweeps", "params", "loss", "config.optimizer.beta2"]
    assert quick[columns][1:].equals(slow[columns][1:])


def test_a_run_is_shown_by_its_folder(bench):
    first, _ = ids(bench.sweep(LENGTHS))
    shown = show_run(first, bench.out)
    assert show_run(shown["folder"]) == shown


def test_status_takes_the_store_as_the_other_verbs_do(other, cli):
    other.sweep(LENGTHS)
    assert json.loads(cli("status", "--out", other.out, "--json")[1])["done"] == 2
    status, _, error = cli("status", "count", "--out", other.out)
    assert (status, "not both" in error) == (2, True)
