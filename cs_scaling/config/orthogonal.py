"""Muon and ANVIL, which orthogonalise the updates of hidden matrices and leave the other parameters to Adam.

Their ids do not see that Adam's `numerics`, so whoever raises `AdamWConfig`'s must raise theirs too.
"""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, TypeAdapter, model_validator

from cs_scaling.config.base import BelowOne, Count, Fraction, NonNegative, Positive, Whole, later, omit
from cs_scaling.config.elementwise import AdamWConfig
from cs_scaling.config.optimizer_base import Clock, Infos, Optimizer, Values, register_optimizer
from cs_scaling.config.partitioned import Part, Partitioned, at_peak
from cs_scaling.config.schedules import Array, ScheduleConfig, WarmupCosineDecay, fraction_or_steps
from cs_scaling.config.stages import MomentumRamp

if TYPE_CHECKING:
    import optax

_BETA = TypeAdapter(BelowOne)


def _read_momentum(value: object) -> object:
    """Choose the union's member here, so that a mistake gets one message and not one for each member."""
    if isinstance(value, dict | MomentumRamp):
        return MomentumRamp.model_validate(value)
    return _BETA.validate_python(value)


Momentum = Annotated[BelowOne | MomentumRamp, BeforeValidator(_read_momentum)]


class _MuonRule(Optimizer):
    """Muon on every parameter that it is given."""

    momentum: Momentum = 0.95
    """The memory of the mean gradient: a number or a ramp."""
    nesterov: bool = True
    """Whether the mean looks one step ahead; as in optax, this holds for the Adam part too."""
    ns_steps: Count = 5
    """How many Newton-Schulz iterations orthogonalise an update."""
    weight_decay: NonNegative = 0.0
    """A step takes this times the rate off the hidden matrices."""
    orthogonalization: Literal["newton_schulz", "zolotarev"] = later("newton_schulz")
    """`zolotarev` replaces the iterations by one rational step, which is faster on a CPU."""

    momentum_field: ClassVar[str] = "momentum"
    follows_scaling: ClassVar[bool] = True  # an orthogonal update's size does not depend on the width

    @model_validator(mode="after")
    def _has_iterations(self) -> Self:
        if self.orthogonalization == "zolotarev" and self.ns_steps != _MuonRule.model_fields["ns_steps"].default:
            raise ValueError("zolotarev does not iterate; remove ns_steps, or orthogonalization")
        return self

    def state_arrays(self, infos: Infos) -> dict[str, int]:
        return dict.fromkeys(infos, 1)

    def transform(self, values: Values, infos: Infos) -> "optax.GradientTransformation":
        from cs_scaling.optim.muon import muon
        from cs_scaling.optim.newton_schulz import newton_schulz
        from cs_scaling.optim.wrappers import on_matrices
        from cs_scaling.optim.zolotarev import zolotarev

        lr, momentum, weight_decay = values["lr"], values["momentum"], values["weight_decay"]
        of_wide = zolotarev if self.orthogonalization == "zolotarev" else partial(newton_schulz, steps=self.ns_steps)
        return on_matrices(muon(lr, momentum, weight_decay, of_wide, infos, nesterov=self.nesterov), infos)


class _AnvilRule(Optimizer):
    """ANVIL on every parameter that it is given."""

    momentum: Momentum = 0.93
    """The weight of the rails against the new gradient, and the fast rail's memory until the blend."""
    blend_frac: Fraction | None = 0.4305
    """When the slow rail joins in, as a fraction of the run; the default is step 514 of the record's 1,194."""
    blend_step: Whole | None = None
    """The same as a step, in place of `blend_frac`."""
    fast_beta: BelowOne = 0.85
    """The fast rail's memory from the blend on."""
    slow_beta: BelowOne = 0.98
    """The slow rail's memory."""
    fast_weight: Fraction = 0.4385
    """The fast rail's share from the blend on."""
    lane_beta: BelowOne = 0.9
    """The memory of the lanes' energies."""
    weight_decay: NonNegative = 2.25
    """A step takes this times the rate squared off the entries that the slow rail pushes towards zero."""
    mlp_output_lr_mul: NonNegative = 2.0
    """Multiplies the step of each MLP's output projection."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The precision of the orthogonalisation."""

    momentum_field: ClassVar[str] = "momentum"
    follows_scaling: ClassVar[bool] = True
    host_only: ClassVar[tuple[str, ...]] = ("blend_frac", "blend_step")
    _rivals: ClassVar = (("blend_frac", "blend_step"),)

    @model_validator(mode="before")
    @classmethod
    def _one_blend(cls, given: Any) -> Any:
        return fraction_or_steps(given, "blend_frac", "blend_step")

    def blend_start(self, n_steps: int) -> int:
        """The first step on which the slow rail counts."""
        if self.blend_step is not None:
            return self.blend_step
        return n_steps if self.blend_frac is None else int(n_steps * self.blend_frac)

    def hyperparameters(self, clock: Clock) -> dict[str, Array]:
        values = super().hyperparameters(clock)
        blended = clock.step >= self.blend_start(clock.n_steps)
        return values | {
            "fast_beta": clock.xp.where(blended, self.fast_beta, values["momentum"]),
            "fast_weight": clock.xp.where(blended, self.fast_weight, 1.0),
        }

    def _run_time_fields(self) -> dict[str, float | MomentumRamp]:
        return {name: value for name, value in super()._run_time_fields().items() if name != "blend_frac"}

    def transform(self, values: Values, infos: Infos) -> "optax.GradientTransformation":
        from cs_scaling.optim.anvil import Settings, anvil
        from cs_scaling.optim.wrappers import on_matrices

        settings = Settings(*(values[name] for name in Settings._fields))
        return on_matrices(anvil(settings, infos, self.dtype), infos)


def _rule_of(config: Optimizer, rule: type[Optimizer]) -> Optimizer:
    """The part of `config` that treats the hidden matrices."""
    fields: dict[str, Any] = {name: getattr(config, name) for name in rule.model_fields}
    fields["grad_clip_norm"] = None
    return rule.model_construct(**fields)


def _adam(config: Optimizer, peak_value: float, **fields: Any) -> AdamWConfig:
    """An AdamW that follows the shape of `config`'s schedule."""
    schedule = at_peak(config.lr_scheduler, peak_value)
    return AdamWConfig.model_construct(lr_scheduler=schedule, grad_clip_norm=None, eps_root=0.0, **fields)


@register_optimizer
class MuonConfig(Partitioned, _MuonRule):
    """`optax.contrib.muon`: orthogonalised momentum on hidden matrices, AdamW on the rest (Jordan et al. 2024)."""

    kind: Literal["muon"] = "muon"
    lr_scheduler: ScheduleConfig = WarmupCosineDecay(peak_value=0.02)
    """The learning rate of the hidden matrices."""
    adam_peak_value: NonNegative = 3e-3
    """The peak rate of the other parameters, which follow the same shape."""
    adam_beta1: BelowOne = 0.9
    """AdamW's beta1."""
    adam_beta2: BelowOne = 0.95
    """AdamW's beta2."""
    adam_eps: Positive = 1e-8
    """AdamW's eps."""
    adam_weight_decay: NonNegative = 0.0
    """AdamW's weight decay."""

    def parts(self) -> list[Part]:
        adam = _adam(
            self,
            self.adam_peak_value,
            beta1=self.adam_beta1,
            beta2=self.adam_beta2,
            eps=self.adam_eps,
            weight_decay=self.adam_weight_decay,
            nesterov=self.nesterov,
        )
        return [Part("muon", _rule_of(self, _MuonRule), ("hidden",)), Part("adam", adam, follows_ramp=False)]


@register_optimizer
class AnvilConfig(Partitioned, _AnvilRule):
    """The modded-nanogpt speedrun's optimizer: ANVIL on hidden matrices, Adam on the rest, at the record's values."""

    kind: Literal["anvil"] = "anvil"
    lr_scheduler: ScheduleConfig = WarmupCosineDecay(peak_value=0.023)
    """The learning rate of the hidden matrices."""
    adam_peak_value: NonNegative = 0.008
    """The peak rate of embedding, head and routers, which follow the same shape."""
    adam_beta1: BelowOne = 0.5
    """Adam's beta1 for embedding and head."""
    adam_beta2: BelowOne = 0.95
    """Adam's beta2 for embedding and head."""
    adam_eps: Positive = 1e-10
    """Adam's eps."""
    adam_weight_decay: NonNegative = 0.75
    """A step takes this times the rate squared off the entries of embedding and head that it moves towards zero."""
    scalar_lr_mul: NonNegative = 5.0
    """The rate of norms and biases, as a multiple of `adam_peak_value`. They do not decay."""
    scalar_beta1: BelowOne = 0.9
    """Adam's beta1 for norms and biases."""
    scalar_beta2: BelowOne = 0.99
    """Adam's beta2 for norms and biases."""
    update_every: Count = 2
    """Adam updates on the last of each so many steps, with the sum of their gradients."""

    def parts(self) -> list[Part]:
        both: dict[str, Any] = {"eps": self.adam_eps, "update_every": self.update_every}
        tables = _adam(
            self,
            self.adam_peak_value,
            beta1=self.adam_beta1,
            beta2=self.adam_beta2,
            weight_decay=self.adam_weight_decay,
            decay_mode="squared",
            cautious_decay=True,
            **both,
        )
        scalar_peak = self.adam_peak_value * self.scalar_lr_mul
        scalars = _adam(self, scalar_peak, beta1=self.scalar_beta1, beta2=self.scalar_beta2, weight_decay=0.0, **both)
        return [
            Part("anvil", _rule_of(self, _AnvilRule), ("hidden",)),
            Part("adam", tables, ("embedding", "head", "router"), follows_ramp=False),
            Part("scalars", scalars, ("norm", "bias"), follows_ramp=False),
        ]

    def meaning_at(self, n_steps: int) -> dict[str, Any]:
        blend_step = min(self.blend_start(n_steps), n_steps)
        return omit(super().meaning_at(n_steps), "blend_frac") | {"blend_step": blend_step}

    def steady_steps(self, n_steps: int) -> int:
        steady = super().steady_steps(n_steps)
        return min(steady, self.blend_start(n_steps)) if self.blend_frac else steady

    def sharing_obstacle(self) -> str | None:
        obstacle = super().sharing_obstacle()
        if obstacle is None and self.blend_frac not in (None, 0, 1):
            return "Runs part at blend_frac of the shorter one; with blend_step they would share until the cooldown."
        return obstacle
