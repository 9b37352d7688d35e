"""Reading a recorded graph, for the parts that check, explain and draw it."""

from collections.abc import Iterable, Sequence
from operator import attrgetter

from tinygrad_rl.core import backward
from tinygrad_rl.core.tensor import Tensor
from tinygrad_rl.operation import Value
from tinygrad_rl.ops.indexing import dense


def sources_of(node: Tensor) -> list[Tensor]:
    """Return the inputs of a node that are Tensors."""
    return [source for source in node.inputs if isinstance(source, Tensor)]


def nodes_of(*roots: Tensor, since: int = 0) -> list[Tensor]:
    """Return some roots and all that they were computed from, oldest first.

    Nodes whose ``order`` is below ``since`` are left out, with all behind them.
    """
    found = set(roots)
    unvisited = list(found)
    while unvisited:
        for source in unvisited.pop().inputs:
            if isinstance(source, Tensor) and source not in found and source.order >= since:
                found.add(source)
                unvisited.append(source)
    return sorted(found, key=attrgetter("order"))


def dependents_of(root: Tensor, variables: Iterable[Tensor]) -> set[Tensor]:
    """Return the variables, and the nodes up to the root that depend on one of them."""
    reached = set(variables)
    for node in nodes_of(root, since=min((x.order for x in reached), default=root.order)):
        for source in node.inputs:
            if isinstance(source, Tensor) and source in reached:
                reached.add(node)
                break
    return reached


def reaches_tracked_leaf(root: Tensor) -> bool:
    """Tell whether a backward pass from the root would give any leaf a gradient."""
    user_of: dict[Tensor, Tensor | None] = {root: None}
    unvisited = [root] if root.requires_grad else []
    while unvisited:
        node = unvisited.pop()
        leaf = node if node.op is None else getattr(node, "_known_leaf", None)
        if leaf is not None and leaf.requires_grad:
            # Note it along the way, or a loop that asks at each round would walk all rounds before.
            while (user := user_of[node]) is not None:
                user._known_leaf, node = leaf, user
            return True
        for source in node.inputs:
            if isinstance(source, Tensor) and source.requires_grad and source not in user_of:
                user_of[source] = node
                unvisited.append(source)
    return False


def share_of(node: Tensor, g: Value, position: int) -> Value:
    """Return what a node's rule gives one input for the gradient g, or None if it has no rule.

    The result still has the shape that broadcasting gave it.
    """
    return dense(dict(backward.pull_back(node, g, {node.inputs[position]})).get(position))


def behind_stops(nodes: Sequence[Tensor], outputs: Sequence[Tensor]) -> set[Tensor]:
    """Return the nodes that reach the outputs only by way of a stopped node.

    There are none unless a function was recorded. A stop that the gradient meets is not among them.
    """
    if not any(node.stopped and node.op for node in nodes):
        return set()
    met = set(outputs)
    for node in reversed(nodes):
        if node in met and not node.stopped:
            met.update(sources_of(node))
    return set(nodes) - met
