"""The functions of `step.py`, sharded over a (data, fsdp, expert, tensor) mesh and compiled."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jax.stages import Compiled

from cs_scaling.config.execution import MeshConfig
from cs_scaling.config.optimizers import Optimizer
from cs_scaling.models.sharding import BATCH_AXES
from cs_scaling.optim.param_info import ParamInfo
from cs_scaling.train.layout import Layout
from cs_scaling.train.step import Inputs, State, initial_state, many_steps, predict_each, train_step
from cs_scaling.train.task import Arrays, HostArrays, ReadWeights, Task, TaskSpec

AXES = (*BATCH_AXES, "tensor")


class CompiledStep:
    """Serves every run of one shape. A pack of runs trains under `vmap`, with an axis for the run in every array."""

    def __init__(
        self, task: Task, spec: TaskSpec, optimizer: Optimizer, layout: Layout, devices: Sequence[Any] = ()
    ) -> None:
        self.task, self.phases, self.copies = task, spec.phases, spec.copies
        self.chain = partial(optimizer.chain, infos=spec.infos)
        self.layout, self.mesh = layout, make_mesh(layout.mesh, devices)
        self.on_cpu = self.mesh.devices.flat[0].platform == "cpu"
        self._replicated = NamedSharding(self.mesh, PartitionSpec())
        values = optimizer.values(np.arange(1), spec.steps, spec.stages)
        first: dict[str, Any] = {name: np.float32(array[0]) for name, array in values.items()}
        init = partial(initial_state, task, self.chain, values=first)
        shapes = jax.eval_shape(init, np.uint32(0))
        self.shardings = _state_shardings(self.mesh, shapes, spec.infos)
        self.template: State = jax.tree.map(
            lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
            shapes,
            self.shardings,
        )
        # Weights are born sharded. Optimizing their random generator would take longer than running it.
        self._init = self._jit(init, cpu_effort=0, out_shardings=self.shardings)
        self.with_new_optimizer = self._jit(
            lambda params: State(params, self.chain(first).init(params)), out_shardings=self.shardings, donate_argnums=0
        )
        self._predict = self._jit(partial(predict_each, task), out_shardings=self._replicated)
        self._calls: dict[Hashable, Compiled] = {}

    @contextmanager
    def tracing(self) -> Iterator[None]:
        precision = None if self.on_cpu else self.task.precision
        with jax.set_mesh(self.mesh), jax.default_matmul_precision(precision):
            yield

    def initial_state(self, seed: int) -> State:
        return self._init(np.uint32(seed))

    def placed(self, read: ReadWeights) -> Arrays:
        """Parameters of which each process reads only the parts that its devices hold."""
        return {
            path: jax.make_array_from_callback(like.shape, like.sharding, partial(read, path, like.shape))
            for path, like in self.template.params.items()
        }

    def jitted(self, phase: int, packed: bool) -> Any:
        step = partial(train_step, self.task, self.chain, self.phases[phase])
        replicated = self._replicated
        state = replicated if packed else self.shardings
        return self._jit(
            partial(many_steps, jax.vmap(step) if packed else step),
            in_shardings=(state, Inputs(self._by_row(2 + packed), replicated, replicated), replicated),
            out_shardings=(state, replicated),
            donate_argnums=0,
        )

    def executable(self, phase: int, n_runs: int, state: State, inputs: Inputs) -> Compiled:
        """Compiled when first needed; phases of one shape share the result."""
        key = (self.phases[phase].shape, self.phases[phase].step_tokens, self.layout.batch_layouts[phase], n_runs)
        if key not in self._calls:
            with self.tracing():
                self._calls[key] = self.jitted(phase, n_runs > 1).lower(state, inputs, np.int32(0)).compile()
        return self._calls[key]

    def predict(self, params: Arrays, batch: HostArrays) -> HostArrays:
        """The task's predictions for any number of rows, a step's worth of micro-batches in each call."""
        layout, total = self.layout.batch_layouts[-1], len(next(iter(batch.values())))
        local, parts = self.local_rows(-1), []
        with self.tracing():
            for start in range(0, total, layout.micro_batches * layout.rows):
                numbers = np.minimum(start + local, total - 1)
                placed = {name: self._put_rows(array[numbers], 1, layout.rows) for name, array in batch.items()}
                parts.append(jax.device_get(self._predict(params, placed)))
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[:total], *parts)

    def local_rows(self, phase: int) -> np.ndarray:
        """The rows of a step's batch that this process's devices hold, shaped (micro-batches, rows)."""
        layout = self.layout.batch_layouts[phase]
        held = self._by_row(0).addressable_devices_indices_map((layout.rows,)).values()
        rows = np.unique(np.concatenate([np.arange(layout.rows)[index] for index in held]))
        return np.arange(layout.micro_batches)[:, None] * layout.rows + rows

    def device_put(self, phase: int, each_run: Sequence[Inputs]) -> Inputs:
        """One call's inputs on the devices, from each run's `local_rows` of them."""
        packed, rows = len(each_run) > 1, self.layout.batch_layouts[phase].rows
        host = jax.tree.map(lambda *arrays: np.stack(arrays, axis=1), *each_run) if packed else each_run[0]
        batches = jax.tree.map(lambda x: self._put_rows(x, 2 + packed, rows), host.micro_batches)
        values = jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, self._replicated, lambda _: x), host[1:])
        return Inputs(batches, *values)

    def _by_row(self, axis: int) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(*[None] * axis, BATCH_AXES))

    def _put_rows(self, local: np.ndarray, axis: int, rows: int) -> Array:
        shape = (*local.shape[:axis], rows, *local.shape[axis + 1 :])
        return jax.make_array_from_process_local_data(self._by_row(axis), local, shape)

    def _jit(self, function: Callable[..., Any], cpu_effort: int = 1, **options: Any) -> Any:
        """On a CPU, LLVM's optimization level 1 gives as fast a step as its default, and compiles sooner."""
        effort = {"xla_backend_optimization_level": cpu_effort} if self.on_cpu else {}
        return jax.jit(function, compiler_options=effort, **options)


def device_bytes(executable: Compiled) -> int:
    """What a call holds on each device at its most, by the compiler's own account."""
    memory: Any = executable.memory_analysis()
    outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + outputs + memory.temp_size_in_bytes


def make_mesh(mesh: MeshConfig, devices: Sequence[Any] = ()) -> Mesh:
    """Of the first of these devices, which by default are those present."""
    devices = devices or jax.devices()
    if mesh.size > len(devices):
        raise ValueError(f"The run needs {mesh.size} devices, and this process sees {len(devices)}.")
    if jax.process_count() > 1 and mesh.size < len(devices):
        raise ValueError(f"The hosts have {len(devices)} devices, and a run must use all of them, not {mesh.size}.")
    # Not jax.make_mesh, which takes GPU nodes for slices of a TPU, and refuses more than one.
    grid = mesh_utils.create_device_mesh(
        [getattr(mesh, axis) for axis in AXES], devices[: mesh.size], allow_split_physical_axes=True
    )
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))


def _state_shardings(mesh: Mesh, shapes: State, infos: Mapping[str, ParamInfo]) -> State:
    """Each parameter is split as its task says, and so is whatever the optimizer keeps of its name and shape."""

    def dividing(axes: str | tuple[str, ...] | None, size: int) -> str | tuple[str, ...] | None:
        names = (axes,) if isinstance(axes, str) else axes or ()
        return axes if size % math.prod(mesh.shape[name] for name in names) == 0 else None

    def sharding(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> NamedSharding:
        name = getattr(path[-1], "key", "")
        if name not in infos or leaf.shape != shapes.params[name].shape:
            return NamedSharding(mesh, PartitionSpec())
        return NamedSharding(mesh, PartitionSpec(*map(dividing, infos[name].sharding, leaf.shape)))

    return jax.tree.map_with_path(sharding, shapes)
