"""Running a program with one NumPy call for each operation, where there is no native code."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tinygrad_rl.compiler.script import MISS, Script
from tinygrad_rl.compiler.tracing import method_calls
from tinygrad_rl.compiler.tracing.observer import kind_of
from tinygrad_rl.compiler.tracing.program import Node, Scan
from tinygrad_rl.compiler.tracing.state import Slot
from tinygrad_rl.compiler.tracing.trace import Trace
from tinygrad_rl.operation import PRIMITIVES, Value

#: The first row that was not run, and the error that it raised, if any.
Progress = tuple[int, Exception | None]


def _own(value: Value) -> Value:
    """Return a value that shares no memory with an argument or another result."""
    return value.copy()[()] if isinstance(value, np.ndarray) else value


def _commit(writes: list[tuple[Slot, Value]]) -> None:
    for slot, value in writes:
        slot.set(value)


def _written_out(trace: Trace, given: list[Node], wanted: list[Node]) -> tuple[str, dict[str, Any]]:
    """Return the source of ``step``, with a line for each call, and the objects that it names."""
    names = {node: f"t{k}" for k, node in enumerate(trace.nodes)}
    objects: dict[str, Any] = {}

    def text(value: Any, stem: str = "constant") -> str:
        if isinstance(value, Node):
            return names[value]
        if type(value) in (tuple, list) and value:
            items = "".join(f"{text(item)}, " for item in value).rstrip()
            return f"({items})" if type(value) is tuple else f"[{items}]"
        name = f"{stem}_{len(objects)}"
        objects[name] = value
        return name

    def call(node: Node) -> str:
        function: Any = node.function
        # Built-in primitives give the same type on every call. Other functions have to be checked.
        is_fixed = PRIMITIVES.get(node.name) is function and not node.type.weak
        forward = function.forward if is_fixed else node.checked
        args = [*map(text, node.args), *[f"{key}={text(x)}" for key, x in node.kwargs.items()]]
        stem = node.name if node.name.isidentifier() else "call"
        return f"{text(forward, stem)}({', '.join(args)})"

    def block(scan: Scan | None) -> Iterator[str]:
        for node in bodies[scan]:
            if node.function is method_calls.end_of_scan:
                yield from loop(node.args[0])
            elif node.function is method_calls.final:
                yield f"{names[node]} = {names[node.args[1]]}"
            elif node.function is method_calls.row_of:
                row = f"{text(node.args[0])}[i{len(scan.chain)}]"  # type: ignore[union-attr]
                yield f"{names[node]} = {row}{'.item()' * node.type.weak}"
            elif node.function not in (None, method_calls.carried, method_calls.stacked):
                yield f"{names[node]} = {call(node)}  # {node.type}"

    def loop(scan: Scan) -> Iterator[str]:
        index, steps = f"i{len(scan.chain)}", range(scan.length)[:: -1 if scan.reverse else 1]
        stacks = [x for x in scan.stacks.values() if x in names]
        yield from [f"{names[x]} = {text(x.args[0])}" for x in scan.carries]
        yield from [f"{names[x]} = {text(np.empty, 'empty')}(*{text(x.type[:2])})" for x in stacks]
        yield f"for {index} in {steps}:"
        yield from [f"    {line}" for line in block(scan)]
        yield from [f"    {names[x]}[{index}] = {names[x.args[1]]}" for x in stacks]
        found, following = (", ".join(map(text, x)) for x in (scan.carries, scan.carries.values()))
        yield f"    [{found}] = [{following}]"

    bodies: dict[Scan | None, list[Node]] = collections.defaultdict(list)
    for node in trace.nodes:
        bodies[node.scan].append(node)
    lines = [*block(None), f"return [{', '.join(map(text, wanted))}]\n"]
    return "\n    ".join([f"def step({', '.join(map(text, given))}):", *lines]), objects


class Interpreter:
    """Runs a trace as it is."""

    rows_at_once = 1

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._read = [(slot, x) for slot, x in trace.reads if isinstance(x, Node)]
        given = [*trace.arguments, *[node for _, node in self._read]]
        wanted = [x for _, x in trace.writes if isinstance(x, Node)]
        #: The generated code.
        self.source, objects = _written_out(trace, given, wanted + [x.node for x in trace.results])
        exec(compile(self.source, "<jit step>", "exec"), objects)
        self._step = objects.pop("step")

    def fits_state(self) -> bool:
        """Tell whether the slots that the program reads hold the kinds that it was traced for."""
        return all(slot.kind() == kind_of(content) for slot, content in self._trace.reads)

    @np.errstate(all="ignore")
    def _run(self, inputs: Sequence[Value]) -> Any:
        if not self.fits_state():
            return MISS
        values = map(_own, self._step(*inputs, *[slot.get() for slot, _ in self._read]))
        writes = [(s, next(values) if isinstance(x, Node) else x) for s, x in self._trace.writes]
        try:
            _commit(writes)
        except KeyboardInterrupt:
            _commit(writes)  # all of a step, or none
            raise
        return list(values)

    def write_call(self, script: Script, inputs: list[str]) -> tuple[list[str], list[str]]:
        """Return the lines of one call, and an expression for each result."""
        lines = [
            f"results = {script.name(self._run)}([{', '.join(inputs)}])",
            "if results is MISS: return MISS",
        ]
        return lines, [f"results[{k}]" for k in range(len(self._trace.results))]

    def run_rows(self, inputs: list[Any], outputs: list[Any], start: int, stop: int) -> Progress:
        """Run up to ``rows_at_once`` rows. None is run if the state does not fit."""
        values = [
            x[start].item() if node.type.weak else x[start]
            for x, node in zip(inputs, self._trace.arguments, strict=True)
        ]
        try:
            results = self._run(values)
        except Exception as error:
            return start, error
        if results is MISS:
            return start, None
        for output, result in zip(outputs, results, strict=True):
            output[start] = result
        return stop, None
