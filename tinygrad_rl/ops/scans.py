"""Running sums and products, and differences. No rule divides by an element that may be 0."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.operation import Axes, Value, builtin, handler_of
from tinygrad_rl.ops.indexing import along
from tinygrad_rl.ops.joining import concatenate
from tinygrad_rl.ops.operands import as_operand, with_dtype
from tinygrad_rl.ops.reductions import Axis, axes_of, keep_dims, merged_last
from tinygrad_rl.ops.registry import implements
from tinygrad_rl.ops.shapes import broadcast_to, ravel, with_rank


def _reversed(x: Value, axis: int) -> Value:
    return x[along(axis, slice(None, None, -1))]


def _product_before(x: Value, axis: int) -> Value:
    """Return, at each position, the product of the elements that come before it."""
    first = np.ones_like(x[along(axis, slice(1))])
    return _cumprod(concatenate([first, x[along(axis, slice(-1))]], axis), axis=axis)


def _can_divide(y: Value) -> bool:
    """Tell whether products are plain arrays that lost no factor to 0, underflow or overflow."""
    if handler_of([y]) is not None or not y.size:
        return False
    sizes, limits = abs(y), np.finfo(y.dtype)
    return bool(sizes.min() > limits.tiny**0.5 and sizes.max() < limits.max**0.5)


def _product_of_others(g: Value, y: Value, x: Value, axis: Axes, keepdims: bool) -> Value:
    if _can_divide(y):
        return keep_dims(g * y, x, axis) / x
    rows = merged_last(x, axis)
    k = rows.ndim - 1
    others = _product_before(rows, k) * _reversed(_product_before(_reversed(rows, k), k), k)
    others = others.reshape((*rows.shape[:k], *[x.shape[j] for j in axis]))
    return keep_dims(g, x, axis) * np.moveaxis(others, range(k, x.ndim), axis)


def _cumprod_rule(g: Value, y: Value, x: Value, axis: int) -> Value:
    if _can_divide(y):
        return _sum_from_here(g * y, axis) / x
    # Solve later[i] = g[i] + x[i+1] · later[i+1] in log(n) passes that each double the reach.
    later, factor, reach = g, x[along(axis, slice(1, None))], 1
    while reach < x.shape[axis]:
        head, tail = along(axis, slice(-reach)), along(axis, slice(reach, None))
        done = later[along(axis, slice(-reach, None))]
        later = concatenate([later[head] + factor * later[tail], done], axis)
        factor, reach = factor[head] * factor[tail], 2 * reach
    return _product_before(x, axis) * later


def _sum_from_here(g: Value, axis: int) -> Value:
    return _reversed(_cumsum(_reversed(g, axis), axis=axis), axis)


_prod = builtin(
    "prod",
    lambda x, axis, keepdims: np.multiply.reduce(x, axis, keepdims=keepdims),
    _product_of_others,
    kind="reduction",
    symbol="Π",
)
_cumsum = builtin(
    "cumsum",
    lambda x, axis: x.cumsum(axis),
    lambda g, y, x, axis: _sum_from_here(g, axis),
    kind="move",
)
_cumprod = builtin("cumprod", lambda x, axis: x.cumprod(axis), _cumprod_rule, kind="reduction")


@implements(np.prod)
def prod(a: Value, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    """Multiply over axes."""
    return with_dtype(_prod(with_dtype(a, dtype), axis=axes_of(a, axis), keepdims=keepdims), dtype)


def _running(op: Any, a: Value, axis: int | None, dtype: Any) -> Value:
    a = ravel(a) if axis is None and a.ndim != 1 else with_rank(a, 1)
    return with_dtype(op(with_dtype(a, dtype), axis=normalize_axis_index(axis or 0, a.ndim)), dtype)


implements(np.cumsum)(lambda a, axis=None, dtype=None: _running(_cumsum, a, axis, dtype))
implements(np.cumprod)(lambda a, axis=None, dtype=None: _running(_cumprod, a, axis, dtype))


@implements(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Value:
    """Return a[i+1] − a[i] along an axis, n times over."""
    a = as_operand(a)
    if n < 0:
        raise ArgumentError(f"diff needs an order of 0 or more, and got n={n}.")
    axis = normalize_axis_index(axis, a.ndim)
    if n and (prepend is not None or append is not None):
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        parts = [as_operand(part) for part in (prepend, a, append) if part is not None]
        a = concatenate([part if part.ndim else broadcast_to(part, edge) for part in parts], axis)
    for _ in range(n):
        after, before = a[along(axis, slice(1, None))], a[along(axis, slice(-1))]
        a = after != before if a.dtype.kind == "b" else after - before
    return a
