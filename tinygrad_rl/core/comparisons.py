"""Notes on the comparisons that were made of tracked tensors.

``x > 0`` and ``argmax`` give plain arrays, which a graph then holds as constants. With these notes
a derivation can write them as what they are. Backpropagation reads none of this.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_rl.core.node import next_order
from tinygrad_rl.core.unrecorded import NotedNode
from tinygrad_rl.operation import NO_PARAMS, Params, Primitive

COMPARISONS = frozenset(
    [np.greater, np.greater_equal, np.less, np.less_equal, np.equal, np.not_equal]
) | {np.argmax, np.argmin, np.argsort}
#: How many steps of a compared value are described, and how many notes a node keeps.
_DEPTH, _KEPT = 3, 4


class Compared(NamedTuple):
    """A compared tensor, with its last steps: no graph holds the abs(x) of abs(x) < 1."""

    node: Callable[[], Any]
    op: Primitive | None = None
    inputs: Sequence[Any] = ()
    params: Params = NO_PARAMS


class NotedComparison(NamedTuple):
    """One comparison, and its place among the orders of the nodes."""

    function: Callable[..., Any]
    operands: Sequence[Any]
    settings: Params
    order: int


def note_comparison(
    function: Callable[..., Any], operands: Sequence[Any], settings: Params
) -> None:
    """Leave a note on the tracked operands, and on the nodes that they were just computed from."""
    readers: list[NotedNode] = []

    def described(x: Any, depth: int) -> Any:
        if not isinstance(x, NotedNode):
            return x
        if not x.requires_grad:
            return Compared(lambda: x)
        readers.append(x)
        if x.op is None or not depth or len(x.inputs) > 2:
            return Compared(weakref.ref(x))
        return Compared(weakref.ref(x), x.op, [described(y, depth - 1) for y in x.inputs], x.params)

    parts = [described(x, _DEPTH) for x in operands]
    if readers:
        note = NotedComparison(function, parts, settings, next_order())
        for node in readers:
            node._comparisons = (note, *comparisons_of(node)[: _KEPT - 1])


def comparisons_of(node: NotedNode) -> tuple[NotedComparison, ...]:
    """Return the latest comparisons that read a node, directly or a few steps later."""
    return getattr(node, "_comparisons", ())
