"""What a forward pass is told besides its tokens. Planning uses these, so they need no JAX."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cs_scaling.models.kernels import Kernels

if TYPE_CHECKING:
    from flax import nnx
    from jax import Array

Initializer = Callable[..., "nnx.Param"]
"""Makes a new matrix of a shape, or a stack of one for each layer."""


@dataclass(frozen=True)
class Span:
    window: int | None
    """Query i sees keys j with 0 ≤ i − j ≤ window; None is every earlier key."""
    frequencies: tuple[float, ...]
    scale: float

    def stretched(self, window: int) -> "Span":
        """YaRN's move to another window (Peng et al. 2023, as the modded-nanogpt speedrun applies it).

        A frequency that turns at most once in the old window is slowed by the whole ratio, one that turns 32 times
        is left alone, and the scale grows with the logarithm of the ratio.
        """
        old = self.window or window

        def slowed(frequency: float) -> float:
            turns = old * frequency / (2 * math.pi)
            kept = min(max((turns - 1) / 31, 0.0), 1.0)
            return frequency * (kept + (1 - kept) * old / window)

        return Span(window, tuple(map(slowed, self.frequencies)), self.scale * (1 + 0.2 * math.log(window / old)))


def mean_keys(seq_len: int, window: int | None) -> float:
    """How many keys a query sees, on average."""
    most = seq_len if window is None else min(window + 1, seq_len)
    return (most * (most + 1) / 2 + (seq_len - most) * most) / seq_len


Spans = tuple[Span, ...]
"""Of the short layers and of the long, or empty in a model without windows."""


@dataclass(frozen=True)
class ForwardOptions:
    documents_BT: "Array | None" = None
    """Under `mask_documents`, each token's document. A token must see nothing of another document."""
    kernels: Kernels = Kernels()  # noqa: RUF009 - it is frozen
    spans: Spans = ()
    """This stage's entry of the config's `spans`."""
    tied: "Array | None" = None
    """In a run that unties, the module gains an `embedding` shaped like its head, to be read once this is false."""
