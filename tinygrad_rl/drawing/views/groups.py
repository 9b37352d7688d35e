"""The nodes that share a box at the user's level: those of one call, or of one formula."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from tinygrad_rl.core import Tensor
from tinygrad_rl.core.calls import NamedCall, calls_of
from tinygrad_rl.core.graph import nodes_of, sources_of

#: A call, a formula and a TD target are steps, which say what they compute. The others are folds.
Reason: TypeAlias = Literal[
    "call", "formula", "target", "layer", "module", "repetition", "stretch", "leaves"
]


@dataclass(eq=False, slots=True)
class Group:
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


def nodes_of_all(outputs: Iterable[Tensor]) -> list[Tensor]:
    """Return some outputs and all that they were computed from, oldest first."""
    return sorted({node for output in outputs for node in nodes_of(output)}, key=lambda x: x.order)


def is_part_of_target(leaf: Tensor) -> bool:
    """Tell whether an input of a TD target is one whose numbers the target's own box gives."""
    return not (leaf.op or leaf.requires_grad) and (leaf.name in ("r", "γ") or leaf.dtype == bool)


def nodes_in(groups: Iterable[Group]) -> list[Tensor]:
    """Return the nodes of some groups, oldest first."""
    return sorted((node for group in groups for node in group.nodes), key=lambda x: x.order)


def merged(groups: Sequence[Group], reason: Reason, repeats: int = 0) -> Group:
    """Return one group for several. It lies within what holds them all."""
    within = tuple(name for name in groups[0].within if name in groups[-1].within)
    return Group(nodes_in(groups), reason, repeats, within=within)


class Opened:
    """The names of what the reader wants opened. "Conv2d" also stands for "Conv2d#2"."""

    def __init__(self, names: Iterable[str] | Literal[True]) -> None:
        self.every_call = names is True
        self.names = () if names is True else tuple(names)

    def __contains__(self, name: str) -> bool:
        return name in self.names or name.partition("#")[0] in self.names


@dataclass(eq=False, slots=True)
class CallSpan:
    """A call, with the range of a graph's operations that it ran."""

    call: NamedCall
    start: int
    end: int
    #: "Conv2d", or "Conv2d#2" where a graph has several.
    name: str = ""


def spans_of(operations: Sequence[Tensor]) -> list[CallSpan]:
    """Return the calls among some operations, each before those that it made."""
    orders = [node.order for node in operations]
    spans: dict[int, CallSpan] = {}
    for end, node in enumerate(operations, 1):
        for call in calls_of(node):
            spans[call.since] = CallSpan(call, bisect.bisect(orders, call.since), end)
    found = [spans[since] for since in sorted(spans)]
    counts, seen = Counter(span.call.name for span in found), Counter[str]()
    for span in found:
        name = span.call.name
        seen[name] += 1
        span.name = f"{name}#{seen[name]}" if counts[name] > 1 else name
    return found


def by_call(
    operations: Sequence[Tensor], spans: Sequence[CallSpan], is_open: Callable[[CallSpan], bool]
) -> list[Group]:
    """Return a group for each outermost call that is closed, and one for each other operation."""
    groups: list[Group] = []
    around: list[CallSpan] = []
    waiting, k = list(reversed(spans)), 0
    while k < len(operations):
        around = [span for span in around if span.end > k]
        group = Group([operations[k]])
        while waiting and waiting[-1].start <= k:
            span = waiting.pop()
            if span.start < k or group.call:
                continue  # it lies inside a closed call
            if is_open(span):
                around.append(span)
            else:
                group = Group(list(operations[k : span.end]), "call", 0, span.call, span.name)
        group.within = tuple(span.name for span in around)
        groups.append(group)
        k += len(group.nodes)
    return groups


def gathered(
    groups: Sequence[Group],
    reason: Reason,
    keep: Collection[Tensor],
    joins: Callable[[Group, list[Group]], bool],
) -> list[Group]:
    """Add each group to the only one that reads it, if it ``joins`` that one's parts so far.

    The parts come newest first. A result has one way out, so it makes no cycle.
    """
    results: list[list[Group]] = []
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
