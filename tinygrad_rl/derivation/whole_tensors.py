"""One operation on whole tensors as a formula."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_rl.core import Tensor
from tinygrad_rl.ops.elementwise import identity, negative
from tinygrad_rl.ops.indexing import gather
from tinygrad_rl.state.greedy import at_argmax
from tinygrad_rl.typesetting.formula import Call, Formula, Infix, Joined, Product, Words

_INFIX = ("+", "−", "×", "÷", "^", "@", "//", "%")


def call_formula(node: Tensor, operands: Sequence[Formula]) -> Formula:
    """Return the call that made a node: ``y_0 @ w_1``, ``σ(z_1)``, ``y_2[0]``."""
    assert node.op is not None
    if node.op is gather:
        return Joined((operands[0], Words(f"[{_index_text(node.params['index'])}]")))
    if node.op is at_argmax:
        best = Call("argmax", (operands[1], Words("axis=-1")))
        rows = "".join(f"arange({n}), " for n in np.shape(node.saved[0])[:-1])
        return Joined((operands[0], Words(f"[{rows}"), best, Words("]")))
    if node.op is negative:
        return Product(-1.0, (operands[0],))
    if node.op is identity:
        return operands[0]
    if node.op.symbol in _INFIX and len(operands) == 2:
        return Infix(tuple(operands), node.op.symbol)
    shown = list(operands) if len(operands) <= 3 else [operands[0], Words("…"), operands[-1]]
    axis = node.params.get("axis")
    if isinstance(axis, tuple):  # a reduction over every axis needs no mention of them
        axis = None if len(axis) == np.ndim(node.saved[0]) else axis[0] if len(axis) == 1 else axis
    if axis is not None:
        shown.append(Words(f"axis={axis}"))
    return Call(node.op.symbol, tuple(shown))


def _index_text(index: Any) -> str:
    if isinstance(index, tuple):
        return ", ".join(map(_index_text, index))
    if isinstance(index, slice):
        ends = ["" if end is None else str(end) for end in (index.start, index.stop, index.step)]
        return ":".join(ends).removesuffix(":")
    if index is Ellipsis:
        return "..."
    if isinstance(index, np.ndarray):
        return str(index.tolist()) if index.size <= 4 else "⋯"
    return str(index)
