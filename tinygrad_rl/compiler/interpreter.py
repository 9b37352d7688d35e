"""Running a program with one NumPy call for each operation, where there is no native code."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_rl.compiler.graph import Node
from tinygrad_rl.compiler.script import MISS, Script
from tinygrad_rl.compiler.state import Slot
from tinygrad_rl.compiler.tracing import Trace, kind_of
from tinygrad_rl.operation import Value


def _own(value: Value) -> Value:
    """Return a value that shares no memory with an argument or another result."""
    return value.copy()[()] if isinstance(value, np.ndarray) else value


def _commit(writes: list[tuple[Slot, Value]]) -> None:
    for slot, value in writes:
        slot.set(value)


class Interpreter:
    """Runs a trace as it is."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._calls = [node for node in trace.nodes if node.function is not None]

    @property
    def source(self) -> str:
        """The calls, one a line."""
        names = {node: f"t{k}" for k, node in enumerate(self._trace.nodes)}
        lines = []
        for node, name in names.items():
            call = f"{node.name}({', '.join(names[source] for source in node.sources())})"
            lines.append(
                f"{name} = {call if node.function else 'given()'}  # {node.type}, {node.label!r}"
            )
        return "\n".join(lines) + "\n"

    def fits_state(self) -> bool:
        """Tell whether the slots that the program reads hold the kinds that it was traced for."""
        return all(slot.kind() == kind_of(content) for slot, content in self._trace.reads)

    @np.errstate(all="ignore")
    def _run(self, inputs: Sequence[Value]) -> Any:
        if not self.fits_state():
            return MISS
        trace = self._trace
        values = dict(zip(trace.arguments, inputs, strict=True))
        values |= {node: slot.get() for slot, node in trace.reads if isinstance(node, Node)}
        for node in self._calls:
            values[node] = node.run(values.__getitem__)
        writes = [(s, _own(values[x]) if isinstance(x, Node) else x) for s, x in trace.writes]
        try:
            _commit(writes)
        except KeyboardInterrupt:
            _commit(writes)  # all of a step, or none
            raise
        return [_own(values[result.node]) for result in trace.results]

    def write_call(self, script: Script, inputs: list[str]) -> tuple[list[str], list[str]]:
        """Return the lines of one call, and an expression for each result."""
        lines = [
            f"results = {script.name(self._run)}([{', '.join(inputs)}])",
            "if results is MISS: return MISS",
        ]
        return lines, [f"results[{k}]" for k in range(len(self._trace.results))]

    def run_rows(self, inputs: list[Any], outputs: list[Any], start: int, stop: int) -> int:
        """Run rows from ``start``, and return the first that was not run."""
        arguments = self._trace.arguments
        for row in range(start, stop):
            values = [
                x[row].item() if node.type.weak else x[row]
                for x, node in zip(inputs, arguments, strict=True)
            ]
            if (results := self._run(values)) is MISS:
                return row
            for output, result in zip(outputs, results, strict=True):
                output[row] = result
        return stop
