"""Losses. Each refuses shapes that would broadcast, and gives one number unless told otherwise."""

from typing import Any, Literal, TypeAlias

import numpy as np

from tinygrad_rl.arguments import fraction, positions, positive, require
from tinygrad_rl.core import Tensor, apply, as_tensor
from tinygrad_rl.core.expansion import run_compound
from tinygrad_rl.core.notes.calls import named_step
from tinygrad_rl.errors import ArgumentError, ShapeError
from tinygrad_rl.nn.layer import floats
from tinygrad_rl.ops.activations import log_softmax
from tinygrad_rl.ops.elementwise import square, subtract
from tinygrad_rl.ops.losses import at_labels, huber, huber_total, log_likelihood, logistic_loss
from tinygrad_rl.ops.reductions import sum_
from tinygrad_rl.ops.shapes import reshape

Reduction: TypeAlias = Literal["mean", "sum", "none"]


def matched(loss: str, prediction: Any, target: Any) -> tuple[Tensor, Tensor]:
    """Return both as Tensors of one shape, or refuse them in the name of a loss.

    A plain target takes the prediction's dtype. One number may be the target of one output.
    """
    prediction = floats(prediction)
    if not isinstance(target, Tensor) or target.dtype.kind != "f":
        target = Tensor(target, dtype=prediction.dtype)
    if prediction.shape != target.shape and (target.ndim or prediction.size != 1):
        raise _mismatch(loss, prediction.shape, target.shape)
    return prediction, target


def _mismatch(loss: str, ours: tuple[int, ...], theirs: tuple[int, ...]) -> ShapeError:
    try:
        fault = f"They would broadcast to {np.broadcast_shapes(ours, theirs)}."
    except ValueError:
        fault = "They must be equal."
    last = {0: "[0]", 1: "[:, 0]"}.get(min(len(ours), len(theirs)), "[..., 0]")
    if ours == (*theirs, 1):
        advice = f"Use prediction{last}."
    elif theirs == (*ours, 1):
        advice = f"Use target{last}."
    elif not theirs:
        advice = f"For one target everywhere, use np.full({ours}, target)."
    else:
        advice = "Give one target for each element of the prediction."
    return ShapeError(
        f"{loss} got a prediction of shape {ours} and a target of shape {theirs}. {fault} {advice}"
    )


def _share(size: int, reduction: Reduction) -> float:
    """Return how much each of so many elements counts."""
    if reduction == "mean":
        if not size:
            raise ShapeError("A mean loss needs an example, and got none.")
        return 1 / size
    if reduction not in ("sum", "none"):
        raise ArgumentError(f'reduction must be "mean", "sum" or "none", and got {reduction!r}.')
    return 1.0


def _reduce(losses: Any, reduction: Reduction, scale: float = 1.0) -> Tensor:
    scale *= _share(losses.size, reduction)
    if reduction != "none" and losses.ndim:
        losses = sum_(losses)
    return losses if scale == 1 else losses * scale  # type: ignore[no-any-return]


def squared_error(
    loss: str, prediction: Any, target: Any, reduction: Reduction, scale: float
) -> Tensor:
    """Return scale · (prediction − target)², reduced. Bad shapes are refused in a loss's name."""
    error = apply(subtract, matched(loss, prediction, target))
    if error.shape == (1,) and reduction != "none":  # scalars are quicker, and need no sum
        error = reshape(error, ())
    return _reduce(apply(square, (error,)), reduction, scale)


def half_sse_loss(prediction: Any, target: Any, *, reduction: Reduction = "sum") -> Tensor:
    """Return E = ½ Σ (target − prediction)², whose gradient is the delta rule.

    >>> round(half_sse_loss([0.4], [1.0]).item(), 9)
    0.18
    """
    return squared_error("half_sse_loss", prediction, target, reduction, 0.5)


def mse_loss(prediction: Any, target: Any, *, reduction: Reduction = "mean") -> Tensor:
    """Return the mean of (prediction − target)²."""
    return squared_error("mse_loss", prediction, target, reduction, 1.0)


def l1_loss(prediction: Any, target: Any, *, reduction: Reduction = "mean") -> Tensor:
    """Return the mean of |prediction − target|."""
    y, d = matched("l1_loss", prediction, target)
    return _reduce(abs(y - d), reduction)


def _huber(y: Tensor, d: Tensor, reduction: Reduction, delta: float, scale: float = 1.0) -> Tensor:
    if reduction == "none" or y.size == 1:
        return _reduce(huber(y - d, delta=delta), reduction, scale)
    return apply(huber_total, (y, d), {"delta": delta, "scale": scale * _share(y.size, reduction)})


def huber_loss(
    prediction: Any, target: Any, *, reduction: Reduction = "mean", delta: float = 1.0
) -> Tensor:
    """Return the mean of ½e² where the error |e| ≤ delta, and of delta · (|e| − ½ delta) beyond.

    >>> huber_loss([0.5, 3.0], [0.0, 0.0], reduction="none").data
    array([0.125, 2.5  ])
    """
    y, d = matched("huber_loss", prediction, target)
    return _huber(y, d, reduction, positive("delta", delta))


def smooth_l1_loss(
    prediction: Any, target: Any, *, reduction: Reduction = "mean", beta: float = 1.0
) -> Tensor:
    """Return the Huber loss with delta = beta, divided by beta."""
    y, d = matched("smooth_l1_loss", prediction, target)
    beta = positive("beta", beta)
    return _huber(y, d, reduction, beta, 1 / beta)


@named_step
def binary_cross_entropy_with_logits(
    logits: Any, target: Any, *, reduction: Reduction = "mean", pos_weight: Any = None
) -> Tensor:
    """Return the mean of −t · log σ(x) − (1 − t) · log(1 − σ(x)), with no overflow.

    ``pos_weight`` scales the first term: one number, or one for each output.
    """
    x, t = matched("binary_cross_entropy_with_logits", logits, target)
    if not t.requires_grad:  # finite differences may nudge a learned target past a bound
        shares = t.data
        require(
            (shares >= 0) & (shares <= 1),
            shares,
            "binary_cross_entropy_with_logits needs targets from 0 to 1",
            "For labels of ±1, use (target + 1) / 2.",
        )
    if pos_weight is None:
        return _reduce(logistic_loss(x, t), reduction)
    positives = _weights("pos_weight", pos_weight, x) * t
    total = positives + (1 - t)
    return _reduce(total * logistic_loss(x, positives / (total + (total == 0))), reduction)


def _weights(name: str, weights: Any, logits: Tensor) -> Tensor:
    result = Tensor(weights, dtype=logits.dtype)
    if result.shape not in ((), (1,), logits.shape[-1:]) or result.ndim > logits.ndim:
        raise ShapeError(
            f"{name} needs shape {logits.shape[-1:]}, for logits of shape {logits.shape}, and got "
            f"shape {result.shape}."
        )
    return result


@named_step
def cross_entropy(
    logits: Any,
    target: Any,
    *,
    reduction: Reduction = "mean",
    weight: Any = None,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """Return the mean of −log softmax(logits)[target]. The last axis holds the classes.

    A target is a class, counted from 0, or a row of probabilities. ``weight`` has a number for
    each class. Examples whose class is ``ignore_index`` do not count.

    >>> round(cross_entropy([[0.0, 0.0], [0.0, -np.inf]], [1, 0], reduction="sum").item(), 4)
    0.6931
    """
    logits, target = floats(logits), as_tensor(target)
    smoothing = fraction("label_smoothing", label_smoothing)
    _check_classes(logits.shape, target.shape)
    is_usual = weight is None and ignore_index is None and not smoothing and reduction != "none"
    if is_usual and target.shape != logits.shape:
        labels, scale = _classes(target.data, logits), -_share(target.size, reduction)
        return run_compound(log_likelihood, (logits,), labels=labels, scale=scale)[0]

    log_p = log_softmax(logits)
    if weight is not None:
        weight = np.broadcast_to(_weights("weight", weight, logits), logits.shape[-1:])

    def weighted(values: Any, classes: Any = ...) -> Any:
        return values if weight is None else values * weight[classes]

    def smoothed(scores: Any) -> Any:
        if not smoothing:
            return scores
        return (1 - smoothing) * scores + smoothing * weighted(log_p).mean(-1)

    if target.shape == logits.shape:
        shares = weighted(_probabilities(target).astype(logits.dtype, copy=False))
        absent = (shares == 0) & (log_p == -np.inf)  # 0 · log 0 counts as 0
        return _reduce(smoothed((np.where(absent, 0, log_p) * shares).sum(-1)), reduction, -1.0)

    labels = target.data
    kept = None if ignore_index is None else labels != ignore_index
    labels = _classes(labels if kept is None else np.where(kept, labels, 0), logits)
    scores = smoothed(weighted(log_p[at_labels(labels)], labels))
    if kept is not None:
        scores = np.where(kept, scores, 0)
    if reduction != "mean" or (kept is None and weight is None):
        return _reduce(scores, reduction, -1.0)
    counts = np.ones(labels.shape, logits.dtype) if kept is None else kept.astype(logits.dtype)
    total = weighted(counts, labels).sum()
    return _reduce(scores, "sum", -1.0) / (total + (total == 0))  # type: ignore[no-any-return]


def _classes(labels: Any, logits: Tensor) -> Any:
    return positions(labels, logits.shape[-1], "The classes given to cross_entropy")


def _check_classes(logits: tuple[int, ...], target: tuple[int, ...]) -> None:
    if not logits or logits[-1] < 2:
        raise ShapeError(
            f"cross_entropy needs two or more classes along the last axis, and got logits of shape "
            f"{logits}. For one output, use binary_cross_entropy_with_logits."
        )
    if target not in (logits, logits[:-1]):
        advice = "The last axis of the logits holds the classes."
        raise ShapeError(
            f"cross_entropy got logits of shape {logits} and a target of shape {target}. It needs "
            f"classes of shape {logits[:-1]} or probabilities of shape {logits}. "
            + ("Use target[..., 0]." if target == (*logits[:-1], 1) else advice)
        )


def _probabilities(target: Tensor) -> Any:
    if not target.requires_grad:
        shares, totals = target.data, target.data.sum(-1)
        rule = "A target in the shape of cross_entropy's logits holds probabilities, which must"
        advice = (
            "For labels that are independent of each other, use binary_cross_entropy_with_logits."
        )
        require(shares >= 0, shares, f"{rule} be from 0 to 1", advice)
        require(abs(totals - 1.0) < 0.02, totals, f"{rule} add up to 1 in each row", advice)
    return target
