from dataclasses import dataclass


@dataclass(frozen=True)
class Activations:
    """The bytes that one row takes in a model that recomputes what is cheap. Planning uses this, so it needs no JAX."""

    stream: float
    """One copy of the residual stream. A layer keeps two: its input, and what attention adds to it."""
    products: float
    """What else a layer keeps. This and the rest are divided among the mesh's tensor axis."""
    scores: float = 0.0
    """Plain attention's, which exist for one layer at a time."""
    logits: float = 0.0
    """The most that exist at once."""
    routed: float = 0.0
    """The part of `products` that is the experts'. A device has room for all the tokens on its expert axis."""
    queued: float = 0.0
    """The tokens in their experts' queues, which exist for one layer at a time."""
