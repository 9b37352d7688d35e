"""A graph at the user's level: its boxes, what each computes, and what each sends back."""

from collections.abc import Collection, Container, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tinygrad_rl.core import Parameter, Tensor
from tinygrad_rl.core.backward import pull_back, walk
from tinygrad_rl.core.graph import behind_stops, share_of, sources_of
from tinygrad_rl.core.notes.calls import NamedCall
from tinygrad_rl.core.notes.names import LayerName
from tinygrad_rl.core.tensor import new_node
from tinygrad_rl.derivation import ElementGraph
from tinygrad_rl.derivation.elements import nodes_of_all
from tinygrad_rl.derivation.levels import Level, Opened, package_of
from tinygrad_rl.derivation.matrix.naming import matrix_letters
from tinygrad_rl.derivation.symbolic.step_formulas import StepFormulas
from tinygrad_rl.derivation.td_targets import target_formula
from tinygrad_rl.drawing.picture import MOST_BOXES, refuse_past
from tinygrad_rl.drawing.views.folding import fold
from tinygrad_rl.drawing.views.node_groups import NodeGroup, by_call, gathered
from tinygrad_rl.drawing.views.view import Options
from tinygrad_rl.nn import Conv1d, Conv2d, Module
from tinygrad_rl.nn.layer import Layer
from tinygrad_rl.ops.elementwise import identity, negative
from tinygrad_rl.typesetting.formula import Call, Formula, Infix, Number, Product, Symbol

#: The most operations in one formula of the matrix view.
_LONGEST_FORMULA = 6
#: A call of more nodes than this is known by its name alone.
_MOST_WRITTEN = 60
_INFIX = ("+", "−", "×", "÷", "^", "@", "//", "%")


class StepEdge(NamedTuple):
    """A box reads a tensor. A single operation does so once at each position that it has it."""

    source: Tensor
    reader: NodeGroup
    position: int | None = None


class StepGraph:
    """The groups of a graph, oldest first, with symbols for the tensors that pass between them."""

    def __init__(self, outputs: Sequence[Tensor], options: Options, keep: Collection[Tensor]):
        nodes = nodes_of_all(outputs)
        opened, keep = Opened(options.opened), {*outputs, *keep}
        learning = {x for x in nodes if x.op and x.requires_grad} - behind_stops(nodes, outputs)
        self._learning = learning or set(nodes)
        self._weights = _weights_of(self._learning)
        # A layer's name for a tensor does not open a call, or no block would ever be one box.
        named = {x for x in nodes if x.name and not isinstance(x.name, LayerName)}
        level = Level(nodes, keep | named, opened, self._is_the_network)
        steps = by_call(level)
        if any(hasattr(node, "backup") for node in level.operations):
            steps = gathered(steps, "target", keep, _in_target)
        letters = matrix_letters(outputs[0], options.notation) if options.view == "matrix" else {}
        if options.view == "matrix":
            has_names = any(x.op and x.name and x is not outputs[0] for x in nodes)
            lines = () if has_names else letters  # or else the user has chosen the boxes
            steps = gathered(steps, "formula", keep, partial(_in_formula, lines))
        refuse_past(MOST_BOXES, min(options.max_nodes, len(nodes)), "nodes", "max_nodes")
        leaves = [node for node in nodes if not node.op]
        self.groups = fold(leaves, steps, level.spans, keep, options.max_nodes, opened)
        refuse_past(MOST_BOXES, len(self.groups), "nodes", "max_nodes")
        names = [group.name for group in self.groups if group.name]
        around = [name for group in self.groups for name in group.within]
        opened.require_among([*names, *around, *(span.name for span in level.spans)])
        self.group_of = {node: group for group in self.groups for node in group.nodes}
        self.links = [link for group in self.groups for link in self._links_into(group)]
        #: The tensors whose numbers the picture shows.
        self.shown = {x.source for x in self.links if self.group_of[x.source].reason == "call"}
        self.shown |= {*outputs, *(group.nodes[-1] for group in self.groups)}
        named = self.shown | {link.source for link in self.links}
        self.graph = ElementGraph(
            outputs[0],
            notation=options.notation,
            keep=[node for node in named if node.op or node.requires_grad],
            others=outputs[1:],
            only_kept=True,
            letters=letters,
        )
        ends = [(link.source, link.reader.nodes[-1]) for link in self.links]
        futures = [x for x, y in ends if hasattr(y, "backup") and x.name == y.backup.name]
        self._futures = set(futures if len(futures) == 1 else ())
        self._constants: dict[Tensor, Symbol] = {}
        self._transposed = self.graph.transposed
        boxes = [*(link.source for link in self.links), *self.shown]
        self.formulas = StepFormulas({x: self.symbol(x) for x in boxes}, level, self._transposed)
        self._shares: dict[tuple[Tensor, Formula | None], dict[Tensor, Formula | None]] = {}

    def _is_the_network(self, call: NamedCall, inside: Sequence[Tensor]) -> bool:
        """A module whose layers hold every weight that learns would be the whole picture.

        A target network does not learn, so it stays one box.
        """
        module = call.function
        has_layers = isinstance(module, Module) and not isinstance(module, Layer)
        weights = _weights_of(self._learning.intersection(inside))
        return has_layers and bool(module.children()) and weights == self._weights

    def _links_into(self, group: NodeGroup) -> list[StepEdge]:
        if not group.reason:
            inputs = enumerate(group.nodes[0].inputs)
            return [StepEdge(x, group, k) for k, x in inputs if isinstance(x, Tensor)]
        sources = [x for y in group.nodes for x in sources_of(y) if self.group_of[x] is not group]
        return [StepEdge(source, group) for source in dict.fromkeys(sources)]

    def results(self, group: NodeGroup) -> list[Tensor]:
        """Return the tensors that a box shows. Only a call may have several."""
        return [node for node in group.nodes if node in self.shown]

    def symbol(self, node: Tensor) -> Symbol:
        """Return what a tensor is called."""
        graph = self.graph
        if node is graph.root and node.size == 1 and graph.output.quantity.node in self.shown:
            return graph.output.symbol
        if node in self._futures:  # the target's own copy of it has no box, so it needs no number
            return replace(graph.quantities[node].symbol, call=None)
        if node in graph.quantities:
            return graph.quantities[node].symbol
        return self._constants.setdefault(node, Symbol("const", (len(self._constants) + 1,)))

    def value(self, node: Tensor) -> Any:
        """Return a tensor's value as the forward pass saw it."""
        return self.graph.quantities[node].value if node in self.graph.quantities else node.data

    def as_written(self, node: Tensor, array: Any) -> Any:
        """Return a tensor's value or gradient the way round that the notation has it."""
        return np.transpose(array) if node in self._transposed else array

    def formula(self, node: Tensor) -> Formula | None:
        """Return how a step computes one of its results from the boxes that it reads."""
        if backup := getattr(node, "backup", None):
            return target_formula(backup, self.graph.notation)
        group = self.group_of[node]
        if not (group.reason or node.params) and all(np.ndim(x) == 0 for x in node.saved):
            operands = (self.symbol(x) if isinstance(x, Tensor) else Number(x) for x in node.inputs)
            return as_typed(node, list(operands))
        if group.is_fold or len(group.nodes) > _MOST_WRITTEN:
            return None
        return self.formulas.value(node)

    def rule(self, link: StepEdge, g: Formula) -> Formula | None:
        """Return what goes back along a link, where g is the gradient of its reader."""
        node, *others = self.results(link.reader)
        if others or link.reader.is_fold or len(link.reader.nodes) > _MOST_WRITTEN:
            return None
        seed = None if node is self.graph.root else g
        if link.position is None or sum(x is link.source for x in node.inputs) == 1:
            if (node, seed) not in self._shares:
                self._shares[node, seed] = self.formulas.shares(node, seed)
            return self._shares[node, seed].get(link.source)
        if link.source in self._transposed:
            return None
        # An operation reads this tensor twice, so it is run on a stand-in at one position.
        stand_in = Tensor(node.saved[link.position], requires_grad=True)
        inputs = tuple(stand_in if k == link.position else x for k, x in enumerate(node.inputs))
        twin = new_node(node.data, node.op, inputs, node.saved, node.params)
        return self.formulas.shares(twin, seed, {stand_in: self.symbol(link.source)})[stand_in]

    @np.errstate(all="ignore")
    def slope(self, link: StepEdge) -> float | None:
        """Return the local derivative along a link between two single numbers, or else None."""
        node, *others = self.results(link.reader)
        if others or link.reader.is_fold or not link.source.size == node.size == 1:
            return None
        one, inside = np.ones(node.shape, node.dtype)[()], set(link.reader.nodes)
        if link.position is not None:
            share = share_of(node, one, link.position)
        else:
            shares = walk(node, one, lambda y, g: pull_back(y, g) if y in inside else [])
            share = shares.get(link.source)
        return 0.0 if share is None else float(np.sum(share))


def as_typed(node: Tensor, operands: Sequence[Formula]) -> Formula:
    """Return an operation on single numbers with nothing tidied, as x × x has two arrows."""
    assert node.op is not None
    if node.op is negative:
        return Product(-1.0, (operands[0],))
    if node.op is identity:
        return operands[0]
    if node.op.symbol in _INFIX and len(operands) == 2:
        return Infix(tuple(operands), node.op.symbol)
    return Call(node.op.symbol, tuple(operands))


def _in_target(group: NodeGroup, parts: list[NodeGroup]) -> bool:
    """A recorded TD target takes in its sum, back to the next state's values."""
    backup, node = getattr(parts[0].nodes[-1], "backup", None), group.nodes[-1]
    if backup is None:
        return False
    names = [part.nodes[-1].name for part in parts]
    if backup.name not in names:
        return node.name in (None, backup.name)
    is_the_max = node.op is not None and backup.name.startswith(f"{node.op.name} ")
    return names[-1] == backup.name and is_the_max and not node.name


def _in_formula(lines: Container[Tensor], group: NodeGroup, parts: list[NodeGroup]) -> bool:
    """What has no name is written into the formula of its reader, but a layer or loss is not."""
    node = group.nodes[-1]
    if len(parts) == 1 and parts[0].nodes[0].op is identity and isinstance(node.name, LayerName):
        return not (group.call and isinstance(group.call.function, (Conv1d, Conv2d)))  # renamed
    is_stop = bool(node.stopped) != bool(parts[0].nodes[-1].stopped)
    is_line = node.name or node in lines
    if is_line or is_stop or parts[0].reason == "target" or len(parts) >= _LONGEST_FORMULA:
        return False
    return not any(part.call and package_of(part.call) != "numpy" for part in (group, parts[0]))


def _weights_of(nodes: Collection[Tensor]) -> set[Tensor]:
    return {x for node in nodes for x in node.inputs if isinstance(x, Parameter)}
