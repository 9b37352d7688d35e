"""``vmap``: write a function for one example, and run it on a batch at once."""

import functools
from collections.abc import Callable, Iterator
from numbers import Integral
from typing import Any

import numpy as np

from tinygrad_rl import trees
from tinygrad_rl.errors import ArgumentError, ShapeError
from tinygrad_rl.operation import Operand, Value
from tinygrad_rl.ops.operands import as_operand
from tinygrad_rl.transforms.batched import BatchLevel


def _with_axes(name: str, axes: Any, tree: Any, is_leaf: trees.IsLeaf) -> Iterator[tuple[Any, Any]]:
    """Yield each leaf with its axis. One axis, or None, may stand for a whole part of the tree."""
    if axes is None or (isinstance(axes, Integral) and not isinstance(axes, bool)):
        yield from ((leaf, axes) for leaf in trees.flatten(tree, is_leaf))
        return
    given, members = trees.children(axes), trees.children(tree, is_leaf)
    if given is None or members is None or given.keys() != members.keys():
        found = "one array" if members is None else f"{type(tree).__name__} with {list(members)}"
        raise ArgumentError(
            f"{name} needs an axis, None, or one of those for each part of the {found}, and got "
            f"{axes!r:.60}."
        )
    for key, member in members.items():
        yield from _with_axes(name, given[key], member, is_leaf)


def _moved(x: Value, axis: int, name: str, *, to_front: bool) -> Value:
    if not -x.ndim <= axis < x.ndim:
        raise ShapeError(
            f"vmap got {name}={axis} for a value of shape {x.shape}, which has no such axis. For "
            "an argument that all examples share, give None, as in in_axes=(None, 0)."
        )
    if axis % x.ndim == 0:
        return x
    return np.moveaxis(x, axis, 0) if to_front else np.moveaxis(x, 0, axis)


def _examples_in(x: Any, axis: int) -> Value:
    if callable(x):
        raise ArgumentError(
            f"vmap cannot map over a {type(x).__name__}. Give None as its axis, as in "
            "in_axes=(None, 0), or map nn.functional_call over nn.stack_parameters(networks)."
        )
    return _moved(as_operand(x), axis, "in_axes", to_front=True)


def _result(level: BatchLevel, y: Any, axis: int | None) -> Value:
    examples = level.examples(y if axis is None else as_operand(y))
    if axis is None and examples.is_batched:
        raise ArgumentError("out_axes is None for a result that differs between the examples.")
    return y if axis is None else examples


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """Return the function that does f for each example along an axis, and stacks the results.

    ``in_axes`` is the axis of every positional argument, or a tuple with one for each; None means
    that all examples share it, as they do keyword arguments. ``out_axes`` places the results' axis.

    >>> vmap(lambda x, w: x @ w, in_axes=(0, None))(np.eye(2), np.array([3.0, 4.0]))
    array([3., 4.])
    """
    if not callable(f):
        raise ArgumentError(f"vmap needs a function, and got {f!r:.60}.")

    @functools.wraps(f, assigned=("__name__",), updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        def is_leaf(x: Any) -> bool:
            return x is not args and trees.is_array_like(x)

        pairs = list(_with_axes("in_axes", in_axes, args, is_leaf))
        values = [x if axis is None else _examples_in(x, axis) for x, axis in pairs]
        sizes = [len(x) for x, (_, axis) in zip(values, pairs, strict=True) if axis is not None]
        if len(set(sizes)) != 1:
            raise ShapeError(
                f"vmap needs one number of examples, and the mapped axes have lengths {sizes}."
            )
        with BatchLevel(sizes[0]) as level:
            leaves = [
                x if axis is None else level.batch(x)
                for x, (_, axis) in zip(values, pairs, strict=True)
            ]
            returned = f(*trees.unflatten(args, leaves, is_leaf), **kwargs)
            pairs = list(_with_axes("out_axes", out_axes, returned, trees.is_one_result))
            results = [_result(level, y, axis) for y, axis in pairs]
        results = [
            y if axis is None else _own(y.each(level.size), axis, values)
            for y, (_, axis) in zip(results, pairs, strict=True)
        ]
        return trees.unflatten(returned, results, trees.is_one_result)

    return mapped


def _own(result: Value, axis: int, arguments: list[Any]) -> Value:
    """Return a result that the user may edit, as one that is stacked from a loop would be."""
    result = _moved(result, axis, "out_axes", to_front=False)
    if isinstance(result, Operand):
        return result
    arrays = [x for x in arguments if isinstance(x, np.ndarray)]
    is_shared = not result.flags.writeable or any(np.may_share_memory(result, x) for x in arrays)
    return result.copy() if is_shared else result
