"""The usual ufuncs of ``scipy.special``.

The gamma functions take their values from SciPy. Only a call of SciPy's own leads to them.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_rl.operation import Primitive, Value, builtin
from tinygrad_rl.ops import error_function
from tinygrad_rl.ops.activations import sigmoid, softplus
from tinygrad_rl.ops.choices import where
from tinygrad_rl.ops.registry import SCIPY_SPECIAL

#: The Bernoulli numbers B14, B12, ..., B2.
_BERNOULLI = (7 / 6, -691 / 2730, 5 / 66, -1 / 30, 1 / 42, -1 / 30, 1 / 6)


def _bell(x: Value) -> Value:
    return np.exp(-x * x) * (2 / math.sqrt(math.pi))


def _density(x: Value) -> Value:
    return np.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))


def _log_gamma(x: Value) -> Value:
    from scipy import special

    return special.gammaln(np.asarray(x))


@np.errstate(all="ignore")
def _trigamma(x: Value) -> Value:
    """Return Σ 1 / (x + k)² over k ≥ 0, many times sooner than SciPy's zeta does."""
    z = np.maximum(x, 1 - x)  # below ½, by the reflection formula
    r = 1 / (z + 10)  # ten terms, and then the asymptotic series for the rest
    total = r + r * r * (0.5 + r * error_function.polynomial(r * r, _BERNOULLI))
    for k in range(10):
        total += 1 / np.square(z + k)
    return np.where(
        x < 0.5, np.square(math.pi / np.sin(math.pi * (x - np.rint(x)))) - total, total
    )[()]


def _polygamma_values(x: Value, n: int) -> Value:
    """Return derivative n + 1 of log Γ."""
    from scipy import special

    if n == 1:
        return _trigamma(x)
    x = np.asarray(x)
    if n == 0:
        return special.digamma(x)
    return ((-1) ** (n + 1) * math.factorial(n) * special.zeta(n + 1, x)).astype(x.dtype)


erf = builtin("erf", error_function.erf, lambda g, y, x: g * _bell(x))
erfc = builtin("erfc", error_function.erfc, lambda g, y, x: -g * _bell(x))
ndtr = builtin("ndtr", error_function.ndtr, lambda g, y, x: g * _density(x), symbol="Φ")
polygamma: Primitive = builtin(
    "polygamma", _polygamma_values, lambda g, y, x, n: g * polygamma(x, n=n + 1)
)
gammaln = builtin("gammaln", _log_gamma, lambda g, y, x: g * polygamma(x, n=0))


def exact_gelu(x: Value) -> Value:
    """Return x · Φ(x)."""
    return x * ndtr(x)


def _xlogy(x: Value, y: Value) -> Value:
    """x · log y, and 0 where x is 0. Where log y is then not finite, both slopes are 0."""
    return x * np.log(where((x == 0) & ((y <= 0) | (y == np.inf)), 1, y))


def _xlog1py(x: Value, y: Value) -> Value:
    return x * np.log1p(where((x == 0) & ((y <= -1) | (y == np.inf)), 0, y))


def _entr(x: Value) -> Value:
    return where(x < 0, -np.inf, -_xlogy(abs(x), abs(x)))


def _on_floats(function: Callable[..., Value]) -> Callable[..., Value]:
    """Give a function its operands in one float dtype, as a ufunc has them."""

    def ufunc(*operands: Any) -> Value:
        dtype = np.result_type(*[getattr(x, "dtype", x) for x in operands], 1.0)
        arrays = [x if hasattr(x, "dtype") else dtype.type(x) for x in operands]
        return function(*[x.astype(dtype, copy=False) for x in arrays])

    return ufunc


_BY_NAME: dict[str, Callable[..., Value]] = {
    "expit": sigmoid,
    "log_expit": lambda x: -softplus(-x),
    "logit": lambda p: np.log(p) - np.log1p(-p),
    "erf": erf,
    "erfc": erfc,
    "ndtr": ndtr,
    "gammaln": gammaln,
    "betaln": lambda a, b: gammaln(a) + gammaln(b) - gammaln(a + b),
    "psi": lambda x: polygamma(x, n=0),  # digamma is another name for it
    "xlogy": _xlogy,
    "xlog1py": _xlog1py,
    "entr": _entr,
}
SCIPY_SPECIAL.update({name: _on_floats(function) for name, function in _BY_NAME.items()})
