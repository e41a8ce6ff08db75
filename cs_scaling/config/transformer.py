"""Our transformer's config: the module that it builds, the roles of its parameters, and how far it attends."""

from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING, Self

from pydantic import model_validator

from cs_scaling.config import transformer_costs as costs
from cs_scaling.config.models import ModelConfig, register_model
from cs_scaling.config.optimizer_base import Infos
from cs_scaling.config.stages import StagedSchedule
from cs_scaling.config.transformer_fields import LogitCap, TransformerFields
from cs_scaling.models.activations import Activations
from cs_scaling.models.options import Initializer, Span, Spans
from cs_scaling.optim.param_info import TABLE_SHARDING, ParamInfo

if TYPE_CHECKING:
    from flax import nnx
    from jax import Array

__all__ = ["LogitCap", "ModelConfig", "TransformerConfig"]  # from here, `ModelConfig` has its default kind registered


@register_model
class TransformerConfig(TransformerFields):
    """A pre-norm decoder with RMSNorm, rotary positions and SwiGLU. It also takes the keys of a config.json.

    A subclass replaces a part by defining `attention`, `mlp` or `norm`.
    """

    @model_validator(mode="after")
    def _experts_are_ours(self) -> Self:
        if self.experts > 1 and (self.mlp_bias or type(self).mlp is not TransformerConfig.mlp):
            raise ValueError("experts are SwiGLUs without biases; remove num_experts, or mlp_bias or the plug-in's mlp")
        return self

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
        attention.add_biases(*self.biases_of("attention"))
        return attention

    def _our_mlp(self, matrices: Initializer) -> "nnx.Module":
        from cs_scaling.models.transformer import SwiGLU

        if self.experts > 1:
            return self._experts(matrices, self.hidden_size, self.expert_size)
        mlp = SwiGLU(matrices, self.hidden_size, self.active_mlp_size)
        mlp.add_biases(*self.biases_of("mlp"))
        return mlp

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
        biases = [f"blocks/{part}/{name}_bias" for part in ("attention", "mlp") for name in self.biases_of(part)]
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

    def initial_span(self, window: int | None = None) -> Span:
        frequencies = tuple(self.rope_theta ** (-i / self.head_dim) for i in range(0, self.head_dim, 2))
        scale = self.attention_scale or self.head_dim**-0.5
        if scaling := self.rope_scaling:
            frequencies, scale = scaling.slowed(frequencies, self.rope_theta), scale * scaling.sharpness
        return Span(window, frequencies, scale)

    def spans(self, stages: StagedSchedule | None) -> list[Spans]:
        """Whenever the long window changes, YaRN moves both kinds of layer to their new windows."""
        short, long = self.initial_span(self.earlier_keys), self.initial_span()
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
    def _is_ours(self) -> bool:
        """A subclass may have replaced any part, so its counts are read from its module."""
        return type(self) is TransformerConfig

    @property
    def params_non_embedding(self) -> int:
        return costs.params_non_embedding(self) if self._is_ours else super().params_non_embedding

    def params_total(self, vocab_size: int) -> int:
        return costs.params_total(self, vocab_size) if self._is_ours else super().params_total(vocab_size)

    def flops_per_token(self, vocab_size: int, seq_len: int, windows: tuple[int, int] | None = None) -> float:
        if not self._is_ours:
            return super().flops_per_token(vocab_size, seq_len, windows)
        return costs.flops_per_token(self, vocab_size, seq_len, windows)

    def check_counts(self, vocab_size: int) -> None:
        if self.table_rows(vocab_size) < vocab_size:
            raise ValueError(
                f"model.vocab_size is {self.vocab_size:,}, and the data has {vocab_size:,} tokens. Give the data this "
                "model's tokenizer, or set model.vocab_size to null"
            )
        if not self._is_ours:
            super().check_counts(vocab_size)

    def activation_bytes(self, seq_len: int, fused_attention: bool) -> float:
        return costs.activation_bytes(self, seq_len, fused_attention)

    def activations(self, seq_len: int, fused_attention: bool) -> Activations | None:
        return costs.activations(self, seq_len, fused_attention) if self._is_ours else None
