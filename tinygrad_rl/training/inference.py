"""Running a model with no training."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tinygrad_rl import trees
from tinygrad_rl.core import Tensor, no_grad
from tinygrad_rl.errors import ShapeError
from tinygrad_rl.nn import Module
from tinygrad_rl.state.contents import reachable

Model: TypeAlias = Callable[[Any], Any]
#: ``measure(prediction, target)``: a loss or a metric.
Measure: TypeAlias = Callable[[Any, Any], Any]


def modules_of(*functions: Callable[..., Any]) -> list[Module]:
    """Return the modules that some Modules hold, or that plain functions refer to."""
    return [value for value in reachable(functions).values() if isinstance(value, Module)]


@contextlib.contextmanager
def in_mode(modules: Iterable[Module], *, training: bool) -> Iterator[None]:
    """Put modules in training or evaluation mode, and give each its own mode back after."""
    changed = [module for module in modules if module.training != training]
    try:
        for module in changed:
            module.training = training
        yield
    finally:
        for module in changed:
            module.training = not training


@contextlib.contextmanager
def evaluating(modules: Iterable[Module]) -> Iterator[None]:
    """Run modules with no graph and no dropout."""
    with no_grad(), in_mode(modules, training=False), np.errstate(all="ignore"):
        yield


def predict(model: Model, x: NDArray[Any], batch_size: int) -> Any:
    """Return ``model(x)``, computed in batches. Each is a copy, which the model may edit."""
    starts = range(0, len(x), batch_size)
    return concatenate([model(x[start : start + batch_size].copy()) for start in starts])


def concatenate(predictions: Sequence[Any]) -> Any:
    """Join the predictions for several batches, each an array, a Tensor or a tree of them."""
    if len(predictions) == 1:
        return predictions[0]
    columns = zip(*map(trees.flatten, predictions), strict=True)
    return trees.unflatten(predictions[0], map(np.concatenate, columns))


def one_number(name: str, value: Any) -> float:
    """Return what a loss or a metric gave as a Python number."""
    array = np.asarray(value.data if isinstance(value, Tensor) else value)
    if array.size != 1 or array.dtype.kind not in "fiub":
        raise ShapeError(
            f"fit needs the {name} to return one number for a batch, and got {array.dtype} of "
            f"shape {array.shape}. Reduce it with np.mean or np.sum."
        )
    return float(array.item())


def plain_copy(tree: Any) -> Any:
    """Return a tree with each Tensor and array as an array of its own, which nobody else edits."""

    def copied(leaf: Any) -> Any:
        value = leaf.data if isinstance(leaf, Tensor) else leaf
        return value.copy() if isinstance(value, np.ndarray) else value

    return trees.map_leaves(copied, tree)
