import jax
import numpy as np
import pytest

from cs_scaling import MuonConfig, ParamInfo
from cs_scaling.config.schedules import WarmupDecay
from cs_scaling.optim import zolotarev
from tests.optim.driving import follow_as_trainer, quick_jit


def with_singular_values(values, columns, spikiness=0.0):
    random, rows = np.random.default_rng(0), len(values)
    left, right = (
        np.linalg.qr(random.normal(size=(size, rows)) * np.exp(spikiness * random.normal(size=(size, 1))))[0]
        for size in (rows, columns)
    )
    return left, (left * values @ right.T / np.linalg.norm(values)).astype(np.float32), right


def test_a_step_keeps_the_singular_vectors_and_brings_their_values_within_16_percent_of_1(monkeypatch):
    monkeypatch.setattr(zolotarev, "_HALVED_ABOVE", 4)
    left, wide, right = with_singular_values(np.geomspace(1, 0.0026, 13), 20)  # 0.002 of their norm
    config = MuonConfig(orthogonalization="zolotarev", lr_scheduler=WarmupDecay(peak_value=1.0))
    gradients, infos = {"w": wide, "t": wide.T}, dict.fromkeys("wt", ParamInfo("hidden"))
    (after,) = follow_as_trainer(config, jax.tree.map(np.zeros_like, gradients), [gradients], 8, infos)
    for step in (-after["w"] / (20 / 13) ** 0.5, -after["t"].T):
        np.testing.assert_allclose(left.T @ step @ right, np.eye(13), atol=0.16)
        np.testing.assert_allclose(left.T @ step @ right * (1 - np.eye(13)), 0, atol=1e-3)


def test_matrices_of_low_rank_or_of_zeros_get_the_exact_function():
    ranks = [(1, 0.0), (1, 3.0), (8, 3.0), (100, 1.0)]
    x = [with_singular_values(np.geomspace(1, 1e-5, 130) * (np.arange(130) < r), 300, s)[1] for r, s in ranks]
    left, values, right = np.linalg.svd(x := np.array([*x, 0 * x[0]], float), full_matrices=False)
    terms = zip(zolotarev.RESIDUES, zolotarev.SHIFTS, strict=True)
    moved = values * (zolotarev.CONSTANT + sum(residue / (values**2 + shift) for residue, shift in terms))
    errors = quick_jit(zolotarev.zolotarev)(x.astype(np.float32)) - left * moved[:, None] @ right
    assert np.linalg.norm(errors, 2, axis=(1, 2)).max() < 0.01


def test_lapack_never_gets_a_batch_which_can_deadlock_a_run_on_several_cores():
    text = jax.jit(jax.vmap(zolotarev.zolotarev)).lower(np.ones((2, 3, 8, 9), np.float32)).as_text()
    calls = [line for line in text.splitlines() if "@lapack_" in line]
    assert calls and not any("x8x8xf32>" in call for call in calls)


def test_it_has_no_iterations_to_count():
    with pytest.raises(ValueError, match="does not iterate; remove ns_steps"):
        MuonConfig(orthogonalization="zolotarev", ns_steps=3)
