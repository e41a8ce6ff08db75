"""Muon for matrices stored as (..., inputs, outputs)."""

import math
from collections.abc import Callable, Mapping

import jax
import optax
from jax.typing import ArrayLike
from optax.contrib import MuonDimensionNumbers, scale_by_muon

from cs_scaling.optim.newton_schulz import NEWTON_SCHULZ
from cs_scaling.optim.param_info import ParamInfo
from cs_scaling.optim.whole_matrices import on_each_matrix
from cs_scaling.optim.wrappers import Arrays


def aspect_factor(matrix: jax.Array) -> float:
    """√max(1, outputs/inputs), which gives an orthogonal update the same effect on each output at any shape."""
    inputs, outputs = matrix.shape[-2:]
    return math.sqrt(max(1, outputs / inputs))


def muon(
    lr: ArrayLike,
    momentum: ArrayLike,
    weight_decay: ArrayLike,
    of_wide: Callable[[jax.Array], jax.Array],
    infos: Mapping[str, ParamInfo],
    *,
    nesterov: bool,
) -> optax.GradientTransformation:
    """The Muon half of `optax.contrib.muon`, with each matrix of a stack orthogonalised alone, by `of_wide`."""

    def on_smaller_side(x: jax.Array) -> jax.Array:
        return of_wide(x.mT).mT if x.shape[-2] > x.shape[-1] else of_wide(x)

    def last_two_axes(params: Arrays) -> dict[str, MuonDimensionNumbers]:
        return {path: MuonDimensionNumbers(x.ndim - 2, x.ndim - 1) for path, x in params.items()}

    def orthogonalize(updates: Arrays, _: Arrays | None) -> Arrays:
        found = on_each_matrix(on_smaller_side, updates, infos)
        return {path: found[path] * aspect_factor(x) for path, x in updates.items()}

    return optax.chain(
        # With no iterations of its own, this gives the momentum at unit norm.
        scale_by_muon(NEWTON_SCHULZ, 0, momentum, nesterov=nesterov, weight_dimension_numbers=last_two_axes),
        optax.stateless(orthogonalize),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(lr),
    )
