"""A node of the graph: a value, and a record of how it was computed."""

import itertools
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np

from tinygrad_rl.operation import Params, Primitive, Value
from tinygrad_rl.ops.interface import ArrayInterface

next_order = itertools.count().__next__


class GraphNode(ArrayInterface):
    """What the backward pass needs to know of a Tensor. ``ArrayInterface`` gives it +, @ and so on.

    Edges point only from a node to its inputs, so a graph has no cycles.
    """

    __slots__ = {
        # Not _data: np.ma takes any attribute of that name for the value, and would cut the graph.
        "_array": "The value: an array that nothing writes to, a NumPy scalar or a traced value.",
        "_saved": "The values that the inputs had, since a weight may be assigned a new one later.",
        "inputs": "The operands of ``op``: nodes and Python numbers.",
        "op": "The primitive that made this node, or None for a leaf.",
        "order": "Grows with the time of creation, so a node's is above those of its inputs.",
        "params": "The settings of ``op``, such as ``axis``.",
        "requires_grad": "Whether gradients flow to this node. If so, we call it tracked.",
    }

    _array: Value
    _saved: Sequence[Value]
    inputs: tuple[Value, ...]
    op: Primitive | None
    order: int
    params: Params
    requires_grad: bool

    shape = property(attrgetter("_array.shape"), doc="The length of each axis.")
    dtype = property(attrgetter("_array.dtype"), doc="The NumPy type of the elements.")
    ndim = property(attrgetter("_array.ndim"), doc="The number of axes.")
    size = property(attrgetter("_array.size"), doc="The number of elements.")

    @property
    def saved(self) -> tuple[Any, ...]:
        """The values that the inputs had when this node was computed, read-only."""
        return tuple(map(read_only, self._saved))


AnyNode = TypeVar("AnyNode", bound=GraphNode)


def read_only(value: Value) -> Value:
    """Return a value that cannot be edited: a locked array, or a scalar for shape ()."""
    if type(value) is not np.ndarray:
        return value
    value.setflags(False)  # type: ignore[call-arg]  # write=False, in half the time
    return value if value.ndim else value[()]
