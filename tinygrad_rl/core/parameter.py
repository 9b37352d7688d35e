"""The only values that change."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Self

from numpy.typing import DTypeLike

from tinygrad_rl.core.modes import RECORDING, no_grad
from tinygrad_rl.core.notes.unrecorded import note_copy
from tinygrad_rl.core.tensor import Tensor
from tinygrad_rl.errors import ArgumentError, UnsupportedError
from tinygrad_rl.operation import Value


class Parameter(Tensor):
    """A leaf whose value can be replaced. Graphs built earlier keep the value that they used.

    >>> w = Parameter([0.3, 0.5], name="w")
    >>> w.assign(w.data * 2)
    >>> w.data
    array([0.6, 1. ])
    """

    __slots__ = {"_lent": "Set by ``jit``: how to fetch each value that compiled code keeps."}

    def __init__(
        self,
        data: Any,
        name: str | None = None,
        *,
        requires_grad: bool = True,
        dtype: DTypeLike | None = None,
    ) -> None:
        with no_grad():
            super().__init__(data, requires_grad, name, dtype=dtype)
        self.stopped = None
        note_copy(self, data, self.order)

    def assign(self, value: Any) -> None:
        """Replace the value by one of the same shape. The dtype stays."""
        self._array = self._like_me(value, "assign")

    def adopt(self, array: Value) -> None:
        """Do ``assign`` with no check or copy, for an array that nothing will write to."""
        self._array = array

    def _update(self, symbol: str, value: Tensor) -> Self:
        if RECORDING.get():
            raise UnsupportedError(
                f"p {symbol}= x is ambiguous on a Parameter. To change the weight, write "
                f"p.assign(p.data {symbol} x), or do it under tg.no_grad(). To compute with it, "
                f"write y = p {symbol} x."
            )
        self.assign(value)
        return self

    def __iadd__(self, other: Any) -> Self:
        return self._update("+", self + other)

    def __isub__(self, other: Any) -> Self:
        return self._update("-", self - other)

    def __imul__(self, other: Any) -> Self:
        return self._update("*", self * other)

    def __itruediv__(self, other: Any) -> Self:
        return self._update("/", self / other)

    def __ifloordiv__(self, other: Any) -> Self:
        return self._update("//", self // other)

    def __imod__(self, other: Any) -> Self:
        return self._update("%", self % other)

    def __ipow__(self, other: Any) -> Self:
        return self._update("**", self**other)

    def __imatmul__(self, other: Any) -> Self:
        return self._update("@", self @ other)


class Setting:
    """A Python number that changes between steps, such as a learning rate or a step count.

    ``jit`` reads it afresh on each call, where a change of any other number would mean a new trace.
    """

    __slots__ = ("__weakref__", "_lent", "value")

    def __init__(self, value: float) -> None:
        self.value: Value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.value,)


def parameter_list(params: Any) -> list[Parameter]:
    """Return each Parameter once."""
    if isinstance(params, Tensor):
        params = [params]
    if hasattr(params, "parameters") or not isinstance(params, Iterable):
        raise ArgumentError(
            f"Expected Parameters, such as net.parameters(), and got a {type(params).__name__}."
        )
    if isinstance(params, (set, frozenset)):
        raise ArgumentError(
            "Expected Parameters in some order, and got a set, whose order differs from run to "
            "run. Pass a list, or net.parameters()."
        )
    found = list(params)
    for item in found:
        if not isinstance(item, Parameter):
            advice = "Use net.parameters(), or make it with tg.Parameter(value)."
            if isinstance(item, dict):
                advice = "For the Parameters of all groups, use opt.params."
            raise ArgumentError(f"Expected Parameters, and got a {type(item).__name__}. {advice}")
    return list(dict.fromkeys(found))
