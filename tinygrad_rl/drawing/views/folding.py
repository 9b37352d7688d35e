"""Which nodes of a large graph share a box: those of a layer, module, repetition or stretch.

Every fold keeps the graph free of cycles: a layer has one way out, and the other folds take
operations that are next to each other in time.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tinygrad_rl.core import Tensor
from tinygrad_rl.core.names import LayerName, Scope

#: The longest pattern that is looked for. Longer ones are found once their insides are folded.
_LONGEST_PERIOD = 300
_MOST_ROUNDS = 12
_MOST_STRETCHES = 8


@dataclass(eq=False, slots=True)
class Group:
    """The nodes of one box, oldest first."""

    nodes: list[Tensor]
    reason: Literal["layer", "module", "repetition", "stretch", "leaves"] | None = None
    #: How many times a pattern repeats in it.
    repeats: int = 0
    #: The module whose call it is.
    module: Scope | None = None

    def contents(self) -> str:
        """Say what is inside: "matmul, add, sigmoid", or "12 add, 6 tanh"."""
        counts = Counter(node.op.name for node in self.nodes if node.op)
        parts = [name if n == 1 else f"{n:,} {name}" for name, n in counts.items()]
        return ", ".join(parts if len(parts) <= 4 else [*parts[:3], "…"])


def fold(nodes: Sequence[Tensor], keep: Collection[Tensor], budget: int) -> list[Group]:
    """Group nodes, given oldest first, into about ``budget`` boxes. Those to ``keep`` stay out."""
    if len(nodes) <= budget:
        return [Group([node]) for node in nodes]
    folder = _Folder(nodes, keep)
    groups = folder.by_layer()
    for depth in folder.module_depths():
        if folder.fits(groups, budget):
            break
        groups = folder.by_module(groups, depth)
    for _ in range(_MOST_ROUNDS):
        if folder.fits(groups, budget):
            break
        shorter = folder.by_repetition(groups, ends=True)
        if len(shorter) == len(groups):
            shorter = folder.by_repetition(groups, ends=False)
        if len(shorter) == len(groups):
            break
        groups = shorter
    if not folder.fits(groups, budget):
        groups = folder.by_stretch(groups, budget)
    return folder.with_leaves(groups, budget)


def _merged(groups: Iterable[Group]) -> list[Tensor]:
    return [node for group in groups for node in group.nodes]


def _layer_of(node: Tensor) -> Hashable:
    """Return the network and layer that a node is the sum or the output of, or None."""
    name = node.name
    return (name.scope, name.layer) if isinstance(name, LayerName) and name.layer else None


def _modules_of(node: Tensor) -> list[Scope]:
    """Return the modules in which a node was named, from the outermost in."""
    modules: list[Scope] = []
    scope = node.name.scope if isinstance(node.name, LayerName) else None
    while scope is not None:
        modules.insert(0, scope)
        scope = scope.parent
    return modules


class _Folder:
    """Folds the operations of one graph. The leaves then follow the operations that read them."""

    def __init__(self, nodes: Sequence[Tensor], keep: Collection[Tensor]) -> None:
        self.operations = [node for node in nodes if node.op]
        self.leaves = [node for node in nodes if not node.op]
        self.keep = keep

    def by_layer(self) -> list[Group]:
        """Join each layer's output with the operations that only it needs."""
        if not any(map(_layer_of, self.operations)):
            return [Group([node]) for node in self.operations]
        groups: list[Group] = []
        read_by: dict[Tensor, Group | None] = {}  # None where several groups read a node
        for node in reversed(self.operations):
            group = read_by.get(node)
            if group and self._belongs(node, group.nodes[0]):
                group.nodes.append(node)
                group.reason = "layer"
            else:
                groups.append(group := Group([node]))
            for source in node.inputs:
                if isinstance(source, Tensor):
                    read_by[source] = group if read_by.get(source, group) is group else None
        for group in groups:
            group.nodes.reverse()
        return groups[::-1]

    def _belongs(self, node: Tensor, output: Tensor) -> bool:
        layer = _layer_of(output)
        if layer is None or node in self.keep or output in self.keep:
            return False
        return node.name is None or _layer_of(node) == layer

    def module_depths(self) -> list[int]:
        """Return how deep the modules lie, innermost first. One that holds all is left out."""
        paths = {tuple(_modules_of(node)) for node in self.operations if _layer_of(node)}
        depths = reversed(range(max(map(len, paths), default=0)))
        return [depth for depth in depths if len({path[: depth + 1] for path in paths}) > 1]

    def by_module(self, groups: list[Group], depth: int) -> list[Group]:
        """Join each call of a module at some depth, from its first layer to its last."""
        calls: list[tuple[Scope, int, int]] = []
        entry: Hashable = None  # the first layer of the open call. Met again, it starts another.
        for k, group in enumerate(groups):
            last = group.nodes[-1]
            modules = _modules_of(last) if _layer_of(last) else []
            if last in self.keep or 0 < len(modules) <= depth:
                entry = None
            elif modules:
                layer = _layer_of(last), last.name
                if entry in (None, layer) or calls[-1][0] is not modules[depth]:
                    calls.append((modules[depth], k, k))
                    entry = layer
                calls[-1] = (*calls[-1][:2], k + 1)
        result: list[Group] = []
        done = 0
        for module, start, end in calls:
            if end - start > 1:
                result += groups[done:start]
                result.append(Group(_merged(groups[start:end]), "module", module=module))
                done = end
        return result + groups[done:]

    def _signature(self, group: Group) -> Hashable:
        last = group.nodes[-1]
        if last in self.keep:
            return group
        if group.reason in (None, "layer", "module"):
            return last.op, last.shape, len(group.nodes)
        return last.op, last.shape, group.reason

    def by_repetition(self, groups: list[Group], *, ends: bool) -> list[Group]:
        """Fold the runs of the period that saves most. With ``ends``, one round stays unfolded."""
        codes: dict[Hashable, int] = {}
        sequence = np.array([codes.setdefault(self._signature(g), len(codes)) for g in groups])
        best: tuple[int, int, list[tuple[int, int]]] = (0, 0, [])
        for period in range(1, min(_LONGEST_PERIOD, len(groups) // 2) + 1):
            same = np.concatenate([[False], sequence[period:] == sequence[:-period], [False]])
            starts, stops = np.flatnonzero(same[1:] != same[:-1]).reshape(-1, 2).T
            repeats = (stops - starts) // period + 1 - ends
            worthy = repeats >= 2
            saved = int((repeats[worthy] * period - 1).sum())
            if saved > best[0]:
                best = saved, period, list(zip(starts[worthy], repeats[worthy], strict=True))
        _, period, runs = best
        result: list[Group] = []
        done = 0
        for start, repeats in runs:
            start = int(start) + period * ends
            if start >= done:
                result += groups[done:start]
                done = start + period * int(repeats)
                result.append(Group(_merged(groups[start:done]), "repetition", int(repeats)))
        return result + groups[done:]

    def by_stretch(self, groups: list[Group], budget: int) -> list[Group]:
        """Fold a graph with no pattern into stretches, and leave its last operations to be read."""
        tail = max(1, budget // 6)
        early, late = groups[:-tail], groups[-tail:]
        length = len(early) // min(_MOST_STRETCHES, max(1, budget // 4)) + 1

        def stretch_of(entry: tuple[int, Group]) -> Hashable:
            return entry[1] if entry[1].nodes[-1] in self.keep else entry[0] // length

        runs = ([g for _, g in run] for _, run in itertools.groupby(enumerate(early), stretch_of))
        return [r[0] if len(r) == 1 else Group(_merged(r), "stretch") for r in runs] + late

    def _readers(self, groups: list[Group]) -> dict[Tensor, dict[Group, None]]:
        readers: dict[Tensor, dict[Group, None]] = {leaf: {} for leaf in self.leaves}
        for group in groups:
            for node in group.nodes:
                for source in node.inputs:
                    if isinstance(source, Tensor) and source.op is None:
                        readers[source][group] = None
        return readers

    def _sort_leaves(
        self, groups: list[Group]
    ) -> tuple[dict[Group, list[Tensor]], list[list[Tensor]]]:
        """Return the leaves that go inside each fold, and the others, by who reads them."""
        inside: dict[Group, list[Tensor]] = {}
        outside: dict[Hashable, list[Tensor]] = {}
        for leaf, readers in self._readers(groups).items():
            reader, *others = readers
            is_input = reader.reason in ("layer", "module") and not leaf.requires_grad and leaf.name
            if leaf in self.keep:
                outside[leaf] = [leaf]
            elif reader.reason and not others and not is_input:
                inside.setdefault(reader, []).append(leaf)
            else:
                outside.setdefault((*readers, leaf.stopped), []).append(leaf)
        boxes = [
            box
            for alike in outside.values()
            for box in ([alike] if len(alike) > 3 else [[leaf] for leaf in alike])
        ]
        return inside, boxes

    def fits(self, groups: list[Group], budget: int) -> bool:
        """Tell whether these groups and their leaves make few enough boxes."""
        return len(groups) <= budget and len(groups) + len(self._sort_leaves(groups)[1]) <= budget

    def with_leaves(self, groups: list[Group], budget: int) -> list[Group]:
        """Add the leaves to the groups of operations. Those past the budget share the last box."""
        inside, boxes = self._sort_leaves(groups)
        for group, leaves in inside.items():
            group.nodes[:0] = leaves
        boxes.sort(key=lambda box: box[0] not in self.keep)
        room = budget - len(groups) - 1
        if any(group.reason == "stretch" for group in groups):
            room = min(room, budget // 6)  # each has an arrow to most stretches
        room = max(room, sum(box[0] in self.keep for box in boxes))
        if len(boxes) > room + 1:
            boxes[room:] = [[leaf for box in boxes[room:] for leaf in box]]
        return [Group(box, "leaves" if len(box) > 1 else None) for box in boxes] + groups
