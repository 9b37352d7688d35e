"""Finds the rule that made a gradient inf or NaN. An element that is left out is not blamed."""

from collections.abc import Mapping, Sequence

import numpy as np

from tinygrad_rl.core import Tensor
from tinygrad_rl.core.graph import share_of
from tinygrad_rl.operation import Value


def not_finite(value: Value) -> Value:
    """Mark each inf and NaN."""
    return ~np.isfinite(value)


def is_elementwise(node: Tensor) -> bool:
    """Tell whether a node was computed element by element."""
    return node.op is not None and node.op.kind == "elementwise"


def origin_of_inf(
    leaf: Tensor, nodes: Sequence[Tensor], grads: Mapping[Tensor, Value]
) -> tuple[Tensor, Value]:
    """Follow a leaf's gradient up to the node whose rule first gave an inf or NaN.

    Return that node and what the rule gave, with 0 for each harmless element. If no rule is at
    fault, return the node at which finite shares overflowed, and None.
    """
    users: dict[Tensor, list[tuple[Tensor, int]]] = {node: [] for node in nodes}
    for node in reversed(nodes):
        for position, source in enumerate(node.inputs if node in grads else ()):
            if isinstance(source, Tensor):
                users[source].append((node, position))

    def is_certain(entry: tuple[Tensor, Value]) -> bool:
        """0 · inf may be the share of a left-out element, which counts as 0."""
        user, share = entry
        return not is_elementwise(user) or bool(np.any((share != 0) & (grads[user] != 0)))

    node = leaf
    while shares := [(y, s) for y, k in users[node] if np.any(s := _harmful_share(y, k, grads))]:
        node, share = max(shares, key=is_certain)
        inherited = not_finite(grads[node])
        own = np.where(inherited if is_elementwise(node) else inherited.any(), 0, share)
        if own.any():
            return node, own
    return node, None


def _harmful_share(node: Tensor, position: int, grads: Mapping[Tensor, Value]) -> Value:
    """Return the infs and NaNs that a node puts into the gradient of one input, and 0 elsewhere."""
    assert node.op is not None
    if (share := share_of(node, grads[node], position)) is None:
        return 0
    harmful = not_finite(share) & not_finite(grads[node.inputs[position]])
    if node.op.chosen is not None:
        harmful = harmful & node.op.chosen(position, *node.saved)
    return np.where(harmful, share, 0)
