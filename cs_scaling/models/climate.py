"""ClimateBench's CNN-LSTM (Watson-Parris et al. 2022). The targets' branches are stacked on a leading axis.

Shapes: B batch, T years, C forcings, H × W the grid and P its cells, G targets, F filters, U units.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from cs_scaling.config.climate import PATCH, TARGETS, CnnLstmConfig

G = len(TARGETS)


class CnnLstm(nnx.Module):
    """Initialised as Keras does: Glorot-uniform matrices, an orthogonal recurrence, and a forget gate held open."""

    def __init__(self, config: CnnLstmConfig, height: int, width: int, rngs: nnx.Rngs) -> None:
        filters, units = config.filters, config.units

        def glorot(inputs: int, outputs: int, fan_out: int) -> nnx.Param:
            bound = (6 / (inputs + fan_out)) ** 0.5
            return nnx.Param(jax.random.uniform(rngs.params(), (G, inputs, outputs), minval=-bound, maxval=bound))

        self.conv_kernel = glorot(PATCH, filters, 9 * filters)  # its inputs run over row, column and forcing
        self.conv_bias = nnx.Param(jnp.zeros((G, filters)))
        self.lstm_kernel = glorot(filters, 4 * units, 4 * units)  # input gate, forget gate, candidate, output gate
        self.lstm_recurrent = nnx.Param(jax.random.orthogonal(rngs.params(), units, (G,), m=4 * units))
        self.lstm_bias = nnx.Param(jnp.zeros((G, 4 * units)).at[:, units : 2 * units].set(1))
        self.head_kernel = glorot(units, height * width, height * width)
        self.head_bias = nnx.Param(jnp.zeros((G, height * width)))

    def __call__(self, forcings_BTCHW: Array) -> Array:
        """Each target's map for the last year, from standardised forcings."""
        state_BGU = self._remember(self._look(forcings_BTCHW))
        maps_BGP = jnp.einsum("bgu,gup->bgp", state_BGU, self.head_kernel[...]) + self.head_bias[...]
        return maps_BGP.reshape(-1, G, *forcings_BTCHW.shape[-2:])

    def _look(self, forcings_BTCHW: Array) -> Array:
        """All branches' convolutions as one matrix product."""
        batch, years, _, height, width = forcings_BTCHW.shape
        # The mean of a 2 × 2 average pool is the mean of the cells that it covers: all but an odd last row or column.
        height, width = height - height % 2, width - width % 2
        padded = jnp.pad(jnp.moveaxis(forcings_BTCHW, 2, -1), ((0, 0), (0, 0), (1, 1), (1, 1), (0, 0)))
        shifted = [padded[:, :, row : row + height, column : column + width] for row in range(3) for column in range(3)]
        patches = jnp.concatenate(shifted, axis=-1).reshape(-1, PATCH)
        kernels = jnp.moveaxis(self.conv_kernel[...], 0, 1).reshape(PATCH, -1)
        responses = jax.nn.relu(patches @ kernels + self.conv_bias[...].ravel())
        return responses.reshape(batch, years, height * width, -1).mean(axis=2).reshape(batch, years, G, -1)

    def _remember(self, features_BTGF: Array) -> Array:
        """An LSTM's last state, with ReLU in both places where tanh is usual."""
        recurrent = self.lstm_recurrent[...]

        def year(carried: tuple[Array, Array], drive: Array) -> tuple[tuple[Array, Array], None]:
            cell, state = carried
            admit, keep, candidate, emit = jnp.split(drive + jnp.einsum("bgu,guv->bgv", state, recurrent), 4, axis=-1)
            cell = jax.nn.sigmoid(keep) * cell + jax.nn.sigmoid(admit) * jax.nn.relu(candidate)
            return (cell, jax.nn.sigmoid(emit) * jax.nn.relu(cell)), None

        drives = jnp.einsum("btgf,gfv->tbgv", features_BTGF, self.lstm_kernel[...]) + self.lstm_bias[...]
        zeros = jnp.zeros((len(features_BTGF), G, recurrent.shape[1]))
        return jax.lax.scan(year, (zeros, zeros), drives)[0][1]
