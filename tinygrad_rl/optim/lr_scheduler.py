"""Schedules: the step size as a function of how often ``step`` has been called.

As in PyTorch, a schedule changes the step size that it finds, so several on one optimizer combine.
Each is an expression with no branch on that count, so that it can run inside a compiled step.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from tinygrad_rl.arguments import check_keys, number, whole
from tinygrad_rl.core import Setting
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.operation import Value
from tinygrad_rl.optim.groups import step_size
from tinygrad_rl.optim.optimizer import Optimizer

_Factor: TypeAlias = Callable[[Value], Value]


class LRScheduler:
    """Moves the step size of each group along ``at(t)``, where t counts the calls of ``step``."""

    #: What ``base_lr`` is for the groups after the first.
    _later_base_lrs: tuple[float, ...] = ()

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise ArgumentError(f"A schedule needs an optimizer, and got {optimizer!r:.60}.")
        self.optimizer, self._count = optimizer, Setting(0)
        # Schedules that are made one after another start from the same step size.
        bases: list[Any] = [g.scheduled.get(g.lr.value, g.lr.value) for g in optimizer._groups]
        self._set_bases(bases)
        self._move(lambda schedule, lr: schedule._first(lr))
        for group, base in zip(optimizer._groups, bases, strict=True):
            group.scheduled = {group.lr.value: base}

    def _set_bases(self, bases: list[float]) -> None:
        self.base_lr = bases[0]
        if bases[1:]:
            self._later_base_lrs = tuple(bases[1:])

    @property
    def base_lrs(self) -> list[float]:
        """The step size from which each group started."""
        known = [self.base_lr, *self._later_base_lrs]
        return known + [group.first_lr for group in self.optimizer._groups[len(known) :]]

    def _of_group(self, k: int) -> Self:
        """Return a twin on which ``at`` reads a later group's ``base_lr``."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), base_lr=self.base_lrs[k])
        return twin

    def _move(self, change: Callable[[Self, Value], Value]) -> None:
        groups = self.optimizer._groups
        lrs = [change(self._of_group(k) if k else self, g.lr.value) for k, g in enumerate(groups)]
        for group, lr in zip(groups, list(map(step_size, lrs)), strict=True):
            group.lr.value = lr

    def at(self, t: Value) -> Value:
        """Return the first group's step size after t calls of ``step``, if nothing else sets it."""
        raise NotImplementedError(f"{type(self).__name__} needs an at method.")

    def _first(self, lr: Value) -> Value:
        return self._next(lr, 0)

    def _next(self, lr: Value, t: Value) -> Value:
        """Return what call t of ``step`` makes of the step size that it finds."""
        return self.at(t)

    def step(self) -> None:
        """Move on by one: call it after each epoch, or after each step of the optimizer."""
        t = self._count.value + 1
        self._move(lambda schedule, lr: schedule._next(lr, t))
        self._count.value = t

    def get_last_lr(self) -> list[float]:
        """Return the step size of each group."""
        return [group.lr.value for group in self.optimizer._groups]

    def _suffixes(self) -> list[str]:
        return ["", *(f".{k}" for k in range(1, len(self.optimizer._groups)))]

    def state_dict(self) -> dict[str, Any]:
        """Return how far the schedule has come, and the first and the present step sizes."""
        state = {"steps": self._count.value}
        for end, base, lr in zip(self._suffixes(), self.base_lrs, self.get_last_lr(), strict=True):
            state |= {f"base_lr{end}": base, f"lr{end}": lr}
        return {key: np.array(value) for key, value in state.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a ``state_dict``. If anything does not fit, nothing changes."""
        has_lr = isinstance(state, Mapping) and "lr" in state  # early checkpoints have none
        base_keys = [f"base_lr{end}" for end in self._suffixes()]
        lr_keys = [f"lr{end}" for end in self._suffixes() if has_lr]
        check_keys(self, state, ["steps", *base_keys, *lr_keys])
        steps = int(number("steps", state["steps"]))
        bases, lrs = ([number(key, state[key]) for key in keys] for keys in (base_keys, lr_keys))
        self._count.value, saved = steps, iter(lrs)
        self._set_bases(bases)
        self._move(lambda schedule, lr: next(saved) if has_lr else schedule.at(steps))


class LambdaLR(LRScheduler):
    """lr · lr_lambda(t). It alone replaces the step size that it finds, as PyTorch's does.

    ``lr_lambda`` is one function, or a list with one for each group.
    """

    def __init__(self, optimizer: Optimizer, lr_lambda: _Factor | Sequence[_Factor]) -> None:
        factors = lr_lambda if isinstance(lr_lambda, Sequence) else [lr_lambda]
        if not factors or not all(map(callable, factors)):
            raise ArgumentError(f"lr_lambda must be a function of the step, not {lr_lambda!r}.")
        self.lr_lambda: Any = lr_lambda
        super().__init__(optimizer)

    def _move(self, change: Callable[[Self, Value], Value]) -> None:
        count = len(self.optimizer._groups)
        if not callable(self.lr_lambda) and len(self.lr_lambda) != count:
            raise ArgumentError(f"LambdaLR has {len(self.lr_lambda)} functions for {count} groups.")
        super()._move(change)

    def _of_group(self, k: int) -> Self:
        twin = super()._of_group(k)
        twin.lr_lambda = self.lr_lambda if callable(self.lr_lambda) else self.lr_lambda[k]
        return twin

    def at(self, t: Value) -> Value:
        factor = self.lr_lambda if callable(self.lr_lambda) else self.lr_lambda[0]
        return self.base_lr * factor(t)


class StepLR(LRScheduler):
    """lr · gamma^⌊t / step_size⌋."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        self.step_size, self.gamma = whole("step_size", step_size), number("gamma", gamma)
        super().__init__(optimizer)

    def at(self, t: Value) -> Value:
        return self.base_lr * self.gamma ** (t // self.step_size)

    def _next(self, lr: Value, t: Value) -> Value:
        return lr * self.gamma ** (1.0 * ((t > 0) & (t % self.step_size == 0)))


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

    def _next(self, lr: Value, t: Value) -> Value:
        return lr * self.gamma ** sum(1.0 * (t == step) for step in self.milestones)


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
        return self.base_lr * self._factor(t)

    def _factor(self, t: Value) -> Value:
        done = np.minimum(t / self.total_iters, 1.0)
        return (1 - done) * self.start_factor + done * self.end_factor

    def _first(self, lr: Value) -> Value:
        return lr * self.start_factor

    def _next(self, lr: Value, t: Value) -> Value:
        old = self._factor(t - 1)
        return lr * _ratio(self._factor(t), old) + (old == 0) * self.at(t)  # 0 cannot be scaled up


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
        return self._risen(t) * (self.eta_min + (self.base_lr - self.eta_min) * self._height(t))

    def _risen(self, t: Value) -> Value:
        return np.minimum((t + 1) / (self.warmup + 1), 1.0)

    def _height(self, t: Value) -> Value:
        done = np.minimum(np.maximum(t - self.warmup, 0.0) / (self.T_max - self.warmup), 1.0)
        return (1 + np.cos(math.pi * done)) / 2

    def _first(self, lr: Value) -> Value:
        return lr * self._risen(0)

    def _next(self, lr: Value, t: Value) -> Value:
        above = lr * _ratio(self._risen(t), self._risen(t - 1)) - self.eta_min
        return self.eta_min + above * _ratio(self._height(t), self._height(t - 1))


def _ratio(new: Value, old: Value) -> Value:
    """Return new / old, or 1 where old is 0."""
    return np.where(old == 0, 1.0, new / (old + (old == 0)))
