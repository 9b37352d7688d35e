"""Steps that a textbook writes in another way than they are computed.

A convolution runs as reshapes and one matrix product, and is written as Σ x·w. Such a statement is
used only if it gives the step's own value, and what is derived from it is checked against backprop.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tinygrad_rl import nn, trees
from tinygrad_rl.core import Tensor, enable_grad
from tinygrad_rl.core.graph import nodes_of
from tinygrad_rl.core.notes.calls import NamedCall
from tinygrad_rl.derivation.levels import is_ours
from tinygrad_rl.derivation.symbolic import numpy_helpers
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.operation import Axes, Primitive, Value
from tinygrad_rl.ops import activations
from tinygrad_rl.ops.spread import center


def _contraction_rule(g: Value, y: Value, *operands: Value, subscripts: str) -> list[Value]:
    inputs, output = letters_of(subscripts)
    return [
        contraction(
            g,
            *operands[:k],
            *operands[k + 1 :],
            subscripts=f"{','.join([output, *inputs[:k], *inputs[k + 1 :]])}->{own}",
        )
        for k, own in enumerate(inputs)
    ]


def letters_of(subscripts: str) -> tuple[list[str], str]:
    """Return the letters of each operand of a contraction, and those of its result."""
    inputs, _, output = subscripts.partition("->")
    return inputs.split(","), output


def _deviation(x: Value, axis: Axes, eps: float) -> Value:
    return np.sqrt(np.square(center(x, axis=axis)).mean(axis, keepdims=True) + eps)


def _standardized_rule(g: Value, y: Value, x: Value, axis: Axes, eps: float) -> Value:
    along = y * (g * y).mean(axis, keepdims=True)
    return (g - g.mean(axis, keepdims=True) - along) / _deviation(x, axis, eps)


contraction: Primitive = Primitive(
    "contraction",
    lambda *operands, subscripts: np.einsum(subscripts, *operands, optimize=True),
    _contraction_rule,
    "linalg",
    "einsum",
)
unpatch = Primitive("unpatch", numpy_helpers.unpatch, (None,), "move", "unpatch")
patches = Primitive(
    "patches",
    numpy_helpers.patches,
    (lambda g, y, x, fill, **window: unpatch(g, shape=x.shape, **window),),
    "move",
    "patches",
)
standardized = Primitive(
    "standardized",
    lambda x, axis, eps: center(x, axis=axis) / _deviation(x, axis, eps),
    (_standardized_rule,),
    "reduction",
    "x̂",
)


def _einsum(own: Any, subscripts: Any, *operands: Any, optimize: Any = None) -> Any:
    if not isinstance(subscripts, str) or "." in subscripts:
        return None
    inputs, output = letters_of(subscripts := subscripts.replace(" ", ""))
    if "->" not in subscripts:
        output = "".join(sorted(k for k, n in Counter("".join(inputs)).items() if n == 1))
    uses = Counter("".join([*inputs, output]))
    sizes = {p for k, x in zip(inputs, operands, strict=True) for p in zip(k, x.shape, strict=True)}
    if len(sizes) > len(uses) or 1 in uses.values() or any(len({*k}) < len(k) for k in inputs):
        return None  # a broadcast, a plain sum or a diagonal: its primitives say that better
    return contraction(*operands, subscripts=f"{','.join(inputs)}->{output}")


def _patches_of(own: Any, x: Any, fill: float = 0.0) -> Any:
    window = {name: tuple(own(name)) for name in ("stride", "dilation")}
    padding = tuple(map(tuple, own("_margins")))
    return patches(x, kernel=tuple(own("kernel_size")), padding=padding, fill=fill, **window)


def _convolution(own: Any, x: Any) -> Any:
    if own("groups") != 1:
        return None
    rank = own("weight").ndim - 2
    batch, places, taps = "n" * (x.ndim - rank - 1), "uv"[:rank], "ij"[:rank]
    subscripts = f"{batch}c{places}{taps},oc{taps}->{batch}o{places}"
    z = contraction(_patches_of(own, x), own("weight"), subscripts=subscripts)
    return z if own("bias") is None else z + own("bias").reshape((-1, *[1] * rank))


def _normalized(own: Any, x: Any, axes: Axes, shape: tuple[int, ...]) -> Any:
    z = standardized(x, axis=axes, eps=own("eps"))
    z = z if own("weight") is None else own("weight").reshape(shape) * z
    return z if own("bias") is None else z + own("bias").reshape(shape)


def _layer_norm(own: Any, x: Any) -> Any:
    shape = own("normalized_shape")
    return _normalized(own, x, tuple(range(x.ndim - len(shape), x.ndim)), shape)


def _batch_norm(own: Any, x: Any) -> Any:
    """By the batch's own statistics. With the running ones, the values differ."""
    channels = own("_channel_axis")[x.ndim]
    axes = tuple(k for k in range(x.ndim) if k != channels)
    return _normalized(own, x, axes, (-1, *[1] * (x.ndim - 1 - channels)))


#: By the name of a function or a layer of this package. ``own`` gives a layer's attributes.
_STATEMENTS: dict[str, Callable[..., Any]] = {
    "einsum": _einsum,
    "Conv1d": _convolution,
    "Conv2d": _convolution,
    "MaxPool1d": lambda own, x: _patches_of(own, x, -np.inf).max(-1),
    "MaxPool2d": lambda own, x: _patches_of(own, x, -np.inf).max((-2, -1)),
    "AvgPool1d": lambda own, x: _patches_of(own, x).mean(-1),
    "AvgPool2d": lambda own, x: _patches_of(own, x).mean((-2, -1)),
    "LayerNorm": _layer_norm,
    "BatchNorm1d": _batch_norm,
    "BatchNorm2d": _batch_norm,
}
_IN_PYTHON = str.maketrans({"^": "**", "·": "*", "⊙": "*", "−": "-", "²": "**2"})
_FUNCTIONS = {**vars(np), **vars(activations), "σ": activations.sigmoid, "np": np}


def _from_template(call: NamedCall, own: Any, *args: Any, **kwargs: Any) -> Any:
    """Run an author's formula: a NumPy expression in {0}, {1}, keywords and attributes."""
    fields: dict[str, Any] = {}

    def field(match: re.Match[str]) -> str:
        key = match[1]
        value = args[int(key)] if key.isdigit() else kwargs[key] if key in kwargs else own(key)
        fields[f"field_{key}"] = value
        return f"field_{key}"

    try:
        source = re.sub(r"{(\w+)}", field, str(call.formula)).translate(_IN_PYTHON)
        return eval(source, {**_FUNCTIONS, **fields})  # it is the caller's own code
    except Exception as error:
        raise ArgumentError(
            f"The formula of {call.name}, {call.formula!r}, cannot be evaluated: {error!r}. Write "
            "a NumPy expression, with {0} for the first argument and {weight} for an attribute."
        ) from error


def restate(call: NamedCall, node: Tensor, stand_in: Callable[[Tensor], Tensor]) -> Tensor | None:
    """Return the result of a call, computed as its statement says, or None if it has none.

    It is computed from a ``stand_in`` for each tensor that the call read.
    """
    function = call.function
    statement = _STATEMENTS.get(call.name) if is_ours(call) else None
    if (statement is None and call.formula is None) or any(x is None for x in call.args):
        return None

    def given(x: Any) -> Any:
        if isinstance(x, np.ndarray) or (isinstance(x, list) and statement):
            name = getattr(function, "_input_name", None)
            made = (y for y in nodes_of(node, since=call.since) if name and y.name is name)
            dtype = node.dtype if isinstance(function, nn.Module) else None
            x = next((y for y in made if y.shape == np.shape(x)), Tensor(x, dtype=dtype))
        return stand_in(x) if isinstance(x, Tensor) else x

    def own(name: str) -> Any:
        value = getattr(function, name)
        return stand_in(value) if isinstance(value, Tensor) else value

    args = [given(x) for x in call.args]
    kwargs: Mapping[str, Any] = trees.map_leaves(given, dict(call.kwargs))
    with enable_grad():
        if statement is not None:
            result = statement(own, *args) if args else None
            return result if result is not None and _same(result, node) else None
        result = _from_template(call, own, *args, **kwargs)
    if not isinstance(result, Tensor) or not _same(result, node):
        raise ArgumentError(
            f"The formula of {call.name}, {call.formula!r}, does not give what {call.name} "
            "returned. Mend it, or remove it: then it is derived from the operations."
        )
    return result


def _same(result: Tensor, node: Tensor) -> bool:
    if result.shape != node.shape:
        return False
    tolerance = float(np.finfo(np.result_type(node.dtype, np.float16)).eps) ** 0.5
    scale = float(np.max(abs(node.data), initial=0, where=np.isfinite(node.data)))
    return np.allclose(result.data, node.data, tolerance, tolerance * scale, equal_nan=True)
