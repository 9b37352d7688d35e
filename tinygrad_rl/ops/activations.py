"""Activations, and the functions that need care to stay finite."""

import functools
import math
from typing import Any

import numpy as np

from tinygrad_rl.operation import Primitive, Value, builtin
from tinygrad_rl.ops.choices import clamp
from tinygrad_rl.ops.elementwise import LN2, ufunc
from tinygrad_rl.ops.operands import as_floats, as_operand
from tinygrad_rl.ops.reductions import Axis, axes_of, keep_dims
from tinygrad_rl.ops.registry import implements
from tinygrad_rl.ops.shortcuts import bounded, constant, extremes, total, total_of_products

_GELU_1 = 2 * math.sqrt(2 / math.pi)
_GELU_3 = 0.044715 * _GELU_1


def stable_sigmoid(x: Value) -> Value:
    # Past the cap the result rounds to 1 anyway, and below it exp cannot overflow.
    e = np.exp(bounded(np.minimum, x, 10.0 if x.dtype.itemsize == 2 else 40.0))
    e /= constant(1, e) + e
    return e


def _leak(x: Value, slope: float) -> Value:
    if 0 < slope <= 1:  # np.where is many times slower, on signs that it cannot predict
        return np.maximum(x, x * slope)
    return np.where(x > 0, x, x * slope)


@functools.cache
def _largest(dtype: np.dtype[Any]) -> Any:
    return np.finfo(dtype).max


def _peak(x: Value, axis: tuple[int, ...]) -> Value:
    """Return the largest element, by which exp is scaled down. It is finite for a row of −inf."""
    return extremes(np.maximum, x, axis, True, initial=-_largest(x.dtype))


def shifted_exps(x: Value, axis: tuple[int, ...]) -> tuple[Value, Value, Value]:
    """Return x less its peak, the exps of that, and their total."""
    shifted = x - _peak(x, axis)
    e = np.exp(shifted)
    # The largest is 1, so only a row that is all masked comes to less.
    return shifted, e, bounded(np.maximum, total(e, axis), 1)


def _stable_logsumexp(x: Value, axis: tuple[int, ...], keepdims: bool) -> Value:
    shift = bounded(np.minimum, _peak(x, axis), _largest(x.dtype))
    with np.errstate(divide="ignore", over="ignore"):  # a row of −inf, or one that holds +inf
        result = np.log(total(np.exp(x - shift), axis)) + shift
    return result if keepdims else result.squeeze(axis)


def _stable_softmax(x: Value, axis: tuple[int, ...]) -> Value:
    _, e, sums = shifted_exps(x, axis)
    e /= sums
    return e


def _stable_log_softmax(x: Value, axis: tuple[int, ...]) -> Value:
    shifted, _, sums = shifted_exps(x, axis)
    shifted -= np.log(sums)
    return shifted


def _weight_of(a: Value, b: Value) -> Value:
    """Return exp(a) / (exp(a) + exp(b)), which is 0 for a masked a."""
    return np.where(a == -np.inf, 0, _sigmoid(a - b))


def _gelu_gate(x: Value) -> tuple[Value, Value]:
    """Return x within ±30, past which the gate is exactly 0 or 1, and that gate, Φ(x)."""
    near = clamp(x, -30.0, 30.0)
    return near, _sigmoid(near * (_GELU_1 + _GELU_3 * (near * near)))  # ½(1 + tanh u) = σ(2u)


def _gelu_rule(g: Value, y: Value, x: Value) -> Value:
    near, gate = _gelu_gate(x)
    return g * (gate + gate * (1 - gate) * near * (_GELU_1 + 3 * _GELU_3 * (near * near)))


def _silu_rule(g: Value, y: Value, x: Value) -> Value:
    gate = _sigmoid(x)
    return g * gate * (1 + clamp(x, -1e3, 1e3) * (1 - gate))  # bounded, or inf · 0 is NaN


_sigmoid = builtin("sigmoid", stable_sigmoid, lambda g, y, x: g * y * (1 - y), symbol="σ")
_relu = builtin(
    "relu",
    lambda x: bounded(np.maximum, x, 0),
    lambda g, y, x: g * (x > 0),
    chosen=lambda position, x: np.logical_not(x <= 0),
)
_leaky_relu = builtin(
    "leaky_relu", _leak, lambda g, y, x, slope: g * ((x <= 0).astype(g.dtype) * slope + (x > 0))
)
_softplus = builtin(
    "softplus",
    lambda x: bounded(np.maximum, x, 0) + np.log1p(np.exp(-abs(x))),
    lambda g, y, x: g * _sigmoid(x),
    slopes=("σ({0})",),
)
gelu = builtin("gelu", lambda x: bounded(np.maximum, x, -30.0) * _gelu_gate(x)[1], _gelu_rule)
silu = builtin("silu", lambda x: bounded(np.maximum, x, -1e3) * _sigmoid(x), _silu_rule)
logaddexp = ufunc(
    np.logaddexp, lambda g, y, a, b: g * _weight_of(a, b), lambda g, y, a, b: g * _weight_of(b, a)
)
implements(np.logaddexp2)(lambda a, b: logaddexp(a * LN2, b * LN2) / LN2)
_logsumexp = builtin(
    "logsumexp",
    _stable_logsumexp,
    lambda g, y, x, axis, keepdims: keep_dims(g, x, axis) * _softmax(x, axis=axis),
    kind="reduction",
)
_softmax: Primitive = builtin(
    "softmax",
    _stable_softmax,
    lambda g, y, x, axis: y * (g - total_of_products(g, y, axis)),
    kind="reduction",
)
_log_softmax = builtin(
    "log_softmax",
    _stable_log_softmax,
    lambda g, y, x, axis: g - np.exp(y) * total(g, axis),
    kind="reduction",
)


def sigmoid(x: Any) -> Value:
    """Return σ(x) = 1 / (1 + exp(−x)), with no overflow.

    >>> sigmoid([-1000.0, 0.0, 1000.0])
    array([0. , 0.5, 1. ])
    """
    return _sigmoid(as_floats(x))


def relu(x: Any) -> Value:
    """Return max(x, 0). Its slope at 0 is 0."""
    return _relu(as_operand(x))


def leaky_relu(x: Any, slope: float = 0.01) -> Value:
    """Return x where x > 0, and slope · x elsewhere."""
    return _leaky_relu(as_floats(x), slope=slope if type(slope) is float else float(slope))


def softplus(x: Any) -> Value:
    """Return log(1 + exp(x)), with no overflow."""
    return _softplus(as_floats(x))


def logsumexp(x: Any, axis: Axis = None, *, keepdims: bool = False) -> Value:
    """Return log Σ exp(x), with no overflow. An entry of −inf counts as absent."""
    x = as_floats(x)
    return _logsumexp(x, axis=axes_of(x, axis), keepdims=keepdims)


def softmax(x: Any, axis: Axis = -1) -> Value:
    """Return exp(x) / Σ exp(x). An entry of −inf gets probability 0.

    >>> softmax([0.0, -np.inf, 0.0])
    array([0.5, 0. , 0.5])
    """
    x = as_floats(x)
    return _softmax(x, axis=axes_of(x, axis))


def log_softmax(x: Any, axis: Axis = -1) -> Value:
    """Return x − log Σ exp(x), which stays accurate where softmax rounds to 0."""
    x = as_floats(x)
    return _log_softmax(x, axis=axes_of(x, axis))
