"""Online Q-learning on the slippery FrozenLake with a network; then explain and draw one weight.

The best possible policy reaches the goal in 74% of episodes.

Usage: python -m examples.rl.frozen_lake [PICTURE]
"""

import sys

import numpy as np

import tinygrad_rl as tg
from tinygrad_rl import nn, optim, rl

STAGES = 20


def network(seed: int) -> nn.MLP:
    """One input for each of the 16 squares, and one output for each of the 4 moves."""
    return nn.MLP([16, 8, 4], activation="tanh", dtype=np.float64, rng=seed)


def stages(q: nn.Module, lr: float, seed: int, steps: int):
    """Learn after every step, with a falling step size and ε. Yield the agent now and then."""
    optimizer = optim.SGD(q.parameters(), lr=lr)
    agent = rl.OnlineAgent("FrozenLake-v1", rl.QLearner(q, optimizer, discount=0.99), seed=seed)
    for done in np.linspace(0, 1, STAGES):
        optimizer.lr = lr * (1 - 0.9 * done) ** 2
        agent.epsilon = 0.6 - 0.4 * done
        yield agent.learn(steps // STAGES)


def train(seed: int = 0, steps: int = 100_000) -> rl.OnlineAgent:
    *_, agent = stages(network(seed), 0.1, seed, steps)
    return agent


def policy_map(agent: rl.OnlineAgent) -> str:
    """The greedy move on each square, with H for a hole and G for the goal."""
    squares = agent.env.unwrapped.desc.astype(str).ravel()
    marks = [kind if kind in "HG" else "<v>^"[agent.act(s)] for s, kind in enumerate(squares)]
    return "\n".join(" ".join(row) for row in np.reshape(marks, (4, 4)))


def main(picture: str = "frozen_lake.svg") -> float:
    agent = train()
    success = rl.evaluate(agent, episodes=1000).mean
    print(f"After {agent.steps:,} steps, the greedy policy is\n{policy_map(agent)}")
    print(f"It reaches the goal in {success:.1%} of 1,000 episodes.\n")

    q = agent.q(0, agent.act(0))
    print(f"Its value of the start is Q = {q:.3f} (the exact optimum is 0.542), and")
    print(tg.explain(q, "w_111"))
    tg.draw(q, view="neurons", highlight="w_111").save(picture)
    print(f"The network and this path are drawn in {picture}")
    return success


if __name__ == "__main__":
    main(*sys.argv[1:])
