"""The user's level: which lines of a derivation are named steps."""

from collections.abc import Collection, Sequence
from typing import TypeAlias

from tinygrad_rl.core import Tensor
from tinygrad_rl.core.calls import NamedCall, calls_of
from tinygrad_rl.derivation.levels import Level
from tinygrad_rl.nn import Module

#: The names of the steps to show from the inside, or True for all.
Opened: TypeAlias = bool | str | Collection[str]

#: The formula of each of these says all that its name would.
_PLAIN = ("Linear", "MLP", "Sequential", "mean", "dot")


def is_opened(call: NamedCall, opened: Opened) -> bool:
    """Tell whether a call is to be shown from the inside."""
    if isinstance(opened, bool):
        return opened
    return call.name == opened if isinstance(opened, str) else call.name in opened


def is_ours(call: NamedCall) -> bool:
    """Tell whether a call is of NumPy or of this package, and not of the user's own code."""
    package = getattr(call.function, "__module__", None) or "numpy"
    return package.partition(".")[0] in ("numpy", "tinygrad_rl")


def step_names(nodes: Sequence[Tensor], level: Level) -> dict[Tensor, str]:
    """Return the name of the step that ends at each node, if one does.

    A step with named tensors inside has lines for those too. Its name marks its last line.
    """
    names = {}
    for node in nodes:
        for call in () if node in level.hidden else calls_of(node):
            is_a_step = node in level.closed or node in level.opened or not is_ours(call)
            is_a_step |= isinstance(call.function, Module) and node.order > call.since + 8
            if is_a_step and call.name not in _PLAIN:
                names[node] = call.name
                break
    return names
