"""The networks that an agent makes when it is given none."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_rl.arguments import Rng, generator
from tinygrad_rl.core import Tensor, as_tensor
from tinygrad_rl.nn import MLP, Conv2d, Module, activations
from tinygrad_rl.rl import memory, spaces
from tinygrad_rl.rl.encoder import Encoder
from tinygrad_rl.rl.settings import DQNSettings


def default_network(encoder: Encoder, n_actions: int, settings: DQNSettings, rng: Rng) -> Module:
    """Return an MLP, behind convolutions if the observations hold images."""
    rng, sizes = generator(rng), [*settings.hidden, n_actions]
    if settings.convolutional and encoder.images:
        return ImageNetwork(encoder, sizes, settings.activation, rng)
    return _mlp([encoder.size, *sizes], settings.activation, "uniform", rng)


def _mlp(sizes: list[int], activation: str, init: str, rng: Rng) -> MLP:
    memory.check_network(sizes)
    return MLP(sizes, activation, init=init, rng=rng)


class Convolutions(Module):
    """From a flattened image to flat features. Strides bring a large one down to about 10×10."""

    def __init__(self, image: spaces.Image, activation: str, rng: Rng) -> None:
        self.image, self.activation = image, activations.activation_for(activation)
        (channels, height, width), self.layers = image.planes, list[Conv2d]()
        while not self.layers or max(height, width) > 12:
            strides = [4 if side > 48 else 2 if side > 12 else 1 for side in (height, width)]
            rows, columns = (
                min(max(2 * stride, 3), side)
                for stride, side in zip(strides, (height, width), strict=True)
            )
            outputs = 32 if self.layers else 16
            self.layers.append(
                Conv2d(channels, outputs, (rows, columns), (strides[0], strides[1]), rng=rng)
            )
            height, width = (height - rows) // strides[0] + 1, (width - columns) // strides[1] + 1
            channels = outputs
        self.size = channels * height * width

    def forward(self, x: Any) -> Tensor:
        """Take one image or a batch."""
        y = self.image.arranged(x.reshape(-1, x.shape[-1]))
        for layer in self.layers:
            y = layer(y) if self.activation is None else self.activation(layer(y))
        return as_tensor(y.reshape(*x.shape[:-1], self.size))


class ImageNetwork(Module):
    """Convolutions for each image in the encoder's vector. An MLP takes those and all the rest."""

    def __init__(self, encoder: Encoder, sizes: Sequence[int], activation: str, rng: Rng) -> None:
        self.convolutions = [Convolutions(image, activation, rng) for image in encoder.images]
        self.edges = [0, *[edge for span in encoder.image_spans for edge in span], encoder.size]
        saved = sum(math.prod(part.image.shape) - part.size for part in self.convolutions)
        self.head = _mlp([encoder.size - saved, *sizes], activation, "glorot", rng)

    def forward(self, x: Any) -> Tensor:
        """Take one vector or a batch."""
        x, edges, parts = as_tensor(x), self.edges, []
        for k in range(len(edges) - 1):  # the odd stretches are images
            if edges[k] < edges[k + 1]:
                part = x[..., edges[k] : edges[k + 1]]
                parts.append(self.convolutions[k // 2](part) if k % 2 else part)
        return self.head.forward(parts[0] if len(parts) == 1 else np.concatenate(parts, -1))
