"""Elementwise operations that choose between their inputs."""

from typing import Any

import numpy as np

from tinygrad_rl.operation import Value, builtin
from tinygrad_rl.ops.elementwise import ufunc
from tinygrad_rl.ops.operands import as_operand, as_weak_operand, is_tensor
from tinygrad_rl.ops.registry import implements
from tinygrad_rl.ops.shortcuts import SMALL, constant, picked


def _share_if_larger(g: Value, a: Value, b: Value) -> Value:
    """Give all of g where a > b, and half of it on a tie."""
    return g * ((a > b).astype(g.dtype) + (a >= b)) * 0.5


def _clamp(x: Value, low: Value, high: Value) -> Value:
    if type(x) is np.ndarray and x.size > SMALL:  # one pass, but slower to call
        return x.clip(low, high)
    if type(x) is np.ndarray and type(low) is type(high) is float:
        low, high = constant(low, x), constant(high, x)
    return np.minimum(np.maximum(x, low), high)


def _taken_by_clip(position: int, x: Value, low: Value, high: Value) -> Value:
    if position == 0:
        return np.logical_not((x < low) | (x > high) | (low >= high))
    return np.logical_not(
        (x >= low) | (low >= high) if position == 1 else (x <= high) & (low < high)
    )


# A NaN input makes the output NaN, so it is taken: "chosen" asks that an input did not lose.
maximum = ufunc(
    np.maximum,
    lambda g, y, a, b: _share_if_larger(g, a, b),
    lambda g, y, a, b: _share_if_larger(g, b, a),
    symbol="max",
    chosen=lambda position, a, b: np.logical_not(b < a if position else a < b),
)
minimum = ufunc(
    np.minimum,
    lambda g, y, a, b: _share_if_larger(g, b, a),
    lambda g, y, a, b: _share_if_larger(g, a, b),
    symbol="min",
    chosen=lambda position, a, b: np.logical_not(b > a if position else a > b),
)
clamp = builtin(
    "clip",
    _clamp,
    lambda g, y, x, low, high: g * ((y == x) & (low < high)),
    lambda g, y, x, low, high: g * ((x < low) & (low < high)),
    lambda g, y, x, low, high: g * ((x > high) | (low >= high)),
    chosen=_taken_by_clip,
)
select = builtin(
    "where",
    picked,
    None,
    lambda g, y, condition, a, b: picked(condition, g, 0),
    lambda g, y, condition, a, b: picked(condition, 0, g),
    chosen=lambda position, condition, a, b: condition if position == 1 else ~condition,
)


@implements(np.where)
def where(condition: Any, *branches: Any) -> Value:
    """Take the first branch where the condition holds, and the second elsewhere."""
    flags = as_operand(condition)
    # Beside other Tensors, one of flags stays what it is, so that derivations can use its name.
    if flags.dtype.kind != "b" or not (type(flags) is np.ndarray or any(map(is_tensor, branches))):
        flags = flags != 0
    return select(flags, *map(as_weak_operand, branches)) if branches else np.nonzero(flags)


@implements(np.clip)
def clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Value:
    """Limit values to a range. On a bound, the gradient goes to the input."""
    a = as_operand(a)
    low, high = (min if a_min is None else a_min), (max if a_max is None else a_max)
    lowest, highest = -np.inf, np.inf
    if a.dtype.kind in "iu":  # an infinite bound would turn integers into floats
        lowest, highest = np.iinfo(a.dtype).min, np.iinfo(a.dtype).max
    return clamp(
        a,
        lowest if low is None else as_weak_operand(low),
        highest if high is None else as_weak_operand(high),
    )


@implements(np.fmax)
def fmax(a: Value, b: Value) -> Value:
    """The maximum that passes over NaN."""
    return where(np.isnan(a), b, where(np.isnan(b), a, maximum(a, b)))


@implements(np.fmin)
def fmin(a: Value, b: Value) -> Value:
    """The minimum that passes over NaN."""
    return where(np.isnan(a), b, where(np.isnan(b), a, minimum(a, b)))


@implements(np.copysign)
def copysign(a: Value, b: Value) -> Value:
    """The size of a with the sign of b."""
    dtype = np.result_type(*[getattr(x, "dtype", x) for x in (a, b)], 1.0)
    size = abs(as_operand(a).astype(dtype))
    return where(np.signbit(b), -size, size)


@implements(np.select)
def select_first(condlist: Any, choicelist: Any, default: Any = 0) -> Value:
    """Take each element from the first choice whose condition holds."""
    result = default
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        result = where(condition, choice, result)
    return result


@implements(np.nan_to_num)
def nan_to_num(
    x: Value, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Value:
    """Replace NaN and the infinities by finite numbers."""
    if x.dtype.kind != "f":
        return x
    largest = np.finfo(x.dtype).max
    return select_first(
        [np.isnan(x), x == np.inf, x == -np.inf],
        [nan, largest if posinf is None else posinf, -largest if neginf is None else neginf],
        x,
    )
