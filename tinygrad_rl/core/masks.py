"""What does not reach the result gets a gradient of exactly 0, even if its slope is inf or NaN.

An element that ``where``, ``relu`` or an index leaves out gets 0 from the plain walk, but the next
rule may multiply that 0 by inf. The careful walk carries, beside each gradient, a mask of the
elements that reach the result, and clears the others. The two differ only where the plain one gives
NaN, so the careful one runs only then.
"""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from tinygrad_rl.core.backward import Shares, as_nodes, pull_back, walk
from tinygrad_rl.core.node import AnyNode, GraphNode
from tinygrad_rl.operation import Operand, Value, rarely
from tinygrad_rl.ops.choices import select
from tinygrad_rl.ops.indexing import SparseGradient, dense
from tinygrad_rl.ops.operands import PYTHON_NUMBERS
from tinygrad_rl.ops.shapes import broadcast_to, unbroadcast


@np.errstate(all="ignore")  # an inf or NaN gradient is a result, and tg.diagnose finds its cause
def backpropagate(
    root: AnyNode,
    seed: Value,
    *,
    within: Container[Any] | None = None,
    differentiable: bool = False,
    mask: Value = None,
) -> dict[AnyNode, Value]:
    """Return the gradient of Σ seed·root at every node that it reaches. Nothing is changed.

    It reaches the tracked nodes, or those ``within`` a given set. If ``differentiable``, the
    gradients have graphs of their own. A ``mask`` says which elements of the root count.
    """
    if not differentiable:  # or else it is the next derivative that may hold the NaN
        plain = pull_back if within is None else lambda y, g: pull_back(y, g, within)
        grads = walk(root, seed, plain)
        if not _needs_care(grads, within, mask is not None):
            return grads
    return walk(root, seed, Masks(root, mask, within, differentiable).pull_back)


def _needs_care(grads: dict[AnyNode, Value], within: Container[Any] | None, masked: bool) -> bool:
    """Tell whether anything was left out, and a NaN has come down to where the walk ends."""
    if not masked:
        for x in grads:
            if x.op and x.op.selects and _leaves_out(x):
                break
        else:
            return False
    total = 0.0  # NaN if an end holds one. argmax points at it, and is the quickest way to look.
    for x, g in grads.items():
        if x.op is None or not (within is None or _goes_on(x, within)):
            plain = type(g) is ndarray and g.size
            total = total + (abs(g.item(g.argmax())) if plain else (g * 0).sum())
    return rarely(total != total)


def _leaves_out(node: GraphNode) -> bool:
    """Tell whether a selection may leave something out. Indexing a lone element cannot."""
    return node.op.kind != "move" or not node._saved[0].size == node._array.size == 1  # type: ignore[union-attr]


def _goes_on(node: GraphNode, within: Container[Any]) -> bool:
    return any(x in within for x in node.inputs if isinstance(x, GraphNode))


class Masks:
    """The careful ``pull_back``, and the masks of the nodes that the walk has yet to take."""

    def __init__(
        self, root: GraphNode, mask: Value, within: Container[Any] | None, differentiable: bool
    ) -> None:
        #: Not 0 for each element that reaches the result. None says that all of them do.
        self.reach: dict[GraphNode, Value] = {root: mask}
        self.within, self.differentiable = within, differentiable

    def pull_back(self, node: GraphNode, g: Value) -> Shares:
        """Return the shares, with 0 for each element that does not reach the result."""
        assert node.op is not None
        reach = self.reach.pop(node)
        mask = None if reach is None else _unless_all(dense(reach) != 0)
        if node.op.kind == "scan":
            return self._through_steps(node, g, mask)
        values = as_nodes(node) if self.differentiable else None
        if mask is None and not node.op.selects:
            shares = pull_back(node, g, self.within, values)
            self.reach.update({node.inputs[position]: None for position, _ in shares})
            return shares

        mask = np.ones(node.shape, bool) if mask is None else mask
        # Most other kinds mix elements, so that 0 · inf from one would spoil its neighbours.
        mixes = node.op.kind not in ("elementwise", "move") and not node.op.selects
        if mixes and rarely(~np.isfinite(node._array).all()):
            every_input = {x for x in node.inputs if isinstance(x, GraphNode)}
            reach = _reach_of_inputs(node, mask, every_input, _run_on_finite(node, None, None))
            values = _run_on_finite(node, values, reach)
        else:
            reach = _reach_of_inputs(node, mask, self.within)

        shares = []
        for position, share in pull_back(node, g, self.within, values):
            self.add(node.inputs[position], reach[position])
            if node.op.kind != "move" and share is not g:  # or else it holds only g's own zeros
                counts = _unless_all(_in_shape(reach[position], share.shape))
                share = share if counts is None else select(counts, share, 0)
            shares.append((position, share))
        return shares

    def _through_steps(self, node: Any, g: Value, mask: Value) -> Shares:
        shares = []
        for position, share, reach in node.op.pull_back_masked(node, g, mask, self.differentiable):
            x = node.inputs[position]
            if x.requires_grad if self.within is None else x in self.within:
                self.add(x, reach)
                shares.append((position, share))
        return shares

    def add(self, x: GraphNode, reach: Value) -> None:
        """Note that some more elements of a node reach the result."""
        if reach is not None and type(reach) is not SparseGradient:
            reach = _in_shape(reach, x.shape).astype(np.float32)
        if reach is None or x not in self.reach:
            self.reach[x] = reach
        elif self.reach[x] is not None:
            self.reach[x] = self.reach[x] + reach


def _reach_of_inputs(
    node: GraphNode,
    mask: Value,
    within: Container[Any] | None,
    values: Sequence[Value] | None = None,
) -> list[Value]:
    """Return, for each input, what is not 0 at the elements that the node's masked ones use."""
    op, positions = node.op, range(len(node.inputs))
    assert op is not None
    if op.kind == "elementwise":
        return [mask & op.chosen(k, *node._saved) if op.chosen else mask for k in positions]

    # The rule itself knows which element feeds which, so send it a marker in place of a gradient.
    def marked(marker: float) -> dict[int, Value]:
        g = np.where(mask, marker, 0.0).astype(node.dtype)
        return dict(pull_back(node, g, within, values))

    if op.kind == "move" or op.selects:
        reached = marked(1.0)
    else:  # a rule that computes needs NaN, which no product with 0 can wipe out
        try:
            reached = {k: (share != 0) & mask.any() for k, share in marked(np.nan).items()}
        except ValueError:  # a user's rule may refuse a NaN
            reached = {}
        if op.kind == "custom" and reached:  # or clear it
            reached = {
                k: reached[k] | (share != 0) & mask.any() for k, share in marked(1.0).items()
            }
    return [reached.get(k, np.True_) for k in positions]


def _unless_all(flags: Value) -> Value:
    """Return flags, or None if they are known to leave nothing out."""
    return None if not isinstance(flags, Operand) and flags.size and flags.all() else flags


def _in_shape(reach: Value, shape: tuple[int, ...]) -> Value:
    """Return flags in a shape: an element reaches the result if any broadcast copy of it does."""
    if reach.shape != shape:
        copies = broadcast_to(reach != 0, np.broadcast_shapes(reach.shape, shape))
        reach = unbroadcast(copies.astype(np.float32), shape)
    return reach if reach.dtype.kind == "b" else reach != 0


def _run_on_finite(
    node: GraphNode, values: Sequence[Value] | None, reach: list[Value] | None
) -> list[Value]:
    """Return a node's output and inputs again, with no inf or NaN in an input out of reach."""
    assert node.op is not None
    inputs = list(node._saved if values is None else values[1:])
    for k, x in enumerate(node._saved):
        if type(x) not in PYTHON_NUMBERS and x.dtype.kind == "f":
            keep = np.isfinite(x) | (reach is not None and _in_shape(reach[k], x.shape))
            inputs[k] = np.where(keep, inputs[k], _harmless(x.shape, x.dtype))
    return [node.op(*inputs, **node.params), *inputs]


def _harmless(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Value:
    """Return arbitrary numbers that any rule can take. Equal ones would make a singular matrix."""
    return np.random.default_rng(0).uniform(0.25, 0.75, shape).astype(dtype)
