"""When to compile: one policy for ``jit``, ``fit`` and the learners.

It counts calls and operations, and never reads a clock. Compiled code rounds differently, and a
seeded run must give the same weights each time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_rl.compiler.tracing import refusals
from tinygrad_rl.compiler.tracing.trace import Trace
from tinygrad_rl.core import Tensor, apply, intercept
from tinygrad_rl.errors import ArgumentError, LimitError, TraceError
from tinygrad_rl.operation import Params, Primitive, Value
from tinygrad_rl.transforms.scan import StepFunction, loops_traced_by, scan

# Measured costs, in units of what one operation costs in an eager step, backward pass included.
COMPILING_COST = 30_000
COMPILING_COST_PER_OPERATION = 500
#: A program has about this many nodes for an operation and its backward pass.
_NODES_PER_OPERATION = 3
#: Fused loops also save passes over memory.
_SAVING_PER_ELEMENT = 1 / 1300
#: What a call saves besides its operations on Tensors: the optimizer, or plain NumPy.
_SAVING_PER_CALL = 10
#: How often a step is traced at once for shapes that it knows, after something else has changed.
FREE_TRACES = 32
#: The counts of this many sets of shapes are kept. The oldest makes room.
_KEPT_SHAPES = 4096


@dataclass
class Usage:
    """What is known of the calls whose arguments have certain shapes."""

    #: The eager calls since the last trace, and all the calls that were announced.
    calls: int = 0
    expected: float = 0
    #: After this many calls compiled code has repaid its making. None until a call is measured.
    break_even: float | None = None
    is_compiled: bool = False
    #: Whether the latest trace gave no program. The step may take another path on later calls.
    has_failed: bool = False


class CompilePolicy:
    """Decides which calls of one step run eagerly, and runs them."""

    def __init__(self, jit: bool | None) -> None:
        if jit not in (None, True, False):
            raise ArgumentError(f"jit must be True, False or None, and got {jit!r}.")
        #: True if the user has asked for compiling, and False if every call is to run eagerly.
        self.jit = jit
        #: Whether calls of any shapes are sure to be many.
        self._expects_many = False
        self._usage: dict[Hashable, Usage] = {}
        self._traces = 0
        #: Whether the latest program has scans so long that a single call repays compiling.
        self._one_call_repays = False
        self._has_warned = False

    def usage(self, shapes: Hashable) -> Usage:
        """Return the record for some shapes."""
        if (usage := self._usage.get(shapes)) is None:
            if len(self._usage) >= _KEPT_SHAPES:
                del self._usage[next(iter(self._usage))]
            usage = self._usage[shapes] = Usage()
        return usage

    def fresh(self) -> CompilePolicy:
        """Return the policy for a copy of the step, which has no programs yet."""
        policy = CompilePolicy(self.jit)
        policy._expects_many = self._expects_many
        return policy

    def expect(self, calls: float, shapes: Hashable | None) -> None:
        """Note how many calls are sure to come, with some shapes or with any."""
        if shapes is None:
            self._expects_many = calls == math.inf
        else:
            self.usage(shapes).expected = self.usage(shapes).calls + calls

    def eager_calls(self, usage: Usage, coming: int) -> int:
        """Return how many of the coming calls, which fit no program, are to run eagerly."""
        if self.jit is False:
            return coming
        if self._one_call_repays and not usage.has_failed:
            return 0
        is_free = self._traces < FREE_TRACES and not usage.has_failed
        is_first = self.jit and not self._traces
        is_endless = self._expects_many or usage.expected == math.inf
        if is_free and (is_first or is_endless or usage.is_compiled):
            return 0
        if usage.is_compiled and self.jit and not usage.has_failed:
            self._warn(
                f"A compiled step has been traced {self._traces} times, so calls that fit none of "
                "its programs now mostly run eagerly. Pass the numbers and arrays that change as "
                "arguments."
            )
        if usage.break_even is None:
            return min(1, coming)
        if usage.has_failed or usage.is_compiled:  # traces have not paid, whatever was announced
            return min(coming, max(0, math.ceil(4 * usage.break_even) - usage.calls))
        if max(usage.expected - usage.calls, coming) >= usage.break_even:
            return 0
        # Calls whose end is unknown are expected to go on for twice as long as they have lasted.
        return min(coming, max(0, math.ceil(usage.break_even / 2) - usage.calls))

    def run_eagerly(
        self, usage: Usage, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """Make a call and count it. Shapes that are met only once are not worth measuring."""
        usage.calls += 1
        if usage.break_even is not None or self.jit is False or usage.calls + usage.expected < 2:
            with _without_warnings():
                return function(*args, **kwargs)
        meter = _Meter()
        with loops_traced_by(meter), intercept(meter.counted), _without_warnings():
            result = function(*args, **kwargs)
        count, elements = len(meter.sizes), sum(meter.sizes)
        saving = _SAVING_PER_CALL + count + _SAVING_PER_ELEMENT * elements
        usage.break_even = _cost(count - meter.repeated) / saving
        return result

    def note_trace(self, usage: Usage, trace: Trace) -> None:
        """Count a new program, and say so if a scan in it is no loop."""
        if trace.unrolled and self.jit:
            self._warn(f"tg.jit has unrolled a scan, which is slow to compile. {trace.unrolled[0]}")
        runs = [math.prod(x.length for x in node.scan.chain) for node in trace.nodes if node.scan]
        self._one_call_repays = sum(runs) / _NODES_PER_OPERATION > _cost(
            len(trace.nodes) / _NODES_PER_OPERATION
        )
        self._traces += 1
        usage.calls, usage.is_compiled, usage.has_failed = 0, True, False

    def note_failed_trace(self, usage: Usage) -> None:
        """Put off the next attempt."""
        usage.calls, usage.has_failed = 0, True

    def forgives(self, error: Exception) -> bool:
        """Tell whether a call that could not be traced or run is to be made eagerly instead."""
        if self.jit:
            if isinstance(error, refusals.RunEagerly):
                self._warn(f"tg.jit is running this step eagerly. {error}")
            return isinstance(error, refusals.RunEagerly)
        # Any other error may be the input's fault, which the eager call then reports.
        if isinstance(error, (TraceError, LimitError)):
            self.jit = False
            self._warn(f"Training goes on without jit, more slowly. {error}")
        return True

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            refusals.warn(message)


def _cost(operations: float) -> float:
    return COMPILING_COST + COMPILING_COST_PER_OPERATION * operations


class _Meter:
    """Counts the operations of an eager call, and those that a loop would spare the compiler."""

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self.repeated = 0.0

    def counted(self, op: Primitive, operands: tuple[Value, ...], params: Params) -> Tensor:
        result = apply(op, operands, params)
        self.sizes.append(result.size)
        return result

    def lifted(self, array: Any) -> Value:
        return array

    def loop(
        self, step: StepFunction, carry: Any, xs: Any, length: int, reverse: bool, is_last_try: bool
    ) -> tuple[Any, Any]:
        before = len(self.sizes)
        with loops_traced_by(None):
            result = scan(step, carry, xs, length=length, reverse=reverse)
        self.repeated += (len(self.sizes) - before) * (1 - 1 / length)
        return result


def _without_warnings() -> np.errstate:
    """Silence NumPy's warnings, as compiled code does. A request to raise or call still holds."""
    kinds: dict[str, Any] = {kind: "ignore" for kind, how in np.geterr().items() if how == "warn"}
    return np.errstate(**kinds)
