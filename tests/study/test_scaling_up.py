import json
import math
import re
import shutil
import sys
from unittest import mock

import pandas as pd
import pytest

from cs_scaling import InputError, load_runs, run_sweep, write_report
from cs_scaling.store import RunStatus
from cs_scaling.store.status import runs_table
from cs_scaling.study.scaling_up import write_grid
from cs_scaling.study.trends import learn_recipe
from cs_scaling.sweep.grid import load_grid
from tests.laws.ladders import best_size, ladder
from tests.study import lawful

BUDGET = 1e21


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """A ladder whose rates were found by tuning, from a start that suits only its largest size."""
    out = tmp_path_factory.mktemp("runs")
    lawful.sweep(out, rules={"lr": {"value": 1e-3}}, tune={"max_flops": 1e21, "factor": 2})
    return out / "ladder"


def test_the_written_run_spends_the_budget_near_the_true_best_size_and_rate(swept, tmp_path):
    big = write_grid(swept, BUDGET, tmp_path / "big.yaml")
    (run,) = lawful.plan(big.path).runs
    params, (low, high) = run.info.columns["params"], big.forecast.nearly_as_good
    assert run.info.flops == pytest.approx(BUDGET, rel=0.01)
    assert low < min(params, best_size(BUDGET)) <= max(params, best_size(BUDGET)) < high < 4 * low
    assert abs(math.log2(run.info.columns["lr"] / lawful.best_rate(params))) < 0.5
    assert run.info.columns["batch_tokens"] == lawful.BEST_BATCH_TOKENS
    assert run.config["optimizer"]["beta2"] == 0.98
    assert (big.forecast.params, big.forecast.tokens) == (params, run.info.columns["tokens"])


@pytest.mark.filterwarnings("ignore:A run may need")
def test_the_command_s_file_runs_from_another_folder_and_its_report_judges_the_forecast(
    swept, cli, tmp_path, monkeypatch
):
    path = tmp_path / "far" / "away" / "big.yaml"
    status, out, _ = cli("forecast", swept / "results.csv", "--budget", "1e20", "--write-grid", path, "--json")
    assert status == 0
    assert json.loads(out)["grid"]["loss"] == load_grid(path).file.forecast.loss

    monkeypatch.chdir(tmp_path)
    status, out, _ = cli("sweep", path, "--workers", 0)
    assert (status, "The forecast held" in out) == (0, True)
    status, out, err = cli("sweep", path, "--workers", 0, "--set", "tokens=1B")
    assert (status, "The forecast held" in out, "for another size or length" in err) == (0, False, True)


def test_rules_shapes_and_plugins_of_a_hand_written_grid_carry_over(tmp_path, monkeypatch):
    (tmp_path / "beside_the_grid.py").write_text(
        "from tests.study.lawful import LawfulRunner\nclass Own(LawfulRunner): ..."
    )
    monkeypatch.setattr(sys, "path", [*sys.path])
    shapes = [
        {"model": {"hidden_size": d, "num_hidden_layers": d // 32, "num_key_value_heads": d // 128, "head_dim": 64}}
        for d in (256, 384, 512, 768)
    ]
    grid = lawful.grid(
        task="beside_the_grid:Own",
        base=lawful.BASE | {"batch_tokens": None},
        design=None,
        variants=shapes,
        grid={"tokens": ["1B", "4B", "16B"]},
        rules=lawful.BEST_RATES | {"batch_size": {"value": 2048, "tokens": {"at": "1B", "power": 0.5}}},
    )
    (tmp_path / "own.yaml").write_text(json.dumps(grid))
    lawful.sweep(tmp_path, tmp_path / "own.yaml")
    big = write_grid(tmp_path / "ladder", BUDGET, tmp_path / "elsewhere" / "big.yaml")
    model = big.config.model
    assert load_grid(big.path).file.plugins == [str(tmp_path / "beside_the_grid.py")]
    assert (model.head_dim, model.heads // model.key_value_heads) == (64, 2)
    assert model.num_hidden_layers == pytest.approx(model.hidden_size / 32, rel=0.2)
    assert big.config.optimizer.peak_lr == pytest.approx(lawful.best_rate(big.forecast.params), rel=0.01)
    assert big.config.batch_size == pytest.approx(2048 * (big.forecast.tokens / 1e9) ** 0.5, rel=0.23)


def test_an_outside_table_needs_a_recipe_and_then_gives_size_length_and_rate(cli, tmp_path):
    runs = ladder()
    runs.assign(lr=0.3 * runs["params"] ** -0.25, bs=512).to_csv(table := tmp_path / "theirs.csv", index=False)
    command = ("forecast", table, "--budget", BUDGET, "--write-grid", big := tmp_path / "big.yaml")
    status, _, err = cli(*command)
    assert (status, "--recipe GRID" in err, big.exists()) == (2, True, False)

    (recipe := tmp_path / "mine.yaml").write_text(json.dumps({"base": lawful.BASE | {"tokens": "1B"}}))
    status, _, err = cli(*command, "--recipe", recipe)
    assert (status, "same data, tokenizer and architecture" in err) == (0, True)
    assert "The table's batch_size is not used" in err
    assert re.search(r"batch_size is \d+: as in all the recipe's runs", big.read_text())
    (run,) = lawful.plan(big).runs
    model, columns = run.config["model"], run.info.columns
    assert columns["params"] == pytest.approx(best_size(BUDGET), rel=0.1)
    assert columns["lr"] == pytest.approx(0.3 * columns["params"] ** -0.25, rel=0.01)
    assert 50 < model["hidden_size"] / model["num_hidden_layers"] < 130


def test_the_big_run_keeps_its_weights_and_warns_of_repeats_that_the_ladder_did_not_have(tmp_path, monkeypatch):
    monkeypatch.setattr(lawful, "EPOCH_TOKENS", 1e10)
    design = {"params": ["10M", "20M", "40M"], "tokens_per_param": [10, 20, 40]}
    lawful.sweep(tmp_path, design=design, execution={"workers": 0, "keep": {"weights": "none", "trunks": "last"}})
    big = write_grid(tmp_path / "ladder", BUDGET, tmp_path / "big.yaml")
    keep = load_grid(big.path).file.execution.keep
    assert (keep.weights, keep.trunks) == ("all", "last")
    (epochs,) = re.findall(r"repeats .* ([\d.]+) epochs\.", "\n".join(big.warnings))
    assert float(epochs) == pytest.approx(big.forecast.tokens / 1e10, rel=0.02)


def test_a_report_made_before_the_sweep_ends_judges_the_forecast_that_the_grid_has_now(tmp_path, monkeypatch):
    monkeypatch.setattr("cs_scaling.report.page.SECTIONS", ())
    grid = lawful.grid(design={"params": "10M", "tokens_per_param": 20})
    run_sweep(grid | {"forecast": {"loss": 1, "low": 0.5, "high": 2}}, tmp_path, progress=False)
    interrupt = mock.patch.object(lawful.LawfulRunner, "run", side_effect=KeyboardInterrupt)
    with interrupt, pytest.raises(KeyboardInterrupt):
        run_sweep(grid | {"forecast": {"loss": 6, "low": 5, "high": 8}, "grid": {"seed": [0, 1]}}, tmp_path)
    assert write_report(tmp_path / "ladder", tmp_path / "now.html")[1].startswith("The forecast held")


def test_a_sweep_s_folder_may_be_moved(swept, tmp_path):
    shutil.copytree(swept, tmp_path / "moved")
    configs = [write_grid(folder, BUDGET, tmp_path / "big.yaml").config for folder in (swept, tmp_path / "moved")]
    assert configs[0] == configs[1]


@pytest.mark.parametrize("order", [1, -1])
def test_recipes_that_differ_in_a_field_that_one_omits_are_mixed_in_either_order(tmp_path, order):
    muons = [{"kind": "muon"}, {"kind": "muon", "orthogonalization": "zolotarev"}]
    lawful.sweep(tmp_path, grid={"optimizer": muons[::order]})
    with pytest.raises(InputError, match=r"mix recipes: optimizer\.orthogonalization is 'zolotarev' in some"):
        write_grid(tmp_path / "ladder", BUDGET, tmp_path / "big.yaml")


def test_of_mixed_recipes_one_must_be_chosen(tmp_path):
    lawful.sweep(tmp_path, grid={"optimizer": [{"kind": "adamw"}, {"kind": "muon"}]})
    with pytest.raises(InputError, match=r"mix recipes.*--where \"optimizer.kind == 'adamw'\""):
        write_grid(tmp_path / "ladder", BUDGET, tmp_path / "big.yaml")
    big = write_grid(tmp_path / "ladder", BUDGET, tmp_path / "big.yaml", where="optimizer.kind == 'muon'")
    assert lawful.plan(big.path).runs[0].config["optimizer"]["kind"] == "muon"


def test_a_path_may_start_at_the_home_folder(swept, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert write_grid(swept, BUDGET, "~/big.yaml").path == tmp_path / "big.yaml"


def test_a_file_of_the_user_s_own_is_never_replaced(swept, tmp_path):
    (path := tmp_path / "big.yaml").write_text("base: {}")
    with pytest.raises(InputError, match="did not write it"):
        write_grid(pd.read_csv(swept / "results.csv"), BUDGET, path, recipe=lawful.grid())
    assert path.read_text() == "base: {}"


def test_a_written_file_is_replaced_until_it_has_been_edited(swept, tmp_path):
    path = write_grid(swept, BUDGET, tmp_path / "big.yaml").path
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))  # as git on Windows would
    write_grid(swept, BUDGET, path)
    path.write_text(edited := path.read_text() + "name: mine\n")
    with pytest.raises(InputError, match="edited since"):
        write_grid(swept, BUDGET, path)
    assert path.read_text() == edited


@pytest.mark.parametrize("flags", [(), ("--budget", 1e20, "--budget", 1e21), ("--budget", 1e20, "--by", "seed")])
def test_a_written_grid_takes_one_budget_and_one_group(swept, cli, tmp_path, flags):
    status, _, err = cli("forecast", swept, "--write-grid", tmp_path / "big.yaml", *flags)
    assert (status, "--write-grid takes one --budget" in err) == (2, True)


def test_of_another_swept_setting_the_best_value_is_written():
    plan = lawful.plan(grid={"optimizer.weight_decay": [0.01, 0.1, 0.3]})
    runs = runs_table([RunStatus(run, "done") for run in plan.runs])
    penalty = 1 + 0.02 * (runs["config.optimizer.weight_decay"] != 0.3)
    runs = runs.assign(loss=lawful.law(runs["params"], runs["tokens"]) * penalty)
    recipe = learn_recipe(load_runs(runs), plan.runs)
    assert recipe.run(recipe.model(1e9), 2e10)["optimizer"]["weight_decay"] == 0.3
    assert ["averages over optimizer.weight_decay" in warning for warning in recipe.warnings] == [True]


def test_the_big_run_is_chosen_for_the_data_that_there_is(swept, tmp_path):
    free = write_grid(swept, BUDGET, tmp_path / "big.yaml").forecast
    scarce = write_grid(swept, BUDGET, tmp_path / "big.yaml", unique_tokens=free.tokens / 20).forecast
    assert scarce.loss > 1.01 * free.loss
