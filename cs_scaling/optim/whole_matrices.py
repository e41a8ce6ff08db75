"""Deals a stack of sharded matrices out among a mesh's devices, for rules that need each matrix whole."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import accumulate

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, PartitionSpec

from cs_scaling.optim.param_info import ParamInfo

SMALL_STACK = 2**16
"""Up to so many weights, the cost of starting a product counts beside its FLOPs."""


def on_each_matrix(
    function: Callable[[Array], Array], stacks: Mapping[str, Array], infos: Mapping[str, ParamInfo]
) -> dict[str, Array]:
    """`on_whole_matrices` for many stacks, of a function that commutes with transposing. Small ones go together."""
    mesh, found, alike = jax.sharding.get_abstract_mesh(), {}, defaultdict(list)
    is_split = any(size > 1 for axis, size in mesh.shape.items() if axis != "data")
    for path, x in stacks.items():
        if is_split or x.size > SMALL_STACK:
            found[path] = on_whole_matrices(function, x, infos[path])
        else:
            alike[min(x.shape[-2:]), max(x.shape[-2:]), x.dtype].append(path)
    for (*shape, _), paths in alike.items():
        wide = [x if list(x.shape[-2:]) == shape else x.mT for x in map(stacks.__getitem__, paths)]
        flat = [x.reshape(-1, *shape) for x in wide]
        parts = jnp.split(function(jnp.concatenate(flat)), list(accumulate(map(len, flat)))[:-1])
        for path, x, part in zip(paths, wide, parts, strict=True):
            found[path] = part.reshape(x.shape) if x is stacks[path] else part.reshape(x.shape).mT
    return found


def on_whole_matrices(function: Callable[[Array], Array], stack_LIO: Array, info: ParamInfo) -> Array:
    """`function` of a stack whose matrices it treats one by one, with each device taking a few of the layers.

    Left to the compiler, every device would gather parts of every matrix for each product. Here a matrix travels to
    one device and back (an all-to-all each way). Layers that do not divide among the devices are padded with zeros.
    """
    mesh = jax.sharding.get_abstract_mesh()
    axes = [axis for axis in mesh.auto_axes if mesh.shape[axis] > 1]
    if not (axes and stack_LIO.ndim == len(info.sharding) >= 3):
        return function(stack_LIO)
    spec = [
        axis if axis in axes and size % mesh.shape[axis] == 0 else None
        for axis, size in zip(info.sharding, stack_LIO.shape, strict=True)
    ]
    splits = {axis: dimension for dimension, axis in enumerate(spec[-2:], start=1) if axis}
    # Accelerators that hold copies divide the layers too. A CPU's cores would only wait for each other.
    copies = tuple(axis for axis in axes if axis not in spec and not _is_of_cpus(mesh))
    if not (any(spec) or copies):
        return function(stack_LIO)
    n_copies = math.prod(mesh.shape[axis] for axis in copies)

    def of_own_layers(own: Array) -> Array:
        x = jax.lax.collapse(own, 0, -2)  # a device's own experts count as further layers
        layers = len(x)
        x = jnp.pad(x, ((0, -layers % (n_copies * math.prod(mesh.shape[axis] for axis in splits))), (0, 0), (0, 0)))
        if copies:
            x = x.reshape(n_copies, -1, *x.shape[1:])[jax.lax.axis_index(copies)]
        for axis, dimension in splits.items():
            x = jax.lax.all_to_all(x, axis, 0, dimension, tiled=True)
        x = function(x)
        for axis, dimension in reversed(splits.items()):
            x = jax.lax.all_to_all(x, axis, dimension, 0, tiled=True)
        return (jax.lax.all_gather(x, copies, tiled=True) if copies else x)[:layers].reshape(own.shape)

    split = PartitionSpec(*spec)
    return jax.shard_map(of_own_layers, in_specs=split, out_specs=split, check_vma=False)(stack_LIO)


def _is_of_cpus(mesh: AbstractMesh) -> bool:
    return getattr(mesh.abstract_device, "platform", None) == "cpu"
