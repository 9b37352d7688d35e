"""The names that layers give their tensors, and the networks that those names belong to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self


@dataclass(eq=False)
class Scope:
    """One network, as its tensors know it. It holds no weights, so it makes no cycle."""

    #: The class of the module: "MLP".
    kind: str
    #: The name that the user gave it, or its attribute in the module that holds it: "critic".
    name: str | None = None
    parent: Scope | None = None


class LayerName(str):
    """A name such as ``w_1`` that also knows its role (w), layer (1) and network.

    With no layer, it is the role alone: a module's own Parameter, named after its attribute.
    """

    role: str
    layer: int | None
    scope: Scope
    #: Where its Parameter is in the outermost network: "layers.0.weight". Saved memory follows it.
    path: str

    def __new__(cls, role: str, layer: int | None, scope: Scope) -> Self:
        name = super().__new__(cls, role if layer is None else f"{role}_{layer}")
        name.role, name.layer, name.scope, name.path = role, layer, scope, str(name)
        return name

    def __getnewargs__(self) -> tuple[str, int | None, Scope]:  # type: ignore[override]
        return self.role, self.layer, self.scope


#: Why a semi-gradient target is ``stopped``. Checks hold such a value fixed while they perturb.
TD_TARGET = "TD target"
#: The name of a target whose gradient was asked for.
RESIDUAL_TARGET = "residual target"
