"""The sections of a grid file that say what study is wanted: a target, a design, rules, tuning, a forecast to test."""

from abc import abstractmethod
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from cs_scaling.config.base import UNLESS_SET, Config, Count, Number, Positive, Text, later
from cs_scaling.config.devices import parse_budget
from cs_scaling.config.kinds import Kinds
from cs_scaling.io.units import parse_number


def _one_or_many(value: object) -> object:
    if isinstance(value, list | tuple) and not value:
        raise ValueError("expected at least one value")
    return value if isinstance(value, list | tuple) else (value,)


def _read_amount(value: object) -> object:
    return float(parse_number(value)) if isinstance(value, str) else value


def _read_share(value: object) -> object:
    return float(parse_number(value[:-1])) / 100 if isinstance(value, str) and value.endswith("%") else value


Amount = Annotated[Positive, Field(le=1e30), BeforeValidator(_read_amount)]
"""A positive number, which may have a suffix as a count may."""
Size = Annotated[Count, Field(le=10**13)]
LargeCount = Annotated[Count, Field(le=10**30)]
"""Of FLOPs or tokens."""
Ratio = Annotated[Number, Field(ge=1e-3, le=1e7)]
Spacing = Annotated[Number, Field(ge=1.1, le=10)]
Budget = Annotated[Positive, Field(le=1e30), BeforeValidator(parse_budget, json_schema_input_type=float | str)]
Share = Annotated[Positive, Field(lt=1), BeforeValidator(_read_share, json_schema_input_type=float | str)]
ONE_OR_MANY = BeforeValidator(_one_or_many)
RecipeName = Literal["muon_wsd"]


class Target(Config):
    """The big run that a sweep's answer is about."""

    budget: Budget
    """In FLOPs, or as time on a device: "2000 H100-hours"."""
    days: Positive | None = None
    """How long it may take. It then gets the fewest devices that finish in time, and otherwise all."""
    inference_tokens: LargeCount | None = None
    """How many tokens the model will serve. The budget pays for those too, which favours a smaller size."""
    max_params: Size | None = None
    max_params_total: Annotated[Size | None, UNLESS_SET] = None
    """The same, with every expert counted."""
    margin: Annotated[Share | None, UNLESS_SET] = None
    """Runs are added until the forecast's 90% range is within this share of the loss, as 0.03 or 3%."""
    spend: Annotated[Budget | None, UNLESS_SET] = None
    """With `margin`: the most that the whole study may cost."""

    @model_validator(mode="after")
    def _knows_when_to_stop(self) -> Self:
        if (self.margin is None) != (self.spend is None):
            raise ValueError("margin and spend go together: runs are added until the study reaches either")
        return self

    @property
    def limits(self) -> dict[str, Any]:
        """As arguments of `forecast`."""
        return self.model_dump(include={"inference_tokens", "max_params", "max_params_total"}, exclude_none=True)


class Design(Config):
    """Chooses each run's size and length."""

    seeds: Count = 1
    """How many seeds each run is trained with, counting up from its own."""

    @property
    @abstractmethod
    def n_runs(self) -> int:
        """For each combination of the grid's own axes and variants."""


design_kinds = Kinds(Design, default="ladder")  # type: ignore[type-abstract]
DesignConfig = Annotated[Design, design_kinds]


@design_kinds.register
class LadderDesign(Design):
    """Every size at every number of tokens per parameter."""

    kind: Literal["ladder"] = "ladder"
    params: Annotated[tuple[Size, ...], ONE_OR_MANY]
    """The sizes, as parameter counts."""
    tokens_per_param: Annotated[tuple[Ratio, ...], ONE_OR_MANY] = (10.0, 20.0, 40.0, 80.0)
    """The lengths."""
    tokens: Annotated[tuple[LargeCount, ...], ONE_OR_MANY] | None = None
    """The same lengths for every size, in place of `tokens_per_param`."""
    max_flops: LargeCount | None = None
    """Runs that cost more are left out."""

    @model_validator(mode="after")
    def _has_one_kind_of_length(self) -> Self:
        if self.tokens and self.tokens_per_param != type(self).model_fields["tokens_per_param"].default:
            raise ValueError("tokens and tokens_per_param each set the lengths; remove one")
        return self

    @property
    def n_runs(self) -> int:
        return len(self.params) * len(self.tokens or self.tokens_per_param) * self.seeds


@design_kinds.register
class IsoFlopDesign(Design):
    """At each budget, sizes around a guessed optimum. Budgets draw on one series of sizes, and so share trunks."""

    kind: Literal["isoflop"] = "isoflop"
    budgets: Annotated[tuple[LargeCount, ...], ONE_OR_MANY]
    """The FLOPs of each run."""
    tokens_per_param: Ratio = 20.0
    """A guess at the best ratio, on which each budget's sizes are centred."""
    sizes: Annotated[Count, Field(le=50)] = 5
    """How many sizes each budget gets."""
    factor: Spacing = 1.6
    """Each size over the one before."""

    @property
    def n_runs(self) -> int:
        return len(self.budgets) * self.sizes * self.seeds


def least_mixtures(coefficients: int) -> int:
    """For a mixing law: so many that a backtest which hides a tenth leaves two more than it has coefficients."""
    return -(-(coefficients + 2) * 10 // 9)


@design_kinds.register
class MixtureDesign(Design):
    """The base run on many mixtures of its sources: its own, the uniform one, and others drawn around its own."""

    kind: Literal["mixtures"] = "mixtures"
    mixtures: Annotated[Count, Field(le=10_000)] = 24
    """How many in all. A larger number keeps the earlier ones."""
    ladder: LadderDesign | None = None
    """Runs on the base's own mixture, which forecast the big run. The others take its smallest size's longest run."""

    @model_validator(mode="after")
    def _has_one_number_of_seeds(self) -> Self:
        if self.ladder and self.ladder.seeds != 1:
            raise ValueError("give seeds beside mixtures; the ladder has as many")
        return self

    @property
    def max_flops(self) -> int | None:
        return self.ladder.max_flops if self.ladder else None

    @property
    def n_runs(self) -> int:
        return (self.mixtures + (self.ladder.n_runs - 1 if self.ladder else 0)) * self.seeds


class PowerFactor(Config):
    """The factor (x / at)^power."""

    power: Annotated[Number, Field(ge=-4, le=4)]
    at: LargeCount = 1
    """The size or length at which the factor is 1."""


class ScalingRule(Config):
    """A setting as a power law: value · (N / params.at)^params.power · (D / tokens.at)^tokens.power."""

    value: Amount | None = None
    """By default, what the base, a variant or an axis gives the setting."""
    params: PowerFactor | None = None
    tokens: PowerFactor | None = None
    """A rule in tokens gives each length its own value, so that lengths share no steps."""
    min: Amount | None = None
    max: Amount | None = None

    @model_validator(mode="after")
    def _leaves_room(self) -> Self:
        if self.min and self.max and self.min > self.max:
            raise ValueError(f"min {self.min:g} is above max {self.max:g}; swap them")
        return self

    def apply(self, value: float, params: float, tokens: float) -> float:
        """The setting of a run of this size and length, given its `value` where both factors are 1."""
        for factor, x in ((self.params, params), (self.tokens, tokens)):
            value *= (x / factor.at) ** factor.power if factor else 1
        value = max(value, self.min or value)
        return min(value, self.max or value)


class TuningConfig(Config):
    """Adds runs until each rung's best value has a worse one on either side."""

    axes: Annotated[tuple[Text, ...], ONE_OR_MANY] = ("lr",)
    """`lr`, `batch_size`, or the dotted path of any positive number."""
    factor: Spacing = 2.0
    """Each new value over its neighbour."""
    max_flops: LargeCount
    """The most that the whole sweep may cost, with shared steps counted once."""
    cheapest: Count | None = None
    """Tune only this many rungs, the cheapest, as a check on the values that the others take."""


class ExpectedCurve(Config):
    """A run's loss on the way, as a multiple of its final validation loss."""

    of: Literal["loss", "validation.loss"] = "loss"
    """The training loss, averaged over the last quarter of what has been trained, or the validation loss."""
    fractions: tuple[Annotated[float, Field(gt=0, le=1)], ...]
    """Of the run's tokens."""
    ratios: tuple[Positive, ...]
    margins: tuple[Positive, ...]
    """Half the 90% range of the log of each ratio."""
    band: tuple[Positive, ...] | None = None
    """Half the 90% range of the log of each loss. By default the forecast's range and the ratio's add in squares."""
    lasting: tuple[Annotated[float, Field(ge=0, le=1)], ...] | None = later(None)
    """The share of a gap from the expected loss that lasts. By default, as the two ranges' precisions say."""

    @model_validator(mode="after")
    def _has_whole_points(self) -> Self:
        given = (each for each in (self.ratios, self.margins, self.band, self.lasting) if each is not None)
        if not self.fractions or any(len(each) != len(self.fractions) for each in given):
            raise ValueError("fractions, ratios, margins, band and lasting must be equally long, and not empty")
        if list(self.fractions) != sorted(set(self.fractions)):
            raise ValueError("fractions must rise")
        return self


class RecordedForecast(Config):
    """What was forecast for this grid's run. The report says whether it held."""

    loss: Positive
    low: Positive
    high: Positive
    """With `low`: the 90% range."""
    params: Count | None = None
    tokens: Count | None = None
    """With `params`: the run that was forecast."""
    nearly_as_good: tuple[Count, Count] | None = None
    """The sizes within 0.5% of the best loss at this budget."""
    params_low: Count | None = None
    params_high: Count | None = None
    """With `params_low`: the 90% range of the best size."""
    curves: Annotated[tuple[ExpectedCurve, ...], UNLESS_SET] = ()
    """What the run is watched against while it trains."""

    @model_validator(mode="after")
    def _holds_its_loss(self) -> Self:
        if not self.low <= self.loss <= self.high:
            raise ValueError(f"loss {self.loss:g} must lie between low {self.low:g} and high {self.high:g}")
        return self
