"""Running a model with no training."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from tinygrad_rl.core import Tensor, no_grad
from tinygrad_rl.errors import ShapeError
from tinygrad_rl.nn import Module
from tinygrad_rl.training.examples import Examples

Model: TypeAlias = Callable[[Any], Any]
#: ``measure(prediction, target)``: a loss or a metric.
Measure: TypeAlias = Callable[[Any, Any], Any]

_PROBED_EXAMPLES = 16


def modules_of(model: Any) -> list[Module]:
    """Return a model and every module inside it. A plain function has none."""
    return list(model.modules()) if isinstance(model, Module) else []


@contextlib.contextmanager
def in_mode(model: Any, *, training: bool) -> Iterator[None]:
    """Put a model in training or evaluation mode, and give each module its own mode back after."""
    changed = [module for module in modules_of(model) if module.training != training]
    for module in changed:
        module.training = training
    try:
        yield
    finally:
        for module in changed:
            module.training = not training


@contextlib.contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Run a model with no graph and no dropout."""
    with no_grad(), in_mode(model, training=False), np.errstate(all="ignore"):
        yield


def one_number(name: str, value: Any) -> float:
    """Return what a loss or a metric gave as a Python number."""
    array = np.asarray(value.data if isinstance(value, Tensor) else value)
    if array.size != 1 or array.dtype.kind not in "fiub":
        raise ShapeError(
            f"fit needs the {name} to return one number for a batch, and got {array.dtype} of "
            f"shape {array.shape}. Reduce it with np.mean or np.sum."
        )
    return float(array.item())


def is_summed(model: Model, loss: Measure, data: Examples) -> bool:
    """Tell a loss that sums over examples from one that averages: given each twice, it doubles.

    The batches' losses are put together in the same way, so that the loss of an epoch means the
    same for every batch size.
    """
    rows = np.linspace(0, len(data) - 1, min(len(data), _PROBED_EXAMPLES), dtype=int)
    with evaluating(model):
        once, twice = (
            one_number("loss", loss(model(data.x[chosen]), data.y[chosen]))
            for chosen in (rows, np.tile(rows, 2))
        )
    return abs(twice) > 1.5 * abs(once)


def evaluate(
    model: Model,
    loss: Measure,
    metrics: Mapping[str, Measure],
    data: Examples,
    *,
    batch_size: int,
    summed: bool,
) -> tuple[float, dict[str, float]]:
    """Return the loss and each metric over all examples. Metrics get plain arrays."""
    total, scores = 0.0, dict.fromkeys(metrics, 0.0)
    with evaluating(model):
        for start in range(0, len(data), batch_size):
            x, y = data.x[start : start + batch_size], data.y[start : start + batch_size]
            prediction, share = model(x), len(x) / len(data)
            total += one_number("loss", loss(prediction, y)) * (1 if summed else share)
            plain = prediction.data if isinstance(prediction, Tensor) else prediction
            for name, metric in metrics.items():
                scores[name] += one_number(f"metric {name!r}", metric(plain, y)) * len(x)
    return total, {name: score / len(data) for name, score in scores.items()}


def recordable(value: Any) -> Any:
    """Return a value as it is now: a Parameter, or an array that is edited, would change later."""
    if isinstance(value, Tensor):
        return value.data
    if type(value) in (list, tuple):
        return type(value)(map(recordable, value))
    if type(value) is dict:
        return {key: recordable(item) for key, item in value.items()}
    return value.copy() if isinstance(value, np.ndarray) and value.flags.writeable else value
