"""An example's loss that depends on the other examples, as through a max with no axis."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tinygrad_rl.checking.rerun import replay
from tinygrad_rl.core import Tensor
from tinygrad_rl.core.graph import nodes_of, sources_of
from tinygrad_rl.diagnosis.anatomy import Anatomy, errors_in, op_name
from tinygrad_rl.diagnosis.findings import Finding
from tinygrad_rl.operation import Value

_LINEAR = ("add", "subtract", "negative", "cast", "identity", "stop_gradient", "where")
#: Runs the function again with one step's value edited, and returns the loss.
Rerun = Callable[[Tensor, Callable[[Value], Value]], Tensor]


def _reduced_axes(node: Tensor) -> set[int]:
    """Return the axes of a table that an operation combines elements along."""
    if node.op is None or not (node.op.kind == "reduction" or node.op.name == "sum"):
        return set()
    axis = node.params.get("axis", node.params.get("axes"))
    return {0, 1} if axis is None else {int(k) % 2 for k in np.atleast_1d(axis)}


def _reductions_of(table: Tensor, anatomy: Anatomy) -> Iterator[tuple[Tensor, set[int]]]:
    """Yield each user of a table with the axes that it reduces, and any max of all in two steps."""
    for node in anatomy.users[table]:
        yield node, _reduced_axes(node)
        for user in anatomy.users[node] if op_name(node) in ("max", "reshape", "transpose") else ():
            if op_name(user) == "max" and user.size == 1:
                yield user, {0, 1}


def _returns_to_examples(node: Tensor, count: int, anatomy: Anatomy) -> bool:
    """Tell whether a value enters each example's term, other than by being added to the loss."""
    waiting, seen = [node], {node}
    while waiting:
        source = waiting.pop()
        for user in anatomy.users[source]:
            assert user.op is not None
            others = [x for x in user.inputs if x is not source]
            scales = user.op.name in ("multiply", "divide") and [*map(np.size, others)] == [1]
            is_linear = scales or user.op.name in _LINEAR or user.op.kind == "move"
            if not is_linear and any(count in x.shape for x in sources_of(user)):
                return True
            if user not in seen:
                seen.add(user)
                waiting.append(user)
    return False


def _matters(node: Tensor, anatomy: Anatomy) -> bool:
    """Tell whether the loss changes with a value. The shift in softmax(z − z.max()) cancels."""
    root = anatomy.nodes[-1]
    same = [x for x in anatomy.users[node.inputs[0]] if (x.op, x.shape) == (node.op, node.shape)]
    moved = replay(anatomy.nodes, {x: x.data * 1.25 + 0.25 for x in same}).get(root, root.data)
    return not np.allclose(moved, root.data, 1e-4, 1e-6)


def mixed_examples(anatomy: Anatomy) -> Iterator[Finding]:
    """Report the first reduction of a table of outputs that runs across its examples.

    A mean of each column, or of one number an example, is a statistic of the batch, and meant.
    """
    for table, axis in anatomy.example_axes.items():
        for node, axes in _reductions_of(table, anatomy):
            name = op_name(node)
            is_statistic = name in ("sum", "center", "sum_of_squares", "norm")
            if axis not in axes or (is_statistic and len(axes) == 1 and op_name(table) != "exp"):
                continue
            count = table.shape[axis]
            if "softmax" in name or (
                _returns_to_examples(node, count, anatomy) and _matters(node, anatomy)
            ):
                over = "all axes" if len(axes) == 2 else f"axis {axis}"
                name = "A sum or mean" if name in ("sum", "center") else name
                yield Finding(
                    "mixing",
                    f"{name} runs over {over} of shape {table.shape}, so each example's loss "
                    f"depends on the other {count - 1}. Give it axis={1 - axis}.",
                    node,
                )
                return


def one_target_for_all(anatomy: Anatomy) -> Iterator[Finding]:
    """Where a target's steps were not recorded, look for a number that most examples share.

    A reward is a short decimal, and a network gives different states different values.
    """
    for node, prediction, target in errors_in(anatomy.nodes):
        count = target.size
        if count < 8 or target.shape not in ((count,), (count, 1)) or not target.stopped:
            continue
        value, sharers = commonest(target.data)
        are_different = 4 * len(np.unique(prediction.data[sharers])) > 3 * sharers.sum()
        if are_different and 2 * sharers.sum() > count and not is_short_decimal(value):
            yield Finding(
                "mixing",
                f"{sharers.sum()} of {count} different examples have the very same target, "
                f"{value:.6g}. One next value stands for all: does a max or a mean lack axis=1, "
                "or is there a [0] after it, as in PyTorch? Here max returns the values alone.",
                node,
            )
            return


def is_short_decimal(values: Value) -> Value:
    """Mark the numbers of up to four digits, as far as float32 can tell."""
    values = np.asarray(values, float)
    digits = values / 10 ** (np.floor(np.log10(abs(values) + (values == 0))) - 3)
    return abs(digits - digits.round()) <= 2e-7 * abs(digits)


def commonest(values: Value) -> tuple[float, Value]:
    """Return the value that occurs most often, and where it does."""
    distinct, counts = np.unique(values, return_counts=True)
    return float(distinct[counts.argmax()]), values == distinct[counts.argmax()]


def mixed_outside_the_graph(
    root: Tensor, steps: Sequence[Tensor], rerun: Rerun
) -> Iterator[Finding]:
    """Look for a max over the whole batch in NumPy, on outputs that were read as ``.data``.

    Its mark is that raising one example's outputs moves the others' terms, and lowering does not.
    """
    nodes = nodes_of(root)
    reached, everything = set(nodes), {*steps, *(x for s in steps for x in sources_of(s))}
    anatomy = Anatomy(sorted(everything, key=lambda node: node.order))
    for table, axis in anatomy.example_axes.items():
        if table in reached or anatomy.weight_position(table) is None:
            continue
        count = table.shape[axis]
        row = int(table.data.max(1 - axis).argmin())
        push = np.expand_dims(np.arange(count) == row, 1 - axis) * (10 * abs(table.data).max() + 10)
        raised, lowered = (
            _moved_terms(nodes, rerun(table, lambda x, by=by: (x + by).astype(x.dtype)), count, row)  # type: ignore[misc]
            for by in (push, -push)
        )
        if raised is not None and lowered is None:
            yield Finding(
                "mixing",
                f"A max runs over all axes of the outputs of shape {table.shape} that were read as "
                f".data, so each example's loss depends on the other {count - 1}. Give it "
                f"axis={1 - axis}.",
                raised,
            )
            return


def _moved_terms(nodes: Sequence[Tensor], again: Tensor, count: int, row: int) -> Tensor | None:
    """Return the first value for each example that differs in a second run, apart from one row."""
    for old, new in zip(nodes, nodes_of(again), strict=False):
        is_term = old.size == count and old.shape == new.shape
        if is_term and np.delete(np.ravel(old.data != new.data), row).any():
            return old
    return None
