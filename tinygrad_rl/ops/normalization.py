"""z = w · (x − mean) / √(variance + eps) + b, as LayerNorm and BatchNorm have it."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_rl.operation import Axes, Value
from tinygrad_rl.ops.compound import compound
from tinygrad_rl.ops.reductions import count_of
from tinygrad_rl.ops.shortcuts import constant, into, total, total_of_products
from tinygrad_rl.ops.spread import center, sum_of_squares


@functools.lru_cache(maxsize=64)
def _joins_the_scale(shape: tuple[int, ...], rank: int, axes: Axes) -> bool:
    """Tell whether w, of a shape, is the same along the axes. Then it needs no pass of its own."""
    return all(shape[k - rank] == 1 for k in axes if rank - k <= len(shape))


def _normalize(x: Value, *affine: Value, axes: Axes, eps: float) -> tuple[Value, Any]:
    deviations = center(x, axis=axes)
    variance = sum_of_squares(deviations, axis=axes, keepdims=True, divisor=count_of(x, axes))
    scale = (variance + constant(eps, variance)) ** -0.5
    if not affine or _joins_the_scale(affine[0].shape, x.ndim, axes):
        unit, z = None, deviations * (scale * affine[0] if affine else scale)
    else:
        unit = deviations * scale
        z = unit * affine[0]
    return z + affine[1] if affine[1:] else z, (variance, scale, deviations, unit)


def _shares(
    g: Value, by_products: Callable[[], Any], x: Value, *affine: Value, axes: Axes, eps: float
) -> Any:
    """With u for x normalised and h = g · w: ∂L/∂x = (h − mean(h) − u · mean(h · u)) · scale."""
    _, scale, deviations, unit = by_products()
    h, count = g if unit is None else g * affine[0], constant(count_of(x, axes) or 1, g)
    h_total, along_unit = total(h, axes), total_of_products(h, deviations, axes) * scale

    def by_input() -> Value:
        share = into(np.add, h - deviations * (along_unit * scale / count), h_total / -count)
        return into(np.multiply, share, scale * affine[0] if affine and unit is None else scale)

    if unit is None:
        return [by_input, lambda: along_unit, lambda: h_total][: 1 + len(affine)]
    return [by_input, lambda: g * unit, lambda: g][: 1 + len(affine)]


#: Of x, and if they are given, of w and of b, which has the shape of w.
normalize = compound("normalize", _normalize, _shares, kind="reduction")
