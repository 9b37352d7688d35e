"""``fit``: its arguments, and the checks on them. ``loop.py`` does the training."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tinygrad_rl.arguments import Rng, finite, flag, generator, positive, whole
from tinygrad_rl.errors import ArgumentError, ShapeError
from tinygrad_rl.nn import Module, Perceptron, mse_loss
from tinygrad_rl.optim import Optimizer
from tinygrad_rl.optim.lr_scheduler import LRScheduler
from tinygrad_rl.training.evaluation import Measure, Model
from tinygrad_rl.training.examples import Dealer, Examples, checked_examples
from tinygrad_rl.training.history import History
from tinygrad_rl.training.loop import Loop


def fit(
    model: Model,
    x: Any,
    y: Any,
    optimizer: Optimizer,
    loss: Measure = mse_loss,
    *,
    batch_size: int | None = None,
    epochs: int = 100,
    target_loss: float | None = None,
    validation: tuple[Any, Any] | None = None,
    patience: int | None = None,
    metrics: Mapping[str, Measure] | None = None,
    record: Mapping[str, Callable[[], Any]] | None = None,
    schedule: LRScheduler | None = None,
    max_norm: float | None = None,
    callback: Callable[[History], object] | None = None,
    shuffle: bool = True,
    rng: Rng = 0,
    progress: bool | None = None,
    jit: bool | None = None,
) -> History:
    """Minimise ``loss(model(x), y)``, where x and y have one example along their first axis.

    batch_size: None steps once an epoch on all examples, 1 is online learning.
    target_loss: stop once an epoch's loss is this or less.
    validation: ``(x, y)``, measured after each epoch.
    patience: stop after so many epochs with no better validation loss, and keep the best weights.
    metrics: ``{name: f(prediction, target)}``, each a mean over examples.
    record: ``{name: f()}``, called before training and after each epoch.
    schedule: stepped after each epoch.
    max_norm: clip each gradient to this length.
    callback: called with the history after each epoch. It returns True to stop.
    shuffle, rng: whether each epoch has a new order, and the seed or generator for it.
    progress: whether to show a bar. By default, in a terminal or notebook after a second.
    jit: whether to compile the step. By default, if the job is long and the model can be traced.

    A loss that stops being finite raises ``DivergenceError``, and leaves the last good weights.

    >>> from tinygrad_rl import nn, optim
    >>> net = nn.Linear(1, 1, rng=0)
    >>> fit(net, [[0], [1]], [[1], [3]], optim.SGD(net.parameters(), lr=0.5)).stopped
    'epochs'
    >>> f"{net([2.0]):.3f}"
    '5.000'
    """
    _check_parts(model, optimizer, loss, schedule, callback)
    dtypes = {p.dtype for p in (model.parameters() if isinstance(model, Module) else [])}
    dtypes |= {p.dtype for p in optimizer.params}
    dtype = dtypes.pop() if len(dtypes) == 1 else None
    data = checked_examples(x, y, dtype)
    if patience is not None and validation is None:
        raise ArgumentError("patience watches the validation loss. Give validation=(x, y) too.")
    order = _own_stream(rng) if flag("shuffle", shuffle) else None
    size = len(data) if batch_size is None else whole("batch_size", batch_size)
    return Loop(
        model=model,
        optimizer=optimizer,
        loss=loss,
        data=data,
        dealer=Dealer(len(data), size, order),
        epochs=whole("epochs", epochs),
        target_loss=None if target_loss is None else finite("target_loss", target_loss),
        validation=None if validation is None else _held_out(validation, data, dtype),
        patience=None if patience is None else whole("patience", patience),
        metrics=_functions_by_name("metrics", metrics),
        record=_functions_by_name("record", record),
        schedule=schedule,
        max_norm=None if max_norm is None else positive("max_norm", max_norm),
        callback=callback,
        jit=None if jit is None else flag("jit", jit),
    ).run(progress)


def _own_stream(rng: Rng) -> np.random.Generator:
    """Return a generator for the order alone, so that other draws in training cannot change it."""
    if isinstance(rng, np.random.Generator):
        rng = int(rng.integers(2**63))  # a draw is part of the state that is saved; a spawn is not
    return generator(rng).spawn(1)[0]


def _check_parts(model: Any, optimizer: Any, loss: Any, schedule: Any, callback: Any) -> None:
    if not callable(model) or isinstance(model, type):
        raise ArgumentError(f"fit needs a Module or a function first, and got {model!r:.60}.")
    if isinstance(model, Perceptron):
        raise ArgumentError(
            "A Perceptron's threshold has slope 0, so fit would change nothing. Use its learn "
            "method, or fit its weighted_sum by the delta rule."
        )
    if not isinstance(optimizer, Optimizer):
        raise ArgumentError(
            f"fit needs an optimizer, such as optim.SGD(net.parameters()), not {optimizer!r:.60}."
        )
    if not callable(loss) or isinstance(loss, type):
        raise ArgumentError(
            "loss must be a function of (prediction, target), such as nn.mse_loss or "
            f"nn.CrossEntropyLoss(), and got {loss!r:.60}."
        )
    if schedule is not None and getattr(schedule, "optimizer", None) is not optimizer:
        raise ArgumentError(
            "schedule must be made for this optimizer, as in optim.lr_scheduler.StepLR(opt, 10), "
            f"and got {schedule!r:.60}."
        )
    if callback is not None and not callable(callback):
        raise ArgumentError(f"callback must be a function of the history, not {callback!r:.60}.")


def _held_out(validation: Any, data: Examples, dtype: Any) -> Examples:
    if not isinstance(validation, (tuple, list)) or len(validation) != 2:
        raise ArgumentError(f"validation must be a pair (x, y), and got {validation!r:.60}.")
    held_out = checked_examples(validation[0], validation[1], dtype, "validation ")
    for name, ours, theirs in (("x", data.x, held_out.x), ("y", data.y, held_out.y)):
        if ours.ndim != theirs.ndim:
            raise ShapeError(
                f"fit got {name} of shape {ours.shape} and validation {name} of shape "
                f"{theirs.shape}. Their examples must be alike."
            )
    return held_out


def _functions_by_name(argument: str, functions: Any) -> dict[str, Any]:
    if functions is None:
        return {}
    if not (isinstance(functions, Mapping) and all(map(callable, functions.values()))):
        raise ArgumentError(f"{argument} must be a dict of functions, and got {functions!r:.60}.")
    return dict(functions)
