"""The compiled step: it finds or makes the program that fits each call."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from tinygrad_rl import trees
from tinygrad_rl.compiler.policy import CompilePolicy, Usage
from tinygrad_rl.compiler.runtime import inputs
from tinygrad_rl.compiler.runtime.results import Stack
from tinygrad_rl.compiler.runtime.variant import Variant, native_obstacle
from tinygrad_rl.compiler.script import MISS
from tinygrad_rl.compiler.tracing import refusals, speculation
from tinygrad_rl.compiler.tracing.leaves import is_input, is_leaf
from tinygrad_rl.compiler.tracing.speculation import MispredictionError
from tinygrad_rl.compiler.tracing.state import OBSERVER
from tinygrad_rl.compiler.tracing.trace import Call
from tinygrad_rl.core import Tensor
from tinygrad_rl.core.modes import INTERCEPTOR, RECORDING
from tinygrad_rl.errors import ArgumentError, TraceError

#: How many programs a step keeps. The one that has gone unused for longest makes room.
KEPT_VARIANTS = 32


class Step:
    """A function that runs as native code. ``tg.jit`` makes one."""

    #: The function as it was given, to run or debug it eagerly.
    function: Callable[..., Any]
    #: How many times the function has been traced.
    traces: int

    def __init__(self, function: Callable[..., Any], jit: bool | None = True) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.traces = function, 0
        self._policy, self._is_method = CompilePolicy(jit), False
        self._variants: list[Variant] = []
        self._latest: Callable[..., Any] = _miss
        self._is_undisturbed = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        latest = self._latest  # not called as a method: that lookup would be slower
        try:
            result = latest(args, kwargs)
        except (MispredictionError, TraceError):
            result = MISS  # it has changed nothing, and the long way deals with it
        return self._find_and_call(args, kwargs) if result is MISS else result

    def _find_and_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _is_followed():
            return self.function(*args, **kwargs)
        usage = self._policy.usage(inputs.shapes_of((args, kwargs)))
        if usage.is_compiled or not self._policy.eager_calls(usage, 1):
            try:
                if (result := self._call_compiled(usage, (args, kwargs))) is not MISS:
                    return result
            except TraceError as error:
                self._fall_back(error)
        return self._policy.run_eagerly(usage, self.function, args, kwargs)

    def _call_compiled(self, usage: Usage, call: Call) -> Any:
        """Make a call with a program, or return MISS if it is to run eagerly."""
        try:
            for variant in self._variants:
                if (result := variant.call(*call)) is not MISS:
                    self._put_first(variant)
                    return result
            call = trees.map_leaves(inputs.checked, call, is_leaf)
            if _needs_python(trees.flatten(call, is_leaf)):
                return MISS
            if (found := self._variant_for(usage, call, 1)) is None:
                return MISS
            variant = found
            result = variant.call(*call)
        except MispredictionError:
            call = trees.map_leaves(inputs.checked, call, is_leaf)
            if (found := self._careful(usage, variant, call)) is None:
                return MISS
            result = found.call(*call)
        if result is MISS:
            raise TraceError(
                "What the step reads changed while it was compiled. Pass values that another "
                "thread changes as arguments."
            )
        return result

    def _put_first(self, variant: Variant) -> None:
        others = [other for other in self._variants if other is not variant]
        self._variants = [variant, *others[: KEPT_VARIANTS - 1]]
        self._latest = variant.call_again if self._is_undisturbed else variant.call

    def _variant_for(self, usage: Usage, call: Call, coming: int) -> Variant | None:
        """Return a program that fits a call, unless there is none and making one would not pay."""
        variant = next((known for known in self._variants if known.fits(call)), None)
        is_due = variant is None and not self._policy.eager_calls(usage, coming)
        if is_due and (variant := self._traced(usage, call)):
            self._policy.note_trace(usage, variant.trace)
        if variant is not None:
            self._put_first(variant)
        return variant

    def _careful(self, usage: Usage, variant: Variant, call: Call) -> Variant | None:
        """Return the program for a call that needs a branch which a variant leaves out."""
        if variant.careful is None or not variant.careful.fits(call):
            with speculation.careful():
                variant.careful = self._traced(usage, call)
        return variant.careful

    def _traced(self, usage: Usage, call: Call) -> Variant | None:
        if self._policy.jit and native_obstacle():
            _warn_once(f"tg.jit is running each operation with NumPy. {native_obstacle()}")
        try:
            variant = Variant(
                self.function, call, own_only=not self._policy.jit, is_method=self._is_method
            )
        except Exception as error:
            self._fall_back(error)
            self._policy.note_failed_trace(usage)
            return None
        self.traces += 1
        return variant

    def _fall_back(self, error: Exception) -> None:
        """Raise an error, unless the call that it stopped is to be made eagerly."""
        if not self._policy.forgives(error):
            raise error
        if self._policy.jit is False:
            self._variants, self._latest = [], _miss

    def expect(self, calls: float, /, *args: Any, **kwargs: Any) -> None:
        """Announce calls with arguments shaped like these, so that compiling need not wait.

        ``expect(math.inf)``, with no arguments, has every new shape compiled at once.
        """
        self._policy.expect(calls, inputs.shapes_of((args, kwargs)) if args or kwargs else None)

    @contextlib.contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """Check what the step reads once, and after that only its arguments and its Parameters.

        It is for a loop of the library's, in which no code of the user's runs. With ``jit=True``
        the step itself may have some, which may read what the loop changes, so all checks stay.
        """
        self._is_undisturbed, self._latest = self._policy.jit is None, _miss
        try:
            yield
        finally:
            self._is_undisturbed, self._latest = False, _miss

    def has_compiled(self, /, *args: Any, **kwargs: Any) -> bool:
        """Tell whether a program has been made for arguments shaped like these."""
        usage = self._policy.usage(inputs.shapes_of((args, kwargs)))
        return usage.is_compiled and bool(self._variants)

    def scan(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the step on each row of its arrays, in order, and return the results stacked.

        Numbers and other objects go to every call as they are. If a row fails or Ctrl-C is
        pressed, the rows before it have been applied.
        """
        call = (
            tuple(map(inputs.as_rows, args)),
            {key: inputs.as_rows(x) for key, x in kwargs.items()},
        )
        given = trees.flatten(call, is_leaf)
        count = inputs.count_rows(given)
        if _is_followed() or _needs_python(given):
            rows = (inputs.one_row(call, row) for row in range(count))
            return inputs.stacked([self.function(*a, **k) for a, k in rows])
        columns = [inputs.every_row(leaf, count) for leaf in given if is_input(leaf)]
        stack, done, one = Stack(count), 0, inputs.one_row(call, 0)
        usage = self._policy.usage(inputs.shapes_of(one))
        if not count and (variant := self._variant_for(usage, one, 0)):
            stack.arrays_for(variant.example, 0)
        # A row can change what fits, as when the first makes the gradients that the rest add to.
        while done < count:
            one = inputs.one_row(call, done) if done else one
            error, eager_rows = None, 1
            if variant := self._variant_for(usage, one, count - done):
                outputs = stack.arrays_for(variant.example, done)
                done, error = variant.watched_rows(one, columns, outputs, done, count)
                if isinstance(error, MispredictionError):
                    one = inputs.one_row(call, done)
                    variant, error = self._careful(usage, variant, one), None
                    if variant:
                        done, error = variant.watched_rows(one, columns, outputs, done, done + 1)
            else:
                eager_rows = max(1, self._policy.eager_calls(usage, count - done))
            if isinstance(error, TraceError):
                self._fall_back(error)
            elif error is not None:
                raise error
            if error is not None or variant is None:
                for row in range(done, done + eager_rows):
                    one = inputs.one_row(call, row)
                    stack.put(self._policy.run_eagerly(usage, self.function, *one), row)
                done += eager_rows
        return stack.result()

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
            return _Method(self._step_for(instance), instance)
        bound = steps.get(self._key)
        if bound is None or getattr(bound.function, "__self__", None) is not instance:
            bound = steps[self._key] = Step(types.MethodType(self.function, instance))
        return bound

    def _step_for(self, instance: Any) -> Step:
        """Return the step for an object with ``__slots__``, which has nowhere to keep one.

        It takes the object as an argument and does not hold it. Objects whose end cannot be
        noticed share one step, which keeps the weights of the latest few.
        """
        steps: dict[int, Step] = self.__dict__.setdefault("_steps_by_object", {})
        key = id(instance) if type(instance).__weakrefoffset__ else 0
        if key not in steps:
            steps[key] = Step(self.function)
            steps[key]._is_method = True
            if key:
                weakref.finalize(instance, steps.pop, key)
        return steps[key]

    @functools.cached_property
    def _key(self) -> str:
        return f"_jit {getattr(self.function, '__qualname__', id(self))}"

    def __reduce__(self) -> Any:
        """Pickle the function alone. The copy compiles for its own Parameters."""
        name = getattr(self.function, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return object.__new__, (Step,), {"function": self.function, "policy": self._policy.fresh()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        function = state["function"]
        Step.__init__(self, function.function if isinstance(function, Step) else function)
        self._policy = state["policy"]

    def __repr__(self) -> str:
        return f"jit({getattr(self.function, '__qualname__', type(self.function).__name__)})"


class _Method:
    """A step, and the object that is its first argument."""

    def __init__(self, step: Step, instance: Any) -> None:
        self._step, self._instance = step, instance
        self.function = types.MethodType(step.function, instance)
        self.scan = functools.partial(step.scan, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._step(self._instance, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._step, name)

    def __reduce__(self) -> Any:
        return getattr, (self._instance, self._step.function.__name__)


def _miss(args: Any, kwargs: Any) -> Any:
    return MISS


_warn_once = functools.cache(refusals.warn)


def _is_followed() -> bool:
    """Tell whether something outside follows the step's operations: a recording, or another jit."""
    return INTERCEPTOR.get() is not None or OBSERVER.get() is not None


def _needs_python(given: list[Any]) -> bool:
    """Tell an argument that a gradient has to reach, as under tg.grad, or a huge integer."""
    return any(
        leaf not in inputs.INT64_RANGE
        if type(leaf) is int
        else isinstance(leaf, Tensor) and is_input(leaf) and leaf.requires_grad and RECORDING.get()
        for leaf in given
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


def auto_jit(function: Callable[..., Any], jit: bool | None) -> Step:
    """Return the step of ``fit`` or of a learner, given the user's ``jit`` argument.

    True is ``tg.jit``, and False never compiles. None compiles once that pays, and goes on eagerly
    if it cannot.
    """
    return Step(function, jit)
