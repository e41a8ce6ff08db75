"""What a model tells optimizers and the trainer about each of its parameters."""

from dataclasses import dataclass
from typing import Literal

Role = Literal["embedding", "hidden", "head", "norm", "bias", "router"]
TABLE_SHARDING = (("fsdp", "tensor"), None)
"""By vocabulary alone: a table that is split both ways makes the compiler gather all of it."""


@dataclass(frozen=True)
class ParamInfo:
    """One parameter's role, sharding and multipliers. A tree of these mirrors the tree of parameters.

    A hidden matrix is stored as (..., inputs, outputs); leading axes stack layers. A norm or a bias may be
    stacked too, so a parameter's rank says nothing about its role.
    """

    role: Role
    sharding: tuple[str | tuple[str, ...] | None, ...] = ()
    """The mesh axes that split each dimension; empty for a replicated parameter."""
    lr_scale: float = 1.0
    decay_scale: float = 1.0
    eps_scale: float = 1.0
    """With the two above: AdamW's multipliers under `mup` and `completep`."""
    mlp_output: bool = False
    """Whether this is an MLP's output projection."""
    input_axes: int = 1
    output_axes: int = 1
    """With the one above: how many axes make a hidden matrix's inputs and outputs, as (heads, head_dim) may."""
    active: float = 1.0
    """The share of it that one token uses, which is less than 1 for a stack of experts."""
