"""Muon's orthogonalisation: X ← P(G)·X, with G = XXᵀ and P(G) = a + bG + cG²."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # optax's default, stated so that a new default cannot change stored runs
_STEPS_ON_A_GRAM_MATRIX = 3
"""Each multiplies the rounding of its small eigenvalues by a², so after so many it is made afresh from X."""
_HALVED_FROM = 256


def newton_schulz(wide: Array, steps: int) -> Array:
    """Matrices of unit norm, with their singular values moved near 1."""
    return jax.lax.platform_dependent(
        wide, cpu=partial(_in_fewest_flops, steps), default=partial(_on_matrix_units, steps)
    )


def _product(a: Array, b: Array) -> Array:
    """Unless a precision is set, three bfloat16 passes: left alone, each accelerator would round in its own way."""
    if jax.config.values["jax_default_matmul_precision"]:
        return a @ b
    on_a_gpu = partial(jnp.matmul, precision=jax.lax.DotAlgorithmPreset.BF16_BF16_F32_X3)
    return jax.lax.platform_dependent(a, b, cuda=on_a_gpu, default=partial(jnp.matmul, precision="high"))


def _on_matrix_units(steps: int, x: Array) -> Array:
    """The plain iteration, since matrix units keep too few bits to iterate on G."""
    a, b, c = NEWTON_SCHULZ

    def iterate(_: int, x: Array) -> Array:
        gram = _product(x, x.mT)
        return a * x + _product(b * gram + _product(c * gram, gram), x)

    return jax.lax.fori_loop(0, steps, iterate, x)


def _in_fewest_flops(steps: int, x: Array) -> Array:
    """For a wide X, several steps are taken on the small G ← P(G)·G·P(G), and their product is applied to X at once."""
    if x.shape[-1] < 2 * x.shape[-2]:
        return jax.lax.fori_loop(0, steps, lambda _, x: _polynomial(symmetric_product(x, x)) @ x, x)
    while steps:
        taken = steps % _STEPS_ON_A_GRAM_MATRIX or _STEPS_ON_A_GRAM_MATRIX
        gram = symmetric_product(x, x)
        total = last = _polynomial(gram)
        for _ in range(taken - 1):
            last = _polynomial(gram := symmetric_product(symmetric_product(last, gram), last))
            total = symmetric_product(total, last)
        x, steps = total @ x, steps - taken
    return x


def _polynomial(gram: Array) -> Array:
    a, b, c = NEWTON_SCHULZ
    return a * jnp.eye(gram.shape[-1], dtype=gram.dtype) + b * gram + c * symmetric_product(gram, gram)


def symmetric_product(left: Array, right: Array) -> Array:
    """left·rightᵀ, where that is symmetric. In a large one, a quarter is copied and not computed."""
    if (size := left.shape[-2]) < _HALVED_FROM:
        return left @ right.mT
    corner, lower = left[..., : size // 2, :] @ right[..., : size // 2, :].mT, left[..., size // 2 :, :] @ right.mT
    return jnp.block([[corner, lower[..., : size // 2].mT], [lower]])
