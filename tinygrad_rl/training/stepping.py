"""Taking the steps of training: eagerly, or compiled where that pays."""

import importlib.util
import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_rl.core import Tensor, enable_grad
from tinygrad_rl.optim import Optimizer
from tinygrad_rl.training.evaluation import Measure, Model, one_number
from tinygrad_rl.training.examples import Batches, Examples

#: Compiling costs about as much as this many eager steps of a small network.
STEPS_WORTH_COMPILING = 20_000
#: With each so many weights, a compiled step saves that much again.
_WEIGHTS_PER_SAVING = 50_000
#: One trace for each batch size, and one to spare. A callback that causes more would never stop.
_MOST_TRACES = 3
#: Batches are gathered this many bytes at a time, so that they are still in the cache when used.
_GATHERED_BYTES = 1 << 19


class Stepper:
    """Takes a step on each batch that it is given.

    Whether to compile is decided by counting, not by a clock: compiled code rounds differently,
    and the same call must give the same weights each time.
    """

    def __init__(
        self,
        model: Model,
        loss: Measure,
        optimizer: Optimizer,
        data: Examples,
        *,
        max_norm: float | None,
        jit: bool | None,
        certain_steps: Counter[int],
    ) -> None:
        def step(x: Any, y: Any) -> Any:
            value = loss(model(x), y)
            if not (isinstance(value, Tensor) and value.size == 1):
                one_number("loss", value)
            optimizer.minimize(value, max_norm=max_norm)
            return value.data

        self._step, self._optimizer, self._data, self._jit = step, optimizer, data, jit
        self._compiled: Any = None
        #: The steps on each batch size that are sure to be taken, and those that have been.
        self._certain, self._taken = certain_steps, Counter[int]()
        #: The number of weights that learn.
        self.weights = sum(p.size for p in optimizer.params)
        self._example_bytes = max(1, (data.x.nbytes + data.y.nbytes) // len(data))

    def has_compiled(self, size: int) -> bool:
        """Tell whether batches of a size run compiled."""
        return self._compiled is not None and self._wants_compiling(size)

    def _wants_compiling(self, size: int) -> bool:
        if self._jit is not None:
            return self._jit
        # A run that may stop early is compiled once it has lasted long enough to go on as long.
        steps = max(self._certain[size], 2 * self._taken[size])
        if steps * (1 + self.weights / _WEIGHTS_PER_SAVING) < STEPS_WORTH_COMPILING:
            return False
        if self._compiled is None and importlib.util.find_spec("numba") is None:
            self._jit = False
        return self._jit is None and self._taken[size] > 0  # the first step reports bad input

    def run(self, plan: Iterable[Batches]) -> NDArray[np.float64]:
        """Return the loss before each step. Stop soon after one that is not finite."""
        losses = [np.empty(0)]
        with enable_grad(), np.errstate(all="ignore"):
            for batches in plan:
                size, done = batches.shape[1], 0
                most = max(1, _GATHERED_BYTES // (size * self._example_bytes))
                while done < len(batches):
                    rows = batches[done : done + (most if self._taken[size] else 1)]
                    losses.append(self._run_rows(rows))
                    self._taken[size] += len(rows)
                    done += len(rows)
                    if not np.isfinite(losses[-1]).all():
                        return np.concatenate(losses)
        return np.concatenate(losses)

    def _run_rows(self, rows: Batches) -> NDArray[np.float64]:
        xs, ys = self._data.x.take(rows, axis=0), self._data.y.take(rows, axis=0)
        if self._wants_compiling(rows.shape[1]) and self._prepare(xs, ys):
            return np.asarray(self._compiled.scan(xs, ys), np.float64).reshape(-1)
        losses = []
        for x, y in zip(xs, ys, strict=True):
            losses.append(self._step(x, y).item())
            if not math.isfinite(losses[-1]):
                break
        return np.array(losses)

    def _prepare(self, xs: NDArray[Any], ys: NDArray[Any]) -> bool:
        """Compile the step for these batches if need be, and tell whether that worked."""
        if self._compiled is None:
            from tinygrad_rl.compiler import jit

            self._compiled = jit(self._step)
        if self._jit:
            return True
        try:
            if self._compiled.traces <= _MOST_TRACES:
                self._compiled.scan(xs[:0], ys[:0])  # with no rows, it traces and changes nothing
                return True
        except Exception:  # whatever the model does that tracing cannot, it has done eagerly
            pass
        self._jit = False
        return False
