"""Modules that hold other modules."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from tinygrad_rl.core import Parameter, Tensor
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.nn.layer import Layer
from tinygrad_rl.nn.module import Module

ModuleOrFunction = Callable[[Any], Any]

# A Module finds its members in plain lists and dicts, so these need be nothing more.
ModuleList = ParameterList = list
ModuleDict = ParameterDict = dict


def _checked(step: Any) -> ModuleOrFunction:
    if isinstance(step, type):
        raise ArgumentError(f"Sequential got the class {step.__name__}. Write {step.__name__}().")
    if not callable(step):
        advice = " Write Sequential(*layers)." if isinstance(step, (list, tuple)) else ""
        raise ArgumentError(
            f"Sequential takes modules and functions, and got a {type(step).__name__}.{advice}"
        )
    return step  # type: ignore[no-any-return]


class Sequential(Module):
    """Calls modules or functions in turn, each on the output of the one before.

    One dict, in place of the steps, gives them names.

    >>> from tinygrad_rl import nn
    >>> Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    Sequential(
      (0): Linear(4, 8)
      (1): ReLU()
      (2): Linear(8, 2)
    )
    """

    _output_name: str | None = None

    def __init__(self, *steps: ModuleOrFunction | Mapping[str, ModuleOrFunction]) -> None:
        named = steps[0] if len(steps) == 1 and isinstance(steps[0], Mapping) else None
        pairs = enumerate(steps) if named is None else named.items()
        self._steps = {str(key): _checked(step) for key, step in pairs}

    def forward(self, x: Any) -> Any:
        """Return the output of the last step."""
        given = x
        for step in self._steps.values():
            x = step(x)
        # Each layer has named its own input, which leaves the last activation.
        if self._output_name and isinstance(x, Tensor) and x.name is None and x is not given:
            x.name = self._output_name
        return x

    def append(self, step: ModuleOrFunction) -> Self:
        """Add a step at the end."""
        number = len(self)
        while str(number) in self._steps:
            number += 1
        self.add_module(str(number), step)
        return self

    def add_module(self, name: str, module: ModuleOrFunction) -> None:
        """Add a step with a name at the end, or replace the one that has this name."""
        self._steps[name] = _checked(module)
        if self._built:
            self._name_members()

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._steps.values())

    def __getitem__(self, index: int | slice | str) -> Any:
        if not isinstance(index, slice):
            return self._steps[self._key(index)]
        part = copy.copy(self)  # not a new network: its layers keep their numbers
        vars(part).update(_steps=dict(list(self._steps.items())[index]), _output_name=None)
        return part

    def __setitem__(self, index: int | str, step: ModuleOrFunction) -> None:
        self.add_module(self._key(index), step)

    def _key(self, index: int | str) -> str:
        return index if isinstance(index, str) else list(self._steps)[index]

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_steps", ()):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return self._steps[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_steps", ()):
            self.add_module(name, value)
        else:
            super().__setattr__(name, value)

    def _direct_members(self) -> Iterator[tuple[str, Parameter | Module]]:
        return ((path.removeprefix("_steps."), m) for path, m in super()._direct_members())

    def _name_members(self) -> None:
        super()._name_members()
        layers = [step for step in self if isinstance(step, Layer)]
        self._output_name = layers[-1]._output_name if layers else None

    def _shown(self) -> Iterator[tuple[str, Any]]:
        return iter((self._steps | dict(self._direct_members())).items())
