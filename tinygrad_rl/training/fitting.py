"""``fit``: the training loop, and the checks on its arguments."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from tinygrad_rl.arguments import Rng, finite, flag, generator, positive, whole
from tinygrad_rl.core import enable_grad
from tinygrad_rl.errors import ArgumentError, DivergenceError, ShapeError
from tinygrad_rl.nn import BatchNorm1d, BatchNorm2d, Module, Perceptron, mse_loss
from tinygrad_rl.optim import Optimizer
from tinygrad_rl.optim.lr_scheduler import LRScheduler
from tinygrad_rl.training.examples import Dealer, Examples, checked_examples
from tinygrad_rl.training.history import History
from tinygrad_rl.training.inference import Measure, Model, in_mode, modules_of
from tinygrad_rl.training.monitor import Monitor
from tinygrad_rl.training.progress import progress_bar
from tinygrad_rl.training.snapshots import TrainingState
from tinygrad_rl.training.trainer import Trainer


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
    metrics: ``{name: f(prediction, target)}``, each given all the examples at once.
    record: ``{name: f()}``, called before training and after each epoch.
    schedule: stepped after each epoch.
    max_norm: clip each gradient to this length.
    callback: called with the history after each epoch. It returns True to stop.
    shuffle, rng: whether each epoch has a new order, and the seed or generator for it.
    progress: whether to show a bar. By default, in a terminal or notebook after a second.
    jit: whether to compile the step. By default, if the job is long and the model can be traced.

    A loss that stops being finite raises ``DivergenceError``, and leaves the last good weights.
    That error, Ctrl-C and any other leave only whole steps, and have the epochs as ``.history``.

    >>> from tinygrad_rl import nn, optim
    >>> net = nn.Linear(1, 1, rng=0)
    >>> fit(net, [[0], [1]], [[1], [3]], optim.SGD(net.parameters(), lr=0.5)).stopped
    'epochs'
    >>> f"{net([2.0]):.3f}"
    '5.000'
    """
    _check_parts(model, optimizer, loss, schedule, callback)
    dtype = _dtype_of(model, optimizer)
    data = checked_examples(x, y, dtype)
    held_out = None if validation is None else _held_out(validation, data, dtype)
    if patience is not None and validation is None:
        raise ArgumentError("patience watches the validation loss. Give validation=(x, y) too.")
    epochs = whole("epochs", epochs)
    batch_size = len(data) if batch_size is None else whole("batch_size", batch_size)
    patience = None if patience is None else whole("patience", patience)
    target_loss = None if target_loss is None else finite("target_loss", target_loss)
    max_norm = None if max_norm is None else positive("max_norm", max_norm)
    metrics, record = _functions_by_name("metrics", metrics), _functions_by_name("record", record)

    order = _own_stream(rng) if flag("shuffle", shuffle) else None
    needs_variance = any(isinstance(m, (BatchNorm1d, BatchNorm2d)) for m in modules_of(model, loss))
    dealer = Dealer(len(data), batch_size, order, no_single=needs_variance)
    state = TrainingState(model, loss, optimizer, schedule)
    with state.kept():
        trainer = Trainer(model, loss, optimizer, data, dealer, state, max_norm=max_norm, jit=jit)
        monitor = Monitor(model, loss, metrics, record, data, held_out, batch_size=dealer.size)
        monitor.evaluate()  # a fault in a metric or the validation data should not wait an epoch
    history = History(trainer.losses, metrics={name: [] for name in metrics})
    history.recorded = {name: [value] for name, value in monitor.record().items()}
    may_stop = target_loss is not None or patience is not None
    is_watched = held_out or metrics or record or schedule or callback
    trainer.expect(0 if may_stop else epochs)
    restore_best = None

    bar = progress_bar(progress, epochs, "epoch")
    with closing(bar), in_mode(_learning_modules(model), training=True), enable_grad():
        try:
            while history.stopped is None:
                done = history.epochs
                count = 1 if is_watched else min(trainer.epochs_in_a_chunk(), epochs - done)
                trainer.train(count, target_loss)
                validation_loss, scores = monitor.evaluate()
                if validation_loss is not None and not math.isfinite(validation_loss):
                    trainer.undo_epoch(validation_loss)
                history._add(validation_loss, scores, monitor.record())
                if schedule:
                    schedule.step()
                if patience and history.best_epoch == history.epochs:
                    restore_best = state.remember()
                answer = callback(history) if callback else None

                if target_loss is not None and history.loss[-1] <= target_loss:
                    history.stopped = "target_loss"
                elif patience and history.epochs - (history.best_epoch or 0) >= patience:
                    history.stopped = "patience"
                elif answer is True or answer is np.True_:
                    history.stopped = "callback"
                elif history.epochs == epochs:
                    history.stopped = "epochs"
                if not bar.disable:
                    bar.set_postfix_str(history.latest(), refresh=False)
                    bar.update(history.epochs - done)
            if not restore_best:
                trainer.check_last_step()
        except BaseException as error:
            history._drop_unmeasured(has_validation=held_out is not None)
            _hand_over(history, error, keeps_best=restore_best is not None)
            raise
        finally:
            if restore_best:
                restore_best()
    return history


def _hand_over(history: History, error: BaseException, *, keeps_best: bool) -> None:
    """Put the finished epochs on the error that ends training."""
    error.history = history  # type: ignore[attr-defined]
    if isinstance(error, DivergenceError):
        history.stopped = "divergence"
        if keeps_best:
            cause = str(error).partition(" The weights are ")[0]
            best = f"back at the best ones, from epoch {history.best_epoch}"
            error.args = (f"{cause} The weights are {best}.",)
    else:
        history.stopped = "interrupt" if isinstance(error, KeyboardInterrupt) else "error"


def _learning_modules(model: Model) -> list[Module]:
    """Return a Module's modules, but for a part that is frozen and in evaluation mode."""
    modules = model.modules() if isinstance(model, Module) else []
    resting = {
        part
        for module in modules
        if not module.training and {p.requires_grad for p in module.parameters()} == {False}
        for part in map(id, module.modules())
    }
    return [module for module in modules if id(module) not in resting]


def _dtype_of(model: Model, optimizer: Optimizer) -> np.dtype[Any] | None:
    """Return the dtype of the weights, if they have just one."""
    weights = [*(model.parameters() if isinstance(model, Module) else []), *optimizer.params]
    dtypes = {p.dtype for p in weights}
    return dtypes.pop() if len(dtypes) == 1 else None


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
