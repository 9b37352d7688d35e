"""The user's level: which calls a derivation writes as one step, and which it opens."""

import bisect
import itertools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from tinygrad_rl.core import Tensor
from tinygrad_rl.core.calls import NamedCall, calls_of
from tinygrad_rl.errors import ArgumentError, UnknownNameError
from tinygrad_rl.ops.elementwise import add
from tinygrad_rl.ops.matmul import matmul


class Level(NamedTuple):
    """The results of the calls that are one step, the steps in those, and those of open calls."""

    closed: dict[Tensor, NamedCall]
    hidden: set[Tensor]
    opened: set[Tensor]


def level_of(nodes: Sequence[Tensor], keep: Collection[Tensor], to_open: Any) -> Level:
    """A call is one step, unless it is to be opened or a tensor inside it has a name."""
    steps = [node for node in nodes if node.op]
    calls = {node: found for node in steps if (found := calls_of(node))}
    wanted = _names_to_open(to_open, {call.name for found in calls.values() for call in found})
    orders = [node.order for node in steps]
    named = [0, *itertools.accumulate(bool(node.name) or node in keep for node in steps)]
    level, latest = Level({}, set(), set()), None
    for end, node in reversed(list(enumerate(steps))):
        for call in calls.get(node, ()):
            if node in level.hidden and call.since != latest:  # or else it is one more result
                break
            start = bisect.bisect(orders, call.since)
            if call.name in wanted:
                level.opened.update(steps[start : end + 1])
            elif named[start] == named[end] and not _speaks_for_itself(steps[start : end + 1]):
                level.closed[node], latest = call, call.since
                level.hidden.update(steps[start:end])
                break
    level.hidden.difference_update(level.closed)
    return level


def _speaks_for_itself(steps: Sequence[Tensor]) -> bool:
    """One operation, a rearrangement and a neuron's sum are clearer written out than by name."""
    ops = [step.op for step in steps if step.op]
    return len(ops) == 1 or ops == [matmul, add] or all(op.kind == "move" for op in ops)


def _names_to_open(to_open: Any, names: set[str]) -> set[str]:
    if isinstance(to_open, bool):
        return names if to_open else set()
    wanted = [to_open] if isinstance(to_open, str) else to_open
    if not isinstance(wanted, Collection) or not all(isinstance(x, str) for x in wanted):
        raise ArgumentError(
            f'opened takes True, or the names of calls such as ["var"], and got {to_open!r:.60}.'
        )
    if unknown := sorted(set(wanted) - names):
        raise UnknownNameError(
            f"This graph has no call named {unknown[0]!r} to open. "
            f"Its calls are: {', '.join(sorted(names)) or 'none'}."
        )
    return set(wanted)
