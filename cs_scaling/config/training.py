"""The config of one run."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, ValidationInfo, model_validator

from cs_scaling.config.base import UNLESS_SET, Config, Count, Fraction, Unhashed, Whole
from cs_scaling.config.benchmarks import Benchmarks
from cs_scaling.config.data import DataConfig, PythonSource
from cs_scaling.config.init_from import InitFrom, run_alone, with_pretrained_parts
from cs_scaling.config.models import ModelConfig
from cs_scaling.config.optimizers import AdamWConfig, OptimizerConfig
from cs_scaling.config.stages import StagedSchedule
from cs_scaling.config.transformer import TransformerConfig

DEFAULT_SEQ_LEN, DEFAULT_BATCH_SIZE = 128, 16


class DivergenceConfig(Config):
    """A run stops when its loss is not finite, or stays over `factor` times its first for `patience` steps."""

    factor: Annotated[float, Field(gt=1)] = 2.0
    patience: Count = 10


class TrainerConfig(Config):
    """What the trainer needs of any task's config."""

    optimizer: OptimizerConfig = Field(default_factory=AdamWConfig)
    seed: Annotated[Whole, Field(lt=2**32)] = 0
    divergence: DivergenceConfig = DivergenceConfig()
    eval_every_steps: Annotated[Count | None, Unhashed(), UNLESS_SET] = None
    """Score the weights after every so many steps, as well as at the end."""
    eval_every_frac: Annotated[Fraction | None, Field(gt=0), Unhashed(), UNLESS_SET] = None
    """The same, as a share of the run's steps."""

    _rivals: ClassVar[tuple[tuple[str, ...], ...]] = (("eval_every_steps", "eval_every_frac"),)

    @model_validator(mode="after")
    def _has_one_interval(self) -> Self:
        if self.eval_every_steps and self.eval_every_frac:
            raise ValueError("eval_every_steps and eval_every_frac each say when to score; remove one")
        return self

    def eval_interval(self, steps: int) -> int:
        """The steps between scores in a run of this length, or 0 if it is scored only at its end."""
        return max(1, round(self.eval_every_frac * steps)) if self.eval_every_frac else self.eval_every_steps or 0


class TrainingConfig(TrainerConfig):
    """One run of a language model."""

    model: ModelConfig = TransformerConfig()
    data: DataConfig = Field(default_factory=PythonSource)
    seq_len: Count | None = None
    """By default 128."""
    batch_size: Count | None = None
    """Sequences per step, over all devices. By default 16."""
    batch_tokens: Count | None = None
    """The batch in tokens, in place of `batch_size`."""
    tokens: Count | None = None
    """The run's length, rounded up to whole steps."""
    steps: Count | None = None
    """The run's length in optimizer updates, in place of `tokens`."""
    stages: StagedSchedule | None = None
    """A stage table, in place of all five above."""
    mask_documents: bool = False
    """Whether attention stops at the boundaries between documents."""
    eval_tokens: Count = 65_536
    """How many tokens of each validation set are scored."""
    benchmarks: Annotated[Benchmarks, Unhashed(), UNLESS_SET] = ()
    """By name, JSON Lines files to be scored on, or mappings with `path` and `shots`. They are no part of the id."""
    init_from: Annotated[InitFrom | None, BeforeValidator(run_alone), Unhashed(), UNLESS_SET] = None
    """The run that this one continues. Which run that is enters the id, and where it lies does not."""

    _rivals: ClassVar = (("tokens", "steps"), ("batch_size", "batch_tokens"), ("eval_every_steps", "eval_every_frac"))

    @model_validator(mode="before")
    @classmethod
    def _with_pretrained_parts(cls, given: Any, info: ValidationInfo) -> Any:
        is_continued = isinstance(given, Mapping) and given.get("init_from")
        return with_pretrained_parts(given, info.context) if is_continued else given

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        given = [name for name in ("tokens", "steps", "stages") if getattr(self, name) is not None]
        if not given:
            raise ValueError("give the run's length as tokens, steps or stages")
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} each set the run's length; remove one, or set it to null")
        return self

    @model_validator(mode="after")
    def _has_one_batch(self) -> Self:
        given = [name for name in ("seq_len", "batch_size", "batch_tokens") if getattr(self, name) is not None]
        if self.stages and given:
            raise ValueError(f"stages sets the batch and the sequence length; remove {' and '.join(given)}")
        if self.batch_size and self.batch_tokens:
            raise ValueError("batch_size and batch_tokens each set the batch; remove one, or set it to null")
        if self.batch_tokens and (spare := self.batch_tokens % self.row_tokens):
            below = self.batch_tokens - spare
            near = " or ".join(str(size) for size in (below, below + self.row_tokens) if size)
            raise ValueError(
                f"batch_tokens {self.batch_tokens} is no multiple of seq_len {self.row_tokens}; try {near}"
            )
        return self

    @model_validator(mode="after")
    def _fits_its_parts(self) -> Self:
        if self.stages:
            # The table's multiplier already decays the rate, so an unset schedule must not decay it again.
            self.__dict__["optimizer"] = self.optimizer.with_constant_default()
        self.model.check(self.stages, self.optimizer)
        self.optimizer.check(self.total_optimizer_steps)
        return self

    @property
    def row_tokens(self) -> int:
        """The sequence length; with stages, the longest."""
        return max(stage.seq_len for stage in self.stages.stages) if self.stages else self.seq_len or DEFAULT_SEQ_LEN

    @property
    def step_tokens(self) -> int:
        """The tokens of a step; with stages, of the largest."""
        if self.stages:
            return max(stage.batch_tokens for stage in self.stages.stages)
        return self.batch_tokens or (self.batch_size or DEFAULT_BATCH_SIZE) * self.row_tokens

    @property
    def total_optimizer_steps(self) -> int:
        if self.stages:
            return self.stages.total_steps
        return self.steps or -(-(self.tokens or 0) // self.step_tokens)

    @property
    def unties(self) -> bool:
        """Whether any step is taken after the stage table has untied the embedding from the head."""
        last_tied = self.stages.untie_step if self.stages else None
        return last_tied is not None and last_tied + 1 < self.total_optimizer_steps

    @property
    def predicts_prefixes(self) -> bool:
        return self.stages is not None and any(any(stage.prefix_weights) for stage in self.stages.stages)

    @property
    def total_tokens(self) -> int:
        return self.stages.total_tokens if self.stages else self.total_optimizer_steps * self.step_tokens
