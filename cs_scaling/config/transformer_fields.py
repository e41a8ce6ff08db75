"""Our transformer's fields, their checks, and the sizes that follow. Names are Hugging Face's where it has one."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, model_validator

from cs_scaling.config.base import UNLESS_SET, Config, Count, Number, Positive, Unhashed, Whole, later, omit
from cs_scaling.config.experts import ExpertFields
from cs_scaling.config.families import FamilyName, Proportions, as_our_fields
from cs_scaling.config.models import Model
from cs_scaling.config.optimizer_base import Optimizer
from cs_scaling.config.rope import RopeScaling
from cs_scaling.config.stages import StagedSchedule


class LogitCap(Config):
    """Logits become `scale · sigmoid((x + shift) / width)`. The defaults are the modded-nanogpt speedrun's."""

    scale: Positive = 23.0
    shift: Number = 5.0
    width: Positive = 7.5


class TransformerFields(ExpertFields, Model):
    kind: Literal["transformer"] = "transformer"
    head_dim: Count = 16
    num_key_value_heads: Count | None = None
    """Fewer than the heads gives grouped queries. By default, as many."""
    intermediate_size: Count | None = None
    """By default 8/3 of `hidden_size`, rounded up to a multiple of 8, or of 64 from width 256 on."""
    qk_norm: bool = False
    tie_word_embeddings: bool = False
    rope_theta: Positive = 10_000.0
    rms_norm_eps: Positive = 1e-6
    initializer_range: Positive = 0.02
    """The standard deviation of every matrix at first."""
    attention_scale: Positive | None = None
    """By default, one over the root of `head_dim`."""
    long_window_layers: tuple[Whole, ...] | None = None
    """The layers that take a stage's long window: by default every fourth, counting back from the last.
    Under `sliding_window`, those that ignore it: by default none."""
    logit_cap: LogitCap | None = None
    dtype: Literal["float32", "bfloat16"] = "float32"
    """What matrices are multiplied in. Weights are always float32."""
    parameterization: Literal["standard", "mup", "completep"] = "standard"
    base_hidden_size: Count | None = None
    """The width at which `mup` and `completep` equal `standard`."""
    base_num_hidden_layers: Count | None = None
    """The depth at which `completep` equals `mup`."""
    num_attention_heads: Count | None = later(None)
    """By default as many as fill the width. Given without `head_dim`, it decides that."""
    qkv_bias: bool = later(False)
    """Whether queries, keys and values have biases."""
    attention_bias: bool = later(False)
    """Whether those do, and attention's output too."""
    mlp_bias: bool = later(False)
    rope_scaling: RopeScaling | None = later(None)
    sliding_window: Count | None = later(None)
    """How many tokens a query sees, itself included."""
    vocab_size: Annotated[Count, Field(le=2**24)] | None = later(None)
    """By default the data's. A published model often has a few more."""
    family: Annotated[FamilyName | None, Unhashed(), UNLESS_SET] = None
    """The `model_type` that it came from. It is exported as that, if that family has its parts."""
    scaled_from: Annotated[Proportions | None, Unhashed(), UNLESS_SET] = None
    """The shape whose proportions it keeps when it is given another size, as in a ladder and its big run."""
    max_position_embeddings: Annotated[Count | None, Unhashed(), UNLESS_SET] = None
    """The context that an export states, if it is longer than the run's."""

    @model_validator(mode="before")
    @classmethod
    def _from_hugging_face(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, Mapping):
            return given
        return as_our_fields(given, cls.model_fields, (info.context or {}).get("folder"))

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.num_attention_heads and "head_dim" not in self.model_fields_set:
            self.__dict__["head_dim"] = max(1, self.hidden_size // self.num_attention_heads)
        if self.head_dim % 2:
            raise ValueError(f"head_dim must be even for rotary positions, but is {self.head_dim}")
        if self.hidden_size % self.head_dim and not self.num_attention_heads:
            below = self.hidden_size // self.head_dim * self.head_dim
            near = " or ".join(str(size) for size in (below, below + self.head_dim) if size)
            raise ValueError(f"hidden_size {self.hidden_size} is no multiple of head_dim {self.head_dim}; try {near}")
        if self.heads % self.key_value_heads:
            raise ValueError(f"num_key_value_heads {self.key_value_heads} must divide the {self.heads} heads")
        return self

    @model_validator(mode="after")
    def _layers_exist(self) -> Self:
        if max(self.long_window_layers or (0,)) >= self.num_hidden_layers:
            raise ValueError(f"long_window_layers must lie between 0 and {self.num_hidden_layers - 1}")
        return self

    @model_validator(mode="after")
    def _has_a_base(self) -> Self:
        if self.parameterization != "standard" and self.base_hidden_size is None:
            raise ValueError(f"{self.parameterization} needs base_hidden_size, the width at which rates were tuned")
        if self.parameterization == "completep" and self.base_num_hidden_layers is None:
            raise ValueError("completep needs base_num_hidden_layers, the depth at which rates were tuned")
        return self

    def check(self, stages: StagedSchedule | None, optimizer: Optimizer) -> None:
        if stages and stages.untie_step is not None and not self.tie_word_embeddings:
            raise ValueError("stages.untie_stage needs model.tie_word_embeddings: true")
        if stages and stages.has_windows and self.sliding_window:
            raise ValueError("model.sliding_window and the stages' windows each say how far to attend; remove one")
        if self.parameterization != "standard":
            optimizer.check_scaling()

    @property
    def tensor_shards(self) -> int:
        return math.gcd(self.key_value_heads, self.expert_size) if self.experts > 1 else self.key_value_heads

    @property
    def compute_dtype(self) -> str:
        return self.dtype

    @property
    def attention_sizes(self) -> tuple[int, int, int]:
        return self.heads, self.key_value_heads, self.head_dim

    @property
    def heads(self) -> int:
        return self.num_attention_heads or self.hidden_size // self.head_dim

    @property
    def key_value_heads(self) -> int:
        return self.num_key_value_heads or self.heads

    @property
    def mlp_size(self) -> int:
        multiple = 8 if self.hidden_size < 256 else 64
        return self.intermediate_size or -(-8 * self.hidden_size // (3 * multiple)) * multiple

    @property
    def expert_size(self) -> int:
        return self.moe_intermediate_size or -(-self.mlp_size // (4 * self.num_experts_per_tok)) * 4

    @property
    def active_mlp_size(self) -> int:
        """The hidden units that a token passes through in each layer. One expert makes a dense model of as many."""
        is_routed = self.experts > 1 or self.moe_intermediate_size
        return self.num_experts_per_tok * self.expert_size if is_routed else self.mlp_size

    @property
    def expert_params(self) -> int:
        return (self.experts > 1) * 3 * self.num_hidden_layers * self.experts * self.hidden_size * self.expert_size

    @property
    def long_layers(self) -> tuple[int, ...]:
        default = () if self.sliding_window else range(self.num_hidden_layers - 1, -1, -4)
        return tuple(sorted(set(default if self.long_window_layers is None else self.long_window_layers)))

    @property
    def width_multiple(self) -> float:
        """m of muP: the width over the base width, or 1 under `standard`."""
        base = None if self.parameterization == "standard" else self.base_hidden_size
        return self.hidden_size / (base or self.hidden_size)

    @property
    def depth_multiple(self) -> float:
        """l of CompleteP: the depth over the base depth, or 1 under the others."""
        base = self.base_num_hidden_layers if self.parameterization == "completep" else None
        return self.num_hidden_layers / (base or self.num_hidden_layers)

    @property
    def earlier_keys(self) -> int | None:
        """`sliding_window` as the stages count it, without the query's own token."""
        return self.sliding_window and self.sliding_window - 1

    def biases_of(self, part: str) -> dict[str, int]:
        """The matrices of this part that have a bias, and their outputs."""
        if part == "mlp":
            outputs = {"gate": self.active_mlp_size, "up": self.active_mlp_size, "down": self.hidden_size}
            return outputs if self.mlp_bias else {}
        keys = self.key_value_heads * self.head_dim
        inward = {"query": self.heads * self.head_dim, "key": keys, "value": keys}
        return inward | {"output": self.hidden_size} if self.attention_bias else inward if self.qkv_bias else {}

    def table_rows(self, vocab_size: int) -> int:
        return self.vocab_size or vocab_size

    def effective(self, stages: StagedSchedule | None, vocab_size: int | None = None) -> Self:
        """Less what makes no difference: long-window layers without windows, and the data's own vocab_size."""
        has_windows = self.sliding_window or (stages and stages.has_windows)
        idle = {"long_window_layers": not has_windows, "vocab_size": self.vocab_size == vocab_size}
        changes = {name: None for name, is_idle in idle.items() if is_idle and getattr(self, name) is not None}
        return self.replace(**changes) if changes else self

    def meaning(self) -> dict[str, object]:
        meaning = super().meaning() | {
            "num_key_value_heads": self.key_value_heads,
            "intermediate_size": self.active_mlp_size,
            "long_window_layers": self.long_layers,
            "attention_scale": None if self.attention_scale == self.head_dim**-0.5 else self.attention_scale,
        }
        if self.parameterization != "completep":
            meaning["base_num_hidden_layers"] = None
        if self.parameterization == "standard":
            meaning["base_hidden_size"] = None
        implied = ["moe_intermediate_size", *(ExpertFields.model_fields if self.experts == 1 else ())]
        implied += ["num_attention_heads"] * (self.heads * self.head_dim == self.hidden_size)
        return omit(meaning, *implied, *["qkv_bias"] * self.attention_bias)
