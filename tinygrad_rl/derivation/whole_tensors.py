"""One operation on whole tensors, and its backward rule, as a line of text."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_rl.core import Tensor
from tinygrad_rl.ops.elementwise import identity, negative
from tinygrad_rl.ops.indexing import gather
from tinygrad_rl.ops.matmul import matmul

_INFIX = ("+", "−", "×", "÷", "^", "@", "//", "%")


def call_text(node: Tensor, operands: Sequence[str]) -> str:
    """Write the call that made a node: ``y₀ @ w₁``, ``σ(z₁)``, ``y₂[0]``."""
    assert node.op is not None
    if node.op is gather:
        return f"{operands[0]}[{_index_text(node.params['index'])}]"
    if node.op is negative:
        return f"−{operands[0]}"
    if node.op is identity:
        return operands[0]
    if node.op.symbol in _INFIX and len(operands) == 2:
        return f" {node.op.symbol} ".join(operands)
    shown = list(operands) if len(operands) <= 3 else [operands[0], "…", operands[-1]]
    axis = node.params.get("axis")
    if isinstance(axis, tuple):  # a reduction over every axis needs no mention of them
        axis = None if len(axis) == np.ndim(node._saved[0]) else axis[0] if len(axis) == 1 else axis
    if axis is not None:
        shown.append(f"axis={axis}")
    return f"{node.op.symbol}({', '.join(shown)})"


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


def pullback_text(node: Tensor, position: int, operands: Sequence[str], upstream: str) -> str:
    """Write what a node sends back to one input, given the text of its own gradient."""
    assert node.op is not None
    ranks = [np.ndim(value) for value in node._saved]
    if node.op is matmul and max(ranks) <= 2:
        other = operands[1 - position]
        if ranks[1 - position] == 2:
            return f"{other}ᵀ @ {upstream}" if position else f"{upstream} @ {other}ᵀ"
        sign = "⊗" if ranks[position] == 2 else "·"
        return f"{other} {sign} {upstream}" if position else f"{upstream} {sign} {other}"
    if node.op.kind == "elementwise" and (node.op.slopes or len(operands) == 1):
        if node.op.slopes:
            slope = node.op.slopes[position].format(*operands, out=call_text(node, operands))
        else:
            slope = f"{node.op.symbol}′({operands[0]})"
        slope = f"({slope})" if slope.startswith("−") else slope
        text = upstream if slope == "1" else f"{upstream} ⊙ {slope}"
        return text if np.size(node._saved[position]) == node.size else f"Σ {text}"
    return f"{upstream}, taken back through {call_text(node, operands)}"
