"""Which part of a graph is the network, and which is the loss that is made of its output."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tinygrad_rl.core import Parameter, Tensor
from tinygrad_rl.core.graph import sources_of

#: What a loss may measure an error with.
ERROR_MEASURES = ("square", "power", "absolute", "multiply", "sum_of_squares", "matmul", "huber")


def op_name(node: Tensor) -> str:
    """Return the name of the operation that made a node, or "" for a leaf."""
    return node.op.name if node.op else ""


def is_weight(node: Tensor) -> bool:
    """Tell a leaf that learns, or is frozen, from data."""
    return node.op is None and (node.requires_grad or isinstance(node, Parameter))


def errors_in(nodes: Iterable[Tensor]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield each difference of a prediction and a constant of its shape, and those two."""
    for node in nodes:
        if op_name(node) in ("subtract", "huber_loss") and len(sources_of(node)) == 2:
            target, prediction = sorted(sources_of(node), key=lambda x: x.requires_grad)
            if prediction.requires_grad > target.requires_grad and target.shape == prediction.shape:
                yield node, prediction, target


class Anatomy:
    """Facts about nodes, oldest first, each worked out when it is first needed."""

    def __init__(self, nodes: Sequence[Tensor]) -> None:
        self.nodes = nodes

    @functools.cached_property
    def users(self) -> dict[Tensor, list[Tensor]]:
        """The nodes that each node is an input of."""
        users = defaultdict(list)
        for node in self.nodes:
            for source in sources_of(node):
                users[source].append(node)
        return users

    @functools.cached_property
    def weights(self) -> set[Tensor]:
        """The weights, and what is computed from them with no data."""
        found: set[Tensor] = set()
        for node in self.nodes:
            sources = [x for x in sources_of(node) if x.ndim or x.requires_grad]
            looks_up = any(np.ndim(part) for part in node.params.get("index", ()))
            if is_weight(node) or (sources and found.issuperset(sources) and not looks_up):
                found.add(node)
        return found

    def weight_position(self, node: Tensor) -> int | None:
        """For a product of data and a matrix of weights, return which operand is the weights."""
        if op_name(node) != "matmul" or node in self.weights:
            return None
        inputs = enumerate(node.inputs)
        return next((k for k, x in inputs if isinstance(x, Tensor) and x in self.weights), None)

    @functools.cached_property
    def hidden(self) -> set[Tensor]:
        """The nodes that a later layer reads."""
        found: set[Tensor] = set()
        for node in reversed(self.nodes):
            if node in found or self.weight_position(node) is not None:
                found.update(sources_of(node))
        return found

    @functools.cached_property
    def example_axes(self) -> dict[Tensor, int]:
        """The axis of examples in each table of outputs, and in what keeps that table's shape."""
        axes: dict[Tensor, int] = {}
        for node in self.nodes:
            if node.op is None or node.ndim != 2 or min(node.shape) < 2 or node in self.hidden:
                continue
            if (position := self.weight_position(node)) is not None:
                axes[node] = 1 - position
            elif node.op.name == "index" and node.inputs[0] in self.weights:
                if node not in self.weights:  # the rows of a table, one for each example
                    axes[node] = 0
            elif node.op.kind in ("elementwise", "reduction"):
                tables = [x for x in sources_of(node) if x in axes and x.shape == node.shape]
                if tables:
                    axes[node] = axes[tables[0]]
        return axes
