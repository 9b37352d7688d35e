"""Checks on what any part may be given: counts, numbers, flags, seeds and positions."""

import math
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_rl.errors import ArgumentError, DTypeError
from tinygrad_rl.operation import Operand, Value

#: A seed, a generator to draw from, or None for fresh randomness.
Rng: TypeAlias = np.random.Generator | int | None
#: One length for both the height and the width, or one for each.
Pair: TypeAlias = int | tuple[int, int]


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _as_float(value: Any) -> float:
    """Return a number as a Python float, which cannot widen a float32. Anything else is NaN."""
    if type(value) is float:
        return value
    if getattr(value, "shape", None) == ():
        value = value.item()
    return float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan


def _refusal(name: str, expected: str, value: Any) -> ArgumentError:
    return ArgumentError(f"{name} must be {expected}, and got {value!r:.80}.")


def whole(name: str, value: Any, least: int = 1) -> int:
    """Return a size or a count as an int."""
    if not _is_whole(value) or value < least:
        raise _refusal(name, f"a whole number, {least} or more", value)
    return int(value)


def axis(name: str, value: Any) -> int:
    """Return the number of an axis, which counts from the back if it is negative."""
    if not _is_whole(value):
        raise _refusal(name, "the number of an axis", value)
    return int(value)


def finite(name: str, value: Any) -> float:
    """Return any finite number."""
    if not math.isfinite(result := _as_float(value)):
        raise _refusal(name, "a finite number", value)
    return result


def positive(name: str, value: Any) -> float:
    """Return a number above 0."""
    if (result := finite(name, value)) <= 0:
        raise _refusal(name, "above 0", value)
    return result


def fraction(name: str, value: Any) -> float:
    """Return a number from 0 to 1."""
    if not 0 <= (result := finite(name, value)) <= 1:
        raise _refusal(name, "from 0 to 1", value)
    return result


def number(name: str, value: Any, *, below: float = math.inf, zero: bool = True) -> float:
    """Return a number from 0 up to a limit."""
    if not (0 <= (result := _as_float(value)) < below and (zero or result != 0)):
        low = "0 or more" if zero else "above 0"
        high = "finite" if below == math.inf else f"below {below:g}"
        raise _refusal(name, f"a number that is {low} and {high}", value)
    return result


def flag(name: str, value: Any) -> bool:
    """Return True or False, and refuse what only happens to have a truth value."""
    if not isinstance(value, (bool, np.bool_)):
        raise _refusal(name, "True or False", value)
    return bool(value)


def pair(name: str, value: Any, least: int = 1) -> tuple[int, int]:
    """Return a setting for the height and for the width."""
    both = tuple(value) if isinstance(value, (tuple, list)) else (value, value)
    if len(both) != 2:
        raise _refusal(name, "one number or (height, width)", value)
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
        raise _refusal("rng", "a seed of 0 or more, a np.random.Generator or None", rng) from None


def require(valid: Value, values: Value, rule: str, advice: str = "") -> None:
    """Refuse values unless all are valid. Under ``jit``, every compiled call makes the check."""
    if isinstance(valid, Operand):
        valid._require(ArgumentError(f"{rule}. {advice}".rstrip()))
    elif np.count_nonzero(valid) < valid.size:
        raise ArgumentError(f"{rule}, and got {np.extract(~valid, values)[0]}. {advice}".rstrip())


def positions(values: Value, count: int, what: str) -> Value:
    """Return whole numbers from 0 to count − 1 as an index. NumPy would wrap a negative one."""
    valid = (values >= 0) & (values < count)
    if values.dtype.kind == "f":
        valid = valid & (values == np.floor(values))
    require(valid, values, f"{what} must be whole numbers from 0 to {count - 1}")
    return values.astype(np.intp, copy=False)


def check_keys(owner: object, state: Any, expected: Iterable[str]) -> None:
    """Refuse a state that does not have just the entries that its owner would save."""
    if not isinstance(state, Mapping):
        raise ArgumentError(f"Expected what state_dict() returns, and got {type(state).__name__}.")
    keys = set(expected)
    if keys != state.keys():
        raise ArgumentError(
            f"The state does not fit this {type(owner).__name__}. Missing: "
            f"{sorted(keys - state.keys())}. Unexpected: {sorted(state.keys() - keys, key=str)}."
        )
