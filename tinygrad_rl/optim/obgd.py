"""A step size that shrinks where a step would carry a prediction past its target."""

from collections.abc import Iterable

import numpy as np

from tinygrad_rl.arguments import positive
from tinygrad_rl.core import Parameter
from tinygrad_rl.operation import Value
from tinygrad_rl.optim.bundles import elementwise
from tinygrad_rl.optim.optimizer import Optimizer


class ObGD(Optimizer):
    """Overshooting-bounded gradient descent (Elsayed and others, 2024), for a gradient g = −δ·z:

        w ← w + δ·z · min(lr, 1 / (kappa · max(|δ|, 1) · ‖z‖₁))

    The norm is over all the Parameters. An online learner passes its δ to ``step``.

    >>> w = Parameter([0.0, 0.0])
    >>> w.grad = [-0.5, -1.5]
    >>> ObGD([w]).step(error=0.5)  # z is (1, 3)
    >>> w.data
    array([0.0625, 0.1875])
    """

    settings = ("kappa",)

    def __init__(self, params: Iterable[Parameter], lr: float = 1.0, kappa: float = 2.0) -> None:
        self.kappa = positive("kappa", kappa)
        super().__init__(params, lr)

    def step(self, error: Value = 1.0) -> None:
        """Shorten the gradients as far as the bound needs, and descend."""
        learning = [p for p in self.params if p._grad is not None and p.requires_grad]
        norm = sum(abs(p._grad).reshape(-1).sum() for p in learning)
        # max(|δ|, 1) · ‖z‖₁ is ‖g‖₁ / min(|δ|, 1). Where δ is 0, so is the step.
        size = np.clip(abs(error), 1e-30, 1)
        share = size / np.maximum(size, self.lr * self.kappa * norm)
        for p in learning:
            p._grad = p._grad * share.astype(p.dtype)
        super().step()

    @elementwise
    def rule(self, w: Value, g: Value, *memory: Value) -> tuple[Value, ...]:
        return (w - self.lr * g,)
