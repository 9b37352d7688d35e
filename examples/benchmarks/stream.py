"""Stream Q(λ) on CartPole-v1, against the same algorithm in PyTorch."""

import time

import gymnasium
import numpy as np

from examples.benchmarks.harness import Row, assert_same
from tinygrad_rl import rl

ENV, DISCOUNT, TRACE_DECAY, KAPPA = "CartPole-v1", 0.99, 0.8, 2.0


class Moments:
    def __init__(self):
        self.count, self.mean, self.squares, self.deviation = 0, 0.0, 0.0, 1.0

    def add(self, x):
        self.count += 1
        change = x - self.mean
        self.mean = self.mean + change / self.count
        self.squares = self.squares + change * (x - self.mean)
        self.deviation = (self.squares / max(self.count - 1, 1)) ** 0.5 + (self.squares == 0)


class InPyTorch:
    """It starts from an agent's weights, and changes all tensors at once with ``_foreach``."""

    def __init__(self, agent):
        import torch

        self.torch, self.env, self.rng = torch, gymnasium.make(ENV), np.random.default_rng(0)
        self.weights = [
            torch.tensor(p.data.T.copy()).requires_grad_() for p in agent.q.parameters()
        ]
        self.traces = [torch.zeros_like(w) for w in self.weights]
        self.states, self.returns, self.total = Moments(), Moments(), 0.0
        self.state = self.env.reset(seed=0)[0]

    def q(self, state):
        f, w = self.torch.nn.functional, self.weights
        x = self.torch.from_numpy(np.float32((state - self.states.mean) / self.states.deviation))
        for k in (0, 2):
            x = f.leaky_relu(f.layer_norm(f.linear(x, w[k], w[k + 1]), w[k + 1].shape))
        return f.linear(x, w[4], w[5])

    def update(self, values, action, reward, next_state, terminated, ended):
        torch, total = self.torch, DISCOUNT * self.total + reward
        self.returns.add(total)
        self.total = 0.0 if ended else total
        gradients = torch.autograd.grad(values[action], self.weights)
        with torch.no_grad():
            future = 0 if terminated else DISCOUNT * self.q(next_state).max().item()
            numbers = values.tolist()
            delta = reward / self.returns.deviation + future - numbers[action]
            is_greedy = numbers[action] == max(numbers)
            torch._foreach_mul_(self.traces, DISCOUNT * TRACE_DECAY * is_greedy)
            torch._foreach_add_(self.traces, gradients)
            norm = torch.stack(torch._foreach_norm(self.traces, 1)).sum().item()
            size = min(1, 1 / (KAPPA * max(abs(delta), 1) * norm))
            torch._foreach_add_(self.weights, self.traces, alpha=size * delta)
            if ended:
                torch._foreach_zero_(self.traces)
        self.states.add(next_state.astype(float))

    def learn(self, steps):
        for _ in range(steps):
            values = self.q(self.state)
            is_random = self.rng.random() < 0.01
            action = int(self.rng.integers(2) if is_random else values.argmax())
            state, reward, terminated, truncated, _ = self.env.step(action)
            self.update(values, action, reward, state, terminated, terminated or truncated)
            self.state = self.env.reset()[0] if terminated or truncated else state


def check_same_updates():
    agent, env = rl.StreamQ(ENV, jit=True), gymnasium.make(ENV)
    peer, state = InPyTorch(agent), env.reset(seed=0)[0]
    for action in (0, 1, 1, 0, 0, 0, 1, 1):
        following, reward, *_ = env.step(action)
        agent._step(np.int64(action), state, reward, following, False, False, None, None)
        peer.update(peer.q(state), action, reward, following, False, False)
        state = following
    for ours, theirs in zip(agent.q.parameters(), peer.weights, strict=True):
        assert_same(ours.data, theirs.detach().numpy().T, 1e-3)


def step_time(agent, steps):
    start = time.process_time()
    agent.learn(steps)
    return (time.process_time() - start) / steps


def rows():
    check_same_updates()
    agent = rl.StreamQ(ENV, exploration_steps=0, evaluation_episodes=0)  # as the peer
    peer = InPyTorch(agent)
    times = [(step_time(agent, 20_000), step_time(peer, 1000)) for _ in range(6)]
    ours, theirs = np.median(times[1:], axis=0)
    yield Row("A step of Stream Q(λ) on CartPole, 4-32-32-2", ours, "PyTorch", theirs, 20)
