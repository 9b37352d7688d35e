"""Noisy networks (Fortunato and others, 2018): explore by noise in the weights, in place of ε.

Usage: python -m examples.rl.noisy
"""

import numpy as np

import tinygrad_rl as tg
from tinygrad_rl import nn, rl


class NoisyLinear(nn.Module):
    """A Linear whose weights are μ + σ · noise. It learns σ too, and so how much to explore."""

    def __init__(self, inputs: int, outputs: int, rng: np.random.Generator) -> None:
        self.mean, self.rng = nn.Linear(inputs, outputs, rng=rng), rng
        self.sigma = tg.Parameter(np.full((inputs, outputs), 0.5 / inputs**0.5, np.float32))
        # An agent acts with .training off, and this noise must stay on while it does.
        self.is_noisy = True

    def noise(self, size: int):
        draws = self.rng.standard_normal(size, np.float32)
        return np.sign(draws) * np.sqrt(abs(draws))

    def forward(self, x):
        if not self.is_noisy:
            return self.mean(x)
        before, after = (self.noise(size) for size in self.sigma.shape)
        return self.mean(x) + (x * before) @ self.sigma * after


def main(steps: int = 50_000, seed: int = 0) -> rl.DQN:
    rng = np.random.default_rng(seed)
    noisy = NoisyLinear(64, 64, rng), NoisyLinear(64, 2, rng)
    q = nn.Sequential(nn.Linear(4, 64, rng=rng), nn.ReLU(), noisy[0], nn.ReLU(), noisy[1])
    agent = rl.DQN("CartPole-v1", seed, q=q, first_epsilon=0, final_epsilon=0, jit=True).learn(
        steps
    )
    for layer in noisy:
        layer.is_noisy = False
    print("Without the noise:", rl.evaluate(agent, episodes=10))
    return agent


if __name__ == "__main__":
    main()
