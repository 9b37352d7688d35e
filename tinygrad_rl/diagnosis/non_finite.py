"""The first inf or NaN that reaches the loss or a gradient. One that is masked out does no harm."""

import heapq
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tinygrad_rl.checking.infinities import is_elementwise, not_finite, origin_of_inf
from tinygrad_rl.core import Tensor
from tinygrad_rl.core.graph import share_of
from tinygrad_rl.diagnosis.findings import Finding, at_element, label
from tinygrad_rl.operation import Value
from tinygrad_rl.ops.shapes import unbroadcast

_POSITIVE = "Keep its input above 0: add a small constant, or guard it with np.where."
_MENDS = {
    "log": f"{_POSITIVE} For the log of a probability, use tg.log_softmax or tg.softplus.",
    **dict.fromkeys(["log2", "log10", "sqrt"], _POSITIVE),
    **dict.fromkeys(
        ["divide", "reciprocal"],
        "Keep the divisor away from 0: add a small constant, or guard it with np.where.",
    ),
    "exp": "Use tg.sigmoid, tg.softplus, tg.softmax or tg.logsumexp, which cannot overflow.",
    "power": "Keep the base above 0 and of moderate size, or guard it with np.where.",
}
_GENERAL_MEND = "Keep its inputs in range: scale the data, lower lr, or guard it with np.where."
#: These read an input of −inf as absent.
_MASKING = ("softmax", "logsumexp", "logaddexp", "max", "maximum")


class _Origin(NamedTuple):
    """An inf or NaN that no input explains. ``step`` shows how the node was computed."""

    node: Tensor
    step: Tensor
    element: tuple[int, ...]
    value: float


def _first(flags: Value) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(np.argmax(flags), np.shape(flags))))


def _culprits(node: Tensor, affected: Value, position: int) -> Value:
    """Mark the non-finite elements of one input that went into the affected elements of a node."""
    op, value = node.op, node.saved[position]
    assert op is not None
    bad = not_finite(value)
    if op.name in _MASKING or (op.name == "log_softmax" and np.isnan(node.data).any()):
        bad = bad & ((value != -np.inf) | np.all(value == -np.inf))
    if not bad.any():
        return bad
    if op.chosen is not None:
        affected = affected & op.chosen(position, *node.saved)
    if op.kind == "move":
        affected = share_of(node, affected.astype(float), position)
    elif op.kind != "elementwise":
        return bad
    return bad & (unbroadcast(affected, value.shape) != 0)


def _origins(root: Tensor, histories: Mapping[Tensor, Tensor]) -> list[_Origin]:
    """Follow the root's non-finite elements back to where they began. The oldest comes first."""
    values, affected, queue = (
        {root: root.data},
        {root: not_finite(root.data)},
        [(-root.order, root)],
    )
    origins = []
    while queue:
        node = heapq.heappop(queue)[1]
        step, inherited = histories.get(node, node), False
        for position, source in enumerate(step.inputs):
            if not isinstance(source, Tensor):
                continue
            culprits = _culprits(step, affected[node], position)
            if not culprits.any():
                continue
            inherited = True
            if source not in affected:
                values[source] = step.saved[position]
                heapq.heappush(queue, (-source.order, source))
            affected[source] = affected.get(source, False) | culprits
        if not inherited:
            index = _first(affected[node])
            origins.append(_Origin(node, step, index, values[node][index]))
    return origins[::-1]


def _inputs_text(node: Tensor, index: tuple[int, ...]) -> str:
    """Describe what an operation was given for one element of its result."""
    if is_elementwise(node) or all(np.shape(x) == node.shape for x in node.saved):
        shown = [f"{np.broadcast_to(x, node.shape)[index]:.4g}" for x in node.saved]
        return f"the input{'s' * (len(shown) > 1)} {' and '.join(shown)}"
    return f"inputs as large as {max(np.max(np.abs(x), initial=0) for x in node.saved):.4g}"


def _forward(origin: _Origin) -> Finding:
    node, step, index, value = origin
    what = f"{value}{at_element(index)}"
    if step.op is not None:
        mend = _MENDS.get(step.op.name, _GENERAL_MEND)
        cause = f"{step.op.name} gives {what} for {_inputs_text(step, index)}. {mend}"
    elif node.requires_grad:
        mend = "If training put it there, look for a NaN in the data, or lower lr."
        cause = f"{label(node)} already holds {what}. {mend}"
    elif node.stopped:
        cause = f"a value cut off by {node.stopped} holds {what}. Diagnose a function to see why."
    else:
        cause = f"{label(node)} already holds {what}. Clean or mask that data."
    return Finding("non_finite", f"In the forward pass, {cause}", node)


def _backward(node: Tensor, share: Value) -> Finding:
    if node.op is None or share is None:
        cause = f"the gradients of {label(node)} add up to more than {node.dtype} holds"
        mend = "Scale the loss down."
    else:
        index, mend = _first(share != 0), _MENDS.get(node.op.name, _GENERAL_MEND)
        cause = (
            f"the derivative of {node.op.name} is {share[index]}{at_element(index)} "
            f"for {_inputs_text(node, index)}"
        )
    return Finding("non_finite", f"In the backward pass, {cause}. {mend}", node)


def first_non_finite(
    root: Tensor,
    nodes: Sequence[Tensor],
    grads: Mapping[Tensor, Value],
    histories: Mapping[Tensor, Tensor],
) -> Iterator[Finding]:
    """Report the cause of a loss that is not finite, or else of a gradient that is not."""
    if not_finite(root.data).any():
        first, *later = _origins(root, histories)
        if first.node.op is None and first.node.requires_grad:  # bad data may have caused it
            data = (x for x in later if x.step.op is None and not x.node.requires_grad)
            yield from itertools.islice((_forward(x) for x in data if not x.node.stopped), 1)
        yield _forward(first)
    elif leaves := [x for x, grad in grads.items() if x.op is None and not_finite(grad).any()]:
        yield _backward(*origin_of_inf(leaves[0], nodes, grads))
