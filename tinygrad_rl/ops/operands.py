"""Turning what users pass into something a rule can compute with."""

import sys
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.typing import DTypeLike

from tinygrad_rl.errors import DTypeError, ShapeError
from tinygrad_rl.operation import Operand, Value
from tinygrad_rl.ops.provenance import Followed

PYTHON_NUMBERS = (float, int, bool)
_READY = (Operand, np.floating, Followed)


def real_array(data: Any, dtype: DTypeLike | None = None) -> Value:
    """Return a private copy of real numbers: an array, or a NumPy scalar for shape ()."""
    if type(data) is ndarray:
        array = data
    elif _is_masked(data):
        raise DTypeError("A masked array would lose its mask. Use array.filled(value) or np.where.")
    else:
        try:
            array = np.asarray(data)
        except ValueError as error:
            is_reset = type(data) is tuple and type(data[-1]) is dict
            cause = "env.reset() gives (observation, info)." if is_reset else f"NumPy says: {error}"
            raise ShapeError(f"Expected rows of equal length. {cause}") from None
    if array.dtype.kind not in "fiub":
        given = "complex numbers" if array.dtype.kind == "c" else f"{data!r:.60}"
        raise DTypeError(f"Expected real numbers (float, integer or bool), and got {given}.")
    array = (
        array.copy("K")
        if dtype is None or dtype is array.dtype
        else array.astype(real_dtype(dtype))
    )
    return array if array.ndim else array[()]


def real_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """Return the dtype, or refuse one that does not hold real numbers."""
    result = np.dtype(dtype)
    if result.kind not in "fiub":
        raise DTypeError(f"Expected a real dtype (float, integer or bool), and got {result}.")
    return result


def holds(data: Any, kind: type) -> bool:
    """Tell whether a value is a list or tuple with an instance of a class in it, at any depth."""
    if not isinstance(data, (list, tuple)):
        return False
    kinds = set(map(type, data))
    if any(issubclass(found, kind) for found in kinds):
        return True
    nested = any(issubclass(found, (list, tuple)) for found in kinds)
    return nested and any(holds(row, kind) for row in data)


def _is_masked(data: Any) -> bool:
    ma = sys.modules.get("numpy.ma")  # if nobody has loaded it, there is no masked array
    return ma is not None and (isinstance(data, ma.MaskedArray) or holds(data, ma.MaskedArray))


def is_tensor(value: Any) -> bool:
    """Tell a Tensor from the other operands, which act as plain arrays."""
    return isinstance(value, Operand) and value._rank == 2


def is_tracer(value: Any) -> bool:
    """Tell a value that ``jit`` is tracing."""
    return isinstance(value, Operand) and value._rank == 0


def private_copy(data: Any, dtype: DTypeLike | None = None) -> Value:
    """Return real numbers that no later edit can reach. A Tensor has none, and is not copied."""
    if type(data) is ndarray:
        return real_array(data, dtype)
    if holds(data, Operand):
        data = as_operand(data)
    if not isinstance(data, Operand):
        return real_array(data, dtype)
    data = data if is_tensor(data) else data._plain()
    return data if dtype is None else data.astype(dtype, copy=False)


def as_operand(data: Any) -> Value:
    """Return something with a shape and a dtype. A list of Tensors is stacked, not cut."""
    if isinstance(data, _READY) or (type(data) is ndarray and data.dtype.kind in "fiub"):
        return data
    if holds(data, Operand):
        return np.stack([as_operand(row) for row in data])
    return real_array(data)


def as_weak_operand(data: Any) -> Value:
    """Like ``as_operand``, but a Python number stays one, so that it cannot widen a float32."""
    return data if type(data) in PYTHON_NUMBERS else as_operand(data)


def as_floats(data: Any) -> Value:
    """Like ``as_operand``, but integers and flags become float64."""
    x: Value = data if isinstance(data, Operand) else as_operand(data)
    return x if x.dtype.kind == "f" else x.astype(np.float64)


def value_of(x: Value) -> Value:
    """Return a value with no gradient attached."""
    return x._plain() if isinstance(x, Operand) else x


def with_dtype(a: Value, dtype: DTypeLike | None) -> Value:
    """Apply the ``dtype`` argument of a NumPy function."""
    return a if dtype is None else a.astype(dtype)
