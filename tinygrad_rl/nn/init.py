"""Starting values for weights. Each function fills a Parameter, and returns it.

A matrix is read as (inputs, outputs), as in Linear; more axes as (outputs, inputs, ...), as in
Conv2d.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tinygrad_rl.arguments import Rng, finite, generator, positive
from tinygrad_rl.core import Parameter
from tinygrad_rl.errors import ArgumentError, ShapeError

#: A name from ``BY_NAME``; a bound b, for weights and biases uniform in ±b; or a function that is
#: called as ``init(weight, rng=generator)``.
Init: TypeAlias = str | float | Callable[..., object]

LECTURE_BOUND = 0.3


def _shape(weight: Any) -> tuple[int, ...]:
    if not isinstance(weight, Parameter):
        raise ArgumentError(
            "An initialiser fills a Parameter, such as layer.weight (not its .data), and got a "
            f"{type(weight).__name__}."
        )
    return tuple(weight.shape)


def _fill(weight: Parameter, values: Any) -> Parameter:
    weight.assign(values)
    return weight


def _fans(weight: Parameter) -> tuple[int, int]:
    """Return how many inputs each output has, and how many outputs each input has."""
    shape = _shape(weight)
    if len(shape) < 2 or 0 in shape:
        raise ShapeError(
            f"This initialiser needs a matrix or a kernel, and got shape {shape}. For a bias, use "
            "zeros_ or uniform_."
        )
    if len(shape) == 2:
        return shape[0], shape[1]
    return math.prod(shape[1:]), shape[0] * math.prod(shape[2:])


def constant_(weight: Parameter, val: float) -> Parameter:
    """Fill with one value."""
    return _fill(weight, np.full(_shape(weight), finite("val", val)))


def zeros_(weight: Parameter, *, rng: Rng = None) -> Parameter:
    """Fill with 0."""
    return constant_(weight, 0.0)


def ones_(weight: Parameter, *, rng: Rng = None) -> Parameter:
    """Fill with 1."""
    return constant_(weight, 1.0)


def uniform_(
    weight: Parameter, a: float = -LECTURE_BOUND, b: float = LECTURE_BOUND, *, rng: Rng = None
) -> Parameter:
    """Draw evenly from a to b: by default, the lecture's ±0.3."""
    if finite("a", a) > finite("b", b):
        raise ArgumentError(f"uniform_ needs a ≤ b, and got a={a} and b={b}.")
    return _fill(weight, generator(rng).uniform(a, b, _shape(weight)))


def normal_(
    weight: Parameter, mean: float = 0.0, std: float = 1.0, *, rng: Rng = None
) -> Parameter:
    """Draw from a normal distribution."""
    mean, std = finite("mean", mean), positive("std", std)
    return _fill(weight, generator(rng).normal(mean, std, _shape(weight)))


def glorot_uniform_(weight: Parameter, gain: float = 1.0, *, rng: Rng = None) -> Parameter:
    """Draw evenly, with variance gain² · 2 / (inputs + outputs). It suits tanh and sigmoid."""
    bound = positive("gain", gain) * math.sqrt(6 / sum(_fans(weight)))
    return uniform_(weight, -bound, bound, rng=rng)


def glorot_normal_(weight: Parameter, gain: float = 1.0, *, rng: Rng = None) -> Parameter:
    """Draw normally, with variance gain² · 2 / (inputs + outputs)."""
    return normal_(weight, std=positive("gain", gain) * math.sqrt(2 / sum(_fans(weight))), rng=rng)


def _he_std(weight: Parameter, slope: float, mode: str, nonlinearity: str) -> float:
    if mode not in ("fan_in", "fan_out"):
        raise ArgumentError(f'mode must be "fan_in" or "fan_out", and got {mode!r}.')
    return calculate_gain(nonlinearity, slope) / math.sqrt(_fans(weight)[mode == "fan_out"])


def he_uniform_(
    weight: Parameter,
    a: float = 0.0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    *,
    rng: Rng = None,
) -> Parameter:
    """Draw evenly, with variance 2 / ((1 + a²) · inputs). It suits a ReLU with leak a."""
    bound = math.sqrt(3) * _he_std(weight, a, mode, nonlinearity)
    return uniform_(weight, -bound, bound, rng=rng)


def he_normal_(
    weight: Parameter,
    a: float = 0.0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    *,
    rng: Rng = None,
) -> Parameter:
    """Draw normally, with variance 2 / ((1 + a²) · inputs)."""
    return normal_(weight, std=_he_std(weight, a, mode, nonlinearity), rng=rng)


def orthogonal_(weight: Parameter, gain: float = 1.0, *, rng: Rng = None) -> Parameter:
    """Draw a matrix whose rows or columns, whichever are fewer, are orthogonal, of length gain."""
    _fans(weight)
    rows, columns = weight.shape[0], math.prod(weight.shape[1:])
    q, r = np.linalg.qr(generator(rng).normal(size=(max(rows, columns), min(rows, columns))))
    q = q * np.copysign(positive("gain", gain), r.diagonal())  # or QR's choice of signs biases it
    return _fill(weight, (q if rows >= columns else q.T).reshape(weight.shape))


def calculate_gain(nonlinearity: str, param: float = 0.01) -> float:
    """Return the gain that keeps the variance through an activation. ``param`` is a ReLU's leak."""
    leaky = math.sqrt(2 / (1 + finite("The leak", param) ** 2))
    gains = {"linear": 1, "sigmoid": 1, "tanh": 5 / 3, "relu": math.sqrt(2), "leaky_relu": leaky}
    if nonlinearity not in gains:
        raise ArgumentError(f"Unknown nonlinearity {nonlinearity!r}. Use {', '.join(gains)}.")
    return gains[nonlinearity]


# PyTorch names these after their authors' first names.
xavier_uniform_, xavier_normal_ = glorot_uniform_, glorot_normal_
kaiming_uniform_, kaiming_normal_ = he_uniform_, he_normal_

BY_NAME: dict[str, Init] = {
    "glorot": glorot_uniform_,
    "he": he_normal_,
    "orthogonal": orthogonal_,
    "uniform": LECTURE_BOUND,
    "normal": normal_,
    "zeros": zeros_,
}


def initialise(init: Init, weight: Parameter, bias: Parameter | None, rng: Rng) -> None:
    """Fill a new layer's Parameters, which hold zeros, as its ``init`` argument says."""
    rng = generator(rng)
    if isinstance(init, str):
        if init not in BY_NAME:
            raise ArgumentError(
                f"Unknown init {init!r}. Use {', '.join(BY_NAME)}, a bound such as 0.1, or a "
                "function of nn.init."
            )
        init = BY_NAME[init]
    if callable(init):
        values = init(weight, rng=rng)
        if values is not None:  # a function may return the values, and not fill them in itself
            weight.assign(values)
        return
    bound = positive("init", init)
    uniform_(weight, -bound, bound, rng=rng)
    if bias is not None:  # to the lecture, a bias is the weight of an input that is always 1
        uniform_(bias, -bound, bound, rng=rng)
