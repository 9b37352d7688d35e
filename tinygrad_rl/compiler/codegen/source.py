"""Writing a plan out as Python: one function for each kernel, and ``step``, which calls them."""

from __future__ import annotations

import collections
import itertools
import keyword
import math
import re
import textwrap
from collections.abc import Mapping

import numpy as np

from tinygrad_rl.compiler.codegen.kernels import write_kernel
from tinygrad_rl.compiler.codegen.machine import RAISED, Processor
from tinygrad_rl.compiler.codegen.nests import KernelWriter, dtype_name, position
from tinygrad_rl.compiler.loops import language, math_library
from tinygrad_rl.compiler.loops.fusion import Kernel
from tinygrad_rl.compiler.loops.ir import Block, Op
from tinygrad_rl.compiler.loops.planning import Allocation, MemoryPlan
from tinygrad_rl.compiler.loops.splitting import Group
from tinygrad_rl.compiler.tracing.program import Type

_HEADER = """\
from tinygrad_rl.compiler.loops.math_library import *
from tinygrad_rl.compiler.loops.language import *
"""
_RESERVED = {*vars(math_library), *vars(language), *keyword.kwlist, "step", "range", "min", "abs"}


class Source:
    """The generated text, and what its function ``step`` has to be given."""

    def __init__(self, plan: MemoryPlan, processor: Processor) -> None:
        self._plan, self._processor = plan, processor
        word = Type((), np.dtype(np.int64))
        self.control = {
            name: Allocation("control", name, word) for name in ("calls", "fault", "last", "pool")
        }
        #: The NumPy calls by number, and the checks by the status that each returns, less 1.
        self.calls: list[Op] = []
        self.checks: list[Op] = []
        #: The parameters of ``step``, ports first.
        self.names: dict[Allocation, str] = {}
        #: The names of the rows, which are variables of ``step``.
        self._rows: dict[Allocation, str] = {}
        self._taken = set(_RESERVED)
        self._counts: collections.Counter[str] = collections.Counter()
        self._functions: dict[str, str] = {}
        for port in plan.ports:
            self._name(port)
        body = self._calls(plan.kernels)
        parameters = [
            f"    {name}: {dtype_name(buffer.type.dtype)},  # {_remark(buffer)}"
            for buffer, name in self.names.items()
        ]
        step = [
            "def step(",
            *parameters,
            "):",
            textwrap.indent("\n".join([*body, "return 0"]), "    "),
        ]
        functions = [f"def {name}{text}" for text, name in self._functions.items()]
        self.text = "\n\n\n".join([_HEADER.rstrip(), "\n".join(step), *functions]) + "\n"

    def _unused(self, label: str, *, numbered: bool = False) -> str:
        """Return a name for a label, which may be any text of the user's."""
        stem = re.sub(r"[^A-Za-z0-9]+", "_", label).strip("_")[:30]
        stem = stem if stem[:1].isalpha() else f"x_{stem}".rstrip("_")
        name = None if numbered else stem
        while name is None or name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem] + (not numbered)}"
        self._taken.add(name)
        return name

    def _name(self, buffer: Allocation) -> str:
        if buffer.role == "row":
            return self._rows[buffer]
        if buffer not in self.names:
            numbered = buffer.role in ("scratch", "constant") or buffer.label in (
                "memory",
                "setting",
            )
            self.names[buffer] = self._unused(buffer.label, numbered=numbered)
        return self.names[buffer]

    def _scan(self, block: Block) -> list[str]:
        """Return the ``for`` loop of ``step`` that runs a scan."""
        index, kernels = self._unused("i", numbered=True), self._plan.bodies[block]
        lines = ["if interrupted():", f"    return {RAISED}"]
        if all(map(_is_brief, block.ops)):  # asking at every step would take as long as the step
            lines = [f"if {index} & 255 == 0:", *[f"    {line}" for line in lines]]
        for buffer in (self._plan.buffers.get(op) for op in block.ops):
            if buffer is not None and buffer.role == "row":
                rows, name = buffer.place, self._unused("row", numbered=True)
                step, first = rows.strides[0], rows.offset
                if block.reverse:
                    step, first = -step, first + (block.length - 1) * step
                whole = self._name(self._plan.buffers[rows.op])
                lines.append(f"{name} = {whole}[{position([index], [step], first)} :]")
                self._rows[buffer] = name
        lines += self._calls(kernels)
        return [f"for {index} in range({block.length}):", textwrap.indent("\n".join(lines), "    ")]

    def _calls(self, kernels: list[Kernel]) -> list[str]:
        lines = []
        for group, members in itertools.groupby(kernels, self._plan.groups.get):
            lines += self._in_parts(group) if group else [x for k in members for x in self._call(k)]
        return lines

    def _in_parts(self, group: Group) -> list[str]:
        """Write the function that runs one part of a group. Return the line that runs them all."""
        code = KernelWriter(self._processor, self._plan.buffers.__getitem__)
        full, rest = divmod(group.slices, group.slices_in_part)
        for slices, test in [(group.slices_in_part, "<"), (rest, "==")][: 1 + bool(rest)]:
            if rest:  # the last part is shorter, and has code of its own
                code.open(f"if part {test} {full}:")
            for kernel in group.cuts:
                self._write_part(code, group, kernel, slices)
            code.close(bool(rest))
        pool, name = self._name(self.control["pool"]), self._defined(code, "part", "part", "thread")
        arguments = [pool, name, str(group.parts), *map(self._name, code.parameters)]
        return [f"in_parts{_listed(arguments)}"]

    def _write_part(self, code: KernelWriter, group: Group, kernel: Kernel, slices: int) -> None:
        """Write the call of a kernel on one part of its arrays."""
        part, buffers = group.part_of(kernel, slices), self._plan.buffers
        pairs = zip(part.ops, kernel.ops, strict=True)
        own = {new: buffers[op] for new, op in pairs if op in buffers}
        used = [*kernel.ops, *[view.op for op in kernel.ops for view in op.inputs]]
        steps = {buffers[op]: group.step(kernel, op) for op in used if op in buffers}

        def start(buffer: Allocation) -> str:
            index = "thread" if buffer.is_per_thread else "part"
            return f"[{steps[buffer]} * {index} :]" if steps.get(buffer) else ""

        name, taken = self._function(part, collections.ChainMap(own, buffers))
        code.add(f"{name}({', '.join(code.parameter(x) + start(x) for x in taken)})")

    def _function(
        self, kernel: Kernel, buffers: Mapping[Op, Allocation]
    ) -> tuple[str, list[Allocation]]:
        """Write a kernel's function. Return its name, and the buffers that it takes."""
        code = KernelWriter(self._processor, buffers.__getitem__)
        write_kernel(code, kernel, buffers, self.control)
        return self._defined(code, _title(kernel)) if code.lines else "", list(code.parameters)

    def _defined(self, code: KernelWriter, title: str, *numbers: str) -> str:
        """Return the name of the function with some code. Equal ones are written once."""
        buffers = [f"{x}: {dtype_name(buffer.type.dtype)}" for buffer, x in code.parameters.items()]
        text = "\n".join([f"{_listed([*numbers, *buffers])}:", *code.lines])
        if text not in self._functions:
            self._functions[text] = self._unused(title, numbered=True)
        return self._functions[text]

    def _call(self, kernel: Kernel) -> list[str]:
        """Return the lines of ``step`` that run a kernel."""
        root, buffers = kernel.root, self._plan.buffers
        if root.kind == "scan":
            return self._scan(root.detail)
        if root.kind == "numpy":
            self.calls.append(root)
            inputs = ", ".join(self._name(buffers[view.op]) for view in root.inputs)
            call = f"{self._name(buffers[root])} = {root.detail.name!r}({inputs})"
            test = f"numpy_call({self._name(self.control['calls'])}, {len(self.calls) - 1})"
            return [f"if {test}:  # {call}", f"    return {RAISED}"]

        name, taken = self._function(kernel, buffers)
        if not name:
            return []
        call = name + _listed(list(map(self._name, taken)))
        if root.kind != "check":
            return [call]
        self.checks.append(root)
        return [f"if {call}:", f"    return {len(self.checks)}"]


def _is_brief(op: Op) -> bool:
    return op.kind not in ("scan", "numpy") and op.work <= 2**18


def _listed(items: list[str]) -> str:
    """Return items in brackets, on lines of their own if they are many."""
    text = ", ".join(items)
    if len(text) < 76:
        return f"({text})"
    lines = textwrap.wrap(text.replace(": ", ":\0"), 88, break_long_words=False)
    inner = "".join(f"    {line}\n" for line in lines).replace("\0", " ")
    return f"(\n{inner})"


def _title(kernel: Kernel) -> str:
    if kernel.ops[0].kind == "matmul":
        return "matmul"
    if kernel.root.kind != "map":
        return kernel.root.kind
    return "loop" if math.prod(kernel.root.shape) > 1 else "scalars"


def _remark(buffer: Allocation) -> str:
    role = {"port": "argument or result", "slot": "state"}.get(buffer.role, buffer.role)
    return f"{role}, shape {buffer.type.shape}" if buffer.type.shape else role
