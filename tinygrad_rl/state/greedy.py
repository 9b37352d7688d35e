"""An index that an ``argmax`` gave, as a step of a recorded function.

An index is a plain array, so a graph loses what chose it: in Double DQN, a whole network.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_rl.core import Tensor
from tinygrad_rl.core.graph import behind_stops, nodes_of
from tinygrad_rl.operation import Primitive, Value
from tinygrad_rl.ops.indexing import gather
from tinygrad_rl.ops.provenance import RESHAPES, Origin, origin_of


def _at_argmax(values: Value, chooser: Value, keep: bool) -> Value:
    picked = np.take_along_axis(values, np.argmax(chooser, axis=-1, keepdims=True), axis=-1)
    return picked if keep else picked[..., 0]


def _rule(g: Value, y: Value, values: Value, chooser: Value, keep: bool) -> Value:
    chosen = np.arange(values.shape[-1]) == np.argmax(chooser, axis=-1, keepdims=True)
    return np.where(chosen, g if keep else g[..., None], 0)


#: In each row of ``values``, the element where ``chooser`` is largest. It may ``keep`` that axis.
at_argmax = Primitive("at_argmax", _at_argmax, (_rule, None), "custom", "at_argmax", selects=True)


def join_choosers(outputs: Sequence[Tensor]) -> None:
    """Join each index that no gradient reaches to the tensor whose ``argmax`` it is."""
    nodes = nodes_of(*outputs)
    behind = behind_stops(nodes, outputs)
    for node in nodes:
        if (
            node.op is gather
            and node.params["index"]
            and (node in behind or not node.requires_grad)
        ):
            chooser = _chooser_of(origin_of(node.params["index"][-1]))
            if chooser is not None and _picks_the_best(node, chooser):
                _join(node, chooser)


def _chooser_of(origin: Any) -> Tensor | None:
    """Return the tensor along whose last axis an ``argmax`` was taken."""
    while isinstance(origin, Origin) and origin.function in RESHAPES:
        origin = origin.operands[0]
    if not isinstance(origin, Origin) or origin.function is not np.argmax:
        return None
    compared, *more = origin.operands
    chooser: Tensor | None = compared.node()
    axis = more[0] if more else origin.settings.get("axis")
    if chooser is None or not (axis in (-1, chooser.ndim - 1) or chooser.ndim == 1):
        return None
    return chooser


def _picks_the_best(node: Tensor, chooser: Tensor) -> bool:
    if np.shape(node.saved[0]) != chooser.shape or chooser.ndim not in (1, 2):
        return False
    places = np.arange(chooser.size).reshape(chooser.shape)
    best = _at_argmax(places, chooser.data, node.ndim == chooser.ndim)
    return np.array_equal(places[node.params["index"]], best)


def _join(node: Tensor, chooser: Tensor) -> None:
    node._saved = (node.saved[0], chooser.data)
    node.op, node.inputs = at_argmax, (node.inputs[0], chooser)
    node.params = {"keep": node.ndim == chooser.ndim}
