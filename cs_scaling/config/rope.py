"""Rotary frequencies for a context longer than a model was first trained on, with Hugging Face's names."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from cs_scaling.config.base import Config, Count, Number, Positive


class RopeScaling(Config):
    """Slows rotary frequencies by up to `factor`.

    `linear` slows all (Chen et al. 2023). `llama3` and `yarn` (Peng et al. 2023) spare those that turn often within
    the original context, and `yarn` also sharpens attention.
    """

    rope_type: Literal["linear", "llama3", "yarn"]
    factor: Annotated[Number, Field(ge=1)]
    original_max_position_embeddings: Count | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    """With the one above, for `llama3`: the turns below which a frequency is slowed in full, and above which not."""
    beta_slow: Positive = 1.0
    beta_fast: Positive = 32.0
    """With the one above: the same for `yarn`."""
    truncate: bool = True
    """For `yarn`: whether those limits are rounded outwards, to whole frequencies."""
    attention_factor: Positive | None = None
    """For `yarn`: multiplies queries and keys. By default 1 + 0.1·ln(factor)."""

    @model_validator(mode="after")
    def _has_its_own_fields(self) -> Self:
        if self.rope_type != "linear" and self.original_max_position_embeddings is None:
            raise ValueError(f"{self.rope_type} needs original_max_position_embeddings")
        if self.low_freq_factor >= self.high_freq_factor or self.beta_slow >= self.beta_fast:
            raise ValueError("low_freq_factor must be below high_freq_factor, and beta_slow below beta_fast")
        for name in self.model_dump(exclude_defaults=True).keys() - self.in_use().keys():
            raise ValueError(f"{name} does nothing under the rope_type {self.rope_type}; remove it")
        return self

    def in_use(self) -> dict[str, object]:
        """The fields that its type reads."""
        own = {
            "linear": (),
            "llama3": ("original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
            "yarn": ("original_max_position_embeddings", "beta_slow", "beta_fast", "truncate", "attention_factor"),
        }
        return self.model_dump(include={"rope_type", "factor", *own[self.rope_type]}, exclude_none=True)

    @property
    def sharpness(self) -> float:
        """The factor on attention's scores."""
        return (self.attention_factor or 1 + 0.1 * math.log(self.factor)) ** 2 if self.rope_type == "yarn" else 1.0

    def slowed(self, frequencies: tuple[float, ...], theta: float) -> tuple[float, ...]:
        context = (self.original_max_position_embeddings or 0) / (2 * math.pi)
        if self.rope_type == "llama3":
            span = self.high_freq_factor - self.low_freq_factor
            spared = [(context * frequency - self.low_freq_factor) / span for frequency in frequencies]
        elif self.rope_type == "yarn":
            count = len(frequencies)
            first, last = (count * math.log(context / turns, theta) for turns in (self.beta_fast, self.beta_slow))
            first, last = (math.floor(first), math.ceil(last)) if self.truncate else (first, last)
            first, last = max(first, 0), min(last, 2 * count - 1)
            spared = [1 - (index - first) / (last - first or 0.001) for index in range(count)]
        else:
            spared = [0.0] * len(frequencies)
        shares = (min(max(share, 0.0), 1.0) for share in spared)
        return tuple(
            each * (share + (1 - share) / self.factor) for each, share in zip(frequencies, shares, strict=True)
        )
