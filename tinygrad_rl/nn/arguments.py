"""Checks on what layers and losses are given."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_rl.arguments import whole
from tinygrad_rl.core import Tensor, as_tensor
from tinygrad_rl.errors import ArgumentError, DTypeError
from tinygrad_rl.operation import Operand, Value

#: A seed, a generator to draw from, or None for fresh randomness.
Rng: TypeAlias = np.random.Generator | int | None
#: One length for both the height and the width, or one for each.
Pair: TypeAlias = int | tuple[int, int]


def axis(name: str, value: Any) -> int:
    """Return the number of an axis, which counts from the back if it is negative."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ArgumentError(f"{name} must be the number of an axis, and got {value!r:.60}.")
    return int(value)


def pair(name: str, value: Any, least: int = 1) -> tuple[int, int]:
    """Return a setting for the height and for the width."""
    both = tuple(value) if isinstance(value, (tuple, list)) else (value, value)
    if len(both) != 2:
        raise ArgumentError(f"{name} must be one number or (height, width), and got {value!r}.")
    return whole(name, both[0], least), whole(name, both[1], least)


def weight_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """Return the dtype of a layer's Parameters."""
    try:
        if (result := np.dtype(dtype)) in (np.float32, np.float64):
            return result
    except TypeError:
        pass  # not a NumPy dtype at all, such as torch.float32
    raise DTypeError(f"A layer's dtype must be np.float32 or np.float64, and got {dtype!r}.")


def generator(rng: Rng) -> np.random.Generator:
    """Return the generator that an ``rng`` argument stands for."""
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError):
        raise ArgumentError(
            f"rng must be a seed of 0 or more, a np.random.Generator or None, and got {rng!r}."
        ) from None


def floats(x: Any) -> Tensor:
    """Return an input as a Tensor of floats."""
    tensor = as_tensor(x)
    return tensor if tensor._array.dtype.kind == "f" else tensor.astype(np.float64)


def require(valid: Value, values: Value, rule: str, advice: str = "") -> None:
    """Refuse values unless all are valid. Under ``jit``, every compiled call makes the check."""
    if isinstance(valid, Operand):
        valid._require(ArgumentError(f"{rule}. {advice}".rstrip()))  # type: ignore[attr-defined]
    elif np.count_nonzero(valid) < valid.size:
        raise ArgumentError(f"{rule}, and got {np.extract(~valid, values)[0]}. {advice}".rstrip())


def positions(values: Value, count: int, what: str) -> Value:
    """Return whole numbers from 0 to count − 1 as an index. NumPy would wrap a negative one."""
    valid = (values >= 0) & (values < count)
    if values.dtype.kind == "f":
        valid = valid & (values == np.floor(values))
    require(valid, values, f"{what} must be whole numbers from 0 to {count - 1}")
    return values.astype(np.intp, copy=False)


def advise_on_missing(module: str, instead: Mapping[str, str]) -> Callable[[str], object]:
    """Return a module's ``__getattr__``, which says what to write for a name of PyTorch's."""

    def refuse(name: str) -> object:
        advice = f" Use {instead[name]}." if name in instead else ""
        raise AttributeError(f"module {module!r} has no attribute {name!r}.{advice}")

    return refuse
