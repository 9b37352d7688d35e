"""Models for checkpoints. The release 0.1.0 wrote the files in data/ from these, with seed 0."""

import dataclasses

import gymnasium
import numpy as np

import tinygrad_rl as tg
from tests.rl.toy_envs import Corridor
from tinygrad_rl import nn

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(6, 2)


class TwoLayers(nn.Module):
    """Its square layers fit each other's place, and are set in the order given."""

    def __init__(self, seed, order="ab"):
        for name in order:
            setattr(self, name, nn.Linear(2, 2, rng=seed + ord(name)))

    def forward(self, x):
        return self.b(np.tanh(self.a(x)))


def assorted(seed):
    tail = nn.Sequential(nn.Linear(2, 2, rng=seed), nn.Linear(2, 2))
    tail[1].weight = tail[0].weight
    tail.register_buffer("level", seed)
    return nn.Sequential(
        nn.MLP([2, 4], output_activation="leaky_relu", rng=seed),
        nn.LayerNorm(4),
        nn.LeakyReLU(0.2),
        nn.Dropout(0.3, rng=seed),
        nn.RBF(4, 2, rng=seed),
        tg.relu,
        tail,
    )


@dataclasses.dataclass(frozen=True)
class Config:
    gain: object


class Holder(nn.Module):
    """Multiplies by ``read(self.held)``."""

    def __init__(self, held, read=lambda held: held):
        self.layer, self.held, self.read = nn.Linear(2, 2, rng=0), held, read

    def forward(self, x):
        return self.layer(x) * self.read(self.held)


class Options(Corridor):
    def __init__(self, **options):
        super().__init__()
        self.options = options


def register(name="Options-v0", **options):
    gymnasium.registry.pop(name, None)
    gymnasium.register(name, Options, disable_env_checker=True, kwargs=options)
    return name
