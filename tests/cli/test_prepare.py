import json
import os
import sys

import pytest
from ruamel.yaml import YAML

from cs_scaling.config.data import TokenFiles
from cs_scaling.data import open_corpus
from tests.data.samples import documents, snapshot, write_jsonl


@pytest.fixture
def corpus(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", documents())


def test_json_gives_the_counts_and_a_second_call_does_nothing(cli, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["één", "two"], "body")
    for cached in (False, True):
        status, out, err = cli("prepare", path, "--out", tmp_path / "out", "--text-field", "body", "--json")
        result = json.loads(out)
        assert (status, result["tokens"], result["documents"], result["cached"]) == (0, 8, 2, cached)
        assert ("Tokenizing" in err) != cached


def test_the_printed_line_opens_the_store(cli, corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYON_NUM_THREADS", "2")
    options = ["--tokenizer", "bpe", "--vocab-size", "0.3k", "--workers", 1]
    status, out, _ = cli("prepare", corpus, "--out", tmp_path / "my: out", *options)
    config = TokenFiles(**YAML().load(out.split("In a grid file:")[1])["data"])
    assert (status, open_corpus(config, tmp_path / "cache").facts.vocab_size) == (0, 300)
    assert os.environ["RAYON_NUM_THREADS"] == "1"
    assert len(list((tmp_path / "my: out").rglob("tokens.bin"))) == 1


def test_an_output_inside_the_input_is_not_read_back(cli, corpus, tmp_path):
    results = [json.loads(cli("prepare", tmp_path, "--out", tmp_path / "out", "--json")[1]) for _ in range(2)]
    assert [result["documents"] for result in results] == [100, 100]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["missing.txt"], "missing.txt: no such file"),
        (["--text-field", "txet"], "a.jsonl, line 1: no key 'txet'"),
        (["--vocab-size", "300"], "--vocab-size is for --tokenizer bpe"),
        (["--tokenizer", "bpe", "--vocab-size", "many"], "--vocab-size: 'many' is not a number"),
        (["--tokenizer", "missing.json"], "missing.json: no such tokenizer"),
    ],
)
def test_bad_input_exits_with_2_and_a_message(cli, corpus, tmp_path, options, message):
    status, out, err = cli("prepare", corpus, *options, "--out", tmp_path / "out")
    assert (status, out) == (2, "")
    assert message in err
    assert not (tmp_path / "out/store.json").exists()


def test_nothing_is_overwritten(cli, corpus, tmp_path):
    cli("prepare", corpus, "--out", tmp_path / "out")
    other, before = write_jsonl(tmp_path / "b.jsonl", ["other"]), snapshot(tmp_path)
    for out, message in [(tmp_path / "out", "other text"), (tmp_path, "other things"), (corpus, "other things")]:
        status, _, err = cli("prepare", other, "--out", out)
        assert status == 2 and message in err
    assert all(path.stat().st_mtime_ns == time for path, time in before.items() if path.is_file() and path.suffix)


@pytest.mark.parametrize("module", ["xarray", "netCDF4"])
def test_without_the_climate_extra_the_error_names_it(cli, tmp_path, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    for side in ("inputs", "outputs"):
        (tmp_path / f"{side}_historical.nc").touch()
    status, _, err = cli("prepare", tmp_path, "--out", tmp_path / "out", "--train", "historical")
    assert status == 2 and "the 'climate' extra" in err


def test_a_tilde_is_the_home_folder_or_else_part_of_a_name(cli, corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    assert cli("prepare", corpus, "--out=~/tokens")[0] == 0
    assert (tmp_path / "home" / "tokens" / "store.json").exists()
    for command in [
        ("prepare", "~mistyped/a.txt", "--out", "out"),
        ("prepare", corpus, "--out", "out", "--tokenizer", "~mistyped/tokenizer.json"),
        ("sweep", "~mistyped/grid.yaml"),
        ("status", "~mistyped/runs"),
    ]:
        status, _, error = cli(*command)
        assert (status, "~mistyped/" in error) == (2, True)
