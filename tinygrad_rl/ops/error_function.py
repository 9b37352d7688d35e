"""The values of erf and its relatives, which NumPy lacks.

They are arithmetic with no branch, so that ``jit`` compiles them into its loops.
"""

import math

import numpy as np

from tinygrad_rl.operation import Value
from tinygrad_rl.ops.shortcuts import bounded, constant, picked

#: Past this, erfc rounds to 0 even in float64.
_LAST = 28.0
#: Up to this size, erf comes from its Taylor series, since 1 − erfc would cancel.
_NEAR = 0.5
_TAYLOR = tuple(
    2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1))
    for k in range(12, -1, -1)
)


def _fitted(terms: int, last: float) -> tuple[float, ...]:
    """Return the polynomial P, highest power first, for which erfc(x) = exp(−x²) · t · P(t − ½).

    Here t = 3 / (3 + x). P meets ``math.erfc`` at the Chebyshev nodes of t, for x from 0 to last.
    """
    heights = (1 + np.cos(np.pi * np.arange(terms) / (terms - 1))) / 2
    nodes = 3 / (1 - heights * last / (3 + last)) - 3
    x = nodes.astype(np.float32).astype(np.float64)  # so short that its square is exact
    t, values = 3 / (3 + x), np.array([math.erfc(v) for v in x])
    return tuple(np.linalg.solve(np.vander(t - 0.5), values * np.exp(x * x) / t).tolist())


_SINGLE, _DOUBLE = _fitted(9, 10.0), _fitted(22, 26.0)


def polynomial(x: Value, coefficients: tuple[float, ...]) -> Value:
    """Evaluate by Horner's rule, with the highest power first."""
    total = x * constant(coefficients[0], x)
    total += constant(coefficients[1], x)
    for coefficient in coefficients[2:]:
        total *= x
        total += constant(coefficient, x)
    return total


def _tail(x: Value) -> Value:
    """Return erfc(|x|)."""
    size = bounded(np.minimum, abs(x), _LAST)
    t = 3 / (3 + size)
    return (
        np.exp(-size * size) * t * polynomial(t - 0.5, _DOUBLE if x.dtype.itemsize > 4 else _SINGLE)
    )


def erfc(x: Value) -> Value:
    """Return 1 − erf(x), which stays accurate where erf rounds to 1."""
    tail = _tail(x)
    return tail + (x < 0) * (2 - 2 * tail)  # np.where is slow on signs that it cannot predict


def erf(x: Value) -> Value:
    """Return 2/√π ∫ exp(−t²) dt, from 0 to x."""
    near = bounded(np.minimum, bounded(np.maximum, x, -_NEAR), _NEAR)
    series = near * polynomial(near * near, _TAYLOR if x.dtype.itemsize > 4 else _TAYLOR[-6:])
    return picked(near == x, series, np.sign(x) * (1 - _tail(x)))[()]


def ndtr(x: Value) -> Value:
    """Return Φ(x), the probability that a standard normal draw is below x."""
    return 0.5 * erfc(x * -math.sqrt(0.5))
