"""The operand that stands for one example, while it holds them all.

A ``Batched`` value acts as an array. A Tensor can hold one as its value, and is then in two graphs.
In its own, rules run on batched values, so ``grad`` inside ``vmap`` gives each example's gradient.
Beneath it, ``Batched.tensor`` is in an ordinary graph of whole batches, for ``grad`` outside.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np

from tinygrad_rl import trees
from tinygrad_rl.core import Tensor, apply, as_tensor, intercept
from tinygrad_rl.core.modes import RECORDING
from tinygrad_rl.core.node import next_order
from tinygrad_rl.core.notes.unrecorded import note_constant
from tinygrad_rl.core.tensor import new_node
from tinygrad_rl.errors import UnsupportedError
from tinygrad_rl.operation import (
    NO_PARAMS,
    Operand,
    Params,
    Primitive,
    Value,
    handler_of,
    raise_unless,
    rarely,
)
from tinygrad_rl.ops.indexing import index_arrays
from tinygrad_rl.ops.interface import ArrayInterface
from tinygrad_rl.ops.operands import PYTHON_NUMBERS, as_operand, as_weak_operand
from tinygrad_rl.ops.shapes import unbroadcast
from tinygrad_rl.transforms.batching import MaybeBatched, aligned, batched_call, shifted

_SHAPE_ONLY = {
    *(np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj),
    *(np.zeros_like, np.ones_like, np.empty_like),
}
_ALONG_AN_AXIS = {np.all, np.any, np.argmax, np.argmin, np.argsort, np.count_nonzero}


class BatchLevel:
    """One running call of ``vmap``. In its ``with`` block, Tensors are batched too."""

    def __init__(self, size: int) -> None:
        self.size, self.order, self.is_open = size, next_order(), False

    def __enter__(self) -> BatchLevel:
        self.is_open, self._intercepting = True, intercept(self._on_tensors)
        self._intercepting.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self.is_open = False
        self._intercepting.__exit__(*error)

    def batch(self, value: Value) -> Value:
        """Return the examples along a value's first axis: a Tensor if it is one."""
        if not isinstance(value, Tensor):
            return Batched(value, self)
        leaf = new_node(Batched(value._array, self, value))
        leaf.requires_grad, leaf.name, leaf.stopped = value.requires_grad, value.name, value.stopped
        return leaf

    def examples(self, x: Value) -> MaybeBatched:
        """Undo ``batch``. A value that is not batched at this level is shared by all examples."""
        held = x._array if isinstance(x, Tensor) else x
        if type(held) is not Batched or held.level is not self:
            return MaybeBatched(x, False)
        if held is x:
            return MaybeBatched(held.value, True)
        tensor = Tensor(held.value) if held.tensor is None else held.tensor
        if tensor.name is None:  # a layer names its result only after the operation
            tensor.name = x.name
        return MaybeBatched(tensor, True)

    def run(self, op: Primitive, operands: Iterable[Value], params: Params) -> Value:
        """Do a primitive for all examples, and return the result with the batch axis in front."""
        xs, settings = [self.examples(x) for x in operands], dict(params)
        if op.kind == "move" and "index" in params:
            settings["index"] = self._in_index(params["index"])
        elif op.kind == "move" and "indices" in params:
            settings["indices"] = [self._in_index(index) for index in params["indices"]]
        result = batched_call(op, self.size, xs, settings)
        if result is NotImplemented:
            result = _whole_batch(op, self.size, xs)(*[x.value for x in xs], **params)
        return result

    def _in_index(self, index: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple([self.examples(part) if hasattr(part, "dtype") else part for part in index])

    def _on_tensors(self, op: Primitive, operands: tuple[Value, ...], params: Params) -> Tensor:
        values = [x._array if isinstance(x, Tensor) else x for x in operands]
        if level_of([*values, *index_arrays(params)]) is not self and op.kind != "random":
            return apply(op, operands, params)
        inputs = tuple([x if _is_weak(x) else as_tensor(x) for x in operands])
        saved = tuple([x._array if isinstance(x, Tensor) else x for x in inputs])
        whole = as_tensor(self.run(op, inputs, params))
        tracked = any(isinstance(x, Tensor) and x.requires_grad for x in inputs)
        value = Batched(whole._array, self, whole)
        if tracked and op.differentiable and RECORDING.get():
            return new_node(value, op, inputs, saved, params)
        return note_constant(new_node(value), op, inputs, params, tracked)


def _is_weak(x: Value) -> bool:
    """Tell a Python number, or a tracer that may stand for one. A Tensor of it could widen."""
    return type(x) in PYTHON_NUMBERS or (isinstance(x, Operand) and not x._rank)


def level_of(values: Iterable[Value]) -> BatchLevel | None:
    """Return the innermost ``vmap`` over which any of some plain values is batched."""
    level = None
    for x in values:
        if type(x) is Batched and (level is None or x.level.order > level.order):
            level = x.level
    if level is not None and not level.is_open:
        raise UnsupportedError(
            "A value for one example was kept after its vmap had ended. Return it instead."
        )
    return level


def _refusal(action: str, advice: str) -> Callable[..., NoReturn]:
    def refuse(self: Batched, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            f"Under vmap a value stands for every example, so it cannot be {action}. {advice}"
        )

    return refuse


class Batched(ArrayInterface):
    """One example to the code that it meets. ``value`` has them all, along its first axis."""

    __slots__ = ("dtype", "level", "ndim", "shape", "tensor", "value")
    _rank = 1

    def __init__(self, value: Value, level: BatchLevel, tensor: Tensor | None = None) -> None:
        self.value, self.level, self.tensor = value, level, tensor
        self.shape, self.dtype, self.ndim = value.shape[1:], value.dtype, value.ndim - 1  # type: ignore[misc]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @staticmethod
    def _apply(op: Primitive, operands: tuple[Value, ...], params: Params = NO_PARAMS) -> Any:
        if isinstance(handler_of(operands), Tensor):
            return apply(op, operands, params)
        operands = tuple(map(as_weak_operand, operands))
        level = level_of([*operands, *index_arrays(params)])
        assert level is not None
        return Batched(level.run(op, operands, params), level)

    def _plain(self) -> Batched:
        return Batched(self.value, self.level)

    def _require(self, error: Exception) -> None:
        raise_unless(self.value, error)

    def _rarely(self) -> bool:
        return rarely(self.value.any())

    def _call_without_rule(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Params
    ) -> Any:
        given = trees.flatten((args, dict(kwargs)))
        if isinstance(handler := handler_of(given), Tensor):
            return handler._call_without_rule(function, args, kwargs)
        if function in _SHAPE_ONLY:
            return function(*[_blank(x) if type(x) is Batched else x for x in args], **kwargs)
        if "out" in kwargs or function.__name__ == "at":
            self[...] = None
        level = level_of(given)
        assert level is not None
        if isinstance(function, np.ufunc) and function.signature is None and function.nout == 1:
            xs = [level.examples(as_weak_operand(x)) for x in args]
            return Batched(function(*aligned(xs), **kwargs), level)
        if function in _ALONG_AN_AXIS and len(args) <= 2 and not kwargs.keys() - {"axis"}:
            default = inspect.signature(function).parameters["axis"].default
            axis, x = args[1] if args[1:] else kwargs.get("axis", default), level.examples(args[0])
            if axis is None or not x.shape:
                return Batched(function(x.value.reshape((level.size, self.size)), axis=1), level)
            return Batched(function(x.value, axis=shifted(axis)), level)
        return _for_each(function, args, kwargs, _one_by_one)

    def _call_users(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Params
    ) -> Any:
        return _for_each(function, args, kwargs, _at_once_if_possible)

    __bool__ = _refusal("tested by if or while", "Use np.where.")
    __float__ = __int__ = __index__ = item = tolist = _refusal(
        "made a Python number", "Use NumPy's functions, and return what you need."
    )
    __array__ = _refusal(
        "made a plain array",
        "Join values with np.stack, and index a plain array as tg.Tensor(array)[i].",
    )
    __setitem__ = _refusal("edited in place", "Build a new value with np.where or np.stack.")

    def __repr__(self) -> str:
        return f"<each of {self.level.size} examples of {self.value!r}>"


def _blank(x: Batched) -> Value:
    return np.broadcast_to(np.zeros((), x.dtype), x.shape)


def _for_each(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: Params, how: Callable[..., Any]
) -> Any:
    """Call a function that has no batching rule, and batch what it returns.

    It goes by way of the operands beneath, so that under ``jit`` it can become one NumPy call.
    """
    call = (args, dict(kwargs))
    given = trees.flatten(call)
    level = level_of(given)
    assert level is not None
    places = [k for k, x in enumerate(given) if isinstance(x, Operand)]
    xs, size = [level.examples(given[k]) for k in places], level.size
    batched = [x.is_batched for x in xs]
    others = [None if isinstance(x, Operand) else x for x in given]

    @functools.wraps(function, assigned=("__name__",), updated=())
    def on_one(*values: Value) -> Any:
        replaced = dict(zip(places, values, strict=True))
        one = trees.unflatten(call, [replaced.get(k, x) for k, x in enumerate(others)])
        return function(*one[0], **one[1])

    def on_all(*values: Value) -> Any:
        return how(on_one, size, list(map(MaybeBatched, values, batched)))

    values = tuple([x.value for x in xs])
    handler = handler_of(values)
    whole = on_all(*values) if handler is None else handler._call_users(on_all, values, NO_PARAMS)
    return trees.map_leaves(level.batch, whole)


def _at_once_if_possible(function: Callable[..., Any], size: int, xs: list[MaybeBatched]) -> Any:
    try:
        with BatchLevel(size) as level:
            result = function(*[level.batch(x.value) if x.is_batched else x.value for x in xs])
            return trees.map_leaves(
                lambda y: level.examples(as_operand(y)).each(size), result, trees.is_one_result
            )
    except Exception:  # it needs real arrays, or fails on them too
        return _one_by_one(function, size, xs)


def _one_by_one(function: Callable[..., Any], size: int, xs: list[MaybeBatched]) -> Any:
    rows = ([x.value[k] if x.is_batched else x.value for x in xs] for k in range(size))
    return _stacked(function, [function(*row) for row in rows])


def _stacked(function: Callable[..., Any], results: list[Any]) -> Any:
    if results and type(results[0]) is tuple:
        return tuple([_stacked(function, list(parts)) for parts in zip(*results, strict=True)])
    if len({np.shape(x) for x in results}) != 1:
        name = getattr(function, "__name__", "a function")
        raise UnsupportedError(f"Under vmap, {name} must give every example the same shape.")
    return np.stack([0.0 if x is None else x for x in results])


def _whole_batch(op: Primitive, size: int, xs: list[MaybeBatched]) -> Primitive:
    """Return the primitive that does another for each example, by batching its own functions."""

    def batch(level: BatchLevel, values: Iterable[Value]) -> list[Value]:
        return [level.batch(v) if x.is_batched else v for x, v in zip(xs, values, strict=True)]

    def forward(*values: Value, **params: Any) -> Value:
        with BatchLevel(size) as level:
            return level.examples(op.forward(*batch(level, values), **params)).each(size)

    def rule(position: int, g: Value, y: Value, *values: Value, **params: Any) -> Value:
        with BatchLevel(size) as level:
            args = (level.batch(g), level.batch(y), *batch(level, values))
            share = op.rules(args, params)[position](*args, **params)  # type: ignore[misc]
            shares = level.examples(unbroadcast(share, xs[position].shape)).each(size)
        return shares if xs[position].is_batched else shares.sum(0)

    rules = [functools.partial(rule, k) if op.has_rule(k) else None for k in range(len(xs))]
    return Primitive(op.name, forward, tuple(rules), "custom", op.symbol)
