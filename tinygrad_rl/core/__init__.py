"""The engine. Read ``tensor.py``, then ``backward.py``, then ``functional.py``."""

from tinygrad_rl.core.tensor import Tensor, apply, as_tensor  # isort: skip  (before the walk)
from tinygrad_rl.core.backward import backpropagate, seed_for
from tinygrad_rl.core.modes import enable_grad, intercept, no_grad
from tinygrad_rl.core.parameter import Parameter, Setting

__all__ = [
    "Parameter",
    "Setting",
    "Tensor",
    "apply",
    "as_tensor",
    "backpropagate",
    "enable_grad",
    "intercept",
    "no_grad",
    "seed_for",
]
