"""Backpropagation: the chain rule, applied to each node from the newest to the oldest."""

from __future__ import annotations

from collections.abc import Container
from heapq import heappop, heappush
from typing import Any

import numpy as np

from tinygrad_rl.core.masks import Masks
from tinygrad_rl.core.tensor import Tensor
from tinygrad_rl.errors import DTypeError, NoGraphError, ShapeError
from tinygrad_rl.operation import Value
from tinygrad_rl.ops.elementwise import identity
from tinygrad_rl.ops.indexing import gather, scatter
from tinygrad_rl.ops.shapes import unbroadcast

_SCALAR = np.float64


@np.errstate(all="ignore")  # an inf or NaN gradient is a result, and tg.diagnose finds its cause
def backpropagate(
    root: Tensor,
    seed: Value,
    *,
    within: Container[Tensor] | None = None,
    differentiable: bool = False,
) -> dict[Tensor, Value]:
    """Return the gradient of Σ seed·root at every node that it reaches. Nothing is changed.

    It reaches the tracked nodes, or those ``within`` a given set. If ``differentiable``, the rules
    run on Tensors, so that the gradients have graphs of their own.
    """
    grads = {root: seed}
    queue = [(-root.order, root)] if root.op is not None else []
    masks, masked = Masks(), False  # nothing is masked before the first np.where
    reads: dict[Tensor, list[Tensor]] = {}
    while queue:
        node = heappop(queue)[1]  # every user of this node is newer, so its gradient is complete
        if reads and node in reads:
            masks.carry_reads(node, reads[node])
            _add_reads(grads, node, reads.pop(node))
        op, saved, params = node.op, node._saved, node.params
        assert op is not None
        if differentiable:
            args = (grads[node], node, *map(_as_it_was, node.inputs, saved))
        else:
            args = (grads[node], node._array, *saved)
        masked = masked or op.chosen is not None
        rules = op.vjp
        joint = None if type(rules) is tuple else rules(*args, **params)  # type: ignore[operator]

        position = -1
        for source in node.inputs:
            position += 1
            if not isinstance(source, Tensor):
                continue
            if not (source.requires_grad if within is None else source in within):
                continue
            known = source in grads
            if joint is not None:
                part = joint[position]
            elif (rule := rules[position]) is None:  # type: ignore[index]
                continue
            elif known and op is gather:
                reads.setdefault(source, []).append(node)
                continue
            else:
                part = rule(*args, **params) if params else rule(*args)

            if masked:
                part = masks.carry(node, position, part, known)
            value = saved[position]
            if not type(part) is type(value) is _SCALAR:  # fitted here, so that no rule has to
                if part.shape != value.shape:
                    part = unbroadcast(part, value.shape)
                if part.dtype is not value.dtype:
                    part = _cast_for(source, value, part)

            if known:
                grads[source] = grads[source] + part  # never in place: parts share memory
            else:
                grads[source] = part
                if source.op is not None:
                    heappush(queue, (-source.order, source))
    for leaf, readers in reads.items():
        _add_reads(grads, leaf, readers)
    return grads


def _cast_for(source: Tensor, value: Value, part: Value) -> Value:
    if value.dtype.kind == "f":
        return part.astype(value.dtype, copy=False)
    if source.requires_grad:
        raise DTypeError(
            f"requires_grad was switched on for a Tensor of {source.dtype}, which cannot take a "
            "small step. Make it from floats, or with requires_grad=True."
        )
    return part


def _add_reads(grads: dict[Tensor, Value], source: Tensor, readers: list[Tensor]) -> None:
    """Add the gradients of many ``source[i]`` at once, or a loop over rows is quadratic."""
    indices = tuple(reader.params["index"] for reader in readers)
    parts = [grads[reader] for reader in readers]
    grads[source] = grads[source] + scatter(*parts, indices=indices, shape=source.shape)


def _as_it_was(source: Value, value: Value) -> Value:
    """Return an input as the forward pass saw it, even if it is a Parameter that has changed."""
    if not isinstance(source, Tensor) or source._array is value:
        return source
    earlier = identity(source)
    earlier._array = value
    earlier._saved = (value,)
    return earlier


def seed_for(root: Tensor, cotangent: Any = None) -> Value:
    """Return the gradient that a walk starts from: the cotangent, or 1 for a single number."""
    if cotangent is not None:
        return root._like_me(cotangent, "The cotangent")
    value = root._array
    if value.size != 1:
        first = ", ".join("0" * value.ndim)
        raise ShapeError(
            f"A gradient needs one number to differentiate, and got shape {value.shape}. Pick one "
            f"element, as in y[{first}], reduce with y.sum(), or give a cotangent of that shape."
        )
    return np.ones(value.shape, value.dtype) if value.ndim else value.dtype.type(1)


def accumulate_gradients(root: Tensor, cotangent: Any) -> None:
    """Do ``root.backward(cotangent)``. If a rule fails, no ``.grad`` has changed."""
    if not root.requires_grad:
        cause = f"its graph was cut by {root.stopped}" if root.stopped else "it recorded no graph"
        raise NoGraphError(
            f"backward() has nothing to differentiate: {cause}. Compute it from a Parameter or a "
            "Tensor with requires_grad=True, outside tg.no_grad()."
        )
    for node, grad in backpropagate(root, seed_for(root, cotangent)).items():
        node._grad = grad if node._grad is None or node.op is not None else node._grad + grad
