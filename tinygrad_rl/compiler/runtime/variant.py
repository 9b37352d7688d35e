"""A step as compiled for one kind of call, with the checks that recognise that kind."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from tinygrad_rl import trees
from tinygrad_rl.compiler.guards import guard_value, guarded_trace, write_guards
from tinygrad_rl.compiler.runtime.draws import Draws
from tinygrad_rl.compiler.runtime.inputs import INT64_RANGE
from tinygrad_rl.compiler.runtime.interpreter import Interpreter, Progress
from tinygrad_rl.compiler.runtime.results import result_expression, result_tensor
from tinygrad_rl.compiler.script import Script
from tinygrad_rl.compiler.tracing.leaves import is_input, is_leaf
from tinygrad_rl.compiler.tracing.program import Node
from tinygrad_rl.compiler.tracing.trace import Call, Result, Trace
from tinygrad_rl.core import Tensor
from tinygrad_rl.core.modes import INTERCEPTOR, RECORDING, WATCH
from tinygrad_rl.errors import install_advice


class Runner(Protocol):
    """What runs a program. ``Interpreter`` documents the methods."""

    rows_at_once: int

    @property
    def source(self) -> str: ...
    def fits_state(self) -> bool: ...
    def write_call(self, script: Script, inputs: list[str]) -> tuple[list[str], list[str]]: ...
    def run_rows(
        self, inputs: list[Any], outputs: list[Any], start: int, stop: int
    ) -> Progress: ...


@functools.cache
def native_obstacle() -> str | None:
    """Return why this process cannot run native code, or None if it can."""
    try:
        importlib.import_module("tinygrad_rl.compiler.codegen.machine").check()
    except ImportError:
        return install_advice("Native code", "jit")
    except (OSError, RuntimeError) as error:
        return f"llvmlite cannot make or run native code here: {error}"
    return None


def _can_be_native(program: Trace) -> bool:
    """Half and extended precision have no native code, and a buffer holds one type only."""
    if not all(slot.can_lend() for slot, _ in program.writes):
        return False
    dtypes = {node.type.dtype for node in program.nodes}
    found = {slot.key: x.type for slot, x in program.reads if isinstance(x, Node)}
    changes = [
        (found.get(slot.key, x.type), x.type) for slot, x in program.writes if isinstance(x, Node)
    ]
    return all(x.isnative and x.char not in "eg" and x.kind in "fiub" for x in dtypes) and all(
        old == new or (old.weak and new.weak) for old, new in changes
    )


def _runner_for(program: Trace) -> Runner:
    if native_obstacle() or not _can_be_native(program):
        return Interpreter(program)
    from tinygrad_rl.compiler.runtime.native import Native

    return Native(program)


class Variant:
    """The program of one trace. ``call`` runs it, or returns MISS if it does not fit the call."""

    def __init__(
        self, function: Callable[..., Any], call: Call, *, own_only: bool, is_method: bool
    ) -> None:
        token = WATCH.set(None)  # a trace is no step of training
        try:
            self.trace, reads = guarded_trace(function, call, own_only=own_only)
        finally:
            WATCH.reset(token)
        self.runner, self._draws = _runner_for(self.trace), Draws(self.trace)
        self._function = function
        #: The program with the rare branches too, once a call has needed it.
        self.careful: Variant | None = None

        script, inputs = Script(), list[str]()
        if is_method:
            script.borrow(call[0][0], "args[0]")
        script.require(
            f"{script.name(INTERCEPTOR.get)}() is None "
            f"and {script.name(RECORDING.get)}() is {RECORDING.get()}"
        )
        _check_argument(script, "args", call[0], inputs, known=True)
        _check_argument(script, "kwargs", call[1], inputs, known=True)
        self._argument_checks = script.check_count
        write_guards(script, reads)
        self._script = script
        lines, results = self.runner.write_call(script, inputs)
        if self._draws.generators:
            draws = script.name(self._draws)
            lines = [f"mark = {draws}.mark()", "try:", *[f"    {line}" for line in lines]]
            lines += ["except BaseException:", f"    {draws}.rewind(mark)", "    raise"]
        draws, given = script.name(self._draws), f"{script.name(function)}, args, kwargs"
        lines = [
            f"if (watch := {script.name(WATCH.get)}()) is not None:",
            f"    meter = watch.meters[{draws}]",
            f"    if meter.runs >= meter.due: watch.rehearse({draws}, {given})",
            *lines,
            "if watch is not None: meter.runs += 1",
        ]
        self._body = [*lines, f"return {self._returned(script, results)}"]
        self.call = script.function(self._body)

    @functools.cached_property
    def call_again(self) -> Callable[..., Any]:
        """``call``, for a caller who knows that only arguments and slots have changed since one."""
        return self._script.function(self._body, self._argument_checks)

    @functools.cached_property
    def _checks(self) -> Callable[..., Any]:
        return self._script.function(["return True"])

    def fits(self, call: Call) -> bool:
        """Tell whether the program is right for a call, and do not run it."""
        return self._checks(*call) is True and self.runner.fits_state()

    def watched_rows(
        self, call: Call, inputs: list[Any], outputs: list[Any], start: int, stop: int
    ) -> Progress:
        """Do ``run_rows``, as far as ``tg.watch`` next wants to look. ``call`` is the first row."""
        if (watch := WATCH.get()) is None:
            return self.run_rows(inputs, outputs, start, stop)
        meter = watch.meters[self._draws]
        if meter.runs >= meter.due:
            watch.rehearse(self._draws, self._function, *call)
        stop = min(stop, start + meter.due - meter.runs)
        done, error = self.run_rows(inputs, outputs, start, stop)
        meter.runs += done - start
        return done, error

    def run_rows(self, inputs: list[Any], outputs: list[Any], start: int, stop: int) -> Progress:
        """Run rows for as long as the program fits. A row that fails has changed nothing."""
        while start < stop:
            at_once = self.runner.rows_at_once if self._draws.are_fixed else 1
            mark, end = self._draws.mark(), min(stop, start + at_once)
            done, error = self.runner.run_rows(inputs, outputs, start, end)
            if done < end:
                self._draws.rewind(mark, done - start)
                return done, error
            start = end
        return stop, None

    def _returned(self, script: Script, values: list[str]) -> str:
        """Return the expression that builds what the step returns."""
        remaining = zip(self.trace.results, values, strict=True)
        computed = iter(self.trace.computed)

        def expression(part: Any) -> str:
            members = trees.children(part, is_leaf)
            if members is not None:
                items = "".join(f"{expression(item)}, " for item in members.values())
                if type(part) is tuple:
                    return f"({items})"
                return f"{script.name(trees.with_children)}({script.name(part)}, [{items}])"
            if not next(computed):
                return script.name(part)
            result, value = next(remaining)
            if not result.is_tensor:
                return value
            return result_expression(script, value, result.tracked, result.name)

        return expression(self.trace.returned)

    @functools.cached_property
    def example(self) -> Any:
        """What the step returns, with placeholders of the right types for its results."""

        def placeholder(result: Result) -> Any:
            array = np.broadcast_to(np.zeros((), result.node.type.dtype), result.node.type.shape)
            return result_tensor(array, result.tracked, None) if result.is_tensor else array

        results, computed = map(placeholder, self.trace.results), iter(self.trace.computed)
        return trees.map_leaves(
            lambda x: next(results) if next(computed) else x, self.trace.returned, is_leaf
        )


def _check_argument(
    script: Script, name: str, value: Any, inputs: list[str], *, known: bool = False
) -> None:
    """Add the checks that a variable is like an argument, and note the variables of its inputs."""
    members = trees.children(value, is_leaf)
    if members is None and not is_input(value):
        guard_value(script, name, value)
        return
    if isinstance(value, Tensor):
        tracked = f" and not {name}.requires_grad" if RECORDING.get() else ""
        script.require(f"isinstance({name}, {script.name(Tensor)}){tracked}")
        script.add(f"{name} = {name}._array")
        value = value._array
    if not known:
        script.require(f"type({name}) is {script.name(type(value))}")
    if members is None:
        if isinstance(value, np.ndarray):
            dtype = script.name(value.dtype)
            shape = f"{name}.shape == {value.shape}"
            if value.ndim == 1:  # quicker, as it makes no tuple
                shape = f"{name}.ndim == 1 and len({name}) == {len(value)}"
            script.require(f"{shape} and ({name}.dtype is {dtype} or {name}.dtype == {dtype})")
        elif type(value) is int:
            script.require(f"{INT64_RANGE.start} <= {name} < {INT64_RANGE.stop}")
        inputs.append(name)
        return

    names = [f"{name}_{k}" for k in range(len(members))]
    if not members:
        script.require(f"not {name}")
    elif isinstance(value, dict):
        script.require(f"list({name}) == {script.name(list(value))}")
        script.add(f"{', '.join(names)}, = {name}.values()")
    elif isinstance(value, (tuple, list)):
        script.add(f"{', '.join(names)}, = {name}")
    else:
        script.add(f"{', '.join(names)}, = {', '.join(f'{name}.{key}' for key in members)},")
    for item_name, item in zip(names, members.values(), strict=True):
        _check_argument(script, item_name, item, inputs)
