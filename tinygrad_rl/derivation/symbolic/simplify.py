"""Identities that turn what the rules computed into what a textbook prints.

None of them knows a derivative. Each takes a call's arguments, and returns a term or None.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_rl.derivation.symbolic import numpy_helpers
from tinygrad_rl.derivation.symbolic.algebra import (
    addition,
    assembled,
    compact,
    factored,
    product,
    scale,
    spread,
    without_coefficient,
)
from tinygrad_rl.derivation.symbolic.terms import ALIAS, Term, TermTable, is_number, operation
from tinygrad_rl.operation import PRIMITIVES, Axes, Params
from tinygrad_rl.ops.indexing import Index
from tinygrad_rl.ops.reductions import layout_of
from tinygrad_rl.ops.shapes import Shape

ONEHOT = operation("onehot", numpy_helpers.onehot)
#: 0, 1, 2, … along the first of so many axes: the part of an index that picks each row in turn.
ROWS = operation("rows", lambda count, ndim: np.arange(count).reshape(-1, *[1] * (ndim - 1)))


def _as_is(name: str, *args: Term, **params: Any) -> Term:
    table = args[0].table
    return table.known_as(table.make(PRIMITIVES[name], *args, **params))


def inside(x: Term) -> Term:
    """Return what a term stands for, even if it has a line of its own."""
    while x.form == "line":
        x = x.args[0]
    return x


def is_transposed(x: Term) -> bool:
    """Tell whether a term is another with its last two axes exchanged."""
    n = x.ndim
    return x.form == "transpose" and x.params["axes"] == (*range(n - 2), n - 1, n - 2)


def _reshape(x: Term, shape: Shape) -> Any:
    shape, core = np.reshape(np.broadcast_to(0, x.shape), shape).shape, compact(x)
    if core.form == "sum" and shape == (1,) and core.args[0].ndim > 2:
        terms = core.args[0]  # the bias of one channel: leave that axis, as for several
        if channels := [k for k in (1, 0) if terms.shape[k] == 1 < terms.size]:
            return terms.sum(tuple(k for k in range(terms.ndim) if k != channels[0]))
    if core.size == x.size and core.form == "reshape":
        return core.args[0].reshape(shape)
    if core.size in (1, x.size) and core.shape == shape[len(shape) - core.ndim :]:
        return spread(core, shape)
    if core is not x and core.size in (1, x.size):
        return spread(core.reshape(() if core.size == 1 else shape), shape)
    if x.form == "sum":
        terms, axis = x.args[0], x.params["axis"]
        if shape == layout_of(terms.shape, axis).kept:
            return terms.sum(axis, keepdims=True)
        if shape == tuple(n for k, n in enumerate(terms.shape) if k not in axis):
            return terms.sum(axis)
    number, rest = without_coefficient(x)
    return _as_is("reshape", x, shape=shape) if number == 1 else scale(number, rest.reshape(shape))


def _transpose(x: Term, axes: Axes) -> Any:
    number, rest = without_coefficient(x)
    if axes == tuple(range(x.ndim)):
        return x
    if not compact(x).ndim:
        return spread(x, tuple(x.shape[k] for k in axes))
    if number != 1:
        return scale(number, rest.transpose(axes))
    if x.form == "outer":
        return x.table.make(x.op, *x.args[::-1])
    if x.form == "transpose":
        return x.args[0].transpose([x.params["axes"][k] for k in axes])
    result = _as_is("transpose", x, axes=axes)
    of_matrices = x.form == "matmul" and min(part.ndim for part in x.args) > 1
    if of_matrices and is_transposed(result) and any(map(is_transposed, x.args)):
        return x.args[1].mT @ x.args[0].mT
    return result


def _matmul(a: Term, b: Term) -> Term:
    (m, a), (n, b) = without_coefficient(a), without_coefficient(b)
    if a.table.columns and a.ndim == 1 and b.ndim == 2:
        a, b = b.T, a
    return scale(m * n, _as_is("matmul", a, b))


def _sum(x: Term, axis: Axes, keepdims: bool) -> Any:
    layout, leading = layout_of(x.shape, axis), axis == tuple(range(len(axis)))
    shape = layout.kept if keepdims else tuple(n for k, n in enumerate(x.shape) if k not in axis)
    if x.dtype.kind != "f":
        return None
    if layout.count_each == 1:
        return x.reshape(shape)
    if keepdims and leading:
        return spread(x.sum(axis), shape)
    if x.table.centered.get(inside(x)) == axis:
        return spread(x.table.lift(0.0), shape)
    if x.form == "onehot" and axis == (x.ndim - 1,):
        return spread(x.table.lift(1.0), shape)
    if x.form == "sum" and not x.params["keepdims"] and x.table.rearranges:
        terms, done = x.args[0], x.params["axis"]
        left = [k for k in range(terms.ndim) if k not in done]
        return terms.sum(tuple(sorted([*done, *(left[k] for k in axis)]))).reshape(shape)

    def is_constant(factor: Term) -> bool:
        lengths = (1,) * (x.ndim - factor.ndim) + factor.shape
        fits = keepdims or not factor.ndim or (leading and factor.ndim <= len(shape))
        return x.table.rearranges and fits and all(lengths[k] == 1 for k in axis)

    number, factors = factored(x)
    outer = {factor: n for factor, n in factors.items() if is_constant(factor)}
    if len(outer) == len(factors):
        return assembled(x, number * layout.count_each, outer, shape)
    if number == 1 and not outer:
        return None
    inner = assembled(x, 1.0, {f: n for f, n in factors.items() if f not in outer}, x.shape)
    return product((inner.sum(axis, keepdims=keepdims), 1), (assembled(x, number, outer), 1))


def _rows_put_there(x: Term, part: Any) -> Any:
    """Some rows of a stack are those parts, and a row of a scatter is its update's, or zeros."""
    if x.form == "stack" and x.params["axis"] == 0 and type(part) is slice and x.args[part]:
        return np.stack(x.args[part])
    if x.form != "scatter" or type(part) is not int or len(x.args) > 1:
        return None
    (index,) = x.params["indices"]
    if len(index) != 1 or type(index[0]) is not slice:
        return None
    filled, row = range(len(x))[index[0]], part % len(x)
    return x.args[0][filled.index(row)] if row in filled else spread(x.table.lift(0.0), x.shape[1:])


def _index(x: Term, index: Index) -> Any:
    index = tuple(x.table.lift(p) if isinstance(p, np.ndarray) else p for p in index)
    result = _as_is("index", x, index=index)
    if all(p is None or p is ... or (type(p) is slice and p == slice(None)) for p in index):
        return x.reshape(result.shape)
    picks_a_copy = len(index) <= x.ndim - compact(x).ndim and all(type(p) is int for p in index)
    if picks_a_copy or not compact(x).ndim:
        return spread(x, result.shape)
    if len(index) == 1 and (rows := _rows_put_there(x, index[0])) is not None:
        return rows
    number, rest = without_coefficient(x)
    return result if number == 1 else scale(number, x.table.apply(result.op, [rest], result.params))


def _joined(updates: Sequence[Term], indices: Sequence[Index], shape: Shape) -> Any:
    """Updates that fill the first axis, each a part of its own, are those parts joined."""
    if not all(len(index) == 1 and type(index[0]) in (int, slice) for index in indices):
        return None
    rows = [range(shape[0])[index[0]] for index in indices]
    spans = [[k] if isinstance(k, int) else list(k) for k in rows]
    order = sorted(range(len(spans)), key=spans.__getitem__)
    if [k for part in order for k in spans[part]] != list(range(shape[0])):
        return None
    if all(isinstance(k, int) for k in rows):
        return np.stack([updates[k] for k in order])
    return np.concatenate([updates[k].reshape((len(spans[k]), *shape[1:])) for k in order])


def _goes_up(part: Any) -> bool:
    return type(part) is slice and (part.step or 1) > 0


def _scatter(*updates: Term, indices: Sequence[Index], shape: Shape) -> Any:
    """One update in each row is a multiple of a one-hot row."""
    update, index = updates[0], indices[0]
    if any(isinstance(p, np.ndarray) for one in indices for p in one):
        lift = update.table.lift
        indices = [
            tuple(lift(p) if isinstance(p, np.ndarray) else p for p in one) for one in indices
        ]
        return _as_is("scatter", *updates, indices=tuple(indices), shape=shape)
    if len(updates) > 1:
        return _joined(updates, indices, shape)
    in_order = (p is None or p is ... or type(p) is int or _goes_up(p) for p in index)
    if update.size == math.prod(shape) and all(in_order):  # x[:, 0] of one column leaves none out
        return update.reshape(shape)
    if not index or len(index) != len(shape):
        return None
    *rows, labels = index
    labels = update.table.lift(labels) if type(labels) is int else labels
    if not isinstance(labels, Term) or labels.dtype.kind == "b":
        return None
    expected = [{"count": n, "ndim": labels.ndim - k} for k, n in enumerate(shape[:-1])]
    if [isinstance(x, Term) and x.form == "rows" and x.params for x in rows] != expected:
        return None
    if labels.shape not in (shape[:-1], (*shape[:-1], 1)) or not np.isfinite(update.value).all():
        return None
    if shape[-1] == 1:
        return update.reshape(shape)
    marks = update.table.make(ONEHOT, labels.reshape(shape[:-1]), count=shape[-1])
    return marks * update.reshape((*shape[:-1], 1) if rows else ())


def _log_softmax(x: Term, axis: Axes) -> Term:
    p, exact = _as_is("softmax", x, axis=axis), _as_is("log_softmax", x, axis=axis)
    return x.table.make(ALIAS, p, exact, name="log") if np.all(p.value > 1e-30) else exact


def _exp(x: Term) -> Any:
    x = inside(x)
    x = x.args[1] if x.form == "alias" else x
    return _as_is("softmax", *x.args, **x.params) if x.form == "log_softmax" else None


def _center(x: Term, axis: Axes) -> Any:
    count = math.prod(x.shape[k] for k in axis) or 1
    deviations = x - x.sum(axis, keepdims=True) / count
    x.table.centered[deviations] = axis
    return deviations


def _minimum(x: Term, high: Term) -> Any:
    return _as_is("clip", *x.args, high) if x.form == "maximum" else None


def _add(a: Term, b: Term) -> Term:
    """[x > y] + [x ≥ y], by which ``maximum`` shares a tie, is twice the step function."""
    above = a.args[0] if a.form == "cast" else a
    if (above.form, b.form) != ("np.greater", "np.greater_equal") or [*map(id, above.args)] != [
        *map(id, b.args)
    ]:
        return addition(a, b)
    x, y = b.args
    if not np.isfinite((x - y).value).all():
        return addition(a, b)
    return scale(2, a.table.make(ALIAS, x - y, addition(a, b) / 2, name="step"))


def _cast(x: Term, dtype: np.dtype[Any]) -> Any:
    if x.dtype.kind == dtype.kind == "f":
        return x
    number = compact(x)
    return spread(x.table.lift(dtype.type(number.value)), x.shape) if is_number(number) else None


def _not_equal(a: Term, b: Term) -> Any:
    """A rule asks x != x to pass a NaN on. A formula for numbers need not."""
    if a.dtype.kind == "b" and is_number(b, 0):
        return a
    return spread(a.table.lift(False), a.shape) if a is b and not np.isnan(a.value).any() else None


def _either(a: Term, b: Term) -> Any:
    return a if is_number(compact(b), False) and a.shape == b.shape else None


def _both(a: Term, b: Term) -> Any:
    for x, other in ((a, b), (b, a)):
        if is_number(compact(other), True) and x.dtype.kind == other.dtype.kind == "b":
            return spread(x, np.broadcast_shapes(a.shape, b.shape))
    return None


def _spelled_out(name: str) -> Callable[..., Any]:
    return lambda *args, **params: PRIMITIVES[name].forward(*args, **params)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": _add,
    "subtract": lambda a, b: addition(a, scale(-1, b)),
    "negative": lambda x: scale(-1, x),
    "multiply": lambda a, b: product((a, 1), (b, 1)),
    "divide": lambda a, b: product((a, 1), (b, -1)),
    "reciprocal": lambda x: product((x, -1)),
    "square": lambda x: product((x, 2)),
    "power": lambda x, n: product((x, n.value)) if is_number(n) and abs(n.value) < 99 else None,
    "matmul": _matmul,
}
_IDENTITIES: dict[str, Callable[..., Any]] = {
    "identity": lambda x: x,
    "stop_gradient": lambda x, **why: x,
    "broadcast_to": spread,
    "cast": _cast,
    "reshape": _reshape,
    "transpose": _transpose,
    "sum": _sum,
    "index": _index,
    "scatter": _scatter,
    "log_softmax": _log_softmax,
    "exp": _exp,
    "minimum": _minimum,
    "center": _center,
    "sum_of_squares": _spelled_out("sum_of_squares"),
    "huber_loss": lambda a, b, delta, scale: PRIMITIVES["huber"](a - b, delta=delta).sum() * scale,
    "np.not_equal": _not_equal,
    "np.bitwise_or": _either,
    "np.bitwise_and": _both,
}


def simplify(table: TermTable, form: str, args: Sequence[Any], params: Params) -> Term | None:
    """Return a simpler term for a call, or None."""
    if form in _ARITHMETIC:  # whole numbers and flags have an arithmetic of their own
        floats = any(x.dtype.kind == "f" for x in args)
        return _ARITHMETIC[form](*args) if floats else None
    elementwise = form in PRIMITIVES and PRIMITIVES[form].kind == "elementwise"
    if elementwise and len(args) == 1 and args[0].form == "broadcast_to":
        return spread(table.apply(PRIMITIVES[form], args[0].args, params), args[0].shape)
    if form not in _IDENTITIES or (params and form.startswith("np.")):
        return None
    return _IDENTITIES[form](*args, **params)  # type: ignore[no-any-return]
