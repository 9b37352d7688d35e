"""Which steps of a large graph share a box: those of a layer, module, repetition or stretch.

Every fold keeps the graph free of cycles: a layer has one way out, and the other folds take
operations that are next to each other in time.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np

from tinygrad_rl.core import Tensor
from tinygrad_rl.core.notes.names import LayerName
from tinygrad_rl.derivation.levels import CallSpan, Opened
from tinygrad_rl.drawing.views.node_groups import (
    NodeGroup,
    gathered,
    is_part_of_target,
    merged,
    nodes_in,
)

#: The longest pattern that is looked for. Longer ones are found once their insides are folded.
_LONGEST_PERIOD = 300
_MOST_ROUNDS = 12
_MOST_STRETCHES = 8


def fold(
    leaves: Sequence[Tensor],
    steps: list[NodeGroup],
    spans: Sequence[CallSpan],
    keep: Collection[Tensor],
    budget: int,
    opened: Opened,
) -> list[NodeGroup]:
    """Group leaves and steps into about ``budget`` boxes. The nodes to ``keep`` stay out.

    ``spans`` are the calls among the steps. A fold that is ``opened`` gets a budget of its own.
    """
    folder = _Folder(leaves, steps, spans, keep)
    if len(steps) <= budget and len(steps) + len(folder.loose_leaves(steps)) <= budget:
        return folder.with_leaves(steps, None, opened)
    groups = folder.folded(steps, budget)
    shown = folder.unfolded(groups, budget, opened)
    return folder.with_leaves(
        shown, budget if len(shown) == len(groups) else 2 * len(shown) + budget, opened
    )


def _layer_of(node: Tensor) -> Hashable:
    """Return the network and layer that a node is the sum or the output of, or None."""
    name = node.name
    return (name.scope, name.layer) if isinstance(name, LayerName) and name.layer else None


class _Folder:
    """Folds the steps of one graph. The leaves then follow the steps that read them."""

    def __init__(
        self,
        leaves: Sequence[Tensor],
        steps: list[NodeGroup],
        spans: Sequence[CallSpan],
        keep: Collection[Tensor],
    ) -> None:
        self.leaves, self.steps, self.spans, self.keep = leaves, steps, spans, keep
        self.place = {node: k for k, step in enumerate(steps) for node in step.nodes}

    def folded(self, steps: list[NodeGroup], budget: int) -> list[NodeGroup]:
        """Fold in one way after another, until the steps fit."""
        groups = gathered(steps, "layer", self.keep, self._in_layer)
        for depth in reversed(range(max(len(group.within) for group in groups))):
            if not self.fits(groups, budget):
                groups = self.by_module(groups, depth)
        for _ in range(_MOST_ROUNDS):
            if self.fits(groups, budget):
                break
            shorter = self.by_repetition(groups, ends=True)
            if len(shorter) == len(groups):
                shorter = self.by_repetition(groups, ends=False)
            if len(shorter) == len(groups):
                break
            groups = shorter
        return groups if self.fits(groups, budget) else self.by_stretch(groups, budget)

    def _in_layer(self, group: NodeGroup, parts: list[NodeGroup]) -> bool:
        """A layer's output takes in its sum, and the unnamed operations that only it needs."""
        output, last = parts[0].nodes[-1], group.nodes[-1]
        if (layer := _layer_of(output)) is None or output in self.keep:
            return False
        return last.name is None or _layer_of(last) == layer

    def unfolded(self, groups: list[NodeGroup], budget: int, opened: Opened) -> list[NodeGroup]:
        """Name each fold after its steps, and put those steps in the place of an opened one."""
        result = []
        for group in groups:
            if not group.is_fold:
                result.append(group)
                continue
            places = sorted({self.place[node] for node in group.nodes})
            group.name = group.name or f"steps {places[0] + 1}-{places[-1] + 1}"
            if group.name not in opened:
                result.append(group)
                continue
            parts = [self.steps[k] for k in places]
            for part in parts:
                part.within = tuple(dict.fromkeys([*part.within, group.name]))
            if len(parts) > budget:  # in halves, or it would fold into the same box again
                halves = parts[: len(parts) // 2], parts[len(parts) // 2 :]
                parts = [x for half in halves for x in self.folded(half, max(budget // 2, 3))]
                parts = self.unfolded(parts, budget, opened)
            result += parts
        return result

    def by_module(self, groups: list[NodeGroup], depth: int) -> list[NodeGroup]:
        """Close the calls at some depth, unless there is only one."""
        calls = {span.name: span.call for span in self.spans}

        def call_of(group: NodeGroup) -> Any:
            is_inside = len(group.within) > depth and group.nodes[-1] not in self.keep
            return group.within[depth] if is_inside else group

        runs = [(name, list(run)) for name, run in itertools.groupby(groups, call_of)]
        counts = Counter(name for name, _ in runs if name in calls)  # a kept node splits a call
        result = []
        for name, run in runs:
            if len(counts) > 1 and counts[name] == 1 and len(run) > 1:
                around = run[0].within[:depth]
                result.append(NodeGroup(nodes_in(run), "module", 0, calls[name], name, around))
            else:
                result += run
        return result

    def _signature(self, group: NodeGroup) -> Hashable:
        last = group.nodes[-1]
        if last in self.keep:
            return group
        if group.reason in (None, "call", "formula", "layer", "module"):
            return last.op, last.shape, len(group.nodes)
        return last.op, last.shape, group.reason

    def by_repetition(self, groups: list[NodeGroup], *, ends: bool) -> list[NodeGroup]:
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
        result: list[NodeGroup] = []
        done = 0
        for start, repeats in runs:
            start = int(start) + period * ends
            if start >= done:
                result += groups[done:start]
                done = start + period * int(repeats)
                result.append(merged(groups[start:done], "repetition", int(repeats)))
        return result + groups[done:]

    def by_stretch(self, groups: list[NodeGroup], budget: int) -> list[NodeGroup]:
        """Fold a graph with no pattern into stretches, and leave its last operations to be read."""
        tail = max(1, budget // 6)
        early, late = groups[:-tail], groups[-tail:]
        length = len(early) // min(_MOST_STRETCHES, max(1, budget // 4)) + 1

        def stretch_of(entry: tuple[int, NodeGroup]) -> Hashable:
            return entry[1] if entry[1].nodes[-1] in self.keep else entry[0] // length

        runs = ([g for _, g in run] for _, run in itertools.groupby(enumerate(early), stretch_of))
        return [r[0] if len(r) == 1 else merged(r, "stretch") for r in runs] + late

    def _readers(self, groups: list[NodeGroup]) -> dict[Tensor, dict[NodeGroup, None]]:
        readers: dict[Tensor, dict[NodeGroup, None]] = {leaf: {} for leaf in self.leaves}
        for group in groups:
            for node in group.nodes:
                for source in node.inputs:
                    if isinstance(source, Tensor) and source.op is None:
                        readers[source][group] = None
        return readers

    def _sort_leaves(
        self, groups: list[NodeGroup]
    ) -> tuple[dict[NodeGroup, list[Tensor]], list[list[Tensor]]]:
        """Return the leaves that go inside each box, and the others, by who reads them."""
        inside: dict[NodeGroup, list[Tensor]] = {}
        outside: dict[Hashable, list[Tensor]] = {}
        for leaf, readers in self._readers(groups).items():
            reader, *others = readers or [None]
            if leaf in self.keep or reader is None:
                outside[leaf] = [leaf]
            elif not others and _hides(reader, leaf):
                inside.setdefault(reader, []).append(leaf)
            else:
                outside.setdefault((*readers, leaf.stopped), []).append(leaf)
        return inside, list(outside.values())

    def loose_leaves(self, groups: list[NodeGroup]) -> list[Tensor]:
        """Return the leaves that no box holds."""
        return [leaf for alike in self._sort_leaves(groups)[1] for leaf in alike]

    def fits(self, groups: list[NodeGroup], budget: int) -> bool:
        """Tell whether these groups and their leaves make few enough boxes."""
        if len(groups) > budget:
            return False
        return len(groups) + len(_in_boxes(self._sort_leaves(groups)[1])) <= budget

    def with_leaves(
        self, groups: list[NodeGroup], budget: int | None, opened: Opened
    ) -> list[NodeGroup]:
        """Add the leaves to the groups of operations. Those past a budget share the last box."""
        inside, alike = self._sort_leaves(groups)
        for group, leaves in inside.items():
            group.nodes[:0] = leaves
        boxes = _in_boxes(alike) if budget else [[leaf] for box in alike for leaf in box]
        if budget:
            boxes.sort(key=lambda box: box[0] not in self.keep)
            room = budget - len(groups) - 1
            if any(group.reason == "stretch" for group in groups):
                room = min(room, budget // 6)  # each has an arrow to most stretches
            room = max(room, sum(box[0] in self.keep for box in boxes))
            if len(boxes) > room + 1:
                boxes[room:] = [[leaf for box in boxes[room:] for leaf in box]]
        result = []
        names = (f"leaves#{count}" for count in itertools.count(1))
        for box in boxes:
            name = next(names) if len(box) > 1 else None
            if name and name not in opened:
                result.append(NodeGroup(box, "leaves", name=name))
            else:
                result += [NodeGroup([leaf], within=(name,) if name else ()) for leaf in box]
        return result + groups


def _hides(reader: NodeGroup, leaf: Tensor) -> bool:
    """Tell whether a leaf belongs in the one box that reads it."""
    if reader.is_fold:
        return not (reader.reason in ("layer", "module") and not leaf.requires_grad and leaf.name)
    if reader.reason == "target":
        return is_part_of_target(leaf)
    is_own = reader.call is not None and leaf.order > reader.call.since
    is_number = reader.reason is not None and leaf.ndim == 0
    return (is_own or is_number) and not (leaf.name or leaf.requires_grad or leaf.stopped)


def _in_boxes(alike: list[list[Tensor]]) -> list[list[Tensor]]:
    """More than three leaves with the same readers share a box."""
    return [box for same in alike for box in ([same] if len(same) > 3 else [[x] for x in same])]
