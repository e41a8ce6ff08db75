import jax
import numpy as np
import pytest
from flax import nnx

from cs_scaling import InputError, MuonConfig, TransformerConfig
from cs_scaling.models.experts import Experts
from cs_scaling.tasks.language.task import flat_model
from cs_scaling.train.loop import read_inputs
from cs_scaling.train.step import train_step
from tests import tiny

E, D, F = 5, 8, 6
ROUTED = {"model.num_experts": 4, "model.num_hidden_layers": 2, "model.router_aux_loss_coef": 1.0}


def layer(active=2, normalized=True, balance=0.3, z=0.2):
    random = np.random.default_rng(0)
    return Experts(
        lambda *shape: nnx.Param(jax.numpy.array(random.normal(size=shape))), (E, D, F), active, normalized, balance, z
    )


def every_expert(experts, x, xp=np):
    """Each token through all experts, of which the top ones count: no queues and no blocks."""
    logits = x @ experts.router[...]
    shares = xp.exp(logits) / xp.exp(logits).sum(-1, keepdims=True)
    weights = shares * (chosen := shares >= xp.sort(shares)[..., -experts.active, None])
    weights = weights / weights.sum(-1, keepdims=True) if experts.normalized else weights
    gate, up = (xp.einsum("btd,edf->btef", x, each[...]) for each in (experts.gate, experts.up))
    mixed = xp.einsum("bte,btef,efd->btd", weights, gate / (1 + xp.exp(-gate)) * up, experts.down[...])
    balance = E * (chosen.mean(1) / experts.active * shares.mean(1)).sum(-1)
    return mixed, 0.3 * balance + 0.2 * (xp.log(xp.exp(logits).sum(-1)) ** 2).mean(1)


@pytest.mark.parametrize(
    ("kernel", "active", "normalized"), [("blocks", 2, True), ("blocks in a loop", 2, True), ("ragged", 3, False)]
)
def test_the_layer_and_its_gradients_are_those_of_running_every_expert(monkeypatch, kernel, active, normalized):
    if kernel == "blocks in a loop":
        monkeypatch.setattr("cs_scaling.models.grouped.CHEAP_COPIES", 0)
    experts, x = layer(active, normalized), np.random.default_rng(1).normal(size=(3, 40, D)).astype(np.float32)

    def ours(experts, x):
        mixed, routing = experts(x, kernel)
        return (mixed**2).mean() + routing.penalty_B.sum()

    def plain(experts, x):
        mixed, penalty = every_expert(experts, x, jax.numpy)
        return (mixed**2).mean() + penalty.sum()

    found, expected = (jax.tree.leaves(jax.jit(jax.value_and_grad(f, (0, 1)))(experts, x)) for f in (ours, plain))
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=2e-4 * np.abs(other).max())


def test_no_token_is_dropped_when_all_choose_the_same_experts():
    experts, x = layer(), np.ones((2, 70, D), np.float32) * np.linspace(0.5, 1, 70, dtype=np.float32)[:, None]
    mixed, routing = jax.jit(lambda experts: experts(x, "blocks"))(experts)
    np.testing.assert_allclose(np.sort(routing.load_BE), [[0, 0, 0, 0.5, 0.5]] * 2)
    np.testing.assert_allclose(mixed, every_expert(experts, x)[0], rtol=1e-4, atol=1e-4)


def test_counts_are_those_of_the_arrays_and_the_router_is_no_hidden_matrix():
    model = TransformerConfig(
        hidden_size=16, head_dim=8, num_experts=6, num_experts_per_tok=2, moe_intermediate_size=12
    )
    total = sum(map(np.prod, flat_model(model, 256).shapes.values()))
    assert model.params_total(256) == total
    assert model.params(256) == total - 256 * 16 - 4 * (6 - 2) * 3 * 16 * 12
    routes = MuonConfig().destinations(model.param_infos())
    assert (routes["blocks/mlp/router"], routes["blocks/mlp/up"]) == ("adam", "muon")


def first_update(tmp_path, changes=None, **execution):
    """Under SGD at a rate of 1, that is the gradient."""
    sgd = {"kind": "sgd", "lr_scheduler": {"kind": "warmup_stable_decay", "peak_value": 1.0, "warmup_steps": 0}}
    changes = ROUTED | {"optimizer": None} | (changes or {})
    compiled, run = tiny.prepared(tmp_path, changes | {"optimizer": changes["optimizer"] or sgd}, **execution)
    state, inputs = compiled.initial_state(0), read_inputs(compiled, [run], 0, np.arange(1))
    with compiled.tracing():
        step = jax.jit(lambda s, i: train_step(run.task, compiled.chain, compiled.phases[0], s, i)[0].params)
        after = step(state, jax.tree.map(lambda x: x[0], inputs))
    return {path: np.asarray(after[path] - before) for path, before in state.params.items()}


@pytest.fixture(scope="module")
def on_one_device(tmp_path_factory):
    return first_update(tmp_path_factory.mktemp("data"))


@pytest.mark.parametrize(
    "execution",
    [
        {"mesh": {"fsdp": 2, "expert": 2, "tensor": 2}, "micro_batch_size": 1, "scan_layers": True, "remat": True},
        pytest.param({"micro_batch_size": 1}, marks=pytest.mark.slow),
        pytest.param({"mesh": {"data": 8}}, marks=pytest.mark.slow),
        pytest.param({"mesh": {"data": 2, "expert": 4}}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_gradients_are_the_same_under_any_micro_batch_and_mesh(tmp_path, on_one_device, execution):
    for path, found in first_update(tmp_path, **execution).items():
        assert np.abs(on_one_device[path]).max() > 0
        np.testing.assert_allclose(found, on_one_device[path], atol=1e-3 * np.abs(on_one_device[path]).max() + 2e-7)


@pytest.mark.slow
@pytest.mark.parametrize("field", [{"router_aux_loss_coef": 0}, {"router_z_loss_coef": 1}, {"norm_topk_prob": False}])
def test_each_of_the_router_s_fields_changes_its_gradient(tmp_path, on_one_device, field):
    found = first_update(tmp_path, {f"model.{name}": value for name, value in field.items()})
    assert not np.allclose(found["blocks/mlp/router"], on_one_device["blocks/mlp/router"], rtol=1e-3, atol=0)


@pytest.mark.slow
def test_muon_orthogonalises_each_expert_alone_on_any_mesh(tmp_path):
    muon = {"optimizer": {"kind": "muon", "lr_scheduler": {"kind": "warmup_stable_decay", "warmup_steps": 0}}}
    one, split = first_update(tmp_path, muon), first_update(tmp_path, muon, mesh={"fsdp": 2, "expert": 4})
    tops = np.linalg.norm(one["blocks/mlp/up"], 2, axis=(-2, -1))
    assert tops.shape == (2, 4) and tops.max() < 1.3 * tops.min()
    np.testing.assert_allclose(split["blocks/mlp/up"], one["blocks/mlp/up"], atol=0.01 * tops.min())


def test_a_run_forks_and_resumes_exactly_and_logs_its_loads(tmp_path, stored):
    lengths = {"grid": {"steps": [12, 20]}}
    shared = tiny.sweep(tmp_path / "shared", ROUTED, **lengths)
    alone = tiny.sweep(tmp_path / "alone", ROUTED, execution={"share": False}, **lengths)
    assert shared["trunk_id"].nunique() == 1 and shared["experts"].tolist() == [4, 4]
    for run_id in shared["run_id"]:
        jax.tree.map(np.testing.assert_array_equal, *(stored(tmp_path / out, run_id) for out in ("shared", "alone")))
    assert shared["loss"].tolist() == alone["loss"].tolist()
    assert (shared["expert_load_min"] < 1).all() and (shared["expert_load_max"] > 1).all()
    assert "The least even routing" in (tmp_path / "shared" / "tiny" / "report.html").read_text()


@pytest.mark.slow
def test_a_collapsed_router_is_warned_of(tmp_path):
    unbalanced = {"model.num_experts": 16, "model.router_aux_loss_coef": 0, "optimizer.lr_scheduler.peak_value": 0.05}
    with pytest.warns(UserWarning, match="Routing has collapsed in 1 of 1 runs.*router_aux_loss_coef"):
        tiny.sweep(tmp_path, unbalanced)


def test_a_mesh_must_divide_the_experts(tmp_path):
    with pytest.raises(InputError, match="8 ways on the mesh's expert axis; use 1, 2, 4"):
        tiny.sweep(tmp_path, ROUTED, execution={"mesh": {"expert": 8}})


def test_one_expert_is_the_dense_model_and_has_its_id():
    dense = TransformerConfig(intermediate_size=48)
    assert TransformerConfig(moe_intermediate_size=24, router_aux_loss_coef=0.5).meaning() == dense.meaning()
    assert dense.replace(num_experts=2).meaning() != dense.meaning()
