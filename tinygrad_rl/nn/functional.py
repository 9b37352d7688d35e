"""Activations and losses as functions, under the names that ``torch.nn.functional`` gives them."""

from typing import TYPE_CHECKING, Any

import numpy as np

from tinygrad_rl.arguments import positions, whole
from tinygrad_rl.core import as_tensor
from tinygrad_rl.errors import advise_on_missing
from tinygrad_rl.nn.activations import elu, gelu, silu, step
from tinygrad_rl.nn.attention import scaled_dot_product_attention
from tinygrad_rl.nn.images import AvgPool2d, MaxPool2d
from tinygrad_rl.nn.losses import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    half_sse_loss,
    huber_loss,
    l1_loss,
    mse_loss,
    smooth_l1_loss,
)
from tinygrad_rl.ops import activations
from tinygrad_rl.ops.activations import relu, sigmoid, softplus

__all__ = [
    "avg_pool2d",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "elu",
    "gelu",
    "half_sse_loss",
    "huber_loss",
    "l1_loss",
    "leaky_relu",
    "log_softmax",
    "max_pool2d",
    "mse_loss",
    "one_hot",
    "relu",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "smooth_l1_loss",
    "softmax",
    "softplus",
    "step",
    "tanh",
]

tanh = np.tanh


def leaky_relu(x: Any, negative_slope: float = 0.01) -> Any:
    """Return x where x > 0, and negative_slope · x elsewhere."""
    return activations.leaky_relu(x, negative_slope)


def softmax(x: Any, dim: int = -1) -> Any:
    """Return exp(x) / Σ exp(x), along one axis."""
    return activations.softmax(x, dim)


def log_softmax(x: Any, dim: int = -1) -> Any:
    """Return x − log Σ exp(x), along one axis."""
    return activations.log_softmax(x, dim)


def max_pool2d(x: Any, *window: Any, **settings: Any) -> Any:
    """Apply ``MaxPool2d(kernel_size, stride, padding)``."""
    return MaxPool2d(*window, **settings)(x)


def avg_pool2d(x: Any, *window: Any, **settings: Any) -> Any:
    """Apply ``AvgPool2d(kernel_size, stride, padding)``."""
    return AvgPool2d(*window, **settings)(x)


def one_hot(labels: Any, num_classes: int) -> Any:
    """Return a float32 row for each label, with 1 at the label and 0 elsewhere.

    >>> one_hot([2, 0], 3)
    array([[0., 0., 1.],
           [1., 0., 0.]], dtype=float32)
    """
    labels = positions(as_tensor(labels).data, whole("num_classes", num_classes), "The labels")
    return (labels[..., None] == np.arange(num_classes)).astype(np.float32)


_INSTEAD = {
    "linear": "x @ weight + bias, with a weight of shape (inputs, outputs)",
    "dropout": "nn.Dropout, which holds its generator",
    "conv2d": "nn.Conv2d",
    "layer_norm": "nn.LayerNorm(size, elementwise_affine=False)",
    "embedding": "weight[indices]",
    "pad": "np.pad, which takes the first axis first",
    "normalize": "x / np.linalg.norm(x, axis=-1, keepdims=True)",
    "logsigmoid": "-softplus(-x)",
    "nll_loss": "cross_entropy, which gives the same on log probabilities",
    "binary_cross_entropy": "binary_cross_entropy_with_logits, with no sigmoid before it",
}

if not TYPE_CHECKING:  # or a type checker would accept every name
    __getattr__ = advise_on_missing(__name__, _INSTEAD)
