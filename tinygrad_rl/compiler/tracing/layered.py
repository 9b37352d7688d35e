"""A traced value with all that is around it: Tensors, and the batching of each ``vmap``."""

from collections.abc import Sequence
from typing import NamedTuple

from tinygrad_rl.compiler.tracing.program import Type
from tinygrad_rl.compiler.tracing.traced import Traced
from tinygrad_rl.core import Tensor
from tinygrad_rl.core.tensor import new_node
from tinygrad_rl.operation import Value
from tinygrad_rl.transforms.batched import Batched, BatchLevel


class Layers(NamedTuple):
    """A value taken apart. Under each ``vmap`` there is one more graph, and one more first axis."""

    #: The value's node in each graph, from the top down, or None where it is no Tensor.
    tensors: list[Tensor | None]
    levels: list[BatchLevel]
    #: A tracer, an array or a number.
    bottom: Value

    @classmethod
    def of(cls, value: Value) -> "Layers":
        """Take a value apart."""
        tensor = value if isinstance(value, Tensor) else None
        held = value if tensor is None else tensor._array
        if type(held) is not Batched:
            return cls([tensor], [], held)
        beneath = cls.of(held.value if tensor is None or held.tensor is None else held.tensor)
        return cls([tensor, *beneath.tensors], [held.level, *beneath.levels], beneath.bottom)

    @property
    def type(self) -> Type:
        """The type of the bottom."""
        return self.bottom.node.type if isinstance(self.bottom, Traced) else Type.of(self.bottom)

    @property
    def tracking(self) -> list[bool | None]:
        """For each graph, whether the value is tracked in it, or None if it is no Tensor."""
        return [None if x is None else x.requires_grad for x in self.tensors]

    @property
    def value(self) -> Value:
        """The value, put together."""
        return _wrapped(self.tensors, self.levels, self.bottom)

    def around(self, bottom: Traced, tracking: Sequence[bool | None] | None = None) -> "Layers":
        """Return the same layers around another bottom, with new leaves for their Tensors."""
        tensors: list[Tensor | None] = []
        for depth, tracked in reversed(list(enumerate(tracking or self.tracking))):
            leaf = None
            if tracked is not None:
                leaf = new_node(_wrapped([None, *tensors], self.levels[depth:], bottom))
                leaf.requires_grad, bottom.editable = tracked, False
            tensors.insert(0, leaf)
        return Layers(tensors, self.levels, bottom)


def _wrapped(
    tensors: Sequence[Tensor | None], levels: Sequence[BatchLevel], bottom: Value
) -> Value:
    if tensors[0] is not None or not levels:
        return bottom if tensors[0] is None else tensors[0]
    beneath = _wrapped(tensors[1:], levels[1:], bottom)
    if isinstance(beneath, Tensor):
        return Batched(beneath._array, levels[0], beneath)
    return Batched(beneath, levels[0])
