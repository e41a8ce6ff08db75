from typing import Literal

from flax import nnx

from cs_scaling import TransformerConfig, register_model


class SquaredReLU(nnx.Module):
    def __init__(self, width, rngs):
        self.up = nnx.Linear(width, 4 * width, use_bias=False, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, use_bias=False, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, x):
        return self.down(nnx.relu(self.up(x)) ** 2)


@register_model
class SquaredReLUConfig(TransformerConfig):
    kind: Literal["squared_relu"] = "squared_relu"

    def mlp(self, rngs):
        return SquaredReLU(self.hidden_size, rngs)
