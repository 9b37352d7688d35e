"""The NumPy calls that machine code makes between its own loops, and the arrays that they get."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tinygrad_rl.compiler.loops.loops import Op, whole
from tinygrad_rl.compiler.loops.planning import Buffer, Plan
from tinygrad_rl.compiler.script import Script
from tinygrad_rl.compiler.tracing.program import Type
from tinygrad_rl.compiler.tracing.trace import Trace


class NumPyCalls:
    """A function of no arguments for each call. One that uses a port is bound anew each time."""

    def __init__(self, ops: list[Op], plan: Plan, arrays: Mapping[Buffer, Any]) -> None:
        self._ports, self._arrays = plan.ports, dict(arrays)
        self.functions: list[Callable[[], Any]] = []
        #: If so, the program can run only one row at a time.
        self.use_ports = False
        for op in ops:
            buffers = [plan.buffers[x] for x in (*[view.op for view in op.inputs], op)]
            bind = functools.partial(_bound, op, buffers, self._arrays)
            moves = any(buffer.role == "port" for buffer in buffers)
            self.functions.append(functools.partial(_bind_and_call, bind) if moves else bind())
            self.use_ports |= moves

    def around(self, enter: Callable[..., int]) -> Callable[..., int]:
        """Return the program's entry, with all that its NumPy calls need."""

        def lending(*ports: Any) -> int:
            self._arrays.update(zip(self._ports, ports, strict=False))
            try:
                return enter(*ports)
            finally:
                self._arrays.update(dict.fromkeys(self._ports))

        if not self.functions:
            return enter
        return np.errstate(all="ignore")(lending if self.use_ports else enter)


def lone_call(trace: Trace, plan: Plan) -> Op | None:
    """Return the NumPy call on arguments that is all of a step, if there is one.

    Machine code could add nothing to such a step but a copy of the result.
    """
    if trace.reads or trace.writes or len(trace.results) != 1 or not plan.kernels:
        return None
    op, result = plan.kernels[0].root, plan.ports[-1]
    if op.kind != "numpy" or op.detail.fresh is None or result.type != Type(op.shape, op.dtype):
        return None
    if not all(view.shape and plan.buffers[view.op].role == "port" for view in op.inputs):
        return None
    is_only_kernel = len(plan.kernels) == 1 and plan.buffers[op] is result
    calls = [node for node in trace.nodes if node.function is not None]
    return op if is_only_kernel or calls == [trace.results[0].node] else None


def write_lone_call(script: Script, plan: Plan, op: Op, inputs: list[str]) -> str:
    """Return the expression that makes the call which ``lone_call`` has found."""
    arrays = []
    for view in op.inputs:
        port = inputs[plan.ports.index(plan.buffers[view.op])]
        array = f"{script.name(np.ascontiguousarray)}({port})"
        arrays.append(array if view == whole(view.op) else f"{script.name(view.on)}({array})")
    return f"{script.name(np.errstate(all='ignore')(op.detail.fresh))}({', '.join(arrays)})"


def _bound(op: Op, buffers: list[Buffer], arrays: Mapping[Buffer, Any]) -> Callable[[], Any]:
    *sources, out = [arrays[buffer] for buffer in buffers]
    inputs = [view.on(source) for view, source in zip(op.inputs, sources, strict=True)]
    return op.detail.bind(inputs, out.reshape(op.shape))  # type: ignore[no-any-return]


def _bind_and_call(bind: Callable[[], Callable[[], Any]]) -> None:
    bind()()
