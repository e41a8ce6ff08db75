import numpy as np
import pytest

from cs_scaling.tasks.language.task import LanguageTask
from tests import tiny
from tests.models import numpy_transformer as by_hand

# Neither the count of the rows nor their length is the training batch's.
ROWS = np.random.default_rng(0).integers(0, 256, (11, 6), np.int32)


def second_evaluator(predict, outputs):
    return {"second.loss": float(predict({"tokens": ROWS})["loss"].mean())}


def add_evaluator(monkeypatch, evaluator):
    monkeypatch.setattr(LanguageTask, "evaluators", lambda task: [task.score, evaluator])


def test_a_second_evaluator_adds_its_columns_after_training_and_on_kept_weights(tmp_path, monkeypatch, stored):
    alone = tiny.sweep(tmp_path / "kept").iloc[0]
    weights, _ = stored(tmp_path / "kept", alone["run_id"])
    model = tiny.prepared(tmp_path)[1].config.model
    expected = np.mean(
        [list(map(by_hand.cross_entropy, by_hand.logits(model, weights, row[:-1], 256), row[1:])) for row in ROWS]
    )

    add_evaluator(monkeypatch, second_evaluator)
    trained = tiny.sweep(tmp_path / "trained").iloc[0]
    assert (trained["loss"], trained["second.loss"]) == (alone["loss"], pytest.approx(expected, rel=1e-5))

    monkeypatch.setattr(LanguageTask, "batches", lambda *_: pytest.fail("the run was trained again"))
    rescored = tiny.sweep(tmp_path / "kept", {"eval_tokens": 256}).iloc[0]
    assert rescored["second.loss"] == trained["second.loss"]
    assert rescored["loss"] != alone["loss"]


def test_an_evaluator_cannot_replace_another_s_column(tmp_path, monkeypatch):
    add_evaluator(monkeypatch, lambda predict, outputs: {"loss": 0.0})
    with pytest.warns(UserWarning, match="two evaluators give the column 'loss'"):
        assert tiny.sweep(tmp_path)["status"].item() == "failed"


def test_a_loss_that_is_not_finite_on_kept_weights_is_not_stored(tmp_path, monkeypatch):
    first = tiny.sweep(tmp_path)["loss"].item()
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="kept weights have a loss of nan"):
        patch.setattr(LanguageTask, "evaluators", lambda task: [lambda *_: {"loss": np.nan}])
        assert tiny.sweep(tmp_path, {"eval_tokens": 256})["status"].item() == "failed"
    assert tiny.sweep(tmp_path)["loss"].item() == first
    assert tiny.sweep(tmp_path, {"eval_tokens": 256})["loss"].item() == pytest.approx(first, rel=0.1)
