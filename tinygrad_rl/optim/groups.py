"""Parameter groups: some of an optimizer's Parameters, with settings of their own."""

import math
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tinygrad_rl.arguments import number
from tinygrad_rl.core import Parameter, Setting, Tensor
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.operation import Operand, Value
from tinygrad_rl.optim.bundles import Bundling

#: Parameters, or groups such as ``{"params": net.parameters(), "lr": 0.1}``.
Parameters: TypeAlias = Iterable[Parameter] | Iterable[Mapping[str, Any]]


def step_size(value: Value) -> Value:
    """Return a step size as a Python number. Under ``jit``, every compiled call checks it."""
    if isinstance(value, Tensor):
        value = value.data
    if not isinstance(value, Operand):
        return number("lr", value)
    value = value.item()  # type: ignore[attr-defined]
    refusal = ArgumentError("lr must be a number that is 0 or more and finite.")
    ((value >= 0) & (value < math.inf))._require(refusal)
    return value * 1.0


@dataclass(eq=False)
class Group:
    """What an optimizer keeps for one group."""

    params: list[Parameter]
    lr: Setting
    #: The step size that it was made with.
    first_lr: float
    #: The settings that it does not take from the optimizer.
    own: dict[str, Any] = field(default_factory=dict)
    #: The step size that a schedule has just set, with the one that it started from.
    scheduled: dict[float, float] = field(default_factory=dict)
    bundling: Bundling | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"bundling": None}


class ParamGroup(MutableMapping[str, Any]):
    """An entry of ``param_groups``: a dict of ``params``, ``lr`` and the other settings."""

    def __init__(self, optimizer: Any, group: Group) -> None:
        self._optimizer, self._group = optimizer, group

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(("params", "lr", *self._optimizer.settings, *self._group.own)))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __getitem__(self, key: str) -> Any:
        if key == "params":
            return tuple(self._group.params)
        if key == "lr":
            return self._group.lr.value
        if key in self._group.own or key not in self._optimizer.settings:
            return self._group.own[key]
        return getattr(self._optimizer, key)

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "lr":
            self._group.lr.value = step_size(value)
        else:
            self._optimizer._set_for(self._group, {key: value})

    def __delitem__(self, key: str) -> None:
        raise ArgumentError(f"A group cannot do without {key!r}. Set it to another value.")

    def __repr__(self) -> str:
        return repr({**self, "params": [p.name or p.shape for p in self._group.params]})
