"""The node of a graph, and the one function that makes nodes from nodes."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_rl.core.modes import INTERCEPTOR, RECORDING
from tinygrad_rl.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError
from tinygrad_rl.operation import NO_PARAMS, Operand, Params, Primitive, Value
from tinygrad_rl.ops.elementwise import identity, stop_gradient
from tinygrad_rl.ops.failures import no_derivative, shape_error, would_drop_gradient
from tinygrad_rl.ops.interface import ArrayInterface
from tinygrad_rl.ops.operands import as_operand, holds_operand, real_array
from tinygrad_rl.ops.registry import VALUE_ONLY

# A node is always made after its inputs, so the order of creation is a topological order.
_next_order = itertools.count().__next__
_new = object.__new__
_SEQUENCES = (list, tuple)


def apply(op: Primitive, operands: tuple[Value, ...], params: Params = NO_PARAMS) -> Tensor:
    """Run a primitive, and record it if a gradient could flow through it."""
    if (interceptor := INTERCEPTOR.get()) is not None:
        return interceptor(op, operands, params)  # type: ignore[no-any-return]

    values = []
    tracked = False
    for operand in operands:
        if isinstance(operand, Tensor):
            values.append(operand._array)
            if operand.requires_grad:
                tracked = True
        elif type(operand) is float or type(operand) is int or type(operand) is bool:
            values.append(operand)  # left as it is, a Python number cannot widen a float32
        else:
            return apply(op, tuple([_as_input(x) for x in operands]), params)

    node = _new(Tensor)
    saved = tuple(values)  # unlike a list, a tuple of arrays costs the cycle collector nothing
    try:
        node._array = op.forward(*saved, **params) if params else op.forward(*saved)
    except ValueError as error:
        raise shape_error(op, saved, params, error) from None
    node.order = _next_order()
    node.name = node._grad = None
    if tracked and op.differentiable and RECORDING.get():
        node.requires_grad = True
        node.op, node.inputs, node.params = op, operands, params
        node._saved = saved
        node.stopped = None
    else:
        node.requires_grad, node.op, node.params = False, None, NO_PARAMS
        node.inputs = node._saved = ()
        if not op.differentiable:
            node.stopped = params.get("reason")
        else:
            node.stopped = "no_grad" if tracked else _inherit_stop(operands, node.order)
    return node


def _as_input(operand: Any) -> Value:
    return operand if type(operand) in (float, int, bool) else as_tensor(operand)


def _inherit_stop(operands: Sequence[Value], order: int) -> str | None:
    """For a step among constants, which leaves no record: tell what, if anything, cut them off."""
    stopped = None
    for operand in operands:
        if isinstance(operand, Tensor):
            if operand.stopped:
                stopped = operand.stopped
            elif RECORDING.get() and not hasattr(operand, "unrecorded_since"):
                operand.unrecorded_since = order
    return stopped


def constant(array: Value, name: str | None = None, stopped: str | None = None) -> Tensor:
    """Return an untracked leaf around an array that nobody else holds, with no check or copy."""
    node = _new(Tensor)
    node._array, node.name, node.stopped, node.order = array, name, stopped, _next_order()
    node.requires_grad, node.op, node.params, node._grad = False, None, NO_PARAMS, None
    node.inputs = node._saved = ()
    return node


def _read_only(value: Value) -> Value:
    if type(value) is not np.ndarray:
        return value
    value.setflags(write=False)
    return value if value.ndim else value[()]


def as_tensor(data: Any) -> Tensor:
    """Return a Tensor as it is, and anything else as a new one."""
    return data if isinstance(data, Tensor) else Tensor(data)


class Tensor(ArrayInterface):
    """An array that never changes, and remembers how it was computed.

    Shape () makes a scalar node. NumPy's functions, operators and methods work on it.

    >>> x = Tensor(3.0, requires_grad=True)
    >>> (x * x + x).backward()
    >>> print(x.grad)
    7.0
    """

    __slots__ = {
        "__weakref__": None,
        # Not _data: np.ma takes any attribute of that name for the value, and would cut the graph.
        "_array": "The value: an array that nothing writes to, a NumPy scalar or a traced value.",
        "_grad": "The gradient, which may share memory with other gradients.",
        "_known_leaf": "If set, a leaf that a backward pass from here was found to reach.",
        "_lent_grad": "The private copy of the gradient that the user was last given.",
        "_saved": "The values that the inputs had when this node was computed.",
        "inputs": "The operands of ``op``: Tensors and Python numbers. Edges point only this way.",
        "name": "What derivations and pictures call this tensor, or None.",
        "op": "The primitive that made this node, or None for a leaf.",
        "order": "Grows with the time of creation.",
        "params": "The settings of ``op``, such as ``axis``.",
        "requires_grad": "Whether gradients flow to this tensor.",
        "stopped": "What cut this value from its graph (such as 'detach'), or None.",
        "unrecorded_since": "If set, the order of its first use among constants alone.",
    }
    _rank = 1
    _apply = staticmethod(apply)

    _array: Value
    _grad: Value
    _known_leaf: Tensor
    _lent_grad: Value
    _saved: Sequence[Value]
    inputs: tuple[Value, ...]
    name: str | None
    op: Primitive | None
    order: int
    params: Params
    requires_grad: bool
    stopped: str | None
    unrecorded_since: int

    def __init__(
        self,
        data: Any,
        requires_grad: bool = False,
        name: str | None = None,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        if isinstance(data, _SEQUENCES) and holds_operand(data):
            data = as_operand(data)
        if not isinstance(data, Operand):
            data = real_array(data, dtype)
        else:
            data = data if isinstance(data, Tensor) else data._plain()
            data = data if dtype is None else data.astype(dtype, copy=False)
        if requires_grad and data.dtype.kind != "f":
            data = data.astype(np.float64)
        self.name, self._grad, self.order = name, None, _next_order()
        self.requires_grad, self.params = requires_grad, NO_PARAMS
        if not isinstance(data, Tensor):
            self._array, self.op, self.stopped = data, None, None
            self.inputs = self._saved = ()
            return
        copy = identity(data)  # made from Tensors, this one stays on their graph
        self._array, self.op, self.order = copy._array, copy.op, copy.order
        self.inputs, self._saved = copy.inputs, copy._saved
        self.requires_grad = requires_grad or copy.requires_grad
        self.stopped = None if self.requires_grad else copy.stopped

    @property
    def data(self) -> Any:
        """The value, as a read-only array or a NumPy scalar. It never changes later."""
        return _read_only(self._array)

    @data.setter
    def data(self, value: Any) -> None:
        raise UnsupportedError(".data cannot be set. Change a Parameter with .assign(value).")

    @property
    def saved(self) -> tuple[Any, ...]:
        """The values that the inputs had when this node was computed, read-only."""
        return tuple(map(_read_only, self._saved))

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

    def _like_me(self, value: Any, purpose: str) -> Value:
        """Return a private copy of a value in this tensor's dtype. Refuse another shape."""
        result = Tensor(value, dtype=self.dtype)._array
        if self.dtype.kind != "f" and Tensor(value).dtype.kind == "f":
            raise DTypeError(f"{purpose} would cut floats to {self.dtype}. Start from floats.")
        if result.shape != self.shape:
            raise ShapeError(
                f"{purpose} of {self.name or 'a tensor'} needs shape {self.shape}, "
                f"and got shape {result.shape}."
            )
        return result

    shape = property(operator.attrgetter("_array.shape"), doc="The length of each axis.")
    dtype = property(operator.attrgetter("_array.dtype"), doc="The NumPy type of the elements.")
    ndim = property(operator.attrgetter("_array.ndim"), doc="The number of axes.")
    size = property(operator.attrgetter("_array.size"), doc="The number of elements.")

    def backward(self, cotangent: Any = None) -> None:
        """Add the gradient of this tensor to ``.grad`` of every leaf that it depends on.

        With more than one element, ``cotangent`` gives the weight of each.
        """
        _backward.accumulate_gradients(self, cotangent)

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

    def item(self) -> Any:
        """Return the only element as a Python number."""
        if self._array.size != 1:
            raise ShapeError(
                f"item() needs one element, and got shape {self.shape}. Pick one, as in t[0], "
                "or use t.data for all."
            )
        return self._array.item()

    def tolist(self) -> Any:
        """Return the value as nested Python lists."""
        return self._array.tolist()

    # The ways out of the graph. Those that a user may take by accident refuse to drop a gradient.

    def _plain(self) -> Value:
        return self.data

    def _call_without_rule(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Params
    ) -> Any:
        refuse_tracked = function not in VALUE_ONLY and RECORDING.get()

        def plain(value: Any) -> Any:
            if isinstance(value, Tensor):
                if refuse_tracked and value.requires_grad:
                    raise no_derivative(function, kwargs)
                return value.data
            return type(value)(map(plain, value)) if type(value) in (list, tuple) else value

        if function.__name__ == "at" and isinstance(args[0], Tensor):
            args[0][...] = None  # ufunc.at writes even to a read-only array: refuse as for t[i] = v
        return function(*map(plain, args), **{key: plain(value) for key, value in kwargs.items()})

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if self.requires_grad and RECORDING.get():
            raise would_drop_gradient(
                "Converting to a NumPy array (np.asarray, np.array, array.dot(t), np.sum([t, t]))",
                "Join a list of Tensors with np.stack, and write array @ t.",
            )
        return np.array(self.data, dtype, copy=copy or None)

    def __float__(self) -> float:
        if self.requires_grad and RECORDING.get():
            raise would_drop_gradient(
                "float(t), as in math.exp(t),", "Use NumPy's functions, such as np.exp(t)."
            )
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        return operator.index(self._array)

    def __bool__(self) -> bool:
        return bool(self._array)

    def __format__(self, spec: str) -> str:
        if not spec:
            return str(self)
        if self.size == 1:
            return format(self.item(), spec)
        return np.array2string(self._array, formatter={"all": lambda x: format(x, spec)})

    def __repr__(self) -> str:
        prefix = f"{type(self).__name__}("
        details = {
            f", dtype={self.dtype}": self.dtype not in (np.float64, np.int64, np.bool_),
            f", name={self.name!r}": self.name is not None,
            f", op={self.op.name}" if self.op else ", requires_grad=True": self.requires_grad,
        }
        shown = self._array
        if not isinstance(shown, Operand):
            shown = np.array2string(np.asarray(shown), separator=", ", prefix=prefix)
        return f"{prefix}{shown}{''.join(text for text, holds in details.items() if holds)})"

    def __reduce__(self) -> tuple[Any, ...]:
        if self.op is not None:
            raise UnsupportedError(
                f"A Tensor computed by {self.op.name} cannot be copied or pickled, since the copy "
                "would pass no gradient to the original's leaves. Use t.detach() for the value."
            )
        state = {"requires_grad": self.requires_grad, "name": self.name, "grad": self._grad}
        return type(self), (self._array,), (getattr(self, "__dict__", None), state)


# The walk needs the class above, and Tensor.backward needs the walk.
from tinygrad_rl.core import backward as _backward  # noqa: E402
