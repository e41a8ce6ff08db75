"""What the trainer relies on: one program for all values, and state keyed like the parameters."""

from itertools import combinations
from typing import Literal

import jax
import numpy as np
import optax

from cs_scaling.config.optimizers import AnvilConfig, Optimizer, optimizer_kinds, register_optimizer
from tests.config.recipes import OPTIMIZER
from tests.optim.driving import INFOS, assert_close, draw, follow, quick_jit, run_of, scalars

PARAMS, GRAD = draw(0), draw(1)


def first_update(config, values):
    chain = config.chain(values, INFOS)
    return chain.update(GRAD, chain.init(PARAMS), PARAMS)


def test_structures_are_equal_exactly_when_the_programs_are():
    def groups(role, **fields):
        return {"kind": "grouped", "groups": {"a": {"roles": role, "optimizer": fields}, "b": {"optimizer": {}}}}

    configs = [
        OPTIMIZER.validate_python(fields)
        for fields in [
            {},
            {"beta2": 0.5, "eps_root": 0, "weight_decay": 0, "grad_clip_norm": 3, "decay_mode": "independent"},
            {"lr_scheduler": {"kind": "inverse_sqrt", "warmup_steps": 2}},
            {"grad_clip_norm": None},
            {"update_every": 2},
            {"cautious_decay": True},
            {"kind": "sgd", "lr_scheduler": {}},
            {"kind": "sgd", "lr_scheduler": {}, "momentum": 0},
            {"kind": "muon"},
            {"kind": "muon", "momentum": {"warmup_steps": 3}, "adam_peak_value": 1},
            {"kind": "anvil"},
            {"kind": "anvil", "blend_step": 1, "momentum": {}, "mlp_output_lr_mul": 1},
            groups("hidden"),
            groups("hidden", beta1=0.1, grad_clip_norm=None),
            groups("norm"),
        ]
    ]
    programs = [str(jax.make_jaxpr(lambda values, c=c: first_update(c, values))(scalars(c, 1, 9))) for c in configs]
    for (one, its_program), (other, other_program) in combinations(zip(configs, programs, strict=True), 2):
        assert (one.structure() == other.structure()) == (its_program == other_program), (one, other)


def test_runs_with_different_values_can_be_packed_by_vmap():
    configs = AnvilConfig(update_every=1), AnvilConfig(update_every=1, blend_step=0, weight_decay=9, adam_peak_value=1)
    values = [scalars(config, 1, 9) for config in configs]
    packed = quick_jit(jax.vmap(lambda v: first_update(configs[0], v)[0]))(
        jax.tree.map(lambda *v: np.stack(v), *values)
    )
    for index, config in enumerate(configs):
        alone = quick_jit(lambda config=config, index=index: first_update(config, values[index])[0])()
        assert_close({path: update[index] for path, update in packed.items()}, alone)


def test_every_state_leaf_of_the_head_has_an_embedding_twin():
    for kind in ("adamw", "rmsprop", "lion", "adafactor", "muon", "anvil"):
        config = OPTIMIZER.validate_python({"kind": kind})
        state = jax.eval_shape(config.chain(scalars(config, 0, 9), INFOS).init, PARAMS)
        shapes = {jax.tree_util.keystr(path): leaf.shape for path, leaf in jax.tree.leaves_with_path(state)}
        heads = [path for path in shapes if "'head'" in path]
        assert heads
        assert all(shapes[path.replace("'head'", "'embedding'")] == shapes[path] for path in heads)


def test_a_users_optimizer_gets_run_time_values_even_when_it_reads_its_own_fields(monkeypatch):
    monkeypatch.setattr(optimizer_kinds, "classes", dict(optimizer_kinds.classes))

    @register_optimizer
    class SignSGD(Optimizer):
        kind: Literal["sign_sgd"] = "sign_sgd"
        gain: float = 1

        def transform(self, values, infos):
            return optax.chain(optax.scale_by_sign(), optax.scale(-values["lr"] * self.gain))

    config = OPTIMIZER.validate_python({"kind": "sign_sgd", "gain": 3, "lr_scheduler": {"kind": "warmup_decay"}})
    expected = {path: -3e-3 * np.sign(grad) for path, grad in GRAD.items()}
    assert config.structure() == SignSGD().structure()
    assert_close(quick_jit(lambda values: first_update(SignSGD(), values)[0])(scalars(config, 0, 9)), expected)
    assert_close(follow(config.build(run_of(9)), draw(0, scale=0), [GRAD]), [expected])
    assert config.trunk(9)[1] == 9
