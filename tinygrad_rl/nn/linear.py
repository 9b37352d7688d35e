"""The fully connected layer, and the networks made of it."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_rl.arguments import Rng, flag, generator, positive, require, weight_dtype, whole
from tinygrad_rl.core import Parameter, Tensor, apply, no_grad
from tinygrad_rl.errors import ArgumentError, ShapeError
from tinygrad_rl.nn.activations import Activation, activation_for, step
from tinygrad_rl.nn.init import Init, initialise
from tinygrad_rl.nn.layer import Layer
from tinygrad_rl.nn.losses import matched
from tinygrad_rl.nn.module import Module
from tinygrad_rl.ops.elementwise import add
from tinygrad_rl.ops.matmul import matmul


class Linear(Layer):
    """z = y @ w + b. ``weight[i-1, j-1]`` is w_lij, from input i to output j.

    >>> layer = Linear(2, 1)
    >>> layer.weight.assign([[0.3], [0.5]])
    >>> layer([0.5, 0.5]).data
    array([0.4], dtype=float32)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        init: Init = "glorot",
        dtype: DTypeLike = np.float32,
        rng: Rng = None,
    ) -> None:
        self.in_features = whole("in_features", in_features)
        self.out_features = whole("out_features", out_features)
        dtype = weight_dtype(dtype)
        self.weight = Parameter(np.zeros((in_features, out_features), dtype))
        self.bias = Parameter(np.zeros(out_features, dtype)) if flag("bias", bias) else None
        initialise(init, self.weight, self.bias, rng)

    def forward(self, x: Any) -> Tensor:
        """Take one example, or a batch along the leading axes."""
        x = self._input(x, self.weight)
        try:
            z = apply(matmul, (x, self.weight))
        except ShapeError:
            raise self._wrong_width(x, self.weight.shape[0]) from None
        if self.bias is not None:
            z = apply(add, (z, self.bias))
        z.name = self._sum_name
        return z

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}" + ", bias=False" * (self.bias is None)


class Perceptron(Linear):
    """Outputs 1 where the weighted sum is above 0, and 0 elsewhere.

    The step has slope 0, so gradient descent on the output moves nothing. Use ``learn``, or descend
    on ``weighted_sum``, which is the delta rule.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int = 1,
        bias: bool = True,
        *,
        init: Init = "uniform",
        dtype: DTypeLike = np.float32,
        rng: Rng = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, init=init, dtype=dtype, rng=rng)

    def weighted_sum(self, x: Any) -> Tensor:
        """Return Σ w_i x_i + b, before the threshold."""
        return super().forward(x)

    def forward(self, x: Any) -> Tensor:
        """Take one example, or a batch along the leading axes."""
        y: Tensor = step(self.weighted_sum(x))
        return y.named(self._output_name)

    def learn(self, x: Any, target: Any, lr: float = 0.1) -> Any:
        """Apply w_i ← w_i + lr · (target − output) · x_i, and return how many outputs were wrong.

        Over a batch, the changes add up.
        """
        lr = positive("lr", lr)
        with no_grad():
            x = self._input(x, self.weight)
            output, target = matched("Perceptron.learn", self(x), target)
            require((target == 0) | (target == 1), target.data, "A Perceptron's target is 0 or 1")
            error = (target - output).reshape(-1, self.out_features)
            changes = (x.reshape(-1, self.in_features).T @ error, error.sum(0))
            for parameter, change in zip((self.weight, self.bias), changes, strict=True):
                if parameter is not None and parameter.requires_grad:
                    parameter.assign(parameter + lr * change)
        return (error != 0).sum()


class MLP(Module):
    """Linear layers with an activation after each: y_l = σ(y_(l−1) @ w_l + b_l).

    >>> MLP([4, 32, 2], rng=0)(np.ones((5, 4))).shape
    (5, 2)
    """

    def __init__(
        self,
        sizes: Iterable[int],
        activation: Activation = "relu",
        output_activation: Activation = None,
        *,
        bias: bool = True,
        init: Init = "glorot",
        dtype: DTypeLike = np.float32,
        rng: Rng = None,
    ) -> None:
        widths = [whole("Each size", n) for n in sizes] if isinstance(sizes, Iterable) else []
        if len(widths) < 2:
            raise ArgumentError(
                "MLP needs a list of two or more sizes, from the inputs to the outputs, such as "
                f"[4, 32, 2], and got {sizes!r}."
            )
        rng = generator(rng)
        self.layers = [
            Linear(m, n, bias, init=init, dtype=dtype, rng=rng)
            for m, n in itertools.pairwise(widths)
        ]
        self.activation = activation_for(activation)
        self.output_activation = activation_for(output_activation)

    @property
    def sizes(self) -> list[int]:
        """The number of inputs, and of the neurons in each layer."""
        return [self.layers[0].in_features, *(layer.out_features for layer in self.layers)]

    def forward(self, x: Any) -> Tensor:
        """Take one example, or a batch along the leading axes."""
        last = self.layers[-1]
        for layer in self.layers:
            x = layer.forward(x)
            activation = self.output_activation if layer is last else self.activation
            if activation is not None:
                x = activation(x).named(layer._output_name)
        return x  # type: ignore[no-any-return]

    def extra_repr(self) -> str:
        functions = {"activation": self.activation, "output_activation": self.output_activation}
        return ", ".join(f"{key}={getattr(f, '__name__', f)}" for key, f in functions.items())
