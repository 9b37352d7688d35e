"""A call's arguments as the program takes them: plain arrays, and for ``scan`` their rows."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from tinygrad_rl import trees
from tinygrad_rl.compiler.tracing.leaves import is_array, is_input, is_leaf
from tinygrad_rl.compiler.tracing.program import NUMBERS
from tinygrad_rl.compiler.tracing.trace import Call
from tinygrad_rl.core import Tensor, as_tensor
from tinygrad_rl.errors import DTypeError, ShapeError
from tinygrad_rl.ops.operands import as_operand, real_array

#: The Python integers that a program can take.
INT64_RANGE = range(-(2**63), 2**63)


def checked(leaf: Any) -> Any:
    """Refuse an array that the program could not treat as eager code does."""
    if not isinstance(leaf, np.ndarray):
        return leaf
    if type(leaf) not in (np.ndarray, np.memmap):
        raise DTypeError(
            f"jit takes plain arrays, and got a {type(leaf).__name__}, whose operations differ. "
            "Pass np.asarray(x), or x.filled(value) for a masked array."
        )
    return real_array(leaf) if leaf.dtype.kind == "c" else np.asarray(leaf)


class _Numbers(np.ndarray[Any, Any]):
    """A list of Python numbers. Each row is one again, so that it cannot widen a float32."""


def as_rows(argument: Any) -> Any:
    """Return an argument of ``scan``, with a list or a range as an array."""
    if not isinstance(argument, (list, range)):
        return trees.map_leaves(checked, argument, is_leaf)
    rows = as_operand(argument)
    return rows.view(_Numbers) if len(argument) and type(argument[0]) in NUMBERS else rows


def shapes_of(value: Any) -> Hashable:
    """Return a key for the shapes of the arrays in some arguments. Eager calls pay for it."""
    if isinstance(value, (np.ndarray, Tensor)):
        return tuple(value.shape)
    if type(value) is tuple or type(value) is list:
        return tuple([shapes_of(item) for item in value])
    members = None if type(value) in NUMBERS else trees.children(value, is_leaf)
    return shapes_of(list(members.values())) if members else ()


def _has_rows(leaf: Any) -> bool:
    return is_array(leaf) and leaf.ndim > 0


def count_rows(given: list[Any]) -> int:
    """Return the length that all the arrays share."""
    lengths = [len(leaf) for leaf in given if _has_rows(leaf)]
    if len(set(lengths)) != 1:
        raise ShapeError(
            "scan needs arrays with one row for each call, so with the same length, and got "
            + (f"lengths {lengths}." if lengths else "no array. To repeat a step, pass range(n).")
        )
    return lengths[0]


def one_row(call: Call, row: int) -> Call:
    """Return the arguments of one call. With no rows, zeros show what shape the results have."""

    def pick(leaf: Any) -> Any:
        if not _has_rows(leaf):
            return leaf
        value = leaf[row] if len(leaf) else np.zeros(leaf.shape[1:], leaf.dtype)[()]
        if isinstance(leaf, _Numbers):
            return value.item()
        return as_tensor(value) if isinstance(leaf, Tensor) else value

    return trees.map_leaves(pick, call, is_leaf)  # type: ignore[no-any-return]


def every_row(leaf: Any, count: int) -> Any:
    """Return an input as an array of rows. A number is repeated."""
    array = np.asarray(leaf._array if isinstance(leaf, Tensor) else leaf)
    return array if array.ndim else np.broadcast_to(array, (count,))


def stacked(results: list[Any]) -> Any:
    """Return the results of eager calls as ``scan`` gives them."""
    if not results:
        return None
    columns = zip(*[trees.flatten(x, is_leaf) for x in results], strict=True)

    def stack(leaf: Any) -> Any:
        column = next(columns)
        return np.stack(column) if is_array(leaf) or is_input(leaf) else leaf

    return trees.map_leaves(stack, results[0], is_leaf)
