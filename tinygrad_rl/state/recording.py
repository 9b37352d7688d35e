"""Running a function to look at it: every step is recorded, and nothing is changed.

A graph holds only the steps that a gradient could flow through. A recording also has those on
constants, those under ``no_grad`` and those behind ``detach``.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from tinygrad_rl.core import Tensor, apply, as_tensor, enable_grad, intercept
from tinygrad_rl.core.modes import RECORDING
from tinygrad_rl.core.notes.comparisons import FOLLOWING
from tinygrad_rl.core.tensor import new_node
from tinygrad_rl.core.threads import mode_variable
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.operation import Params, Primitive, Value
from tinygrad_rl.state.greedy import join_choosers
from tinygrad_rl.state.isolation import Isolation

#: True while a function is recorded. Code that takes a short cut on plain arrays should then not.
RECORDS_ALL: ContextVar[bool] = mode_variable("records_all", False)


@dataclass
class Recording:
    """What one call of a function did."""

    result: Any = None
    #: For each result that no graph explains, a twin with its operation and its inputs.
    histories: dict[Tensor, Tensor] = field(default_factory=dict)

    def join(self) -> None:
        """Give each of those results its history, so that it is a step of the graph.

        It stays untracked, so backprop still does not enter it.
        """
        for node, twin in self.histories.items():
            if not node.requires_grad:  # or else the function made it a leaf of its own
                node.op, node.inputs, node._saved = twin.op, twin.inputs, twin.saved
                node.params = twin.params
                node.stopped = node.stopped or twin.stopped
                for x in twin.inputs:  # this use of a constant is on record after all
                    if getattr(x, "unrecorded_since", None) == node.order:
                        del x.unrecorded_since


@contextlib.contextmanager
def recording(
    function: Callable[..., Any],
    args: tuple[Any, ...] = (),
    kwargs: Params | None = None,
    on_step: Callable[[Tensor], None] | None = None,
) -> Iterator[Recording]:
    """Call a function, and undo what it changed at the end of the ``with`` block."""
    found = Recording()

    def record(op: Primitive, operands: tuple[Value, ...], params: Params) -> Tensor:
        isolation.notice(op, operands, params)
        inputs = tuple(x if type(x) in (bool, int, float) else as_tensor(x) for x in operands)
        result = apply(op, inputs, params)
        if result.op is None and op.kind != "random":
            saved = [x.data if isinstance(x, Tensor) else x for x in inputs]
            twin = found.histories[result] = new_node(result.data, op, inputs, saved, params)
            twin.stopped = None if RECORDING.get() else "no_grad"
        if on_step is not None:
            on_step(result)
        return result

    with Isolation(function, args, kwargs) as isolation:
        for leaf in isolation.leaves():
            if hasattr(
                leaf, "_read"
            ):  # an earlier pass compared it, which says nothing of this one
                del leaf._read
        token = RECORDS_ALL.set(True)
        try:
            with enable_grad(), intercept(record):
                found.result = function(*args, **kwargs or {})
        finally:
            RECORDS_ALL.reset(token)
        yield found


def recorded(subject: Any, caller: str) -> Any:
    """Return what a function returns, with all its steps in the graph. Other things pass through.

    >>> x = Tensor(3.0)
    >>> (x * 2).op, recorded(lambda: x * 2, "explain").op
    (None, <primitive multiply>)
    """
    refuse_torch(subject, caller)
    if not callable(subject):
        return subject
    try:
        inspect.signature(getattr(subject, "forward", subject), follow_wrapped=False).bind()
    except (TypeError, ValueError):
        raise ArgumentError(
            f"{caller} needs a Tensor or a function of no arguments, and got a module or a "
            "function that takes some. Give it an input: f(x), or lambda: f(x)."
        ) from None
    token = FOLLOWING.set(True)
    try:
        with recording(subject) as found:
            found.join()
    finally:
        FOLLOWING.reset(token)
    refuse_torch(found.result, caller)
    parts = found.result if isinstance(found.result, (tuple, list, dict)) else [found.result]
    outputs = [
        x for x in (parts.values() if type(parts) is dict else parts) if isinstance(x, Tensor)
    ]
    if not outputs:
        raise ArgumentError(
            f"The function given to {caller} must return a Tensor, and returned "
            f"{type(found.result).__name__}. Return the result itself, not its .item() or .data."
        )
    join_choosers(outputs)
    return found.result


def refuse_torch(subject: Any, caller: str) -> None:
    """Point the owner of a PyTorch tensor or module to the way in."""
    if any(kind.__module__.partition(".")[0] == "torch" for kind in type(subject).__mro__):
        raise ArgumentError(
            f"{caller} reads tinygrad_rl's own graphs, and got a PyTorch {type(subject).__name__}. "
            "Convert the model with net = nn.from_torch(module, example), and compute with net."
        )
