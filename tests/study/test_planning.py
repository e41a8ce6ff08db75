"""`plan`, on dry runs."""

import gzip
import json
import re
import shutil

import pytest

from cs_scaling import InputError, plan
from cs_scaling.sweep.grid import load_grid
from tests.study import lawful
from tests.tiny import CORPUS

TEXT = CORPUS / "train.txt"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def ask(cli):
    def run(*arguments):
        status, out, error = cli(*arguments, "--json")
        assert status == 0, error
        return json.loads(out)

    return run


@pytest.mark.parametrize(
    ("budget", "device", "devices"), [(1e19, "H100", 8), (1e21, "TPU-v5e", 256), (1e23, "H100", 1024)]
)
def test_a_real_study_is_a_short_file_of_a_sound_ladder_at_the_stated_price(ask, tmp_path, budget, device, devices):
    study = ask("plan", "--budget", budget, "--device", device, "--devices", devices, "--write-grid", "study.yaml")
    assert {path.name for path in tmp_path.iterdir()} == {"study.yaml"}
    assert len((tmp_path / study["grid"]).read_text().splitlines()) < 20

    price = ask("sweep", "study.yaml", "--dry-run")
    assert (price["runs"], price["flops_shared"], price["warnings"][:-1]) == (study["runs"], study["flops_study"], [])
    assert 0.03 * budget < study["flops_study"] <= 0.05 * budget
    runs = price["plan"]
    sizes = sorted({run["params"] for run in runs})
    assert len(sizes) >= 5 and sizes[-1] > 7.5 * sizes[0]
    assert all(run["steps"] >= 400 and run["warmup_steps"] <= 0.2 * run["steps"] for run in runs)
    assert max(run["devices"] for run in runs) <= devices
    assert price["flops_shared"] < 0.75 * price["flops_requested"]
    cheapest = min(run["flops"] for run in runs)
    rates = sorted(run["lr"] for run in runs if run["flops"] == cheapest)
    assert rates == pytest.approx([rates[1] / 2, rates[1], rates[1] * 2], rel=1e-3)
    assert len({run["lr"] for run in runs if run["params"] == sizes[-1]}) == 1


def test_in_a_tiny_study_all_sizes_have_the_same_lengths_and_the_largest_run_is_near_a_tenth_of_the_budget(ask):
    plan(5e12, "study.yaml")
    runs = ask("sweep", "study.yaml", "--dry-run")["plan"]
    sizes, lengths = ({run[name] for run in runs} for name in ("params", "tokens"))
    assert max(sizes) > 7.5 * min(sizes) and len(runs) == len(sizes) * len(lengths) >= 20
    assert 5e12 / 12 < max(run["flops"] for run in runs) <= 5e12 / 10


@pytest.mark.parametrize(
    ("budget", "device", "way"), [(5e12, "cpu", "zolotarev"), (5e12, "H100", None), (1e21, "cpu", None)]
)
def test_only_a_study_that_a_cpu_will_train_orthogonalizes_as_suits_a_cpu(budget, device, way):
    base = load_grid(plan(budget, "study.yaml", device=device).grid).file.base
    assert base.get("optimizer", {}).get("orthogonalization") == way


def test_variants_of_a_planned_cpu_study_keep_its_muon_or_replace_it():
    variants = [{"optimizer": {"kind": "adamw"}}, {"optimizer": {"kind": "muon", "momentum": 0.9}}]
    runs = lawful.plan(plan(5e12, "study.yaml", device="cpu").grid, settings={"variants": variants}).runs
    ways = {(run.config["optimizer"]["kind"], run.config["optimizer"].get("orthogonalization")) for run in runs}
    assert ways == {("adamw", None), ("muon", "zolotarev")}


def test_a_costlier_model_s_tiny_runs_stay_under_a_tenth_of_the_budget():
    assert plan(5e12, "study.yaml", spend=5e12, model={"num_hidden_layers": 12}).reach >= 10


def test_more_to_spend_buys_a_narrower_range_and_then_seeds():
    studies = [plan(1e20, f"{spend}.yaml", spend=spend) for spend in (1e18, 1e19, 8e19)]
    assert [study.flops_study <= spend for study, spend in zip(studies, (1e18, 1e19, 8e19), strict=True)] == [True] * 3
    assert studies[0].expected_margins[0] > studies[1].expected_margins[0] > studies[2].expected_margins[0]
    assert [load_grid(study.grid).file.design.seeds for study in studies] == [1, 1, 3]
    assert studies[2].reach >= 10


def test_a_budget_in_device_hours_names_the_device_and_a_deadline_their_number():
    study = plan("2000 H100-hours", "study.yaml", days=2)
    assert study.budget == pytest.approx(2000 * 3600 * 0.35 * 989e12)
    execution = load_grid(study.grid).file.execution
    assert (execution.device, execution.devices, execution.executor) == ("H100", 64, "slurm")  # 42 would just do


@pytest.mark.parametrize(
    ("flags", "cure"), [(["--budget", "1e10"], "--budget"), (["--budget", "1e15", "--spend", "1e9"], "--spend")]
)
def test_too_little_is_refused_with_an_amount_that_is_enough(cli, tmp_path, flags, cure):
    status, _, error = cli("plan", *flags)
    assert (status, list(tmp_path.iterdir())) == (2, [])
    enough = error.split(f"{cure} ")[-1].split()[0]
    assert cli("plan", *flags, cure, enough)[0] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": "absent"}, "absent: no such file"),
        ({"device": "H10"}, "Did you mean 'H100'"),
        ({"devices": 0}, "devices"),
        ({"days": -1}, "days"),
        ({"spend": "5 Z80-hours"}, "unknown device 'Z80'"),
        ({"tokenizer": "bytes", "vocab_size": 512}, "its own vocabulary"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(InputError, match=message):
        plan(1e19, "study.yaml", **options)


def test_a_file_that_was_edited_is_not_written_over(tmp_path):
    plan(1e15, "study.yaml")
    plan(1e16, "study.yaml")
    (tmp_path / "study.yaml").write_text(
        edited := (tmp_path / "study.yaml").read_text().replace("seeds: 1", "seeds: 2")
    )
    with pytest.raises(InputError, match="edited since"):
        plan(1e16, "study.yaml")
    assert (tmp_path / "study.yaml").read_text() == edited


def test_the_tokenizer_and_context_suit_the_budget_and_the_file_runs_from_anywhere(tmp_path):
    shutil.copy(TEXT, odd := tmp_path / "it's: #1 {é}.txt")
    small, large = (load_grid(plan(budget, "a/b.yaml", data=odd.name).grid).file.base for budget in (5e12, 1e21))
    assert (small["data"], small["seq_len"]) == ({"kind": "text", "path": str(odd), "tokenizer": "bytes"}, 64)
    assert (large["data"]["tokenizer"], large["seq_len"]) == ({"kind": "bpe", "vocab_size": 32768}, 2048)


def test_it_knows_how_much_data_there_is(ask, tmp_path):
    tokens = ask("prepare", TEXT, "--out", "tokens")["tokens"]
    study = plan(5e12, "study.yaml", data="tokens")
    assert load_grid(study.grid).file.base["data"] == {"kind": "tokens", "path": str(tmp_path / "tokens")}
    (warning,) = (warning for warning in study.warnings if "would repeat" in warning)
    needed = (5e12 / 6 * 20) ** 0.5
    assert float(warning.split(" epochs")[0].split()[-1]) == pytest.approx(needed / tokens, rel=0.25)

    assert not plan(5e12, "study.yaml").warnings
    (tmp_path / "text.txt.gz").write_bytes(gzip.compress(TEXT.read_bytes()))
    assert "known once the sweep has tokenized it" in plan(5e12, "study.yaml", data="text.txt.gz").warnings[-1]


@pytest.mark.parametrize(
    ("warning", "too_few", "enough"),
    [
        (
            "misses the deadline of 2.0 days: twice as many are not there",
            {"budget": 1e21, "devices": 8, "days": 2},
            32,
        ),  # 800 hours
        ("will not fit in the memory of", {"budget": 1e23, "devices": 2}, 64),  # some 30B parameters
    ],
)
def test_too_few_devices_for_the_big_run_are_a_warning(warning, too_few, enough):
    assert warning in " ".join(plan(path="study.yaml", device="H100", **too_few).warnings)
    assert warning not in " ".join(plan(path="study.yaml", device="H100", **too_few | {"devices": enough}).warnings)


@pytest.mark.parametrize(("budget", "vocab_size"), [(1e12, 50257), (2.8e14, 250000)])
def test_with_a_large_vocabulary_too_the_amounts_that_a_refusal_names_are_enough(cli, budget, vocab_size):
    flags = ["--budget", budget, "--vocab-size", vocab_size]
    status, _, error = cli("plan", *flags)
    cures = [word for pair in re.findall(r"(--\w+) (\S+) or more", error) for word in pair]
    assert (status, cli("plan", *flags, *cures)[0]) == (2, 0)


def test_all_of_the_big_run_s_experts_must_fit():
    def warns(model):
        warnings = plan(1e22, "study.yaml", device="H100", devices=8, model=model).warnings
        return any("The big run will not fit" in warning for warning in warnings)

    assert (warns(None), warns({"num_experts": 64})) == (False, True)
