"""What makes an operand behave like an ndarray: operators, methods and NumPy's dispatch."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from tinygrad_rl.errors import UnsupportedError
from tinygrad_rl.operation import Operand, Params, Primitive
from tinygrad_rl.ops import elementwise, indexing, shapes
from tinygrad_rl.ops.matmul import matmul
from tinygrad_rl.ops.operands import as_operand, as_weak_operand, with_dtype
from tinygrad_rl.ops.registry import DIFFERENTIABLE, our_ufunc
from tinygrad_rl.ops.shapes import Shape

_Operator = Callable[[Any, Any], Any]
_MATRIX = np.matrix

#: ``np.add.reduce`` and its kin are other spellings of these functions.
_UFUNC_METHODS: dict[tuple[np.ufunc, str], Callable[..., Any]] = {
    (np.add, "reduce"): np.sum,
    (np.multiply, "reduce"): np.prod,
    (np.maximum, "reduce"): np.max,
    (np.minimum, "reduce"): np.min,
    (np.add, "accumulate"): np.cumsum,
    (np.multiply, "accumulate"): np.cumprod,
}


def _accepts(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Params) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return ``np.f`` as the method ``t.f``."""

    @functools.wraps(function, assigned=("__name__",), updated=())
    def method(self: ArrayInterface, *args: Any, **kwargs: Any) -> Any:
        return self.__array_function__(function, (), (self, *args), kwargs)

    return method


def _operators(op: Primitive) -> tuple[_Operator, _Operator]:
    """Return the methods behind ``t + x`` and ``x + t``."""

    def direct(self: ArrayInterface, other: Any) -> Any:
        return self._apply(op, (self, other))

    def reflected(self: ArrayInterface, other: Any) -> Any:
        return self._apply(op, (other, self))

    return direct, reflected


def _refuse_matrix() -> NoReturn:
    raise UnsupportedError(
        "* means a matrix product to an np.matrix, and an elementwise one to a Tensor. Convert it "
        "with np.asarray(matrix), and write @ or *."
    )


def _plain_operator(ufunc: np.ufunc, *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: ArrayInterface, *other: Any) -> Any:
        return ufunc(*other, self) if reflected else ufunc(self, *other)

    return method


class ArrayInterface(Operand):
    """The ndarray interface, in terms of primitives.

    A subclass gives ``shape``, ``dtype``, ``_apply``, ``_plain`` and ``_call_without_rule``.
    """

    __slots__ = ()

    if TYPE_CHECKING:

        @property
        def shape(self) -> Shape: ...
        @property
        def dtype(self) -> np.dtype[Any]: ...
        @property
        def ndim(self) -> int: ...
        @property
        def size(self) -> int: ...

    def _call_without_rule(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Params
    ) -> Any:
        """Handle a NumPy call that has no derivative: a comparison, argmax, an FFT."""
        raise NotImplementedError

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method == "__call__":
            if kwargs and kwargs.keys() == {"dtype"} and our_ufunc(ufunc):
                return ufunc(*[with_dtype(as_operand(x), kwargs["dtype"]) for x in inputs])
            ours = None if kwargs else our_ufunc(ufunc)
            if isinstance(ours, Primitive):
                return ours(*inputs)
            if ours is not None:
                return ours(*map(as_weak_operand, inputs))
            return self._call_without_rule(ufunc, inputs, kwargs)
        if method == "outer" and not kwargs:
            a, b = map(as_weak_operand, inputs)
            return ufunc(np.reshape(a, np.shape(a) + (1,) * np.ndim(b)), b)
        if function := _UFUNC_METHODS.get((ufunc, method)):
            return self.__array_function__(function, (), inputs, {"axis": 0, **kwargs})
        return self._call_without_rule(getattr(ufunc, method), inputs, kwargs)

    def __array_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...], kwargs: Params
    ) -> Any:
        ours = DIFFERENTIABLE.get(function)
        if ours is not None:
            if kwargs.get("out", 0) is None:
                kwargs = {key: value for key, value in kwargs.items() if key != "out"}
            try:
                result = ours(*args, **kwargs)
            except TypeError:
                if _accepts(ours.forward if isinstance(ours, Primitive) else ours, args, kwargs):
                    raise
            else:
                if result is not NotImplemented:
                    return result
        return self._call_without_rule(function, args, kwargs)

    __radd__ = _operators(elementwise.add)[1]
    __sub__, __rsub__ = _operators(elementwise.subtract)
    __truediv__, __rtruediv__ = _operators(elementwise.divide)
    __floordiv__, __rfloordiv__ = _operators(elementwise.floor_divide)
    __mod__, __rmod__ = _operators(elementwise.remainder)
    __pow__, __rpow__ = _operators(elementwise.power)
    __matmul__, __rmatmul__ = _operators(matmul)

    __eq__ = _plain_operator(np.equal)
    __ne__ = _plain_operator(np.not_equal)
    __lt__ = _plain_operator(np.less)
    __le__ = _plain_operator(np.less_equal)
    __gt__ = _plain_operator(np.greater)
    __ge__ = _plain_operator(np.greater_equal)
    __and__ = __rand__ = _plain_operator(np.bitwise_and)
    __or__ = __ror__ = _plain_operator(np.bitwise_or)
    __xor__ = __rxor__ = _plain_operator(np.bitwise_xor)
    __invert__ = _plain_operator(np.invert)
    __divmod__ = _plain_operator(np.divmod)
    __rdivmod__ = _plain_operator(np.divmod, reflected=True)
    __hash__ = object.__hash__

    def __add__(self, other: Any) -> Any:
        if type(other) is indexing.SparseGradient:
            return NotImplemented
        return self._apply(elementwise.add, (self, other))

    def __mul__(self, other: Any) -> Any:
        if type(other) is _MATRIX:
            _refuse_matrix()
        return self._apply(elementwise.multiply, (self, other))

    def __rmul__(self, other: Any) -> Any:
        if type(other) is _MATRIX:
            _refuse_matrix()
        return self._apply(elementwise.multiply, (other, self))

    def __neg__(self) -> Any:
        return self._apply(elementwise.negative, (self,))

    def __pos__(self) -> Any:
        return self._apply(elementwise.identity, (self,))

    def __abs__(self) -> Any:
        return self._apply(elementwise.absolute, (self,))

    def __round__(self, ndigits: int = 0) -> Any:
        return elementwise.round_(self, ndigits)

    def __getitem__(self, index: Any) -> Any:
        return self._apply(indexing.gather, (self,), {"index": indexing.as_index(index)})

    def __setitem__(self, index: Any, value: Any) -> None:
        raise UnsupportedError(
            "A Tensor cannot be edited in place, since graphs rely on its value. Build a new one "
            "with np.where, np.stack or tg.scatter_add, or change a Parameter with .assign(value)."
        )

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A scalar Tensor, of shape (), has no length and no rows.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    def reshape(self, *shape: Any, order: str = "C") -> Any:
        """Give the elements a new shape, as a tuple or as separate lengths."""
        wanted = shape[0] if len(shape) == 1 else shape
        return self.__array_function__(np.reshape, (), (self, wanted), {"order": order})

    def transpose(self, *axes: Any) -> Any:
        """Permute the axes, given as a tuple or one by one; by default, reverse them."""
        return shapes.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    T = property(shapes.transpose)
    mT = property(shapes.matrix_transpose)

    all = _method(np.all)
    any = _method(np.any)
    argmax = _method(np.argmax)
    argmin = _method(np.argmin)
    argsort = _method(np.argsort)
    astype = _method(np.astype)
    clip = _method(np.clip)
    copy = _method(np.copy)
    cumprod = _method(np.cumprod)
    cumsum = _method(np.cumsum)
    diagonal = _method(np.diagonal)
    dot = _method(np.dot)
    max = _method(np.max)
    mean = _method(np.mean)
    min = _method(np.min)
    nonzero = _method(np.nonzero)
    prod = _method(np.prod)
    ravel = _method(np.ravel)
    repeat = _method(np.repeat)
    round = _method(np.round)
    squeeze = _method(np.squeeze)
    std = _method(np.std)
    sum = _method(np.sum)
    swapaxes = _method(np.swapaxes)
    take = _method(np.take)
    trace = _method(np.trace)
    var = _method(np.var)
    flatten = ravel
