"""Which parts of a step's arguments and results are data, and which are part of the program."""

import dataclasses
from typing import Any

import numpy as np

from tinygrad_rl.core import Parameter, Tensor
from tinygrad_rl.operation import Operand


def is_array(value: Any) -> bool:
    """Tell whether a value is data with a shape. A Parameter is state, and not data."""
    return isinstance(value, (np.ndarray, Operand)) and not isinstance(value, Parameter)


def is_input(value: Any) -> bool:
    """Tell whether an argument is an input of the program, and not a fixed part of it."""
    if isinstance(value, (np.ndarray, np.generic)):
        return value.dtype.kind in "fiub"
    if isinstance(value, Tensor):
        return not isinstance(value, Parameter)
    return type(value) in (float, int, bool)


def is_leaf(value: Any) -> bool:
    """Stop ``trees`` at None, and at a dataclass with no array: a configuration, not a batch."""
    if dataclasses.is_dataclass(type(value)):
        return not any(is_array(getattr(value, x.name)) for x in dataclasses.fields(value))
    return value is None
