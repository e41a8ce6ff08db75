"""Models other than ours, registered as a user's would be."""

from functools import partial
from typing import ClassVar, Literal

import jax
import numpy as np
import pytest
from flax import nnx
from pydantic import ValidationError

from cs_scaling import InputError, ParamInfo, TrainingConfig, TransformerConfig
from cs_scaling.config.base import Count
from cs_scaling.config.models import Model, register_model
from cs_scaling.models.flat import FlatModule
from cs_scaling.models.linear import linear
from cs_scaling.models.transformer import SwiGLU, normal
from cs_scaling.tasks.language import hugging_face
from tests import tiny
from tests.study.lawful import plan


class Bigram(nnx.Module):
    def __init__(self, vocab_size, width, rngs):
        self.embedding = nnx.Param(jax.random.normal(rngs.params(), (vocab_size, width)))
        self.mix = nnx.Param(jax.random.normal(rngs.params(), (width, width)) / width**0.5)
        self.head = nnx.Param(jax.numpy.zeros((vocab_size, width)))

    def __call__(self, tokens_BT, options):
        return jax.nn.tanh(self.embedding[...][tokens_BT] @ self.mix[...])


class BigramConfig(Model):
    kind: Literal["bigram"] = "bigram"
    hidden_size: Count = 16
    num_hidden_layers: Literal[1] = 1

    def build(self, vocab_size, rngs):
        return Bigram(vocab_size, self.hidden_size, rngs)

    def param_infos(self):
        return {"embedding": ParamInfo("embedding"), "mix": ParamInfo("hidden"), "head": ParamInfo("head")}

    @property
    def params_non_embedding(self):
        return self.hidden_size**2


class ReGLU(SwiGLU):
    def __call__(self, x):
        return linear(jax.nn.relu(linear(x, self.gate[...])) * linear(x, self.up[...]), self.down[...])


class ReGLUTransformerConfig(TransformerConfig):
    kind: Literal["reglu"] = "reglu"

    def build(self, vocab_size, rngs):
        module = super().build(vocab_size, rngs)
        matrices = partial(normal, self.initializer_range, rngs, self.num_hidden_layers)
        module.blocks.mlp = ReGLU(matrices, self.hidden_size, self.mlp_size)
        return module


@pytest.fixture(autouse=True)
def registered(own_models):
    register_model(BigramConfig)
    register_model(ReGLUTransformerConfig)


BIGRAM = {"model": {"kind": "bigram"}}


def test_a_model_that_is_no_transformer_trains_through_a_sweep(tmp_path, stored):
    runs = tiny.sweep(tmp_path, BIGRAM, grid={"model.hidden_size": [8, 16]})
    assert runs["status"].tolist() == ["done", "done"]
    for run, width in zip(runs.itertuples(), (8, 16), strict=True):
        weights, losses = stored(tmp_path, run.run_id)
        assert run.params_total == sum(array.size for array in weights.values())
        assert run.flops == 6 * (width**2 + 256 * width) * 20 * 8 * 16
        assert losses[0] == pytest.approx(np.log(256))  # its head starts at zero
        assert run.loss < np.log(256) - 0.3


def test_it_trains_alike_on_a_mesh_and_is_never_given_a_fused_attention_kernel(tmp_path):
    one = tiny.sweep(tmp_path / "one", BIGRAM)
    four = tiny.sweep(tmp_path / "four", BIGRAM, execution={"mesh": {"data": 2, "fsdp": 2}, "attention": "cudnn"})
    assert four["loss"].item() == pytest.approx(one["loss"].item(), abs=1e-5)
    assert four["attention"].item() == "plain"


def test_a_subclass_replaces_the_transformer_s_mlp(tmp_path):
    runs = tiny.sweep(tmp_path, grid={"model.kind": ["transformer", "reglu"]})
    assert runs["status"].tolist() == ["done", "done"]
    assert (runs["run_id"].nunique(), runs["loss"].nunique(), runs["params"].nunique()) == (2, 2, 1)


def test_a_parameter_without_a_role_is_named(monkeypatch):
    monkeypatch.setattr(BigramConfig, "param_infos", lambda _: {"head": ParamInfo("head"), "mix": ParamInfo("hidden")})
    with pytest.raises(ValueError, match="bigram and its param_infos must both have 'embedding'"):
        BigramConfig(hidden_size=3).check_counts(256)


@pytest.mark.parametrize(("stage", "table"), [({"windows": [1, 2]}, {}), ({}, {"untie_stage": 0})])
def test_stages_that_a_model_cannot_follow_are_refused(stage, table):
    stages = tiny.stages([{"duration": 1, "batch_tokens": 128, "seq_len": 16} | stage], **table)
    with pytest.raises(ValidationError, match="bigram has no use for the stages' windows or untie_stage"):
        TrainingConfig(**BIGRAM, **stages)


@pytest.mark.parametrize("kind", ["bigram", "reglu"])
def test_only_our_transformer_is_exported(kind):
    with pytest.raises(InputError, match=f"kind: transformer can be exported, and this one is {kind}"):
        hugging_face.obstacles(TrainingConfig(model={"kind": kind}, steps=1))


def test_a_subclass_keeps_its_own_multipliers_keys_and_small_vocabulary():
    class Own(ReGLUTransformerConfig):
        hidden_act: str = "relu"
        roles: ClassVar = {"blocks/mlp/u*": ParamInfo("hidden", lr_scale=0.1)}

    model = Own(hidden_size=32, hidden_act="gelu", vocab_size=65)
    assert (model.param_infos()["blocks/mlp/up"].lr_scale, model.family) == (0.1, None)


def test_rows_that_pad_a_plug_in_s_head_are_impossible():
    logits = BigramConfig().logits(3, jax.numpy.ones((1, 16)), jax.numpy.ones((4, 16)))
    np.testing.assert_allclose(jax.nn.softmax(logits)[0], [1 / 3, 1 / 3, 1 / 3, 0], atol=1e-6)


def test_a_model_may_hold_no_state_though_a_task_s_flat_module_may():
    class Counting(BigramConfig):
        def build(self, vocab_size, rngs):
            module = super().build(vocab_size, rngs)
            module.seen = nnx.BatchStat(jax.numpy.zeros(2))
            return module

    assert "seen" in FlatModule(partial(Counting().build, 8)).paths
    with pytest.raises(ValueError, match=r"seen is no nnx\.Param"):
        Counting().check_counts(8)


def holding(value):
    def make(rngs):
        module = BigramConfig().build(8, rngs)
        module.extra = nnx.Variable(value)
        return module

    return FlatModule(make)


@pytest.mark.parametrize(("value", "shape"), [(3, ()), (True, ()), ({"mean": np.ones(2)}, (2,)), ((np.ones(3),), (3,))])
def test_a_flat_module_s_variable_may_hold_a_number_or_an_array_in_a_container(value, shape):
    flat = holding(value)
    assert flat.shapes["extra"] == shape
    np.testing.assert_equal(flat.bind(flat.init(jax.random.key(0))).extra.get_value(), value)


@pytest.mark.parametrize(("value", "count"), [(None, 0), ((1, 2), 2)])
def test_a_flat_module_names_a_variable_that_does_not_hold_one_array(value, count):
    with pytest.raises(ValueError, match=f"extra holds {count} arrays"):
        holding(value)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"num_experts": 4, "num_experts_per_tok": 1}, "the router learns only balance"),
        ({"vocab_size": 1000}, "the data uses only 256 tokens"),
    ],
)
def test_a_model_that_wastes_a_part_is_warned_of(model, message):
    warnings = plan({"base": tiny.base({f"model.{name}": value for name, value in model.items()})}).warnings
    assert any(message in warning for warning in warnings)
