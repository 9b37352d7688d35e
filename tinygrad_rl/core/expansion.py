"""A compound primitive is one node while a network trains, and its steps to those who look."""

import contextvars
from collections.abc import Iterable, Sequence
from typing import Any

from tinygrad_rl.core.graph import nodes_of, sources_of
from tinygrad_rl.core.masks import backpropagate
from tinygrad_rl.core.modes import INTERCEPTOR, RECORDING
from tinygrad_rl.core.notes.unrecorded import note_constant
from tinygrad_rl.core.tensor import Tensor, apply, new_node
from tinygrad_rl.operation import Operand, Value, handler_of
from tinygrad_rl.ops.compound import Compound
from tinygrad_rl.ops.operands import is_tracer


def is_plain(inputs: Iterable[Tensor]) -> bool:
    """Tell whether Tensors hold arrays, and neither ``jit``, ``vmap`` nor a check is looking on."""
    for x in inputs:
        if isinstance(x._array, Operand):
            return False
    return INTERCEPTOR.get() is None


def run_compound(op: Compound, inputs: tuple[Tensor, ...], **params: Any) -> tuple[Tensor, Any]:
    """Return the result and the by-products. It is one node if it can be, and else the steps."""
    saved = tuple([x._array for x in inputs])
    if not is_plain(inputs):
        if op.is_compiled_whole and is_tracer(handler_of(saved)):
            return apply(op, inputs, params), None
        return op.steps(*inputs, **params)
    kept = value, by_products = op.steps(*saved, **params)
    tracked = any([x.requires_grad for x in inputs])  # noqa: C419  (quicker than a generator)
    if tracked and RECORDING.get():
        params["kept"] = kept
        return new_node(value, op, inputs, saved, params), by_products
    return note_constant(new_node(value), op, inputs, params, tracked), by_products


def expanded_nodes(root: Tensor, grads: dict[Tensor, Value] | None = None) -> list[Tensor]:
    """Return ``nodes_of(root)``, once each compound node has become the last of its steps.

    No value changes. Given the ``grads`` of a backward pass, it adds those of the new nodes.
    """
    nodes = nodes_of(root)
    compounds = [node for node in nodes if type(node.op) is Compound]
    for node in compounds:
        # In an empty context, graphs are recorded and nobody is looking on.
        inner = contextvars.Context().run(_expand, node)
        if grads is not None and node in grads:
            tracked = {x for x in inner if x.requires_grad}
            found = backpropagate(node, grads[node], within=tracked)
            grads.update({x: g for x, g in found.items() if x in tracked})
    return nodes_of(root) if compounds else nodes


def _expand(node: Tensor) -> Sequence[Tensor]:
    """Make a compound node the last of its steps, and return the others."""
    assert node.op is not None
    # The steps run on the values of that time, since a weight may have changed.
    originals = {new_node(value): x for value, x in zip(node._saved, node.inputs, strict=True)}
    for stand_in in originals:
        stand_in.requires_grad = stand_in.dtype.kind == "f"
    last = node.op.forward(*originals, **node.params)
    inner = [x for x in nodes_of(last) if x not in originals and x is not last]
    node.op, node.inputs, node._saved, node.params = last.op, last.inputs, last._saved, last.params
    for k, x in enumerate([*inner, node], 1):
        x.inputs = tuple([originals.get(y, y) for y in x.inputs])
        if x is not node:  # it is younger than the inputs, and older than the node
            x.order = node.order - 1 + k / (len(inner) + 1)  # type: ignore[assignment]
            x.requires_grad = any(source.requires_grad for source in sources_of(x))
            x._calls = ()
    return inner
