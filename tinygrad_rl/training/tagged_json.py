"""Nested state as strict JSON, with its arrays set aside by name.

What JSON cannot say is written as an object with one key, a tag that starts with "$".
docs/checkpoints.md lists the tags. Released files depend on them, so a tag never changes meaning.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_rl.errors import ArgumentError

Arrays = dict[str, NDArray[Any]]

_RESERVED_NAMES = ("", "__metadata__")


def encode(state: Any) -> tuple[str, Arrays]:
    """Return JSON text, and the arrays that it refers to, little-endian and in row-major order.

    >>> encode({"betas": (0.9, 0.999), "net": {"w": np.zeros(2)}})[0]
    '{"betas":{"$tuple":[0.9,0.999]},"net":{"w":{"$array":"net/w"}}}'
    """
    arrays: Arrays = {}

    def visit(value: Any, path: str) -> Any:
        if isinstance(value, (np.ndarray, np.generic)) and is_storable(value):
            name = path[1:].encode(errors="replace").decode()
            while name in arrays or name in _RESERVED_NAMES:
                name += "'"
            # safetensors copies raw memory, so it would scramble a transposed or strided array.
            arrays[name] = np.asarray(value, value.dtype.newbyteorder("<"), order="C")
            return {"$array": name}
        if isinstance(value, float) and not math.isfinite(value):
            return {"$float": repr(value)}
        if value is None or isinstance(value, (bool, int, float, str)):
            return value
        if isinstance(value, (list, tuple)):
            items = [visit(item, f"{path}/{k}") for k, item in enumerate(value)]
            return items if isinstance(value, list) else {"$tuple": items}
        if isinstance(value, Mapping):
            if all(isinstance(key, str) and not key.startswith("$") for key in value):
                return {key: visit(item, f"{path}/{key}") for key, item in value.items()}
            return {"$dict": [[visit(k, path), visit(v, f"{path}/{k}")] for k, v in value.items()]}
        given = type(value).__name__ + (f" of {value.dtype}" if hasattr(value, "dtype") else "")
        raise ArgumentError(
            f"Cannot save {path[1:] or 'the state'}, a {given}. A checkpoint holds real NumPy "
            "arrays, numbers, text and None, in dicts, lists and tuples."
        )

    return json.dumps(visit(state, ""), separators=(",", ":")), arrays


def is_storable(value: NDArray[Any] | np.generic) -> bool:
    """Tell whether safetensors holds this array as it is."""
    return value.dtype.kind in "fiub" and value.itemsize <= 8 and not hasattr(value, "mask")


def decode(text: str, arrays: Arrays) -> Any:
    """Undo ``encode``. An array of shape () comes back as a NumPy scalar."""

    def untag(entry: dict[str, Any]) -> Any:
        match entry:
            case {"$array": name}:
                return arrays[name] if arrays[name].ndim else arrays[name][()]
            case {"$float": number}:
                return float(number)
            case {"$tuple": items}:
                return tuple(items)
            case {"$dict": pairs}:
                return dict(pairs)
        return entry

    return json.loads(text, object_hook=untag)
