"""Activations as modules, for ``Sequential``, and by name, for ``MLP``."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tinygrad_rl.arguments import axis, finite, flag
from tinygrad_rl.core import Tensor, as_tensor
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.nn.layer import floats
from tinygrad_rl.nn.module import Module
from tinygrad_rl.ops import activations, special
from tinygrad_rl.ops.activations import leaky_relu, log_softmax, relu, sigmoid, softmax, softplus

Function: TypeAlias = Callable[[Tensor], Any]
#: A name from ``ACTIVATIONS``, a function, a module or its class, or None for no activation.
Activation: TypeAlias = str | Function | type[Module] | None


def silu(x: Any) -> Any:
    """Return x · σ(x)."""
    return activations.silu(floats(x))


def _check_approximation(approximate: str) -> None:
    if approximate not in ("tanh", "none"):
        raise ArgumentError(f'approximate must be "tanh" or "none", and got {approximate!r}.')


def gelu(x: Any, approximate: str = "tanh") -> Any:
    """Return x · Φ(x), where Φ is the normal distribution: exactly if ``approximate="none"``."""
    _check_approximation(approximate)
    return (activations.gelu if approximate == "tanh" else special.exact_gelu)(floats(x))


def elu(x: Any, alpha: float = 1.0) -> Any:
    """Return x where x > 0, and alpha · (exp(x) − 1) elsewhere."""
    x = floats(x)
    return relu(x) + finite("alpha", alpha) * np.expm1(np.clip(x, None, 0.0))


def step(x: Any) -> Any:
    """Return 1 where x > 0, and 0 elsewhere. Its slope is 0."""
    return relu(np.sign(floats(x)))


ACTIVATIONS: dict[str, Function | None] = {
    "linear": None,
    "sigmoid": sigmoid,
    "tanh": np.tanh,
    "relu": relu,
    "leaky_relu": leaky_relu,
    "softplus": softplus,
    "sign": np.sign,
    "step": step,
    "elu": elu,
    "gelu": gelu,
    "silu": silu,
    "softmax": softmax,
    "log_softmax": log_softmax,
}


def activation_for(activation: Activation) -> Function | None:
    """Return the function that an ``activation`` argument stands for, or None for none."""
    if isinstance(activation, type):
        return activation()  # type: ignore[no-any-return]
    if activation is None or callable(activation):
        return activation
    name = str(activation).strip().lower().replace("-", "_")
    if name not in ACTIVATIONS:
        raise ArgumentError(
            f"Unknown activation {activation!r}. Use {', '.join(ACTIVATIONS)}, or a function."
        )
    return ACTIVATIONS[name]


class Identity(Module):
    """Returns its input."""

    def forward(self, x: Any) -> Any:
        return as_tensor(x)


class Sigmoid(Module):
    """σ(x) = 1 / (1 + exp(−x))."""

    def forward(self, x: Any) -> Any:
        return sigmoid(as_tensor(x))


class Tanh(Module):
    """tanh(x)."""

    def forward(self, x: Any) -> Any:
        return np.tanh(as_tensor(x))


class Sign(Module):
    """−1, 0 or 1. Its slope is 0, so no layer before it learns."""

    def forward(self, x: Any) -> Any:
        return np.sign(as_tensor(x))


class Softplus(Module):
    """log(1 + exp(x))."""

    def forward(self, x: Any) -> Any:
        return softplus(as_tensor(x))


class ReLU(Module):
    """max(x, 0). ``inplace`` has no effect, since a Tensor never changes."""

    def __init__(self, inplace: bool = False) -> None:
        flag("inplace", inplace)  # or nn.ReLU(x), meant as a call, would pass for a module

    def forward(self, x: Any) -> Any:
        return relu(as_tensor(x))


class LeakyReLU(Module):
    """x where x > 0, and negative_slope · x elsewhere."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = finite("negative_slope", negative_slope)

    def forward(self, x: Any) -> Any:
        return leaky_relu(as_tensor(x), self.negative_slope)

    def extra_repr(self) -> str:
        return str(self.negative_slope)


class ELU(Module):
    """x where x > 0, and alpha · (exp(x) − 1) elsewhere."""

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = finite("alpha", alpha)

    def forward(self, x: Any) -> Any:
        return elu(x, self.alpha)

    def extra_repr(self) -> str:
        return str(self.alpha)


class GELU(Module):
    """x · Φ(x), in the tanh approximation. With ``approximate="none"`` it is exact."""

    #: Only the exact form sets its own, so a checkpoint that has none is of the tanh form.
    approximate = "tanh"

    def __init__(self, approximate: str = "tanh") -> None:
        _check_approximation(approximate)
        if approximate != self.approximate:
            self.approximate = approximate

    def forward(self, x: Any) -> Any:
        return gelu(x, self.approximate)

    def extra_repr(self) -> str:
        return f"approximate={self.approximate!r}"


class SiLU(Module):
    """x · σ(x)."""

    def forward(self, x: Any) -> Any:
        return silu(x)


class _AlongAxis(Module):
    def __init__(self, dim: int = -1) -> None:
        self.dim = axis("dim", dim)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


class Softmax(_AlongAxis):
    """exp(x) / Σ exp(x), along one axis."""

    def forward(self, x: Any) -> Any:
        return softmax(as_tensor(x), self.dim)


class LogSoftmax(_AlongAxis):
    """x − log Σ exp(x), along one axis."""

    def forward(self, x: Any) -> Any:
        return log_softmax(as_tensor(x), self.dim)
