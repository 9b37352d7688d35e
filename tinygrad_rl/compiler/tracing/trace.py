"""Running a step once on traced values, to learn its program. No weight changes."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from tinygrad_rl import trees
from tinygrad_rl.compiler.tracing import refusals, state
from tinygrad_rl.compiler.tracing.forward_scan import ScanTracer
from tinygrad_rl.compiler.tracing.generators import draws_recorded
from tinygrad_rl.compiler.tracing.leaves import is_input, is_leaf
from tinygrad_rl.compiler.tracing.observer import Content, SlotValues
from tinygrad_rl.compiler.tracing.origins import origin_of
from tinygrad_rl.compiler.tracing.program import Node, fingerprint
from tinygrad_rl.compiler.tracing.state import Slot
from tinygrad_rl.compiler.tracing.tape import TAPE, Tape, TapeHook
from tinygrad_rl.compiler.tracing.traced import (
    BASIC,
    Traced,
    lifted,
    new_input,
    node_of,
    record,
    traced_in,
    traced_or_opaque,
)
from tinygrad_rl.core import Parameter, Tensor, apply, intercept
from tinygrad_rl.core.modes import RECORDING
from tinygrad_rl.errors import TraceError
from tinygrad_rl.operation import PRIMITIVES, Params, Primitive, Value
from tinygrad_rl.ops.elementwise import identity, stop_gradient
from tinygrad_rl.ops.indexing import gather, scatter
from tinygrad_rl.ops.matmul import matmul
from tinygrad_rl.transforms.scan import loops_traced_by

Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclasses.dataclass(eq=False)
class Result:
    """A leaf of what the step returns."""

    node: Node
    is_tensor: bool
    tracked: bool = False
    name: str | None = None


@dataclasses.dataclass
class Trace:
    """A step's program, and how it meets the world."""

    nodes: list[Node]
    arguments: list[Node] = dataclasses.field(default_factory=list)
    #: What the step found in each slot that it read before writing, and what it left in each.
    reads: list[tuple[Slot, Content]] = dataclasses.field(default_factory=list)
    writes: list[tuple[Slot, Content]] = dataclasses.field(default_factory=list)
    #: What the step returned, and the leaves of that which the program computes.
    returned: Any = None
    results: list[Result] = dataclasses.field(default_factory=list)
    #: For each of the leaves of ``returned``, whether it is one of the results.
    computed: list[bool] = dataclasses.field(default_factory=list)
    #: For each scan that could not stay a loop, why not.
    unrolled: list[str] = dataclasses.field(default_factory=list)

    def fingerprint(self) -> Hashable:
        """Return a key that is equal for two traces that compute the same."""
        numbers = {node: k for k, node in enumerate(self.nodes)}
        calls = [(node.name, node.args, node.kwargs) for node in self.nodes]
        slots = [(slot.key, content) for slot, content in self.reads + self.writes]
        texts = [x for x in trees.flatten(self.returned, is_leaf) if isinstance(x, (str, bytes))]
        return fingerprint([calls, slots, [x.node for x in self.results], texts], numbers)


def _operation(
    first_order: int, op: Primitive, operands: tuple[Value, ...], params: Params
) -> Tensor:
    """Run an operation on Tensors."""
    operands = tuple([_holding(x) if isinstance(x, Traced) else x for x in operands])
    for x in operands:
        outside = isinstance(x, Tensor) and x.order < first_order
        if outside and not isinstance(x, Parameter) and x.requires_grad and RECORDING.get():
            raise refusals.outside_graph()
    is_basic = op in _built_in() and op.kind == "elementwise" and op.name in BASIC
    result = apply(op if is_basic or op in _AS_IS else _dispatching(op), operands, params)
    if result.op is not None and result.op is not op:
        result.op = op if op.kind == "move" else _with_fallback(op)
    if isinstance(value := result.data, Traced):
        value.editable = False
    return result


#: These work on traced values as they are, and the engine tells them by their identity.
_AS_IS = (identity, stop_gradient, matmul)


def _dispatching(op: Primitive) -> Primitive:
    """Return a primitive whose ``forward`` hands traced values over, as a call of it does."""
    stand_in = copy.copy(op)
    stand_in.forward = functools.partial(Primitive.__call__, op)
    return stand_in


def _holding(value: Traced) -> Tensor:
    """Return a Tensor operand under which a Python number stays weak."""
    tensor = Tensor(0.0)
    tensor._array = Traced(node_of(value), value.sample)
    return tensor


@functools.cache
def _built_in() -> frozenset[Primitive]:
    return frozenset(PRIMITIVES.values())


def _with_fallback(op: Primitive) -> Primitive:
    """Return a primitive whose rules run as NumPy calls if they cannot be traced."""

    def guarded(rule: Any) -> Any:
        def vjp(*args: Value, **params: Any) -> Value:
            return rule(*args, **params)

        vjp.__name__ = f"{op.name}_vjp"
        return rule and (lambda *args, **params: traced_or_opaque(vjp, args, params))

    rules = tuple(map(guarded, op.vjp)) if isinstance(op.vjp, tuple) else guarded(op.vjp)
    stand_in = copy.copy(op)
    stand_in.vjp = rules
    return stand_in


@contextlib.contextmanager
def _hidden_calls() -> Iterator[None]:
    """Record the calls that dispatch cannot see: a traced index for a constant."""

    def hooked(op: Primitive, forward: Callable[..., Value]) -> Callable[..., Value]:
        def call(*args: Value, **params: Any) -> Value:
            if TAPE.get() is not None and traced_in(params):
                return record(op, args, params)
            return forward(*args, **params)

        return call

    usual = {op: op.forward for op in (gather, scatter)}
    try:
        for op, forward in usual.items():
            op.forward = hooked(op, forward)
        yield
    finally:
        for op, forward in usual.items():
            op.forward = forward


def _argument_names(function: Callable[..., Any], call: Call) -> Iterator[str]:
    """Yield a name for each leaf of a call's arguments."""
    try:
        names = list(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        names = []
    names += ["argument"] * len(call[0])
    for name, value in [*zip(names, call[0], strict=False), *call[1].items()]:
        yield from [name] * len(trees.flatten(value, is_leaf))


def trace(function: Callable[..., Any], call: Call, watch: TapeHook | None = None) -> Trace:
    """Return the program of ``function(*args, **kwargs)``. It runs in the context ``watch``."""
    tape, observer = Tape(caller=trace.__code__, watch=watch), SlotValues()
    result = Trace(tape.nodes, reads=observer.reads)
    names = _argument_names(function, call)

    def stand_in(value: Any) -> Any:
        name = next(names)
        if not is_input(value):
            return value
        is_tensor = isinstance(value, Tensor)
        traced = new_input(value.data if is_tensor else value, name)
        result.arguments.append(traced.node)
        return Tensor(traced) if is_tensor else traced

    token = TAPE.set(tape)
    try:
        given = trees.map_leaves(stand_in, call, is_leaf)
        before = trees.flatten(given, is_leaf)
        with (
            state.observed(observer),
            _hidden_calls(),
            draws_recorded(),
            loops_traced_by(ScanTracer(result.unrolled)),
            intercept(functools.partial(_operation, observer.first_order)),
            np.errstate(all="ignore"),
        ):
            with watch or contextlib.nullcontext():
                # In a context of its own, a step that is cut short leaves no mode switched.
                result.returned = contextvars.copy_context().run(function, *given[0], **given[1])
            if tape.refusals:
                raise _caught(tape.refusals[0])
            _collect_results(result, observer)
        if list(map(id, before)) != list(map(id, trees.flatten(given, is_leaf))):
            raise refusals.changed_state("it edits a list or dict that it was given")
        result.writes = observer.writes()
    except TraceError as error:
        if tape.refusals and _is_caught_by_user(tape.refusals[0], error):
            raise _caught(tape.refusals[0]) from None
        raise
    except Exception as error:
        if not tape.refusals:
            raise
        if isinstance(error.__cause__, TraceError) and not _is_caught_by_user(
            error.__cause__, error
        ):
            raise error.__cause__ from None  # NumPy wraps it, as in array[0] = x
        raise _caught(tape.refusals[0]) from None
    finally:
        TAPE.reset(token)
    return result


def _is_caught_by_user(refusal: BaseException, raised: BaseException) -> bool:
    """A traceback starts at the frame that caught the error. If C code did, it has none."""
    start = refusal.__traceback__
    return refusal is not raised and bool(start and origin_of(start.tb_frame.f_globals) == "user")


def _caught(refusal: TraceError) -> TraceError:
    """Return the error for a step that went on after a refusal, as it would not have eagerly."""
    if isinstance(refusal, refusals.RunEagerly):
        return refusal
    return refusals.RunEagerly(f"The step catches an error that only tracing raises: {refusal}")


def _collect_results(trace: Trace, observer: SlotValues) -> None:
    def collect(leaf: Any) -> Any:
        if isinstance(leaf, Parameter) and observer.is_local(leaf):
            raise refusals.changed_state("it makes and returns a new Parameter")
        computed = isinstance(leaf, Traced) or is_input(leaf)
        trace.computed.append(computed)
        if not computed:
            if not (leaf is None or isinstance(leaf, (str, bytes, Parameter))):
                raise TraceError(
                    f"The step returned a {type(leaf).__name__}, which jit cannot rebuild. Return "
                    "Tensors, arrays and numbers, in tuples, lists, dicts or dataclasses."
                )
            return leaf
        if isinstance(leaf, Tensor):
            result = Result(node_of(lifted(leaf.data)), True, leaf.requires_grad, leaf.name)
        else:
            result = Result(node_of(lifted(leaf)), False)
        trace.results.append(result)
        return _PLACEHOLDER

    trace.returned = trees.map_leaves(collect, trace.returned, is_leaf)


#: Stands for a result. It is an array, so that a dataclass that holds it is still a container.
_PLACEHOLDER = np.zeros(0)
