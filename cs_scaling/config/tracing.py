"""What a model's config need not state, read from its module: shapes, roles, counts and FLOPs. Nothing is computed."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, Protocol

import jax
import numpy as np
from flax import nnx

from cs_scaling.models.flat import FlatModule
from cs_scaling.models.options import ForwardOptions
from cs_scaling.optim.param_info import TABLE_SHARDING, ParamInfo, Role
from cs_scaling.optim.roles import describe, infer_role

PROBE_VOCAB = 256
"""For what does not depend on the vocabulary."""
Shapes = Mapping[str, tuple[int, ...]]


class Buildable(Protocol):
    def build(self, vocab_size: int, rngs: nnx.Rngs) -> nnx.Module: ...
    def table_rows(self, vocab_size: int) -> int: ...
    def __hash__(self) -> int: ...


@lru_cache(maxsize=1024)
def flat_module(config: Buildable, vocab_size: int = PROBE_VOCAB) -> FlatModule[Any]:
    try:
        module: FlatModule[Any] = FlatModule(lambda rngs: config.build(vocab_size, rngs))
    except Exception as error:  # it is the user's own code
        raise ValueError(f"{type(config).__name__}.build failed: {type(error).__name__}: {error}") from error
    if module.other_state:
        raise ValueError(f"{module.other_state[0]} is no nnx.Param, and a model may hold no other array or state")
    if len(module.shapes.get("head", ())) != 2 or module.shapes["head"][0] < config.table_rows(vocab_size):
        raise ValueError(
            f"the module of {type(config).__name__} needs a `head`: an nnx.Param shaped (vocab_size, width)"
        )
    return module


def vocabulary_tables(config: Buildable) -> list[str]:
    """The matrices that grow with the vocabulary."""
    shapes, larger = flat_module(config).shapes, flat_module(config, 2 * PROBE_VOCAB).shapes
    return [path for path, shape in shapes.items() if len(shape) > 1 and shape != larger[path]]


def inferred_infos(config: Buildable, roles: Mapping[str, Role | ParamInfo], stack: str = "\0") -> dict[str, ParamInfo]:
    """Roles from names and shapes, unless `roles` has them. Under the path `stack`, a first axis counts layers."""
    shapes, tables = flat_module(config).shapes, vocabulary_tables(config)
    one_layer = {path: shape[path.startswith(stack) :] for path, shape in shapes.items()}
    named: dict[str, Role | ParamInfo] = {"head": "head"}
    for path, shape in one_layer.items():
        if path != "head" and path in tables:
            named[path] = "embedding"
        elif "router" in path and len(shape) > 1:
            named[path] = "router"
        elif path != "head" and infer_role(path, len(shape)) == "head":  # only one is, whatever the others are called
            named[path] = "hidden"
    arrays = {path: jax.ShapeDtypeStruct(shape, np.float32) for path, shape in one_layer.items()}
    infos = describe(arrays, {**roles, **{path: role for path, role in named.items() if path not in roles}})
    return {
        path: replace(info, sharding=info.sharding or _sharding(info, shapes[path])) for path, info in infos.items()
    }


def _sharding(info: ParamInfo, shape: tuple[int, ...]) -> tuple[Any, ...]:
    if info.role in ("embedding", "head") and len(shape) == 2:
        return TABLE_SHARDING
    return (*[None] * (len(shape) - 2), "fsdp", None) if info.role == "hidden" else ()


def count_non_embedding(shapes: Shapes, infos: Mapping[str, ParamInfo]) -> int:
    """The weights that a token uses, outside the tables."""
    counted = [path for path in shapes if infos[path].role not in ("embedding", "head")]
    return round(sum(math.prod(shapes[path]) * infos[path].active for path in counted))


def count_total(shapes: Shapes, vocab_size: int) -> int:
    """Every weight, but for rows that pad the vocabulary."""
    rows = shapes["head"][0]
    tables = [shapes[path] for path in ("head", "embedding") if shapes.get(path, (0,))[0] == rows]
    return sum(map(math.prod, shapes.values())) - sum((rows - vocab_size) * math.prod(table[1:]) for table in tables)


@lru_cache(maxsize=1024)
def body_flops(config: Buildable, seq_len: int, options: ForwardOptions) -> float:
    """For each token, in matrix products and convolutions before the head. A backward pass counts as two forward."""
    module = flat_module(config)
    params = {path: jax.ShapeDtypeStruct(shape, np.float32) for path, shape in module.shapes.items()}
    tokens_BT = jax.ShapeDtypeStruct((1, seq_len), np.int32)
    try:
        traced = jax.make_jaxpr(lambda params, tokens_BT: module.bind(params)(tokens_BT, options))(params, tokens_BT)
    except Exception as error:
        raise ValueError(f"the module of {type(config).__name__} failed: {type(error).__name__}: {error}") from error
    if (found := traced.out_avals[0].shape) != (wanted := (1, seq_len, module.shapes["head"][1])):
        raise ValueError(f"the module of {type(config).__name__} must give features shaped {wanted}, and gives {found}")
    return 3 * _flops(traced.jaxpr) / seq_len


def _flops(jaxpr: Any) -> float:
    total = 0.0
    for step in jaxpr.eqns:
        name, settings = step.primitive.name, step.params
        if name in ("dot_general", "ragged_dot_general", "conv_general_dilated"):
            total += 2 * step.outvars[0].aval.size * _terms(name, settings, *(x.aval.shape for x in step.invars[:2]))
            continue
        parts = jax.tree.leaves(settings, is_leaf=lambda part: hasattr(part, "eqns"))
        costs = [_flops(part) for part in parts if hasattr(part, "eqns")]
        total += max(costs) if name == "cond" else sum(costs) * (settings["length"] if name == "scan" else 1)
    return total


def _terms(name: str, settings: Mapping[str, Any], left: tuple[int, ...], right: tuple[int, ...]) -> float:
    """How many products are added up for each output."""
    if name == "conv_general_dilated":
        return math.prod(right) / right[settings["dimension_numbers"].rhs_spec[0]]
    numbers = settings.get("dimension_numbers") or settings["ragged_dot_dimension_numbers"].dot_dimension_numbers
    return math.prod(left[axis] for axis in numbers[0][0])
