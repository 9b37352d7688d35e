"""Schedules: the step size as a function of how often ``step`` has been called.

Each is an expression with no branch on that count, so that it can run inside a compiled step.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tinygrad_rl.arguments import check_keys, number, whole
from tinygrad_rl.core import Setting
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.operation import Value
from tinygrad_rl.optim.optimizer import Optimizer


class LRScheduler:
    """Sets ``optimizer.lr`` to ``at(t)``, where t counts the calls of ``step``."""

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise ArgumentError(f"A schedule needs an optimizer, and got {optimizer!r:.60}.")
        self.optimizer, self.base_lr = optimizer, optimizer.lr
        self._count = Setting(0)
        optimizer.lr = self.at(0)

    def at(self, t: Value) -> Value:
        """Return the step size after t calls of ``step``."""
        raise NotImplementedError(f"{type(self).__name__} needs an at method.")

    def step(self) -> None:
        """Move on by one: call it after each epoch, or after each step of the optimizer."""
        t = self._count.value + 1
        self.optimizer.lr = self.at(t)
        self._count.value = t

    def get_last_lr(self) -> list[float]:
        """Return ``[optimizer.lr]``."""
        return [self.optimizer.lr]

    def state_dict(self) -> dict[str, Any]:
        """Return how far the schedule has come, and the step size that it started from."""
        return {"steps": np.array(self._count.value), "base_lr": np.array(self.base_lr)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a ``state_dict``. If anything does not fit, nothing changes."""
        check_keys(self, state, ("steps", "base_lr"))
        steps, base_lr = number("steps", state["steps"]), number("base_lr", state["base_lr"])
        self._count.value, self.base_lr = int(steps), base_lr
        self.optimizer.lr = self.at(self._count.value)


class LambdaLR(LRScheduler):
    """lr · lr_lambda(t)."""

    def __init__(self, optimizer: Optimizer, lr_lambda: Callable[[Value], Value]) -> None:
        if not callable(lr_lambda):
            raise ArgumentError(f"lr_lambda must be a function of the step, not {lr_lambda!r}.")
        self.lr_lambda = lr_lambda
        super().__init__(optimizer)

    def at(self, t: Value) -> Value:
        return self.base_lr * self.lr_lambda(t)


class StepLR(LRScheduler):
    """lr · gamma^⌊t / step_size⌋."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        self.step_size, self.gamma = whole("step_size", step_size), number("gamma", gamma)
        super().__init__(optimizer)

    def at(self, t: Value) -> Value:
        return self.base_lr * self.gamma ** (t // self.step_size)


class ExponentialLR(StepLR):
    """lr · gamma^t."""

    def __init__(self, optimizer: Optimizer, gamma: float) -> None:
        super().__init__(optimizer, 1, gamma)


class MultiStepLR(LRScheduler):
    """lr · gamma^k, where k is the number of milestones that t has reached."""

    def __init__(self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1) -> None:
        if not isinstance(milestones, Iterable):
            raise ArgumentError(f"milestones must be a list of steps, and got {milestones!r}.")
        self.milestones = tuple(whole("Each milestone", step, 0) for step in milestones)
        self.gamma = number("gamma", gamma)
        super().__init__(optimizer)

    def at(self, t: Value) -> Value:
        return self.base_lr * self.gamma ** sum(1.0 * (t >= step) for step in self.milestones)


class LinearLR(LRScheduler):
    """A straight line from lr · start_factor to lr · end_factor, where it then stays."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
    ) -> None:
        self.start_factor = number("start_factor", start_factor)
        self.end_factor = number("end_factor", end_factor)
        self.total_iters = whole("total_iters", total_iters)
        super().__init__(optimizer)

    def at(self, t: Value) -> Value:
        done = np.minimum(t / self.total_iters, 1.0)
        return self.base_lr * ((1 - done) * self.start_factor + done * self.end_factor)


class CosineAnnealingLR(LRScheduler):
    """Half a cosine wave from lr down to eta_min at t = T_max, where it then stays.

    The first ``warmup`` of those steps rise to lr in a straight line.
    """

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, *, warmup: int = 0
    ) -> None:
        self.warmup, self.eta_min = whole("warmup", warmup, 0), number("eta_min", eta_min)
        self.T_max = whole("T_max", T_max, self.warmup + 1)
        super().__init__(optimizer)

    def at(self, t: Value) -> Value:
        risen = np.minimum((t + 1) / (self.warmup + 1), 1.0)
        done = np.minimum(np.maximum(t - self.warmup, 0.0) / (self.T_max - self.warmup), 1.0)
        height = (1 + np.cos(math.pi * done)) / 2
        return risen * (self.eta_min + (self.base_lr - self.eta_min) * height)
