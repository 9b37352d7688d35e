"""Values nested in tuples, lists, dicts and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tinygrad_rl.core import Parameter, Tensor
from tinygrad_rl.operation import Operand


def is_array(value: Any) -> bool:
    """Tell whether a value is data with a shape. A Parameter is state, and not data."""
    return isinstance(value, (np.ndarray, Operand)) and not isinstance(value, Parameter)


def members_of(value: Any) -> dict[Any, Any] | None:
    """Return what a container holds, by key, or None for a leaf.

    A dataclass is a container if it holds an array, as a batch does and a configuration does not.
    """
    kind = type(value)
    if kind is np.ndarray:
        return None
    if kind is tuple or kind is list or (isinstance(value, tuple) and hasattr(kind, "_make")):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return value
    if dataclasses.is_dataclass(kind) and not callable(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
        if any(map(is_array, fields.values())):
            return fields
    return None


def refilled(container: Any, items: Iterable[Any]) -> Any:
    """Return a container like the given one, with other items."""
    if isinstance(container, (tuple, list)):
        return getattr(container, "_make", type(container))(items)
    result = copy.copy(container)
    if isinstance(container, dict):
        for key, item in zip(container, items, strict=True):
            result[key] = item
    else:
        for field, item in zip(dataclasses.fields(container), items, strict=True):
            object.__setattr__(result, field.name, item)
    return result


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Return the same nesting, with a function applied to each leaf."""
    members = members_of(value)
    if members is None:
        return function(value)
    return refilled(value, [mapped(function, item) for item in members.values()])


def leaves(value: Any) -> list[Any]:
    """Return the leaves, in the order in which ``mapped`` visits them."""
    members = members_of(value)
    if members is None:
        return [value]
    return [leaf for item in members.values() for leaf in leaves(item)]


def is_input(value: Any) -> bool:
    """Tell whether an argument is an input of the program, and not a fixed part of it."""
    if isinstance(value, (np.ndarray, np.generic)):
        return value.dtype.kind in "fiub"
    if isinstance(value, Tensor):
        return not isinstance(value, Parameter)
    return type(value) in (float, int, bool)
