"""The first inf or NaN that spoils the loss or a gradient. One that is masked out does no harm."""

import heapq
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tinygrad_rl.core import Tensor
from tinygrad_rl.core.graph import pull_back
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


def _bad(value: Value) -> Value:
    return ~np.isfinite(value)


def _first(flags: Value) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(np.argmax(flags), np.shape(flags))))


def _culprits(node: Tensor, spoiled: Value, position: int) -> Value:
    """Mark the non-finite elements of one input that went into the spoiled elements of a node."""
    op, value = node.op, node._saved[position]
    assert op is not None
    bad = _bad(value)
    if op.name in _MASKING or (op.name == "log_softmax" and np.isnan(node._data).any()):
        bad = bad & ((value != -np.inf) | np.all(value == -np.inf))
    if not bad.any():
        return bad
    if op.chosen is not None:
        spoiled = spoiled & op.chosen(position, *node._saved)
    if op.kind == "move":
        spoiled = pull_back(node, spoiled.astype(float), position)
    elif op.kind != "elementwise":
        return bad
    return bad & (unbroadcast(spoiled, value.shape) != 0)


def _origin(root: Tensor, histories: Mapping[Tensor, Tensor]) -> tuple[Tensor, Value, Value]:
    """Follow the root's non-finite elements back to the oldest node that has a part in them.

    Return that node, its value in the forward pass, and which of its elements are to blame.
    """
    values, spoiled, queue = {root: root._data}, {root: _bad(root._data)}, [(-root.order, root)]
    while queue:
        node = heapq.heappop(queue)[1]
        step = histories.get(node, node)
        for position, source in enumerate(step.inputs):
            if not isinstance(source, Tensor):
                continue
            culprits = _culprits(step, spoiled[node], position)
            if source in spoiled:
                spoiled[source] = spoiled[source] | culprits
            elif culprits.any():
                values[source], spoiled[source] = step._saved[position], culprits
                heapq.heappush(queue, (-source.order, source))
    return node, values[node], spoiled[node]


def _inputs_text(node: Tensor, index: tuple[int, ...]) -> str:
    """Describe what an operation was given for one element of its result."""
    assert node.op is not None
    if node.op.kind == "elementwise" or all(np.shape(x) == node.shape for x in node._saved):
        shown = [f"{np.broadcast_to(x, node.shape)[index]:.4g}" for x in node._saved]
        return f"the input{'s' * (len(shown) > 1)} {' and '.join(shown)}"
    return f"inputs as large as {max(np.max(np.abs(x), initial=0) for x in node._saved):.4g}"


def _forward(root: Tensor, histories: Mapping[Tensor, Tensor]) -> Finding:
    node, value, spoiled = _origin(root, histories)
    step, index = histories.get(node, node), _first(spoiled)
    what = f"{value[index]}{at_element(index)}"
    if step.op is not None:
        mend = _MENDS.get(step.op.name, _GENERAL_MEND)
        cause = f"{step.op.name} gives {what} for {_inputs_text(step, index)}. {mend}"
    elif node.requires_grad:
        cause = f"{label(node)} already holds {what}. If training put it there, lower lr."
    elif node.stopped:
        cause = f"a value cut off by {node.stopped} holds {what}. Diagnose a function to see why."
    else:
        cause = f"{label(node)} already holds {what}. Clean or mask that data."
    return Finding("non_finite", f"In the forward pass, {cause}", node)


def _backward(nodes: Sequence[Tensor], grads: Mapping[Tensor, Value]) -> Finding:
    spoiled = {node for node, grad in grads.items() if _bad(grad).any()}
    for node in reversed(nodes):
        if node.op is None or node not in grads:
            continue
        for position, source in enumerate(node.inputs):
            if not (isinstance(source, Tensor) and source in spoiled):
                continue
            part = pull_back(node, grads[node], position)
            bad = False if part is None else _bad(part) & _bad(grads[source])
            if np.any(bad):
                index = _first(bad)
                cause = (
                    f"In the backward pass, the derivative of {node.op.name} is {part[index]}"
                    f"{at_element(index)} for {_inputs_text(node, index)}."
                )
                mend = _MENDS.get(node.op.name, _GENERAL_MEND)
                return Finding("non_finite", f"{cause} {mend}", node)
    node = max(spoiled, key=lambda node: node.order)
    cause = f"In the backward pass, the gradients of {label(node)} add up to more than {node.dtype}"
    return Finding("non_finite", f"{cause} holds. Scale the loss down.", node)


def first_non_finite(
    root: Tensor,
    nodes: Sequence[Tensor],
    grads: Mapping[Tensor, Value],
    histories: Mapping[Tensor, Tensor],
) -> Iterator[Finding]:
    """Report the cause of a loss that is not finite, or else of a gradient that is not."""
    if _bad(root._data).any():
        yield _forward(root, histories)
    elif any(node.op is None and _bad(grad).any() for node, grad in grads.items()):
        yield _backward(nodes, grads)
