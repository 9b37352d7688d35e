"""Update rules, clipping and schedules. The names are PyTorch's."""

from tinygrad_rl.optim import lr_scheduler
from tinygrad_rl.optim.clipping import clip_grad_norm_, clip_grad_value_
from tinygrad_rl.optim.obgd import ObGD
from tinygrad_rl.optim.optimizer import Optimizer
from tinygrad_rl.optim.rules import SGD, Adam, AdamW, RMSprop

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "ObGD",
    "Optimizer",
    "RMSprop",
    "clip_grad_norm_",
    "clip_grad_value_",
    "lr_scheduler",
]
