"""A quick estimate of a step's memory on each device, without JAX.

For a task that gives its `Activations`, it follows XLA's buffer assignment on an accelerator;
`experiments/memory_estimate.py` holds it against the compiler. Otherwise, and on a CPU, it is a rough bound.
"""

from dataclasses import dataclass

from cs_scaling.config.devices import Platform
from cs_scaling.config.execution import MeshConfig
from cs_scaling.config.optimizers import Optimizer
from cs_scaling.train.task import Phase, TaskSpec

STATE_BYTES = 22
"""Roughly, per weight: itself, two moments, a gradient and its running sum in float32, and a bfloat16 copy."""
MARGIN = 1.05
"""For small buffers, and the gaps between large ones."""
GATHERED_TABLES, GATHERED_LAYERS = 4, 3
"""Under FSDP, whole on each device: embedding, head and their gradients; and one layer, the next and a gradient."""
WORKING_LAYERS = 2
"""A layer's backward pass needs about this many times what the layer keeps."""
WORKING_QUEUES = 3
"""With experts it also holds the queued tokens, and the gradients of their inputs and outputs."""
EXPERT_BYTES = 6
"""Per weight of one layer's experts: a bfloat16 copy, and the float32 sum of its blocks' gradients."""
UPDATE_BYTES = 3
"""Per weight, what the optimizer works in once the activations are gone."""


@dataclass(frozen=True)
class MemoryEstimate:
    spec: TaskSpec
    platform: Platform
    moments: float = 2.0
    """How many numbers the optimizer keeps for each weight."""

    @property
    def _is_rough(self) -> bool:
        return self.platform == "cpu" or self.spec.phases[0].activations is None

    def _weights(self, mesh: MeshConfig) -> float:
        """How many there are on each device's share of the expert axis."""
        return self.spec.weights - self.spec.expert_weights * (1 - 1 / mesh.expert)

    def state(self, mesh: MeshConfig, accumulates: bool = True) -> float:
        """All that does not grow with the micro-batch."""
        spec, weights, shards = self.spec, self._weights(mesh), mesh.fsdp * mesh.tensor
        if self._is_rough:
            return STATE_BYTES * weights / shards
        own = 4 * (2 + self.moments + accumulates) * weights / shards  # with the gradient, and its running sum
        layer_weights = (weights - spec.table_weights * len(_tables(spec))) / spec.layers
        gathered = 4 * GATHERED_TABLES * spec.table_weights + 2 * GATHERED_LAYERS * layer_weights
        routed = EXPERT_BYTES * spec.expert_weights / (spec.layers * mesh.expert)
        return MARGIN * (own + ((mesh.fsdp > 1) * gathered + routed) / mesh.tensor)

    def row(self, phase: Phase, mesh: MeshConfig, remat: bool) -> float:
        """What each row of a micro-batch adds."""
        if self._is_rough or not (each := phase.activations):
            # Under remat one layer's activations are kept, and every layer's input.
            return (min(1.0, 1 / self.spec.layers + 0.06) if remat else 1.0) / mesh.tensor * phase.row_bytes
        layer = 2 * each.stream + (each.products + (mesh.expert - 1) * each.routed) / mesh.tensor
        queues = WORKING_QUEUES * mesh.expert * each.queued
        working = max(WORKING_LAYERS * layer + queues + each.scores / mesh.tensor, each.logits / mesh.tensor)
        return MARGIN * (self.spec.layers * (each.stream if remat else layer) + working)

    def peak(self, phase: Phase, mesh: MeshConfig, remat: bool, micro_batches: int, rows: int) -> float:
        """With so many `rows` on each device at once."""
        is_bound = self._is_rough or micro_batches > 1  # by the room of the running sum
        update = 0 if is_bound else UPDATE_BYTES * self._weights(mesh) / (mesh.fsdp * mesh.tensor)
        return self.state(mesh, micro_batches > 1) + max(rows * self.row(phase, mesh, remat), update)


def mean_moments(spec: TaskSpec, optimizer: Optimizer) -> float:
    """How many numbers the optimizer keeps for each weight, taking all but the tables to be hidden matrices."""
    arrays, tables = optimizer.state_arrays(spec.infos), _tables(spec)
    hidden = max((arrays[path] for path, info in spec.infos.items() if info.role == "hidden"), default=2)
    return hidden + sum(arrays[path] - hidden for path in tables) * spec.table_weights / max(1, spec.weights)


def _tables(spec: TaskSpec) -> list[str]:
    return [path for path, info in spec.infos.items() if info.role in ("embedding", "head")]
