"""Running machine code on a step's arguments, its results and the cells of its Parameters."""

from __future__ import annotations

import copy
import math
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from tinygrad_rl.compiler.codegen import machine
from tinygrad_rl.compiler.codegen.source import Source
from tinygrad_rl.compiler.loops.planning import Buffer, Plan
from tinygrad_rl.compiler.runtime.callbacks import NumPyCalls
from tinygrad_rl.compiler.runtime.interpreter import Progress
from tinygrad_rl.compiler.script import Script
from tinygrad_rl.compiler.tracing.program import Node
from tinygrad_rl.compiler.tracing.state import (
    AHEAD,
    FACTORED,
    READY,
    TAG,
    Cell,
    Slot,
    aligned,
    tag_of,
)
from tinygrad_rl.compiler.tracing.trace import Trace, kind_of

#: A scan comes back to Python after about this many elements' work, so that Ctrl-C is heard.
_WORK_BETWEEN_SIGNALS = 20_000_000


def _words(values: Iterable[int]) -> Any:
    return np.array([*values, 0], np.uint64)


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def _quick_lock() -> Any:
    """Return a lock whose methods are bound once, where ``with`` would bind them on each use."""
    lock = threading.Lock()
    return type("Lock", (), {"__enter__": lock.__enter__, "__exit__": lock.__exit__})()


class Native:
    """A compiled program and its memory. ``Interpreter`` documents the methods."""

    def __init__(self, trace: Trace) -> None:
        self._leases: list[Cell] = []
        self._trace, plan = trace, Plan(trace)
        source = Source(plan, machine.processor())
        self.source = source.text
        self._code = machine.compiled(source.text)
        self._checks = [op.detail for op in source.checks]
        self._ports = [port.type for port in plan.ports]
        self._lock = _quick_lock()

        self._cells: dict[Hashable, tuple[Slot, Cell]] = {}
        for slot, content in trace.reads + trace.writes:
            cell = slot.cell(content.type if isinstance(content, Node) else None)
            self._cells[slot.key] = slot, cell
            self._leases.append(cell)
        # The user can edit in place the array that .grad gave, and no property would see it.
        self._lent = [s for s, x in trace.reads if s.name == "_grad" and isinstance(x, Node)]
        self._scratch, self._fault = aligned(plan.scratch_bytes), _words([]).view(np.int64)
        self._arrays = {
            x: self._array_of(x) for x in source.names if x.role not in ("port", "control")
        }
        self._calls = NumPyCalls(source.calls, plan, self._arrays)
        last = self._last = _words([0])
        self._arrays[source.control["calls"]] = _words(map(id, self._calls.functions))
        self._arrays[source.control["fault"]] = self._fault
        self._arrays[source.control["last"]] = last
        table = _words(_address(self._arrays[x]) if x in self._arrays else 0 for x in source.names)
        self._strides = _words([0] * len(self._ports)).view(np.int64)
        self._blocks = (table, self._expected(), self._marks(plan), self._strides, last)
        self._addresses = [self._code.address, *map(_address, self._blocks)]
        self._ask, self._once = self._entry(rows=0), self._entry(rows=1)

        left = {slot.key: kind_of(content) for slot, content in trace.writes}
        repeats = all(left.get(slot.key, kind_of(x)) == kind_of(x) for slot, x in trace.reads)
        self.rows_at_once = 1
        if repeats and not self._calls.use_ports:
            self.rows_at_once = max(1, _WORK_BETWEEN_SIGNALS // _work_of(plan))

    def __del__(self) -> None:
        for cell in self._leases:
            cell.users -= 1

    def _entry(self, rows: int) -> Callable[..., int]:
        """Return the function that runs the program on some rows. See ``entry.template``."""
        return self._calls.around(machine.entry_for(_words([*self._addresses, rows])))

    def _array_of(self, buffer: Buffer) -> Any:
        if buffer.role == "slot":
            return self._cells[buffer.place.key][1].view(buffer.type)
        if buffer.role == "constant":
            return buffer.place
        return np.ndarray(buffer.type.shape, buffer.type.dtype, self._scratch, buffer.place)

    def _pairs(self, entries: Iterable[tuple[Any, int, int]]) -> Any:
        """Return (address, value) pairs for words of the cells' headers."""
        return _words(
            number
            for slot, word, value in entries
            for number in (self._cells[slot.key][1].header_address + 8 * word, value)
        )

    def _expected(self) -> Any:
        ready = [(slot, READY, 1) for slot, _ in self._cells.values()]
        tags = [(slot, TAG, tag_of(kind_of(x))) for slot, x in self._trace.reads]
        return self._pairs([*ready, *tags, *[(slot, FACTORED, 0) for slot in self._lent]])

    def _marks(self, plan: Plan) -> Any:
        entries = []
        for slot, content in self._trace.writes:
            entries += [(slot, AHEAD, 1), (slot, TAG, tag_of(kind_of(content)))]
            if slot.name == "_grad":
                entries.append((slot, FACTORED, plan.factored.get(slot.key, 0)))
        return self._pairs(entries)

    def _sync(self) -> bool:
        for slot in self._lent:
            self._cells[slot.key][1].expand()
        return all(cell.header[READY] or slot.sync(cell) for slot, cell in self._cells.values())

    def fits_state(self) -> bool:
        return self._ask() == 0 or (self._sync() and self._ask() == 0)

    def _take_back_gradients(self) -> None:
        for slot in self._lent:
            if not self._cells[slot.key][1].header[AHEAD]:
                slot.set(slot.get())

    def _recover(self, status: int, enter: Callable[..., int], *ports: Any) -> bool:
        """Deal with a status other than 0. Tell whether the program has run after all."""
        if status == machine.BEHIND and self._sync():
            status = enter(*ports)
        if status > 0:
            length, axis, line, error = self._checks[status - 1]
            if error is not None:
                raise copy.copy(error)
            raise IndexError(
                f"index {self._fault[0]} is out of bounds for axis {axis} with size {length}, at "
                f"{line}. This call of the step has changed no weight."
            )
        return status == 0

    def write_call(self, script: Script, inputs: list[str]) -> tuple[list[str], list[str]]:
        name = script.name
        before, inside, after, ports, results = [], [], [], [], []
        for k, (shape, dtype, weak) in enumerate(self._ports):
            holder = np.zeros((), dtype)
            if k < len(inputs) and shape:
                before.append(f"{inputs[k]} = {name(np.ascontiguousarray)}({inputs[k]})")
                ports.append(inputs[k])
            elif k < len(inputs):
                target = holder.data if dtype.kind == "f" else holder  # quicker, or with checks
                inside.append(f"{name(target)}[()] = {inputs[k]}")
                ports.append(name(holder))
            else:
                results.append(f"result_{k}")
                ports.append(f"result_{k}" if shape else name(holder))
                if shape:
                    before.append(f"result_{k} = {name(np.empty)}({shape}, {name(dtype)})")
                else:
                    after.append(f"result_{k} = {name(holder.data if weak else holder)}[()]")
        if self._lent:
            inside.append(f"{name(self._take_back_gradients)}()")
        enter, listed = name(self._once), ", ".join(ports)
        inside += [
            f"status = {enter}({listed})",
            f"if status and not {name(self._recover)}(status, {enter}, {listed}): return MISS",
        ]
        return [
            *before,
            f"with {name(self._lock)}:",
            *[f"    {x}" for x in inside + after],
        ], results

    def run_rows(self, inputs: list[Any], outputs: list[Any], start: int, stop: int) -> Progress:
        ports = [x[start:stop] for x in (*inputs, *outputs)]
        ports = [x if x[:1].flags.c_contiguous else np.ascontiguousarray(x) for x in ports]
        with self._lock:
            self._take_back_gradients()
            self._strides[:-1] = [port.strides[0] for port in ports]
            enter = self._entry(rows=stop - start)
            self._last[1] = 0
            try:
                status = enter(*ports)
                has_run = not status or self._recover(status, enter, *ports)
            except Exception as error:
                return start + int(self._last[1]), error
        return (stop if has_run else start), None


def _work_of(plan: Plan) -> int:
    """Return a rough measure of one call's time, in which an elementwise operation counts 1."""
    work = 100
    for op in (op for kernel in plan.kernels for op in kernel.ops):
        size = max([math.prod(op.shape), *[view.size for view in op.inputs]])
        work += 20 + size * {"matmul": 16, "numpy": 100}.get(op.kind, 1)
        work += 1_000_000 if op.kind == "numpy" and op.detail.may_fail else 0
    return work
