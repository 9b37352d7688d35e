"""A dueling network (Wang and others, 2016) with prioritized replay, on CartPole.

Usage: python -m examples.rl.dueling
"""

from tinygrad_rl import nn, rl


class Dueling(nn.Module):
    """Q(s, a) = V(s) + A(s, a) − mean A(s, ·), so every update also teaches the state's value."""

    def __init__(self, inputs: int, actions: int, rng: int) -> None:
        self.body = nn.MLP([inputs, 64, 64], output_activation="relu", rng=rng)
        self.value = nn.Linear(64, 1, rng=rng + 1)
        self.advantage = nn.Linear(64, actions, rng=rng + 2)

    def forward(self, states):
        features = self.body(states)
        advantages = self.advantage(features)
        return self.value(features) + advantages - advantages.mean(1, keepdims=True)


def main(steps: int = 50_000, seed: int = 0) -> rl.DQN:
    q, replay = Dueling(4, 2, seed), rl.PrioritizedReplay()
    agent = rl.DQN("CartPole-v1", seed, q=q, replay=replay, jit=True).learn(steps)
    print(agent)
    return agent


if __name__ == "__main__":
    main()
