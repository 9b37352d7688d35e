"""The Tensor that users hold, and ``apply``, which every operation on Tensors goes through."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_rl.core.conversions import ConvertibleNode
from tinygrad_rl.core.masks import backpropagate
from tinygrad_rl.core.modes import INTERCEPTOR, RECORDING, WATCH
from tinygrad_rl.core.node import next_order
from tinygrad_rl.core.notes.unrecorded import note_constant, note_copy
from tinygrad_rl.errors import (
    ArgumentError,
    DTypeError,
    NoGraphError,
    ShapeError,
    UnsupportedError,
)
from tinygrad_rl.operation import NO_PARAMS, Operand, Params, Primitive, Value
from tinygrad_rl.ops.elementwise import identity, stop_gradient
from tinygrad_rl.ops.failures import refuse_batched, shape_error
from tinygrad_rl.ops.operands import PYTHON_NUMBERS, private_copy
from tinygrad_rl.ops.provenance import ORIGINS, origin_of, passed_on

_allocate = object.__new__


def new_node(
    value: Value,
    op: Primitive | None = None,
    inputs: tuple[Value, ...] = (),
    saved: Sequence[Value] = (),
    params: Params = NO_PARAMS,
    into: Tensor | None = None,
) -> Tensor:
    """Make a node around a value that nobody else holds. With no ``op``, it is a constant."""
    node = _allocate(Tensor) if into is None else into
    node._array = value
    node.op = op
    node.inputs = inputs
    node._saved = saved
    node.params = params
    node.order = next_order()
    node.requires_grad = op is not None
    node.name = node._grad = node.stopped = None
    return node


def apply(op: Primitive, operands: tuple[Value, ...], params: Params = NO_PARAMS) -> Tensor:
    """Run a primitive forward, and record the step if a gradient could flow through it."""
    if (interceptor := INTERCEPTOR.get()) is not None:  # jit or a check is looking on
        return interceptor(op, operands, params)  # type: ignore[no-any-return]

    values = []
    tracked = False
    for x in operands:
        if isinstance(x, Tensor):
            values.append(x._array)
            tracked = tracked or x.requires_grad
        elif type(x) in PYTHON_NUMBERS:  # left as it is, a Python number cannot widen a float32
            values.append(x)
        else:
            inputs = [x if type(x) in PYTHON_NUMBERS else as_tensor(x) for x in operands]
            return apply(op, tuple(inputs), params)

    saved = tuple(values)  # unlike a list, a tuple of arrays costs the cycle collector nothing
    try:
        value = op.forward(*saved, **params) if params else op.forward(*saved)
    except ValueError as error:
        raise shape_error(op, saved, params, error) from None

    if tracked and op.differentiable and RECORDING.get():
        return new_node(value, op, operands, saved, params)
    return note_constant(new_node(value), op, operands, params, tracked)


def as_tensor(data: Any) -> Tensor:
    """Return a Tensor as it is, and anything else as a new one."""
    return data if isinstance(data, Tensor) else Tensor(data)


def seed_for(root: Tensor, cotangent: Any = None) -> Value:
    """Return the gradient that a walk starts from: the cotangent, or ∂L/∂L = 1 for one number."""
    if cotangent is not None:
        return root._fitted(cotangent, "The cotangent")._array
    value = root._array
    if value.size != 1:
        first = ", ".join("0" * value.ndim)
        raise ShapeError(
            f"A gradient needs one number to differentiate, and got shape {value.shape}. Pick one "
            f"element, as in y[{first}], reduce with y.sum(), or give a cotangent of that shape."
        )
    return np.ones(value.shape, value.dtype) if value.ndim else value.dtype.type(1)


class Tensor(ConvertibleNode):
    """An array that never changes, and remembers how it was computed.

    Shape () makes a scalar node. NumPy's functions, operators and methods work on it.

    >>> x = Tensor(3.0, requires_grad=True)
    >>> (x * x + x).backward()
    >>> print(x.grad)
    7.0
    """

    __slots__ = {
        "__weakref__": None,
        "_grad": "The gradient, which may share memory with other gradients.",
        "_known_leaf": "If set, a leaf that a backward pass from here was found to reach.",
        "_lent_grad": "The private copy of the gradient that the user was last given.",
    }
    _rank = 2
    _apply = staticmethod(apply)  # where ``x * y`` and ``np.tanh(x)`` arrive

    _grad: Value
    _known_leaf: Tensor
    _lent_grad: Value

    def __init__(
        self,
        data: Any,
        requires_grad: bool = False,
        name: str | None = None,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        origin = origin_of(data) if ORIGINS else None
        data = private_copy(data, dtype)
        if origin:
            self._origin = passed_on(origin, data)
        if requires_grad and data.dtype.kind != "f":
            data = data.astype(np.float64)
        if isinstance(data, Tensor):  # made from Tensors, this one stays on their graph
            same = identity(data)
            new_node(same._array, same.op, same.inputs, same._saved, into=self)
            self.stopped = None if requires_grad else same.stopped
        else:
            new_node(data, into=self)
        self.requires_grad = requires_grad or self.op is not None
        self.name = name

    def backward(self, cotangent: Any = None) -> None:
        """Add the gradient of this tensor to ``.grad`` of every leaf that it depends on.

        With more than one element, ``cotangent`` gives the weight of each.
        """
        if not self.requires_grad:
            stop = self.stopped
            cause = f"its graph was cut by {stop}" if stop else "it recorded no graph"
            raise NoGraphError(
                f"backward() has nothing to differentiate: {cause}. Compute it from a Parameter or "
                "a Tensor with requires_grad=True, outside tg.no_grad()."
            )
        seed = seed_for(self, cotangent)
        if isinstance(self._array, Operand) or isinstance(seed, Operand):
            refuse_batched("backward()", self._array, seed)
        grads = backpropagate(self, seed)
        if (watch := WATCH.get()) is not None:
            watch.backward(self, grads)
        for node, grad in grads.items():
            node._grad = grad if node._grad is None or node.op is not None else node._grad + grad

    @property
    def grad(self) -> Any:
        """The gradient from ``backward``, or None. A leaf adds them up; others keep the latest."""
        grad = self._grad
        if type(grad) is np.ndarray and grad is not getattr(self, "_lent_grad", None):
            grad = self._grad = self._lent_grad = grad.copy("K") if grad.ndim else grad[()]
        return grad

    @grad.setter
    def grad(self, value: Any) -> None:
        if value is not None:
            is_zero = type(value) in (int, float) and value == 0  # micrograd's way to reset
            value = self._like_me(np.zeros(self.shape) if is_zero else value, ".grad")
        self._grad = value

    def detach(self) -> Tensor:
        """Return the same value, through which no gradient flows."""
        return apply(stop_gradient, (self,), {"reason": "detach"})

    def named(self, name: str) -> Tensor:
        """Name this tensor for derivations and pictures. A node that has a name keeps it too."""
        if not isinstance(name, str):
            raise ArgumentError(f"A name must be text, and got {name!r}.")
        with_name = self if self.name is None or self.op is None else apply(identity, (self,))
        with_name.name = name
        return with_name

    def _like_me(self, value: Any, purpose: str) -> Value:
        """Return a value in the form in which this tensor can keep it, or its gradient."""
        copy = self._fitted(value, purpose)
        refuse_batched(purpose, copy._array)
        note_copy(self, value, copy.order)
        return copy._array

    def _fitted(self, value: Any, purpose: str) -> Tensor:
        """Return a private copy of a value in this tensor's dtype. Refuse another shape."""
        copy = Tensor(value, dtype=self.dtype)
        if self.dtype.kind != "f" and Tensor(value).dtype.kind == "f":
            raise DTypeError(f"{purpose} would cut floats to {self.dtype}. Start from floats.")
        if copy.shape != self.shape:
            raise ShapeError(
                f"{purpose} of {self.name or 'a tensor'} needs shape {self.shape}, "
                f"and got shape {copy.shape}."
            )
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        if self.op is not None:
            raise UnsupportedError(
                f"A Tensor computed by {self.op.name} cannot be copied or pickled, since the copy "
                "would pass no gradient to the original's leaves. Use t.detach() for the value."
            )
        state = {"requires_grad": self.requires_grad, "name": self.name, "grad": self._grad}
        return type(self), (self._array,), (getattr(self, "__dict__", None), state)
