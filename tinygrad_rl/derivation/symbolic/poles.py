"""Whether, at some inputs, a choice would hide an infinite slope: see ``core/masks.py``."""

from collections.abc import Callable, Sequence

from tinygrad_rl.core import Tensor
from tinygrad_rl.core.graph import sources_of
from tinygrad_rl.operation import Value

_AT_ZERO = {"sqrt", "cbrt", "log", "log2", "log10", "log1p", "reciprocal"}
_ELSEWHERE = {"arcsin", "arccos", "arccosh", "arctanh", "arctan2", "hypot"}
_OVERFLOWS = {"exp", "exp2", "expm1", "sinh", "cosh"}
_POSITIVE = {"exp", "exp2", "cosh", "sigmoid", "softmax", "softplus"}
_KEEP_SIGN = {"sum", "max", "min", "sqrt", "identity", "reshape", "transpose", "index", "cast"}


def masks_a_pole(nodes: Sequence[Tensor], sources: Callable[[Tensor], list[Tensor]]) -> bool:
    """Tell whether one path has both a selection and a function whose slope can be infinite."""
    signs: dict[Tensor, int] = {}
    behind: dict[Tensor, set[str]] = {}
    for node in nodes:
        given = sources(node)
        met = behind[node] = {kind for x in given if not x.stopped for kind in behind[x]}
        if node.op is None or set(given) != set(sources_of(node)):
            continue  # a leaf, or a step that was restated
        name, inputs = node.op.name, [_known_sign(x, signs) for x in node.inputs]
        signs[node] = _sign(node, name, inputs)
        if not node.requires_grad:
            continue
        has_pole = _has_pole(node, name, inputs)
        if (has_pole and "choice" in met) or (node.op.selects and "pole" in met):
            return True
        if name == "where" and "overflow" in met:
            return True
        # An index adds its gradient into zeros, so no inf from after it can spoil those.
        kinds = {"pole": has_pole, "choice": node.op.selects and node.op.kind != "move"}
        met |= {kind for kind, holds in kinds.items() if holds}
        met |= {"overflow"} if name in _OVERFLOWS else set()
    return False


def _number(x: Value) -> Value:
    """Return an operand that the code writes out as a number, or None."""
    if not isinstance(x, Tensor):
        return x
    return None if x.op or x.ndim or x.name or x.requires_grad else x.item()


def _known_sign(x: Value, signs: dict[Tensor, int]) -> int:
    number = _number(x)
    return signs.get(x, -1) if number is None else (number > 0) - (number < 0)


def _sign(node: Tensor, name: str, inputs: list[int]) -> int:
    """Return 1 for what is always positive, 0 for what is never negative, and else −1."""
    if name in _POSITIVE:
        return 1
    is_square = name == "multiply" and node.inputs[0] is node.inputs[1]
    is_even = name == "power" and _number(node.inputs[1]) in (2, 4)
    if name in ("square", "absolute", "relu") or is_square or is_even:
        return max(inputs[0], 0)
    if name in ("add", "maximum"):
        return max(inputs) if name == "maximum" or min(inputs) >= 0 else -1
    if name == "clip":
        return min(max(inputs[:2]), inputs[2])
    return min(inputs) if name in _KEEP_SIGN or name in ("multiply", "divide") else -1


def _has_pole(node: Tensor, name: str, signs: list[int]) -> bool:
    if name == "divide":
        return signs[1] < 1 and _number(node.inputs[1]) is None
    if name == "power":
        return signs[0] < 1 and _number(node.inputs[1]) not in range(99)
    return name in _ELSEWHERE or (name in _AT_ZERO and signs[0] < 1)
