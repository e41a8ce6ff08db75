"""Our transformer's config: its fields, counts and parts. Field names are Hugging Face's where it has one."""

import math
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, model_validator

from cs_scaling.config.base import UNLESS_SET, Config, Count, Number, Positive, Unhashed, Whole, later, omit
from cs_scaling.config.experts import ExpertFields
from cs_scaling.config.families import FamilyName, Proportions, as_our_fields
from cs_scaling.config.models import Model, ModelConfig, register_model
from cs_scaling.config.optimizer_base import Infos, Optimizer
from cs_scaling.config.rope import RopeScaling
from cs_scaling.config.stages import StagedSchedule
from cs_scaling.models.activations import Activations
from cs_scaling.models.options import Initializer, Span, Spans, mean_keys
from cs_scaling.optim.param_info import TABLE_SHARDING, ParamInfo

if TYPE_CHECKING:
    from flax import nnx
    from jax import Array

__all__ = ["LogitCap", "ModelConfig", "TransformerConfig"]  # from here, `ModelConfig` has its default kind registered


class LogitCap(Config):
    """Logits become `scale · sigmoid((x + shift) / width)`. The defaults are the modded-nanogpt speedrun's."""

    scale: Positive = 23.0
    shift: Number = 5.0
    width: Positive = 7.5


@register_model
class TransformerConfig(ExpertFields, Model):
    """A pre-norm decoder with RMSNorm, rotary positions and SwiGLU. It also takes the keys of a config.json.

    A subclass replaces a part by defining `attention`, `mlp` or `norm`.
    """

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

    @model_validator(mode="after")
    def _experts_are_ours(self) -> Self:
        if self.experts > 1 and (self.mlp_bias or type(self).mlp is not TransformerConfig.mlp):
            raise ValueError("experts are SwiGLUs without biases; remove num_experts, or mlp_bias or the plug-in's mlp")
        return self

    def check(self, stages: StagedSchedule | None, optimizer: Optimizer) -> None:
        if stages and stages.untie_step is not None and not self.tie_word_embeddings:
            raise ValueError("stages.untie_stage needs model.tie_word_embeddings: true")
        if stages and stages.has_windows and self.sliding_window:
            raise ValueError("model.sliding_window and the stages' windows each say how far to attend; remove one")
        if self.parameterization != "standard":
            optimizer.check_scaling()

    def attention(self, rngs: "nnx.Rngs") -> "nnx.Module | None":
        """One layer's attention in place of ours, called as `(x_BTD, attend, options)`."""
        return None

    def mlp(self, rngs: "nnx.Rngs") -> "nnx.Module | None":
        """One layer's MLP in place of ours, called as `(x_BTD)`."""
        return None

    def norm(self, rngs: "nnx.Rngs") -> "nnx.Module | None":
        """One norm of the residual stream in place of ours, called as `(x_BTD)`."""
        return None

    def build(self, vocab_size: int, rngs: "nnx.Rngs") -> "nnx.Module":
        from cs_scaling.models.transformer import Blocks, Transformer, normal, ones, stacked

        layers, width = self.num_hidden_layers, self.hidden_size
        matrices = partial(normal, self.initializer_range * self.width_multiple**-0.5, rngs, layers)
        blocks = Blocks(
            stacked(self.attention, layers, rngs) or self._our_attention(matrices),
            stacked(self.mlp, layers, rngs) or self._our_mlp(matrices),
            lambda: stacked(self.norm, layers, rngs) or ones(layers, width),
            self.rms_norm_eps,
            1 / self.depth_multiple,
        )
        return Transformer(
            blocks,
            self.norm(rngs) or ones(width),
            lambda rows: normal(self.initializer_range, rngs, rows, width),
            self.table_rows(vocab_size),
            self.tie_word_embeddings,
            tuple(layer in self.long_layers for layer in range(layers)),
            self.dtype,
        )

    def _our_attention(self, matrices: Initializer) -> "nnx.Module":
        from cs_scaling.models.transformer import Attention

        eps = self.rms_norm_eps if self.qk_norm else None
        attention = Attention(matrices, self.hidden_size, *self.attention_sizes, qk_norm_eps=eps)
        attention.add_biases(*self._biased("attention"))
        return attention

    def _our_mlp(self, matrices: Initializer) -> "nnx.Module":
        from cs_scaling.models.transformer import SwiGLU

        if self.experts > 1:
            return self._experts(matrices, self.hidden_size, self.expert_size)
        mlp = SwiGLU(matrices, self.hidden_size, self.active_mlp_size)
        mlp.add_biases(*self._biased("mlp"))
        return mlp

    def _biased(self, part: str) -> dict[str, int]:
        """The matrices of this part that have a bias, and their outputs."""
        if part == "mlp":
            outputs = {"gate": self.active_mlp_size, "up": self.active_mlp_size, "down": self.hidden_size}
            return outputs if self.mlp_bias else {}
        keys = self.key_value_heads * self.head_dim
        inward = {"query": self.heads * self.head_dim, "key": keys, "value": keys}
        return inward | {"output": self.hidden_size} if self.attention_bias else inward if self.qkv_bias else {}

    def _shaped_logits(self, x: "Array") -> "Array":
        import jax

        x, cap = x / self.width_multiple, self.logit_cap
        return cap.scale * jax.nn.sigmoid((x + cap.shift) / cap.width) if cap else x

    def param_infos(self) -> Infos:
        """With AdamW's multipliers under CompleteP (Dey et al. 2025)."""
        width, eps_in_blocks = self.width_multiple, 1 / (self.width_multiple * self.depth_multiple)
        norm = ParamInfo("norm", eps_scale=eps_in_blocks)
        inward = ParamInfo("hidden", (None, "fsdp", "tensor"), 1 / width, width, eps_in_blocks)
        outward = replace(inward, sharding=(None, "tensor", "fsdp"))
        head = ParamInfo("head", TABLE_SHARDING, eps_scale=1 / width)
        mlp = {"gate": inward, "up": inward, "down": replace(outward, mlp_output=True)}
        if self.experts > 1:
            share = self.num_experts_per_tok / self.experts
            mlp = {
                n: replace(info, sharding=(None, "expert", *info.sharding[1:]), active=share) for n, info in mlp.items()
            }
            mlp["router"] = replace(inward, role="router", sharding=())
        biases = [f"blocks/{part}/{name}_bias" for part in ("attention", "mlp") for name in self._biased(part)]
        ours = {
            **({} if self.tie_word_embeddings else {"embedding": replace(head, role="embedding")}),
            "blocks/attention_norm": norm,
            **{f"blocks/attention/{name}": inward for name in ("query", "key", "value")},
            "blocks/attention/output": outward,
            "blocks/mlp_norm": norm,
            **{f"blocks/mlp/{name}": info for name, info in mlp.items()},
            **{f"blocks/attention/{name}_norm": norm for name in ("query", "key") if self.qk_norm},
            **dict.fromkeys(biases, replace(norm, role="bias")),
            "final_norm": ParamInfo("norm", eps_scale=1 / width),
            "head": head,
        }
        return ours if self._is_ours else self._with_new_parts(ours, inward)

    def _with_new_parts(self, ours: Infos, hidden: ParamInfo) -> Infos:
        from cs_scaling.config import tracing

        shapes = tracing.flat_module(self).shapes
        found = tracing.inferred_infos(self, self.roles, stack="blocks/")
        stated = [pattern for pattern, role in self.roles.items() if isinstance(role, ParamInfo)]
        for path, info in found.items():
            if any(fnmatchcase(path, pattern) for pattern in stated):
                continue
            if path in ours and ours[path].role == info.role and len(ours[path].sharding) in (0, len(shapes[path])):
                found[path] = ours[path]
            elif info.role == "hidden":
                found[path] = replace(
                    info, lr_scale=hidden.lr_scale, decay_scale=hidden.decay_scale, eps_scale=hidden.eps_scale
                )
        return found

    @property
    def _earlier_keys(self) -> int | None:
        """`sliding_window` as the stages count it, without the query's own token."""
        return self.sliding_window and self.sliding_window - 1

    def initial_span(self, window: int | None = None) -> Span:
        frequencies = tuple(self.rope_theta ** (-i / self.head_dim) for i in range(0, self.head_dim, 2))
        scale = self.attention_scale or self.head_dim**-0.5
        if scaling := self.rope_scaling:
            frequencies, scale = scaling.slowed(frequencies, self.rope_theta), scale * scaling.sharpness
        return Span(window, frequencies, scale)

    def spans(self, stages: StagedSchedule | None) -> list[Spans]:
        """Whenever the long window changes, YaRN moves both kinds of layer to their new windows."""
        short, long = self.initial_span(self._earlier_keys), self.initial_span()
        if stages is None:
            return [(short, long)]
        spans: list[Spans] = []
        for stage, (start, stop) in zip(stages.stages, stages.boundaries, strict=True):
            if stage.windows is not None and start < stop:
                to_short, to_long = (blocks * stages.window_unit for blocks in stage.windows)
                short = replace(short, window=to_short) if to_long == long.window else short.stretched(to_short)
                long = long if to_long == long.window else long.stretched(to_long)
            spans.append((short, long))
        return spans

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
    def _is_ours(self) -> bool:
        """A subclass may have replaced any part, so its counts are read from its module."""
        return type(self) is TransformerConfig

    @property
    def _matrix_params(self) -> int:
        attention, router = 2 * (self.heads + self.key_value_heads) * self.head_dim, (self.experts > 1) * self.experts
        return self.num_hidden_layers * self.hidden_size * (attention + router + 3 * self.active_mlp_size)

    @property
    def params_non_embedding(self) -> int:
        if not self._is_ours:
            return super().params_non_embedding
        vectors = 2 * self.hidden_size + (2 * self.head_dim if self.qk_norm else 0)
        vectors += sum(self._biased("attention").values()) + sum(self._biased("mlp").values())
        return self._matrix_params + self.num_hidden_layers * vectors + self.hidden_size

    def table_rows(self, vocab_size: int) -> int:
        return self.vocab_size or vocab_size

    def params_total(self, vocab_size: int) -> int:
        if not self._is_ours:
            return super().params_total(vocab_size)
        idle = self.expert_params // self.experts * (self.experts - self.num_experts_per_tok)
        return (
            self.params(vocab_size)
            + idle
            + (not self.tie_word_embeddings) * self.table_rows(vocab_size) * self.hidden_size
        )

    def flops_per_token(self, vocab_size: int, seq_len: int, windows: tuple[int, int] | None = None) -> float:
        """Forward and backward: 6 per matrix weight, and 12 per unit of the heads for each key that a query sees."""
        if not self._is_ours:
            return super().flops_per_token(vocab_size, seq_len, windows)
        short, long = (mean_keys(seq_len, window) for window in windows or (self._earlier_keys, None))
        n_long = len(self.long_layers)
        keys = n_long * long + (self.num_hidden_layers - n_long) * short
        matrices = self._matrix_params + self.table_rows(vocab_size) * self.hidden_size
        return 6.0 * matrices + 12.0 * (self.heads * self.head_dim) * keys

    def check_counts(self, vocab_size: int) -> None:
        if self.table_rows(vocab_size) < vocab_size:
            raise ValueError(
                f"model.vocab_size is {self.vocab_size:,}, and the data has {vocab_size:,} tokens. Give the data this "
                "model's tokenizer, or set model.vocab_size to null"
            )
        if not self._is_ours:
            super().check_counts(vocab_size)

    def activation_bytes(self, seq_len: int, fused_attention: bool) -> float:
        queued = (self.experts > 1) * self.num_experts_per_tok * self.hidden_size
        per_token = (12 * self.hidden_size + queued + 4 * self.active_mlp_size) * (4 if self.dtype == "float32" else 2)
        return self.num_hidden_layers * seq_len * (per_token + (0 if fused_attention else 8 * self.heads * seq_len))

    def activations(self, seq_len: int, fused_attention: bool) -> Activations | None:
        """A layer keeps its queries, keys and values, the MLP's two products, and a fused attention's result."""
        if not self._is_ours:
            return None
        unit, mlp = seq_len * (4 if self.dtype == "float32" else 2), 2 * self.active_mlp_size
        units = ((1 + fused_attention) * self.heads + 2 * self.key_value_heads) * self.head_dim + mlp
        scores = 0 if fused_attention else 5 * self.heads * seq_len**2
        found = Activations(self.hidden_size * unit, units * unit, scores)
        queued = self.num_experts_per_tok * self.hidden_size
        return replace(found, routed=mlp * unit, queued=queued * unit) if self.experts > 1 else found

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
