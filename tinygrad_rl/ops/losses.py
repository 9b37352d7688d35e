"""The losses that have rules of their own, to be quick or to stay finite."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_rl.operation import Value, builtin
from tinygrad_rl.ops.activations import log_softmax, shifted_exps, sigmoid, softmax
from tinygrad_rl.ops.choices import clamp
from tinygrad_rl.ops.compound import compound
from tinygrad_rl.ops.indexing import Index, scatter
from tinygrad_rl.ops.shapes import broadcast_to
from tinygrad_rl.ops.shortcuts import total_of_products


def _huber(error: Value, delta: float) -> Value:
    slope = clamp.forward(error, -delta, delta)
    return slope * (error - 0.5 * slope)


def _huber_total(a: Value, b: Value, delta: float, scale: float) -> Value:
    error = a - b
    if type(error) is not np.ndarray or error.ndim == 0:
        return np.add.reduce(_huber(error, delta), None) * scale
    slope, axes = clamp.forward(error, -delta, delta), tuple(range(error.ndim))
    linear, square = (total_of_products(slope, x, axes, False) for x in (error, slope))
    return (linear - 0.5 * square) * scale


def _logistic_loss(x: Value, t: Value) -> Value:
    miss, is_sure = np.greater(x, 0).astype(np.result_type(x, t, 1.0)) - t, np.isinf(x)
    may_be_sure = type(is_sure) is not np.ndarray or np.count_nonzero(is_sure)
    size = np.where(is_sure & (miss == 0), 0, x) if may_be_sure else x  # or 0 · inf is NaN
    return miss * size + np.log1p(np.exp(-abs(x)))


def _logistic_slope(g: Value, y: Value, x: Value, t: Value) -> Value:
    """Return g · (σ(x) − t), from the smaller of σ(x) and 1 − σ(x), so that nothing cancels."""
    above = np.greater(x, 0).astype(g.dtype)
    sign = 1 - 2 * above
    return g * (above - t + sign * sigmoid(sign * x))


def at_labels(labels: Value) -> Index:
    """Return the index that picks each row's label from the last axis."""
    rows = [np.arange(len(labels))] if labels.ndim == 1 else np.indices(labels.shape, sparse=True)
    return (*rows, labels)


def _log_likelihood(logits: Value, labels: Value, scale: float) -> tuple[Value, Any]:
    index, exps = at_labels(labels), None
    if type(logits) is np.ndarray:  # only the labels need their log, and the rule needs the exps
        shifted, *exps = shifted_exps(logits, (logits.ndim - 1,))
        scores = shifted[index] - np.log(exps[1][..., 0])
    else:
        scores = log_softmax(logits)[index]
    return (np.add.reduce(scores, None) if scores.ndim else scores) * scale, (index, exps)


def _log_likelihood_shares(
    g: Value, by_products: Callable[[], Any], logits: Value, labels: Value, scale: float
) -> Any:
    """The gradient is g · scale · (onehot − p)."""
    (index, exps), step = by_products(), g * scale
    share = exps[0] * (-step / exps[1]) if exps else softmax(logits) * -step
    if type(share) is np.ndarray:
        share[index] += step
    else:
        steps = broadcast_to(step, labels.shape)
        share = share + scatter(steps, indices=(index,), shape=share.shape)
    return [lambda: share]


#: scale · Σ log softmax(logits)[label], over the rows.
log_likelihood = compound(
    "log_likelihood", _log_likelihood, _log_likelihood_shares, kind="reduction"
)
#: ½e² where |e| ≤ delta, and delta · (|e| − ½ delta) beyond.
huber = builtin(
    "huber",
    _huber,
    lambda g, y, e, delta: g * clamp.forward(e, -delta, delta),
    slopes=("clip({0}, −{delta}, {delta})",),
)
#: scale · Σ huber(a − b). Every DQN update runs it, so a batch gets just this one node.
huber_total = builtin(
    "huber_loss",
    _huber_total,
    lambda g, y, a, b, delta, scale: g * scale * clamp.forward(a - b, -delta, delta),
    lambda g, y, a, b, delta, scale: g * scale * clamp.forward(b - a, -delta, delta),
    kind="reduction",
    slopes=(
        "{scale}·clip({0}−{1}, −{delta}, {delta})",
        "−{scale}·clip({0}−{1}, −{delta}, {delta})",
    ),
)
#: −t · log σ(x) − (1 − t) · log(1 − σ(x)).
logistic_loss = builtin(
    "logistic_loss",
    _logistic_loss,
    _logistic_slope,
    lambda g, y, x, t: -g * x,
    slopes=("σ({0})−{1}", "−{0}"),
)
