"""Wording for operations that cannot be done."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tinygrad_rl.errors import ShapeError, UnsupportedError
from tinygrad_rl.operation import PRIMITIVES, Operand, Params, Primitive, Value
from tinygrad_rl.ops.registry import DIFFERENTIABLE

_ADVICE = {
    "matmul": "It takes (..., n, k) @ (..., k, m), or a vector of length k on either side.",
    "concatenate": "They must agree on every axis but the one that is joined.",
    "stack": "They must all be the same.",
}
_BROADCAST_ADVICE = "Counted from the last axis, lengths must be equal or 1 to broadcast."
#: For the methods that users bring from PyTorch and micrograd.
INSTEAD = {
    **{name: f"np.{name}(t)" for name in ("abs", "exp", "log", "sqrt", "tanh")},
    **{name: f"tg.{name}(t)" for name in ("relu", "sigmoid", "softmax")},
    "float": "t.astype(np.float32)",
    "gather": "np.take_along_axis(t, index, axis)",
    "numpy": "t.data",
    "unsqueeze": "np.expand_dims(t, axis)",
    "values": "t.max(axis) alone, which gives no indices",
}


def shape_error(op: Primitive, values: Sequence[Value], params: Params, error: Exception) -> Any:
    """Return a ShapeError that names the shapes, or the error itself if shapes are not at fault."""
    shapes = [np.shape(value) for value in values]
    advice = _ADVICE.get(op.name) if PRIMITIVES.get(op.name) is op else None
    if type(error) is not ValueError or op.kind == "custom":
        return error
    if op.kind == "elementwise":
        if "broadcast" not in str(error):
            return error
        advice = _BROADCAST_ADVICE
    shown = shapes if len(shapes) <= 3 else list(dict.fromkeys(shapes))[:4]
    given = ("shapes " if len(shapes) > 1 else "shape ") + " and ".join(map(str, shown))
    settings = "".join(f", {key}={params[key]}" for key in ("shape", "axis") if key in params)
    return ShapeError(f"{op.name} got {given}{settings}. {advice or f'NumPy says: {error}'}")


def name_of(function: Callable[..., Any]) -> str:
    """Return a function's name as a user would type it: np.fft.fft, np.add.at."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, np.ufunc):
        return f"{name_of(owner)}.{function.__name__}"
    module = getattr(function, "__module__", None) or ""
    if getattr(np, function.__name__, None) is function:
        module = "numpy"
    return f"{module.replace('numpy', 'np', 1)}.{function.__name__}".lstrip(".")


def would_drop_gradient(call: str, advice: str = "") -> UnsupportedError:
    """Return the error for a call that would cut a tracked Tensor from its graph."""
    return UnsupportedError(
        f"{call} would drop the gradient of a tracked Tensor. {advice}{' ' if advice else ''}"
        "For the value alone, use t.data or t.item(). To give an operation a derivative, use "
        "tg.primitive."
    )


def no_derivative(function: Callable[..., Any], kwargs: Params) -> UnsupportedError:
    """Return the error for a NumPy function, or a variant of one, that has no rule."""
    call = name_of(function)
    if "out" in kwargs:
        return would_drop_gradient(
            f"{call}(..., out=array), as in array += t,", "Write array = array + t."
        )
    if kwargs.keys() & {"dim", "keepdim"}:
        return UnsupportedError(f"{call} takes NumPy's axis and keepdims, not dim and keepdim.")
    settings = "".join(
        f", {key}={value!r}" if isinstance(value, (str, int, float)) else f", {key}=..."
        for key, value in kwargs.items()
    )
    scope = " for these arguments" if function in DIFFERENTIABLE else ""
    return would_drop_gradient(f"{call}(...{settings}) has no derivative rule{scope}, so it")


class Missing(NamedTuple):
    """An attribute that a Tensor lacks. A ``__getattr__`` would slow down those that it has."""

    name: str

    def __get__(self, *_: object) -> NoReturn:
        raise AttributeError(f"A Tensor has no {self.name}. Write {INSTEAD[self.name]}.")


def refuse_batched(purpose: str, *values: Value) -> None:
    """Refuse to store, in a weight or its ``.grad``, what differs between the examples of vmap."""
    for value in values:
        if isinstance(value, Operand) and value._rank:
            raise UnsupportedError(
                f"{purpose} would store a value for each example of vmap in one place. Return it "
                "from the function, take gradients with tg.grad, or switch to eval() a layer that "
                "keeps running statistics."
            )
