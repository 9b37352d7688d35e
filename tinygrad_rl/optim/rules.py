"""The update rules, each written once as array expressions."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tinygrad_rl.arguments import number
from tinygrad_rl.core import Parameter
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.operation import Value
from tinygrad_rl.ops.shortcuts import constant, into
from tinygrad_rl.optim.bundles import elementwise
from tinygrad_rl.optim.groups import Parameters
from tinygrad_rl.optim.optimizer import Optimizer


def _running_mean(mean: Value, decay: float, *factors: Value) -> Value:
    """Return decay · mean + (1 − decay) · the product. New arrays are reused, which is quicker."""
    mean, share = constant(decay, mean) * mean, constant(1 - decay, mean) * factors[0]
    for factor in factors[1:]:
        share = into(np.multiply, share, factor)
    return into(np.add, mean, share)


def _scaled_step(lr: Value, g: Value, variance: Value, eps: Value) -> Value:
    """Return −lr · g / (√variance + eps), as a new array."""
    return into(np.divide, g * -lr, into(np.add, np.sqrt(variance), eps))


class _Checked(Optimizer):
    """An optimizer that checks its settings whenever they are set."""

    weight_decay: float

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "betas":
            if np.shape(value) != (2,):
                raise ArgumentError(f"betas must be two numbers, and got {value!r}.")
            value = tuple(number("Each of betas", beta, below=1) for beta in value)
        elif name in ("momentum", "alpha"):
            value = number(name, value, below=1)
        elif name in ("eps", "weight_decay"):
            value = number(name, value, zero=name != "eps")
        if name == "momentum" and value and "state" in vars(self) and "velocity" not in self.memory:
            raise ArgumentError(
                f"This {type(self).__name__} was made with no momentum, so it keeps no velocity. "
                f"Make a new one with momentum={value}."
            )
        super().__setattr__(name, value)

    def _add_group(self, given: Any, *, alone: bool) -> None:
        """One group with momentum gives all a velocity. With momentum 0, it changes no step."""
        is_building = "_lr" not in vars(self)
        wanted = (
            isinstance(given, Mapping) and given.get("momentum") and "momentum" in self.settings
        )
        if is_building and wanted and "velocity" not in self.memory:
            self.memory = (*self.memory, "velocity")
            for p, slots in self.state.items():
                slots.append(Parameter(np.zeros(p.shape, p.dtype), requires_grad=False))
        super()._add_group(given, alone=alone)

    def _with_decay(self, w: Value, g: Value) -> Value:
        """Add the gradient of the penalty ½ · weight_decay · w²."""
        return g + self.weight_decay * w if self.weight_decay else g


class SGD(_Checked):
    """Δw(t) = −lr · g + momentum · Δw(t−1), and w ← w + Δw(t).

    With ``nesterov``, w ← w − lr · g + momentum · Δw(t).

    >>> w = Parameter(1.0)
    >>> SGD([w], lr=0.25).minimize(w * w)
    >>> w.item()
    0.5
    """

    settings = ("momentum", "weight_decay", "nesterov")

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        self.momentum, self.weight_decay, self.nesterov = momentum, weight_decay, bool(nesterov)
        if nesterov and not momentum:
            raise ArgumentError("nesterov=True needs a momentum above 0, such as 0.9.")
        self.memory = ("velocity",) if momentum else ()
        super().__init__(params, lr)

    @elementwise
    def rule(self, w: Value, g: Value, *memory: Value) -> tuple[Value, ...]:
        descent = self._with_decay(w, g) * -self._lr.value
        if not memory:
            return (into(np.add, descent, w),)
        velocity = into(np.add, self.momentum * memory[0], descent)
        return w + (self.momentum * velocity + descent if self.nesterov else velocity), velocity


class RMSprop(_Checked):
    """w ← w − lr · g / (√v + eps), where v ← alpha · v + (1 − alpha) · g².

    ``centered`` takes the square of the running mean of g from v. ``momentum`` acts as in SGD.
    """

    settings = ("alpha", "eps", "weight_decay", "momentum")

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
    ) -> None:
        self.alpha, self.eps, self.weight_decay, self.momentum = alpha, eps, weight_decay, momentum
        self.memory = ("mean_square", *["mean"] * bool(centered), *["velocity"] * bool(momentum))
        super().__init__(params, lr)

    @elementwise
    def rule(self, w: Value, g: Value, *memory: Value) -> tuple[Value, ...]:
        g, alpha = self._with_decay(w, g), self.alpha
        variance = _running_mean(memory[0], alpha, g, g)
        kept = [variance]
        if "mean" in self.memory:
            mean = _running_mean(memory[1], alpha, g)
            variance = np.maximum(variance - mean * mean, 0)  # rounding can take it below 0
            kept.append(mean)
        change = _scaled_step(self.lr, g, variance, self.eps)
        if "velocity" in self.memory:
            change = self.momentum * memory[-1] + change
            kept.append(change)
        return w + change, *kept


class Adam(_Checked):
    """w ← w − lr · m̂ / (√v̂ + eps), where m̂ and v̂ are unbiased running means of g and g²."""

    memory = ("mean", "mean_square")
    counts_steps = True
    settings = ("betas", "eps", "weight_decay")

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        self.betas, self.eps, self.weight_decay = betas, eps, weight_decay
        super().__init__(params, lr)

    @elementwise
    def rule(self, w: Value, g: Value, *memory: Value) -> tuple[Value, ...]:
        return self._adapt(w, self._with_decay(w, g), *memory)

    def _adapt(self, w: Value, g: Value, m: Value, v: Value, t: Value) -> tuple[Value, ...]:
        beta1, beta2 = self.betas
        m, v = _running_mean(m, beta1, g), _running_mean(v, beta2, g, g)
        # m̂ = m / (1 − β1^t) and v̂ = v / (1 − β2^t), applied to the numbers and not to the arrays.
        root = (1 - beta2**t) ** 0.5
        change = _scaled_step(self.lr * root / (1 - beta1**t), m, v, self.eps * root)
        return into(np.add, change, w), m, v


class AdamW(Adam):
    """Adam, after w ← (1 − lr · weight_decay) · w. The decay stays out of the running means."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)

    @elementwise
    def rule(self, w: Value, g: Value, *memory: Value) -> tuple[Value, ...]:
        return self._adapt(w * (1 - self.lr * self.weight_decay), g, *memory)
