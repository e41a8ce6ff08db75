import numpy as np
import pytest

from cs_scaling.optim import newton_schulz


def in_float64(x, steps):
    """The iteration acts on each singular value alone."""
    left, values, right = np.linalg.svd(x.astype(float), full_matrices=False)
    a, b, c = newton_schulz.NEWTON_SCHULZ
    for _ in range(steps):
        values = a * values + b * values**3 + c * values**5
    return left * values[..., None, :] @ right


@pytest.mark.parametrize(("shape", "steps"), [((9, 9), 5), ((9, 30), 5), ((9, 30), 3), ((4, 20), 7)])
def test_every_shortcut_gives_the_plain_iteration_s_result(monkeypatch, shape, steps):
    monkeypatch.setattr(newton_schulz, "_HALVED_FROM", 5)
    x = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32)
    x /= np.linalg.norm(x, axis=(1, 2), keepdims=True)
    np.testing.assert_allclose(newton_schulz.newton_schulz(x, steps), in_float64(x, steps), atol=1e-4)
