"""What all optimizers share. A subclass gives only its update rule."""

from collections.abc import Iterable
from typing import ClassVar

import numpy as np

from tinygrad_rl.core import Parameter, Setting, Tensor
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.operation import Value


class Optimizer:
    """Changes Parameters by their gradients.

    All that changes between steps is held in a Parameter or a Setting, where ``jit`` can see it.
    """

    #: What the rule remembers for each Parameter, as arrays of its shape that start at 0.
    memory: tuple[str, ...] = ()
    #: Whether the rule also takes the number of this Parameter's step, counted from 1.
    counts_steps: ClassVar[bool] = False

    def __init__(self, params: Iterable[Parameter], lr: float) -> None:
        self.params = list(dict.fromkeys(params))
        if not self.params or not all(isinstance(p, Parameter) for p in self.params):
            raise ArgumentError("An optimizer needs Parameters, such as net.parameters().")
        self._lr = Setting(float(lr))
        self.state = {
            p: [Parameter(np.zeros_like(p), requires_grad=False) for _ in self.memory]
            for p in self.params
        }
        self._steps = {p: Setting(0.0) for p in self.params if self.counts_steps}

    @property
    def lr(self) -> float:
        """The step size. It can be set between steps."""
        return self._lr.value  # type: ignore[no-any-return]

    @lr.setter
    def lr(self, value: float) -> None:
        self._lr.value = float(value)

    def rule(self, w: Value, g: Value, *memory: Value) -> tuple[Value, ...]:
        """Return the new weights and the new memory, from the old ones and the gradient."""
        raise NotImplementedError

    def preview(self, parameter: Parameter, gradient: Value) -> tuple[Value, ...]:
        """Return what ``rule`` would make of a Parameter, and change nothing."""
        memory = [slot._data for slot in self.state[parameter]]
        if self.counts_steps:
            memory.append(self._steps[parameter].value + 1)
        return self.rule(parameter._data, gradient, *memory)

    def zero_grad(self) -> None:
        """Forget the gradients."""
        for parameter in self.params:
            parameter._grad = None

    def step(self) -> None:
        """Update each Parameter that has a gradient and is not frozen."""
        updates = [
            (p, self.preview(p, p._grad))
            for p in self.params
            if p._grad is not None and p.requires_grad
        ]
        for parameter, values in updates:
            for slot, value in zip((parameter, *self.state[parameter]), values, strict=True):
                slot._data = value
            if self.counts_steps:
                self._steps[parameter].value += 1

    def minimize(self, loss: Tensor) -> None:
        """Do ``zero_grad()``, ``loss.backward()`` and ``step()``."""
        self.zero_grad()
        loss.backward()
        self.step()
