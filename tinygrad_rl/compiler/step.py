"""The compiled step: it finds or makes the program that fits each call."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_rl.compiler.runtime import inputs as arguments
from tinygrad_rl.compiler.runtime.variant import Variant
from tinygrad_rl.compiler.script import MISS
from tinygrad_rl.compiler.tracing import nested, refusals
from tinygrad_rl.compiler.tracing.state import OBSERVER
from tinygrad_rl.compiler.tracing.trace import Call
from tinygrad_rl.core import Tensor
from tinygrad_rl.core.modes import INTERCEPTOR, RECORDING
from tinygrad_rl.errors import ArgumentError, ShapeError, TraceError

#: How many programs a step keeps. The one that has gone unused for longest makes room.
KEPT_VARIANTS = 32
#: After that many traces, it takes this many calls that fit no program to earn another.
_PATIENCE = 256


class Step:
    """A function that runs as native code. ``tg.jit`` makes one."""

    #: The function as it was given, to run or debug it eagerly.
    function: Callable[..., Any]
    #: How many times the function has been traced.
    traces: int

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.traces = function, 0
        self._variants: list[Variant] = []
        self._latest: Callable[..., Any] = lambda args, kwargs: MISS
        self._eager_calls = 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        latest = self._latest  # not called as a method: that lookup would be slower
        result = latest(args, kwargs)
        return self._find_and_call(args, kwargs) if result is MISS else result

    def _find_and_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for other in self._variants[1:]:
            if (result := other.call(args, kwargs)) is not MISS:
                self._put_first(other)
                return result
        call = nested.mapped(arguments.checked, (args, kwargs))
        if _needs_graph(nested.leaves(call)):
            return self.function(*args, **kwargs)
        variant = self._fitting(call)
        if variant is None and self._is_too_soon():
            return self.function(*args, **kwargs)
        result = (variant or self._traced(call)).call(*call)
        if result is MISS:
            raise TraceError(
                "What the step reads changed while it was compiled. Pass values that another "
                "thread changes as arguments."
            )
        return result

    def _put_first(self, variant: Variant) -> None:
        others = [other for other in self._variants if other is not variant]
        self._variants = [variant, *others[: KEPT_VARIANTS - 1]]
        self._latest = variant.call

    def _fitting(self, call: Call) -> Variant | None:
        variant = next((known for known in self._variants if known.fits(call)), None)
        if variant is not None:
            self._put_first(variant)
        return variant

    def _traced(self, call: Call) -> Variant:
        variant = Variant(self.function, call)
        self._put_first(variant)
        self.traces += 1
        return variant

    def _is_too_soon(self) -> bool:
        """Tell whether a call that fits no program had better run eagerly than be traced."""
        if self.traces < KEPT_VARIANTS:
            return False
        if not self._eager_calls:
            refusals.warn(
                f"{self!r} has been traced {self.traces} times, so calls that fit none of its "
                "programs now mostly run eagerly. Pass the numbers and arrays that change as "
                "arguments, and keep their shapes the same."
            )
        self._eager_calls += 1
        return self._eager_calls % _PATIENCE != 0

    def scan(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the step on each row of its arrays, in order, and return the results stacked.

        Numbers and other objects go to every call as they are. If a row fails or Ctrl-C is
        pressed, the rows before it have been applied.
        """
        call = (
            tuple(map(arguments.as_rows, args)),
            {key: arguments.as_rows(x) for key, x in kwargs.items()},
        )
        given = nested.leaves(call)
        count = arguments.count_rows(given)
        if _needs_graph(given):
            return arguments.stacked(
                [
                    self.function(*a, **k)
                    for a, k in (arguments.one_row(call, i) for i in range(count))
                ]
            )
        inputs = [arguments.every_row(leaf, count) for leaf in given if nested.is_input(leaf)]
        variant = first = self._variant_for_row(call, 0)
        types = [result.node.type for result in first.trace.results]
        outputs = [np.empty((count, *shape), dtype) for shape, dtype, _ in types]
        done = 0
        # The first row can change what fits, as when it makes the gradients that the rest add to.
        while (done := variant.runner.run_rows(inputs, outputs, done, count)) < count:
            variant = self._variant_for_row(call, done)
            if [result.node.type[:2] for result in variant.trace.results] != [t[:2] for t in types]:
                raise ShapeError(f"scan cannot stack results whose shapes change at row {done}.")
        return first.stacked(outputs)

    def _variant_for_row(self, call: Call, row: int) -> Variant:
        one = arguments.one_row(call, row)
        return self._fitting(one) or self._traced(one)

    @property
    def source(self) -> str:
        """The generated code of the latest call."""
        if not self._variants:
            raise TraceError("There is no code yet: it depends on the shapes. Call the step first.")
        return self._variants[0].runner.source

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """As a method, give each object a step of its own, which is freed with it."""
        if instance is None or not isinstance(self.function, types.FunctionType):
            return self
        steps = getattr(instance, "__dict__", None)
        if steps is None:
            steps = self.__dict__.setdefault("_bound", {}).setdefault(id(instance), {})
        bound = steps.get(self._key)
        if bound is None or getattr(bound.function, "__self__", None) is not instance:
            bound = steps[self._key] = Step(types.MethodType(self.function, instance))
        return bound

    @functools.cached_property
    def _key(self) -> str:
        return f"_jit {getattr(self.function, '__qualname__', id(self))}"

    def __reduce__(self) -> Any:
        """Pickle the function alone. The copy compiles for its own Parameters."""
        name = getattr(self.function, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return object.__new__, (Step,), {"function": self.function}

    def __setstate__(self, state: dict[str, Any]) -> None:
        function = state["function"]
        Step.__init__(self, function.function if isinstance(function, Step) else function)

    def __repr__(self) -> str:
        return f"jit({getattr(self.function, '__qualname__', type(self.function).__name__)})"


def _needs_graph(given: list[Any]) -> bool:
    """Tell whether something outside follows the step's operations: tg.grad, or another jit."""
    if INTERCEPTOR.get() is not None or OBSERVER.get() is not None:
        return True
    return RECORDING.get() and any(
        isinstance(leaf, Tensor) and leaf.requires_grad and nested.is_input(leaf) for leaf in given
    )


def jit(function: Callable[..., Any]) -> Step:
    """Return a step that gives the same results as a function, from native code.

    The function may run networks, call ``backward`` and step optimizers. Arrays and numbers that
    it is given are inputs; it is traced again when their shapes or anything else it reads changes.

    >>> import tinygrad_rl as tg
    >>> w = tg.Parameter(0.0)
    >>> opt = tg.optim.SGD([w], lr=0.25)
    >>> @tg.jit
    ... def step(target):
    ...     opt.minimize((w - target) ** 2)
    >>> step(8.0)
    >>> step.scan([8.0, 8.0])
    >>> w.item()
    7.0
    """
    if not callable(function):
        raise ArgumentError(f"jit needs a function or a Module, and got {function!r:.60}.")
    return function if isinstance(function, Step) else Step(function)
