"""An NNX module as a pure function of a flat dict of arrays, which is what the trainer holds."""

from collections.abc import Callable
from typing import Generic, TypeVar

import jax
from flax import nnx

M = TypeVar("M", bound=nnx.Module)
Params = dict[str, jax.Array]


class FlatModule(Generic[M]):
    """Parameters are keyed by their path, as in `blocks/mlp/up`."""

    def __init__(self, make: Callable[[nnx.Rngs], M]) -> None:
        self._make = make
        self._graph, state = nnx.split(nnx.eval_shape(lambda: make(nnx.Rngs(0))))
        self._tree = jax.tree.structure(state)
        variables = {"/".join(map(str, path)): variable for path, variable in nnx.to_flat_state(state)}
        self.other_state = [path for path, variable in variables.items() if not isinstance(variable, nnx.Param)]
        self.paths = list(variables)
        self.shapes: dict[str, tuple[int, ...]] = {}
        for path, variable in variables.items():
            if len(arrays := jax.tree.leaves(variable)) != 1:
                raise ValueError(f"{path} holds {len(arrays)} arrays; give each array a variable of its own")
            self.shapes[path] = arrays[0].shape

    def init(self, key: jax.Array) -> Params:
        return dict(zip(self.paths, jax.tree.leaves(nnx.state(self._make(nnx.Rngs(key)))), strict=True))

    def bind(self, params: Params) -> M:
        return nnx.merge(self._graph, jax.tree.unflatten(self._tree, [params[path] for path in self.paths]))
