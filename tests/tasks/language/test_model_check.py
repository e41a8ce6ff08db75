from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from cs_scaling import GroupedOptimizerConfig, InputError, Model, TransformerConfig, check_model

FAULTS = {
    "none": lambda x: x,
    "future": lambda x: x.at[:, :-1].add(0.01 * x[:, 1:]),
    "rows": lambda x: x - x.mean(axis=0),
    "documents": lambda x: x.cumsum(axis=1),
}


class Module(nnx.Module):
    def __init__(self, vocab_size, fault, rngs):
        self.fault, self.lookup = fault, nnx.Param(jax.random.normal(rngs.params(), (vocab_size, 8)))
        self.mix, self.head = nnx.Param(jnp.zeros((8, 8))), nnx.Param(jnp.zeros((vocab_size, 8)))
        if fault == "idle":
            self.spare = nnx.Param(jnp.ones((8, 8)))

    def __call__(self, tokens, options):
        return FAULTS.get(self.fault, FAULTS["none"])(self.lookup[...][tokens]) @ self.mix[...]


class Faulty(Model):
    kind: Literal["faulty"] = "faulty"
    hidden_size: int = 8
    fault: str = "none"

    def build(self, vocab_size, rngs):
        return Module(vocab_size, self.fault, rngs)


class Miscounted(Faulty):
    params_non_embedding: ClassVar[int] = 65


class Overpriced(Faulty):
    def flops_per_token(self, *_):
        return 1e5


class Misrouted(Faulty):
    roles: ClassVar = {"lookup": "hidden"}


def test_a_sound_model_gets_its_counts_and_roles_from_its_module():
    found = check_model(Faulty())
    assert found.startswith(f"{64 + 2048:,} parameters for each token, {64 + 4096:,} in all, and {6 * 2112:,} FLOPs")
    assert ["lookup", "embedding", "adam"] in [line.split() for line in found.splitlines()]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Faulty(fault="future"), "sees the future: token 1"),
        (Faulty(fault="rows"), "one row of a batch changes another's"),
        (Faulty(fault="documents"), "ignores options.documents_BT"),
        (Faulty(fault="idle"), "spare gets no gradient"),
        (Miscounted(), "params_non_embedding of faulty is 65, and its module has 64"),
        (Overpriced(), "flops_per_token is 100,000, and the module's matrix products come to 12,672"),
        (Misrouted(), "lookup has a row for each token, and the role hidden"),
    ],
)
def test_each_fault_is_named_alone(model, message):
    with pytest.raises(InputError, match=message) as raised:
        check_model(model)
    assert len(str(raised.value).splitlines()) == 2


def test_a_parameter_that_no_group_takes_is_named():
    with pytest.raises(InputError, match="lookup"):
        check_model(Faulty(), GroupedOptimizerConfig(groups={"most": {"roles": ["hidden", "head"], "optimizer": {}}}))


class Gelu(nnx.Module):
    def __init__(self, width, rngs):
        self.up, self.down = nnx.Linear(width, 4 * width, rngs=rngs), nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x):
        return self.down(jax.nn.gelu(self.up(x)))


class SharedKeys(nnx.Module):
    def __init__(self, width, rngs):
        self.both = nnx.Linear(width, 2 * width, use_bias=False, rngs=rngs)

    def __call__(self, x, attend, options):
        q, k = jnp.split(self.both(x).reshape(*x.shape[:2], -1, 8), 2, axis=2)
        return attend(q, k, k).reshape(x.shape)


class AllNew(TransformerConfig):
    kind: Literal["all_new"] = "all_new"

    def attention(self, rngs):
        return SharedKeys(self.hidden_size, rngs)

    def mlp(self, rngs):
        return Gelu(self.hidden_size, rngs)

    def norm(self, rngs):
        return nnx.LayerNorm(self.hidden_size, rngs=rngs)


def test_each_part_of_the_transformer_can_be_replaced():
    model = AllNew(hidden_size=16, head_dim=8, num_hidden_layers=2)
    lines = [line.split() for line in check_model(model).splitlines()]
    assert ["blocks/mlp/up/kernel", "hidden", "muon"] in lines and ["blocks/mlp/up/bias", "bias", "adam"] in lines
    matrices, vectors = 2 * 16 * (32 + 128), 2 * (64 + 16 + 4 * 16) + 2 * 16
    assert model.params_non_embedding == matrices + vectors
    assert model.flops_per_token(256, 15) == 6 * (matrices + 256 * 16) + 12 * 16 * 2 * 8


def test_our_own_counts_are_those_that_the_module_gives():
    model = TransformerConfig(hidden_size=16, head_dim=8, num_attention_heads=4, num_experts=4, sliding_window=5)
    assert model.flops_per_token(256, 16) == pytest.approx(Model.flops_per_token(model, 256, 16), rel=1e-9)
    Model.check_counts(model, 256)
