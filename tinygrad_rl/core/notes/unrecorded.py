"""Notes on the steps that leave no graph, so that errors and derivations can still speak of them.

Backpropagation reads none of this.
"""

from typing import Any, NamedTuple, TypeVar

from tinygrad_rl.core.modes import COPIES, RECORDING
from tinygrad_rl.core.node import GraphNode
from tinygrad_rl.operation import Params, Primitive, Value


class NotedNode(GraphNode):
    """A node with room for the notes."""

    __slots__ = {
        "_calls": "If set, the calls that returned this node: see ``calls.py``.",
        "_origin": "If set, the comparison that gave this constant: see ``ops/provenance.py``.",
        "_read": "If set, when a value was first compared or read: see ``comparisons.py``.",
        "backup": "If set, this is a TD target, and these are the numbers that it was made from.",
        "stopped": "What cut this value from its graph (such as 'detach'), or None.",
        "unrecorded_since": "If set, the order of its first use among constants alone.",
        "unrecorded_until": "If set, the order of its latest use among constants alone.",
    }

    _calls: tuple[Any, ...]
    _read: tuple[int, int, bool]
    _origin: Any
    backup: "Backup"
    stopped: str | None
    unrecorded_since: int
    unrecorded_until: int


_Noted = TypeVar("_Noted", bound=NotedNode)


def note_constant(
    node: _Noted, op: Primitive, operands: tuple[Value, ...], params: Params, tracked: bool
) -> _Noted:
    """Say why the result of a step is a constant, and mark the constants that went into it."""
    if not op.differentiable:
        node.stopped = params.get("reason")
    elif tracked:
        node.stopped = "no_grad"
    else:
        for x in operands:
            if isinstance(x, NotedNode):
                if x.stopped:
                    node.stopped = x.stopped
                elif RECORDING.get():
                    x.unrecorded_since = getattr(x, "unrecorded_since", node.order)
                    x.unrecorded_until = node.order
    return node


class Backup(NamedTuple):
    """The parts of a TD target: reward + discount · future, or the reward alone if terminated."""

    reward: Value
    discount: Value
    future: Value
    terminated: Value
    #: What a formula calls the future, such as "max Q′", and what that means.
    name: str
    meaning: str
    #: For one transition whose future is the largest of some values: those.
    choices: Value = None


class ValueCopy(NamedTuple):
    """A leaf was given the value of a Tensor, with no edge between them."""

    leaf: Any
    source: Any
    order: int
    under_no_grad: bool


def note_copy(leaf: GraphNode, source: Any, order: int) -> None:
    """Tell any ``tg.grad`` that is running, since it may be about to lose a gradient."""
    if (copies := COPIES.get()) is not None:
        copies.append(ValueCopy(leaf, source, order, not RECORDING.get()))
