"""The Tensors that a compiled step returns: values whose graph was left behind in native code."""

from typing import Any, NoReturn

import numpy as np

from tinygrad_rl import trees
from tinygrad_rl.compiler.script import Script
from tinygrad_rl.compiler.tracing.leaves import is_input, is_leaf
from tinygrad_rl.core import Tensor
from tinygrad_rl.core.tensor import new_node
from tinygrad_rl.errors import NoGraphError, ShapeError
from tinygrad_rl.operation import NO_PARAMS, Primitive, Value


def _no_gradient(*values: Value) -> NoReturn:
    raise NoGraphError(
        "The result of a compiled step has no graph to differentiate. Call backward() or tg.grad "
        "inside the step, or use result.detach() to treat it as a constant."
    )


#: Stands where the graph would be, so that a gradient is refused and not dropped.
_JIT = Primitive("jit", _no_gradient, _no_gradient, "custom", "jit")
_new = object.__new__


class _Tracked(Tensor):
    """A result that would be tracked. With no graph to cut, it converts and copies freely."""

    __slots__ = ()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.data, dtype, copy=copy or None)

    def __float__(self) -> float:
        return float(self.item())

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, (self._array, False, self.name)


_Tracked.__name__ = "Tensor"


class Stack:
    """The results of a scan, whose rows may come from several programs and from eager calls."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._first: Any = None
        self._arrays: list[Any] | None = None

    def arrays_for(self, returned: Any, row: int) -> list[Any]:
        """Return an array of all rows for each result, given what one call returns."""
        values = _values_in(returned)
        if self._arrays is None:
            self._first = returned
            self._arrays = [np.empty((self._count, *x.shape), x.dtype) for x in values]
        elif [(x.shape, x.dtype) for x in values] != [(x.shape[1:], x.dtype) for x in self._arrays]:
            raise ShapeError(f"scan cannot stack results whose shapes change at row {row}.")
        return self._arrays

    def put(self, returned: Any, row: int) -> None:
        """Keep what an eager call has returned."""
        for array, value in zip(self.arrays_for(returned, row), _values_in(returned), strict=True):
            array[row] = value

    def result(self) -> Any:
        """Return what a call returns, with each result as an array of all rows."""
        arrays = iter(self._arrays or ())

        def stacked(leaf: Any) -> Any:
            if not is_input(leaf):
                return leaf
            if isinstance(leaf, Tensor):
                return result_tensor(next(arrays), leaf.requires_grad, None)
            return next(arrays)

        return trees.map_leaves(stacked, self._first, is_leaf)


def _values_in(returned: Any) -> list[Any]:
    leaves = filter(is_input, trees.flatten(returned, is_leaf))
    return [np.asarray(x.data if isinstance(x, Tensor) else x) for x in leaves]


def result_tensor(data: Value, tracked: bool, name: str | None) -> Tensor:
    """Return a Tensor that holds an array which nothing else does."""
    tensor = new_node(data, _JIT, (), (), NO_PARAMS, _new(_Tracked)) if tracked else new_node(data)
    tensor.name = name
    return tensor


def result_expression(script: Script, data: str, tracked: bool, name: str | None) -> str:
    """Return the code for ``result_tensor``. A loss, the usual result, is spared that call."""
    known = script.name
    if not tracked or name is not None:
        return f"{known(result_tensor)}({data}, {tracked}, {known(name)})"
    into = f"{known(_new)}({known(_Tracked)})"
    return f"{known(new_node)}({data}, {known(_JIT)}, (), (), {known(NO_PARAMS)}, {into})"
