"""The three network forms of Q(s, a), each trained by the same DQN on CartPole.

Usage: python -m examples.rl.network_forms [PICTURE]
"""

import sys

import numpy as np

import tinygrad_rl as tg
from tinygrad_rl import nn, rl

FORMS = {
    "an output for each action": lambda rng: rl.QNetwork(nn.MLP([4, 64, 64, 2], rng=rng)),
    "a network for each action": lambda rng: rl.PerActionQ(
        [nn.MLP([4, 45, 45, 1], rng=rng) for _ in range(2)]
    ),
    "the action as an input": lambda rng: rl.StateActionQ(nn.MLP([4 + 2, 64, 64, 1], rng=rng), 2),
}


def main(picture: str = "network_forms.png", seeds: int = 3, steps: int = 50_000) -> dict:
    curves, places = {}, {}
    for name, make in FORMS.items():
        agents = [
            rl.DQN("CartPole-v1", seed, q=make(np.random.default_rng(seed))).learn(steps)
            for seed in range(seeds)
        ]
        curves[name] = [[score.mean for score in agent.scores] for agent in agents]
        places[name] = [[score.step for score in agent.scores] for agent in agents]
        size = sum(p.size for p in agents[0].q.parameters())
        means = [f"{rl.evaluate(agent, episodes=20).mean:.0f}" for agent in agents]
        print(f"{name:27}{size:,} weights, mean return", *means)
    ax = tg.plots.learning_curves(curves, places, xlabel="steps", ylabel="greedy return")
    ax.figure.savefig(picture)
    print(f"The curves are in {picture}")
    return curves


if __name__ == "__main__":
    main(*sys.argv[1:2])
