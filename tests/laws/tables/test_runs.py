import json
import random

import numpy as np
import pandas as pd
import pytest

from cs_scaling.errors import InputError
from cs_scaling.io.tables import MAX_BYTES, MAX_ROWS
from cs_scaling.laws import fit, load_runs
from cs_scaling.laws.tables.runs import origin, split_runs
from tests.laws.ladders import ladder

CLEAN = "params,tokens,loss\n1300000,26000000,3.25\n2600000,1300000000,2.875\n"
VALUES = [[1.3e6, 2.6e7, 6 * 1.3e6 * 2.6e7, 3.25], [2.6e6, 1.3e9, 6 * 2.6e6 * 1.3e9, 2.875]]
ROWS = [{"N": 1300000, "D": 26000000, "loss": 3.25}, {"N": 2600000, "D": 1300000000, "loss": 2.875}]
SAVED = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", "   "),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "UTF-16": CLEAN.encode("utf-16"),
    "decimal commas": "N;D;Loss\n1300000;2,6e7;3,25\n2600000;1,3e9;2,875\n",
    "points for thousands": "N;D;Loss\n1.300.000;26.000.000;3,25\n2.600.000;1.300.000.000;2,875\n",
    "commas for thousands": 'N,D,loss\n"1,300,000","26,000,000",3.25\n"2,600,000","1,300,000,000",2.875\n',
    "suffixes": "Model Size,Training Tokens,final_loss\n1.3M,26 M,3.25\n2600k,1.3B,2.875\n",
    "units in the header": "Params (M),tokens_b,Val Loss (nats)\n1.3,0.026,3.25\n2.6,1.3,2.875\n",
    "a row of units": "run,params,tokens,loss\n-,(M),billions,nats\na,1.3,0.026,3.25\nb,2.6,1.3,2.875\n",
    "title and empty rows": "Our ladder, March,\nseed,3,\n,,\n" + CLEAN.replace("\n", "\n\n,,\n"),
    "comments and a repeated header": "# notes\n" + CLEAN + "# more\nparams,tokens,loss\n",
    "a row of totals": "name,params,tokens,loss\na,1.3e6,26e6,3.25\nb,2.6e6,1.3e9,2.875\nTotal,3.9e6,1.326e9,6.125\n",
    "runs whose label looks like a summary": "pool,N,D,loss\nmean,1.3e6,26e6,3.25\nmean,2.6e6,1.3e9,2.875\nSum,1,1,1\n",
    "typeset": "N,D,loss\n1.3×10⁶,２６００００００,3.25\n2.6 million,1.3 x 10^9,2.875\n",
    "pasted in a fence": f"```json\n// our runs\n{json.dumps(ROWS)}\n```",
    "Markdown": "| N | D | loss |\n|---|---|---|\n| 1.3M | 26M | 3.25 |\n| 2.6M | 1.3B | 2.875 |\n",
    "compute in place of tokens": "parameters,compute_budget,loss\n1.3e6,2.028e14,3.25\n2.6e6,2.028e16,2.875\n",
    "a tracker's export": (
        '"Name","State","config/n_params","train/total_tokens","train/loss","eval/loss"\n'
        '"a","finished","1300000","26000000","9","3.25"\n"b","finished","2600000","1300000000","9","2.875"\n'
    ),
    "JSON": json.dumps(ROWS),
    "JSON under a key": json.dumps({"study": "x", "runs": ROWS}),
    "JSON Lines": "\n".join(map(json.dumps, ROWS)),
    "nested JSON": json.dumps([{"config": {"N": r["N"], "D": r["D"]}, "summary": {"loss": r["loss"]}} for r in ROWS]),
    **{f"pandas JSON by {how}": pd.DataFrame(ROWS).to_json(orient=how) for how in ("columns", "split", "index")},
    "Parquet": pd.DataFrame(ROWS).to_parquet(),
}


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "runs").write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "runs"

    return save


@pytest.mark.parametrize("how", SAVED)
def test_a_table_as_people_save_it_gives_the_clean_values(how, saved):
    np.testing.assert_allclose(load_runs(saved(SAVED[how]))[["params", "tokens", "flops", "loss"]], VALUES, rtol=1e-14)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("params,tokens,loss\n", "no rows"),
        ("1,2,3\n4,5,6\n", "no header"),
        ("N,D,val_loss,eval_loss\n1,2,3,4\n", "could each be loss. Choose: --column loss=.val_loss"),
        ("N,D,loss,loss\n1,2,3,4\n", "both named 'loss'"),
        ("N,D,loss\n1,300,000,26,3.2\n", "line 2: 5 cells under a header of 3"),
        ('N,D,loss\n"1,300B",26,3\n', "'1,300B' could be 1300b or 1.300b"),
        ("N;D;loss\n750.000;26;3\n", "'750.000' could be 750000 or 750.000"),
        ('name,N,D,loss\n"a,1,2,3\nb,1,2,3\n', "quotation mark"),
        ('[{"N": 1,\n"D": }]', "line 2: not valid JSON"),
        (b"PK\x03\x04...", "save the table as CSV"),
        (b"PAR1 cut short", "damaged Parquet"),
        ("N,D,score\n1,2,3\n", "no column gives loss.*--column loss="),
        ("N,loss\n1,2\n", "Any two of params, tokens and flops"),
    ],
)
def test_an_ambiguous_or_broken_table_is_refused_with_cause_and_cure(content, message, saved):
    with pytest.raises(InputError, match=f"runs.*{message}"):
        fit(saved(content))


@pytest.mark.parametrize("content", ["N,D,loss\n10,200,3.912\n20,400,4\n", "N;D;loss\n10;200;3,912\n20;400;4\n"])
def test_losses_with_three_decimals_are_not_taken_for_thousands(content, saved):
    assert load_runs(saved(content))["loss"].tolist() == [3.912, 4]


def test_a_mapping_of_single_values_is_one_run_and_a_list_of_files_is_refused():
    assert load_runs({"params": "7B", "tokens": 1e11})["flops"].tolist() == pytest.approx([4.2e21])
    with pytest.raises(InputError, match="not a list of files"):
        load_runs(["a.csv", "b.csv"])


def test_a_choice_of_column_written_backwards_is_turned_round():
    with pytest.raises(InputError, match="Ours comes first: --column params=N"):
        load_runs(ROWS, columns={"N": "params"})


def test_a_chosen_column_wins_over_one_of_that_name_and_both_are_reported(saved):
    path = saved("N,D,loss,smooth loss\n1,2,3,4\n")
    assert '--column loss="smooth loss"' in origin(load_runs(path)).notes[0]
    runs = load_runs(path, columns={"loss": "smooth loss"})
    assert runs["loss"].tolist() == [4]
    assert origin(runs).columns == {"loss": "smooth loss", "params": "N", "tokens": "D", "flops": "6·params·tokens"}


def test_loading_twice_changes_nothing_and_leaves_the_users_frame_alone():
    theirs = pd.DataFrame(ROWS)
    once = load_runs(theirs)
    pd.testing.assert_frame_equal(load_runs(once), once)
    assert origin(load_runs(once)) == origin(once)
    assert theirs.to_dict("records") == ROWS


def test_choosing_another_count_derives_flops_again():
    once = load_runs({"N": [10], "other": [20], "D": [100]})
    assert load_runs(once, columns={"params": "other"})["flops"].tolist() == [12_000]


def test_flops_beyond_int64_are_right():
    assert load_runs({"N": [70 * 10**9], "D": [15 * 10**12]})["flops"][0] == pytest.approx(6.3e24)


def test_a_sweeps_folder_is_read_with_ids_as_text_and_guarding_apostrophes_removed(tmp_path):
    (tmp_path / "results.csv").write_text("run_id,variant,config.name,params,loss\n12e45,'=wide,'-x,1,0.1\n")
    assert load_runs(tmp_path).iloc[0].tolist() == ["12e45", "=wide", "-x", 1, 0.1]


def test_a_config_column_that_supplies_one_of_ours_is_also_kept():
    assert load_runs({"config.batch_size": [16]}).iloc[0].to_dict() == {"batch_size": 16, "config.batch_size": 16}


def test_a_folder_without_results_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"no results\.csv"):
        load_runs(tmp_path)


def test_numbers_keep_every_digit(saved):
    runs = ladder(noise=0.01)
    assert load_runs(saved(runs.to_csv()))["loss"].tolist() == runs["loss"].tolist()


def test_groups_are_named_as_the_file_writes_them(saved):
    runs = load_runs(saved("config.tag,seed,loss\n1B,0,3\n7B,1,2\n1B,1,1\n"))
    assert {name: len(rows) for name, rows in split_runs(runs, "tag").items()} == {"1B": 2, "7B": 1}
    assert list(split_runs(runs, "seed")) == ["0", "1"]


def test_a_table_past_a_limit_is_refused(tmp_path, saved):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(InputError, match="limit of 256 MB"):
        load_runs(tmp_path / "huge.csv")
    with pytest.raises(InputError, match="limit of 1,000,000 rows"):
        load_runs(saved("N,D,loss\n" + "1,2,3\n" * (MAX_ROWS + 1)))
    with pytest.raises(InputError, match="limit of 5,000 columns"):
        load_runs(saved("a," * 6000))


def test_damaged_files_are_read_or_refused_but_never_crash(saved):
    chance, outcomes = random.Random(0), set()
    for _ in range(500):
        content = chance.choice(list(SAVED.values()))
        content = bytearray(content.encode() if isinstance(content, str) else content)
        for _ in range(chance.randint(1, 4)):
            at = chance.randrange(len(content) + 1)
            content[at : at + chance.randint(0, 4)] = chance.choices(b'",;.\n\t\0\xff{}[]:e-09', k=chance.randint(0, 2))
        try:
            outcomes.add(type(load_runs(saved(bytes(content)))))
        except InputError:
            outcomes.add(InputError)
    assert outcomes == {pd.DataFrame, InputError}


def test_flops_that_are_all_zero_are_taken_as_not_counted():
    runs = ladder()
    assert load_runs(runs.assign(flops=0))["flops"].tolist() == (6 * runs["params"] * runs["tokens"]).tolist()
    assert load_runs(runs.assign(flops=[0] + [1e18] * 24))["flops"][0] == 0
