"""The matrix product, in every rank. All other products are built on it."""

import math

import numpy as np

from tinygrad_rl.operation import Value, builtin
from tinygrad_rl.ops.registry import implements
from tinygrad_rl.ops.shortcuts import product, product_with_transpose


def _as_rows(a: Value) -> Value:
    return a.reshape((math.prod(a.shape[:-1]), a.shape[-1]))


def _by_left(g: Value, y: Value, a: Value, b: Value) -> Value:
    if b.ndim == 1:
        return g[..., None] * b
    if a.ndim == 1:
        return product(b, g) if b.ndim == 2 else (b @ g[..., None])[..., 0]
    return product_with_transpose(g, b)


def _by_right(g: Value, y: Value, a: Value, b: Value) -> Value:
    if a.ndim == 1:
        return g * a if b.ndim == 1 else a[:, None] * (g if b.ndim == 2 else g[..., None, :])
    if b.ndim == 1:
        return g @ a if a.ndim == 2 else g.reshape((g.size,)) @ _as_rows(a)
    if b.ndim == 2 and a.ndim > 2:  # one product over the whole batch, not one for each member
        return _as_rows(a).T @ _as_rows(g)
    return product(a.mT, g)


matmul = builtin("matmul", product, _by_left, _by_right, kind="linalg", symbol="@")
implements(np.matmul, np.linalg.matmul)(matmul)
