"""What every language model's config shares. It is all that the language task knows of a model."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, ClassVar, Self

from pydantic import Field

from cs_scaling.config.base import Config, Count
from cs_scaling.config.kinds import Kinds
from cs_scaling.config.optimizer_base import Infos, Optimizer
from cs_scaling.config.stages import StagedSchedule
from cs_scaling.models.activations import Activations
from cs_scaling.models.kernels import PRICED
from cs_scaling.models.options import ForwardOptions, Spans
from cs_scaling.optim.param_info import ParamInfo, Role

if TYPE_CHECKING:
    from flax import nnx
    from jax import Array


class Model(Config):
    """A subclass gives a `kind`, its fields and `build`. Roles, counts and FLOPs are read from the module.

    It may state those itself, and planning then checks its counts.
    """

    kind: str
    hidden_size: Count = 128
    """The width of the embedding and of the head."""
    num_hidden_layers: Annotated[Count, Field(le=10_000)] = 4

    roles: ClassVar[Mapping[str, Role | ParamInfo]] = {}
    """By path or pattern, for parameters whose names and ranks would mislead."""

    @abstractmethod
    def build(self, vocab_size: int, rngs: "nnx.Rngs") -> "nnx.Module":
        """A module with new weights, which maps `(tokens_BT, options: ForwardOptions)` to causal features (B, T, D).

        It holds a `head` shaped (V, D), which the loss applies, so that it never has every logit at once.
        """

    def param_infos(self) -> Infos:
        """Each parameter's role and sharding, by path."""
        from cs_scaling.config import tracing

        return tracing.inferred_infos(self, self.roles)

    @property
    def params_non_embedding(self) -> int:
        """The weights that a token uses, but for look-up tables and the head."""
        from cs_scaling.config import tracing

        return tracing.count_non_embedding(tracing.flat_module(self).shapes, self.param_infos())

    def table_rows(self, vocab_size: int) -> int:
        """How many tokens the head has, for data with so many."""
        return vocab_size

    def params(self, vocab_size: int) -> int:
        """The weights that multiply every token: the head is in, and the look-up table and idle experts are out."""
        return self.params_non_embedding + self.table_rows(vocab_size) * self.hidden_size

    def params_total(self, vocab_size: int) -> int:
        from cs_scaling.config import tracing

        return tracing.count_total(tracing.flat_module(self, vocab_size).shapes, self.table_rows(vocab_size))

    def flops_per_token(self, vocab_size: int, seq_len: int, windows: tuple[int, int] | None = None) -> float:
        """Forward and backward, with the short and the long attention window if there are any."""
        from cs_scaling.config import tracing

        spans = self.spans(None)[0]
        spans = (
            tuple(replace(span, window=window) for span, window in zip(spans, windows, strict=True))
            if windows
            else spans
        )
        body = tracing.body_flops(self, seq_len, ForwardOptions(kernels=PRICED, spans=spans))
        return body + 6.0 * self.table_rows(vocab_size) * self.hidden_size

    def check_counts(self, vocab_size: int) -> None:
        """Refuse roles and counts that the module does not bear out."""
        from cs_scaling.config import tracing

        shapes, infos = tracing.flat_module(self).shapes, self.param_infos()
        if unmatched := shapes.keys() ^ infos.keys():
            raise ValueError(f"the module of {self.kind} and its param_infos must both have {min(unmatched)!r}")
        for name, stated, found in [
            ("hidden_size", self.hidden_size, shapes["head"][1]),
            ("params_non_embedding", self.params_non_embedding, tracing.count_non_embedding(shapes, infos)),
            ("params_total", self.params_total(vocab_size), Model.params_total(self, vocab_size)),
        ]:
            if stated != found:
                raise ValueError(f"the {name} of {self.kind} is {stated:,}, and its module has {found:,}")

    def activation_bytes(self, seq_len: int, fused_attention: bool) -> float:
        """An estimate of what the layers keep of one row for the backward pass."""
        return 96 * self.num_hidden_layers * seq_len * self.hidden_size

    def activations(self, seq_len: int, fused_attention: bool) -> Activations | None:
        """A closer account for accelerators, from a model that follows `Kernels.selective_remat`."""
        return None

    def logits(self, vocab_size: int, features: "Array", head_VD: "Array") -> "Array":
        """Float32 logits, one for each row of the head. Rows that only pad the vocabulary are impossible."""
        import jax.numpy as jnp

        from cs_scaling.models.linear import linear

        x, rows = self._shaped_logits(linear(features, head_VD.T, "float32")), self.table_rows(vocab_size)
        return x if rows == len(head_VD) else jnp.where(jnp.arange(len(head_VD)) < rows, x, -1e30)

    def _shaped_logits(self, x: "Array") -> "Array":
        return x

    @property
    def tensor_shards(self) -> int:
        """The mesh's tensor axis must divide this."""
        return 1

    @property
    def experts(self) -> int:
        """In each layer; 1 in a dense model. The mesh's expert axis must divide this."""
        return 1

    @property
    def expert_params(self) -> int:
        """The weights that the mesh's expert axis splits."""
        return 0

    @property
    def compute_dtype(self) -> str:
        """What matrices are multiplied in."""
        return "float32"

    @property
    def attention_sizes(self) -> tuple[int, int, int] | None:
        """Heads, key-value heads and their size, if the module can use the fused attention kernels."""
        return None

    def spans(self, stages: StagedSchedule | None) -> list[Spans]:
        """How far the layers attend in each stage. A run without a stage table is one stage."""
        return [()] * (len(stages.stages) if stages else 1)

    def check(self, stages: StagedSchedule | None, optimizer: Optimizer) -> None:
        """Refuse a run that asks for what this model cannot do."""
        if stages and (stages.has_windows or stages.untie_step is not None):
            raise ValueError(f"the model {self.kind} has no use for the stages' windows or untie_stage; remove them")

    def effective(self, stages: StagedSchedule | None, vocab_size: int | None = None) -> Self:
        """The model as a run's id sees it: without the fields that make no difference under these stages and data."""
        return self


model_kinds = Kinds(Model, default="transformer")  # type: ignore[type-abstract]
register_model = model_kinds.register
ModelConfig = Annotated[Model, model_kinds]
