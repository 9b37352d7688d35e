"""The user's level of a graph: which nodes one call of a module or a function made.

A call leaves a note on its result, so that a derivation or a picture can show it as one step.
"""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, cast, overload

from tinygrad_rl import trees
from tinygrad_rl.core.modes import INTERCEPTOR, RECORDING, WATCH
from tinygrad_rl.core.node import GraphNode, next_order
from tinygrad_rl.core.notes.unrecorded import NotedNode
from tinygrad_rl.errors import ArgumentError

_Function = TypeVar("_Function", bound=Callable[..., Any])


class NamedCall(NamedTuple):
    """One call of a Module, of a function of NumPy's, or of one marked with ``named_step``."""

    function: Any
    #: The nodes that the call made have an ``order`` above this, up to that of its result.
    since: int
    #: As given, but with None for a Tensor that no graph holds any more.
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @property
    def name(self) -> str:
        """What the user calls it: "var", "Conv2d"."""
        return getattr(self.function, "__name__", type(self.function).__name__)

    @property
    def formula(self) -> str | None:
        """How its author writes it, with {0}, {1} for its arguments, or None."""
        formula = getattr(self.function, "formula", None)
        return formula if isinstance(formula, str) else None


def call_and_note(
    run: Callable[..., Any], function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Any:
    """Return ``run(*args, **kwargs)``, and note on it that it is a call of ``function``."""
    since = next_order()
    result = run(*args, **kwargs)
    if RECORDING.get() or INTERCEPTOR.get() is not None:
        note_call(result, function, since, args, kwargs)
    if (watch := WATCH.get()) is not None and watch.calls is not None:
        watch.calls.append((function, args, kwargs, result))
    return result


def note_call(
    result: Any, function: Any, since: int, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> None:
    """Note a call on each new node that it returned. A constant has no steps to show."""
    if type(result) is tuple:
        for part in result:
            note_call(part, function, since, args, kwargs)
    elif (
        isinstance(result, NotedNode)
        and result.order > since
        and (result.op is not None or INTERCEPTOR.get() is not None)
    ):
        note = (function, since, [*map(_weak, args)], kwargs and _weak(kwargs))
        result._calls = (note, *getattr(result, "_calls", ()))


def _weak(value: Any) -> Any:
    """A call may detach its argument, and then must not keep the graph behind that alive."""
    if isinstance(value, GraphNode):
        return weakref.ref(value) if value.op or value.requires_grad else value
    return trees.map_leaves(_weak, value) if trees.children(value) else value


def _strong(value: Any) -> Any:
    return value() if type(value) is weakref.ref else value


def calls_of(node: GraphNode) -> list[NamedCall]:
    """Return the calls that returned a node, the outermost first."""
    return [
        NamedCall(function, since, *trees.map_leaves(_strong, (tuple(args), dict(kwargs))))
        for function, since, args, kwargs in getattr(node, "_calls", ())
    ]


@overload
def named_step(function: _Function, /) -> _Function: ...
@overload
def named_step(
    *, name: str | None = None, formula: str | None = None
) -> Callable[[_Function], _Function]: ...
def named_step(function: Any = None, /, *, name: Any = None, formula: Any = None) -> Any:
    """Make derivations and pictures show each call of a function as one step, as for a Module.

    >>> import tinygrad_rl as tg
    >>> @named_step
    ... def swish(x):
    ...     return x * tg.sigmoid(x)
    >>> [call.name for call in calls_of(swish(tg.Parameter(1.0)))]
    ['swish']
    """
    if function is None:
        return functools.partial(named_step, name=name, formula=formula)
    if not callable(function):
        raise ArgumentError(
            f"named_step decorates a function, and got {function!r:.60}. To give a name, write "
            '@tg.named_step(name="...").'
        )

    @functools.wraps(function)
    def step(*args: Any, **kwargs: Any) -> Any:
        return call_and_note(function, step, args, kwargs)

    step.__name__ = name or step.__name__
    cast(Any, step).formula = formula
    return step
