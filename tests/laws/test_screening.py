"""Every row of a table is used as it was meant, or listed with its reason."""

import numpy as np
import pandas as pd
import pytest

from cs_scaling.errors import InputError
from cs_scaling.laws import compare, fit, load_runs
from cs_scaling.laws.design_checks import consistency, failed_runs
from cs_scaling.laws.screening import finished_runs, loss_runs
from tests.laws.ladders import ladder

CLEAN = ladder(noise=0.003).round({"loss": 4})
N, D, L = CLEAN["params"], CLEAN["tokens"], CLEAN["loss"]
NAMED = pd.concat([pd.Series([f"run{i}" for i in CLEAN.index], name="name"), CLEAN], axis="columns")


@pytest.fixture
def saved(tmp_path):
    def save(table):
        text = table if isinstance(table, str) else table.to_csv(index=False)
        (tmp_path / "runs.csv").write_text(text, encoding="utf-8")
        return tmp_path / "runs.csv"

    return save


def screened(table, **options):
    return loss_runs(load_runs(load_runs(table, **options)))  # as a command does


def reasons(selection):
    return {exclusion.row: exclusion.reason for exclusion in selection.excluded}


def assert_clean(selection):
    np.testing.assert_allclose(selection.rows[list(CLEAN)], CLEAN, rtol=1e-12)
    assert selection.warnings == ()


def spelt(numbers, pattern):
    return numbers.map(pattern.format)


@pytest.mark.parametrize(
    "columns",
    [
        {"params (M)": spelt(N / 1e6, "{:g}M"), "tokens": D, "loss": L},
        {"params": N, "tokens_b": spelt(D / 1e6, "{:g} million").where(D < 1e9, D / 1e9), "loss": L},
        {"params（M）": spelt(N / 1e9, "{:g}B"), "tokens [×10⁹]": D / 1e9, "loss": L},
        {"million params": N / 1e6, "tokens (1e9)": D / 1e9, "loss": L},
        {"params": N, "gflops": 6e-9 * N * D, "loss": L},
        {"params": N, "petaflops": 6e-15 * N * D, "loss": L},
        {"Training ExaFLOP": 6e-18 * N * D, "tokens": D, "loss": L},
        {"params": N, "Compute (petaflop/s-days)": 6 * N * D / 8.64e19, "loss": L},
        {"params": N, "tokens": D, "tflops": 150 + CLEAN.index % 7, "loss": L},
        {"params": N, "tokens": D, "val_bpb": L, "loss_scale": 1024},
        {"params": N, "tokens": D, "train/bpb": L - 0.1, "summary.eval/bits_per_byte": L},
        {"params": N, "tokens": D, "loss": L, "bits_per_byte": L / 3},
        {"params": N, "tokens": D, "loss": spelt(L, "{} ± 0.01")},
        {"params": spelt(N / 1e6, "{:g}M +/- 1%"), "tokens": D, "loss": spelt(L, "{}+-1e-3")},
        {"params": N, "tokens": D, "loss": spelt(L, "{} (0.012)")},
    ],
    ids=lambda columns: " ".join(columns),
)
def test_units_are_applied_once_and_values_are_found_under_other_names(columns, saved):
    assert_clean(screened(saved(pd.DataFrame(columns))))


@pytest.mark.parametrize(("name", "unit"), [("gflops", 1e9), ("run_cost_petaflops", 1e15), ("PF-days", 8.64e19)])
def test_a_chosen_column_of_flops_keeps_its_unit(name, unit):
    assert_clean(screened({"params": N, name: 6 * N * D / unit, "loss": L}, columns={"flops": name}))


def test_a_suffix_that_may_count_the_headers_unit_is_refused():
    with pytest.raises(InputError, match=r"'1\.2k' could be the whole count, or a count of the header's unit"):
        load_runs({"tokens (B)": ["300", "1.2k"]})


def test_exponents_do_not_hide_that_points_mark_thousands(saved):
    assert load_runs(saved("params_m;flops;loss\n800;1.2e18;3,25\n1.600;2.4e18;3,1\n"))["params"][1] == 1.6e9


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (CLEAN.assign(tokens=D / 1e6), "tokens is only 500 to 8000"),
        (CLEAN.assign(tokens=D / 1e3), "tokens is only 5e+05 to 8e+06"),
        (CLEAN.assign(params=N / 1e3), "params is only 2e+04 to 3.2e+05"),
        (CLEAN.assign(params=N.where(N > 2e7, 20)), "Do the small ones lack a unit"),
        (CLEAN.rename(columns={"params": "params (M)"}), "remove the unit from the header"),
        (pd.DataFrame({"params": N, "flops": 6e-15 * N * D, "loss": L}), "flops (PFLOPs)"),
    ],
)
def test_a_missing_or_spare_unit_is_warned_of(table, message):
    (warning,) = screened(table).warnings
    assert message in warning


def test_the_column_offered_as_the_loss_is_one():
    with pytest.raises(InputError, match='--column loss="c4_loss"'):
        fit({"params": N, "tokens": D, "loss_scale": 1024, "z_loss": 1e-4, "c4_loss": L})


def test_a_cell_that_gives_no_number_is_quoted():
    selection = screened(CLEAN.assign(loss=L.astype(str).where(CLEAN.index != 2, "about 3")))
    assert reasons(selection) == {3: "loss is blank or not a number (such as 'about 3')"}


@pytest.mark.parametrize(
    "parts", [[NAMED] * 4, [NAMED, NAMED[10:14]], [CLEAN.assign(seed=0), CLEAN.assign(seed=0)[:1]]]
)
def test_duplicated_rows_count_once(parts):
    table = pd.concat(parts, ignore_index=True)
    selection = screened(table)
    assert selection.rows["loss"].tolist() == L.tolist()
    assert reasons(selection) == dict.fromkeys(range(26, len(table) + 1), "the row is a duplicate of an earlier one")
    assert "counted once" in selection.warnings[0]


def test_duplicates_do_not_narrow_an_interval():
    once, often = (fit(pd.concat([NAMED] * times), "power", x="flops", resamples=20) for times in (1, 4))
    assert often.intervals == once.intervals


def test_duplicates_that_name_no_run_are_warned_of():
    selection = screened(pd.concat([CLEAN] * 4))
    (warning,) = selection.warnings
    assert "duplicates of earlier rows in rows 26, 27" in warning
    (finding,) = consistency(selection.rows, selection.rows)
    assert "duplicates" in finding.message


def test_the_same_runs_under_other_names_are_warned_of():
    (warning,) = screened(pd.concat([NAMED, NAMED.assign(name=NAMED["name"] + " (copy)")])).warnings
    assert "duplicates of the same runs" in warning


def test_seeds_that_round_to_one_loss_are_all_kept():
    seeds = pd.concat([ladder(noise=0.003, seed=seed) for seed in range(3)]).round({"loss": 2})
    selection = screened(seeds)
    assert seeds.duplicated().any()
    assert (len(selection.rows), selection.warnings) == (75, ())


@pytest.mark.parametrize(
    "names", [{6: "total", 12: "mean", 18: "# 19"}, {0: "Sum", 1: "Average", 24: "max"}, {3: "Total", 9: "Total"}]
)
def test_runs_named_like_summaries_are_kept(names, saved):
    assert_clean(screened(saved(NAMED.assign(name=[names.get(i, f"run{i}") for i in NAMED.index]))))


def test_summaries_and_runs_commented_out_are_listed_by_their_rows(saved):
    def summary(name, rows, statistic):
        return pd.DataFrame([{"name": name, **rows[list(CLEAN)].agg(statistic).round(3)}])

    first, rest = NAMED[:10], NAMED[10:]
    parts = [summary("Total", NAMED, "sum"), first, summary("Subtotal", first, "sum"), first[:1].assign(name="# old")]
    table = pd.concat([*parts, rest, summary("median", rest, "median")]).assign(seed=0)
    selection = screened(saved(table))
    assert_clean(selection)
    summaries = dict.fromkeys((1, 12, 29), "the row is a total or an average of others")
    assert reasons(selection) == summaries | {13: "the row is commented out with #"}


def test_a_total_is_no_failed_run_and_is_listed_once(saved):
    table = pd.concat([NAMED.assign(recipe=name, loss=L * factor) for name, factor in (("a", 1), ("b", 0.99))])
    path = saved(table.to_csv(index=False) + "Total,,,,\n")
    assert not list(failed_runs(finished_runs(load_runs(path))))
    assert [exclusion.row for exclusion in compare(path, "recipe", resamples=0).excluded] == [51]


@pytest.mark.parametrize("second", ["tokens,params,loss\n5e8,2e7,4\n", "run,N,D,val_loss,lr\na,2e7,5e8,4,0.1\n"])
def test_two_tables_in_one_file_are_refused(second, saved):
    with pytest.raises(InputError, match="lines 1 and 27 are different headers"):
        load_runs(saved(CLEAN.to_csv(index=False) + second))


@pytest.mark.parametrize("label", ["adam|wide", "c|d", '"a\tb"', "x;y", "lr,high"])
def test_spaces_separate_columns_whatever_the_labels_hold(label, saved):
    lines = [f"{label} {n} {d} {loss}" for n, d, loss in CLEAN.to_numpy()]
    assert_clean(screened(saved("\n".join(["tag params tokens loss", *lines]))))


@pytest.mark.parametrize("words", [("done ", "converged"), ("Finished.", "ＤＯＮＥ"), ("early_stopped", "✅")])
def test_the_words_for_a_finished_run_are_known(words):
    assert_clean(screened(CLEAN.assign(status=[*words, *["done"] * 23])))


def test_a_status_that_is_not_known_is_listed_and_warned_of():
    selection = screened(CLEAN.assign(status=["crashed", "not done", *["done"] * 23]))
    assert reasons(selection) == {1: "status is crashed", 2: "status is not done"}
    assert [warning.split(" are ")[0] for warning in selection.warnings] == ["Rows whose status is 'not done'"]


@pytest.mark.parametrize("spelling", ["CAFÉ", "café.", " café ", "cafe\u0301", "ｃａｆé"])
def test_a_label_spelt_another_way_is_the_same_label(spelling):
    table = CLEAN.assign(dataset=[spelling, *["café"] * 24])
    assert_clean(screened(table, where="dataset == 'café'"))
    assert_clean(screened(table, where=f"dataset == '{spelling}'"))
