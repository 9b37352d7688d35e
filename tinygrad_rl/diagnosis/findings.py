"""What a diagnosis returns, and the words that its messages share."""

import html
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from tinygrad_rl.core import Tensor
from tinygrad_rl.core.notes.names import LayerName

Kind: TypeAlias = Literal[
    "non_finite",
    "broadcast",
    "target_gradient",
    "dead",
    "saturated",
    "vanishing",
    "exploding",
    "wrong_rule",
    "mixing",
    "detached",
    "symmetric",
    "double_softmax",
    "out_of_range",
    # Only ``watch`` sees these.
    "zero_grad",
    "unchanged",
    "step_too_high",
    "step_too_low",
    "stale_target",
    "shared_target",
    "value_too_large",
    "done_flag",
    "wrong_target",
    "wrong_loss",
    "unused_optimizer",
]


@dataclass(frozen=True, eq=False)
class Finding:
    """One thing that is wrong with a graph, and how to mend it."""

    kind: Kind
    message: str
    #: Where a drawing marks it.
    node: Tensor = field(repr=False)
    #: For dead and saturated units: their indices in the layer, counted from 0.
    units: tuple[int, ...] = ()
    #: Where the node was computed, if a function was diagnosed.
    file: str | None = None
    line: int | None = None
    #: From ``watch``: the sampled step at which it first showed, counted from 1.
    step: int | None = None

    def __str__(self) -> str:
        place = f" ({self.file}, line {self.line})" if self.file else ""
        place += f" (step {self.step:,})" if self.step else ""
        return f"{self.kind}{place}: {self.message}"


class Findings(list[Finding]):
    """A list of findings, empty for a healthy graph. ``root`` is the loss that they are about."""

    def __init__(self, root: Tensor, findings: Iterable[Finding]) -> None:
        super().__init__(findings)
        self.root = root

    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "No findings."

    def _repr_html_(self) -> str:
        items = "".join(f"<li>{html.escape(str(finding))}</li>" for finding in self)
        return f"<ul>{items}</ul>" if items else "<p>No findings.</p>"


def label(node: Tensor) -> str:
    """Return what a message calls a tensor: critic.z_1, x, the result of exp."""
    name = node.name
    if isinstance(name, LayerName) and name.scope.name:
        return f"{name.scope.name}.{name}"
    if name is not None:
        return str(name)
    if node.op is not None:
        return f"the result of {node.op.name}"
    return f"{'a variable' if node.requires_grad else 'a constant'} of shape {node.shape}"


def layer_label(node: Tensor) -> str:
    """Return what a message calls the layer that a tensor belongs to."""
    name = node.name
    if not isinstance(name, LayerName) or name.layer is None:
        return label(node)
    return f"layer {name.layer}" + (f" of {name.scope.name}" if name.scope.name else "")


def at_element(index: Sequence[int]) -> str:
    """Return " at [1, 2]", or nothing for a scalar."""
    return f" at [{', '.join(map(str, index))}]" if len(index) else ""
