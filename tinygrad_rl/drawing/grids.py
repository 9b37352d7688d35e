"""A tensor as a picture shows it: a grid of numbers if it is small, and else a heat map."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

#: A tensor is written out up to this many numbers, in this many rows and columns.
_MOST_NUMBERS, _MOST_ROWS, _MOST_COLUMNS = 36, 6, 6
#: The most cells down and across a heat map, and along each side of a lone image.
_DOWN, _ACROSS, _IMAGE = 10, 20, 28
_MOST_PLANES = 4


@dataclass(eq=False)
class Grid:
    """Matrices side by side. They are the last two axes of a tensor, and a vector is one row."""

    #: Of shape (planes, rows, columns). In a heat map, a cell may stand for a block of numbers.
    cells: NDArray[np.float64]
    #: The text of each cell, or None for a heat map.
    texts: Any = None
    #: Which cells are under the highlighter pen: where a kernel lies, or the highlighted element.
    marked: Any = None
    #: What is left out: "4 of 32 matrices".
    remark: str = ""
    #: Whether some cell stands for several numbers.
    pooled: bool = False


def is_written_out(shape: tuple[int, ...]) -> bool:
    """Tell whether the grid of a tensor gives every number."""
    planes, rows, columns = _in_planes(shape)
    fits = rows <= _MOST_ROWS and planes * columns <= _MOST_COLUMNS + 2 * (rows * planes == 1)
    return fits and math.prod(shape) <= _MOST_NUMBERS


def grid_of(array: Any, number: Callable[[float], str], marked: Any = None) -> Grid:
    """Return the grid of an array that is not empty. ``marked`` is a mask of its shape.

    >>> grid_of(np.eye(2), "{:g}".format).texts.tolist()
    [[['1', '0'], ['0', '1']]]
    >>> grid_of(np.ones((256, 784)), str).cells.shape
    (1, 10, 20)
    """
    shape = _in_planes(np.shape(array))
    cells = np.reshape(array, shape)
    marked = np.zeros((1, 1, 1), bool) if marked is None else np.reshape(marked, shape)
    if is_written_out(np.shape(array)):
        cells = cells.astype(float)
        texts = np.array([number(x) for x in cells.ravel().tolist()], object).reshape(shape)
        return Grid(cells, texts, np.broadcast_to(marked, shape))
    planes = min(shape[0], _MOST_PLANES, max(1, _ACROSS // min(shape[2], _ACROSS // 2)))
    down, across = _DOWN, _ACROSS // planes
    if np.ndim(array) > 2 and min(shape[1:]) > _DOWN:  # too coarse an image shows nothing
        planes, down, across = 1, _IMAGE, _IMAGE
    marks = np.broadcast_to(marked, shape)[:planes]
    cells, marks = (_pooled(x, down, across) for x in (cells[:planes], marks))
    remark = f"first {planes} of {shape[0]:,}" if planes < shape[0] else ""
    return Grid(cells, None, marks > 0, remark, cells.shape[1:] != shape[1:])


def _in_planes(shape: tuple[int, ...]) -> tuple[int, int, int]:
    *leading, rows, columns = 1, 1, *shape
    return math.prod(leading), rows, columns


def _pooled(planes: Any, down: int, across: int) -> NDArray[np.float64]:
    """Keep of each block the number that is largest in size, so that no NaN or outlier hides."""
    high = low = planes
    for axis, most in ((1, down), (2, across)):
        length = planes.shape[axis]
        starts = np.arange(min(length, most)) * length // min(length, most)
        high, low = np.maximum.reduceat(high, starts, axis), np.minimum.reduceat(low, starts, axis)
    high, low = high.astype(float), low.astype(float)
    return np.asarray(np.where(-low > high, low, high), float)
