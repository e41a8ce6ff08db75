"""Causal attention with grouped queries, windows and document masks, by three kernels that agree."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from cs_scaling.models.options import Span, mean_keys
from cs_scaling.models.remat import COSTLY
from cs_scaling.models.sharding import BATCH_AXES, BY_ROW, is_sharded

SMALLEST_BLOCK, MOST_BLOCKS = 64, 4
"""Of queries in plain attention. More blocks would skip more masked keys, and take longer to compile."""
PENALTY = 2.0**14
"""Taken off a masked score: enough to leave no weight, yet too little for a fused softmax's rounding to overflow."""
Kernel = Callable[..., Array]


def rotate(x_BTHK: Array, frequencies: tuple[float, ...]) -> Array:
    """Rotary positions (Su et al. 2021), pairing each unit of a head's first half with one of its second."""
    angles = np.outer(np.arange(x_BTHK.shape[1]), frequencies)[:, None, :]
    cos, sin = jnp.asarray(np.cos(angles), jnp.float32), jnp.asarray(np.sin(angles), jnp.float32)
    first, second = jnp.split(x_BTHK, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x_BTHK.dtype)


def _same_document(documents_BT: Array) -> Array:
    return documents_BT[:, None, :, None] == documents_BT[:, None, None, :]


def plain(q: Array, k: Array, v: Array, documents_BT: Array | None, window: int | None, scale: float) -> Array:
    """The formula as it stands, which runs anywhere. Queries go in blocks, each with only the keys that it can see."""
    _, length, heads, _ = q.shape
    furthest = length if window is None else window
    distance_ST = jnp.arange(length) - jnp.arange(length)[:, None]
    visible = (distance_ST >= 0) & (distance_ST <= furthest)
    if documents_BT is not None:
        visible &= _same_document(documents_BT)
    k, v = (jnp.repeat(x, heads // x.shape[2], axis=2) for x in (k, v))
    q, k, v = (x.swapaxes(1, 2) for x in (q * scale, k, v))
    block, mixed = max(SMALLEST_BLOCK, math.ceil(length / MOST_BLOCKS)), []
    for start in range(0, length, block):
        queries, keys = slice(start, start + block), slice(max(0, start - furthest), start + block)
        mixed.append(_softmax_attention(q[:, :, queries], k[:, :, keys], v[:, :, keys], visible[..., keys, queries]))
    return jnp.concatenate(mixed, axis=2).swapaxes(1, 2)


def _product(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, preferred_element_type=jnp.float32)


def _forward(q_BHTK: Array, k_BHSK: Array, v_BHSK: Array, visible_ST: Array) -> tuple[Array, tuple[Array, ...]]:
    """Queries lie along the last axis, so that a CPU takes many of their softmaxes in one instruction."""
    scores_BHST = _product(k_BHSK, q_BHTK.mT) + jnp.where(visible_ST, 0, -1e30)
    weights_BHST = jnp.exp(scores_BHST - scores_BHST.max(axis=-2, keepdims=True))
    total = weights_BHST.sum(axis=-2, keepdims=True)
    weights_BHST = weights_BHST.astype(v_BHSK.dtype)
    mixed_BHKT = _product(v_BHSK.mT, weights_BHST) / total
    return mixed_BHKT.mT.astype(v_BHSK.dtype), (q_BHTK, k_BHSK, v_BHSK, weights_BHST, total, mixed_BHKT)


def _backward(kept: tuple[Array, ...], d_mixed_BHTK: Array) -> tuple[Array | None, ...]:
    """Written out so that only one pass is made over the S × T weights, and they are never transposed."""
    q, k, v, weights_BHST, total, mixed_BHKT = kept
    d_mixed_BHKT = d_mixed_BHTK.mT / total
    centre = jnp.sum(d_mixed_BHKT * mixed_BHKT, axis=-2, keepdims=True)
    d_mixed_BHKT = d_mixed_BHKT.astype(v.dtype)
    d_scores_BHST = (weights_BHST * (_product(v, d_mixed_BHKT) - centre)).astype(v.dtype)
    return (k.mT @ d_scores_BHST).mT, d_scores_BHST @ q, weights_BHST @ d_mixed_BHKT.mT, None


@jax.custom_vjp
def _softmax_attention(q_BHTK: Array, k: Array, v: Array, visible: Array) -> Array:
    return _forward(q_BHTK, k, v, visible)[0]


_softmax_attention.defvjp(_forward, _backward)


def cudnn(q: Array, k: Array, v: Array, documents_BT: Array | None, window: int | None, scale: float) -> Array:
    """NVIDIA's fused attention; it needs bfloat16."""
    fused = partial(
        jax.nn.dot_product_attention,
        scale=scale,
        is_causal=True,
        local_window_size=None if window is None else (window, 0),
        implementation="cudnn",
    )
    if documents_BT is None:
        return fused(q, k, v)
    with suppress(NotImplementedError):  # the wider heads are more than this GPU takes
        return fused(*_with_document_units(q, k, v, documents_BT, scale))[..., : v.shape[-1]]
    return fused(q, k, v, mask=_same_document(documents_BT))


def _with_document_units(q: Array, k: Array, v: Array, documents_BT: Array, scale: float) -> list[Array]:
    """Heads with a few more units, whose products mask the keys of earlier documents without a T × T array.

    There is a unit for each bit of a document's number: 1 in a query that has the bit, and −PENALTY in a key that
    lacks it. An earlier document lacks some bit of a later one, and within a document every product is exactly 0.
    """
    starts_BT = jnp.diff(documents_BT, axis=1, prepend=documents_BT[:, :1]) != 0
    units = 16 if q.shape[1] <= 2**16 else 24  # cuDNN takes multiples of 8
    bits_BT1U = (starts_BT.cumsum(axis=1)[:, :, None, None] >> jnp.arange(units)) & 1
    more = (bits_BT1U, (bits_BT1U - 1) * (PENALTY / scale), jnp.zeros(units))
    return [
        jnp.concatenate([x, jnp.broadcast_to(extra.astype(x.dtype), (*x.shape[:-1], units))], axis=-1)
        for x, extra in zip((q, k, v), more, strict=True)
    ]


def splash(
    q: Array, k: Array, v: Array, documents_BT: Array | None, window: int | None, scale: float, interpret: bool = False
) -> Array:
    """The TPU's block-sparse attention; it needs a length that is a multiple of 128."""
    from jax.experimental.pallas.ops.tpu import splash_attention as pallas

    _, length, heads, _ = q.shape
    square, block = (length, length), math.gcd(length, 512)
    mask = pallas.CausalMask(square) if window is None else pallas.LocalMask(square, (window, 0), offset=0)
    blocks = pallas.BlockSizes(
        block_q=block, block_kv=block, block_q_dkv=block, block_kv_dkv=block, block_q_dq=block, block_kv_dq=block
    )
    kernel = pallas.make_splash_mha_single_device(
        pallas.MultiHeadMask([mask] * heads), block_sizes=blocks, residual_checkpoint_name=COSTLY, interpret=interpret
    )
    segments = None if documents_BT is None else pallas.SegmentIds(documents_BT, documents_BT)
    return jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in (q * scale, k, v)), segments).swapaxes(1, 2)


def priced(q: Array, k: Array, v: Array, documents_BT: Array | None, window: int | None, scale: float) -> Array:
    """Only ever traced, to count FLOPs. It has attention's two products for each key that a query sees."""
    rows, length, heads, size = q.shape
    pairs = round(length * mean_keys(length, window))
    return q + (jnp.zeros((rows * heads * pairs, size)) @ jnp.zeros((size, 2))).sum().astype(q.dtype)


KERNELS: dict[str, Kernel] = {"plain": plain, "cudnn": cudnn, "splash": splash, "priced": priced}


def attend(kernel: str, q_BTHK: Array, k_BTGK: Array, v_BTGK: Array, documents_BT: Array | None, span: Span) -> Array:
    """Rotate queries and keys, and attend within the span."""
    window = span.window if span.window is not None and span.window < q_BTHK.shape[1] - 1 else None
    run: Kernel = partial(KERNELS[kernel], window=window, scale=span.scale)
    if kernel != "plain" and is_sharded():
        # The compiler cannot split a fused kernel, so each device runs it on its own rows and heads.
        split = PartitionSpec(BATCH_AXES, None, "tensor", None)
        specs = (split, split, split, BY_ROW)
        run = jax.shard_map(run, in_specs=specs, out_specs=split, check_vma=False)
    return run(rotate(q_BTHK, span.frequencies), rotate(k_BTGK, span.frequencies), v_BTGK, documents_BT)
