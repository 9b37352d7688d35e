"""The losses as modules that remember their settings: ``loss = nn.HuberLoss(delta=2.0)``."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from tinygrad_rl.core import Tensor
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.nn import losses
from tinygrad_rl.nn.module import Module


class _Loss(Module):
    function: ClassVar[Callable[..., Tensor]]

    def __init__(self, *misplaced: Any, **settings: Any) -> None:
        name, function = type(self).__name__, type(self).function
        known = list(inspect.signature(function).parameters)[2:]
        if misplaced or not settings.keys() <= set(known):
            raise ArgumentError(
                f"{name} takes the keywords {', '.join(known)}. To compute it, write "
                f"{name}()(prediction, target) or nn.{function.__name__}(prediction, target)."
            )
        self.settings = settings

    def forward(self, prediction: Any, target: Any) -> Tensor:
        return type(self).function(prediction, target, **self.settings)

    def extra_repr(self) -> str:
        return ", ".join(f"{key}={value!r}" for key, value in self.settings.items())


class HalfSSELoss(_Loss):
    """``half_sse_loss``, with the keyword ``reduction``."""

    function = losses.half_sse_loss


class MSELoss(_Loss):
    """``mse_loss``, with the keyword ``reduction``."""

    function = losses.mse_loss


class L1Loss(_Loss):
    """``l1_loss``, with the keyword ``reduction``."""

    function = losses.l1_loss


class HuberLoss(_Loss):
    """``huber_loss``, with the keywords ``reduction`` and ``delta``."""

    function = losses.huber_loss


class SmoothL1Loss(_Loss):
    """``smooth_l1_loss``, with the keywords ``reduction`` and ``beta``."""

    function = losses.smooth_l1_loss


class CrossEntropyLoss(_Loss):
    """``cross_entropy``, with ``reduction``, ``weight``, ``ignore_index``, ``label_smoothing``."""

    function = losses.cross_entropy


class BCEWithLogitsLoss(_Loss):
    """``binary_cross_entropy_with_logits``, with the keywords ``reduction`` and ``pos_weight``."""

    function = losses.binary_cross_entropy_with_logits
