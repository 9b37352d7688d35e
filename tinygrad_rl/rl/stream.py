"""Stream Q(λ) (Elsayed and others, 2024): the lecture's online Q(λ), made stable.

It learns from each step once, with no replay and no target network. What keeps it stable is a step
size that cannot overshoot, and inputs, hidden sums and rewards that all stay near 1 in size.
"""

import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_rl import nn
from tinygrad_rl.arguments import fraction, whole
from tinygrad_rl.compiler import auto_jit
from tinygrad_rl.core import Parameter
from tinygrad_rl.nn.module import Buffer
from tinygrad_rl.operation import Value
from tinygrad_rl.optim import ObGD
from tinygrad_rl.rl import action_masks, memory
from tinygrad_rl.rl.encoder import Encoder
from tinygrad_rl.rl.environments import actions_of, make_env, observations_of
from tinygrad_rl.rl.exploration import falling, random_action
from tinygrad_rl.rl.learners import QLearner
from tinygrad_rl.rl.online import OnlineAgent
from tinygrad_rl.rl.settings import layer_sizes

#: The share of the weights that start at 0.
_SPARSITY = 0.9


def normalised_leaky_relu(z: Value) -> Value:
    """Apply a LayerNorm with no Parameters, and then a leaky ReLU."""
    centred = z - z.mean(-1, keepdims=True)
    variance = (centred * centred).mean(-1, keepdims=True)
    return nn.functional.leaky_relu(centred / np.sqrt(variance + 1e-5))


def sparse(weight: Parameter, *, rng: np.random.Generator) -> Value:
    """Return weights of which most are 0, and the rest uniform within ±1 / √inputs."""
    values = rng.uniform(-1, 1, weight.shape) / math.sqrt(len(weight))
    return values * (rng.random(weight.shape) >= _SPARSITY)


class RunningMoments(nn.Module):
    """The mean and the standard deviation of all that it is called on, by Welford's method."""

    def __init__(self, *shape: int) -> None:
        self.count = Buffer(np.float64(0), requires_grad=False)
        self.mean = Buffer(np.zeros(shape), requires_grad=False)
        self.squares = Buffer(np.zeros(shape), requires_grad=False)

    def forward(self, x: Value) -> tuple[Value, Value]:
        """Count one more value. The deviation is 1 for as long as nothing has varied."""
        count, change = self.count.data + 1, x - self.mean.data
        mean = self.mean.data + change / count
        squares = self.squares.data + change * (x - mean)
        for buffer, value in ((self.count, count), (self.mean, mean), (self.squares, squares)):
            buffer.assign(value)
        return mean, np.where(squares > 0, np.sqrt(squares / np.maximum(count - 1, 1)), 1.0)


class StreamQ(OnlineAgent):
    """A ``QLearner`` with ``ObGD``, on observations and rewards that are scaled as they come.

    ε falls from 1 to ``final_epsilon`` over ``exploration_steps``.

    >>> agent = StreamQ("CartPole-v1", seed=0).learn(100)
    >>> agent.steps, agent.q([0.0, 0.1, 0.0, -0.1]).shape
    (100, (2,))
    """

    learner: QLearner

    def __init__(
        self,
        env: Any,
        seed: int = 0,
        *,
        hidden: Sequence[int] = (32, 32),
        discount: float = 0.99,
        trace_decay: float = 0.8,
        lr: float = 1.0,
        kappa: float = 2.0,
        final_epsilon: float = 0.01,
        exploration_steps: int = 15_000,
        jit: bool | None = None,
    ) -> None:
        env, rng = make_env(env), np.random.default_rng(whole("seed", seed, 0))
        inputs, outputs = Encoder(observations_of(env)).size, len(actions_of(env))
        sizes = [inputs, *layer_sizes("hidden", hidden), outputs]
        memory.check_network(sizes)
        net = nn.MLP(sizes, normalised_leaky_relu, init=sparse, rng=rng)
        learner = QLearner(net, ObGD(net.parameters(), lr, kappa), discount, trace_decay, jit=jit)
        super().__init__(env, learner, epsilon=1.0, seed=seed)
        self.final_epsilon = fraction("final_epsilon", final_epsilon)
        self.exploration_steps = whole("exploration_steps", exploration_steps, 0)
        self._observations, self._returns = RunningMoments(inputs), RunningMoments()
        self._return = Buffer(np.float64(0), requires_grad=False)
        self._step = auto_jit(self._update, jit)

    def _learn_until(self, end: int, interrupted: threading.Event) -> None:
        self._step.expect(math.inf if end >= 1000 else 0)
        best = None  # the greedy action, where the last update has found it
        while self.steps < end and not interrupted.is_set():
            if self.steps <= self.exploration_steps or best is None:
                self.epsilon = falling(1.0, self.final_epsilon, self.steps, self.exploration_steps)
            episode = self._episode or self._open_episode()
            state, mask = episode.state, episode.mask
            if self.rng.random() < self.epsilon:
                best = np.int64(random_action(len(self.actions), mask, self.rng))
            elif best is None or not episode.actions:
                best = np.int64(action_masks.greedy(self._values(state), mask))
            action = int(best)
            outcome = self.env.step(self.actions[action])
            reward, terminated, truncated = self._take(episode, action, outcome)
            transition = state, reward, episode.state, terminated, terminated or truncated
            delta, best = self.learner._take(self._step, best, *transition, mask, episode.mask)
            self.loss = 0.5 * float(delta) ** 2

    def _update(self, action: Value, *transition: Value) -> tuple[Value, Value]:
        """Learn from a step. Return δ, and the greedy action of the next state.

        Inputs are rescaled after the update, which must see those that the action was chosen on.
        """
        state, reward, next_state, terminated, ended, *allowed = transition
        total = self.learner.discount * self._return.data + reward
        self._return.assign(np.where(ended, 0.0, total))
        mean, deviation = self._returns(total)
        # Until the discounted sum has varied, its size is the only unit there is.
        has_unit = (self._returns.squares.data > 0) | (mean == 0)
        self.q.scale.assign(np.where(has_unit, deviation, abs(mean)))
        encoder, reward = self.encoder, reward / self.q.scale.data
        before, after = encoder.features(state), encoder.features(next_state)
        delta = self.learner._update(action, before, reward, after, terminated, ended, *allowed)
        mean, deviation = self._observations(encoder.columns(next_state))
        encoder.center.assign(mean)
        encoder.scale.assign(1 / deviation)
        return delta, np.argmax(action_masks.masked(self.policy.outputs(next_state), allowed[1]))
