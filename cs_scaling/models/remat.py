"""What a layer keeps for the backward pass, and what it computes again there (rematerialisation)."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from cs_scaling.models.kernels import Kernels

COSTLY = "costly"


def costly(x: Array) -> Array:
    """Mark the result of a matrix product, which selective recomputation keeps."""
    return checkpoint_name(x, COSTLY)


def _is_cudnn_attention(primitive: Any, *_: object, **__: object) -> bool:
    """Its softmax statistics never leave JAX's wrapper, so they cannot be marked."""
    return primitive.name.startswith("dot_product_attention_fwd")


def recomputed(layer: Callable[..., Any], kernels: Kernels) -> Callable[..., Any]:
    """`layer`, keeping only its inputs under `remat`, and also what is costly under `selective_remat`."""
    if not (kernels.remat or kernels.selective_remat):
        return layer
    policies = jax.checkpoint_policies
    selective = policies.save_from_both_policies(policies.save_only_these_names(COSTLY), _is_cudnn_attention)
    return jax.checkpoint(layer, prevent_cse=not kernels.scan, policy=None if kernels.remat else selective)
