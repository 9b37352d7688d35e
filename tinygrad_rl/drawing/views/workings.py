"""A step worked with its numbers, where its formula alone says too little."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from tinygrad_rl.core import Tensor
from tinygrad_rl.drawing.grids import grid_of
from tinygrad_rl.drawing.picture import Row
from tinygrad_rl.drawing.views.groups import Group
from tinygrad_rl.drawing.views.steps import StepGraph
from tinygrad_rl.nn import Conv2d
from tinygrad_rl.typesetting.formula import Number, Sum, chained
from tinygrad_rl.typesetting.labels import LabelStyle

_MOST_TERMS = 4


def workings_of(steps: StepGraph, group: Group, write: LabelStyle) -> list[Row]:
    """Return the rows that stand between a step's formula and its result."""
    if group.call and isinstance(group.call.function, Conv2d):
        return _kernel_on_image(steps, group, write)
    node = group.nodes[-1]
    if not hasattr(node, "backup"):
        return []
    rows = target_rows(node, write, range(min(node.size, _MOST_TERMS)))
    if node.size > len(rows):
        ended = np.count_nonzero(np.broadcast_to(node.backup.terminated, node.shape))
        rows.append(Row("note", "", f"first {len(rows)} of {node.size:,}; {ended:,} terminated"))
    return rows


def target_rows(node: Tensor, write: LabelStyle, transitions: Iterable[int]) -> list[Row]:
    """Return a TD target's sum with its numbers, for each of some transitions."""
    parts = [np.broadcast_to(x, node.shape).flat for x in (*node.backup[:4], node.data)]
    rows = []
    for k in transitions:
        reward, discount, future, ended, value = (Number(float(part[k])) for part in parts)
        left = (
            "terminated, so r" if ended.value else write(Sum((reward, chained(discount, future))))
        )
        rows.append(Row("value", "", f"{left} = {write(value)}"))
    return rows


def _kernel_on_image(steps: StepGraph, group: Group, write: LabelStyle) -> list[Row]:
    """Lay the first kernel on the first image, where it gives the first output."""
    assert group.call is not None
    layer, result = group.call.function, group.nodes[-1]
    given = next(iter([*group.call.args, *group.call.kwargs.values()]))
    if given is None or not result.size or layer.weight not in steps.group_of:
        return []
    images = np.asarray(steps.value(given) if isinstance(given, Tensor) else given, float)
    kernels = steps.value(layer.weight)
    image, kernel = images[(0,) * (images.ndim - 2)], kernels[0, 0]
    image = np.pad(image, layer._margins)
    window = np.ix_(
        *(gap * np.arange(n) for gap, n in zip(layer.dilation, kernel.shape, strict=True))
    )
    covered = np.zeros(image.shape, bool)
    covered[window] = True
    short = LabelStyle(min(write.digits, 2)).number
    grid = grid_of(image, short, covered)
    if grid.texts is not None:
        products = np.frompyfunc(lambda x, w: f"{short(x)}×{short(w)}", 2, 1)
        grid.texts[0][window] = products(image[window], kernel)
    channels = "" if kernels.shape[1] == 1 else f"channel 1 of {kernels.shape[1]}"
    rows = [Row("value", "kernel on image", channels, grid=grid)]
    if not channels and kernel.size <= _MOST_TERMS:
        pairs = zip(image[window].ravel(), kernel.ravel(), strict=True)
        terms: list[Any] = [chained(Number(x), Number(float(w))) for x, w in pairs]
        terms += [] if layer.bias is None else [Number(float(steps.value(layer.bias)[0]))]
        total = f"{write(Sum(tuple(terms)))} = {write.number(result.data.flat[0])}"
        rows.append(Row("note", "", f"first output: {total}"))
    return rows
