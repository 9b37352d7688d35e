"""Probabilities that are given to a function which expects logits, and so are squashed twice."""

from collections.abc import Iterator

import numpy as np

from tinygrad_rl.core import Tensor
from tinygrad_rl.core.graph import sources_of
from tinygrad_rl.diagnosis.anatomy import Anatomy, op_name
from tinygrad_rl.diagnosis.findings import Finding

_TAKE_LOGITS = ("softmax", "log_softmax", "logsumexp", "exp", "logistic_loss")
_KEEP_VALUES = ("identity", "cast", "reshape", "transpose", "index", "clip")


def _made_by(node: Tensor) -> str | None:
    """Return what made a value into probabilities, if that is what it holds."""
    while (op_name(node) in _KEEP_VALUES and sources_of(node)) or _is_shifted(node):
        node = sources_of(node)[0]
    name = op_name(node)
    if name in ("softmax", "sigmoid"):
        return name
    if name not in ("divide", "multiply", "exp") or node.size < 2 or node.data.min() < 0:
        return None
    sums = (node.data.sum(axis) for axis in range(node.ndim) if node.shape[axis] > 1)
    return "softmax" if any(np.allclose(total, 1, 0, 1e-5) for total in sums) else None


def _is_shifted(node: Tensor) -> bool:
    """Tell x + ε, and the x − max(x) with which a softmax by hand begins."""
    if op_name(node) not in ("add", "subtract") or not isinstance(node.inputs[0], Tensor):
        return False
    return bool(np.size(node.saved[1]) < node.inputs[0].size)


def squashed_twice(anatomy: Anatomy) -> Iterator[Finding]:
    """Report the first such function in the loss. Gates inside a network may do as they like."""
    for node in anatomy.nodes:
        if op_name(node) not in _TAKE_LOGITS or not node.requires_grad or not node.size:
            continue
        first = _made_by(node.inputs[0]) if isinstance(node.inputs[0], Tensor) else None
        is_chain = (
            first == "sigmoid" and op_name(node) == "exp"
        )  # a bounded scale, as of a variance
        if first and not is_chain and node not in anatomy.hidden:
            yield Finding(
                "double_softmax",
                f"{op_name(node)} expects logits, and gets probabilities from a {first}, so the "
                f"model can never be confident and its gradients are small. Remove that {first}: "
                "cross_entropy and the losses with_logits apply their own.",
                node,
            )
            return
