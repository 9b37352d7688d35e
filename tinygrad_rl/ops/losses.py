"""The losses that have rules of their own, to be quick or to stay finite."""

import numpy as np

from tinygrad_rl.operation import Value, builtin
from tinygrad_rl.ops.activations import sigmoid
from tinygrad_rl.ops.choices import clamp


def _huber(error: Value, delta: float) -> Value:
    slope = clamp.forward(error, -delta, delta)
    return slope * (error - 0.5 * slope)


def _logistic_loss(x: Value, t: Value) -> Value:
    wrong_side = np.where(x > 0, 1 - t, t)  # the share of the target that x points away from
    return wrong_side * np.where(wrong_side == 0, 0, abs(x)) + np.log1p(np.exp(-abs(x)))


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
#: −t · log σ(x) − (1 − t) · log(1 − σ(x)). Its slope σ(x) − t is written so that nothing cancels.
logistic_loss = builtin(
    "logistic_loss",
    _logistic_loss,
    lambda g, y, x, t: g * ((1 - t) * sigmoid(x) - t * sigmoid(-x)),
    lambda g, y, x, t: -g * x,
    slopes=("σ({0})−{1}", "−{0}"),
)
