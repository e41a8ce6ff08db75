"""How to run a sweep. Nothing here is part of a run's id."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, ValidationError, WrapValidator, field_validator, model_validator
from pydantic_core.core_schema import ValidatorFunctionWrapHandler

from cs_scaling.config.base import UNLESS_SET, Config, Count, Positive, Text, Whole, later
from cs_scaling.config.devices import DEVICES, Platform, device_named


def _one_error(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    try:
        return validate(value)
    except ValidationError as error:
        wanted = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise ValueError(f"{wanted}, or 'auto'") from None


Auto = Literal["auto"]
OR_AUTO = WrapValidator(_one_error)


class MeshConfig(Config):
    """How one run's devices divide its work."""

    data: Count = 1
    """Splits the batch."""
    fsdp: Count = 1
    """Splits the batch, the weights and the optimizer's state."""
    tensor: Count = 1
    """Splits heads and the MLP's width."""
    expert: Count = later(1)
    """Splits the batch, and each layer's experts."""

    @property
    def size(self) -> int:
        return self.batch_shards * self.tensor

    @property
    def batch_shards(self) -> int:
        return self.data * self.fsdp * self.expert


class KeepConfig(Config):
    """What stays on disk once nothing in the sweep needs it."""

    weights: Literal["all", "largest", "none"] = "all"
    """Final weights, for export and for new validation sets. `largest` keeps those of the costliest run."""
    trunks: Literal["all", "last", "none"] = "all"
    """Trunks' fork points, for budgets added later. `last` keeps each trunk's furthest."""
    steps: Annotated[tuple[Count, ...], UNLESS_SET] = ()
    """Steps after which every run keeps a checkpoint, to export or to continue from."""


def _one_line(text: str) -> str:
    if not text.isprintable() or "\\" in text:
        raise ValueError(f"{text!r} cannot stand in a job script; remove its line breaks and backslashes")
    return text


_OWN_OPTIONS = {
    "array", "chdir", "cpus-per-task", "error", "hold", "job-name", "no-requeue", "nodes", "ntasks", "ntasks-per-node",
    "output", "signal", "time", "wait", "wrap",
}  # fmt: skip


def _sbatch_option(text: str) -> str:
    if not (found := re.fullmatch(r"--([a-z][a-z-]*)(=.+)?", text)):
        raise ValueError(f"{text!r} is not a long option of sbatch; write it as --name or --name=value")
    if found[1] in _OWN_OPTIONS:
        raise ValueError(f"--{found[1]} is set by the sweep, from the other fields of execution; remove it")
    return text


Line = Annotated[Text, AfterValidator(_one_line)]


class SlurmConfig(Config):
    """What each job asks Slurm for. Whatever is left out is the cluster's default."""

    partition: Line | None = None
    account: Line | None = None
    qos: Line | None = None
    constraint: Line | None = None
    minutes: Count = 240
    """The time limit. A job saves before it ends and is queued again, so runs may be longer."""
    devices_per_node: Count = 8
    """A run with more devices spans several nodes."""
    gpu_type: Line | None = None
    """Slurm's name for the GPUs, as in `--gres=gpu:h100:8`."""
    cpus_per_device: Count | None = None
    """By default 4 for an accelerator. On a CPU a device is a core."""
    memory_gb_per_device: Positive | None = None
    """Of the host's memory."""
    options: tuple[Annotated[Line, AfterValidator(_sbatch_option)], ...] = ()
    """Any other options of sbatch, such as `--exclusive` or `--mail-type=FAIL`."""
    setup: tuple[Text, ...] = ()
    """Shell commands that each job runs first, such as `export NCCL_DEBUG=WARN`."""

    @field_validator("minutes")
    @classmethod
    def _time_to_work(cls, minutes: int) -> int:
        if minutes < 3:
            raise ValueError("a job needs at least 3 minutes, since Slurm's notice of the end may come a minute early")
        if minutes > 365 * 24 * 60:
            raise ValueError(f"{minutes:,} minutes is over a year; write a plain number, since m stands for million")
        return minutes


class WandbConfig(Config):
    """Where in Weights & Biases the runs go. Its own WANDB_ variables give the key, the mode and the rest."""

    project: Text = "cs-scaling"
    entity: Text | None = None


class ExecutionConfig(Config):
    executor: Literal["local", "slurm"] = "local"
    workers: Annotated[Whole | Auto, OR_AUTO] = "auto"
    """How many run at once: by default one per core or accelerator, or 32 Slurm jobs of each size.
    0 runs in the calling process."""
    share: bool = True
    """Whether runs that differ only in length train their common steps once."""
    platform: Platform | None = None
    """By default, the best one present."""
    device: Text | None = None
    """Plan for this device, such as H100, instead of those present."""
    devices_per_run: Annotated[Count | Auto, OR_AUTO] = "auto"
    mesh: MeshConfig | None = None
    processes: Count = 1
    """How many processes share each run's devices."""
    distributed: bool = False
    """Whether this command is started on every host of a slice or cluster, to form one worker."""
    micro_batch_size: Annotated[Count | Auto, OR_AUTO] = "auto"
    """The most rows that a device takes at once. Gradients are accumulated, so the batch is unchanged."""
    remat: Annotated[bool | Auto, OR_AUTO] = "auto"
    """Whether to recompute each whole layer in the backward pass. An accelerator always recomputes what is cheap."""
    scan_layers: Annotated[bool | Auto, OR_AUTO] = "auto"
    """Whether to compile one layer and loop over it."""
    attention: Literal["auto", "plain", "cudnn", "splash"] = "auto"
    pack: Annotated[Count | Auto, OR_AUTO] = "auto"
    """The most runs of one shape that train together on one device."""
    steps_per_call: Annotated[Count | Auto, OR_AUTO] = "auto"
    checkpoint_seconds: Annotated[Positive | Auto, OR_AUTO] = "auto"
    """Time between checkpoints: by default 100 times what one takes, from 10 seconds to 15 minutes."""
    lease_seconds: Positive = 120.0
    """How long a worker may be silent before another takes over its run."""
    keep: KeepConfig = KeepConfig()
    slurm: SlurmConfig = SlurmConfig()
    tensorboard: bool = False
    """Whether to write each run's metrics for TensorBoard, in the sweep's folder."""
    wandb: WandbConfig | None = None
    devices: Count | None = later(None)
    """How many devices the whole sweep may use at once. On a CPU, each core is one."""
    stop_off_track: Annotated[bool, UNLESS_SET] = False
    """Whether to stop a run whose loss is clearly above the curve of the grid's `forecast`."""

    @field_validator("device")
    @classmethod
    def _known_device(cls, name: str | None) -> str | None:
        return None if name is None else device_named(name)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.mesh and self.devices_per_run not in ("auto", self.mesh.size):
            raise ValueError(f"the mesh has {self.mesh.size} devices, but devices_per_run is {self.devices_per_run}")
        if self.devices and (each := self.run_devices or self.processes) > self.devices:
            raise ValueError(f"each run takes {each} devices, and devices allows the sweep only {self.devices}")
        if self.device and self.platform not in (None, DEVICES[self.device].platform):
            raise ValueError(f"a {self.device} is not a {self.platform}; remove platform")
        if (self.run_devices or self.processes) % self.processes:
            raise ValueError(f"{self.run_devices} devices do not divide among {self.processes} processes")
        if self.distributed and (self.run_devices is None or self.processes > 1):
            raise ValueError("with distributed, give devices_per_run or mesh for all hosts together, and no processes")
        if self.distributed and not (self.device or self.platform):
            raise ValueError("with distributed, name the hosts' device or platform, which cannot be seen from one host")
        if self.workers == 0 and (self.distributed or self.processes > 1):
            raise ValueError("workers: 0 runs in this one process; remove it to use several")
        if self.executor == "slurm" and (self.distributed or self.workers == 0):
            raise ValueError(
                "Slurm starts the workers, on as many nodes as they need; remove distributed or workers: 0"
            )
        return self

    @property
    def run_devices(self) -> int | None:
        """The devices of each run, unless they are chosen run by run."""
        if self.mesh:
            return self.mesh.size
        return None if self.devices_per_run == "auto" else self.devices_per_run
