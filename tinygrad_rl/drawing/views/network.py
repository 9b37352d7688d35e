"""A graph read as a network: which quantities are weights, and which make a layer of neurons."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tinygrad_rl.core import Parameter, Tensor
from tinygrad_rl.core.graph import sources_of
from tinygrad_rl.derivation import ElementGraph
from tinygrad_rl.derivation.elements import nodes_of_all
from tinygrad_rl.derivation.lookup import element_of
from tinygrad_rl.derivation.notation import Notation
from tinygrad_rl.derivation.paths import Path
from tinygrad_rl.derivation.quantities import Element, Quantity
from tinygrad_rl.drawing.picture import column_numbers
from tinygrad_rl.drawing.views.node_groups import is_part_of_target
from tinygrad_rl.ops.elementwise import (
    absolute,
    cast,
    identity,
    multiply,
    negative,
    square,
    stop_gradient,
)
from tinygrad_rl.ops.matmul import matmul

#: Past this many nodes, unnamed operations are not gathered into neurons: folds hide them anyway.
_MOST_GATHERED = 30_000


@dataclass(eq=False, slots=True)
class NeuronLayer:
    """Neurons that were computed together. With no activation, ``output`` is ``total`` itself."""

    total: Quantity
    output: Quantity
    sources: list[NeuronLayer]
    weights: list[Quantity]
    column: int = 0


class Neuron(NamedTuple):
    """One position of a layer."""

    layer: NeuronLayer
    flat: int

    @property
    def total(self) -> Element:
        return self.layer.total.at(self.flat)

    @property
    def output(self) -> Element:
        return self.layer.output.at(self.flat)


def _is_weight(node: Tensor) -> bool:
    """A plain tracked Tensor could be an input too, so there the name decides."""
    named_so = (node.name or "").lower().startswith(("w", "b", "θ"))
    return isinstance(node, Parameter) or (node.op is None and node.requires_grad and named_so)


def _is_activation(node: Tensor) -> bool:
    if node.op is None or node.op in (identity, cast, stop_gradient, negative, square, absolute):
        return False
    return len(node.inputs) == 1 and node.op.kind in ("elementwise", "custom")


def graph_of_neurons(
    outputs: Sequence[Tensor], notation: str | Notation, keep: set[Tensor]
) -> ElementGraph:
    """Return a graph whose quantities are inputs, weights, sums and activations, named or not."""
    nodes, keep = nodes_of_all(outputs), {*keep, *outputs}
    weights = set(filter(_is_weight, nodes))
    for node in nodes:
        sources = sources_of(node)
        if node.op and node.op.kind == "move" and weights.issuperset(sources):
            weights.add(node)  # transposed or reshaped
        elif node.stopped and node.op is None:
            keep.add(node)
        elif node.op in (multiply, matmul) and weights.intersection(sources):
            keep.update(source for source in sources if source.op is None)
    activations = list(filter(_is_activation, nodes))
    gather = len(nodes) <= _MOST_GATHERED and weights
    if gather:
        keep.update(activations, (node.inputs[0] for node in activations))
    graph = ElementGraph(outputs[0], notation=notation, keep=keep, others=outputs[1:])
    dropped = {x for x, named in graph.quantities.items() if gather and x.op and named.invented}
    for node, quantity in graph.quantities.items():
        if hasattr(node, "backup"):  # a TD target's box gives its reward, discount and flag
            dropped.update(filter(is_part_of_target, (x.node for x in graph.sources(quantity))))
    dropped -= keep | set(graph.stops)
    graph.quantities = {x: named for x, named in graph.quantities.items() if x not in dropped}
    return graph


class NeuronGraph:
    """The layers of a graph, in columns from the inputs to the output."""

    def __init__(self, graph: ElementGraph) -> None:
        self.graph = graph
        self.layers: list[NeuronLayer] = []
        self.layer_of: dict[Quantity, NeuronLayer] = {}
        #: Quantities that only pick or rename one neuron, as Q does y_21.
        self.aliases: dict[Quantity, Element] = {}
        quantities = [
            s for s in graph.quantities.values() if not _is_weight(s.node) or s.node is graph.root
        ]
        self._sources = {quantity: graph.sources(quantity) for quantity in quantities}
        self._readers = Counter(source for x in quantities for source in self._sources[x])
        for quantity in quantities:
            self._add(quantity)
        column = column_numbers([(x, layer) for layer in self.layers for x in layer.sources])
        for layer in self.layers:
            layer.column = column[layer]
        sizes = Counter(quantity.shape[0] for quantity in quantities if quantity.batched)
        #: The number of examples, or 1.
        self.batch = max(sizes, key=sizes.__getitem__, default=1)

    def _add(self, quantity: Quantity) -> None:
        feeding = [source for source in self._sources[quantity] if source in self.layer_of]
        weights = [source for source in self._sources[quantity] if source not in self.layer_of]
        if len(feeding) == 1 and not weights:
            layer = self.layer_of[feeding[0]]
            if quantity.value.size == 1 and (origin := self.graph.copied_from(quantity.at(0))):
                self.aliases[quantity], self.layer_of[quantity] = self.resolved(origin), layer
                return
            if self._activates(quantity, layer):
                layer.output, self.layer_of[quantity] = quantity, layer
                return
        sources = list(dict.fromkeys(self.layer_of[source] for source in feeding))
        self.layer_of[quantity] = NeuronLayer(quantity, quantity, sources, weights)
        self.layers.append(self.layer_of[quantity])

    def _activates(self, quantity: Quantity, layer: NeuronLayer) -> bool:
        """Tell whether a quantity is a function of a layer's sums, element by element."""
        total = layer.total
        if layer.output is not total or not layer.weights or self._readers[total] != 1:
            return False
        if quantity.shape != total.shape or self._sources[quantity] != [total]:
            return False
        if quantity.role != "y" and not _is_activation(quantity.node):
            return False  # a loss on a linear output is no part of that neuron
        steps = self.graph.region(quantity)
        return all(
            node.op and (node.op.kind == "elementwise" or _is_activation(node)) for node in steps
        )

    def resolved(self, element: Element) -> Element:
        """Return the neuron's own element for one that renames it."""
        return self.aliases.get(element.quantity, element)

    def columns(self) -> list[list[NeuronLayer]]:
        """Return the layers, column by column."""
        columns = defaultdict(list)
        for layer in self.layers:
            columns[layer.column].append(layer)
        return [columns[k] for k in sorted(columns)]

    def is_batched(self, quantity: Quantity) -> bool:
        """Tell whether the first axis of a quantity counts examples."""
        could_be = quantity.batched or not quantity.role
        return could_be and self.batch > 1 and quantity.shape[:1] == (self.batch,)

    def neurons_of(self, layer: NeuronLayer, example: int) -> range:
        """Return the flat positions of a layer's neurons, for one example."""
        size = int(np.size(layer.total.value))
        if not self.is_batched(layer.total):
            return range(size)
        return range(example * size // self.batch, (example + 1) * size // self.batch)

    def in_example(self, neuron: Neuron, example: int) -> Neuron:
        """Return the same neuron as it is for another member of the batch."""
        span = self.neurons_of(neuron.layer, example)
        return Neuron(neuron.layer, span[neuron.flat % len(span)])

    def neuron_at(self, element: Element) -> Neuron:
        """Return the neuron that an element is the sum, the output or another name of."""
        return Neuron(self.layer_of[element.quantity], self.resolved(element).flat)

    def neurons_on(self, path: Path) -> list[Neuron]:
        """Return a path's neurons from the input on. A weight's path starts at its arrow's tail."""
        elements = list(path.elements[::-1])
        if elements[0].quantity not in self.layer_of:
            # A sum's slope by a weight is the output of the neuron that the weight multiplies.
            sources = [x for x in self._sources[elements[1].quantity] if x in self.layer_of]
            tail = element_of(sources, path.factors[-1].formula)
            elements[:1] = [tail] if tail else []
        return list(dict.fromkeys(map(self.neuron_at, elements)))

    def layer_holding(self, node: Tensor) -> NeuronLayer:
        """Return the layer that a node is, or else the first that reads it."""
        if (own := self.graph.quantities.get(node)) in self.layer_of:
            return self.layer_of[own]
        return next(
            layer
            for quantity, layer in self.layer_of.items()
            if any(source is node for step in self.graph.region(quantity) for source in step.inputs)
        )

    def units(self, layer: NeuronLayer, units: Sequence[int], example: int) -> list[Neuron]:
        """Return a neuron for each unit of a finding. In an image, a unit is a channel."""
        span, shape = self.neurons_of(layer, example), layer.total.shape
        stride = shape[2] * shape[3] if len(shape) == 4 else 1
        return [Neuron(layer, span[k * stride]) for k in units if k * stride < len(span)]
