"""The ways out of a graph. Those that a user may take by accident refuse to drop a gradient."""

import opcode
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

from tinygrad_rl.core.modes import RECORDING
from tinygrad_rl.core.node import GraphNode, next_order, read_only
from tinygrad_rl.core.notes.calls import note_call
from tinygrad_rl.core.notes.comparisons import COMPARISONS, note_comparison, note_exit, note_reading
from tinygrad_rl.core.notes.unrecorded import NotedNode
from tinygrad_rl.errors import ShapeError, UnsupportedError
from tinygrad_rl.operation import Operand, Params, Value
from tinygrad_rl.ops.detours import detour
from tinygrad_rl.ops.failures import INSTEAD, Missing, no_derivative, would_drop_gradient
from tinygrad_rl.ops.interface import ArrayInterface
from tinygrad_rl.ops.registry import VALUE_ONLY

_NO_EDIT = (
    ".data cannot be set or edited, since graphs rely on it. Change a Parameter with "
    "p.assign(value), as in p.assign(p.data - step)."
)
_PLAIN_SETTINGS = {"axis", "keepdims", "kind", "stable", "rtol", "atol"}
#: How Python begins ``t.data -= x``: it keeps a second reference to t, for the later store.
_AUGMENTED = bytes([opcode.opmap["COPY"], 1, opcode.opmap["LOAD_ATTR"]])


def _is_editing(caller: FrameType) -> bool:
    """Spot ``t.data -= x``, which NumPy would refuse first, and with no advice."""
    return caller.f_code.co_code.startswith(_AUGMENTED, caller.f_lasti - 2)


class ConvertibleNode(NotedNode):
    """A node that can be read as an array, a number or text."""

    __slots__ = {"name": "What derivations and pictures call this tensor, or None."}

    name: str | None

    @property
    def data(self) -> Any:
        """The value, as a read-only array or a NumPy scalar. It never changes later."""
        caller = sys._getframe(1)
        if _is_editing(caller):
            raise UnsupportedError(_NO_EDIT)
        if self.op and not caller.f_globals.get("__name__", "").startswith("tinygrad_rl."):
            note_reading(self, next_order())
        return read_only(self._array)

    @data.setter
    def data(self, value: Any) -> None:
        raise UnsupportedError(_NO_EDIT)

    def item(self) -> Any:
        """Return the only element as a Python number, through which no gradient flows."""
        if self._array.size != 1:
            raise ShapeError(
                f"item() needs one element, and got shape {self.shape}. Pick one, as in t[0], "
                "or use t.data for all."
            )
        self._note_exit()
        return self._array.item()

    def tolist(self) -> Any:
        """Return the value as nested Python lists, through which no gradient flows."""
        self._note_exit()
        return self._array.tolist()

    def _note_exit(self) -> None:
        if getattr(self, "_grad", None) is None:  # after backward(), the forward pass is over
            note_exit(self)

    def __array_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...], kwargs: Params
    ) -> Any:
        since = next_order()
        result = ArrayInterface.__array_function__(self, function, types, args, kwargs)
        if getattr(result, "order", since) > since + 1:  # one primitive is one step already
            note_call(result, function, since, args, kwargs)
        return result

    def _plain(self) -> Value:
        return read_only(self._array)

    def _call_without_rule(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Params
    ) -> Any:
        refuse_tracked = function not in VALUE_ONLY and RECORDING.get()

        def plain(value: Any) -> Any:
            if isinstance(value, ConvertibleNode):
                if refuse_tracked and value.requires_grad:
                    raise no_derivative(function, kwargs)
                return value.data
            return type(value)(map(plain, value)) if type(value) in (list, tuple) else value

        if function.__name__ == "at" and isinstance(args[0], GraphNode):
            args[0][...] = None  # ufunc.at writes even to a read-only array: refuse as for t[i] = v
        result = function(*map(plain, args), **{key: plain(value) for key, value in kwargs.items()})
        if function in COMPARISONS and kwargs.keys() <= _PLAIN_SETTINGS:
            return note_comparison(result, function, args, kwargs)
        return result

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if self.requires_grad and RECORDING.get():
            if found := detour():
                raise would_drop_gradient(f"{found[0]} converts to arrays, so it", found[1])
            raise would_drop_gradient(
                "Converting to a NumPy array (np.asarray, np.array, array.dot(t), array[:] = t)",
                "Join a list of Tensors with np.stack, and write array @ t.",
            )
        return np.array(self.data, dtype, copy=copy or None)

    def __float__(self) -> float:
        if self.requires_grad and RECORDING.get():
            raise would_drop_gradient(
                "float(t), as in math.exp(t) or array[i] = t,",
                "Use NumPy's functions, such as np.exp(t), and build an array with np.stack.",
            )
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        return operator.index(self._array)

    def __bool__(self) -> bool:
        self._note_exit()
        return bool(self._array)

    def __format__(self, spec: str) -> str:
        if not spec:
            return str(self)
        if self.size == 1:
            return format(self.item(), spec)
        return np.array2string(self._array, formatter={"all": lambda x: format(x, spec)})

    def __dir__(self) -> set[str]:
        return set(super().__dir__()) - INSTEAD.keys()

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


for _name in INSTEAD:
    setattr(ConvertibleNode, _name, Missing(_name))
