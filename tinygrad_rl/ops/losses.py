"""The losses that have rules of their own, to be quick or to stay finite."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_rl.operation import Value, builtin
from tinygrad_rl.ops.activations import log_softmax, sigmoid
from tinygrad_rl.ops.choices import clamp
from tinygrad_rl.ops.compound import compound
from tinygrad_rl.ops.indexing import Index, scatter
from tinygrad_rl.ops.shapes import broadcast_to


def _huber(error: Value, delta: float) -> Value:
    slope = clamp.forward(error, -delta, delta)
    return slope * (error - 0.5 * slope)


def _logistic_loss(x: Value, t: Value) -> Value:
    miss = np.greater(x, 0).astype(np.result_type(x, t, 1.0)) - t
    is_sure_and_right = np.isinf(x) & (miss == 0)
    return miss * np.where(is_sure_and_right, 0, x) + np.log1p(np.exp(-abs(x)))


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
    log_p, index = log_softmax(logits), at_labels(labels)
    scores = log_p[index]
    return (np.add.reduce(scores, None) if scores.ndim else scores) * scale, (log_p, index)


def _log_likelihood_shares(
    g: Value, by_products: Callable[[], Any], logits: Value, labels: Value, scale: float
) -> Any:
    """The gradient is g · scale · (onehot − p)."""
    (log_p, index), step = by_products(), g * scale
    share = np.exp(log_p) * -step
    if type(share) is np.ndarray:
        share[index] += step
    else:
        share = share + scatter(
            broadcast_to(step, labels.shape), indices=(index,), shape=share.shape
        )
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
    lambda a, b, delta, scale: np.add.reduce(_huber(a - b, delta), None) * scale,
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
