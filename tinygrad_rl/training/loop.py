"""The training loop."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from tinygrad_rl.errors import DivergenceError
from tinygrad_rl.optim import Optimizer
from tinygrad_rl.optim.lr_scheduler import LRScheduler
from tinygrad_rl.training.evaluation import (
    Measure,
    Model,
    evaluate,
    evaluating,
    in_mode,
    is_summed,
    recordable,
)
from tinygrad_rl.training.examples import Batches, Dealer, Examples, all_finite, steps_between
from tinygrad_rl.training.history import History
from tinygrad_rl.training.progress import progress_bar
from tinygrad_rl.training.snapshots import Snapshot, TrainingState
from tinygrad_rl.training.stepping import Stepper

#: Evaluation keeps no graph, so it can take batches this large even where training does not.
_EVALUATION_BATCH = 256
#: A stretch of several epochs holds at most so many steps, and so many numbers in their graphs.
_STRETCH_STEPS = 2048
_STRETCH_NUMBERS = 20_000_000


@dataclass(frozen=True)
class Stretch:
    """Epochs that run with no pause, and what it takes to run them again."""

    start: Snapshot
    plan: list[Batches]
    #: The number of steps before it, and in it.
    first_step: int
    steps: int


@dataclass
class Loop:
    """One call of ``fit``, which documents the fields and has checked them."""

    model: Model
    optimizer: Optimizer
    loss: Measure
    data: Examples
    dealer: Dealer
    epochs: int
    target_loss: float | None
    validation: Examples | None
    patience: int | None
    metrics: Mapping[str, Measure]
    record: Mapping[str, Callable[[], Any]]
    schedule: LRScheduler | None
    max_norm: float | None
    callback: Callable[[History], object] | None
    jit: bool | None

    def __post_init__(self) -> None:
        self.history = History(
            metrics={name: [] for name in self.metrics}, recorded={name: [] for name in self.record}
        )
        self.state = TrainingState(self.model, self.optimizer)
        may_stop = self.target_loss is not None or self.patience is not None
        sure_epochs = 0 if may_stop else self.epochs
        sizes = Counter(self.dealer.sizes.tolist())
        self.stepper = Stepper(
            self.model,
            self.loss,
            self.optimizer,
            self.data,
            max_norm=self.max_norm,
            jit=self.jit,
            certain_steps=Counter({size: count * sure_epochs for size, count in sizes.items()}),
        )
        in_parts = len(self.dealer.sizes) > 1 or self.validation is not None
        self.summed = in_parts and is_summed(self.model, self.loss, self.data)
        #: What each step's loss counts for in its epoch's.
        self.shares = self.dealer.sizes / (self.dealer.sizes if self.summed else len(self.data))
        self.recent: list[Stretch] = []
        self.best: Snapshot | None = None

    def run(self, progress: bool | None) -> History:
        """Train until there is a reason to stop."""
        history = self.history
        if self.validation or self.metrics:  # a fault in these should not wait for a whole epoch
            self._evaluate(
                (self.validation or self.data).pick(slice(_EVALUATION_BATCH)), self.metrics
            )
        self._record()
        bar = progress_bar(progress, self.epochs, "epoch")
        with contextlib.closing(bar), in_mode(self.model, training=True):
            while history.stopped is None:
                before = history.epochs
                self._train(self._epochs_ahead())
                self._after_epoch()
                bar.set_postfix_str(history.latest(), refresh=False)
                bar.update(history.epochs - before)
            if self.best is not None:
                self.state.restore(self.best)
            elif self.recent:
                self._check_last_step()
        return history

    def _epochs_ahead(self) -> int:
        """Return how many epochs can run before anything has to look at the model."""
        if self.validation or self.metrics or self.record or self.schedule or self.callback:
            return 1
        if self.target_loss is not None and not self.stepper.has_compiled(self.dealer.size):
            return 1  # compiled steps are so quick that it pays to overshoot and go back
        if (graph := self.stepper.graph_sizes.get(self.dealer.size)) is None:
            return 1
        steps = min(_STRETCH_STEPS, _STRETCH_NUMBERS // max(graph.numbers, self.dealer.size))
        return max(1, min(steps // len(self.shares), self.epochs - self.history.epochs))

    def _train(self, epochs: int) -> None:
        length = len(self.shares)
        first = self.history.epochs * length
        stretch = Stretch(self.state.snapshot(), self.dealer.deal(epochs), first, epochs * length)
        self.recent = [*self.recent[-1:], stretch]
        losses = np.array(self.stepper.run(stretch.plan))

        finite = np.isfinite(losses)
        good = len(losses) if finite.all() else int(finite.argmin())
        totals = self._epoch_losses(losses[: good - good % length])
        if self.target_loss is not None and (reached := totals <= self.target_loss).any():
            self.history.stopped = "target_loss"
            totals = totals[: reached.argmax() + 1]
            if (good := len(totals) * length) < stretch.steps:
                self._go_to(first + good)
            losses = losses[:good]
        if good < len(losses):
            self.history.loss += totals.tolist()
            self._diverged(first + good, f"the loss became {losses[good]}")
        if not self.state.is_finite():
            self._diverged(first + good, "the weights were no longer finite")
        self.history.loss += totals.tolist()

    def _epoch_losses(self, losses: NDArray[np.float64]) -> NDArray[np.float64]:
        with np.errstate(over="ignore"):
            return (losses.reshape(-1, len(self.shares)) * self.shares).sum(axis=1)  # type: ignore[no-any-return]

    def _after_epoch(self) -> None:
        history = self.history
        if self.validation or self.metrics:
            loss, scores = self._evaluate(self.validation or self.data, self.metrics)
            if self.validation:
                self._note_validation(loss)
            for name, score in scores.items():
                history.metrics[name].append(score)
        self._record()
        if self.schedule:
            self.schedule.step()
        if self.callback:
            answer = self.callback(history)
            if isinstance(answer, (bool, np.bool_)) and answer:
                history.stopped = history.stopped or "callback"
        if history.epochs >= self.epochs:
            history.stopped = history.stopped or "epochs"

    def _evaluate(self, data: Examples, metrics: Mapping[str, Measure]) -> tuple[float, Any]:
        size = max(self.dealer.size, _EVALUATION_BATCH)
        return evaluate(self.model, self.loss, metrics, data, batch_size=size, summed=self.summed)

    def _note_validation(self, loss: float) -> None:
        history = self.history
        if not math.isfinite(loss):
            self.state.restore(self.recent[-1].start)
            history.loss.pop()
            self._stop(
                f"The validation loss became {loss} in epoch {history.epochs + 1}. Lower lr, or "
                "look for validation examples on which the model or the loss is undefined.",
                weights="back at the start of that epoch",
            )
        history.validation_loss.append(loss)
        if history.best_epoch is None or loss < history.validation_loss[history.best_epoch - 1]:
            history.best_epoch = history.epochs
            self.best = self.state.snapshot() if self.patience else None
        elif self.patience and history.epochs - history.best_epoch >= self.patience:
            history.stopped = history.stopped or "patience"

    def _record(self) -> None:
        if self.record:
            with evaluating(self.model):
                for name, function in self.record.items():
                    self.history.recorded[name].append(recordable(function()))

    # Divergence

    def _check_last_step(self) -> None:
        """No later step will show whether the last one ruined the weights, so look once more."""
        rows = self.recent[-1].plan[-1][-1]
        loss, _ = self._evaluate(self.data.pick(rows), {})
        if not math.isfinite(loss):
            self._diverged(self.history.epochs * len(self.shares), f"the loss became {loss}")

    def _go_to(self, step: int) -> Stretch:
        """Return to just before a recent step, by running its stretch again up to there."""
        stretch = next(s for s in reversed(self.recent) if s.first_step <= step)
        self.state.restore(stretch.start)
        self.stepper.run(steps_between(stretch.plan, 0, step - stretch.first_step))
        return stretch

    def _diverged(self, step: int, symptom: str) -> NoReturn:
        """Go back to the last weights that gave a finite loss, and say what followed them."""
        if step == 0:
            self._go_to(0)
            self._stop(
                f"Before the first step, {symptom}. The data are finite: run tg.diagnose on the "
                "loss to find the operation at fault.",
                weights="unchanged",
            )
        stretch = self._go_to(step - 1)
        if not self.state.is_finite():  # they went bad before the loss showed it
            self._go_to(stretch.first_step)
            step = stretch.first_step + 1
        good, position = self.state.snapshot(), step - 1 - stretch.first_step
        (loss,) = self.stepper.run(steps_between(stretch.plan, position, position + 1))
        cause = self._cause()
        self.state.restore(good)
        epoch, batch = divmod(step - 1, len(self.shares))
        self._stop(
            f"After step {batch + 1} of epoch {epoch + 1}, {symptom}. {cause}",
            weights=f"back at the last good ones, from before that step, with loss {loss:.4g}",
        )

    def _cause(self) -> str:
        """Say what the step that was just taken again did wrong."""
        gradients = {p: p.grad for p in self.optimizer.params if p.grad is not None}
        for parameter, gradient in gradients.items():
            if not all_finite(gradient):
                return (
                    f"The gradient of {self.state.names[parameter]} was not finite: lower lr if "
                    "the loss had grown, or else run tg.diagnose on the loss."
                )
        steepest = max(float(np.abs(gradient).max(initial=0)) for gradient in gradients.values())
        return (
            f"That step had lr={self.optimizer.lr:g} and gradients up to {steepest:.3g}: lower lr, "
            "set max_norm or scale the data. If these are small, run tg.diagnose on the loss."
        )

    def _stop(self, message: str, *, weights: str) -> NoReturn:
        if self.best is not None:
            self.state.restore(self.best)
            weights = f"back at the best ones, from epoch {self.history.best_epoch}"
        self.optimizer.zero_grad()
        self.history.stopped = "divergence"
        error = DivergenceError(f"{message} The weights are {weights}.")
        error.history = self.history  # type: ignore[attr-defined]
        raise error
