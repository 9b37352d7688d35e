"""Keeps the NaNs of a branch that ``np.where`` did not choose out of the gradient.

An unchosen element gets gradient 0, but the next rule may multiply that 0 by inf. So the walk
carries a mask of the elements that count, and clears the others after each elementwise rule.
"""

import numpy as np

from tinygrad_rl.core.tensor import Tensor
from tinygrad_rl.operation import Value
from tinygrad_rl.ops.indexing import scatter
from tinygrad_rl.ops.shapes import broadcast_to, unbroadcast


def _may_hold_nan(part: Value) -> bool:
    """Look, if it is a plain array: that is far quicker than clearing it."""
    return type(part) is not np.ndarray or bool(np.isnan(np.vdot(part, part)))


class Masks(dict[Tensor, Value]):
    """For each node that only a ``where`` has reached so far: which of its elements count."""

    def carry_reads(self, source: Tensor, readers: list[Tensor]) -> None:
        """Do ``carry`` for many ``source[i]`` at once, after another path has reached source."""
        if source in self and all(reader in self for reader in readers):
            indices = tuple(reader.params["index"] for reader in readers)
            masks = [self[reader].astype(np.float32) for reader in readers]
            self[source] = self[source] | (
                scatter(*masks, indices=indices, shape=source.shape) != 0
            )
        else:
            self.pop(source, None)

    def carry(self, node: Tensor, position: int, part: Value, known: bool) -> Value:
        """Pass a node's mask on to one input, and return the gradient for that input, cleared.

        ``known`` says that another path has reached the input before.
        """
        op, source, mask = node.op, node.inputs[position], self.get(node)
        assert op is not None
        if mask is not None and op.kind == "elementwise" and _may_hold_nan(part):
            part = np.where(mask, part, 0)
        if source.op is None:
            return part

        if op.chosen is not None:
            chosen = op.chosen(position, *node._saved)
            mask = chosen if mask is None else mask & chosen
        elif mask is not None and op.kind != "elementwise":
            mask = self._moved(node, position) if op.kind == "move" else None
        if mask is None:
            self.pop(source, None)
        elif not known or source in self:
            if mask.shape != source.shape:
                mask = unbroadcast(broadcast_to(mask, part.shape), source.shape) != 0
            self[source] = self[source] | mask if known else mask
        return part

    _last_joint: tuple[Tensor, Value] | None = None

    def _moved(self, node: Tensor, position: int) -> Value:
        """Send the mask through a move's own rule, as if it were a gradient."""
        assert node.op is not None
        rules = node.op.vjp
        if self._last_joint is not None and self._last_joint[0] is node:
            return self._last_joint[1][position] != 0
        args = (self[node].astype(np.float32), node._array, *node._saved)
        if isinstance(rules, tuple):
            return rules[position](*args, **node.params) != 0  # type: ignore[misc]
        self._last_joint = (node, rules(*args, **node.params))  # once for all inputs
        return self._moved(node, position)
