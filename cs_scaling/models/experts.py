"""A mixture of SwiGLU experts, as in Mixtral and Qwen3. No token is dropped, and no sequence affects another.

E counts experts, and A the experts of one token. N counts tokens, and S the slots in which they queue for experts.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec

from cs_scaling.models.grouped import block_rows, grouped_product
from cs_scaling.models.options import Initializer
from cs_scaling.models.remat import costly
from cs_scaling.models.sharding import BY_ROW, is_sharded


class Routing(NamedTuple):
    """What routing did in each sequence. A model's has a first axis for the layer."""

    penalty_B: Array
    """The balance loss and the z-loss, with their coefficients."""
    load_BE: Array
    """Each expert's share of the assignments."""


class Experts(nnx.Module):
    def __init__(
        self,
        matrices: Initializer,
        sizes_EDF: tuple[int, int, int],
        active: int,
        normalized: bool,
        balance_coef: float,
        z_coef: float,
    ) -> None:
        experts, width, mlp_width = sizes_EDF
        self.active, self.normalized, self.balance_coef, self.z_coef = active, normalized, balance_coef, z_coef
        self.router = matrices(width, experts)
        self.gate, self.up = matrices(experts, width, mlp_width), matrices(experts, width, mlp_width)
        self.down = matrices(experts, mlp_width, width)

    def __call__(self, x_BTD: Array, kernel: str) -> tuple[Array, Routing]:
        weights_BTA, chosen_BTA, routing = self.route(x_BTD)
        matrices = [each[...].astype(x_BTD.dtype) for each in (self.gate, self.up, self.down)]
        mix = _on_a_mesh(kernel) if is_sharded() else partial(_mix, kernel)
        return mix(x_BTD, weights_BTA, chosen_BTA, *matrices), routing

    def route(self, x_BTD: Array) -> tuple[Array, Array, Routing]:
        """Each token's experts and their weights. Balance is E·Σ load·probability (Fedus et al. 2021)."""
        logits_BTE = jnp.matmul(x_BTD.astype(jnp.float32), self.router[...], precision="highest")
        top = jax.lax.stop_gradient(logits_BTE.max(axis=-1, keepdims=True))
        log_total = jnp.log(jnp.exp(logits_BTE - top).sum(axis=-1, keepdims=True)) + top
        shares_BTE, experts = jnp.exp(logits_BTE - log_total), logits_BTE.shape[-1]
        chosen_BTA = costly(jax.lax.top_k(jax.lax.stop_gradient(logits_BTE), self.active)[1])
        picked_BTAE = chosen_BTA[..., None] == jnp.arange(experts)
        weights_BTA = jnp.sum(shares_BTE[..., None, :] * picked_BTAE, axis=-1)
        if self.normalized:
            weights_BTA /= weights_BTA.sum(axis=-1, keepdims=True)
        load_BE = picked_BTAE.mean(axis=(1, 2), dtype=jnp.float32)
        balance_B = experts * jnp.sum(load_BE * shares_BTE.mean(axis=1), axis=-1)
        penalty_B = self.balance_coef * balance_B + self.z_coef * jnp.mean(log_total**2, axis=(1, 2))
        return weights_BTA, chosen_BTA, Routing(penalty_B, load_BE)


def _on_a_mesh(kernel: str) -> Callable[..., Array]:
    """Each device sees the tokens of all those on its expert axis, and serves the ones that chose its own experts."""

    def of_own_experts(x_BTD: Array, weights_BTA: Array, chosen_BTA: Array, *matrices: Array) -> Array:
        x_BTD, weights_BTA, chosen_BTA = jax.lax.all_gather((x_BTD, weights_BTA, chosen_BTA), "expert", tiled=True)
        own_BTA = chosen_BTA - jax.lax.axis_index("expert") * len(matrices[0])
        mixed_BTD = _mix(kernel, x_BTD, weights_BTA, own_BTA, *matrices)
        return jax.lax.psum(jax.lax.psum_scatter(mixed_BTD, "expert", tiled=True), "tensor")

    inward, outward = PartitionSpec("expert", None, "tensor"), PartitionSpec("expert", "tensor", None)
    specs = (BY_ROW, BY_ROW, BY_ROW, inward, inward, outward)
    return jax.shard_map(of_own_experts, in_specs=specs, out_specs=BY_ROW, check_vma=False)


def _mix(
    kernel: str, x_BTD: Array, weights_BTA: Array, chosen_BTA: Array, gate_EDF: Array, up_EDF: Array, down_EFD: Array
) -> Array:
    """The weighted sum of each token's experts. One that is not among these adds nothing."""
    x_ND, chosen_NA = jax.lax.collapse(x_BTD, 0, 2), jax.lax.collapse(chosen_BTA, 0, 2)
    block = block_rows(kernel, chosen_NA.size, len(gate_EDF))
    slots_NA, owners_S, sizes_E = _queue(chosen_NA, len(gate_EDF), block)
    tokens_S = owners_S // chosen_NA.shape[1]
    product = partial(grouped_product, sizes_E=sizes_E, block=block)
    x_SD = _to_slots(x_ND, tokens_S, slots_NA)
    weights_S1 = _to_slots(weights_BTA.reshape(-1, 1), owners_S, slots_NA.reshape(-1, 1)).astype(x_SD.dtype)
    gate_SF, up_SF = jnp.split(costly(product(x_SD, jnp.concatenate([gate_EDF, up_EDF], axis=2))), 2, axis=1)
    return _from_slots(product(jax.nn.silu(gate_SF) * up_SF * weights_S1, down_EFD), tokens_S, slots_NA).reshape(
        x_BTD.shape
    )


def _queue(chosen_NA: Array, experts: int, block: int) -> tuple[Array, Array, Array]:
    """Each assignment's slot, each slot's assignment, and each expert's number of slots, which is of whole blocks.

    An index past the end stands for none.
    """
    count = chosen_NA.size
    slots = (count + experts * (block - 1)) // block * block
    picked_NE = chosen_NA.reshape(-1, 1) == jnp.arange(experts)
    places_NE = picked_NE.cumsum(axis=0, dtype=jnp.int32)
    sizes_E = -(-places_NE[-1] // block) * block
    own = jnp.sum(picked_NE * (sizes_E.cumsum() - sizes_E + places_NE - 1), axis=1)
    own = jnp.where(picked_NE.any(axis=1), own, slots)
    owners_S = jnp.full(slots, count).at[own].set(jnp.arange(count), mode="drop")
    return own.reshape(chosen_NA.shape), owners_S, sizes_E


def _rows(x_ND: Array, indices: Array) -> Array:
    return x_ND.at[indices].get(mode="fill", fill_value=0)


# Each of these two is the other's transpose. Left to itself, JAX would transpose a gather into a slow scatter.
@jax.custom_vjp
def _to_slots(x_ND: Array, tokens_S: Array, slots_NA: Array) -> Array:
    return _rows(x_ND, tokens_S)


@jax.custom_vjp
def _from_slots(x_SD: Array, tokens_S: Array, slots_NA: Array) -> Array:
    return _rows(x_SD, slots_NA).sum(axis=1)


_to_slots.defvjp(lambda x, *at: (_to_slots(x, *at), at), lambda at, d: (_from_slots(d, *at), None, None))
_from_slots.defvjp(lambda x, *at: (_from_slots(x, *at), at), lambda at, d: (_to_slots(d, *at), None, None))
