"""The fully connected layer, and the network made of them."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_rl.core import Parameter, Tensor
from tinygrad_rl.errors import ArgumentError, ShapeError
from tinygrad_rl.nn.module import Layer, Module
from tinygrad_rl.ops.activations import leaky_relu, relu, sigmoid, softplus

Activation = Callable[[Tensor], Tensor]

ACTIVATIONS: dict[str, Activation | None] = {
    "linear": None,
    "sigmoid": sigmoid,
    "tanh": np.tanh,
    "relu": relu,
    "leaky_relu": leaky_relu,
    "softplus": softplus,
    "sign": np.sign,
}


def activation_for(activation: str | Activation | None) -> Activation | None:
    """Return the function that a name stands for. None means no activation."""
    if not isinstance(activation, str):
        return activation
    if activation not in ACTIVATIONS:
        raise ArgumentError(f"Unknown activation {activation!r}. Use {', '.join(ACTIVATIONS)}.")
    return ACTIVATIONS[activation]


class Linear(Layer):
    """z = y @ w + b. ``weight[i-1, j-1]`` is w_lij, from input i to output j."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        bias: bool = True,
        dtype: DTypeLike = np.float32,
        rng: np.random.Generator | int | None = None,
    ) -> None:
        bound = np.sqrt(6 / (inputs + outputs))
        start = np.random.default_rng(rng).uniform(-bound, bound, (inputs, outputs))
        self.weight = Parameter(start, dtype=dtype)
        self.bias = Parameter(np.zeros(outputs), dtype=dtype) if bias else None

    def forward(self, x: Any) -> Tensor:
        """Take one example, or a batch along the leading axes."""
        x = self._input(x)
        try:
            z: Tensor = x @ self.weight
        except ShapeError:
            raise ShapeError(
                f"Layer {self._sum_name.layer} takes {self.weight.shape[0]} inputs, and got shape "
                f"{x.shape}."
            ) from None
        if self.bias is not None:
            z = z + self.bias
        z.name = self._sum_name
        return z


class MLP(Module):
    """Linear layers with an activation after each: y_l = σ(y_(l−1) @ w_l + b_l)."""

    def __init__(
        self,
        sizes: Sequence[int],
        activation: str | Activation | None = "relu",
        output_activation: str | Activation | None = None,
        *,
        dtype: DTypeLike = np.float32,
        rng: np.random.Generator | int | None = None,
    ) -> None:
        rng = np.random.default_rng(rng)
        self.layers = [Linear(m, n, dtype=dtype, rng=rng) for m, n in itertools.pairwise(sizes)]
        self.activation = activation_for(activation)
        self.output_activation = activation_for(output_activation)

    def forward(self, x: Any) -> Tensor:
        """Take one example, or a batch along the leading axes."""
        last = self.layers[-1]
        for layer in self.layers:
            x = layer.forward(x)
            activation = self.output_activation if layer is last else self.activation
            if activation is not None:
                x = activation(x).named(layer._output_name)
        return x  # type: ignore[no-any-return]
