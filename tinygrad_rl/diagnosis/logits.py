"""An output that is wrongly squashed: twice, or into a range that misses its target."""

from collections.abc import Iterator

import numpy as np

from tinygrad_rl.core import Tensor
from tinygrad_rl.core.graph import sources_of
from tinygrad_rl.diagnosis.anatomy import ERROR_MEASURES, Anatomy, errors_in, op_name
from tinygrad_rl.diagnosis.findings import Finding

_TAKE_LOGITS = ("softmax", "log_softmax", "logsumexp", "exp", "logistic_loss")
_KEEP_VALUES = ("identity", "cast", "reshape", "transpose", "index", "clip")
_RANGES = {"sigmoid": (0, 1), "softmax": (0, 1), "tanh": (-1, 1), "relu": (0, np.inf)}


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


def unreachable_targets(anatomy: Anatomy) -> Iterator[Finding]:
    """Report targets that lie beyond the range of the output's activation, by more than noise."""
    for error, output, target in errors_in(anatomy.nodes):
        while op_name(output) in _KEEP_VALUES:
            output = sources_of(output)[0]
        name, y = op_name(output), target.data.astype(float)
        is_measured = any(op_name(x) in ERROR_MEASURES for x in anatomy.users[error])
        is_loss = op_name(error) == "huber_loss" or (is_measured and error not in anatomy.hidden)
        if name not in _RANGES or not is_loss:
            continue
        low, high = _RANGES[name]
        # A tanh is often the mean of a Gaussian policy, whose actions do stray beyond it.
        if abs(y - y.clip(low, high)).sum() > (0.75 if name == "tanh" else 0.2) * abs(y).sum():
            yield Finding(
                "out_of_range",
                f"The output is a {name}, which lies between {low} and {high}, and its targets run "
                f"from {y.min():.3g} to {y.max():.3g}. Remove that {name}, or scale the targets.",
                output,
            )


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
