"""The update rules, each written once as array expressions."""

from collections.abc import Iterable

import numpy as np

from tinygrad_rl.core import Parameter
from tinygrad_rl.operation import Value
from tinygrad_rl.optim.optimizer import Optimizer


class SGD(Optimizer):
    """Δw(t) = −lr · g + momentum · Δw(t−1), and w ← w + Δw(t)."""

    def __init__(self, params: Iterable[Parameter], lr: float, momentum: float = 0.0) -> None:
        self.momentum = float(momentum)
        self.memory = ("velocity",) if momentum else ()
        super().__init__(params, lr)

    def rule(self, w: Value, g: Value, *memory: Value) -> tuple[Value, ...]:
        if not memory:
            return (g * -self.lr + w,)
        change = g * -self.lr + self.momentum * memory[0]
        return w + change, change


class Adam(Optimizer):
    """w ← w − lr · m̂ / (√v̂ + eps), where m̂ and v̂ are unbiased running means of g and g²."""

    memory = ("mean", "mean_square")
    counts_steps = True

    def __init__(
        self,
        params: Iterable[Parameter],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        self.betas, self.eps = betas, eps
        super().__init__(params, lr)

    def rule(self, w: Value, g: Value, *memory: Value) -> tuple[Value, ...]:
        (m, v, t), (beta1, beta2) = memory, self.betas
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g * g
        root = (1 - beta2**t) ** 0.5
        return w - self.lr * root / (1 - beta1**t) * m / (np.sqrt(v) + self.eps * root), m, v
