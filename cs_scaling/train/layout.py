"""How a run is laid out on devices: their number and mesh, micro-batches, packing. Arithmetic only, without JAX."""

import math
from dataclasses import dataclass, replace

from cs_scaling.config.devices import Hardware
from cs_scaling.config.execution import ExecutionConfig, MeshConfig
from cs_scaling.train.memory import STATE_BYTES, MemoryEstimate
from cs_scaling.train.task import Phase, TaskSpec

HEADROOM = 0.75
"""The share of a device's memory that estimates may fill."""
CPU_CACHE_BYTES = 3e6
LEAST_FLOPS_PER_CORE, MOST_FLOPS_PER_CORE = 3e7, 2e11
"""Of a step that cores share. With less they would mostly wait for each other, and with more one might fall behind by
the 40 seconds after which XLA ends the process."""
TARGET_RUN_SECONDS = 3600
TARGET_CALL_SECONDS = 0.5
MAX_STEPS_PER_CALL = 256
MAX_INPUT_BYTES = 32e6
"""Of one call on each device, unless a single step needs more."""
FULL_DEVICE_BYTES = 24e9
"""Activations per step from which an accelerator is taken to be busy; smaller runs are packed up to it."""
MAX_PACK = 32
MAX_ROWS = 1_000_000
SCAN_FROM_LAYERS = 9


@dataclass(frozen=True)
class BatchLayout:
    """The shape of one compiled call's input: `steps` steps, each accumulating `micro_batches` of `rows` rows."""

    steps: int
    micro_batches: int
    rows: int


@dataclass(frozen=True)
class Layout:
    mesh: MeshConfig
    batch_layouts: tuple[BatchLayout, ...]
    """One for each phase."""
    remat: bool
    scan: bool
    pack: int
    memory_bytes: float

    def describe(self) -> str:
        rows = max(each.rows for each in self.batch_layouts) // self.mesh.batch_shards
        return f"micro_batch_size: {rows}" + (" and remat: true" if self.remat else "")


def choose_layout(
    spec: TaskSpec,
    execution: ExecutionConfig,
    hardware: Hardware,
    devices: int | None = None,
    runs: int = 1,
    moments: float = 2.0,
) -> Layout:
    """Settle everything that `execution` leaves at auto. The batch is never changed.

    A worker gives the `devices` and the number of packed `runs` that it has in hand. The optimizer keeps `moments`
    numbers for each weight.
    """
    if (rows := max(phase.rows for phase in spec.phases)) > MAX_ROWS:
        raise ValueError(f"a batch of {rows:,} rows is over the limit of {MAX_ROWS:,}; is it a number of tokens?")
    memory = MemoryEstimate(spec, hardware.platform, moments)
    devices = devices or execution.run_devices or _choose_devices(memory, execution, hardware)
    mesh = execution.mesh or _choose_mesh(spec, hardware, devices)
    _check_divides(spec, mesh)
    state, widest = memory.state(mesh), max(memory.row(phase, mesh, remat=False) for phase in spec.phases)
    remat = state + widest > HEADROOM * hardware.memory_bytes if execution.remat == "auto" else execution.remat
    pack = max(runs, _choose_pack(spec, execution, hardware) if devices == 1 and spec.packs else 1)

    room = HEADROOM * hardware.memory_bytes / pack - state
    if hardware.platform == "cpu":  # small enough for the cache, yet large enough to repay gradient accumulation
        padded_queues = min(spec.experts, 8)  # which waste less, the more rows there are
        room = min(room, max(CPU_CACHE_BYTES * padded_queues, 24 * spec.weights))
    batch_layouts, peak = [], 0.0
    for phase in spec.phases:
        fits = max(1, int(room / memory.row(phase, mesh, remat)))
        most = fits if execution.micro_batch_size == "auto" else execution.micro_batch_size
        micro_batches, rows = _split(math.ceil(phase.rows / mesh.batch_shards), most)
        steps = _steps_per_call(phase, execution, hardware, pack / devices)
        batch_layouts.append(BatchLayout(steps, micro_batches, rows * mesh.batch_shards))
        peak = max(peak, memory.peak(phase, mesh, remat, micro_batches, rows))
    scan = spec.layers >= SCAN_FROM_LAYERS if execution.scan_layers == "auto" else execution.scan_layers
    return Layout(mesh, tuple(batch_layouts), remat, scan, pack, pack * peak)


def tightened(layout: Layout, spec: TaskSpec, execution: ExecutionConfig) -> Layout:
    """The next to try after running out of memory: micro-batches of half the rows or, from one row, recomputed layers.

    It is the same layout once nothing is left to give.
    """
    shards, halved = layout.mesh.batch_shards, []
    for phase, each in zip(spec.phases, layout.batch_layouts, strict=True):
        micro_batches, rows = _split(math.ceil(phase.rows / shards), max(1, each.rows // shards // 2))
        halved.append(BatchLayout(each.steps, micro_batches, rows * shards))
    if tuple(halved) != layout.batch_layouts:
        return replace(layout, batch_layouts=tuple(halved))
    return replace(layout, remat=execution.remat is not False)


def spread_over_cores(spec: TaskSpec, execution: ExecutionConfig, hardware: Hardware, cores: int) -> int | None:
    """How many of a worker's cores take a share of the batch each, as devices of their own; None for the usual layout.

    XLA's threads divide single operations, which in a small model are too short to repay it.
    """
    left_open = execution.run_devices is None and execution.processes == 1 and execution.pack in ("auto", 1)
    row_fits = all(phase.row_bytes < HEADROOM * hardware.memory_bytes for phase in spec.phases)
    if not (hardware.platform == "cpu" and left_open and row_fits and _is_small(spec, hardware)):
        return None

    def suits(devices: int) -> bool:
        shares = [phase.step_flops / devices for phase in spec.phases]
        in_range = min(shares) >= LEAST_FLOPS_PER_CORE and max(shares) <= MOST_FLOPS_PER_CORE
        return in_range and _batches_divide(spec, devices)

    return next(filter(suits, range(cores, 1, -1)), None)


def _batches_divide(spec: TaskSpec, devices: int) -> bool:
    return all(phase.rows >= devices and (spec.pads_rows or phase.rows % devices == 0) for phase in spec.phases)


def _is_small(spec: TaskSpec, hardware: Hardware) -> bool:
    return STATE_BYTES * spec.weights < 0.1 * hardware.memory_bytes


def _choose_devices(memory: MemoryEstimate, execution: ExecutionConfig, hardware: Hardware) -> int:
    """Double the devices while the run does not fit them, or would take long, and its batch still divides."""
    spec, devices = memory.spec, execution.processes
    while hardware.platform != "cpu" and 2 * devices <= hardware.count:
        mesh = MeshConfig.model_construct(fsdp=devices)
        least = memory.state(mesh) + max(memory.row(phase, mesh, remat=True) for phase in spec.phases)
        too_large = least > HEADROOM * hardware.memory_bytes
        slow = spec.flops / (devices * hardware.expected_flops) > TARGET_RUN_SECONDS
        if not ((too_large or slow) and _batches_divide(spec, 2 * devices)):
            break
        devices *= 2
    return devices


def _choose_mesh(spec: TaskSpec, hardware: Hardware, devices: int) -> MeshConfig:
    """Data parallelism for a small model, and FSDP for a large one."""
    return MeshConfig(data=devices) if _is_small(spec, hardware) else MeshConfig(fsdp=devices)


def _choose_pack(spec: TaskSpec, execution: ExecutionConfig, hardware: Hardware) -> int:
    if execution.pack != "auto":
        return execution.pack
    if hardware.platform == "cpu":
        return 1
    one = STATE_BYTES * spec.weights + max(phase.rows * phase.row_bytes for phase in spec.phases)
    return max(1, min(MAX_PACK, int(min(FULL_DEVICE_BYTES, HEADROOM * hardware.memory_bytes) / one)))


def _check_divides(spec: TaskSpec, mesh: MeshConfig) -> None:
    for axis, ways, parts in (("tensor", mesh.tensor, spec.tensor_shards), ("expert", mesh.expert, spec.experts)):
        if parts % ways:
            working = ", ".join(str(n) for n in range(1, parts + 1) if parts % n == 0)
            raise ValueError(f"this model cannot be split {ways} ways on the mesh's {axis} axis; use {working}")
    for phase in spec.phases if not spec.pads_rows else ():
        if spare := phase.rows % mesh.batch_shards:
            near = " or ".join(str(n) for n in (phase.rows - spare, phase.rows - spare + mesh.batch_shards) if n)
            raise ValueError(
                f"a batch of {phase.rows} does not divide among {mesh.batch_shards} devices; "
                f"use a batch_size of {near}, or {math.gcd(phase.rows, mesh.batch_shards)} devices"
            )


def _split(rows: int, most: int) -> tuple[int, int]:
    """How many micro-batches, and the rows of each. An even split is best; failing that, the last is padded."""
    fewest = math.ceil(rows / most)
    count = next((n for n in range(fewest, 2 * fewest + 1) if rows % n == 0), fewest)
    return count, math.ceil(rows / count)


def _steps_per_call(phase: Phase, execution: ExecutionConfig, hardware: Hardware, runs_per_device: float) -> int:
    if execution.steps_per_call != "auto":
        return execution.steps_per_call
    seconds = runs_per_device * phase.step_flops / hardware.expected_flops
    fits = MAX_INPUT_BYTES / max(1.0, runs_per_device * phase.rows * phase.input_bytes)
    return max(1, int(min(MAX_STEPS_PER_CALL, TARGET_CALL_SECONDS / seconds, fits)))
