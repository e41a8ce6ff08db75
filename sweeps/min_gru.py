"""A plug-in model that is no transformer: minGRU (Feng et al. 2024, "Were RNNs all we needed?") with an MLP."""

from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from cs_scaling import ForwardOptions, Model, register_model


class Block(nnx.Module):
    """h = (1 − z)·h + z·candidate, where z and the candidate depend on the token's features alone."""

    def __init__(self, width: int, mlp_width: int, rngs: nnx.Rngs) -> None:
        def linear(inputs: int, outputs: int) -> nnx.Linear:
            return nnx.Linear(inputs, outputs, use_bias=False, kernel_init=nnx.initializers.normal(0.02), rngs=rngs)

        self.norm, self.mlp_norm = nnx.RMSNorm(width, rngs=rngs), nnx.RMSNorm(width, rngs=rngs)
        self.update, self.candidate, self.read, self.output = (linear(width, width) for _ in range(4))
        self.update_bias = nnx.Param(jnp.linspace(-3.0, 3.0, width))  # memories from 1 token to 20
        self.gate, self.up, self.down = linear(width, mlp_width), linear(width, mlp_width), linear(mlp_width, width)

    def __call__(self, x_BTD: Array, goes_on_BT: Array) -> Array:
        normed = self.norm(x_BTD)
        z_BTD = jax.nn.sigmoid(self.update(normed) + self.update_bias[...])
        kept, added = (1 - z_BTD) * goes_on_BT[..., None], z_BTD * self.candidate(normed)

        def step(h_BD: Array, terms: tuple[Array, Array]) -> tuple[Array, Array]:
            return (h_BD := terms[0] * h_BD + terms[1]), h_BD

        _, h_TBD = jax.lax.scan(step, jnp.zeros_like(added[:, 0]), (kept.swapaxes(0, 1), added.swapaxes(0, 1)))
        x_BTD += self.output(h_TBD.swapaxes(0, 1) * jax.nn.sigmoid(self.read(normed)))
        normed = self.mlp_norm(x_BTD)
        return x_BTD + self.down(jax.nn.silu(self.gate(normed)) * self.up(normed))


class MinGRU(nnx.Module):
    def __init__(self, vocab_size: int, width: int, mlp_width: int, layers: int, rngs: nnx.Rngs) -> None:
        self.embedding = nnx.Param(0.02 * jax.random.normal(rngs.params(), (vocab_size, width)))
        self.blocks = nnx.List([Block(width, mlp_width, rngs) for _ in range(layers)])
        self.norm = nnx.RMSNorm(width, rngs=rngs)
        self.head = nnx.Param(0.02 * jax.random.normal(rngs.params(), (vocab_size, width)))

    def __call__(self, tokens_BT: Array, options: ForwardOptions) -> Array:
        documents_BT = jnp.zeros_like(tokens_BT) if options.documents_BT is None else options.documents_BT
        x_BTD = self.embedding[...][tokens_BT]
        for block in self.blocks:
            x_BTD = block(x_BTD, documents_BT == jnp.roll(documents_BT, 1, axis=1))
        return self.norm(x_BTD)


@register_model
class MinGRUConfig(Model):
    kind: Literal["min_gru"] = "min_gru"

    def build(self, vocab_size: int, rngs: nnx.Rngs) -> nnx.Module:
        mlp_width = -(-self.hidden_size // 3) * 8
        return MinGRU(vocab_size, self.hidden_size, mlp_width, self.num_hidden_layers, rngs)
