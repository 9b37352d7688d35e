"""What the engine tells ``tg.watch``, through the mode ``WATCH``.

Compiled code has no graph to look at, and rounds differently from eager code, so it must still
take every step. To sample one, its function is first rehearsed eagerly, with all writes set aside.
"""

import contextlib
import contextvars
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from tinygrad_rl import trees
from tinygrad_rl.compiler.runtime.draws import Draws
from tinygrad_rl.compiler.tracing.state import Slot, observed
from tinygrad_rl.core import Tensor
from tinygrad_rl.core.modes import WATCH
from tinygrad_rl.operation import Value
from tinygrad_rl.watching.steps import LoggedCall, StepCounter

#: Before a sampled backward pass, so many of the latest calls of modules are kept.
_MOST_CALLS = 256


class Listener(Protocol):
    """One ``tg.watch``."""

    _counter: StepCounter

    def _digest(self) -> None:
        """Measure the sampled steps that are ready, and set the next that is due."""


@dataclass(slots=True)
class Meter:
    """The runs of one compiled program. Its generated code reads and writes the first two."""

    runs: int = 0
    due: int = 0
    counted: int = 0
    #: How many steps of each listener one run takes. None until it has been rehearsed.
    rates: list[int] | None = None


class Hooks:
    """The value of ``WATCH``, for all the watches that are open."""

    def __init__(self, listeners: Sequence[Listener]) -> None:
        self.listeners = listeners
        self.meters: defaultdict[Draws, Meter] = defaultdict(Meter)
        #: Where calls of modules are logged, if the next step is to be sampled.
        self.calls: deque[LoggedCall] | None = deque(maxlen=_MOST_CALLS)
        self._training: list[Meter] = []

    def backward(self, root: Tensor, grads: Mapping[Tensor, Value], adds: bool = True) -> None:
        """Hear of an eager backward pass. That of ``tg.grad`` adds nothing to ``.grad``."""
        if self._training:
            self.count()
            for meter in self._training:  # so that this step is complete before a program runs
                meter.due = 0
        is_due = False
        for listener in self.listeners:
            counter = listener._counter
            if counter.open is not None:  # measured first, as it decides whether this one is due
                counter.settle()
                listener._digest()
            counter.backward(root, grads, self.calls, adds)
            is_due = is_due or counter.steps + 2 >= counter.due
        self.calls = deque(maxlen=_MOST_CALLS) if is_due else None

    def count(self) -> None:
        """Add the compiled runs to the steps."""
        for meter in self._training:
            for listener, rate in zip(self.listeners, meter.rates or (), strict=True):
                listener._counter.steps += rate * (meter.runs - meter.counted)
                listener._counter.passes += rate * (meter.runs - meter.counted)
            meter.counted = meter.runs

    def uncounted(self, listener: Listener) -> int:
        """Return the steps that ``count`` would add. Any thread may ask."""
        k = self.listeners.index(listener)
        return sum(m.rates[k] * (m.runs - m.counted) for m in [*self._training] if m.rates)

    def rehearse(self, draws: Draws, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        """Hear that a program is about to run, and sample it if that is due."""
        meter, counters = self.meters[draws], [x._counter for x in self.listeners]
        self.count()
        for listener in self.listeners:
            listener._counter.settle()
            listener._digest()
        rates = zip(counters, meter.rates or (), strict=False)
        if meter.rates is None or any(rate and c.steps + rate >= c.due for c, rate in rates):
            found = contextvars.copy_context().run(
                _rehearsed, counters, draws, function, args, kwargs
            )
            is_new = meter.rates is None
            # A program that leaves the update to other code counts as a step, too.
            meter.rates = [max(x.steps, min(x.passes, 1)) for x in found]
            if is_new and any(meter.rates):
                self._training.append(meter)
            for listener, rehearsal in zip(self.listeners, found, strict=True):
                _hand_over(rehearsal, listener)
        waits = [
            1 if counter.open else max(1, (counter.due - counter.steps - 1) // rate)
            for counter, rate in zip(counters, meter.rates, strict=True)
            if rate
        ]
        meter.due = meter.runs + min(waits) if waits else sys.maxsize
        if waits:
            self.calls = None


def _hand_over(rehearsal: StepCounter, listener: Listener) -> None:
    counter = listener._counter
    step = rehearsal.ready[0] if rehearsal.ready else rehearsal.open
    if step is None or counter.steps + max(rehearsal.steps, 1) < counter.due:
        return
    step.number, step.is_compiled = counter.steps + 1, True
    if step.after is not None:
        counter.ready.append(step)
    elif counter.open is not None:  # no update has followed the last sample
        counter.ready.append(counter.open)
    counter.open = step if step.after is None else None
    listener._digest()


class _Rehearsal:
    """Stands in for the hooks during a rehearsal, and keeps what the step writes to itself."""

    def __init__(self, counters: list[StepCounter]) -> None:
        self.counters, self._started = counters, Tensor(0.0).order
        self.calls: deque[LoggedCall] = deque(maxlen=_MOST_CALLS)
        self._written: dict[tuple[int, str], tuple[Slot, Value]] = {}

    def backward(self, root: Tensor, grads: Mapping[Tensor, Value], adds: bool = True) -> None:
        for counter in self.counters:
            counter.backward(root, grads, self.calls, adds)

    def read(self, slot: Slot) -> Value:
        return self._written[slot.key][1] if slot.key in self._written else slot.get()

    def write(self, slot: Slot, value: Value) -> None:
        self._written[slot.key] = slot, value  # the slot keeps its owner's id from being reused

    def finish(self) -> None:
        """Give the Parameters that the step itself made their values, as its graph holds them."""
        for slot, value in self._written.values():
            if getattr(slot.owner, "order", -1) > self._started:
                slot.set(value)


def _rehearsed(
    counters: list[StepCounter], draws: Draws, function: Callable[..., Any], args: Any, kwargs: Any
) -> list[StepCounter]:
    """Run a compiled function eagerly, to no effect, and return the steps that it took."""
    rehearsal, mark = _Rehearsal([StepCounter(x.params) for x in counters]), draws.mark()
    WATCH.set(rehearsal)
    args, kwargs = trees.map_leaves(_copied, (args, kwargs))
    try:
        # Whatever is wrong with the call, the compiled code is about to say so itself.
        with observed(rehearsal), np.errstate(all="ignore"), contextlib.suppress(Exception):
            function(*args, **kwargs)
            for counter in rehearsal.counters:
                counter.settle()
    finally:
        draws.rewind(mark)
    rehearsal.finish()
    return rehearsal.counters


def _copied(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
