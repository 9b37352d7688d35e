"""From traced calls to loops, by the kind of operation. What has no loop stays a NumPy call."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_rl.compiler.loops import gathering, matmuls, sampling, scanning, ufuncs
from tinygrad_rl.compiler.loops.building import LoopProgram
from tinygrad_rl.compiler.loops.ir import BOOL, INT64, Block, DType, Op, View, value_of, whole
from tinygrad_rl.compiler.loops.strides import Shape
from tinygrad_rl.compiler.tracing.program import NUMBERS, Node, Scan, replaced
from tinygrad_rl.operation import PRIMITIVES

_REDUCTIONS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
_REDUCTIONS |= {"any": "maximum", "all": "minimum"}
_DRAWING = ("draw", "basic_draw", "restart")
_NEVER_FOLDED = (None, *_DRAWING, "carried", "row_of", "end_of_scan", "final", "stacked")


class NumPyCall(NamedTuple):
    """The detail of an op that calls back into Python."""

    name: str
    #: Takes the arrays of the inputs and of the result, and returns the function to call.
    bind: Callable[[list[Any], Any], Callable[[], Any]]
    #: Whether it runs Python code, which can raise an error or be interrupted.
    may_fail: bool
    #: Whether it must run even if its result is not used.
    has_effect: bool = False


def _wanted_by_rows(nodes: list[Node], outputs: list[Node]) -> set[Node]:
    """Return what must be stored by rows, as weights are, and the maps that lead to it."""
    found = {
        *outputs,
        *[x for scan in {x.scan for x in nodes} if scan for x in scan.carries.values()],
    }
    for node in reversed(nodes):
        if node in found and getattr(node.function, "kind", "elementwise") == "elementwise":
            found.update(x for x in node.sources() if x.type.shape == node.type.shape)
    return found


class Lowering:
    """Builds the loops of a trace, node by node."""

    def __init__(self, nodes: list[Node], outputs: list[Node]) -> None:
        self.program = LoopProgram()
        self._uses = collections.Counter([*outputs, *[x for node in nodes for x in node.sources()]])
        self._by_rows = _wanted_by_rows(nodes, outputs)
        self.views: dict[Node, View] = {}
        self._constants: dict[Node, Any] = {}
        self._blocks: dict[Scan | None, Block] = {None: self.program.blocks[0]}
        for node in nodes:
            self.views[node] = self._lower(node)
        for block in self.program.blocks:
            matmuls.stack_rows(self.program, block)

    def _lower(self, node: Node) -> View:
        shape, dtype, _ = node.type
        if node.function is None:
            return self.program.add(Op("given", shape, dtype, (), node))
        name = ufuncs.known_name(node)
        if name not in _NEVER_FOLDED and all(x in self._constants for x in node.sources()):
            with np.errstate(all="ignore"):
                self._constants[node] = node.run(self._constants.__getitem__)
            return self.program.constant(self._constants[node], dtype)
        if name in _REDUCTIONS or name in ("argmax", "argmin"):
            view = self._reduction(node, name)
        elif method := getattr(self, f"_lower_{name}", None):
            view = method(node, *node.args, **node.kwargs)
        else:
            view = self._elementwise(node, name) if name and not node.kwargs else None
        return view or self._python_call(node)

    def view(self, value: Any, dtype: DType | None = None) -> View:
        """Return a node or a constant as a view, in its own dtype or another."""
        if isinstance(value, Node):
            view = self.views[value]
            return view if dtype is None else self.program.cast(view, dtype)
        return self.program.constant(value, dtype)

    # Elementwise operations.

    def _elementwise(self, node: Node, name: str) -> View | None:
        if not all(isinstance(x, (Node, np.ndarray, np.generic, *NUMBERS)) for x in node.args):
            return None
        dtype = node.type.dtype
        if name in ufuncs.COMPARISONS or name in ufuncs.TESTS:
            dtype = ufuncs.common_dtype(node.args)
            if ufuncs.mixes_signs(node.args):
                return None
        elif name in ufuncs.LOGICAL:
            name, dtype = ufuncs.LOGICAL[name], BOOL
        if dtype.kind == "f" and dtype.itemsize not in (4, 8):
            return None
        for x in node.args:
            if isinstance(x, Node) and x.type.weak and x.type.dtype == INT64:
                self._require_fit(x, dtype, node)
        inputs = [self.view(x, dtype) for x in node.args]
        if (
            name == "not_equal"
            and self.view(node.args[0]).dtype == BOOL
            and value_of(inputs[1]) == 0
        ):
            return self.view(node.args[0]).broadcast(node.type.shape)
        if name == "power" and (power := self._small_power(*inputs)):
            return power.broadcast(node.type.shape)
        if name == "reciprocal" and dtype.kind == "f":
            name, inputs = "divide", [self.view(1, dtype), *inputs]
        native = ufuncs.native_name(name, dtype, math.prod(node.type.shape))
        if native is not None:
            return self.program.map(native, node.type.dtype, *inputs, by_rows=node in self._by_rows)
        if name in ufuncs.ONE_BY_ONE and dtype.kind == "f":
            return self._numpy_function(getattr(np, name), node, inputs)
        return None

    def _require_fit(self, number: Node, dtype: DType, user: Node) -> None:
        """NumPy refuses a Python integer that the array beside it cannot hold."""
        if dtype.kind not in "iu" or dtype == INT64:
            return
        x, program = self.view(number), self.program
        kept = program.cast(program.cast(x, dtype), INT64)
        if dtype == np.uint64:
            kept = program.map("maximum", INT64, x, self.view(0, INT64))
        error = OverflowError(f"A Python integer is out of bounds for {dtype}, at {user.label}.")
        self._refuse_if(program.map("not_equal", BOOL, kept, x), user, error)

    def _refuse_if(self, flag: View, node: Node, error: Exception) -> None:
        check = gathering.RangeCheck(1, 0, node.label, error)
        self.program.add(Op("check", (), INT64, (self.program.cast(flag, INT64),), check))

    def _small_power(self, x: View, exponent: View) -> View | None:
        n, apply = value_of(exponent), self.program.map
        if n == 0.5:
            return apply("sqrt", x.dtype, x)
        if n == 1.5 and x.dtype.kind == "f":
            return apply("multiply", x.dtype, x, apply("sqrt", x.dtype, x))
        if n in (-0.5, -1, -1.5, -2, -3) and x.dtype.kind == "f":
            power = self._small_power(x, self.view(-n, x.dtype))
            return power and apply("divide", x.dtype, self.view(1, x.dtype), power)
        if n not in range(1, 9) or x.dtype == BOOL:
            return None
        return functools.reduce(lambda a, b: apply("multiply", x.dtype, a, b), [x] * int(n))

    def _lower_where(self, node: Node, condition: Any, a: Any, b: Any) -> View:
        dtype = node.type.dtype
        inputs = self.view(condition, BOOL), self.view(a, dtype), self.view(b, dtype)
        return self.program.map("where", dtype, *inputs, by_rows=node in self._by_rows)

    def _lower_cast(self, node: Node, x: Any, dtype: Any = None) -> View:
        return self.program.reshape(self.view(x, node.type.dtype), node.type.shape)

    _lower_item = _lower_cast

    def _lower_require(self, node: Node, holds: Node, error: Exception) -> View:
        self._refuse_if(self.program.map("invert", BOOL, self.view(holds)), node, error)
        return self.view(holds)

    # Operations that move elements.

    def _lower_reshape(self, node: Node, x: Any, shape: Any) -> View:
        return self.program.reshape(self.view(x), node.type.shape)

    def _lower_broadcast_to(self, node: Node, x: Any, shape: Any) -> View:
        return self.view(x).broadcast(node.type.shape)

    def _lower_transpose(self, node: Node, x: Any, **params: Any) -> View | None:
        forward = PRIMITIVES[node.name].forward
        return self.view(x).moved(lambda array: forward(array, **params))

    _lower_windows = _lower_transpose

    def _lower_index(self, node: Node, x: Any, index: Any) -> View | None:
        found = gathering.locate(self.program, self.view(x), self._index(index), node.label)
        if found is None or found.offsets is None:
            return found and found.view
        return self.program.map("take", node.type.dtype, *found)  # type: ignore[arg-type]

    def _index(self, index: Any) -> Any:
        return replaced(index, Node, lambda x: self._constants.get(x, self.views[x]))

    def _lower_scatter(self, node: Node, *updates: Any, indices: Any, shape: Any) -> View | None:
        return self._assemble(node, "add", updates, self._index(indices))

    def _lower_stack(self, node: Node, *parts: Any, axis: int) -> View | None:
        indices = [(*[slice(None)] * axis, k) for k in range(len(parts))]
        return self._assemble(node, "set", parts, indices)

    def _lower_concatenate(self, node: Node, *parts: Any, axis: int) -> View | None:
        if len(filled := [part for part in parts if self.view(part).size]) == 1:
            return self.view(filled[0], node.type.dtype)
        ends = np.cumsum([0, *[self.view(part).shape[axis] for part in parts]]).tolist()
        indices = [(*[slice(None)] * axis, slice(*ends[k : k + 2])) for k in range(len(parts))]
        return self._assemble(node, "set", parts, indices)

    def _lower_with_item(self, node: Node, array: Node, index: Any, value: Any) -> View | None:
        dtype, parts = node.type.dtype, index if type(index) is tuple else (index,)
        if not isinstance(value, (Node, np.ndarray, np.generic, *NUMBERS)) or list in map(
            type, parts
        ):
            return None
        x, new = self.view(array), self.view(value)
        if dtype.kind != "f" and not np.can_cast(new.dtype, dtype):  # NumPy may refuse the value
            return None
        new, masks = (
            self.view(value, dtype),
            [p for p in parts if isinstance(p, Node) and p.type.dtype == BOOL],
        )
        if not masks:
            return gathering.updated(self.program, x, self._index(parts), new, node.label)
        if len(parts) > 1 or new.shape:
            return None
        mask = self.view(masks[0])
        mask = self.program.reshape(mask, mask.shape + (1,) * (len(x.shape) - len(mask.shape)))
        return self.program.map("where", dtype, mask, new, x)

    def _assemble(self, node: Node, mode: str, parts: Any, indices: Any) -> View | None:
        shape, dtype, _ = node.type
        values = [self.view(part, dtype) for part in parts]
        return gathering.assemble(self.program, shape, mode, values, indices, node.label)

    # Reductions and products.

    def _reduction(self, node: Node, name: str) -> View | None:
        settings = dict(zip(("a", "axis"), node.args, strict=False)) | dict(node.kwargs)
        source, axis, initial = (settings.pop(key, None) for key in ("a", "axis", "initial"))
        if len(node.args) > 2 or settings.keys() - {"keepdims"} or not isinstance(source, Node):
            return None
        shape, dtype, _ = node.type
        x, program = self.view(source), self.program
        if not x.size or isinstance(axis, Node):
            return None
        rank = len(x.shape)
        axes = (
            range(rank)
            if axis is None or not rank
            else [k % rank for k in np.atleast_1d(axis).tolist()]
        )
        if name in ("argmax", "argmin"):
            if x.size >= 2**14 and x.shape[-1] >= ufuncs.NUMPY_FROM and rank - 1 in axes:
                return self._numpy_search(node, name, x, axis)
            return gathering.first_extreme(program, _REDUCTIONS[name[3:]], x, axes, shape)
        result = self._longer_sum(source, axes, shape) if name == "sum" else None
        result = result or program.reduce(_REDUCTIONS[name], program.cast(x, dtype), axes, shape)
        if initial is None:
            return result
        return program.map(_REDUCTIONS[name], dtype, result, self.view(initial, dtype))

    def _longer_sum(self, x: Node, axes: Sequence[int], shape: Shape) -> View | None:
        """Return the sum of a sum or of a product in one go, unless that has another use."""
        if self._uses[x] > 1 or not x.type.shape:
            return None
        if x.function is PRIMITIVES["matmul"]:
            return matmuls.summed_batch(self.program, self.view(x), axes, shape)
        if x.function is not PRIMITIVES["sum"]:
            return None
        terms, gone = self.view(x.args[0], x.type.dtype), x.kwargs["axis"]
        left = [k for k in range(len(terms.shape)) if x.kwargs["keepdims"] or k not in gone]
        both = sorted({*gone, *[left[k] for k in axes]})
        return self.program.reduce("add", terms, both, shape)

    def _lower_matmul(self, node: Node, a: Any, b: Any) -> View:
        a, b = self.view(a, node.type.dtype), self.view(b, node.type.dtype)
        if not matmuls.suits_blas(self.program, a, b):
            return matmuls.lower_product(self.program, a, b, node.type.shape)
        inputs = [x if 1 in x.strides[-2:] else self.program.contiguous(x) for x in (a, b)]
        return self._numpy_function(np.matmul, node, inputs)

    # Scans and draws.

    def _block(self, scan: Scan | None) -> Block:
        if scan is not None and scan not in self._blocks:
            parent = self._block(scan.parent)
            self._blocks[scan] = Block(parent, scan.length, scan.reverse, parent.depth + 1)
            self.program.blocks.append(self._blocks[scan])
        return self._blocks[scan]

    def _lower_carried(self, node: Node, start: Any) -> View:
        if node.scan is None or node.scan.carries[node] is node:  # no step changes it
            return self.view(start)
        return self.program.add(Op("carry", *node.type[:2], block=self._block(node.scan)))

    def _lower_row_of(self, node: Node, xs: Node) -> View:
        return scanning.row_of(self.program, self._block(node.scan), self.view(xs))

    def _lower_end_of_scan(self, node: Node, scan: Scan, *structure: Any) -> View:
        carries = [(x.args[0], x, new) for x, new in scan.carries.items() if new is not x]
        views = [(self.view(a), self.view(b), self.view(c)) for a, b, c in carries]
        scanning.end_scan(self.program, self._block(scan), views)
        return self.view(True)

    def _lower_final(self, node: Node, end: Node, carry: Node) -> View:
        scan, found, block = end.args[0], self.view(carry), self._block(end.args[0])
        if scan.carries[carry] is carry:
            return found
        memory, following = block.carries[found.op]
        total, step = None, following.op
        adds = step.kind == "map" and step.detail == "add" and following.is_whole()
        if scan.twins and adds and step.inputs[0] == found:
            # The gradient of a weight. What it is made of has mostly been kept anyway.
            total = matmuls.summed_steps(self.program, block, step.inputs[1])
        if total:
            return self.program.map("add", found.dtype, self.view(carry.args[0]), total)
        return whole(memory, found.shape)

    def _lower_stacked(self, node: Node, end: Node, row: Node) -> View:
        return scanning.stacked(self._block(end.args[0]), self.view(row))

    def _lower_basic_draw(self, node: Node, rng: Any, method: str, *args: Any) -> View:
        bounds = [self.view(x, INT64) for x in args[:2]] if method == "integers" else []
        addresses = self.program.constant(sampling.addresses_for(rng, method, node.type.dtype))
        op = Op("draw", *node.type[:2], (addresses, *bounds), method, self._block(node.scan))
        return self.program.add(op)

    # Calls back into Python.

    def _numpy_function(self, ufunc: np.ufunc, node: Node, inputs: list[View]) -> View:
        def bind(arrays: list[Any], out: Any) -> Callable[[], Any]:
            return functools.partial(ufunc, *arrays, out)

        call = NumPyCall(ufunc.__name__, bind, may_fail=False)
        return self._callback(node, inputs, call, key=ufunc)

    def _numpy_search(self, node: Node, name: str, x: View, axis: int | None) -> View:
        """NumPy searches long rows in one pass, but copies an array that is read-only."""
        keepdims = len(node.type.shape) == len(x.shape)

        def bind(arrays: list[Any], out: Any) -> Callable[[], Any]:
            return functools.partial(getattr(arrays[0], name), axis, out, keepdims=keepdims)

        return self._callback(node, [x], NumPyCall(name, bind, may_fail=False))

    def _python_call(self, node: Node) -> View:
        sources = list(dict.fromkeys(node.sources()))

        def bind(arrays: list[Any], out: Any) -> Callable[[], Any]:
            for array in arrays:
                array.flags.writeable = False
            return node.bound(dict(zip(sources, arrays, strict=True)), out)

        call = NumPyCall(node.name, bind, True, has_effect=ufuncs.known_name(node) in _DRAWING)
        return self._callback(node, [self.views[x] for x in sources], call)

    def _callback(self, node: Node, inputs: list[View], call: NumPyCall, key: Any = None) -> View:
        # A call is bound to its arrays once, and a row is in another place at each step.
        inputs = [self.program.copy(x) if x.op.kind == "row" else x for x in inputs]
        block = self._block(node.scan) if call.has_effect else None
        op = Op("numpy", *node.type[:2], tuple(inputs), call, block)
        return whole(self.program.add(op, key).op)
