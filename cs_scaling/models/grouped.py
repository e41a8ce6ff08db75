"""The product of consecutive groups of rows, each with a matrix of its own."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from cs_scaling.models.linear import laid_out, linear

SMALLEST_BLOCK, LARGEST_BLOCK = 16, 1024
CHEAP_COPIES = 2
"""How many times the size of a block's inputs and outputs a matrix may be, for its copy to cost less than a loop."""


def block_rows(kernel: str, rows: int, groups: int) -> int:
    """What each group's size must be a multiple of. Larger blocks multiply faster, and waste more on padding."""
    if kernel == "ragged":
        return 1
    return min(max(2 ** round(math.log2(4 * math.sqrt(rows / groups))), SMALLEST_BLOCK), LARGEST_BLOCK)


def grouped_product(x_SI: Array, weights_EIO: Array, sizes_E: Array, block: int) -> Array:
    """Rows past the last group must be 0.

    Only a TPU has a kernel for `ragged_dot`; elsewhere XLA would multiply every row by every matrix. So there a loop
    takes a block at a time, and ends with the last that is in use. Small matrices are instead copied for each block,
    and multiplied at once, unless most blocks are empty because the experts lie on several devices.
    """
    if block == 1:
        used_S1 = jnp.arange(len(x_SI))[:, None] < sizes_E.sum()
        return jnp.where(used_S1, jax.lax.ragged_dot(jnp.where(used_S1, x_SI, 0), weights_EIO, sizes_E), 0)
    ends_E = sizes_E.cumsum() // block
    groups = jnp.sum(jnp.arange(len(x_SI) // block)[:, None] >= ends_E, axis=1)
    blocks, (_, inputs, outputs) = x_SI.reshape(len(groups), block, -1), weights_EIO.shape
    is_full = jax.sharding.get_abstract_mesh().shape.get("expert", 1) == 1
    if is_full and inputs * outputs <= CHEAP_COPIES * block * (inputs + outputs):
        return _at_once(blocks, weights_EIO, groups).reshape(len(x_SI), -1)
    return _in_blocks(blocks, weights_EIO, groups, ends_E[-1]).reshape(len(x_SI), -1)


@jax.custom_vjp
def _at_once(blocks: Array, weights_EIO: Array, groups: Array) -> Array:
    return blocks @ weights_EIO.at[groups].get(mode="clip")


def _backward_at_once(kept: tuple[Array, ...], d_products: Array) -> tuple[Array | None, ...]:
    blocks, weights_EIO, groups = kept
    each = jax.lax.collapse(laid_out(blocks.mT) @ d_products, 1)
    d_weights_EIO = (jnp.arange(len(weights_EIO))[:, None] == groups).astype(each.dtype) @ each
    return d_products @ weights_EIO.at[groups].get(mode="clip").mT, d_weights_EIO.reshape(weights_EIO.shape), None


_at_once.defvjp(lambda *arguments: (_at_once(*arguments), arguments), _backward_at_once)


@jax.custom_vjp
def _in_blocks(blocks: Array, weights_EIO: Array, groups: Array, used: Array) -> Array:
    def multiply(i: Array, products: Array) -> Array:
        return _with(products, i, _at(blocks, i) @ _at(weights_EIO, _at(groups, i)))

    return jax.lax.fori_loop(0, used, multiply, jnp.zeros((*blocks.shape[:2], weights_EIO.shape[2]), blocks.dtype))


def _backward(kept: tuple[Array, ...], d_products: Array) -> tuple[Array | None, ...]:
    blocks, weights_EIO, groups, used = kept

    def transpose(i: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        group = _at(groups, i)
        d_block, d_weights = jax.vjp(linear, _at(blocks, i), _at(weights_EIO, group))[1](_at(d_products, i))
        return _with(sums[0], i, d_block), _with(sums[1], group, _at(sums[1], group) + d_weights)

    zeros = jnp.zeros_like(blocks), jnp.zeros(weights_EIO.shape, jnp.float32)
    d_blocks, d_weights_EIO = jax.lax.fori_loop(0, used, transpose, zeros)
    return d_blocks, d_weights_EIO.astype(weights_EIO.dtype), None, None


_in_blocks.defvjp(lambda *arguments: (_in_blocks(*arguments), arguments), _backward)
_at = partial(jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)


def _with(stack: Array, index: Array, item: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(stack, item, index, 0, allow_negative_indices=False)
