"""Which of NumPy's elementwise functions generated code has, by what name and in what dtype."""

from __future__ import annotations

import operator
from collections.abc import Hashable
from typing import Any

import numpy as np

from tinygrad_rl.compiler.loops import language, math_library
from tinygrad_rl.compiler.loops.ir import BOOL, INT64, DType
from tinygrad_rl.compiler.tracing import method_calls
from tinygrad_rl.compiler.tracing.program import Node
from tinygrad_rl.operation import PRIMITIVES, Primitive

#: The C library takes one element at a time. From this many on, NumPy's vector code is quicker.
NUMPY_FROM = 128
ONE_BY_ONE = {*language.C_LIBRARY, "remainder", "floor_divide"}

COMPARISONS = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
TESTS = {"isnan", "isinf", "isfinite", "signbit"}
LOGICAL = {f"logical_{name}": f"bitwise_{name}" for name in ("and", "or", "xor")}
LOGICAL["logical_not"] = "invert"
_ON_ANY = {"add", "subtract", "multiply", "negative", "absolute", "maximum", "minimum", "sign"}
_ON_INTEGERS = {"invert", *LOGICAL.values()}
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


def known_name(node: Node) -> str | None:
    """Return the name of a function that is NumPy's or built in. A user's may have any name."""
    function, name = node.function, node.name
    if isinstance(function, Primitive):
        return name if PRIMITIVES.get(name) is function else None
    if function is getattr(np, name, None) or function is getattr(method_calls, name, None):
        return name
    return _OPERATORS.get(function) if isinstance(function, Hashable) else None


def common_dtype(operands: tuple[Any, ...]) -> DType:
    """Return the dtype in which NumPy compares some values."""
    kinds = [
        (x.type.dtype.type(0).item() if x.type.weak else x.type.dtype) if isinstance(x, Node) else x
        for x in operands
    ]
    dtype = np.result_type(*kinds)
    return INT64 if dtype.kind in "iu" and dtype.itemsize < 8 else dtype  # 300 is no int8


def mixes_signs(operands: tuple[Any, ...]) -> bool:
    """Tell a uint64 beside a signed integer. NumPy compares them exactly, as no dtype can."""
    typed = [x for x in operands if type(x) is not int or x < 0]
    dtypes = [x.type.dtype if isinstance(x, Node) else np.result_type(x) for x in typed]
    return np.uint64 in dtypes and any(dtype.kind == "i" for dtype in dtypes)


def native_name(name: str, dtype: DType, size: int) -> str | None:
    """Return what generated code calls a ufunc on a dtype, or None if it has no such function."""
    if dtype == BOOL and name in _ON_FLAGS:
        return _ON_FLAGS[name]
    if name in COMPARISONS or name in _ON_ANY:
        return name
    if dtype.kind != "f":
        if name in ("floor_divide", "remainder"):
            return f"integer_{name}"
        return name if name in _ON_INTEGERS else None
    if name in ONE_BY_ONE:
        return name if size < NUMPY_FROM else None
    return name if name in _ON_FLOATS or hasattr(math_library, name) else None
