"""Running machine code on a step's arguments, its results and the buffers of its Parameters."""

from __future__ import annotations

import copy
import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tinygrad_rl.compiler.codegen import machine
from tinygrad_rl.compiler.codegen.source import Source
from tinygrad_rl.compiler.loops.fusion import Kernel
from tinygrad_rl.compiler.loops.planning import Allocation, MemoryPlan
from tinygrad_rl.compiler.runtime import threads
from tinygrad_rl.compiler.runtime.buffers import (
    FACTORED,
    SOURCE,
    TAG,
    SlotBuffer,
    aligned,
    buffer_for,
    tag_of,
)
from tinygrad_rl.compiler.runtime.callbacks import NumPyCalls
from tinygrad_rl.compiler.runtime.interpreter import Progress
from tinygrad_rl.compiler.script import Script
from tinygrad_rl.compiler.tracing.observer import kind_of
from tinygrad_rl.compiler.tracing.program import Node
from tinygrad_rl.compiler.tracing.trace import Trace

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
        self._trace, plan = trace, MemoryPlan(trace)
        source = Source(plan, machine.processor())
        self.source = source.text
        self._code = machine.compiled(source.text)
        self._checks = [op.detail for op in source.checks]
        self._ports = [port.type for port in plan.ports]
        self._lock = _quick_lock()

        self._buffers = {
            slot.key: buffer_for(slot, content.type if isinstance(content, Node) else None)
            for slot, content in trace.reads + trace.writes
        }
        # The user can edit in place the array that .grad gave, and its address would not change.
        self._gradients = [
            self._buffers[slot.key]
            for slot, content in trace.reads
            if slot.name == "_grad" and isinstance(content, Node)
        ]
        self._mends: list[Callable[[], Any] | None] = []
        self._numbers = _words(range(8))
        self._scratch, self._fault = aligned(plan.scratch_bytes), _words([]).view(np.int64)
        self._arrays = {
            x: self._array_of(x) for x in source.names if x.role not in ("port", "control")
        }
        self._calls = NumPyCalls(source.calls, plan, self._arrays)
        last = self._last = _words([0])
        self._arrays[source.control["calls"]] = _words(map(id, self._calls.functions))
        self._arrays[source.control["fault"]] = self._fault
        self._arrays[source.control["last"]] = last
        self._pool = threads.pool() if plan.groups else None
        if self._pool:
            self._arrays[source.control["pool"]] = self._pool.handle(len(plan.buffers))
        table = _words(_address(self._arrays[x]) if x in self._arrays else 0 for x in source.names)
        self._strides = _words([0] * len(self._ports)).view(np.int64)
        self._blocks = (table, self._expected(), self._marks(plan), self._strides, last)
        self._addresses = [self._code.address("step"), *map(_address, self._blocks)]
        self._ask, self._once = (
            machine.entry_for(_words([*self._addresses, 0])),
            self._entry(rows=1),
        )

        left = {slot.key: kind_of(content) for slot, content in trace.writes}
        repeats = all(left.get(slot.key, kind_of(x)) == kind_of(x) for slot, x in trace.reads)
        self.rows_at_once = 1
        if repeats and not self._calls.use_ports:
            self.rows_at_once = max(1, _WORK_BETWEEN_SIGNALS // _work_of(plan, plan.kernels))

    def _entry(self, rows: int) -> Callable[..., int]:
        """Return the function that runs the program on some rows. See ``entry.template``."""
        enter = self._calls.around(machine.entry_for(_words([*self._addresses, rows])))
        return self._pool.around(enter) if self._pool else enter

    def _array_of(self, buffer: Allocation) -> Any:
        if buffer.role == "slot":
            return self._buffers[buffer.place.key].view(buffer.type)
        if buffer.role == "constant":
            return buffer.place
        return np.ndarray(buffer.type.shape, buffer.type.dtype, self._scratch, buffer.place)

    def _expected(self) -> Any:
        """Return the pairs of addresses that must hold equal words. Note how to mend each."""
        addresses: list[int] = []

        def expect(buffer: SlotBuffer, word: int, other: int, mend: Any = None) -> None:
            addresses.extend((buffer.header_address + 8 * word, other))
            self._mends.append(mend)

        zero, written = _address(self._numbers), {slot.key for slot, _ in self._trace.writes}
        for key, buffer in self._buffers.items():
            sync = functools.partial(buffer.sync, key in written)
            expect(buffer, SOURCE, buffer.slot_address, sync)
            if key in written:
                expect(buffer, SOURCE, zero, sync)
        for slot, content in self._trace.reads:
            expect(self._buffers[slot.key], TAG, zero + 8 * tag_of(kind_of(content)))
        return _words(addresses)

    def _marks(self, plan: MemoryPlan) -> Any:
        """Return (address, value) pairs for the words of the headers that a call changes."""
        marks: list[int] = []
        for slot, content in self._trace.writes:
            header = self._buffers[slot.key].header_address
            marks += header + 8 * TAG, tag_of(kind_of(content))
            if slot.name == "_grad":
                marks += header + 8 * FACTORED, plan.factored.get(slot.key, 0)
        return _words(marks)

    def _sync(self, status: int) -> bool:
        """Mend the expectations that fail. Tell whether all then hold."""
        while status:
            mend = self._mends[machine.BEHIND - status]
            if mend is None or not mend():
                return False
            status = self._ask()
        return True

    def fits_state(self) -> bool:
        with self._lock:
            return self._sync(self._ask())

    def _refresh_gradients(self) -> None:
        for buffer in self._gradients:
            buffer.distrust()
            buffer.expand()

    def _recover(self, status: int, enter: Callable[..., int], *ports: Any) -> bool:
        """Deal with a status other than 0. Tell whether the program has run after all."""
        while status <= machine.BEHIND and self._sync(status):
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
        if self._gradients:
            inside.append(f"{name(self._refresh_gradients)}()")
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
            self._refresh_gradients()
            self._strides[:-1] = [port.strides[0] for port in ports]
            enter = self._entry(rows=stop - start)
            self._last[1] = 0
            try:
                status = enter(*ports)
                has_run = not status or self._recover(status, enter, *ports)
            except Exception as error:
                return start + int(self._last[1]), error
        return (stop if has_run else start), None


def _work_of(plan: MemoryPlan, kernels: list[Kernel]) -> int:
    """Return a rough measure of one call's time, in which an elementwise operation counts 1."""
    work = 100
    for op in (op for kernel in kernels for op in kernel.ops):
        if op.kind == "scan":
            work += op.detail.length * _work_of(plan, plan.bodies[op.detail])
        work += 20 + op.work * (100 if op.kind == "numpy" else 1)
        work += 1_000_000 if op.kind == "numpy" and op.detail.may_fail else 0
    return work
