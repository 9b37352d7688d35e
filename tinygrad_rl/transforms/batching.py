"""How each primitive is done for a whole batch at once.

A batching rule gets each operand's value, with the batch axis in front if it has one, and returns
the result with the batch axis in front. It is made of ordinary operations, so its values may be
arrays, Tensors, tracers or batched themselves, and no derivative is written a second time.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_rl.errors import ShapeError, UnsupportedError
from tinygrad_rl.operation import PRIMITIVES, Params, Primitive, Value
from tinygrad_rl.ops.indexing import Index, gather, scatter
from tinygrad_rl.ops.matmul import matmul
from tinygrad_rl.ops.operands import PYTHON_NUMBERS
from tinygrad_rl.ops.shapes import Shape


class MaybeBatched(NamedTuple):
    """An operand for all examples: one for each along the first axis, or one that they share."""

    value: Value
    is_batched: bool

    @property
    def shape(self) -> Shape:
        """The shape for one example."""
        return () if type(self.value) in PYTHON_NUMBERS else self.value.shape[self.is_batched :]

    def each(self, size: int) -> Value:
        """Return a value with a batch axis."""
        return self.value if self.is_batched else np.broadcast_to(self.value, (size, *self.shape))

    def in_rank(self, rank: int) -> Value:
        """Return a value that broadcasts against others as one example of this rank would."""
        if not self.is_batched or len(self.shape) == rank:
            return self.value
        return self.value.reshape((len(self.value), *(1,) * (rank - len(self.shape)), *self.shape))


def aligned(xs: Sequence[MaybeBatched]) -> list[Value]:
    """Return values whose batch axes meet when they are broadcast together."""
    rank = max(len(x.shape) for x in xs)
    return [x.in_rank(rank) for x in xs]


def shifted(axis: Any) -> Any:
    """Return the same axes, counted with the batch axis in front."""
    return tuple(map(shifted, axis)) if type(axis) is tuple else axis + (axis >= 0)


def _reshape(op: Primitive, size: int, x: MaybeBatched, shape: Shape) -> Value:
    shape = np.broadcast_to(False, x.shape).reshape(shape).shape  # settles a −1
    return op(x.value, shape=(size, *shape))


def _matmul(op: Primitive, size: int, a: MaybeBatched, b: MaybeBatched) -> Value:
    if not (a.shape and b.shape) or a.shape[-1] != b.shape[-2:][0]:
        raise ShapeError(
            f"matmul got shapes {a.shape} and {b.shape} for each example. It takes "
            "(..., n, k) @ (..., k, m), or a vector of length k on either side."
        )
    # Where all examples meet one matrix, they are the rows of one large product.
    if not b.is_batched and len(b.shape) <= 2:
        return matmul(a.value, b.value)
    if not a.is_batched and len(a.shape) <= 2 and len(b.shape) == 1:
        return matmul(b.value, a.value.T)
    left = a if len(a.shape) > 1 else a._replace(value=np.expand_dims(a.value, -2))
    right = b if len(b.shape) > 1 else b._replace(value=np.expand_dims(b.value, -1))
    product = matmul(*aligned([left, right]))
    added = (-2,) * (left is not a) + (-1,) * (right is not b)
    return np.squeeze(product, added) if added else product


def _batched_index(index: Index, rank: int, size: int, own: bool) -> tuple[Index, Any, Any]:
    """Return the index into a batch, and which axes of its result belong where.

    NumPy puts the axes of index arrays first, unless those arrays stand side by side. ``own`` says
    that each example has an array of its own, and not just one that all of them share.
    """
    parts = [part for given in index for part in _as_positions(given, index)]
    places = [
        k for k, part in enumerate(parts) if isinstance(part, MaybeBatched) or type(part) is int
    ]
    arrays = [part for part in parts if isinstance(part, MaybeBatched)]
    if not arrays:
        return (slice(None), *parts), (), ()
    depth = max(len(x.shape) for x in arrays)
    side_by_side = places[-1] - places[0] == len(places) - 1
    parts = [part.in_rank(depth) if isinstance(part, MaybeBatched) else part for part in parts]
    if not any(x.is_batched for x in arrays):
        return (slice(None), *parts), 0 if side_by_side else depth, 0

    examples = (np.arange(size) * own).reshape((size, *(1,) * depth))
    spanned = rank - sum(part is not None and part is not Ellipsis for part in parts)
    ahead = sum(spanned if part is Ellipsis else 1 for part in parts[: places[0]]) * side_by_side
    return (examples, *parts), range(1, depth + 1), range(1 + ahead, depth + 1 + ahead)


def _as_positions(part: Any, index: Index) -> list[Any]:
    """Return a part of an index, or for a mask the positions that it picks."""
    if not isinstance(part, MaybeBatched):
        return [part]
    if part.value.dtype.kind != "b":
        return [part]
    if part.is_batched:
        raise UnsupportedError(
            "Under vmap a mask cannot be an index, as each example would get another shape. Use "
            "np.where(mask, x, 0)."
        )
    if not part.shape:
        raise UnsupportedError(
            "Under vmap a lone flag cannot be an index. Use None to add an axis."
        )
    return [MaybeBatched(positions, False) for positions in np.nonzero(part.value)]


def _moved(x: Value, source: Any, destination: Any) -> Value:
    return x if source == destination else np.moveaxis(x, source, destination)


def _gather(op: Primitive, size: int, x: MaybeBatched, index: Index) -> Value:
    index, found, wanted = _batched_index(index, len(x.shape), size, x.is_batched)
    batch = x.value if x.is_batched else x.value.reshape((1, *x.shape))
    return _moved(gather(batch, index=index), found, wanted)


def _scatter(
    op: Primitive, size: int, *updates: MaybeBatched, indices: Sequence[Index], shape: Shape
) -> Value:
    plans = [_batched_index(index, len(shape), size, True) for index in indices]
    return scatter(
        *[_moved(x.each(size), plan[2], plan[1]) for x, plan in zip(updates, plans, strict=True)],
        indices=tuple(plan[0] for plan in plans),
        shape=(size, *shape),
    )


_BY_NAME: dict[str, Callable[..., Value]] = {
    "reshape": _reshape,
    "transpose": lambda op, size, x, axes: op(x.value, axes=(0, *shifted(tuple(axes)))),
    "broadcast_to": lambda op, size, x, shape: op(x.in_rank(len(shape)), shape=(size, *shape)),
    "index": _gather,
    "scatter": _scatter,
    "matmul": _matmul,
    "solve": lambda op, size, *xs: op(*aligned(xs)),
}


def batched_call(op: Primitive, size: int, xs: Sequence[MaybeBatched], params: Params) -> Value:
    """Do a primitive for each example. Return NotImplemented if only its forward pass knows how."""
    if op.kind == "elementwise":
        return op(*aligned(xs), **params)
    if op.kind == "custom":
        return NotImplemented
    op = PRIMITIVES.get(op.name, op)
    if op.name in _BY_NAME:
        return _BY_NAME[op.name](op, size, *xs, **params)
    if "axis" in params:
        return op(*[x.each(size) for x in xs], **{**params, "axis": shifted(params["axis"])})
    if op.kind in ("linalg", "random") and len(xs) == 1:  # these take any leading axes
        return op(xs[0].each(size), **params)
    return NotImplemented
