"""What an operation is, and the table of the built-in ones.

A rule is a plain NumPy expression, so the same rule runs on arrays (first derivatives), on Tensors
(higher derivatives) and on traced values (``jit``).
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np

#: An array, a NumPy or Python number, or an ``Operand``: whatever a rule can compute with.
Value: TypeAlias = Any
Axes: TypeAlias = tuple[int, ...]
#: The settings of one call, such as ``axis``. No gradient flows to them.
Params: TypeAlias = Mapping[str, Any]
#: ``rule(g, out, *inputs, **params)``, where g is the gradient that has reached ``out``.
Rule: TypeAlias = Callable[..., Value]
#: ``elementwise``: each output element depends on the input elements broadcast to its position.
#: ``move``: each output element is a copy of an input element, or a plain sum of some.
#: ``scan``: a compiled loop. Its ``pull_back_masked`` takes the careful walk through its steps.
Kind: TypeAlias = Literal["elementwise", "move", "reduction", "linalg", "random", "custom", "scan"]

NO_PARAMS: Params = MappingProxyType({})


class Operand:
    """A value that takes over the primitives that are called on it."""

    __slots__ = ()

    #: Where several kinds of operand meet in one call, the highest rank handles it: a tracer of
    #: ``jit`` has 0, a batched value of ``vmap`` 1, and a Tensor 2.
    _rank: ClassVar[int] = 0

    @staticmethod
    def _apply(op: Primitive, operands: tuple[Value, ...], params: Params = NO_PARAMS) -> Any:
        """Run a primitive on operands, of which at least one is of this class."""
        raise NotImplementedError

    def _plain(self) -> Value:
        """Return the value with no gradient attached, for use as an index or a flag."""
        raise NotImplementedError

    def _require(self, error: Exception) -> None:
        """Raise an error unless all these flags are true, whenever their values are known."""
        raise NotImplementedError

    def _call_users(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Params
    ) -> Any:
        """Call a function of a user's primitive, which may need real arrays."""
        return function(*args, **kwargs)

    def _rarely(self) -> bool:
        """Tell whether this flag may be true. It seldom is, and True is always a safe answer."""
        return True


@dataclass(slots=True, eq=False, repr=False)
class Primitive:
    """An operation with a derivative rule of its own.

    ``forward(*inputs, **params)`` computes the output y. A rule, ``rule(g, y, *inputs, **params)``,
    is given g = ∂L/∂y and returns g · ∂y/∂x for one input x: a vector-Jacobian product, or VJP.
    ``vjp`` is a tuple with one rule for each input (None where no gradient flows), or one rule
    that returns the gradients of all inputs. A rule need not undo broadcasting or cast.
    """

    name: str
    forward: Callable[..., Value]
    vjp: tuple[Rule | None, ...] | Rule
    kind: Kind
    #: How a formula writes the operation: "σ", "+".
    symbol: str
    #: How a formula writes the derivative by each input. {0}, {1} and {2} stand for the inputs and
    #: {out} for the output, and {delta} for that setting. For a reduction it is the slope by one
    #: term. With none, a derivation writes symbol'(x) or ∂symbol/∂x.
    slopes: tuple[str, ...] = ()
    #: For an operation that chooses: ``chosen(position, *inputs)`` marks where an input was taken.
    chosen: Callable[..., Value] | None = None
    #: Whether the result can leave input elements out, as ``where``, ``max`` and an index do.
    selects: bool = False
    #: False if no input has a rule, so that the result needs no place in a graph.
    differentiable: bool = field(init=False)

    def __post_init__(self) -> None:
        self.differentiable = callable(self.vjp) or any(self.vjp)
        self.selects = self.selects or self.chosen is not None

    def __call__(self, *operands: Value, **params: Any) -> Value:
        handler = operands[0] if len(operands) == 1 else handler_of(operands)
        if isinstance(handler, Operand):
            return handler._apply(self, operands, params)
        return self.forward(*operands, **params)

    def rules(self, args: Sequence[Value], params: Params) -> Sequence[Rule | None]:
        """Return the rule of each input, for one call. A joint rule runs here, once for all."""
        if type(self.vjp) is tuple:
            return self.vjp
        shares = self.vjp(*args, **params)  # type: ignore[operator]
        return [lambda *_, _share=share, **__: _share for share in shares]

    def has_rule(self, position: int) -> bool:
        """Tell whether a gradient can flow to one input."""
        return callable(self.vjp) or self.vjp[position] is not None

    def __repr__(self) -> str:
        return f"<primitive {self.name}>"


def handler_of(operands: Sequence[Value]) -> Operand | None:
    """Return the operand that handles a call, or None if all are plain values."""
    handler = None
    for operand in operands:
        if isinstance(operand, Operand) and (handler is None or operand._rank > handler._rank):
            handler = operand
    return handler


def rarely(flag: Value) -> bool:
    """Return a flag's truth. ``jit`` takes it for false, and checks that on each call."""
    return flag._rarely() if isinstance(flag, Operand) else bool(flag)


def raise_unless(flags: Value, error: Exception) -> None:
    """Raise an error unless all flags are true. Under ``jit``, each call makes the check."""
    if isinstance(flags, Operand):
        flags._require(error)
    elif not np.all(flags):
        raise error


#: Every built-in primitive, by name. The tests and the list in the docs are driven by it.
PRIMITIVES: dict[str, Primitive] = {}


def builtin(
    name: str,
    forward: Callable[..., Value],
    *rules: Rule | None,
    kind: Kind = "elementwise",
    joint: Rule | None = None,
    symbol: str | None = None,
    cls: type[Primitive] = Primitive,
    **details: Any,
) -> Primitive:
    """Declare a built-in primitive, with a rule for each input or a ``joint`` one for all."""
    op = cls(name, forward, joint or rules, kind, symbol or name, **details)
    PRIMITIVES[name] = op
    return op
