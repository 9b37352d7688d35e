"""A step as compiled for one kind of call, with the checks that recognise that kind."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

from tinygrad_rl.compiler.guards import guards
from tinygrad_rl.compiler.guards.watching import Seen, Watcher
from tinygrad_rl.compiler.runtime.interpreter import Interpreter
from tinygrad_rl.compiler.runtime.results import result_tensor
from tinygrad_rl.compiler.script import Script
from tinygrad_rl.compiler.tracing import nested, refusals
from tinygrad_rl.compiler.tracing.program import Node
from tinygrad_rl.compiler.tracing.trace import Call, Trace, trace
from tinygrad_rl.core import Tensor
from tinygrad_rl.core.modes import INTERCEPTOR, RECORDING
from tinygrad_rl.errors import install_advice


class Runner(Protocol):
    """What runs a program. ``Interpreter`` documents the methods."""

    @property
    def source(self) -> str: ...
    def fits_state(self) -> bool: ...
    def write_call(self, script: Script, inputs: list[str]) -> tuple[list[str], list[str]]: ...
    def run_rows(self, inputs: list[Any], outputs: list[Any], start: int, stop: int) -> int: ...


@functools.cache
def _has_extra() -> bool:
    try:
        importlib.import_module("llvmlite.binding")
    except ImportError:
        advice = install_advice("Native code", "jit")
        refusals.warn(f"tg.jit is running each operation with NumPy. {advice}")
        return False
    return True


def _can_be_native(program: Trace) -> bool:
    """Half and extended precision have no native code, and a cell holds one type only."""
    dtypes = {node.type.dtype for node in program.nodes}
    found = {slot.key: x.type for slot, x in program.reads if isinstance(x, Node)}
    changes = [
        (found.get(slot.key, x.type), x.type) for slot, x in program.writes if isinstance(x, Node)
    ]
    return all(x.isnative and x.char not in "eg" and x.kind in "fiub" for x in dtypes) and all(
        old == new or (old.weak and new.weak) for old, new in changes
    )


def _runner_for(program: Trace) -> Runner:
    if not (_has_extra() and _can_be_native(program)):
        return Interpreter(program)
    from tinygrad_rl.compiler.runtime.native import Native

    return Native(program)


def _watched_trace(
    function: Callable[..., Any], call: Call, earlier: Watcher | None
) -> tuple[Trace, Watcher, list[tuple[str, Seen]]]:
    """Trace a step, and return also what it has read from outside. Refuse a change there."""
    watcher = Watcher([function, *[x for x in nested.leaves(call) if not nested.is_input(x)]])
    try:
        program = trace(function, call, watcher)
    finally:
        reads = guards.outside_reads(watcher, earlier)
        changes = guards.undo_changes(reads)
    if changes:
        raise refusals.changed_state(" and ".join(dict.fromkeys(changes)))
    if any(seen.has_graph for _, seen in reads):
        raise refusals.outside_graph()
    return program, watcher, reads


class Variant:
    """The program of one trace. ``call`` runs it, or returns MISS if it does not fit the call."""

    def __init__(self, function: Callable[..., Any], call: Call) -> None:
        first, watcher, _ = _watched_trace(function, call, None)
        self.trace, _, reads = _watched_trace(function, call, watcher)
        # A clock, an iterator or an unseeded generator changes where no watcher can look.
        if first.fingerprint() != self.trace.fingerprint():
            raise refusals.changed_state(
                "two runs on the same arguments computed different things, as with a random draw, "
                "a clock or an iterator"
            )
        self.runner = _runner_for(self.trace)

        script, inputs = Script(), list[str]()
        script.require(
            f"{script.name(INTERCEPTOR.get)}() is None "
            f"and {script.name(RECORDING.get)}() is {RECORDING.get()}"
        )
        _check_argument(script, "args", call[0], inputs, known=True)
        _check_argument(script, "kwargs", call[1], inputs, known=True)
        guards.write_guards(script, reads)
        self._script = script
        lines, results = self.runner.write_call(script, inputs)
        self.call = script.function([*lines, f"return {self._returned(script, results)}"])

    @functools.cached_property
    def _checks(self) -> Callable[..., Any]:
        return self._script.function(["return True"])

    def fits(self, call: Call) -> bool:
        """Tell whether the program is right for a call, and do not run it."""
        return self._checks(*call) is True and self.runner.fits_state()

    def _returned(self, script: Script, values: list[str]) -> str:
        """Return the expression that builds what the step returns."""
        remaining = zip(self.trace.results, values, strict=True)
        computed = iter(self.trace.computed)

        def expression(part: Any) -> str:
            members = nested.members_of(part)
            if members is not None:
                items = "".join(f"{expression(item)}, " for item in members.values())
                if type(part) is tuple:
                    return f"({items})"
                return f"{script.name(nested.refilled)}({script.name(part)}, [{items}])"
            if not next(computed):
                return script.name(part)
            result, value = next(remaining)
            if not result.is_tensor:
                return value
            make = script.name(result_tensor)
            return f"{make}({value}, {result.tracked}, {script.name(result.name)})"

        return expression(self.trace.returned)

    def stacked(self, outputs: list[Any]) -> Any:
        """Return what the step returns, with each result as an array of all rows."""
        results: Iterator[Any] = (
            result_tensor(output, result.tracked, None) if result.is_tensor else output
            for result, output in zip(self.trace.results, outputs, strict=True)
        )
        computed = iter(self.trace.computed)
        return nested.mapped(lambda x: next(results) if next(computed) else x, self.trace.returned)


def _check_argument(
    script: Script, name: str, value: Any, inputs: list[str], *, known: bool = False
) -> None:
    """Add the checks that a variable is like an argument, and note the variables of its inputs."""
    members = nested.members_of(value)
    if members is None and not nested.is_input(value):
        guards.guard_value(script, name, value)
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
