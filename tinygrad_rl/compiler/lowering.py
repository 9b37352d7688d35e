"""From traced calls to loops, by the kind of operation. What has no loop stays a NumPy call."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from tinygrad_rl.compiler import calls, formulas, language, products, selection
from tinygrad_rl.compiler.graph import NUMBERS, Node, replaced
from tinygrad_rl.compiler.loops import DType, Op, Program, View, value_of, whole
from tinygrad_rl.operation import PRIMITIVES, Primitive

BOOL, INT64 = np.dtype(bool), np.dtype(np.int64)
#: The C library takes one element at a time. From this many on, NumPy's vector code is quicker.
_NUMPY_FROM = 128
_ONE_BY_ONE = {*language.C_LIBRARY, "remainder", "floor_divide"}

_COMPARISONS = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
_TESTS = {"isnan", "isinf", "isfinite", "signbit"}
_LOGICAL = {f"logical_{name}": f"bitwise_{name}" for name in ("and", "or", "xor")}
_LOGICAL["logical_not"] = "invert"
_ON_ANY = {"add", "subtract", "multiply", "negative", "absolute", "maximum", "minimum", "sign"}
_ON_INTEGERS = {"invert", *_LOGICAL.values()}
_ON_FLOATS = {"divide", "sqrt", "floor", "ceil", "trunc", "rint", "copysign"}
_ON_FLAGS = {"add": "bitwise_or", "multiply": "bitwise_and"}
_OPERATORS: dict[Any, str] = {
    operator.lt: "less",
    operator.le: "less_equal",
    operator.eq: "equal",
    abs: "absolute",
    operator.gt: "greater",
    operator.ge: "greater_equal",
    operator.ne: "not_equal",
    operator.invert: "invert",
    operator.floordiv: "floor_divide",
    operator.mod: "remainder",
}
_OPERATORS |= {getattr(operator, f"__{x}__"): f"bitwise_{x}" for x in ("and", "or", "xor")}
_REDUCTIONS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
_REDUCTIONS |= {"any": "maximum", "all": "minimum"}


class NumPyCall(NamedTuple):
    """The detail of an op that calls back into Python."""

    name: str
    #: Takes the arrays of the inputs and of the result, and returns the function to call.
    bind: Callable[[list[Any], Any], Callable[[], Any]]
    #: Whether it runs Python code, which can raise an error or be interrupted.
    may_fail: bool
    #: Whether it must run even if its result is not used.
    has_effect: bool = False


def _known_name(node: Node) -> str | None:
    """Return the name of a function that is NumPy's or built in. A user's may have any name."""
    function, name = node.function, node.name
    if isinstance(function, Primitive):
        return name if PRIMITIVES.get(name) is function else None
    if function is getattr(np, name, None) or function is getattr(calls, name, None):
        return name
    return _OPERATORS.get(function) if isinstance(function, Hashable) else None


class Lowering:
    """Builds the loops of a trace, node by node."""

    def __init__(self, nodes: list[Node]) -> None:
        self.program = Program()
        self.views: dict[Node, View] = {}
        self._constants: dict[Node, Any] = {}
        for node in nodes:
            self.views[node] = self._lower(node)

    def _lower(self, node: Node) -> View:
        shape, dtype, _ = node.type
        if node.function is None:
            return self.program.add(Op("given", shape, dtype, (), node))
        name = _known_name(node)
        if name not in (None, "uniform_like") and all(x in self._constants for x in node.sources()):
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
        if name in _COMPARISONS or name in _TESTS:
            dtype = _common_dtype(node.args)
        elif name in _LOGICAL:
            name, dtype = _LOGICAL[name], BOOL
        if dtype.kind == "f" and dtype.itemsize not in (4, 8):
            return None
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
        native = _native_name(name, dtype, math.prod(node.type.shape))
        if native is not None:
            return self.program.map(native, node.type.dtype, *inputs)
        if name in _ONE_BY_ONE and dtype.kind == "f":
            return self._numpy_function(getattr(np, name), node, inputs)
        return None

    def _small_power(self, x: View, exponent: View) -> View | None:
        n, apply = value_of(exponent), self.program.map
        if n == 0.5:
            return apply("sqrt", x.dtype, x)
        if n in (-0.5, -1, -2, -3) and x.dtype.kind == "f":
            power = self._small_power(x, self.view(-n, x.dtype))
            return power and apply("divide", x.dtype, self.view(1, x.dtype), power)
        if n not in range(1, 9) or x.dtype == BOOL:
            return None
        return functools.reduce(lambda a, b: apply("multiply", x.dtype, a, b), [x] * int(n))

    def _lower_where(self, node: Node, condition: Any, a: Any, b: Any) -> View:
        dtype = node.type.dtype
        inputs = self.view(condition, BOOL), self.view(a, dtype), self.view(b, dtype)
        return self.program.map("where", dtype, *inputs)

    def _lower_cast(self, node: Node, x: Any, dtype: Any = None) -> View:
        return self.program.reshape(self.view(x, node.type.dtype), node.type.shape)

    _lower_item = _lower_cast

    def _lower_require(self, node: Node, holds: Node, error: Exception) -> View:
        index = self.program.cast(self.program.map("invert", BOOL, self.view(holds)), INT64)
        self.program.add(Op("check", (), INT64, (index,), selection.Check(1, 0, node.label, error)))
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
        found = selection.locate(self.program, self.view(x), self._index(index), node.label)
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
        ends = np.cumsum([0, *[self.view(part).shape[axis] for part in parts]]).tolist()
        indices = [(*[slice(None)] * axis, slice(*ends[k : k + 2])) for k in range(len(parts))]
        return self._assemble(node, "set", parts, indices)

    def _assemble(self, node: Node, mode: str, parts: Any, indices: Any) -> View | None:
        shape, dtype, _ = node.type
        values = [self.view(part, dtype) for part in parts]
        return selection.assemble(self.program, shape, mode, values, indices, node.label)

    # Reductions and products.

    def _reduction(self, node: Node, name: str) -> View | None:
        settings = dict(zip(("a", "axis"), node.args, strict=False)) | dict(node.kwargs)
        source, axis, initial = (settings.pop(key, None) for key in ("a", "axis", "initial"))
        if len(node.args) > 2 or settings.keys() - {"keepdims"} or not isinstance(source, Node):
            return None
        shape, dtype, _ = node.type
        x, program = self.view(source), self.program
        if not x.size or not x.shape or isinstance(axis, Node):
            return None
        rank = len(x.shape)
        axes = range(rank) if axis is None else [k % rank for k in np.atleast_1d(axis).tolist()]
        if name in ("argmax", "argmin"):
            if x.size >= 2**14 and x.shape[-1] >= _NUMPY_FROM and rank - 1 in axes:
                return None  # NumPy searches long rows in one pass
            return selection.first_extreme(program, _REDUCTIONS[name[3:]], x, axes, shape)
        result = program.reduce(_REDUCTIONS[name], program.cast(x, dtype), axes, shape)
        if initial is None:
            return result
        return program.map(_REDUCTIONS[name], dtype, result, self.view(initial, dtype))

    def _lower_matmul(self, node: Node, a: Any, b: Any) -> View:
        a, b = self.view(a, node.type.dtype), self.view(b, node.type.dtype)
        if not products.suits_blas(a, b):
            return products.lower_product(self.program, a, b, node.type.shape)
        inputs = [x if 1 in x.strides[-2:] else self.program.contiguous(x) for x in (a, b)]
        return self._numpy_function(np.matmul, node, inputs)

    # Calls back into Python.

    def _numpy_function(self, ufunc: np.ufunc, node: Node, inputs: list[View]) -> View:
        call = NumPyCall(
            ufunc.__name__, lambda arrays, out: functools.partial(ufunc, *arrays, out), False
        )
        return self._callback(node, inputs, call, key=ufunc)

    def _lower_uniform_like(self, node: Node, x: Any, rng: np.random.Generator) -> View:
        def bind(arrays: list[Any], out: Any) -> Callable[[], Any]:
            return functools.partial(rng.random, None, out.dtype, out)

        return self._callback(node, [], NumPyCall(node.name, bind, False, has_effect=True))

    def _python_call(self, node: Node) -> View:
        sources = list(dict.fromkeys(node.sources()))

        def bind(arrays: list[Any], out: Any) -> Callable[[], Any]:
            return node.bound(dict(zip(sources, arrays, strict=True)), out)

        call = NumPyCall(node.name, bind, may_fail=True)
        return self._callback(node, [self.views[x] for x in sources], call)

    def _callback(self, node: Node, inputs: list[View], call: NumPyCall, key: Any = None) -> View:
        op = Op("numpy", *node.type[:2], tuple(inputs), call)
        return whole(self.program.add(op, key).op)


def _common_dtype(operands: tuple[Any, ...]) -> DType:
    """Return the dtype in which NumPy compares some values."""
    kinds = [
        (x.type.dtype.type(0).item() if x.type.weak else x.type.dtype) if isinstance(x, Node) else x
        for x in operands
    ]
    dtype = np.result_type(*kinds)
    return INT64 if dtype.kind in "iu" and dtype.itemsize < 8 else dtype  # 300 is no int8


def _native_name(name: str, dtype: DType, size: int) -> str | None:
    """Return what generated code calls a ufunc on a dtype, or None if it has no such function."""
    if dtype == BOOL and name in _ON_FLAGS:
        return _ON_FLAGS[name]
    if name in _COMPARISONS or name in _ON_ANY:
        return name
    if dtype.kind != "f":
        if name in ("floor_divide", "remainder"):
            return f"integer_{name}"
        return name if name in _ON_INTEGERS else None
    if name in _ONE_BY_ONE:
        return name if size < _NUMPY_FROM else None
    return name if name in _ON_FLOATS or hasattr(formulas, name) else None
