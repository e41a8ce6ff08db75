"""The product of activations and weights, which is most of a step's work."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike


def linear(x: Array, weights: Array, dtype: DTypeLike | None = None) -> Array:
    """`x @ weights` in x's precision, with a result of `dtype`."""
    rows_NI = x.reshape(-1, x.shape[-1])
    return _product(rows_NI, weights.astype(x.dtype), dtype).reshape(*x.shape[:-1], -1)


def laid_out(matrix: Array) -> Array:
    """On a CPU, keep XLA from folding a transpose into a product: its fastest kernels cannot read such a left side."""
    return jax.lax.platform_dependent(matrix, cpu=jax.lax.optimization_barrier, default=lambda same: same)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _product(x_NI: Array, weights_IO: Array, dtype: DTypeLike | None) -> Array:
    return jnp.matmul(x_NI, weights_IO, preferred_element_type=dtype)


def _forward(x_NI: Array, weights_IO: Array, dtype: DTypeLike | None) -> tuple[Array, tuple[Array, Array]]:
    return _product(x_NI, weights_IO, dtype), (x_NI, weights_IO)


def _backward(dtype: DTypeLike | None, kept: tuple[Array, Array], d_NO: Array) -> tuple[Array, Array]:
    """The weights' gradient needs one of its two factors transposed, and the narrower is the cheaper."""
    x_NI, weights_IO = kept
    d_NO = d_NO.astype(x_NI.dtype)
    if x_NI.shape[1] <= d_NO.shape[1]:
        d_weights_IO = laid_out(laid_out(x_NI.T) @ d_NO)
    else:
        d_weights_IO = laid_out(laid_out(d_NO.T) @ x_NI).T
    return d_NO @ weights_IO.T, d_weights_IO


_product.defvjp(_forward, _backward)
