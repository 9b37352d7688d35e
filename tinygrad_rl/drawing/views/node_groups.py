"""The nodes that share a box at the user's level: those of one call, or of one formula."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from tinygrad_rl.core import Tensor
from tinygrad_rl.core.graph import sources_of
from tinygrad_rl.core.notes.calls import NamedCall
from tinygrad_rl.derivation.levels import CallSpan, Level

#: A call, a formula and a TD target are steps, which say what they compute. The others are folds.
Reason: TypeAlias = Literal[
    "call", "formula", "target", "layer", "module", "repetition", "stretch", "leaves"
]


@dataclass(eq=False, slots=True)
class NodeGroup:
    """The nodes of one box, oldest first."""

    nodes: list[Tensor]
    reason: Reason | None = None
    #: How many times a pattern repeats in it.
    repeats: int = 0
    call: NamedCall | None = None
    #: The name by which it opens, and the names of what was opened around it.
    name: str | None = None
    within: tuple[str, ...] = ()

    @property
    def is_fold(self) -> bool:
        return self.reason not in (None, "call", "formula", "target")

    def contents(self) -> str:
        """Say what is inside: "matmul, add, sigmoid", or "12 add, 6 tanh"."""
        counts = Counter(node.op.name for node in self.nodes if node.op)
        parts = [name if n == 1 else f"{n:,} {name}" for name, n in counts.items()]
        return ", ".join(parts if len(parts) <= 4 else [*parts[:3], "…"])


def is_part_of_target(leaf: Tensor) -> bool:
    """Tell whether an input of a TD target is one whose numbers the target's own box gives."""
    return not (leaf.op or leaf.requires_grad) and (leaf.name in ("r", "γ") or leaf.dtype == bool)


def nodes_in(groups: Iterable[NodeGroup]) -> list[Tensor]:
    """Return the nodes of some groups, oldest first."""
    return sorted((node for group in groups for node in group.nodes), key=lambda x: x.order)


def merged(groups: Sequence[NodeGroup], reason: Reason, repeats: int = 0) -> NodeGroup:
    """Return one group for several. It lies within what holds them all."""
    within = tuple(name for name in groups[0].within if name in groups[-1].within)
    return NodeGroup(nodes_in(groups), reason, repeats, within=within)


def by_call(level: Level) -> list[NodeGroup]:
    """Return a group for each outermost call that is closed, and one for each other operation."""
    groups: list[NodeGroup] = []
    around: list[CallSpan] = []
    waiting, closed, k = list(reversed(level.spans)), set(level.closed_spans), 0
    while k < len(level.operations):
        around = [span for span in around if span.end > k]
        group = NodeGroup([level.operations[k]])
        while waiting and waiting[-1].start <= k:
            span = waiting.pop()
            if span in closed:
                group = NodeGroup(level.operations[k : span.end], "call", 0, span.call, span.name)
            elif span.start == k and not group.call:  # or else it lies inside a closed call
                around.append(span)
        group.within = tuple(span.name for span in around)
        groups.append(group)
        k += len(group.nodes)
    return groups


def gathered(
    groups: Sequence[NodeGroup],
    reason: Reason,
    keep: Collection[Tensor],
    joins: Callable[[NodeGroup, list[NodeGroup]], bool],
) -> list[NodeGroup]:
    """Add each group to the only one that reads it, if it ``joins`` that one's parts so far.

    The parts come newest first. A result has one way out, so it makes no cycle.
    """
    results: list[list[NodeGroup]] = []
    read_by: dict[Tensor, int | None] = {}  # None where several results read a node
    for group in reversed(groups):
        readers = {read_by[node] for node in group.nodes if node in read_by}
        k = readers.pop() if len(readers) == 1 else None
        kept = any(node in keep for node in group.nodes)
        if k is None or kept or not joins(group, results[k]):
            k = len(results)
            results.append([])
        results[k].append(group)
        for source in (source for node in group.nodes for source in sources_of(node)):
            read_by[source] = k if read_by.get(source, k) == k else None
    return [merged(parts, reason) if parts[1:] else parts[0] for parts in reversed(results)]
