"""The operators of a tracer, under which Python numbers behave as they do eagerly."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_rl.compiler.tracing.origins import is_user_asking
from tinygrad_rl.compiler.tracing.program import NUMBERS, Node
from tinygrad_rl.compiler.tracing.python_numbers import require_ordinary
from tinygrad_rl.ops.interface import ArrayInterface


def _python_operator(name: str, function: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """Return an operator under which Python numbers stay Python numbers, as they do eagerly."""
    usual = getattr(ArrayInterface, f"__{name}__")
    reflected = function is None and name.startswith("r")
    on_numbers = function or getattr(operator, f"__{name[reflected:]}__")

    def method(self: Operators, *other: Any) -> Any:
        if all(map(is_weak, (self, *other))):
            return self._record(on_numbers, (*other, self) if reflected else (self, *other))
        return usual(self, *other)

    return method


def _checked(name: str, method: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """Return an operator that holds the user's arithmetic on Python numbers to Python's rules."""
    usual = method or getattr(ArrayInterface, f"__{name}__")
    reflected = name.startswith("r") and name not in ("round", "rshift")

    def operator_of_tracer(self: Operators, *other: Any) -> Any:
        operands = (*other, self) if reflected else (self, *other)
        if all(map(is_weak, operands)) and is_user_asking("in_place"):
            require_ordinary(
                name[reflected:], operands, tuple([getattr(x, "sample", x) for x in operands])
            )
        return usual(self, *other)

    return operator_of_tracer


def _shifts(name: str, ufunc: np.ufunc) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return the methods behind ``x << n`` and ``n << x``, which Tensors do not have."""

    def shift(tracer: Operators, a: Any, b: Any) -> Any:
        if is_weak(a) and is_weak(b):
            return tracer._record(getattr(operator, name), (a, b))
        return ufunc(a, b)

    return lambda a, b: shift(a, a, b), lambda b, a: shift(b, a, b)


class Operators(ArrayInterface):
    """The base of the tracer that gives it arithmetic and comparisons."""

    __slots__ = ()
    node: Node

    def _record(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        raise NotImplementedError

    __lt__, __le__, __gt__, __ge__, __eq__, __ne__, __invert__, __pos__ = map(
        _python_operator, ("lt", "le", "gt", "ge", "eq", "ne", "invert", "pos")
    )
    __and__, __or__, __xor__, __rand__, __ror__, __rxor__ = map(
        _python_operator, ("and", "or", "xor", "rand", "ror", "rxor")
    )
    __add__, __sub__, __mul__, __truediv__, __pow__, __neg__, __divmod__ = map(
        _checked, ("add", "sub", "mul", "truediv", "pow", "neg", "divmod")
    )
    __radd__, __rsub__, __rmul__, __rtruediv__, __rpow__, __rdivmod__ = map(
        _checked, ("radd", "rsub", "rmul", "rtruediv", "rpow", "rdivmod")
    )
    __floordiv__, __rfloordiv__, __mod__, __rmod__ = (
        _checked(name, _python_operator(name)) for name in ("floordiv", "rfloordiv", "mod", "rmod")
    )
    __lshift__, __rlshift__ = map(_checked, ("lshift", "rlshift"), _shifts("lshift", np.left_shift))
    __rshift__, __rrshift__ = map(
        _checked, ("rshift", "rrshift"), _shifts("rshift", np.right_shift)
    )
    __abs__ = _checked("abs", _python_operator("abs", abs))
    __round__ = _checked("round", _python_operator("round", round))


def is_traced_number(value: Any) -> bool:
    """Tell a tracer that stands for a Python number."""
    return isinstance(value, Operators) and value.node.type.weak


def is_weak(value: Any) -> bool:
    """Tell a Python number, traced or not."""
    return type(value) in NUMBERS or is_traced_number(value)
