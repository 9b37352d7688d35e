"""What the judge needs of a function: its values near a point, and a gradient to doubt."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tinygrad_rl.operation import Value

Array: TypeAlias = NDArray[np.float64]


class Variable(NamedTuple):
    """An array to differentiate by."""

    label: str
    value: Value


class FlatFunction(ABC):
    """A function of several arrays, seen as a function of one float64 vector."""

    #: The result at ``point``.
    value: Array
    #: About how many array elements one call computes.
    cost: float = 1

    def __init__(self, variables: Sequence[Variable]) -> None:
        self.variables = variables
        self.point = joined([x.value for x in variables])
        self.starts = [0, *itertools.accumulate(x.value.size for x in variables)]

    @abstractmethod
    def forward(self, point: Array) -> Value:
        """Return the result at another point."""

    @abstractmethod
    def backward(self, seed: Array) -> tuple[Array, float]:
        """Return the claimed gradient of Σ seed·f, and how far rounding may move that sum."""

    def split(self, point: Array) -> list[Value]:
        """Return the value of each variable."""
        bounds = zip(self.variables, itertools.pairwise(self.starts), strict=True)
        return [point[start:end].reshape(x.value.shape)[()] for x, (start, end) in bounds]

    def locate(self, position: int) -> tuple[int, str]:
        """Return the variable that a position of the vector lies in, and that element's name."""
        k = int(np.searchsorted(self.starts, position, side="right")) - 1
        label, value = self.variables[k]
        return k, element_name(label, value.shape, position - self.starts[k])


def joined(values: Sequence[Value]) -> Array:
    """Return the elements of several arrays as one float64 vector."""
    return np.concatenate([np.ravel(value) for value in values], dtype=np.float64)


def element_name(label: str, shape: tuple[int, ...], position: int) -> str:
    """Return an element of a flattened array as a user would index it: x[1, 2]."""
    index = ", ".join(map(str, np.unravel_index(position, shape))) if shape else ""
    return f"{label}[{index}]" if index else label


def length(values: Value) -> float:
    """Return the Euclidean length of the finite values, with no overflow."""
    if not isinstance(values, np.ndarray):
        return abs(float(values)) if math.isfinite(values) else 0.0
    if 1e-30 < (square := float(np.vdot(values, values))) < 1e30:
        return math.sqrt(square)
    sizes = np.abs(values[np.isfinite(values)])
    peak = sizes.max(initial=0)
    return float(peak * np.linalg.norm(sizes / peak)) if peak else 0.0
