"""Plain data, packed so that it comes back from a checkpoint with exactly its types.

In the packed form every tuple is a tag followed by its contents. docs/checkpoints.md lists them.
"""

from collections import deque
from typing import Any

import numpy as np

from tinygrad_rl.core import Parameter, Tensor
from tinygrad_rl.state.contents import SCALARS
from tinygrad_rl.training.tagged_json import is_storable

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}


class NotPlainError(Exception):
    """The value is, or holds, something that only code can build."""


def pack(value: Any) -> Any:
    """Return numbers, text, arrays, constant Tensors and containers of them as a file holds them.

    >>> pack({0: (2, 2)})
    ('dict', [[0, ('tuple', [2, 2])]])
    """
    kind = type(value)
    if kind in SCALARS:
        return value
    if kind is list:
        return [pack(item) for item in value]
    if kind is dict:
        return "dict", [[pack(key), pack(item)] for key, item in value.items()]
    if kind in _COLLECTIONS.values():
        return kind.__name__, pack(list(value) if kind is tuple else sorted(value, key=repr))
    if kind is deque:
        return "deque", [pack(item) for item in value], value.maxlen
    if kind is bytes:
        return "hex", value.hex()
    if kind is complex:
        return "complex", value.real, value.imag
    if kind is range or kind is slice:
        return kind.__name__, pack([value.start, value.stop, value.step])
    if isinstance(value, Tensor) and not isinstance(value, Parameter):
        return "tensor", value.data, value.requires_grad and value.op is None
    if isinstance(value, np.ma.MaskedArray):
        return "masked", pack(value.data), pack(np.ma.getmaskarray(value))
    if isinstance(value, np.generic) and value.dtype.kind not in "OV":
        return "scalar", pack(np.asarray(value))
    if kind in (np.ndarray, np.memmap) and is_storable(value):
        return "array", value
    if kind is np.ndarray and value.dtype.kind not in "OV":
        return "bytes", np.frombuffer(value.tobytes(), np.uint8), value.dtype.str, list(value.shape)
    raise NotPlainError


def is_plain(value: Any) -> bool:
    """Tell whether ``pack`` takes a value."""
    try:
        pack(value)
    except NotPlainError:
        return False
    return True


def unpack(packed: Any) -> Any:
    """Undo ``pack``."""
    match packed:
        case tuple(("dict", pairs)):
            return {unpack(key): unpack(item) for key, item in pairs}
        case tuple(("tuple" | "set" | "frozenset" as kind, items)):
            return _COLLECTIONS[kind](unpack(items))
        case tuple(("deque", items, limit)):
            return deque(unpack(items), limit)
        case tuple(("hex", digits)):
            return bytes.fromhex(digits)
        case tuple(("complex", real, imaginary)):
            return complex(real, imaginary)
        case tuple(("range" | "slice" as kind, limits)):
            return (range if kind == "range" else slice)(*unpack(limits))
        case tuple(("tensor", array, requires_grad)):
            return Tensor(array, requires_grad, dtype=array.dtype)
        case tuple(("masked", array, mask)):
            return np.ma.MaskedArray(unpack(array), unpack(mask))
        case tuple(("scalar", array)):
            return unpack(array)[()]
        case tuple(("array", array)):
            return np.array(array)
        case tuple(("bytes", raw, dtype, shape)):
            return raw.view(dtype).reshape(shape).copy()
        case list():
            return [unpack(item) for item in packed]
    return packed


def same(first: Any, second: Any) -> bool:
    """Tell whether two values are equal all through. NaN equals NaN, and no tuple equals a list."""
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return same(first.data, second.data)
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        first, second = np.asanyarray(first), np.asanyarray(second)
        alike = first.shape == second.shape and first.dtype == second.dtype
        masks = (np.ma.getmask(array).tobytes() for array in (first, second))
        return alike and first.tobytes() == second.tobytes() and len(set(masks)) == 1
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same(v, second[k]) for k, v in first.items())
    if isinstance(first, (list, tuple, deque)) and type(first) is type(second):
        return len(first) == len(second) and all(map(same, first, second))
    containers = (list, tuple, deque, dict, Tensor)
    if isinstance(first, containers) or isinstance(second, containers):
        return False
    return bool(first == second or (first != first and second != second))
