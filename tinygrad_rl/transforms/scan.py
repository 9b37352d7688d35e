"""``scan``: a loop with a carry. Eagerly it is a ``for`` loop, and under ``jit`` it stays one."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Protocol, TypeAlias

import numpy as np

from tinygrad_rl import arguments, trees
from tinygrad_rl.core.parameter import Parameter
from tinygrad_rl.core.threads import mode_variable
from tinygrad_rl.errors import ArgumentError, DTypeError, ShapeError
from tinygrad_rl.operation import Operand, Value
from tinygrad_rl.ops.operands import PYTHON_NUMBERS, as_operand

StepFunction: TypeAlias = Callable[[Any, Any], tuple[Any, Any]]


class LoopTracer(Protocol):
    """What ``jit`` does for a scan."""

    def lifted(self, array: Any) -> Value:
        """Return a plain array as a tracer, into which others can be written."""

    def loop(
        self, step: StepFunction, carry: Any, xs: Any, length: int, reverse: bool, is_last_try: bool
    ) -> tuple[Any, Any] | None:
        """Record a loop, and return its results. None: the first step is not like the others."""


_TRACER: ContextVar[LoopTracer | None] = mode_variable("loop_tracer", None)
#: Up to this many steps may stand before a compiled loop. After them, all are unrolled.
_MOST_PEELED = 2


@contextlib.contextmanager
def loops_traced_by(tracer: LoopTracer | None) -> Iterator[None]:
    """Offer each scan in this context to a tracer."""
    token = _TRACER.set(tracer)
    try:
        yield
    finally:
        _TRACER.reset(token)


def scan(
    f: StepFunction, carry: Any, xs: Any = None, *, length: int | None = None, reverse: bool = False
) -> tuple[Any, Any]:
    """Run ``carry, y = f(carry, x)`` for each row x of xs. Return the last carry and the ys.

    The carry, xs and y may be pytrees, and the ys are stacked along a new first axis. With no xs,
    give a ``length``. ``reverse`` starts from the last row, and each y stays beside its x.

    >>> total, sums = scan(lambda total, x: (total + x, total + x), 0.0, np.array([1.0, 2.0, 3.0]))
    >>> print(total, sums)
    6.0 [1. 3. 6.]
    """
    if not callable(f):
        raise ArgumentError(f"scan needs a function f(carry, x), and got {f!r:.60}.")
    xs = trees.map_leaves(as_operand, xs, _is_row_of_numbers)
    steps = range(_count_steps(xs, length))[:: -1 if arguments.flag("reverse", reverse) else 1]

    layout = trees.map_leaves(lambda _: ..., carry)
    paths = [path for path, _ in trees.leaves_with_paths(layout)]

    def step(carry: Any, x: Any) -> tuple[Any, Any]:
        given, result = trees.flatten(carry), f(carry, x)
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise ArgumentError(
                f"The function of a scan must return (carry, y), and returned {result!r:.60}. "
                "With nothing to collect, return (carry, None)."
            )
        following = map(_next_leaf, paths, given, _leaves_like(layout, result[0], "carry"))
        return trees.unflatten(layout, following), trees.map_leaves(_snapshot, result[1])

    tracer, ys, looped = _TRACER.get(), [], list[Any]()
    carry = trees.map_leaves(_editable, carry)
    if tracer:
        carry = trees.map_leaves(lambda x: tracer.lifted(x) if _is_array(x) else x, carry)
    for done, t in enumerate(steps):
        if tracer and done <= _MOST_PEELED and (left := len(steps) - done) > 1:
            part = operator.itemgetter(slice(left) if reverse else slice(done, None))
            rest = trees.map_leaves(part, xs) if done else xs
            if result := tracer.loop(step, carry, rest, left, bool(reverse), done == _MOST_PEELED):
                carry, *looped = result
                break
        carry, y = step(carry, trees.map_leaves(operator.itemgetter(t), xs))
        ys.append(y)
    return carry, _joined(ys, looped, steps.step) if ys else looped[0]


def _is_row_of_numbers(value: Any) -> bool:
    return type(value) is list and bool(value) and all(map(np.isscalar, trees.flatten(value)))


def _place(root: str, path: trees.KeyPath) -> str:
    return root + "".join(f"[{key!r}]" for key in path)


def _count_steps(xs: Any, length: int | None) -> int:
    lengths = {} if length is None else {"length": arguments.whole("length", length)}
    for path, rows in trees.leaves_with_paths(xs):
        if not rows.ndim or not len(rows):
            raise ShapeError(
                f"scan needs one row or more in {_place('xs', path)}, and got shape {rows.shape}. "
                "Let f close over what is the same at every step."
            )
        lengths[_place("xs", path)] = len(rows)
    if not lengths:
        raise ArgumentError("scan has no xs to count its steps by. Give it length=.")
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{count} for {name}" for name, count in lengths.items())
        raise ShapeError(f"scan needs one number of steps, along the first axis, and got {listed}.")
    return next(iter(lengths.values()))


def _is_array(leaf: Any) -> bool:
    """Tell what can be edited in place: an array, or a tracer of one."""
    return isinstance(getattr(leaf, "sample", leaf), np.ndarray) and is_numeric(leaf)


def _editable(leaf: Any) -> Any:
    """Give the carry arrays of its own, so that ``carry += x`` changes nothing else."""
    return leaf.copy() if _is_array(leaf) else leaf


def _snapshot(y: Any) -> Value:
    """Return a value that later steps cannot change."""
    if not is_numeric(y):
        raise DTypeError(f"scan stacks numbers and arrays, and got {y!r:.60} in y.")
    return +y if isinstance(y, Parameter) else _editable(y)


def is_numeric(leaf: Any) -> bool:
    """Tell a number, an array or a Tensor from any other object."""
    if isinstance(leaf, (np.ndarray, np.generic)):
        return leaf.dtype.kind in "fiub"
    return type(leaf) in PYTHON_NUMBERS or isinstance(leaf, Operand)


def _number(value: Value) -> Any:
    """Return the Python number that a value is, or that a tracer stands for, or else None."""
    value = getattr(value, "sample", value)
    return value if type(value) in PYTHON_NUMBERS else None


def _is_python_number(value: Value) -> bool:
    return _number(value) is not None


def _leaves_like(first: Any, later: Any, what: str) -> list[Any]:
    """Return the leaves of a later step's pytree, in the order of an earlier one's."""
    try:
        leaves = trees.flatten_like(first, later)
        if not any(trees.children(leaf) is not None for leaf in leaves):
            return leaves
    except ArgumentError:
        pass
    old, new = (trees.map_leaves(lambda _: ..., tree) for tree in (first, later))
    raise ArgumentError(
        f"The {what} of a scan must be nested in the same way at every step, and went from "
        f"{old!r:.120} to {new!r:.120}.".replace("Ellipsis", "_")
    )


def _next_leaf(path: trees.KeyPath, old: Any, new: Any) -> Any:
    """Return a leaf of the next carry, unless its shape or its dtype has changed."""
    if new is old or not (is_numeric(old) and is_numeric(new)):
        return new
    if (shape := getattr(old, "shape", ())) != getattr(new, "shape", ()):
        raise ShapeError(
            f"scan gave its function a {_place('carry', path)} of shape {shape}, and got back "
            f"shape {np.shape(new)}. Start from the shape that it will have, as with np.zeros."
        )
    differs = getattr(old, "dtype", "") is not getattr(new, "dtype", "")
    if differs and not (_is_python_number(old) or _is_python_number(new) or old.dtype == new.dtype):
        raise DTypeError(
            f"scan gave its function a {_place('carry', path)} of {old.dtype}, and got back "
            f"{new.dtype}. Start from {new.dtype}, or return it with .astype(np.{old.dtype})."
        )
    return _editable(new)


def _joined(ys: list[Any], looped: list[Any], direction: int) -> Any:
    """Stack the ys of single steps, with those of the compiled loop that followed them, if any."""
    columns = zip(*[_leaves_like(ys[0], y, "y") for y in ys + looped], strict=True)
    stacks = []
    for (path, _), column in zip(trees.leaves_with_paths(ys[0]), columns, strict=True):
        rows, rest = column[: len(ys)], column[len(ys) :]
        shapes = {getattr(row, "shape", ()) for row in rows} | {x.shape[1:] for x in rest}
        if len(shapes) > 1:
            raise ShapeError(
                f"scan cannot stack a {_place('y', path)} whose shape changes: {sorted(shapes)}."
            )
        # As in arithmetic, a Python number takes the precision of the arrays beside it.
        dtype = np.result_type(*[_number(x) if _is_python_number(x) else x.dtype for x in column])
        rows = tuple([as_operand(x).astype(dtype) if _is_python_number(x) else x for x in rows])
        stack = np.stack(rows[::direction])
        stacks.append(np.concatenate([stack, *rest][::direction]) if rest else stack)
    return trees.unflatten(ys[0], stacks)
