"""The fields that make a transformer's MLPs mixtures of experts."""

from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field, model_validator

from cs_scaling.config.base import Config, Count, NonNegative, later
from cs_scaling.models.options import Initializer

if TYPE_CHECKING:
    from flax import nnx


class ExpertFields(Config):
    num_experts: Annotated[Count, Field(le=4096)] = later(1)
    """In each layer. With 1 the model is dense, and the router's fields do nothing."""
    num_experts_per_tok: Count = later(2)
    moe_intermediate_size: Count | None = later(None)
    """Each expert's width. By default a token's experts are together as wide as the dense MLP."""
    norm_topk_prob: bool = later(True)
    """Whether the weights of a token's experts are rescaled to add up to 1."""
    router_aux_loss_coef: NonNegative = later(0.01)
    """Of the balance loss, which is measured within each sequence."""
    router_z_loss_coef: NonNegative = later(0.001)
    """Of the mean square of the log-sum-exp of the router's logits (Zoph et al. 2022)."""

    @model_validator(mode="after")
    def _has_experts_to_choose(self) -> Self:
        if 1 < self.num_experts < self.num_experts_per_tok:
            raise ValueError(f"num_experts_per_tok is {self.num_experts_per_tok}, of only {self.num_experts} experts")
        return self

    @property
    def experts(self) -> int:
        return self.num_experts

    def _experts(self, matrices: Initializer, width: int, expert_size: int) -> "nnx.Module":
        from cs_scaling.models.experts import Experts

        sizes, coefficients = (self.experts, width, expert_size), (self.router_aux_loss_coef, self.router_z_loss_coef)
        return Experts(matrices, sizes, self.num_experts_per_tok, self.norm_topk_prob, *coefficients)
