"""The user's level: the calls that a derivation or a picture shows as one named step."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeAlias

from tinygrad_rl.core import Tensor
from tinygrad_rl.core.calls import NamedCall, calls_of
from tinygrad_rl.core.graph import nodes_of
from tinygrad_rl.errors import UnknownNameError

#: The names of the steps to show from the inside, or True for all.
Opened: TypeAlias = bool | str | Collection[str]

#: The formula of each of these says all that its name would.
_PLAIN = frozenset(
    "Linear MLP Sequential Flatten mean dot reshape transpose sum concatenate stack where".split()  # noqa: SIM905
)


class Step(NamedTuple):
    """One call of a module or a function that made several nodes."""

    call: NamedCall
    #: The computed nodes that it made, but for its result.
    inside: Sequence[Tensor]
    opened: bool

    @property
    def name(self) -> str:
        return self.call.name

    @property
    def closed(self) -> bool:
        """Whether nothing inside it is shown. Tensors that have names always are."""
        return not self.opened and not any(node.name for node in self.inside)


def is_opened(call: NamedCall, opened: Opened) -> bool:
    """Tell whether a call is to be shown from the inside."""
    if isinstance(opened, bool):
        return opened
    return call.name == opened if isinstance(opened, str) else call.name in opened


def steps_of(nodes: Sequence[Tensor], opened: Opened = ()) -> dict[Tensor, Step]:
    """Return the step that ends at each node, if it is not inside a closed one. Newest first."""
    steps: dict[Tensor, Step] = {}
    hidden: set[Tensor] = set()
    for node in reversed(nodes):
        for call in () if node in hidden else calls_of(node):
            if call.name in _PLAIN and not is_opened(call, opened):
                continue
            inside = [x for x in nodes_of(node, since=call.since)[:-1] if x.op is not None]
            if not inside and not _is_the_users(call):
                break
            step = Step(call, inside, is_opened(call, opened))
            if node not in steps or not step.opened:
                steps[node] = step
            if step.closed:
                hidden.update(inside)
                break
    return steps


def _is_the_users(call: NamedCall) -> bool:
    package = getattr(call.function, "__module__", None) or "numpy"
    return package.partition(".")[0] not in ("numpy", "tinygrad_rl")


def require_known(nodes: Sequence[Tensor], opened: Opened) -> None:
    """Refuse to open a step that the graph does not have."""
    if isinstance(opened, bool) or not opened:
        return
    known = {call.name for node in nodes for call in calls_of(node)}
    for name in [opened] if isinstance(opened, str) else opened:
        if name not in known:
            raise UnknownNameError(
                f"This graph has no step called {name!r} to open. Its steps are: "
                f"{', '.join(sorted(known - _PLAIN)) or 'none'}."
            )
