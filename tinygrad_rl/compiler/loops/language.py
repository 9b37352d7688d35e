"""The small part of Python in which generated code is written.

A buffer is a flat array, and every other value is a number of one dtype. The definitions here say
what each built-in means, so generated code also runs, slowly, as ordinary Python.
``translation.py`` gives each the same meaning in native code.
"""

import ctypes
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

Number: TypeAlias = Any

bool_, float32, float64, inf, nan = np.bool_, np.float32, np.float64, np.inf, np.nan
int8, int16, int32, int64 = np.int8, np.int16, np.int32, np.int64
uint8, uint16, uint32, uint64 = np.uint8, np.uint16, np.uint32, np.uint64
sqrt, floor, ceil, trunc, rint, copysign = (
    np.sqrt,
    np.floor,
    np.ceil,
    np.trunc,
    np.rint,
    np.copysign,
)


def lanes(count: int, width: int) -> range:
    """Like ``range(count)``, where native code takes ``width`` turns at once, in one vector."""
    return range(count)


def empty(size: int, dtype: Any) -> Any:
    """Return a buffer that lasts until the function returns. It is made outside any loop."""
    return np.empty(size, dtype)


def across(combine: Callable[[Number, Number], Number], total: Number) -> Number:
    """Combine the running totals that the lanes of a loop have kept. Python has one lane."""
    return total


def where(condition: Number, a: Number, b: Number) -> Number:
    """Return a if the condition holds, and else b."""
    return np.result_type(a, b).type(a if condition else b)


def multiply_add(a: Number, b: Number, c: Number) -> Number:
    """Return a·b + c, with one rounding where the processor can."""
    return a * b + c


def quotient(a: Number, b: Number) -> Number:
    """Divide integers, rounding towards 0. The divisor is not 0."""
    return (a - np.fmod(a, b)) // b


def is_single(x: Number) -> bool:
    """Tell float32 from float64. Native code decides this when it is compiled."""
    return bool(x.dtype == np.float32)


def like(x: Number, value: Number) -> Number:
    """Convert a value to the dtype of x."""
    return x.dtype.type(value)


def bits_of(x: Number) -> Number:
    """Return the integer that has the bits of a float."""
    return x.view(f"i{x.itemsize}")


def from_bits(n: Number) -> Number:
    """Return the float that has the bits of an integer."""
    return n.view(f"f{n.itemsize}")


#: The functions that come from the C library, by NumPy's name.
C_LIBRARY = {
    **{name: name for name in ("sin", "cos", "tan", "sinh", "cosh", "cbrt", "hypot", "fmod")},
    **{name: name for name in ("exp2", "log2", "log10")},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    "power": "pow",
}


def library(name: str, *args: Number) -> Number:
    """Call a function of the C library, one lane at a time."""
    return getattr(np, name)(*args)


def transpose_block(
    out: Any, start: int, out_step: int, source: Any, first: int, step: int, size: int
) -> None:
    """Copy a square block, so that its rows become columns."""
    for i, j in np.ndindex(size, size):
        out[start + i * out_step + j] = source[first + j * step + i]


def by_group(lane: int, size: int, *values: Number) -> Number:
    """Return the first value in the first ``size`` lanes, the second in the next, and so on."""
    return values[lane // size]


def read_group(lane: int, size: int, source: Any, first: int) -> Number:
    """Read the same neighbours into each group of lanes."""
    return source[first + lane % size]


def write_groups(lane: int, size: int, out: Any, first: int, step: int, value: Number) -> None:
    """Write each group of lanes to neighbouring places, ``step`` on from the group before."""
    out[first + lane // size * step + lane % size] = value


def in_parts(pool: Any, function: Callable[..., None], parts: int, *buffers: Any) -> None:
    """Call a function for each part, in any order, and tell it which thread it is on."""
    for part in range(parts):
        function(part, 0, *buffers)


def interrupted() -> bool:
    """Let Python handle any signal, and tell whether that raised an error, as Ctrl-C does."""
    return False


def c_call(address: Number, *args: Any) -> Number:
    """Call a C function that takes integers and buffers, and may return an integer."""
    words = [x.ctypes.data if isinstance(x, np.ndarray) else int(x) for x in args]
    return ctypes.PYFUNCTYPE(*[ctypes.c_int64] * (1 + len(args)))(int(address))(*words)


def numpy_call(calls: Any, number: int) -> bool:
    """Call back into Python, and tell whether that raised an error."""
    calls[number]()
    return False
