"""The seam between the trainer and a task: a `TaskSpec` for planning without JAX, and a `Task` for training."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cs_scaling.config.stages import StagedSchedule
from cs_scaling.models.activations import Activations
from cs_scaling.optim.param_info import ParamInfo
from cs_scaling.runner import Columns

if TYPE_CHECKING:
    import numpy as np
    from jax import Array

    from cs_scaling.store.parents import Parent

Arrays = dict[str, "Array"]
HostArrays = dict[str, "np.ndarray"]
Predict = Callable[[HostArrays], HostArrays]
"""The task's `predict` with the weights bound. It takes any number of rows, and batches and shards them itself."""
Evaluator = Callable[[Predict, Path | None], Columns]
"""Scores weights through `predict`, and may write files in the folder, if it is given one.

Every process of a run calls it, so each must make the same calls to `predict`.
"""
ReadWeights = Callable[[str, tuple[int, ...], tuple[slice, ...]], "np.ndarray"]
"""Gives a part of the parameter that has this path and shape."""

CARD = "card.json"


@dataclass(frozen=True)
class Phase:
    """Steps `start` to `stop`, whose batches have one shape."""

    start: int
    stop: int
    rows: int
    step_tokens: float
    """What the laws count as D, per step."""
    step_flops: float
    row_bytes: float
    """An estimate of the activations that one row keeps for the backward pass."""
    shape: Hashable = None
    """Whatever else makes the loss need a compilation of its own."""
    input_bytes: float = 0.0
    """The size of one row of a batch, where it is large enough to limit the steps in one call."""
    activations: Activations | None = None
    """On an accelerator, a closer account than `row_bytes`, if the model follows `Kernels.selective_remat`."""


@dataclass(frozen=True)
class Start:
    """The weights that a continued run starts from."""

    parent: Parent
    keeps_optimizer: bool


@dataclass(frozen=True)
class TaskSpec:
    """A run as the planner sees it."""

    meaning: str
    """A digest of all that decides the run but its optimizer, seed, stop on divergence and length."""
    score_key: str
    phases: tuple[Phase, ...]
    weights: int
    """How many numbers the trainer holds."""
    infos: Mapping[str, ParamInfo]
    """Each parameter's role and sharding, keyed like the parameters."""
    layers: int = 1
    """How many like layers there are to loop over and to recompute."""
    tensor_shards: int = 1
    """The mesh's tensor axis must divide this."""
    pads_rows: bool = False
    """Whether batches that do not divide among devices are padded, rather than refused."""
    packs: bool = True
    """Whether the loss works under `vmap`."""
    stages: StagedSchedule | None = None
    copies: Mapping[int, tuple[str, str]] = field(default_factory=dict)
    """Before these steps, the first parameter and its optimizer state are copied onto the second."""
    columns: Columns = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    program: str | None = None
    """A digest of all that `init`, `loss`, `predict` and the phases but for their length depend on, if that is less
    than `meaning`. Runs on different data can then share a compilation."""
    table_weights: int = 0
    """How many of the weights are in the head, and so in the embedding. FSDP gathers these whole."""
    inputs: dict[str, str] = field(default_factory=dict)
    """As in `RunInfo`."""
    start: Start | None = None
    first_token: int = 0
    """Where in the order of the data the run begins."""
    read_weights: ReadWeights | None = None
    """For a run that starts from weights that another trainer made."""
    experts: int = 1
    """The mesh's expert axis must divide this."""
    expert_weights: int = 0
    """How many of the weights that axis splits."""

    @property
    def steps(self) -> int:
        return self.phases[-1].stop

    @property
    def flops(self) -> float:
        return sum((phase.stop - phase.start) * phase.step_flops for phase in self.phases)


class Task(ABC):
    """The model, data and loss of one run.

    `init`, `loss` and `predict` are compiled once for all runs whose task specs have one `meaning`, or one
    `program`, so they must depend on nothing else. A batch is a dict of arrays with a row on each first axis.
    """

    precision: str | None = "highest"
    """Of float32 matrix products. Left to themselves, GPUs and TPUs would round them, each in its own way."""

    @abstractmethod
    def init(self, key: Array) -> Arrays:
        """New parameters."""

    @abstractmethod
    def batches(self, phase: Phase, steps: np.ndarray, rows: np.ndarray) -> HostArrays:
        """The given rows of the given steps' batches, shaped (steps, rows, ...).

        They depend on the seed and the step alone. A row past the batch's end is padding, and must add no loss.
        """

    @abstractmethod
    def loss(self, params: Arrays, batch: Arrays, values: Arrays, phase: Phase) -> tuple[Array, Array]:
        """These rows' share of the step's objective, and of the loss to log: summed over all rows, each is a mean.

        Of the phase it may use `shape` and `step_tokens`.
        """

    @abstractmethod
    def predict(self, params: Arrays, batch: Arrays) -> Arrays:
        """What the evaluators need to know about each row."""

    @abstractmethod
    def score(self, predict: Predict, outputs: Path | None) -> Columns:
        """The task's main `Evaluator`, which gives the column `loss` among others."""

    def evaluators(self) -> Sequence[Evaluator]:
        """Each gives columns of its own. The task spec's `score_key` must cover all that decides them."""
        return [self.score]

    def values(self, steps: np.ndarray) -> HostArrays:
        """Values of the loss that change from step to step."""
        return {}

    def columns(self) -> Columns:
        """How the run was computed, for its row of the table."""
        return {}

    def details(self, losses: np.ndarray) -> dict[str, Any]:
        """JSON to keep with the result, given every step's loss."""
        return {}

    def card(self) -> dict[str, Any]:
        """JSON without which the weights cannot be used. It is kept beside them, as `CARD`."""
        return {}
