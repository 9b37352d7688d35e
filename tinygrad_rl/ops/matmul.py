"""The matrix product, in every rank. All other products are built on it."""

import math

import numpy as np

from tinygrad_rl.operation import Value, builtin
from tinygrad_rl.ops.registry import implements

_SMALL = 4096


def _product(a: Value, b: Value) -> Value:
    """Return a @ b. For small plain matrices, dot gives the same in half the time."""
    # dot treats a single element as a scale factor, and skips the product if it is 0.
    if type(a) is type(b) is np.ndarray and 1 < a.size <= _SMALL and 1 < b.size <= _SMALL:
        return a.dot(b) if a.ndim <= 2 and b.ndim <= 2 else np.matmul(a, b)
    return np.matmul(a, b)


def _as_rows(a: Value) -> Value:
    return a.reshape((math.prod(a.shape[:-1]), a.shape[-1]))


def _by_left(g: Value, y: Value, a: Value, b: Value) -> Value:
    if b.ndim == 1:
        return g[..., None] * b
    if a.ndim == 1:
        return _product(b, g) if b.ndim == 2 else (b @ g[..., None])[..., 0]
    return _product(g, b.mT)


def _by_right(g: Value, y: Value, a: Value, b: Value) -> Value:
    if a.ndim == 1:
        return g * a if b.ndim == 1 else a[:, None] * (g if b.ndim == 2 else g[..., None, :])
    if b.ndim == 1:
        return g @ a if a.ndim == 2 else g.reshape((g.size,)) @ _as_rows(a)
    if b.ndim == 2 and a.ndim > 2:  # one product over the whole batch, not one for each member
        return _as_rows(a).T @ _as_rows(g)
    return _product(a.mT, g)


matmul = builtin("matmul", _product, _by_left, _by_right, kind="linalg", symbol="@")
implements(np.matmul, np.linalg.matmul)(matmul)
