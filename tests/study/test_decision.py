"""The answer of a sweep with a target, and the big run's batch. The losses are synthetic."""

import json
import shlex
from pathlib import Path

import pytest

from cs_scaling import MUON_WSD, audit, forecast, load_runs, plan, write_grid
from cs_scaling.runner import Outcome
from cs_scaling.study.analysis import analyse
from cs_scaling.sweep.grid import load_grid
from tests.laws.ladders import best_size, ladder
from tests.report.pages import Page
from tests.study import lawful
from tests.tiny import CORPUS

BUDGET = 1e19


class SmoothRunner(lawful.LawfulRunner):
    """The recipe's rate, times `best`, is the best one."""

    best = 1.0

    def _one(self, job, monitor):
        config = self.config_type.model_validate(job.config)
        run = self.describe(config).columns
        off = run["lr"] / (self.best * MUON_WSD.config(run["params"], 1e9).optimizer.lr_scheduler.peak_value)
        loss = lawful.law(run["params"], run["tokens"]) * (1 + 0.03 * (off + 1 / off - 2))
        return Outcome(step=job.stop or run["steps"], scores={"loss": loss})


class HotterRunner(SmoothRunner):
    best = 3.0


@pytest.fixture
def sweep(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("cs_scaling.report.page.SECTIONS", ())
    plan(BUDGET, "my study.yaml", data=CORPUS / "train.txt", tokenizer="bytes")

    def run(*flags, runner="SmoothRunner"):
        settings = ["--set", f"task={__name__}:{runner}", "--set", "design.tokens_per_param=[5,10,20,40,80]"]
        settings += ["--set", "seq_len=512", "--set", "tune.max_flops=1e18"]
        status, out, error = cli("sweep", "my study.yaml", "--workers", 0, *settings, *flags)
        assert status == 0, error
        return out, error

    return run


def test_a_sweep_ends_with_the_big_run_whose_command_trains_it_and_tests_the_forecast(sweep, cli):
    *_, choice, sizes, expectation, last = sweep("--out", "out")[0].splitlines()
    assert last == "To train it: cs-scaling sweep 'out/my study/big.yaml' --out out"
    assert Page(Path("out/my study/report.html")).text.count(f"{choice} {sizes} {expectation} {last}") == 1
    big = json.loads(sweep("--out", "out", "--json")[0])["big_run"]
    assert f"in batches of {big['batch_tokens']:,} tokens at a learning rate of {big['lr']:g}" in choice
    assert "The best size has a 90% range" in sizes and big["params_low"] < big["params"] < big["params_high"]
    assert "CPU core" in expectation and f"{big['loss']:.4g}" in expectation
    assert big["loss"] == pytest.approx(lawful.law(big["params"], big["tokens"]), rel=0.002)
    assert big["flops"] == pytest.approx(BUDGET, rel=0.01)
    assert not {"learning_rate", "batch_size"} & {finding.check for finding in audit("out/my study").findings}

    (run,) = lawful.plan(big["grid"]).runs
    expected = MUON_WSD.config(big["params"], big["tokens"], seq_len=run.config["seq_len"]).model_dump(mode="json")
    assert [run.config[name] for name in ("model", "optimizer", "batch_size")] == [
        expected[name] for name in ("model", "optimizer", "batch_size")
    ]
    assert "The forecast held" in cli(*shlex.split(big["command"])[1:], "--workers", 0)[1]

    Path(big["grid"]).unlink()
    assert sweep("--out", "out")[0].splitlines()[-1] == last
    Path(big["grid"]).write_text(edited := Path(big["grid"]).read_text() + "# mine\n")
    assert "No big run was written" in sweep("--out", "out")[1]
    assert Path(big["grid"]).read_text() == edited


def test_a_fault_in_deciding_is_not_passed_off_as_a_reason(sweep, monkeypatch):
    def broken(*_, **__):
        raise ValueError("operands could not be broadcast together")

    monkeypatch.setattr("cs_scaling.study.decision.forecast", broken)
    with pytest.raises(ValueError, match="broadcast"):
        sweep()
    assert Path("runs/my study/results.csv").is_file()


def test_the_audit_says_when_the_check_finds_a_better_rate_than_the_recipe_s(sweep):
    sweep(runner="HotterRunner")
    (finding,) = (finding for finding in audit("runs/my study").findings if finding.check == "learning_rate")
    assert finding.message.startswith("4 times the recipe's rate lowers the loss by 3.7%")


def test_a_rate_of_the_user_s_own_is_carried_to_the_big_run_and_audited_as_any_other(sweep):
    rule = "rules.lr={value: 0.01, params: {at: 10M, power: -0.02}}"
    big = json.loads(sweep("--set", rule, "--json")[0])["big_run"]
    assert big["lr"] == pytest.approx(0.01 * (big["params"] / 1e7) ** -0.02, rel=0.01)
    assert any("Only one rate was tried" in finding.message for finding in audit("runs/my study").findings)


def test_the_batch_grows_with_the_devices_up_to_the_critical_one_and_the_forecast_pays_for_it(tmp_path):
    study = plan(1e21, tmp_path / "study.yaml", device="H100", out=tmp_path)

    def big(**options):
        return write_grid(ladder(), "800 H100-hours", tmp_path / "big.yaml", recipe=study.grid, **options)

    few, many, too_many = big(devices=8), big(devices=512), big(devices=65536, days=0.001)
    tokens = few.config.total_tokens
    best, critical = 2048 * 0.0306 * tokens**0.383, 2048 * 0.0471 * tokens**0.462  # Bergsma et al. 2025
    assert few.config.step_tokens == pytest.approx(best, rel=0.25)
    assert many.config.step_tokens == 512 * 8192
    assert many.forecast.loss > 1.002 * few.forecast.loss
    assert critical / 2 < too_many.config.step_tokens <= critical
    assert any("more would pass the critical batch" in warning for warning in too_many.warnings)

    patient = big(devices=512, days=3)
    assert load_grid(patient.path).file.execution.devices_per_run == patient.devices == 16  # 800 hours in 72
    assert patient.forecast.loss == pytest.approx(few.forecast.loss, rel=1e-4)


def test_a_target_s_limits_reach_the_big_run(sweep):
    def big(*settings):
        return json.loads(sweep("--json", *(word for each in settings for word in ("--set", each)))[0])["big_run"]

    free = big()
    assert 0.45 * free["params"] < big(f"target.max_params={free['params'] // 2}")["params"] <= free["params"] // 2
    served = big(f"target.inference_tokens={3 * free['tokens']}")
    assert served["params"] < free["params"]
    assert served["flops"] * (1 + free["tokens"] / served["tokens"]) == pytest.approx(BUDGET, rel=0.02)


@pytest.mark.parametrize("limits", [{"max_params": 1e8}, {"inference_tokens": 1e12}])
def test_the_report_s_forecast_keeps_to_the_target_s_limits(limits):
    analysis = analyse(load_runs(ladder()), budget=1e21, limits=limits)
    found = analysis.recipes[0].forecast
    assert found.predicted["params"] == forecast(ladder(), budgets=1e21, **limits).predictions["params"].item()
    assert found.predicted["params"] == found.allocations["params"][1] < best_size(1e21) / 2
    first = found.frontier.iloc[0]
    assert 6 * first["params"] * first["tokens"] == pytest.approx(first["flops"]) and not analysis.failures


def test_of_mixed_recipes_the_command_that_chooses_one_is_given(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("cs_scaling.report.page.SECTIONS", ())
    kinds, target = {"optimizer": [{"kind": "adamw"}, {"kind": "muon"}]}, {"budget": 1e21, "max_params": "300M"}
    design = {"params": ["10M", "20M", "40M"], "tokens_per_param": [10, 20, 40]}
    Path("grid.yaml").write_text(json.dumps(lawful.grid(design=design, grid=kinds, target=target)))
    warnings = json.loads(cli("sweep", "grid.yaml", "--out", "out", "--workers", 0, "--json")[1])["warnings"]
    (advice,) = (warning for warning in warnings if "mix recipes" in warning)
    last = cli(*shlex.split(advice.partition("cs-scaling ")[2]))[1].splitlines()[-1]
    assert last == "Wrote big.yaml. To train it: cs-scaling sweep big.yaml --out out"
    (run,) = lawful.plan("big.yaml").runs
    assert run.config["optimizer"]["kind"] == "adamw" and 1.5e8 < run.number("params") <= 3e8
