"""The networks that an agent makes when it is given none."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_rl.arguments import Rng, generator
from tinygrad_rl.core import Tensor, as_tensor
from tinygrad_rl.nn import MLP, Conv2d, LayerNorm, Linear, Module, activations
from tinygrad_rl.rl import memory, spaces
from tinygrad_rl.rl.encoder import Encoder
from tinygrad_rl.rl.settings import DQNSettings

#: The map of features counts for this much beside their totals. Its many weights learn each place
#: by heart, and at full strength would do so before the totals had found the rule.
_MAP_SHARE = 0.1


def default_network(encoder: Encoder, n_actions: int, settings: DQNSettings, rng: Rng) -> Module:
    """Return an MLP, or an ``ImageNetwork`` if the observations hold images."""
    rng = generator(rng)
    if settings.convolutional and encoder.images:
        return ImageNetwork(encoder, settings.hidden, n_actions, settings.activation, rng)
    sizes = [encoder.size, *settings.hidden, n_actions]
    memory.check_network(sizes)
    return MLP(sizes, settings.activation, init="uniform", rng=rng)


def _activated(activation: Any, x: Any) -> Any:
    return x if activation is None else activation(x)


class Convolutions(Module):
    """From a flattened image to ``outputs`` sums. Strides bring a large one down to about 10×10.

    One dense layer reads the map of features, and so knows where things are. Another reads how
    much of each pattern there is in the whole map, so what it learns in one place holds in all.
    """

    def __init__(self, image: spaces.Image, outputs: int, activation: str, rng: Rng) -> None:
        self.image, self.activation = image, activations.activation_for(activation)
        (channels, *sides), self.layers = image.planes, list[Conv2d]()
        while not self.layers or max(sides) > 12:
            down, across = strides = [4 if side > 48 else 2 if side > 12 else 1 for side in sides]
            kernel = max(2 * down, 3), max(2 * across, 3)
            padding, filters = (int(down == 1), int(across == 1)), 32 if self.layers else 16
            self.layers.append(Conv2d(channels, filters, kernel, (down, across), padding, rng=rng))
            sides = [n // k - 1 if k > 1 else n for n, k in zip(sides, strides, strict=True)]
            channels = filters
        size = channels * math.prod(sides)
        memory.check_network([size, outputs])
        self.patterns = Conv2d(channels, 32, 3, rng=rng)
        self.from_map = Linear(size, outputs, bias=False, rng=rng)
        self.from_totals = Linear(32, outputs, rng=rng)

    def forward(self, x: Any) -> Tensor:
        """Take one image or a batch."""
        y = self.image.arranged(x.reshape(-1, x.shape[-1]))
        for layer in self.layers:
            y = _activated(self.activation, layer(y))
        found = _activated(self.activation, self.patterns(y))
        # A mean would drown one small object, and a sum would grow with the size of the image.
        totals = found.sum(axis=(2, 3)) / math.sqrt(math.prod(found.shape[2:]))
        sums = self.from_totals(totals) + _MAP_SHARE * self.from_map(y.reshape(len(y), -1))
        return as_tensor(sums.reshape(*x.shape[:-1], -1))


class ImageNetwork(Module):
    """A dueling network with LayerNorm, whose first layer adds up the images and all the rest."""

    def __init__(
        self, encoder: Encoder, hidden: Sequence[int], n_actions: int, activation: str, rng: Rng
    ) -> None:
        sizes, spans = [*hidden, 1 + n_actions], encoder.image_spans
        others = encoder.size - sum(stop - start for start, stop in spans)
        memory.check_network([others, *sizes])
        self.activation = activations.activation_for(activation)
        self.edges = [0, *itertools.chain(*spans), encoder.size]
        self.convolutions = [Convolutions(x, sizes[0], activation, rng) for x in encoder.images]
        self.from_others = Linear(others, sizes[0], bias=False, rng=rng) if others else None
        self.norms = [LayerNorm(size) for size in hidden]
        self.layers = [Linear(*pair, rng=rng) for pair in itertools.pairwise(sizes)]

    def forward(self, x: Any) -> Tensor:
        """Take one vector or a batch."""
        x = as_tensor(x)  # its odd stretches are images
        parts = [x[..., start:stop] for start, stop in itertools.pairwise(self.edges)]
        sums = [net(part) for net, part in zip(self.convolutions, parts[1::2], strict=True)]
        if self.from_others is not None:
            sums.append(self.from_others(np.concatenate(parts[::2], -1)))
        y = sum(sums[1:], sums[0])
        for norm, layer in zip(self.norms, self.layers, strict=True):
            y = layer(_activated(self.activation, norm(y)))
        value, advantages = y[..., :1], y[..., 1:]
        return as_tensor(value + advantages - advantages.mean(-1, keepdims=True))
