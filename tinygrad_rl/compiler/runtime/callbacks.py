"""The NumPy calls that machine code makes between its own loops, and the arrays that they get."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tinygrad_rl.compiler.loops.ir import Op
from tinygrad_rl.compiler.loops.planning import Allocation, MemoryPlan


class NumPyCalls:
    """A function of no arguments for each call. One that uses a port is bound anew each time."""

    def __init__(self, ops: list[Op], plan: MemoryPlan, arrays: Mapping[Allocation, Any]) -> None:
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


def _bound(
    op: Op, buffers: list[Allocation], arrays: Mapping[Allocation, Any]
) -> Callable[[], Any]:
    *sources, out = [arrays[buffer] for buffer in buffers]
    inputs = [view.on(source) for view, source in zip(op.inputs, sources, strict=True)]
    return op.detail.bind(inputs, out.reshape(op.shape))  # type: ignore[no-any-return]


def _bind_and_call(bind: Callable[[], Callable[[], Any]]) -> None:
    bind()()
