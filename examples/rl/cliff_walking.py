"""Cliff walking: Q-learning finds the shortest path, along the edge, and SARSA a safer one.

Q-learning values the greedy policy, so it ignores the random steps that send it over the cliff.
SARSA values the policy that it follows, random steps included, and so falls less while it learns.

Usage: python -m examples.rl.cliff_walking [PICTURE]
"""

import sys

import numpy as np

import tinygrad_rl as tg
from tinygrad_rl import optim, rl

LEARNERS = {"Q-learning": rl.QLearner, "SARSA": rl.SarsaLearner}


def train(learner_type: type, seed: int = 0, steps: int = 30_000) -> rl.OnlineAgent:
    q = rl.QTable(48, 4)
    optimizer = optim.SGD(q.parameters(), lr=0.5)
    learner = learner_type(q, optimizer, discount=1.0)
    agent = rl.OnlineAgent("CliffWalking-v1", learner, epsilon=0.1, seed=seed)
    for optimizer.lr in (0.5, 0.2, 0.05):  # smaller steps average out the rare falls
        agent.learn(steps // 3)
    return agent


def path_map(agent: rl.OnlineAgent) -> str:
    """The greedy path from the start to the goal G, with C for the cliff."""
    marks = ["."] * 37 + ["C"] * 10 + ["G"]

    def mark_and_act(state: int) -> int:
        marks[state] = "^>v<"[agent.act(state)]
        return agent.act(state)

    rl.evaluate(mark_and_act, agent.env, episodes=1, max_steps=100)
    return "\n".join(" ".join(row) for row in np.reshape(marks, (4, 12)))


def main(picture: str = "cliff_walking.png") -> dict:
    agents = {name: train(learner_type) for name, learner_type in LEARNERS.items()}
    curves = {name: [e.reward for e in agent.episodes] for name, agent in agents.items()}
    for name, agent in agents.items():
        greedy = rl.evaluate(agent, episodes=1, max_steps=100).mean
        exploring = np.mean(curves[name][-500:])
        print(f"{name}: return {greedy:g} when greedy, {exploring:.1f} while exploring")
        print(path_map(agent), end="\n\n")
    ax = tg.plots.learning_curves(curves, xlabel="episode", ylabel="return", smooth=50)
    ax.set_ylim(-100, 0)
    ax.figure.savefig(picture)
    print(f"The curves are in {picture}")
    return agents


if __name__ == "__main__":
    main(*sys.argv[1:])
