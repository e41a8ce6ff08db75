"""Muon's orthogonalisation in one step: X ← R(G)·X, with G = XXᵀ and a rational R (Nakatsukasa and Freund 2016)."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import sequential_vmap
from jax.lax import linalg

from cs_scaling.optim.newton_schulz import symmetric_product

CONSTANT, RESIDUES, SHIFTS = 0.9619, (0.009219, 0.1853), (1.896e-5, 9.186e-3)
"""R(g) = constant + Σ residue/(g + shift). No other keeps σ·R(σ²) as near to 1 for σ in [0.002, 1]: within 16%."""
_HALVED_ABOVE = 64


def zolotarev(wide: Array) -> Array:
    """Matrices of unit norm, with their singular values moved near 1, for a third of Newton–Schulz's FLOPs."""
    with jax.default_matmul_precision("highest"):  # any coarser rounding of G would exceed the smaller shift
        gram, eye = symmetric_product(wide, wide), jnp.eye(wide.shape[-2], dtype=wide.dtype)
        terms = (residue * _inverses(gram, shift)[1] for residue, shift in zip(RESIDUES, SHIFTS, strict=True))
        return sum(terms, CONSTANT * eye) @ wide


def _inverses(gram: Array, shift: float) -> tuple[Array, Array]:
    """Of gram + shift·I's upper Cholesky factor, and of that matrix. By halves, most of the work is matrix products.

    None of those has its left side transposed, which a CPU is slow at.
    """
    if (size := gram.shape[-1]) <= _HALVED_ABOVE:
        root = _inverse_factor(gram + shift * jnp.eye(size, dtype=gram.dtype))
        return root, root @ root.mT
    top, bottom = slice(size // 2), slice(size // 2, size)
    top_root, top_inverse = _inverses(gram[..., top, top], shift)
    below = gram[..., bottom, top] @ top_root
    bottom_root, bottom_inverse = _inverses(gram[..., bottom, bottom] - below @ below.mT, shift)
    eliminator = -top_root @ below.mT
    corner = eliminator @ bottom_inverse
    return (
        jnp.block([[top_root, eliminator @ bottom_root], [jnp.zeros_like(below), bottom_root]]),
        jnp.block([[top_inverse + corner @ eliminator.mT, corner], [corner.mT, bottom_inverse]]),
    )


@partial(jnp.vectorize, signature="(n,n)->(n,n)")
@sequential_vmap
def _inverse_factor(positive: Array) -> Array:
    """One matrix at a time. jaxlib hands a batch to XLA's threads and waits, forever if each of them is doing so."""
    factor, eye = linalg.cholesky(positive, symmetrize_input=False), jnp.eye(len(positive), dtype=positive.dtype)
    return linalg.triangular_solve(factor, eye, lower=True, transpose_a=True)
