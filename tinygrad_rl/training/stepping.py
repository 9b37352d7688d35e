"""Taking the steps of training: eagerly, or compiled where that pays."""

import importlib.util
import math
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tinygrad_rl.core import Tensor, enable_grad
from tinygrad_rl.core.graph import nodes_of
from tinygrad_rl.errors import TraceError
from tinygrad_rl.optim import Optimizer
from tinygrad_rl.training.evaluation import Measure, Model, one_number
from tinygrad_rl.training.examples import Batches, Examples

# Measured costs, in units of what one node of a graph costs in an eager step.
COMPILING_COST = 30_000
COMPILING_COST_PER_NODE = 500
_SAVING_PER_NUMBER = 1 / 1300
#: One trace for each batch size, and one to spare. A callback that causes more would never stop.
_MOST_TRACES = 3
#: With fewer batches than this, a call for each is quicker than one scan.
_FEWEST_TO_SCAN = 16
#: Batches are gathered this many bytes at a time, so that they are still in the cache when used.
_GATHERED_BYTES = 1 << 19


class GraphSize(NamedTuple):
    """How many nodes the graph of a step has, and how many numbers they hold."""

    nodes: int
    numbers: int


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
        def learn(x: Any, y: Any) -> Any:
            value = loss(model(x), y)
            if not (isinstance(value, Tensor) and value.size == 1):
                one_number("loss", value)
            optimizer.minimize(value, max_norm=max_norm)
            return value

        self._learn, self._data, self._jit = learn, data, jit
        self._compiled: Any = None
        #: By batch size: the steps that are sure to be taken, and those that have been.
        self._certain, self._taken = certain_steps, Counter[int]()
        #: By batch size, once a step has been taken.
        self.graph_sizes: dict[int, GraphSize] = {}
        self._compiled_sizes: set[int] = set()
        self._example_bytes = max(1, (data.x.nbytes + data.y.nbytes) // len(data))

    def has_compiled(self, size: int) -> bool:
        """Tell whether batches of a size run compiled."""
        return size in self._compiled_sizes and self._jit is not False

    def run(self, plan: Iterable[Batches]) -> list[float]:
        """Return the loss before each step. Stop soon after one that is not finite."""
        losses: list[float] = []
        with enable_grad(), np.errstate(all="ignore"):
            for batches in plan:
                size, done = batches.shape[1], 0
                most = max(1, _GATHERED_BYTES // (size * self._example_bytes))
                while done < len(batches):
                    rows = batches[done : done + (most if size in self.graph_sizes else 1)]
                    latest = self._run_rows(self._data.x.take(rows, 0), self._data.y.take(rows, 0))
                    losses += latest
                    self._taken[size] += len(rows)
                    done += len(rows)
                    if not all(map(math.isfinite, latest)):
                        return losses
        return losses

    def _run_rows(self, xs: NDArray[Any], ys: NDArray[Any]) -> list[float]:
        size = xs.shape[1]
        if size not in self.graph_sizes:  # the first step is eager, and so reports bad input well
            loss = self._learn(xs[0], ys[0])
            nodes = nodes_of(loss)
            self.graph_sizes[size] = GraphSize(len(nodes), sum(node.size for node in nodes))
            return [loss.item()]
        if not self.has_compiled(size) and self._is_worth_compiling(size):
            self._compile(xs, ys)
        if self.has_compiled(size):
            return self._run_compiled(xs, ys)
        return self._run_eagerly(xs, ys)

    def _run_eagerly(self, xs: NDArray[Any], ys: NDArray[Any]) -> list[float]:
        losses = []
        for x, y in zip(xs, ys, strict=True):
            losses.append(self._learn(x, y).item())
            if not math.isfinite(losses[-1]):
                break
        return losses

    def _run_compiled(self, xs: NDArray[Any], ys: NDArray[Any]) -> list[float]:
        try:
            if len(xs) < _FEWEST_TO_SCAN:
                losses = [self._compiled(x, y).item() for x, y in zip(xs, ys, strict=True)]
            else:
                losses = self._compiled.scan(xs, ys).ravel().tolist()
        except TraceError:  # a callback has changed the model, and no step has run since
            if self._jit:
                raise
            self._jit = False
            return self._run_eagerly(xs, ys)
        if self._jit is None and self._compiled.traces > _MOST_TRACES:
            self._jit = False
        return losses

    def _is_worth_compiling(self, size: int) -> bool:
        if self._jit is not None:
            return self._jit
        # A run that may stop early is expected to go on for as long again as it has lasted.
        steps = max(self._certain[size], 2 * self._taken[size])
        nodes, numbers = self.graph_sizes[size]
        saving = steps * (nodes + _SAVING_PER_NUMBER * numbers)
        return saving >= COMPILING_COST + COMPILING_COST_PER_NODE * nodes

    def _compile(self, xs: NDArray[Any], ys: NDArray[Any]) -> None:
        """Compile the step for batches like these. Unless the user insists, give up quietly."""
        if self._jit is None and importlib.util.find_spec("llvmlite") is None:
            self._jit = False
            return
        if self._compiled is None:
            from tinygrad_rl.compiler import jit

            learn = self._learn
            self._compiled = jit(lambda x, y: learn(x, y).data)
        try:
            self._compiled.scan(xs[:0], ys[:0])  # with no rows, it compiles and changes nothing
        except Exception:  # whatever tracing cannot follow, the first step has done eagerly
            if self._jit:
                raise
            self._jit = False
        self._compiled_sizes.add(xs.shape[1])
