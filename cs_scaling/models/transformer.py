"""The decoder. The layers' weights are stacked on a leading axis, whether they are looped over or unrolled."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from cs_scaling.models.attention import attend
from cs_scaling.models.experts import Experts, Routing
from cs_scaling.models.linear import linear
from cs_scaling.models.options import ForwardOptions, Initializer
from cs_scaling.models.remat import costly, recomputed
from cs_scaling.models.sharding import gathered, split_by_row

VOCAB_MULTIPLE = 128
"""The vocabulary is padded to this on any hardware, so that it divides among devices and weights never change shape."""
Attend = Callable[[Array, Array, Array], Array]
"""A layer's causal attention, with rotary positions, from q (B, T, H, K) and k and v (B, T, G, K) to q's shape."""
Norm = nnx.Param | nnx.Module
"""The gain of an RMSNorm, or a plug-in's own norm."""


def rms_norm(x: Array, gain: Array, eps: float) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps) * gain).astype(x.dtype)


def normal(stddev: float, rngs: nnx.Rngs, *shape: int) -> nnx.Param:
    return nnx.Param(stddev * jax.random.normal(rngs.params(), shape))


def ones(*shape: int) -> nnx.Param:
    return nnx.Param(jnp.ones(shape))


def stacked(make: Callable[[nnx.Rngs], nnx.Module | None], layers: int, rngs: nnx.Rngs) -> nnx.Module | None:
    """One module with the weights of so many, on a leading axis. None if `make` gives none."""
    if nnx.eval_shape(lambda: make(nnx.Rngs(0))) is None:
        return None
    return nnx.vmap(lambda key: make(nnx.Rngs(key)))(jax.random.split(rngs.params(), layers))


def _normed(x: Array, norm: Norm, eps: float) -> Array:
    return rms_norm(x, norm[...], eps) if isinstance(norm, nnx.Param) else norm(x).astype(x.dtype)


class Projections(nnx.Module):
    """Stacked matrices, of which any may have a bias: `up_bias` beside `up`."""

    def add_biases(self, *names: str) -> None:
        for name in names:
            layers, _, outputs = getattr(self, name).shape
            setattr(self, f"{name}_bias", nnx.Param(jnp.zeros((layers, outputs))))

    def biased(self, name: str, y: Array) -> Array:
        bias = getattr(self, f"{name}_bias", None)
        return y if bias is None else y + bias[...].astype(y.dtype).reshape(y.shape[2:])

    def project(self, name: str, x: Array) -> Array:
        return self.biased(name, linear(x, getattr(self, name)[...]))


class Attention(Projections):
    """With `groups` key-value heads. Queries and keys are normalized if `qk_norm_eps` is given."""

    def __init__(
        self, matrices: Initializer, width: int, heads: int, groups: int, size: int, qk_norm_eps: float | None
    ) -> None:
        self.groups, self.size, self.qk_norm_eps = groups, size, qk_norm_eps
        self.query, self.key, self.value = (matrices(width, n * size) for n in (heads, groups, groups))
        self.output = matrices(heads * size, width)
        if qk_norm_eps is not None:
            self.query_norm, self.key_norm = ones(len(self.query), size), ones(len(self.key), size)

    def __call__(self, x_BTD: Array, attend: Attend, options: ForwardOptions) -> Array:
        q, k, v = map(self.biased, ("query", "key", "value"), self._joined_products(x_BTD))
        if self.qk_norm_eps is not None:
            q = rms_norm(q, self.query_norm[...], self.qk_norm_eps)
            k = rms_norm(k, self.key_norm[...], self.qk_norm_eps)
        return costly(self.project("output", jax.lax.collapse(attend(q, k, v), 2)))

    def _joined_products(self, x_BTD: Array) -> list[Array]:
        """Queries, keys and values from one product. Each group of heads stays together, as it does on a mesh."""
        groups, size = self.groups, self.size
        by_group = [w[...].reshape(len(w), groups, -1) for w in (self.query, self.key, self.value)]
        joined_BTD = costly(linear(x_BTD, jax.lax.collapse(jnp.concatenate(by_group, axis=-1), 1)))
        joined_BTGK = joined_BTD.reshape(*x_BTD.shape[:2], groups, -1)
        parts = jax.lax.split(joined_BTGK, [w.shape[-1] for w in by_group], axis=3)
        return [part.reshape(*x_BTD.shape[:2], -1, size) for part in parts]


class SwiGLU(Projections):
    def __init__(self, matrices: Initializer, width: int, mlp_width: int) -> None:
        self.gate, self.up = matrices(width, mlp_width), matrices(width, mlp_width)
        self.down = matrices(mlp_width, width)

    def __call__(self, x_BTD: Array) -> Array:
        gate_BTF = jax.nn.silu(costly(self.project("gate", x_BTD)))
        return self.project("down", gate_BTF * costly(self.project("up", x_BTD)))


class Blocks(nnx.Module):
    """Made with every layer's weights, and called with one layer's."""

    def __init__(
        self, attention: nnx.Module, mlp: nnx.Module, norm: Callable[[], Norm], eps: float, branch_scale: float
    ) -> None:
        self.eps, self.branch_scale = eps, branch_scale
        self.attention_norm, self.attention = norm(), attention
        self.mlp_norm, self.mlp = norm(), mlp

    def __call__(self, x: Array, options: ForwardOptions, long: bool | Array) -> tuple[Array, Routing | None]:
        mixed = self.attention(_normed(x, self.attention_norm, self.eps), partial(_attend, options, long), options)
        x += self.branch_scale * mixed.astype(x.dtype)
        normed = _normed(x, self.mlp_norm, self.eps)
        if isinstance(self.mlp, Experts):
            change, routing = self.mlp(normed, options.kernels.experts)
        else:
            change, routing = self.mlp(normed), None
        return split_by_row(x + self.branch_scale * change.astype(x.dtype)), routing


def _attend(options: ForwardOptions, long: bool | Array, q: Array, k: Array, v: Array) -> Array:
    within = partial(attend, options.kernels.attention, q, k, v, options.documents_BT)
    short_way, long_way = (partial(within, span) for span in options.spans)
    if isinstance(long, bool):
        return long_way() if long else short_way()
    return jax.lax.cond(long, long_way, short_way)


class Transformer(nnx.Module):
    """From tokens to the features that the head reads. `longs` marks the layers that attend within the second span."""

    def __init__(
        self,
        blocks: Blocks,
        final_norm: Norm,
        table: Callable[[int], nnx.Param],
        vocab_size: int,
        tied: bool,
        longs: tuple[bool, ...],
        dtype: str,
    ) -> None:
        self.longs, self.dtype = longs, dtype
        padded = -(-vocab_size // VOCAB_MULTIPLE) * VOCAB_MULTIPLE
        self.blocks, self.final_norm, self.head = blocks, final_norm, table(padded)
        if not tied:
            self.embedding = table(padded)

    def __call__(self, tokens_BT: Array, options: ForwardOptions) -> Array | tuple[Array, Routing]:
        x_BTD, routing = self.residual_stream(self.embed(tokens_BT, options.tied), options)
        features_BTD = _normed(x_BTD, self.final_norm, self.blocks.eps)
        return features_BTD if routing is None else (features_BTD, routing)

    def embed(self, tokens_BT: Array, tied: Array | None = None) -> Array:
        x_BTD = gathered(getattr(self, "embedding", self.head)[...])[tokens_BT]
        if tied is not None:
            x_BTD = jnp.where(tied, gathered(self.head[...])[tokens_BT], x_BTD)
        return split_by_row(x_BTD.astype(self.dtype))

    def residual_stream(self, x_BTD: Array, options: ForwardOptions) -> tuple[Array, Routing | None]:
        """The embedded tokens after every layer has added to them."""
        (graph, stack), kernels = nnx.split(self.blocks), options.kernels
        longs = [long and len(set(options.spans)) > 1 for long in self.longs]

        def layer(x: Array, weights: nnx.State, long: bool | Array) -> tuple[Array, Routing | None]:
            def block(x: Array, weights: nnx.State) -> tuple[Array, Routing | None]:
                return nnx.merge(graph, weights)(x, options, long)

            return recomputed(block, kernels)(x, weights)

        if kernels.scan:
            return jax.lax.scan(
                lambda x, each: layer(x, each[0], any(longs) and each[1]), x_BTD, (stack, jnp.array(longs))
            )
        (leaves, tree), routings = jax.tree.flatten(stack), []
        for long, *weights in zip(longs, *map(jnp.unstack, leaves), strict=True):
            x_BTD, routing = layer(x_BTD, jax.tree.unflatten(tree, weights), long)
            routings.append(routing)
        return x_BTD, jax.tree.map(lambda *each: jnp.stack(each), *routings)
