"""The tracer: what stands for an array while a step is traced. It records what is done to it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_rl.compiler.tracing import error_handling, refusals
from tinygrad_rl.compiler.tracing.escapes import Conversions
from tinygrad_rl.compiler.tracing.method_calls import (
    basic_draw,
    cast,
    identity_of,
    item,
    require,
    with_item,
)
from tinygrad_rl.compiler.tracing.operators import Operators, is_traced_number, is_weak
from tinygrad_rl.compiler.tracing.program import NUMBERS, Node, Type, replaced
from tinygrad_rl.compiler.tracing.python_numbers import with_bounds_in_range
from tinygrad_rl.compiler.tracing.samples import run_on_samples
from tinygrad_rl.compiler.tracing.speculation import CAREFUL, MispredictionError
from tinygrad_rl.compiler.tracing.tape import TAPE, Tape, UnlikeStepsError
from tinygrad_rl.core import Tensor
from tinygrad_rl.errors import TraceError
from tinygrad_rl.operation import NO_PARAMS, PRIMITIVES, Params, Primitive, Value, handler_of
from tinygrad_rl.ops.indexing import index_arrays
from tinygrad_rl.ops.interface import ArrayInterface
from tinygrad_rl.ops.operands import as_weak_operand

#: These primitives are recorded as they are. Of any other, we try to record what it is made of.
BASIC = frozenset(
    {name for name in PRIMITIVES if isinstance(getattr(np, name, None), np.ufunc)} - {"square"}
    | {"where", "cast", "sum", "max", "min", "prod", "cumsum", "cumprod", "concatenate", "stack"}
    | {"reshape", "transpose", "broadcast_to", "index", "scatter", "windows"}
    | {"solve", "inv", "det"}
)
_SHAPE_ONLY = {np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj}
_FILLED_LIKE = {np.zeros_like: np.zeros_like, np.empty_like: np.zeros_like}
_FILLED_LIKE[np.ones_like] = np.ones_like
_VARYING = {np.nonzero, np.flatnonzero, np.argwhere, np.unique, np.extract, np.compress}
#: Tensors do these through argsort, for the gradient. Plain values have a far quicker way.
_SORTING = {np.sort, np.partition, np.median}
_EDITING = {np.copyto, np.put, np.putmask, np.place, np.put_along_axis, np.fill_diagonal}


def _in_place(name: str) -> Callable[..., Any]:
    def in_place(self: Traced, other: Any) -> Any:
        result = getattr(self, f"__{name}__")(other)
        if not isinstance(self.sample, np.ndarray) or isinstance(result, Tensor):
            return result  # a number is rebound, not edited
        getattr(self.sample.copy(), f"__i{name}__")(sample_of(other))  # fails where NumPy would
        return self._become(result.astype(self.dtype))

    return in_place


class Traced(Conversions, Operators):
    """A node of the program, with the value that it has on the call that is being traced.

    That sample is what gives each result NumPy's own shape, dtype and errors.
    """

    __slots__ = ("editable", "node", "sample", "scan", "tape")

    def __init__(self, node: Node, sample: Value, *, editable: bool = False) -> None:
        self.node, self.sample, self.tape = node, sample, TAPE.get()
        self.scan = self.tape and self.tape.scan
        #: Whether this is a fresh array with no views, so that an edit can be seen only here.
        self.editable = editable

    shape = property(operator.attrgetter("node.type.shape"))
    dtype = property(operator.attrgetter("node.type.dtype"))
    ndim = property(lambda self: len(self.shape))
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.size * self.itemsize)
    size = property(lambda self: np.size(self.sample))

    @staticmethod
    def _apply(op: Primitive, operands: tuple[Value, ...], params: Params = NO_PARAMS) -> Any:
        handler = handler_of([*operands, *index_arrays(params)])
        if handler is not None and handler._rank:
            return handler._apply(op, operands, params)
        operands = tuple(map(as_weak_operand, operands))
        if op is PRIMITIVES["clip"]:
            operands = with_bounds_in_range(operands, sample_of(operands))
        if op.kind not in ("elementwise", "custom") or op.name == "cast":
            operands = tuple([x._plain() if is_traced_number(x) else x for x in operands])
        if PRIMITIVES.get(op.name) is op:
            if op.name in ("identity", "stop_gradient"):
                return operands[0]._plain(editable=True)
            if op.name in BASIC:
                return record(op, operands, params)
        tape = running_tape()
        if op in tape.opened:
            return record(op, operands, params)
        tape.opened.add(op)
        try:
            return traced_or_opaque(op.forward, operands, params, whole=op)
        finally:
            tape.opened.remove(op)

    def _call_users(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Params
    ) -> Any:
        return traced_or_opaque(function, args, kwargs)

    def _record(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        return record(function, args)

    def _plain(self, *, editable: bool = False) -> Traced:
        """Return a private copy, which is a NumPy value even if this is a Python number."""
        if self.node.type.weak:
            return record(PRIMITIVES["cast"], (self,), {"dtype": self.dtype})  # type: ignore[no-any-return]
        return Traced(node_of(self), self.sample, editable=editable)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if all(map(is_weak, inputs)):
            inputs = tuple([x._plain() if x is self else x for x in inputs])
        return super().__array_ufunc__(ufunc, method, *inputs, **kwargs)

    def __array_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...], kwargs: Params
    ) -> Any:
        if function in _SORTING and isinstance(args and args[0], Traced):
            return self._call_without_rule(function, args, kwargs)
        return super().__array_function__(function, types, args, kwargs)

    def _call_without_rule(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Params
    ) -> Any:
        others: list[ArrayInterface] = []
        replaced((args, dict(kwargs)), ArrayInterface, others.append)
        if (handler := max(others, key=lambda x: x._rank, default=self))._rank:
            return handler._call_without_rule(function, args, kwargs)
        if function in _SHAPE_ONLY:
            return function(*sample_of(args), **kwargs)
        if function in _FILLED_LIKE:
            return lifted(_FILLED_LIKE[function](*sample_of(args), **kwargs), editable=True)
        if function in _VARYING:
            raise refusals.varying_shape(f"np.{function.__name__}")
        if (out := kwargs.get("out")) is not None:
            (out,) = out if isinstance(out, tuple) else (out,)
            if not isinstance(out, Traced):
                raise refusals.run_eagerly(
                    "writes a value that changes from call to call into a plain array",
                    "Write o = o + x for o += x, or start from np.zeros_like(x).",
                )
            if "where" in kwargs:
                raise refusals.edit_in_place()
            result = function(*args, **{k: v for k, v in kwargs.items() if k != "out"})
            return out._become(np.broadcast_to(result, out.shape).astype(out.dtype))
        if function in _EDITING or function.__name__ == "at":
            raise refusals.edit_in_place()
        return record(function, args, kwargs)

    def _become(self, other: Any) -> Traced:
        if not self.editable:
            raise refusals.edit_in_place()
        if self.scan is not running_tape().scan:
            raise UnlikeStepsError("edits in place an array that is not in its carry")
        self.node, self.sample = other.node, other.sample
        return self

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(value, Tensor):
            value = value._call_without_rule(identity_of, (value,), {})
        self._become(record(with_item, (self, index, value)))

    def _require(self, error: Exception) -> None:
        """Make each call raise an error, and change no weight, unless all these flags are true."""
        record(require, (self.all(), error))

    def _rarely(self) -> bool:
        """Leave the rare branch out and check that on each call, unless this very call takes it."""
        if CAREFUL.get() or self.sample:
            return True
        record(require, (record(np.logical_not, (self,)), MispredictionError()))
        return False

    def item(self) -> Any:
        """Return the only element, as a traced Python number."""
        return record(item, (self,))

    def tolist(self) -> Any:
        """Return nested lists of traced Python numbers."""
        return [row.tolist() for row in self] if self.ndim else self.item()

    __iadd__, __isub__, __imul__, __itruediv__, __ipow__, __ifloordiv__, __imod__ = map(
        _in_place, ("add", "sub", "mul", "truediv", "pow", "floordiv", "mod")
    )
    __iand__, __ior__, __ixor__ = map(_in_place, ("and", "or", "xor"))

    def __deepcopy__(self, memo: Any = None) -> Traced:
        return Traced(node_of(self), self.sample, editable=True)

    __copy__ = __deepcopy__


def running_tape() -> Tape:
    """Return the tape, or refuse a tracer that has outlived its trace."""
    tape = TAPE.get()
    if tape is None:
        raise refusals.changed_state("a traced value was kept after the step had ended")
    return tape


def node_of(value: Traced) -> Node:
    """Return the node of a value of the running trace."""
    tape = running_tape()
    if value.tape is not tape:
        raise refusals.changed_state("a traced value was kept from an earlier call")
    if (node := tape.visible(value.node, tape.scan)) is None:
        raise refusals.run_eagerly("keeps a value from inside a scan", "Return it in y.")
    return node


def sample_of(value: Any) -> Any:
    """Return arguments with each traced value replaced by its sample."""
    return replaced(value, Traced, operator.attrgetter("sample"))


def traced_in(value: Any) -> list[Traced]:
    """Return the traced values among some arguments."""
    found: list[Traced] = []
    replaced(value, Traced, found.append)
    return found


def new_input(sample: Value, label: str) -> Traced:
    """Return a value that the program is given on each call."""
    node = Node(Type.of(sample), label=label)
    running_tape().add(node)
    return Traced(node, sample)


def lifted(value: Value, *, editable: bool = False) -> Traced:
    """Return a constant as a traced value."""
    if isinstance(value, Traced):
        return value
    result: Traced = record(identity_of, (value,))
    result.editable = editable
    return result


def record(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Params = NO_PARAMS) -> Any:
    """Run a call on the samples, and add it to the program."""
    call = (args, dict(kwargs))
    call = replaced(call, np.ndarray, np.ndarray.copy)  # the caller may edit its arrays later
    tape, forward = running_tape(), function
    if isinstance(function, Primitive):
        forward = cast if function.name == "cast" else function.forward
        if function.kind == "move" and any(x.dtype.kind == "b" for x in traced_in(call[1])):
            raise refusals.varying_shape("a mask as an index")
    error_handling.require_float_errors_ignored()
    if _can_fail(function, call):
        error_handling.require_no_handler(tape.caller)
    result = run_on_samples(tape, forward, call, Traced)
    if isinstance(result, (tuple, list)):
        parts = [record(_part(function, k), args, kwargs) for k in range(len(result))]
        return getattr(result, "_make", type(result))(parts)
    if not isinstance(result, (*NUMBERS, np.ndarray, np.generic)):
        raise refusals.conversion(f"a {type(result).__name__}")

    node = Node(Type.of(result), forward if forward is cast else function, scan=tape.scan)
    node.args, node.kwargs = replaced(call, Traced, node_of)
    node.label = refusals.users_line()
    tape.add(node)
    viewed = [x for x in traced_in(args) if np.may_share_memory(result, x.sample)]
    for source in viewed:
        source.editable = False
    return Traced(node, result, editable=not viewed)


def _can_fail(function: Callable[..., Any], call: Any) -> bool:
    """Tell whether a call may raise an error for some values and not for others."""
    if isinstance(function, Primitive):
        is_safe = function.name in BASIC and function.name not in ("solve", "inv")
        is_safe = (is_safe or function.name == "matmul") and not traced_in(call[1])
    else:
        is_safe = isinstance(function, np.ufunc) or function in (identity_of, item)
        is_safe |= function is basic_draw
        is_safe |= function is require and isinstance(call[0][1], MispredictionError)
    return not is_safe or any(type(x.sample) is int for x in traced_in(call[0]))


def _part(function: Callable[..., Any], position: int) -> Callable[..., Any]:
    @functools.wraps(function, assigned=("__name__",), updated=())
    def part(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)[position]

    return part


def traced_or_opaque(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Params,
    *,
    whole: Callable[..., Any] | None = None,
) -> Any:
    """Trace through a rule. If it needs real arrays, make it one NumPy call of the program."""
    tape = running_tape()
    start, refused, refused_before = len(tape.nodes), tape.refusals, len(tape.refusals)
    frozen = replaced(args, Traced, lambda x: Traced(node_of(x), x.sample))
    try:
        result = function(*frozen, **kwargs)
        if len(refused) == refused_before or isinstance(handler_of(args), Tensor | None):
            return result
    except (TraceError, TypeError, AttributeError, ValueError, IndexError):
        if handler_of(args) is None or isinstance(handler_of(args), Tensor):
            raise
    del refused[refused_before:]
    tape.drop_since(start)
    return record(whole or function, args, kwargs)
