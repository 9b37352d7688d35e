"""Backpropagation: the chain rule, applied to each node from the newest to the oldest.

    ∂L/∂x = Σ ∂L/∂y · ∂y/∂x,   summed over every node y that has x as an input

``pull_back`` gives the terms of that sum, which we call shares, and ``walk`` adds them up.
"""

from collections.abc import Callable, Container, Sequence
from heapq import heappop, heappush
from typing import TypeAlias

import numpy as np

from tinygrad_rl.core.node import AnyNode, GraphNode
from tinygrad_rl.errors import DTypeError
from tinygrad_rl.operation import Value
from tinygrad_rl.ops.elementwise import identity
from tinygrad_rl.ops.indexing import SparseGradient
from tinygrad_rl.ops.shapes import unbroadcast

#: Pairs of an input's position and its share of a gradient.
Shares: TypeAlias = list[tuple[int, Value]]

_SCALAR = np.float64


def pull_back(
    node: GraphNode,
    g: Value,
    within: Container[GraphNode] | None = None,
    values: Sequence[Value] | None = None,
) -> Shares:
    """Given g = ∂L/∂y at a node y, return the share g · ∂y/∂x of each input x.

    The inputs are the tracked ones, or those ``within`` a set. A rule reads y and the inputs as the
    forward pass left them, unless other ``values`` are given for them.
    """
    op, params = node.op, node.params
    assert op is not None
    args = (g, node._array, *node._saved) if values is None else (g, *values)
    rules = op.rules(args, params)
    shares = []
    for position, x in enumerate(node.inputs):
        wanted = isinstance(x, GraphNode) and (x.requires_grad if within is None else x in within)
        if wanted and (rule := rules[position]) is not None:
            shares.append((position, rule(*args, **params) if params else rule(*args)))
    return shares


def walk(
    root: AnyNode, seed: Value, pull_back: Callable[[AnyNode, Value], Shares] = pull_back
) -> dict[AnyNode, Value]:
    """Given ∂L/∂root, return ∂L/∂x for every node x behind the root. Nothing is changed."""
    grads = {root: seed}
    waiting = [(-root.order, root)]
    while waiting:
        # Take the newest node. All its users are newer still, so its sum is complete.
        y = heappop(waiting)[1]
        g = grads[y]
        if type(g) is SparseGradient:
            g = grads[y] = g.dense()
        if y.op is None:
            continue
        for position, share in pull_back(y, g):
            x, value = y.inputs[position], y._saved[position]
            if not type(share) is type(value) is _SCALAR:  # two plain numbers always fit
                share = fitted(share, value, x)
            if x in grads:
                grads[x] = grads[x] + share
            else:
                grads[x] = share
                heappush(waiting, (-x.order, x))
    return grads


def fitted(share: Value, value: Value, x: GraphNode) -> Value:
    """Give a share the shape and dtype of its input's value, so that no rule has to.

    Broadcasting used an element many times, so the shares of those uses add up.
    """
    if share.shape != value.shape:
        share = unbroadcast(share, value.shape)
    if share.dtype is value.dtype:
        return share
    if value.dtype.kind == "f":
        return share.astype(value.dtype, copy=False)
    if x.requires_grad:
        raise DTypeError(
            f"requires_grad was switched on for a Tensor of {x.dtype}, which cannot take a "
            "small step. Make it from floats, or with requires_grad=True."
        )
    return share


def as_nodes(node: GraphNode) -> list[Value]:
    """Return the ``values`` for ``pull_back`` under which the shares get graphs of their own.

    Those graphs can be walked in turn, which is all that higher derivatives need.
    """
    values: list[Value] = [node]
    for x, value in zip(node.inputs, node._saved, strict=True):
        if isinstance(x, GraphNode) and x._array is not value:  # a weight that has changed since
            x = identity(x)
            x._array, x._saved = value, (value,)
        values.append(x)
    return values
