"""Which neurons of a wide or deep network get a box of their own."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tinygrad_rl.core import Tensor
from tinygrad_rl.derivation.quantities import Quantity
from tinygrad_rl.drawing.views.network import Neuron, NeuronGraph, NeuronLayer
from tinygrad_rl.typesetting.labels import counted

#: By default a layer of up to WHOLE neurons is drawn whole, and a wider one keeps KEPT.
WHOLE, KEPT = 8, 3
_MOST_BANKS = 3  # in one column


@dataclass(eq=False)
class Bank:
    """Layers that fold together: one tensor, a column's scalar neurons, or whole columns."""

    layers: list[NeuronLayer]
    #: The neurons that get a box, the most important first.
    shown: list[Neuron]
    others: int
    #: How many columns it stands for, if it folds the depth of the network.
    depth: int = 0

    @property
    def name(self) -> str:
        """What its fold holds: "61 others"."""
        return counted(self.depth, "more layer") if self.depth else counted(self.others, "other")


@dataclass
class Selector:
    """Keeps the neurons that are ``wanted``, in that order, and then those that matter most."""

    network: NeuronGraph
    example: int
    wanted: Sequence[Neuron]
    gradients: Mapping[Tensor, Any]
    max_neurons: int | None
    max_layers: int
    #: Whether the choice may follow the numbers. In an exercise, it would give them away.
    by_size: bool = True
    #: For each quantity, the positions that feed a neuron which has been kept.
    _feeding: dict[Quantity, list[Any]] = field(default_factory=lambda: defaultdict(list))

    def columns(self) -> list[list[Bank]]:
        """Return the banks of each column. A run of hidden columns is one bank."""
        columns = self.network.columns()
        wanted = {neuron.layer.column for neuron in self.wanted[:2]}
        by_need = sorted(
            range(len(columns)),
            key=lambda k: (columns[k][0].column not in wanted, min(k, len(columns) - 1 - k)),
        )
        deep = len(columns) > self.max_layers
        kept = {0, len(columns) - 1, *by_need[: self.max_layers - 2 * deep]}
        found: list[list[Bank]] = []
        # From the output back, since a layer prefers the neurons that feed those already kept.
        for is_kept, group in itertools.groupby(reversed(range(len(columns))), kept.__contains__):
            run = [columns[k] for k in group]
            if is_kept or len(run) == 1:
                found += map(self._banks, run)
            else:
                found.append([Bank([layer for column in run for layer in column], [], 0, len(run))])
        return found[::-1]

    def _banks(self, column: list[NeuronLayer]) -> list[Bank]:
        sizes = {layer: len(self.network.neurons_of(layer, self.example)) for layer in column}
        groups = [[layer] for layer in column if sizes[layer] > 1]
        if len(groups) > _MOST_BANKS:
            groups = [column]
        elif scalars := [layer for layer in column if sizes[layer] <= 1]:
            groups.append(scalars)
        crowded = sum(sizes.values()) > WHOLE
        most = self.max_neurons or (max(2, KEPT // len(groups)) if crowded else WHOLE)
        return [self._bank(layers, most) for layers in groups]

    def _bank(self, layers: list[NeuronLayer], most: int) -> Bank:
        spans = {layer: self.network.neurons_of(layer, self.example) for layer in layers}
        count = sum(map(len, spans.values()))
        most = count if count <= most + 1 else most  # a fold of one neuron saves nothing
        ranked = [entry for layer, span in spans.items() for entry in self._best(layer, span, most)]
        ranked.sort(key=lambda entry: entry[0])
        wanted = [neuron for neuron in self.wanted if neuron.flat in spans.get(neuron.layer, ())]
        shown = list(dict.fromkeys([*wanted, *(neuron for _, neuron in ranked)]))[:most]
        for neuron in shown[:KEPT]:
            for source, rows in self.network.graph.entries(neuron.total).items():
                self._feeding[source].append(rows.column[rows.slope != 0])
        return Bank(layers, shown, count - len(shown))

    @np.errstate(all="ignore")
    def _best(self, layer: NeuronLayer, span: range, most: int) -> list[tuple[Any, Neuron]]:
        """Rank by |y · ∂output/∂y|: how far the output would move if the neuron fell silent."""
        if not self.by_size:
            return [(flat, Neuron(layer, flat)) for flat in span[:most]]
        part = slice(span.start, span.stop)
        values = np.ravel(layer.output.value)[part].astype(float)
        gradient = self.gradients.get(layer.output.node)
        slopes = 1.0 if gradient is None else np.ravel(gradient)[part]
        # The small constant lets the gradient decide among silent neurons.
        ranks = -np.nan_to_num((np.abs(values) + 1e-9) * np.abs(slopes), nan=np.inf)
        feeding = np.concatenate([[], *self._feeding[layer.output]])
        apart = ~np.isin(np.arange(span.start, span.stop), feeding)
        best = np.lexsort((ranks, apart))[:most]
        return [((apart[k], ranks[k]), Neuron(layer, span[k])) for k in best]
