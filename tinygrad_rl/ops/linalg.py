"""norm, solve, inv and det."""

from typing import Any

import numpy as np

from tinygrad_rl.errors import ArgumentError, ShapeError
from tinygrad_rl.operation import Value, builtin, rarely
from tinygrad_rl.ops.choices import where
from tinygrad_rl.ops.operands import as_floats, as_operand, value_of
from tinygrad_rl.ops.reductions import Axis, axes_of, max_, min_, sum_
from tinygrad_rl.ops.registry import implements
from tinygrad_rl.ops.shapes import squeeze
from tinygrad_rl.ops.spread import largest_size, length

#: Up to this size, higher derivatives of det go through minors, whose memory grows as n⁴.
_MINORS_LIMIT = 32


def _solve_rules(g: Value, x: Value, a: Value, b: Value) -> tuple[Value, Value]:
    by_b = _solve(a.mT, g)
    return -by_b @ x.mT, by_b


def _cofactors_by_minors(a: Value) -> Value:
    """Use the definition, which holds for singular matrices and can be differentiated again."""
    n = a.shape[-1]
    others = np.nonzero(~np.eye(n, dtype=bool))[1].reshape(n, n - 1)
    signs = (1 - 2 * (np.indices((n, n)).sum(0) % 2)).astype(a.dtype)
    return signs * _det(a[..., others[:, None, :, None], others[None, :, None, :]])


def _cofactors_by_svd(a: Value) -> Value:
    u, s, vt = np.linalg.svd(a)
    others = np.where(np.eye(a.shape[-1], dtype=bool), 1, s[..., None, :]).prod(-1)
    return np.sign(_det(u) * _det(vt))[..., None, None] * (u * others[..., None, :]) @ vt


def _cofactors(determinant: Value, a: Value) -> Value:
    """Return ∂det/∂a. The quick formula det·a⁻ᵀ fails where a is singular."""
    if not a.size:
        return a
    plain = isinstance(a, np.ndarray)
    if not plain and a.shape[-1] <= _MINORS_LIMIT:
        return _cofactors_by_minors(a)
    if not rarely(np.any(determinant == 0)):
        return determinant[..., None, None] * _inv(a).mT
    return _cofactors_by_svd(a) if plain and np.isfinite(a).all() else _cofactors_by_minors(a)


_solve = builtin("solve", np.linalg.solve, joint=_solve_rules, kind="linalg")
_inv = builtin("inv", np.linalg.inv, lambda g, y, a: -(y.mT @ g @ y.mT), kind="linalg")
_det = builtin(
    "det", np.linalg.det, lambda g, y, a: g[..., None, None] * _cofactors(y, a), kind="linalg"
)


def square_matrix(name: str, a: Any) -> Value:
    """Return the operand of a function, unless it is not square."""
    a = as_operand(a)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ShapeError(f"{name} needs a square matrix, or a stack of them, and got {a.shape}.")
    return a


implements(np.linalg.inv)(lambda a: _inv(square_matrix("inv", a)))
implements(np.linalg.det)(lambda a: _det(square_matrix("det", a)))


@implements(np.linalg.solve)
def solve(a: Any, b: Any) -> Value:
    """Return the x for which a @ x = b."""
    a, b = square_matrix("solve", a), as_operand(b)
    if b.shape[-2:][:1] != a.shape[-1:]:
        raise ShapeError(f"solve got shapes {a.shape} and {b.shape}. b needs {a.shape[-1]} rows.")
    return _solve(a, b[:, None])[..., 0] if b.ndim == 1 else _solve(a, b)


@implements(np.linalg.vector_norm)
def vector_norm(x: Value, *, axis: Axis = None, keepdims: bool = False, ord: Any = 2) -> Value:
    """Return (Σ |x|^ord)^(1/ord) over axes. At the origin its gradient is 0."""
    x = as_floats(x)
    if isinstance(ord, str):
        raise ArgumentError(f"A vector's norm needs a number as its order, and got {ord!r}.")
    order = float(ord)
    if order == 2:
        return length(x, axis=axes_of(x, axis), keepdims=keepdims)
    if order == 0:
        return sum_(abs(np.sign(x)), axis, keepdims=keepdims)
    if order == 1 or (order == np.inf and not x.size):
        return sum_(abs(x), axis, keepdims=keepdims)
    if np.isinf(order):
        return (max_ if order > 0 else min_)(abs(x), axis, keepdims=keepdims)
    axes = axes_of(x, axis)
    # ‖x‖ = c‖x / c‖ for any constant c, and this one keeps the powers in range.
    scale = largest_size(value_of(x), axes) if order > 1 else 1
    powers = where(x == 0, 0, abs(x) ** order) if 0 < order < 1 else abs(x / scale) ** order
    total = sum_(powers, axes, keepdims=True)
    result = scale * where(total == (0 if order > 0 else np.inf), 0, total ** (1 / order))
    return result if keepdims else squeeze(result, axes)


@implements(np.linalg.norm)
def norm(x: Value, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Value:
    """Return a vector norm or a matrix norm."""
    axes = axes_of(x, axis)
    if (ord is None and (axis is None or len(axes) <= 2)) or (len(axes) == 2 and ord == "fro"):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    if len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2:
        raise ShapeError(f"norm works over one axis or two, and got {axes} of shape {x.shape}.")
    if ord in (2, -2, "nuc"):
        values = np.linalg.svdvals(np.moveaxis(x, axes, (-2, -1)))
        result = vector_norm(values, axis=-1, ord=1 if ord == "nuc" else np.inf * ord)
        return np.expand_dims(result, axes) if keepdims else result
    if ord not in (1, -1, np.inf, -np.inf):
        return NotImplemented
    summed, compared = axes if abs(ord) == 1 else axes[::-1]
    totals = vector_norm(x, axis=summed, keepdims=True, ord=1)
    result = vector_norm(totals, axis=compared, keepdims=True, ord=np.inf * ord)
    return result if keepdims else squeeze(result, axes)


implements(np.linalg.matrix_norm)(
    lambda x, *, keepdims=False, ord="fro": norm(x, ord, (-2, -1), keepdims)
)
