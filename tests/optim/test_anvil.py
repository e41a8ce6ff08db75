import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from cs_scaling.config.optimizers import AnvilConfig
from cs_scaling.config.schedules import WarmupDecay
from cs_scaling.config.stages import StagedSchedule
from cs_scaling.optim import anvil
from tests.optim.driving import INFOS, SHAPES, assert_close, draw, draws, follow, follow_as_trainer, run_of

COEFFICIENTS = [
    (3.923798038567, -6.095026865488, 3.905234618423),
    (3.278126713798, -3.328923386476, 0.989127286973),
    (3.505298394150, -5.137358782410, 1.968325560615),
    (2.815058591845, -3.685181239622, 1.417196497642),
    (2.245503932403, -2.443826979899, 0.963091710461),
    (2.256537145403, -2.166840097229, 0.929501253245),
]
RECORD = {
    "fast_beta": 0.85,
    "slow_beta": 0.98,
    "fast_weight": 0.4385,
    "lane_beta": 0.9,
    "weight_decay": 2.25,
    "mlp_output_lr_mul": 2,
    "adam_peak_value": 0.008,
    "adam_beta1": 0.5,
    "adam_beta2": 0.95,
    "adam_eps": 1e-10,
    "adam_weight_decay": 0.75,
    "scalar_lr_mul": 5,
    "scalar_beta1": 0.9,
    "scalar_beta2": 0.99,
    "update_every": 2,
}
CHANGED = {name: value * 0.8 for name, value in RECORD.items()} | {"adam_eps": 0.1, "update_every": 3}


def numpy_anvil(p, grads, rates, momenta, blend, doubled, h):
    """The formulas for one matrix of R outputs by C inputs, in float64."""
    rows, columns = p.shape
    fast, slow, energy = 0, 0, 0
    for step, (g, rate, b) in enumerate(zip(grads, rates, momenta, strict=True)):
        beta, w = (b, 1) if step < blend else (h["fast_beta"], h["fast_weight"])
        fast, slow = beta * fast + (1 - beta) * g, h["slow_beta"] * slow + (1 - h["slow_beta"]) * g
        z = (1 - b) * g + b * (w * fast + (1 - w) * slow)
        x = z / (1.05 * np.linalg.norm(z) + 1e-6)
        for c1, c3, c5 in COEFFICIENTS:
            a = x @ x.T
            x = c1 * x + (c3 * a + c5 * a @ a) @ x
        lanes = (x**2).mean(axis=1 if rows >= columns else 0, keepdims=True)
        energy = h["lane_beta"] * energy + (1 - h["lane_beta"]) * lanes
        y = x / np.sqrt(np.maximum(energy, 1e-10))
        u = y * np.linalg.norm(x) / max(np.linalg.norm(y), 1e-10)
        shaped = rate * np.sqrt(max(1, rows / columns)) * (h["mlp_output_lr_mul"] if doubled else 1)
        p = p - shaped * u - shaped * rate * h["weight_decay"] * p * (slow * p >= 0)
    return p


def numpy_adam(p, grads, rates, beta1, beta2, decay, h):
    m, v, period = 0, 0, h["update_every"]
    for count, step in enumerate(range(period - 1, len(grads), period), start=1):
        g = sum(grads[step + 1 - period : step + 1])
        m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g**2
        u = m / (1 - beta1**count) / (np.sqrt(v / (1 - beta2**count)) + h["adam_eps"])
        p = p - rates[step] * u - rates[step] ** 2 * decay * p * (u * p > 0)
    return p


@pytest.mark.parametrize(("fields", "h"), [({}, RECORD), (CHANGED, CHANGED)], ids=["record", "changed"])
def test_a_staged_run_matches_a_numpy_transcription(fields, h):
    rows = [{"duration": 0.5, "batch_tokens": 1, "seq_len": 1, "lr_mul": lr_mul} for lr_mul in (4, 6)]
    stages = StagedSchedule(stages=rows, base_steps=6, momentum={"warmup_steps": 2, "cooldown_steps": 2})
    multipliers, momenta = np.array([4, 4, 4, 6, 6, 6]), [0.85, 0.89, 0.93, 0.93, 0.93, 0.89]
    shapes = SHAPES | {"blocks/square": (1, 5, 5)}
    infos = INFOS | {"blocks/square": INFOS["blocks/up"]}
    params, grads = draw(0, shapes), draws(6, shapes)

    expected = {}
    for path, info in infos.items():
        p, gs, rates = (
            np.float64(params[path]),
            np.float64([g[path] for g in grads]),
            multipliers * h["adam_peak_value"],
        )
        if info.role == "hidden":
            stack = zip(p.mT, gs.mT.swapaxes(0, 1), strict=True)
            layers = [numpy_anvil(*layer, 0.023 * multipliers, momenta, 2, info.mlp_output, h) for layer in stack]
            expected[path] = np.stack(layers).mT
        elif info.role == "norm":
            expected[path] = numpy_adam(p, gs, rates * h["scalar_lr_mul"], h["scalar_beta1"], h["scalar_beta2"], 0, h)
        else:
            expected[path] = numpy_adam(p, gs, rates, h["adam_beta1"], h["adam_beta2"], h["adam_weight_decay"], h)

    config = AnvilConfig(grad_clip_norm=None, **fields)
    assert_close(follow_as_trainer(config.with_constant_default(), params, grads, 6, infos, stages)[-1], expected)
    assert_close(follow(config.build(run_of(6, stages)), params, grads)[-1], expected)


def test_orthogonalize_sends_the_stated_range_of_singular_values_to_one():
    large = np.linspace(0.0032, 0.999994, 200)
    diagonals = np.stack([np.diag([value, np.sqrt(1 - value**2)]) for value in large]).astype(np.float32)
    result = np.diagonal(jax.jit(anvil.orthogonalize)(diagonals), axis1=1, axis2=2)
    assert 0.9949 < result.min() <= result.max() < 1.0006


def rank_one(count):
    rng = np.random.default_rng(0)
    return (rng.standard_normal((count, 8, 1)) * rng.standard_normal((count, 1, 12))).astype(np.float32)


def exploded(dtype):
    result = jax.jit(lambda matrices: anvil.orthogonalize(matrices, dtype))(rank_one(2000))
    return np.mean(~(np.abs(result).max(axis=(1, 2)) < 1.1))


def test_rank_one_matrices_need_the_wider_margin_in_bfloat16(monkeypatch):
    assert (exploded("float32"), exploded("bfloat16")) == (0, 0)
    monkeypatch.setitem(anvil.MARGINS, "bfloat16", 1.05)
    assert exploded("bfloat16") > 0


def test_bfloat16_steps_on_rank_one_and_zero_gradients_are_finite_and_small():
    grads = {"rank_one": rank_one(200).astype(jnp.bfloat16), "zero": np.zeros((8, 12), jnp.bfloat16)}
    params, trails = {path: np.zeros_like(grad) for path, grad in grads.items()}, {}
    for dtype in ("float32", "bfloat16"):
        config = AnvilConfig(dtype=dtype, lr_scheduler=WarmupDecay(peak_value=0.1), grad_clip_norm=None)
        trails[dtype] = after = follow(config.build(run_of(4)), params, [grads] * 3)[-1]
        assert np.abs(np.float32(after["rank_one"])).max() < 1
        assert not np.float32(after["zero"]).any()
    assert (trails["float32"]["rank_one"] != trails["bfloat16"]["rank_one"]).any()


def test_the_update_is_the_same_stacked_sharded_and_one_matrix_at_a_time():
    shapes = {"w": (2, 8, 12)}
    params, grads = draw(0, shapes), draws(3, shapes)
    optimizer = AnvilConfig().build(run_of(4))
    stacked = follow(optimizer, params, grads)[-1]

    layers = follow(optimizer, list(params["w"]), [list(grad["w"]) for grad in grads])[-1]
    assert_close(np.stack(layers), stacked["w"])

    split = NamedSharding(Mesh(np.reshape(jax.devices()[:8], (4, 2)), ("fsdp", "tensor")), P(None, "fsdp", "tensor"))
    on_mesh, grads_on_mesh = jax.device_put((params, grads), split)
    assert on_mesh["w"].addressable_shards[0].data.shape == (2, 2, 6)
    assert_close(follow(optimizer, on_mesh, grads_on_mesh)[-1], stacked)
