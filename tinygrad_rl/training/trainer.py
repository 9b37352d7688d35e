"""Taking the steps of an epoch, so that a failure or Ctrl-C always leaves whole steps."""

import itertools
import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tinygrad_rl import trees
from tinygrad_rl.core import Tensor, as_tensor
from tinygrad_rl.errors import DivergenceError
from tinygrad_rl.nn import Module
from tinygrad_rl.optim import Optimizer
from tinygrad_rl.training.examples import Batches, Dealer, Examples, all_finite, steps_between
from tinygrad_rl.training.inference import (
    Measure,
    Model,
    concatenate,
    evaluating,
    modules_of,
    one_number,
)
from tinygrad_rl.training.pooling import Pooling, pooling_of
from tinygrad_rl.training.snapshots import Snapshot, TrainingState

#: A chunk holds at most so many steps, and so many bytes of examples.
_CHUNK_STEPS = 2048
_CHUNK_BYTES = 1 << 23


class Chunk(NamedTuple):
    """Steps that run with no pause: one eager step, or many compiled ones."""

    start: Snapshot
    steps_before: int
    batches: list[Batches]


class Trainer:
    """Trains a model for some epochs at a time, and notes the loss of each."""

    def __init__(
        self,
        model: Model,
        loss: Measure,
        optimizer: Optimizer,
        data: Examples,
        dealer: Dealer,
        state: TrainingState,
        *,
        max_norm: float | None,
        jit: bool | None,
    ) -> None:
        from tinygrad_rl.compiler import auto_jit

        pooling: Pooling = "mean"
        if len(dealer.sizes) > 1:
            with evaluating(modules_of(model, loss)):
                pooling = pooling_of(model, loss, data)

        def step(x: Any, y: Any) -> tuple[Any, Any]:
            prediction = model(x)
            value = loss(prediction, y)
            if not (isinstance(value, Tensor) and value.size == 1):
                one_number("loss", value)
            optimizer.minimize(value, max_norm=max_norm)
            if pooling != "predictions":
                return value.data, None
            return value.data, trees.map_leaves(lambda leaf: as_tensor(leaf).data, prediction)

        self._step = auto_jit(step, jit)
        self._one_step = step if jit is False else self._step  # spares the policy's counting
        self._model, self._loss, self._optimizer = model, loss, optimizer
        self._data, self._dealer, self._state, self._pooling = data, dealer, state, pooling
        #: What each step's loss counts for in its epoch's.
        self._shares = dealer.sizes / (dealer.sizes if pooling == "sum" else len(data))
        #: The loss of each epoch so far.
        self.losses: list[float] = []
        self._steps = 0
        self._recent: deque[Chunk] = deque(maxlen=2)
        #: The latest chunk that is known to have started from finite weights.
        self._verified: Chunk | None = None

    def expect(self, epochs: int) -> None:
        """Announce epochs that are sure to run, so that compiling need not wait."""
        for size, count in Counter(self._dealer.sizes.tolist()).items():
            self._step.expect(epochs * count, self._data.x[:size], self._data.y[:size])

    def epochs_in_a_chunk(self) -> int:
        """Return how many epochs are best taken at once, if nothing has to look in between."""
        if self._pooling == "predictions":
            return 1
        return max(1, self._chunk_length() // len(self._dealer.sizes))

    @np.errstate(all="ignore")  # divergence is reported with its cause
    def train(self, epochs: int, target_loss: float | None) -> None:
        """Take a step on each batch of the next epochs, up to the first that reaches a target."""
        plan = self._dealer.deal(epochs)
        losses: list[float] = []
        predictions: list[Any] = []
        noted, chunk, symptom = len(self.losses), None, None
        try:
            for batches in [plan] if epochs > 1 else self._chunks(plan):
                chunk = Chunk(self._state.snapshot(), self._steps, batches)
                self._recent.append(chunk)
                self._verified = self._verified if losses else chunk
                latest = self._run(batches, predictions)
                if epochs > 1 and target_loss is not None:
                    latest = self._cut_at(target_loss, chunk, latest)
                good = list(itertools.takewhile(math.isfinite, latest))
                losses += good
                self._steps += len(good)
                if len(good) < len(latest):
                    symptom = f"the loss became {latest[len(good)]}"
                    break
            if symptom or self._state.is_finite():
                self._note_epochs(losses, plan, predictions)
            else:
                symptom = "the weights were no longer finite"
        except BaseException:  # at any line: the latest chunk is either noted or undone
            if chunk and len(self.losses) == noted:
                self._state.restore(chunk.start)
            raise
        if symptom:
            self._diverged(self._steps, symptom)

    def _cut_at(self, target_loss: float, chunk: Chunk, losses: list[float]) -> list[float]:
        """Take a compiled chunk again if it ran past the target. Pausing each epoch costs more."""
        reached = np.flatnonzero(self._by_epoch(losses)[:-1] <= target_loss)
        if not reached.size:
            return losses
        self._state.restore(chunk.start)
        chunk.batches[:] = steps_between(chunk.batches, 0, (reached[0] + 1) * len(self._shares))
        return self._run(chunk.batches, [])

    def _chunk_length(self) -> int:
        if not self._step.traces:
            return 1
        x, y = self._data.x[: self._dealer.size], self._data.y[: self._dealer.size]
        if not self._step.has_compiled(x, y):
            return 1
        # Ctrl-C undoes the chunk that it lands in, so none is longer than all before it.
        return max(1, min(self._steps, _CHUNK_STEPS, _CHUNK_BYTES // (x.nbytes + y.nbytes + 1)))

    def _chunks(self, plan: list[Batches]) -> Iterator[list[Batches]]:
        for batches in plan:
            while len(batches):
                length = self._chunk_length() if len(batches) > 1 else 1
                yield [batches[:length]]
                batches = batches[length:]

    def _run(self, plan: Iterable[Batches], predictions: list[Any]) -> list[float]:
        """Return the loss from before each step. The model gets copies of the examples."""
        losses, x, y = [], self._data.x, self._data.y
        for rows in plan:
            if len(rows) == 1:
                values, prediction = self._one_step(x.take(rows[0], 0), y.take(rows[0], 0))
            else:
                values, stacked = self._step.scan(x.take(rows, 0), y.take(rows, 0))
                prediction = trees.map_leaves(np.concatenate, stacked)
            losses += values.ravel().tolist()
            predictions.append(prediction)
        return losses

    def _note_epochs(
        self, losses: list[float], plan: list[Batches], predictions: list[Any]
    ) -> None:
        """Note the loss of each epoch whose steps are all among these."""
        if self._pooling != "predictions":
            self.losses += self._by_epoch(losses).tolist()
        elif len(losses) == len(self._shares):
            prediction = trees.map_leaves(as_tensor, concatenate(predictions))
            y = self._data.y[np.concatenate(plan, axis=None)]
            self.losses.append(one_number("loss", self._loss(prediction, y)))

    def _by_epoch(self, losses: list[float]) -> Any:
        length = len(self._shares)
        table = np.array(losses[: len(losses) - len(losses) % length]).reshape(-1, length)
        return np.vecdot(table, self._shares)  # a matrix product rounds by the number of rows

    # Divergence

    def check_last_step(self) -> None:
        """No later step will show whether the last one ruined the weights, so look once more."""
        batch = self._data.pick(self._recent[-1].batches[-1][-1])
        with self._state.kept(), evaluating(modules_of(self._model, self._loss)):
            loss = one_number("loss", self._loss(self._model(batch.x), batch.y))
        if not math.isfinite(loss):
            self._diverged(self._steps, f"the loss became {loss}")

    def undo_epoch(self, validation_loss: float) -> NoReturn:
        """Undo the latest epoch, after which the validation loss was not finite."""
        assert self._verified is not None
        self._state.restore(self._verified.start)
        raise DivergenceError(
            f"The validation loss became {validation_loss} in epoch {len(self.losses)}. Lower lr, "
            "or look for validation examples on which the model or the loss is undefined. The "
            "weights are back at the start of that epoch."
        )

    @np.errstate(all="ignore")
    def _diverged(self, steps: int, symptom: str) -> NoReturn:
        """Undo the last of so many steps, and say what it did wrong."""
        assert self._verified is not None
        if steps == 0:
            self._state.restore(self._verified.start)
            raise DivergenceError(
                f"Before the first step, {symptom}. The data are finite: run tg.diagnose on the "
                "loss to find the operation at fault. The weights are unchanged."
            )
        chunk = next(c for c in reversed(self._recent) if c.steps_before < steps)
        position = steps - 1 - chunk.steps_before
        self._state.restore(chunk.start)
        self._run(steps_between(chunk.batches, 0, position), [])  # compiled steps keep no weights
        if not self._state.is_finite():  # they went bad before the loss showed it
            chunk, position = self._verified, 0
            self._state.restore(chunk.start)
        good = self._state.snapshot()
        try:
            (loss,) = self._run(steps_between(chunk.batches, position, position + 1), [])
            cause = self._cause()
        finally:
            self._state.restore(good)
        epoch, batch = divmod(chunk.steps_before + position, len(self._dealer.sizes))
        raise DivergenceError(
            f"After step {batch + 1} of epoch {epoch + 1}, {symptom}. {cause} The weights are back "
            f"at the last good ones, from before that step, with loss {loss:.4g}."
        )

    def _cause(self) -> str:
        """Say what the step that was just taken again did wrong."""
        named = self._model.named_parameters() if isinstance(self._model, Module) else []
        paths, steepest = {parameter: path for path, parameter in named}, 0.0
        for k, p in enumerate(self._optimizer.params):
            if p.grad is None:
                continue
            if not all_finite(p.grad):
                return (
                    f"The gradient of {paths.get(p) or p.name or f'parameter {k}'} was not finite: "
                    "lower lr if the loss had grown, or else run tg.diagnose on the loss."
                )
            steepest = max(steepest, float(np.abs(p.grad).max(initial=0)))
        return (
            f"That step had lr={self._optimizer.lr:g} and gradients up to {steepest:.3g}: lower "
            "lr, set max_norm or scale the data. If these are small, run tg.diagnose on the loss."
        )
