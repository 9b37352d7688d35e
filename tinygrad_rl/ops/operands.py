"""Turning what users pass into something a rule can compute with."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_rl.errors import DTypeError, ShapeError
from tinygrad_rl.operation import Operand, Value

_READY = (Operand, np.floating)


def real_array(data: Any, dtype: DTypeLike | None = None) -> Value:
    """Return a private copy of real numbers: an array, or a NumPy scalar for shape ()."""
    if type(data) is np.ndarray:
        array = data
    elif isinstance(data, np.ndarray) and hasattr(data, "mask"):
        raise DTypeError("A masked array would lose its mask. Use array.filled(value) or np.where.")
    else:
        try:
            array = np.asarray(data)
        except ValueError as error:
            raise ShapeError(f"Expected rows of equal length. NumPy says: {error}") from None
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


def holds_operand(data: Any) -> bool:
    """Tell whether a list or tuple has a Tensor in it, at any depth."""
    kinds = set(map(type, data))
    if any(issubclass(kind, Operand) for kind in kinds):
        return True
    nested = any(issubclass(kind, (list, tuple)) for kind in kinds)
    return nested and any(holds_operand(row) for row in data if isinstance(row, (list, tuple)))


def as_operand(data: Any) -> Value:
    """Return something with a shape and a dtype. A list of Tensors is stacked, not cut."""
    if isinstance(data, _READY) or (type(data) is np.ndarray and data.dtype.kind in "fiub"):
        return data
    if isinstance(data, (list, tuple)) and holds_operand(data):
        return np.stack([as_operand(row) for row in data])
    return real_array(data)


def as_weak_operand(data: Any) -> Value:
    """Like ``as_operand``, but a Python number stays one, so that it cannot widen a float32."""
    return data if type(data) in (float, int, bool) else as_operand(data)


def as_floats(data: Any) -> Value:
    """Like ``as_operand``, but integers and flags become float64."""
    x = as_operand(data)
    return x if x.dtype.kind == "f" else x.astype(np.float64)


def with_dtype(a: Value, dtype: DTypeLike | None) -> Value:
    """Apply the ``dtype`` argument of a NumPy function."""
    return a if dtype is None else a.astype(dtype)
