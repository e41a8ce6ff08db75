"""Studies of mixtures, from the design to the winner's grid file. The losses are synthetic where `lawful` trains."""

import math

import pytest

from cs_scaling import InputError, mix, run_sweep, write_grid
from cs_scaling.sweep.grid import load_grid
from tests import tiny
from tests.study import lawful

PARTS = (tiny.CORPUS / "train.txt", tiny.CORPUS / "validation.txt", tiny.CORPUS.parent.parent / "LICENSE")


@pytest.fixture
def data(tmp_path):
    sources = []
    for name, part in zip("abc", PARTS, strict=True):
        (tmp_path / f"{name}.txt").write_bytes(part.read_bytes())
        sources.append({"name": name, "kind": "text", "path": str(tmp_path / f"{name}.txt")})
    return {"kind": "mixture", "sources": sources}


def study(data, mixtures=12, **design):
    base = lawful.BASE | {"data": data} | ({} if design else {"model": {"params": "10M"}, "tokens": "200M"})
    return lawful.grid(base=base, design={"kind": "mixtures", "mixtures": mixtures, **design})


def effect(weights):
    return {"a": 0.9 + 0.2 * math.exp(-3 * weights["a"]), "b": 0.9 + 0.2 * math.exp(-3 * weights["b"]), "c": 1.0}


@pytest.fixture
def mixed_losses(monkeypatch):
    real = lawful.LawfulRunner._one

    def one(self, job, monitor):
        outcome, data = real(self, job, monitor), job.config["data"]
        total, base = sum(each["weight"] for each in data["sources"]), outcome.scores["loss"]
        factors = effect({each["name"]: each["weight"] / total for each in data["sources"]})
        blend = dict(data["validation_weights"])
        outcome.scores.update({f"loss.{name}": base * factor for name, factor in factors.items()})
        outcome.scores["loss"] = (
            base * sum(factors[name] * share for name, share in blend.items()) / sum(blend.values())
        )
        return outcome

    monkeypatch.setattr(lawful.LawfulRunner, "_one", one)


def test_a_design_starts_with_the_base_and_the_uniform_mixture_and_grows_without_moving(data):
    data["sources"][0]["weight"] = 2
    few, many = (lawful.plan(study(data, count)).runs for count in (5, 9))
    weights = [[run.info.columns[f"weight.{name}"] for name in "abc"] for run in many]
    assert weights[0] == [0.5, 0.25, 0.25] and weights[1] == pytest.approx([1 / 3] * 3)
    assert len(set(map(tuple, weights))) == 9 and [run.key for run in few] == [run.key for run in many[:5]]
    assert any("design.mixtures: 7 or more" in warning for warning in lawful.plan(study(data, 6)).warnings)
    with pytest.raises(InputError, match="needs data of kind: mixture"):
        lawful.plan(study(lawful.BASE["data"]))


def test_all_mixtures_share_a_tokenizer_a_compilation_and_a_headline_loss(data, tmp_path):
    changes = {"data": data | {"tokenizer": {"kind": "bpe", "vocab_size": 300}}, "steps": 6}
    runs = tiny.sweep(tmp_path, changes, design={"kind": "mixtures", "mixtures": 3})
    assert runs["loss"].tolist() == pytest.approx(runs[["loss.a", "loss.b", "loss.c"]].mean(axis=1).tolist())
    assert runs["loss.a"].nunique() == 3 and "loss.mixture" not in runs
    assert (runs[["tokens.a", "tokens.b", "tokens.c"]].sum(axis=1) == runs["tokens"]).all()
    assert (runs["tokens.a"] / runs["tokens"] - runs["weight.a"]).abs().max() < 1 / 48
    infos = [run.info for run in lawful.Store(tmp_path).sweep("tiny").plan().runs]
    assert len({(info.score_key, info.program, info.inputs["tokenizer"]) for info in infos}) == 1


def test_a_source_that_gets_no_row_is_warned_of_before_training(data):
    data["sources"][2]["weight"] = 1e-4
    assert any(
        "'c' has so small a weight" in each for each in lawful.plan({"base": tiny.base({"data": data})}).warnings
    )


def test_a_loss_blended_by_each_run_s_own_weights_is_refused_as_a_target():
    table = {"run_id": ["r1"], "trunk_id": ["r1"], "loss": [2.0], "loss.mixture": [2.0], "loss.a": [1.0]}
    with pytest.raises(InputError, match=r"favours the easiest source.*such as loss\.a"):
        mix(table)


def test_the_winner_is_written_with_a_forecast_that_holds_at_either_scale(data, tmp_path, mixed_losses):
    lawful.sweep(
        tmp_path, study(data, ladder={"params": ["10M", "20M", "40M", "80M"], "tokens_per_param": [10, 20, 40]})
    )
    plenty = dict.fromkeys("abc", "1000T")
    for name, budget in (("small", None), ("big", 1.5e19)):
        path = tmp_path / f"{name}.yaml"
        found = mix(tmp_path / "ladder", ["a", "b"], budget=budget, unique_tokens=plenty, write_grid=path)
        assert found.weights["c"] < 0.1 and found.weights["a"] == pytest.approx(found.weights["b"], abs=0.05)
        with lawful.without_report():
            (run,), expected = run_sweep(path, tmp_path, workers=0).to_dict("records"), load_grid(path).file.forecast
        assert run["weight.a"] == pytest.approx(found.weights["a"])
        assert run["loss"] == pytest.approx((run["loss.a"] + run["loss.b"]) / 2, rel=1e-5)
        assert expected.low < run["loss"] < expected.high and run["loss"] == pytest.approx(expected.loss, rel=0.01)
    assert run["flops"] == pytest.approx(1.5e19, rel=0.01)
    on_the_ladder_s_mixture = write_grid(tmp_path / "ladder", 1.5e19, tmp_path / "base.yaml").config.data
    assert len({source.weight for source in on_the_ladder_s_mixture.sources}) == 1


@pytest.mark.slow
def test_a_sweep_with_a_target_ends_with_the_big_run_on_the_best_mixture(data, tmp_path, mixed_losses, cli):
    grid = study(data, ladder={"params": ["20k", "40k", "80k", "160k"], "tokens": [2000, 4000, 8000]})
    grid["base"] |= {"batch_tokens": 64}
    grid |= {"target": {"budget": 2e10}, "rules": None}
    grid["base"]["data"] = data | {"validation_weights": {"a": 1}}
    run_sweep(grid, tmp_path, progress=False)
    big = load_grid(tmp_path / "ladder" / "big.yaml").file
    assert big.base["data"]["sources"][0]["weight"] > 0.5
    assert cli("report", tmp_path / "ladder")[1].startswith("The best mixture for loss is")
