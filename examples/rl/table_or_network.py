"""A table against a network on FrozenLake: the same learner, the same experience budget.

A table changes one entry at a time. A network's update moves the values of all squares, which helps
where squares are alike and disturbs where they are not.

Usage: python -m examples.rl.table_or_network [PICTURE]
"""

import sys

import numpy as np

import tinygrad_rl as tg
from examples.rl.frozen_lake import STAGES, network, stages
from tinygrad_rl import rl

FORMS = {"table": (lambda seed: rl.QTable(16, 4), 0.3), "network": (network, 0.1)}


def exact_success(agent: rl.OnlineAgent) -> float:
    """The chance that the greedy policy reaches the goal in time, from the lake's own model."""
    moves, goal = np.zeros((16, 16)), np.zeros(16)
    for state, outcomes in agent.env.unwrapped.P.items():
        for chance, following, reward, ended in outcomes[agent.act(state)]:
            goal[state] += chance * reward
            moves[state, following] += chance * (not ended)
    success = np.zeros(16)
    for _ in range(agent.env.spec.max_episode_steps):
        success = goal + moves @ success
    return success[0]


def main(picture: str = "table_or_network.png", seeds: int = 3, steps: int = 100_000) -> dict:
    curves = {}
    for name, (make, lr) in FORMS.items():
        runs = [list(map(exact_success, stages(make(s), lr, s, steps))) for s in range(seeds)]
        curves[name] = runs
        size = sum(p.size for p in make(0).parameters())
        print(f"{name:8}{size:4} numbers, success", *[f"{run[-1]:.1%}" for run in runs])
    x = np.arange(1, STAGES + 1) * (steps // STAGES)
    ax = tg.plots.learning_curves(curves, x, xlabel="steps", ylabel="chance of reaching the goal")
    ax.figure.savefig(picture)
    print(f"The best possible is 74.0%. The curves are in {picture}")
    return curves


if __name__ == "__main__":
    main(*sys.argv[1:2])
