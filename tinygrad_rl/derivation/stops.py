"""The graph of a recorded function with its stops taken out."""

from collections.abc import Iterable
from typing import Any

from tinygrad_rl.core import Tensor
from tinygrad_rl.core.graph import nodes_of, sources_of
from tinygrad_rl.core.notes.calls import calls_of, note_call
from tinygrad_rl.core.tensor import new_node
from tinygrad_rl.errors import NoGraphError
from tinygrad_rl.ops.elementwise import identity, stop_gradient
from tinygrad_rl.trees import map_leaves


def require_history(stops: Iterable[Tensor]) -> None:
    """Refuse the true gradient of a graph that ends at its stops."""
    if any(stop.op is None for stop in stops):
        raise NoGraphError(
            "The true gradient needs what lies behind the stops, and a Tensor's graph ends there. "
            "Give a function that computes both the target and the loss, as in lambda: loss(...)."
        )


def without_stops(root: Tensor) -> dict[Tensor, Tensor]:
    """Return for each node of a recorded function its twin in a graph where nothing stops.

    Leaves are their own twins. The gradient there is the true one: for ½δ², the residual gradient.
    """
    twins: dict[Tensor, Tensor] = {}

    def twin_of(x: Any) -> Any:
        return twins.get(x, x) if isinstance(x, Tensor) else x

    for node in nodes_of(root):
        if node.op is None:
            twins[node] = node
            continue
        inputs = tuple(map(twin_of, node.inputs))
        op, params = (identity, {}) if node.op is stop_gradient else (node.op, node.params)
        twin = twins[node] = new_node(node.data, op, inputs, node.saved, params)
        twin.name, twin.order = node.name, node.order
        twin.requires_grad = node.dtype.kind == "f" and any(
            x.requires_grad for x in sources_of(twin)
        )
        for call in reversed(calls_of(node)):  # so that a convolution stays one step
            given = map_leaves(twin_of, (call.args, dict(call.kwargs)))
            note_call(twin, call.function, call.since, *given)
    return twins
