"""Quantile regression (Dabney and others, 2018): the whole distribution of the return.

Usage: python -m examples.rl.distributional
"""

import numpy as np

from tinygrad_rl import nn, rl

#: The network gives the return's quantiles at these levels.
LEVELS = (np.arange(16, dtype=np.float32) + 0.5) / 16


class Quantiles(rl.QFunction):
    """Q(s, a) is the mean of the quantiles."""

    def __init__(self, inputs: int, actions: int, rng: int) -> None:
        self.net = nn.MLP([inputs, 64, 64, actions * len(LEVELS)], rng=rng)

    def quantiles(self, states):
        return self.net(states).reshape(len(states), -1, len(LEVELS))

    def values(self, state):
        return self.quantiles(state).mean(2)


def quantile_loss(q, target_network, batch):
    """Push each quantile up or down, until its level is the share of the targets below it."""
    rows, best = np.arange(len(batch.actions)), q(batch.next_states).data.argmax(1)
    future = target_network.quantiles(batch.next_states).data[rows, best]
    targets = batch.rewards[:, None] + (batch.discounts * ~batch.terminated)[:, None] * future
    predictions = q.quantiles(batch.states)[rows, batch.actions]
    errors = targets.astype(np.float32)[:, None, :] - predictions[:, :, None]
    sides = np.where(errors.data < 0, 1 - LEVELS[:, None], LEVELS[:, None])
    return (sides * abs(errors)).mean((1, 2))


def main(steps: int = 50_000, seed: int = 0) -> rl.DQN:
    q = Quantiles(4, 2, seed)
    agent = rl.DQN("CartPole-v1", seed, q=q, loss=quantile_loss, jit=True).learn(steps)
    print(agent)
    falling = agent.encoder([[0.0, 0.0, 0.1, 0.5]])
    print("Returns of a falling pole, for each action:", q.quantiles(falling).data[0].round())
    return agent


if __name__ == "__main__":
    main()
