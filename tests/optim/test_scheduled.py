"""Built optimizers in a loop of the user's own."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization

from cs_scaling.config.optimizers import AdamWConfig, GroupedOptimizerConfig, MuonConfig, SGDConfig
from cs_scaling.config.schedules import WarmupDecay
from cs_scaling.optim import restore_groups
from tests.optim.driving import assert_close, draw, run_of


class Tiny(nnx.Module):
    def __init__(self, rngs):
        zeros = nnx.initializers.zeros
        self.embed = nnx.Embed(4, 4, embedding_init=lambda *_: jnp.eye(4), rngs=rngs)
        self.linear = nnx.Linear(4, 4, kernel_init=zeros, rngs=rngs)

    def __call__(self, tokens):
        return self.linear(self.embed(tokens))


def test_an_nnx_model_learns_with_muon_on_its_kernel_alone():
    model, config = Tiny(nnx.Rngs(0)), MuonConfig(lr_scheduler=WarmupDecay(peak_value=0.3))
    optimizer, tokens = nnx.Optimizer(model, config.build(run_of(20)), wrt=nnx.Param), np.arange(4)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(
            lambda model: optax.softmax_cross_entropy_with_integer_labels(model(tokens), tokens[::-1]).mean()
        )(model)
        optimizer.update(model, grads)
        return loss

    losses = [step(model, optimizer) for _ in range(20)]
    assert losses[-1] < 0.1 * losses[0]
    assert [line.split() for line in config.routing(nnx.state(model, nnx.Param)).splitlines()[1:]] == [
        ["embed/embedding", "embedding", "adam"],
        ["linear/bias", "bias", "adam"],
        ["linear/kernel", "hidden", "muon"],
    ]


@pytest.mark.parametrize(
    "tree", [0.5, np.float32([0.5]), {"b": [0.5, None], "a": ({"x": 0.25},)}, list(np.arange(12.0))]
)
def test_any_tree_comes_back_in_its_own_shape_even_without_params(tree):
    optimizer = SGDConfig(lr_scheduler=WarmupDecay(peak_value=2), grad_clip_norm=None).build(run_of(5))
    updates, _ = jax.jit(optimizer.update)(tree, optimizer.init(tree))
    assert_close(updates, jax.tree.map(lambda grad: -2 * grad, tree))


@pytest.mark.parametrize("run", [4, 4.0, np.int64(4), SimpleNamespace(total_optimizer_steps=4, stages=["the user's"])])
def test_a_run_is_a_number_of_steps_or_has_one_and_extra_arguments_are_ignored(run):
    schedule = WarmupDecay(peak_value=1, style="linear")
    optimizer = SGDConfig(lr_scheduler=schedule).build(run)
    _, state = optimizer.update(1.0, optimizer.init(1.0), value=0.5)
    assert (optimizer.update(1.0, state)[0], schedule.build(run)(1)) == (-0.75, 0.75)


@pytest.mark.parametrize("run", [2.5, "9", {"steps": 9}, None])
def test_anything_else_is_refused_with_what_a_run_is(run):
    with pytest.raises(ValueError, match="whole number of steps, or an object with total_optimizer_steps"):
        AdamWConfig().build(run)


def test_decay_without_params_says_what_to_pass():
    optimizer, params = AdamWConfig().build(run_of(5)), np.ones(2, np.float32)
    with pytest.raises(ValueError, match=r"update\(grads, state, params\)"):
        jax.eval_shape(lambda: optimizer.update(params, optimizer.init(params)))


def test_bfloat16_parameters_get_float32_moments_and_a_state_that_can_be_scanned():
    optimizer, params = AdamWConfig().build(run_of(5)), {"w": np.ones(2, jnp.bfloat16)}
    state = jax.eval_shape(optimizer.init, params)
    updates, advanced = jax.eval_shape(optimizer.update, params, state, params)
    assert (updates["w"].dtype, optax.tree.get(state, "nu")["w"].dtype) == (jnp.bfloat16, jnp.float32)
    assert advanced == state


def two_groups(second, **fields):
    groups = {"matrices": {"roles": "hidden", "optimizer": fields}, second: {"optimizer": {}}}
    return GroupedOptimizerConfig(groups=groups).build(run_of(5))


def test_groups_are_restored_by_name_and_the_rest_is_left():
    old_params, new_params = draw(0, {"w": (3, 3), "bias": (3,)}), draw(1, {"w": (3, 3), "head": (5, 3)})
    old = two_groups("biases")
    _, saved = jax.jit(old.update)(old_params, old.init(old_params), old_params)
    fresh = two_groups("new").init(new_params)

    for source in saved, serialization.msgpack_restore(serialization.to_bytes(saved)):
        restored = restore_groups(fresh, source, ["matrices"])
        assert restored.step == 1
        assert_close(restored.inner["matrices"], saved.inner["matrices"], rtol=0, atol=0)
        assert restored.inner["new"] is fresh.inner["new"]
    assert jax.jit(two_groups("new").update)(new_params, restored, new_params)[1].step == 2

    with pytest.raises(ValueError, match="saved state has no group 'new'"):
        restore_groups(fresh, saved, "new")
    with pytest.raises(ValueError, match="other parameters or another optimizer"):
        restore_groups(two_groups("new", kind="rmsprop").init(new_params), saved, ["matrices"])
    with pytest.raises(ValueError, match="take it out of what wraps it"):
        restore_groups(fresh, {"opt_state": saved}, ["matrices"])
    with pytest.raises(ValueError, match="has no groups"):
        restore_groups(AdamWConfig().build(run_of(5)).init(new_params), saved, ["matrices"])
