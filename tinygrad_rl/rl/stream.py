"""Stream Q(λ) (Elsayed and others, 2024): the lecture's online Q(λ), made stable.

It learns from each step once, with no replay and no target network. What keeps it stable is a step
size that cannot overshoot, and inputs, hidden sums and rewards that all stay near 1 in size.
"""

import contextlib
import math
import threading
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from tinygrad_rl import nn
from tinygrad_rl.arguments import fraction, whole
from tinygrad_rl.compiler import auto_jit
from tinygrad_rl.core import Parameter
from tinygrad_rl.nn.module import Buffer
from tinygrad_rl.operation import Value
from tinygrad_rl.optim import ObGD
from tinygrad_rl.rl import action_masks, agent_file, memory
from tinygrad_rl.rl.encoder import Encoder
from tinygrad_rl.rl.environments import Origin, make_single_env
from tinygrad_rl.rl.exploration import falling, random_action
from tinygrad_rl.rl.interrupts import deferred_interrupt
from tinygrad_rl.rl.learners import QLearner
from tinygrad_rl.rl.model_selection import Score, measure
from tinygrad_rl.rl.settings import layer_sizes
from tinygrad_rl.rl.trials import SERIOUS_RUN, STEP_BUDGET, ScoredAgent
from tinygrad_rl.training.checkpoint_file import FilePath

KIND, VERSION = "stream", 1
_PROGRESS = ("final_epsilon", "exploration_steps", "evaluation_episodes", "_error")
#: Fewer steps than this do not repay compiling.
_WORTH_COMPILING = 1000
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


class StreamQ(ScoredAgent):
    """A ``QLearner`` with ``ObGD``, on observations and rewards that are scaled as they come.

    ε falls from 1 to ``final_epsilon`` over ``exploration_steps``.

    >>> agent = StreamQ("CartPole-v1", seed=0).learn(100)
    >>> agent.steps, agent.q([0.0, 0.1, 0.0, -0.1]).shape
    (100, (2,))
    """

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
        evaluation_episodes: int = 500,
        jit: bool | None = None,
    ) -> None:
        self.env, hidden = make_single_env(env), layer_sizes("hidden", hidden)
        self._build(Origin.of(self.env, seed), jit, hidden, discount, trace_decay, lr, kappa)
        self.final_epsilon = fraction("final_epsilon", final_epsilon)
        self.exploration_steps = whole("exploration_steps", exploration_steps, 0)
        self.evaluation_episodes = whole("evaluation_episodes", evaluation_episodes, 0)

    def _build(
        self,
        origin: Origin,
        jit: bool | None,
        hidden: Sequence[int],
        discount: float,
        trace_decay: float,
        *step_size: float,
    ) -> None:
        """Set up all but the environment, which a loaded agent can do without."""
        inputs, rng = Encoder(origin.layout).size, np.random.default_rng(origin.seed)
        memory.check_network(sizes := [inputs, *hidden, len(origin.actions)])
        net = nn.MLP(sizes, normalised_leaky_relu, init=sparse, rng=rng)
        optimizer = ObGD(net.parameters(), *step_size)
        self.learner = QLearner(net, optimizer, discount, trace_decay, jit=jit)
        super().__init__(self.learner.q, origin, jit)
        self.epsilon, self._hidden = 1.0, hidden
        #: The evaluations so far. The standard error is that of the latest.
        self.scores: list[Score] = []
        self._error = math.nan
        self._observations, self._returns = RunningMoments(inputs), RunningMoments()
        self._return = Buffer(np.float64(0), requires_grad=False)
        self._step = auto_jit(self._update, jit)

    def __repr__(self) -> str:
        return self._summary(self.scores[-1] if self.scores else None, self._error)

    def learn(self, steps: int) -> Self:
        """Take more steps, going on with the open episode. Ctrl-C waits for the step's update.

        It ends with an evaluation, if the last was at least 5,000 steps ago.
        """
        end, had_doubt = self.steps + whole("steps", steps, 0), self._is_doubted()
        make_single_env(self.environment())
        if not self._return_to_episode():
            self.learner.reset_traces()
        is_long = end >= _WORTH_COMPILING
        loop = self._long_loop(self._step) if is_long else contextlib.nullcontext()
        with deferred_interrupt() as interrupted, loop:
            self._learn_until(end, interrupted)
        since = self.steps - (self.scores[-1].step if self.scores else 0)
        if since >= SERIOUS_RUN and (episodes := self.evaluation_episodes):
            budget = min(max(since // 10, SERIOUS_RUN // 2), STEP_BUDGET)
            result = measure(self._games(0), episodes, budget, least=2)
            self.scores.append(Score(self.steps, result.mean, len(result.returns)))
            self._error = result.error
            self._compare_with_chance(result, episodes, budget)
        self._warn_of_doubt(had_doubt)
        return self

    def _learn_until(self, end: int, interrupted: threading.Event) -> None:
        best = None  # the greedy action, where the last update has found it
        while self.steps < end and not interrupted.is_set():
            if self.steps <= self.exploration_steps or best is None:
                self.epsilon = falling(1.0, self.final_epsilon, self.steps, self.exploration_steps)
            episode = self._episode or self._open_episode()
            state, mask = episode.state, episode.mask
            if self.rng.random() < self.epsilon:
                best = np.int64(random_action(len(self.actions), mask, self.rng))
            elif best is None or not episode.actions:
                best = np.int64(self._greedy(state, mask))
            action = int(best)
            reward, terminated, truncated = self._take(
                episode, action, self.env.step(self._moves[action])
            )
            ended, after, next_mask = terminated or truncated, episode.state, episode.mask
            delta, best = self.learner._take(
                self._step, best, state, reward, after, terminated, ended, mask, next_mask
            )
            error = float(delta)
            self.loss = 0.5 * error * error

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

    def _objects(self) -> dict[str, Any]:
        moments = {"observed": self._observations, "returns": self._returns}
        return {"q": self.q, "optimizer": self.learner.optimizer, **moments}

    def _running(self) -> list[Parameter]:
        return [self._return, *self.learner.traces.values()]

    def save(self, path: FilePath) -> None:
        """Write all that is needed to act, and to go on learning as if nothing had happened."""
        state = agent_file.state_of(self, self._objects(), *_PROGRESS) | {
            "settings": [list(self._hidden), self.learner.discount, self.learner.trace_decay],
            "updates": self.learner.updates,
            "running": [buffer.data for buffer in self._running()],
        }
        agent_file.write(path, state, KIND, VERSION)

    @classmethod
    def load(cls, path: FilePath, env: Any = None, *, jit: bool | None = None) -> Self:
        """Read a checkpoint. It needs ``env`` where an id cannot make the environment again."""
        agent = cls.__new__(cls)
        with agent_file.reading(path, KIND, VERSION) as (state, _):
            agent._build(agent_file.origin(state), jit, *state["settings"])
            agent_file.restore(agent, path, state, env, agent._objects(), *_PROGRESS)
            agent.learner.updates = state["updates"]
            for buffer, value in zip(agent._running(), state["running"], strict=True):
                buffer.assign(value)
        return agent
