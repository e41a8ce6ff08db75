from dataclasses import dataclass


@dataclass(frozen=True)
class Kernels:
    """Ways to compute the same function, which the trainer chooses and a model carries out."""

    attention: str = "plain"
    scan: bool = False
    """Whether to compile one layer and loop over it."""
    remat: bool = False
    """Whether to recompute each layer in the backward pass."""
    selective_remat: bool = False
    """Whether, short of that, to recompute all of a layer but its matrix products and fused attention."""
    experts: str = "blocks"
    """How tokens meet their experts: in `blocks`, or by a `ragged` product."""


PRICED = Kernels(attention="priced", experts="ragged")
"""For counting FLOPs from a trace: these have no products that are masked or padding."""
