"""dot, inner, outer, tensordot and einsum: each arranges its axes, then calls matmul."""

import functools
import math
import string
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tinygrad_rl.errors import ShapeError
from tinygrad_rl.operation import Value
from tinygrad_rl.ops.matmul import matmul
from tinygrad_rl.ops.operands import as_operand
from tinygrad_rl.ops.patterns import diagonal
from tinygrad_rl.ops.reductions import sum_
from tinygrad_rl.ops.registry import implements
from tinygrad_rl.ops.shapes import Shape, moveaxis, ravel, reshape, squeeze, transpose

Labels = tuple[Hashable, ...]


class Labelled(NamedTuple):
    """An array with a label for each axis. Axes with one label run together."""

    value: Value
    labels: Labels

    def arranged(self, *groups: Sequence[Hashable]) -> Value:
        """Return the array with one axis for each group of labels. An empty group has length 1."""
        value, order = self.value, [self.labels.index(k) for group in groups for k in group]
        shape = tuple([math.prod(self.lengths(group)) for group in groups])
        if order != sorted(order):
            value = transpose(value, order)
        return _reshaped(value, shape)

    def lengths(self, labels: Sequence[Hashable]) -> Shape:
        """Return the lengths of the axes with these labels."""
        return tuple([self.value.shape[self.labels.index(k)] for k in labels])

    def summed_to(self, needed: Collection[Hashable]) -> "Labelled":
        """Add up over the axes whose labels are not needed."""
        axes = tuple([axis for axis, k in enumerate(self.labels) if k not in needed])
        if not axes:
            return self
        return Labelled(sum_(self.value, axes), tuple([k for k in self.labels if k in needed]))


def _reshaped(value: Value, shape: Shape) -> Value:
    return value if value.shape == shape else reshape(value, shape)


def _contract(a: Labelled, b: Labelled, needed: Collection[Hashable]) -> Labelled:
    """Multiply two terms, and add up over the labels that are not needed afterwards."""
    a, b = a.summed_to({*needed, *b.labels}), b.summed_to({*needed, *a.labels})
    batch = [k for k in a.labels if k in b.labels and k in needed]
    inner = [k for k in a.labels if k in b.labels and k not in needed]
    left = [k for k in a.labels if k not in b.labels]
    right = [k for k in b.labels if k not in a.labels]
    stacks = [[k] for k in batch]
    if batch and not (left or right):
        both = [[k] for k in a.labels]
        return Labelled(a.value * b.arranged(*both), a.labels).summed_to(needed)
    if not inner:
        product = a.arranged(*stacks, left, []) * b.arranged(*stacks, [], right)
    elif batch:
        product = matmul(a.arranged(*stacks, left, inner), b.arranged(*stacks, inner, right))
    else:  # a side with no free axis goes in as a vector
        product = matmul(
            a.arranged(*filter(None, [left, inner])), b.arranged(*filter(None, [inner, right]))
        )
    shape = a.lengths(batch + left) + b.lengths(right)
    return Labelled(_reshaped(product, shape), (*batch, *left, *right))


def _contract_axes(name: str, a: Value, b: Value, axes_a: Any, axes_b: Any) -> Value:
    axes_a, axes_b = normalize_axis_tuple(axes_a, a.ndim), normalize_axis_tuple(axes_b, b.ndim)
    if [a.shape[k] for k in axes_a] != [b.shape[k] for k in axes_b]:
        raise ShapeError(
            f"{name} got shapes {a.shape} and {b.shape}. Axes {axes_a} of the first must be as "
            f"long as axes {axes_b} of the second."
        )
    if a.ndim == b.ndim == 2 and len(axes_a) == 1:  # a matrix product needs no plan
        return matmul(a if axes_a[0] else transpose(a), transpose(b) if axes_b[0] else b)
    partner = dict(zip(axes_b, axes_a, strict=True))
    first = Labelled(a, tuple(range(a.ndim)))
    second = Labelled(b, tuple([partner.get(k, a.ndim + k) for k in range(b.ndim)]))
    return _contract(first, second, {*first.labels, *second.labels} - set(axes_a)).value


@implements(np.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Value:
    """Multiply, and add up over pairs of axes: given ones, or the last n of a and first n of b."""
    pairs = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    return _contract_axes("tensordot", as_operand(a), as_operand(b), *pairs)


@implements(np.dot)
def dot(a: Any, b: Any) -> Value:
    """Multiply, and add up over the last axis of a and the rows of b."""
    a, b = as_operand(a), as_operand(b)
    if not (a.ndim and b.ndim):
        return a * b
    return matmul(a, b) if b.ndim <= 2 else _contract_axes("dot", a, b, -1, -2)


@implements(np.inner)
def inner(a: Any, b: Any) -> Value:
    """Multiply, and add up over the last axis of each."""
    a, b = as_operand(a), as_operand(b)
    return _contract_axes("inner", a, b, -1, -1) if a.ndim and b.ndim else a * b


@implements(np.outer)
def outer(a: Any, b: Any) -> Value:
    """Return the table of products a[i]·b[j]."""
    a, b = as_operand(a), as_operand(b)
    return matmul(reshape(a, (a.size, 1)), reshape(b, (1, b.size)))


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(a: Any, b: Any, *, axis: int = -1) -> Value:
    """Return the dot products of vectors along an axis, and broadcast the other axes."""
    a, b = (moveaxis(as_operand(x), axis, -1) for x in (a, b))
    return matmul(a[..., None, :], b[..., None])[..., 0, 0]


@implements(np.kron)
def kron(a: Any, b: Any) -> Value:
    """Return the block matrix whose blocks are a[i, j]·b."""
    a, b = as_operand(a), as_operand(b)
    rank = max(a.ndim, b.ndim)
    pairs = list(zip(*[(1,) * (rank - x.ndim) + x.shape for x in (a, b)], strict=True))
    blocks = reshape(a, [n for m, _ in pairs for n in (m, 1)])
    cells = reshape(b, [n for _, m in pairs for n in (1, m)])
    return reshape(blocks * cells, [m * n for m, n in pairs])


@implements(np.cross)
def cross(a: Any, b: Any) -> Value:
    """Return the cross product of vectors of length 3, along the last axis."""
    a, b = as_operand(a), as_operand(b)
    if a.shape[-1:] != (3,) or b.shape[-1:] != (3,):
        raise ShapeError(f"cross needs last axes of length 3, and got {a.shape} and {b.shape}.")
    ahead, behind = (..., [1, 2, 0]), (..., [2, 0, 1])
    return a[ahead] * b[behind] - a[behind] * b[ahead]


implements(np.vdot)(lambda a, b: matmul(ravel(as_operand(a)), ravel(as_operand(b))))
implements(np.linalg.multi_dot)(lambda arrays: functools.reduce(dot, arrays))


class _Contraction(NamedTuple):
    inputs: list[Labels]
    output: Labels
    lengths: dict[Hashable, int]
    path: list[tuple[int, ...]]


def _labels(text: str, hidden: int) -> Labels:
    """Return a subscript's labels. The axes that "..." stands for are numbered from the last."""
    before, dots, after = text.partition("...")
    return (*before, *(range(-hidden, 0) if dots else ()), *after)


@functools.lru_cache(maxsize=256)
def _plan(subscripts: str, shapes: tuple[Shape, ...]) -> _Contraction:
    """Parse the subscripts, and let NumPy check them and choose the order of contraction."""
    try:
        np.einsum(subscripts, *[np.empty([min(n, 1) for n in shape]) for shape in shapes])
        stand_ins = [np.broadcast_to(0.0, shape) for shape in shapes]
        path = np.einsum_path(subscripts, *stand_ins, optimize="greedy")[0][1:]
    except ValueError as error:
        given = " and ".join(map(str, shapes))
        raise ShapeError(f"einsum {subscripts!r} got shapes {given}. NumPy says: {error}") from None
    sources, arrow, result = subscripts.replace(" ", "").partition("->")
    texts = sources.split(",")
    hidden = [
        len(shape) - len(t.replace("...", "")) for t, shape in zip(texts, shapes, strict=True)
    ]
    if not arrow:
        once = [k for k in sources if k.isalpha() and sources.count(k) == 1]
        result = "..." + "".join(sorted(once))
    inputs = list(map(_labels, texts, hidden))
    lengths: dict[Hashable, int] = {}
    for labels, shape in zip(inputs, shapes, strict=True):
        own = dict(zip(labels, shape, strict=True))
        if tuple(map(own.get, labels)) != shape:
            raise ShapeError(f"einsum {subscripts!r} needs a square diagonal, and got {shape}.")
        lengths |= {k: n for k, n in own.items() if n != 1 or k not in lengths}
    return _Contraction(inputs, _labels(result, max(hidden)), lengths, path)


def _simple_term(value: Value, labels: Labels, lengths: dict[Hashable, int]) -> Labelled:
    """Take the diagonal for each repeated label, and drop the axes that only broadcast."""
    while len(set(labels)) < len(labels):
        label = max(labels, key=labels.count)
        i, j = [axis for axis, k in enumerate(labels) if k == label][:2]
        value = diagonal(value, 0, i, j)
        labels = (*labels[:i], *labels[i + 1 : j], *labels[j + 1 :], label)
    if spread := [axis for axis, k in enumerate(labels) if value.shape[axis] != lengths[k]]:
        value = squeeze(value, spread)
        labels = tuple(k for axis, k in enumerate(labels) if axis not in spread)
    return Labelled(value, labels)


def _from_sublists(args: Sequence[Any]) -> tuple[Any, ...]:
    """Rewrite ``einsum(a, [0, 1], b, [1], [0])`` as ``einsum("AB,B->A", a, b)``."""
    letters = string.ascii_uppercase + string.ascii_lowercase

    def spelled(sublist: Sequence[Any]) -> str:
        return "".join("..." if k is Ellipsis else letters[k] for k in sublist)

    result = f"->{spelled(args[-1])}" if len(args) % 2 else ""
    return (",".join(map(spelled, args[1::2])) + result, *args[: len(args) // 2 * 2 : 2])


@implements(np.einsum)
def einsum(*args: Any, optimize: Any = None) -> Value:
    """Multiply and add up as subscripts say. The order of contraction is always optimised."""
    subscripts, *given = args if isinstance(args[0], str) else _from_sublists(args)
    operands = [as_operand(x) for x in given]
    dtype = np.result_type(*[x.dtype for x in operands])
    if any(x.dtype.kind != "f" for x in operands):  # flags and integers add up in the result's type
        operands = [x.astype(dtype, copy=False) for x in operands]
    plan = _plan(subscripts, tuple([x.shape for x in operands]))
    terms = [_simple_term(x, k, plan.lengths) for x, k in zip(operands, plan.inputs, strict=True)]
    for step in plan.path:
        term, *partners = [terms.pop(k) for k in sorted(step, reverse=True)][::-1]
        while partners:
            partner = partners.pop(0)
            needed = {*plan.output, *[k for other in terms + partners for k in other.labels]}
            term = _contract(term, partner, needed)
        terms.append(term)
    result = terms[0].summed_to(plan.output).arranged(*[[k] for k in plan.output])
    return result.astype(dtype, copy=False)
