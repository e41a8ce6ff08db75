import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from cs_scaling import AnvilConfig, MeshConfig, MuonConfig, ParamInfo
from cs_scaling.optim import whole_matrices
from cs_scaling.train.collectives import bytes_sent
from cs_scaling.train.compiled import make_mesh

INFOS = {"up": ParamInfo("hidden", (None, "fsdp", "tensor")), "down": ParamInfo("hidden", (None, "tensor", "fsdp"))}
GRADIENTS = {
    name: np.random.default_rng(0).normal(size=shape).astype(np.float32)
    for name, shape in {"up": (3, 16, 24), "down": (3, 24, 16)}.items()
}


def first_update(config):
    chain = config.chain(
        {name: np.float32(each[0]) for name, each in config.values(np.array([50]), 100).items()}, INFOS
    )
    return jax.jit(lambda gradients: chain.update(gradients, chain.init(gradients), gradients)[0])


@pytest.mark.parametrize(
    ("config", "axes", "on_cpu", "kinds"),
    [
        (MuonConfig(), {"fsdp": 8}, True, {"all-to-all"}),
        (AnvilConfig(), {"fsdp": 4, "tensor": 2}, True, {"all-to-all"}),
        (MuonConfig(), {"data": 2}, True, set()),
        (MuonConfig(orthogonalization="zolotarev"), {"fsdp": 2, "tensor": 2}, True, {"all-to-all"}),
        (MuonConfig(), {"data": 2, "fsdp": 2, "tensor": 2}, False, {"all-to-all", "all-gather"}),
    ],
)
def test_sharded_matrices_get_the_same_update_and_only_copies_gather_it(monkeypatch, config, axes, on_cpu, kinds):
    monkeypatch.setattr(whole_matrices, "_is_of_cpus", lambda mesh: on_cpu)
    mesh = make_mesh(MeshConfig(**axes))
    shardings = {name: NamedSharding(mesh, PartitionSpec(*info.sharding)) for name, info in INFOS.items()}
    with jax.set_mesh(mesh):
        update = first_update(config).lower(placed := jax.device_put(GRADIENTS, shardings)).compile()
    sent = bytes_sent(update.as_text(), mesh.size)
    assert sent.pop("all-reduce", 0) < GRADIENTS["up"].nbytes / 4  # of norms
    assert sent.keys() == kinds
    for name, expected in first_update(config)(GRADIENTS).items():
        np.testing.assert_allclose(update(placed)[name], expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("platform", "three_passes"), [("cuda", "num_primitive_operations = 3"), ("tpu", "HIGH, HIGH")]
)
def test_muon_multiplies_in_three_passes_on_any_accelerator_unless_a_precision_is_set(platform, three_passes):
    def products():
        text = first_update(MuonConfig()).trace(GRADIENTS).lower(lowering_platforms=(platform,)).as_text()
        return [line for line in text.splitlines() if "dot_general" in line]

    assert {three_passes in line for line in products()} == {True}
    with jax.default_matmul_precision("highest"):
        assert {"HIGHEST" in line for line in products()} == {True}
