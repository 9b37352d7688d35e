"""Deep Q-learning with replay and a target network. Read ``learn`` first."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from tinygrad_rl.arguments import whole
from tinygrad_rl.errors import DivergenceError
from tinygrad_rl.nn import MLP, Module
from tinygrad_rl.rl import agent_file, memory, spaces
from tinygrad_rl.rl.agent import Agent
from tinygrad_rl.rl.encoder import Encoder
from tinygrad_rl.rl.environments import Recipe, actions_of, make_again, make_env, recipe_of
from tinygrad_rl.rl.evaluation import play
from tinygrad_rl.rl.exploration import Exploration
from tinygrad_rl.rl.interrupts import deferred_interrupt
from tinygrad_rl.rl.model_selection import Score, Selection
from tinygrad_rl.rl.qfunctions import as_q_function
from tinygrad_rl.rl.replay import ReplayBuffer
from tinygrad_rl.rl.replay_learner import ReplayLearner
from tinygrad_rl.rl.settings import DQNSettings
from tinygrad_rl.training.checkpoint_file import FilePath

#: Schedules span at least this, so that many short calls of ``learn`` act like one long one.
SHORTEST_SCHEDULE = 50_000
#: Batches are drawn many at a time, but no more than this many numbers of them.
_NUMBERS_AT_ONCE = 2**22


class DQN(Agent):
    """An agent for any Gymnasium environment with Discrete actions, given as an Env or an id.

    ``q`` is any Q-function form or Module; by default an MLP. Keywords are ``DQNSettings``.

    >>> agent = DQN("CartPole-v1", seed=0).learn(100)
    >>> agent.steps, agent.q([0.0, 0.1, 0.0, -0.1]).shape
    (100, (2,))
    """

    def __init__(
        self,
        env: Any,
        seed: int = 0,
        *,
        q: Module | None = None,
        jit: bool | None = None,
        **settings: Any,
    ) -> None:
        chosen, self.env = DQNSettings.of(**settings), make_env(env)
        actions, layout = actions_of(self.env), spaces.layout_of(self.env.observation_space)
        self._build(layout, actions, recipe_of(self.env), seed, q, jit, chosen)

    def _build(
        self,
        layout: spaces.Layout,
        actions: range,
        recipe: Recipe | None,
        seed: int,
        q: Module | None,
        jit: bool | None,
        settings: DQNSettings,
    ) -> None:
        """Set up all but the environment, which a loaded agent can do without."""
        self.settings, self.env_recipe, self._has_own_network = settings, recipe, q is None
        if q is None:
            sizes = [Encoder(layout).size, *settings.hidden, len(actions)]
            memory.check_network(sizes)
            q = MLP(sizes, settings.activation, init="uniform", rng=whole("seed", seed, 0))
        super().__init__(as_q_function(q), layout, actions, seed, jit)
        self.learner = ReplayLearner(self.q, settings, jit)
        self.q.check_separate(self.learner.target)
        self.replay = ReplayBuffer(
            settings.replay_size, n_step=settings.n_step, discount=settings.discount
        )
        self.exploration = Exploration(len(actions), settings.max_hold)
        self.selection = Selection()
        self.epsilon = settings.first_epsilon
        #: The step up to which the latest call of ``learn`` was asked to go.
        self.planned_steps = 0
        self.updates = 0

    @property
    def env_id(self) -> str | None:
        """The id of the environment, unless it has none or has been wrapped."""
        return self.env_recipe and self.env_recipe["id"]  # type: ignore[return-value]

    @property
    def scores(self) -> list[Score]:
        """The evaluations that were made during training."""
        return self.selection.scores

    @property
    def best(self) -> Score | None:
        """The evaluation whose weights ``q`` holds."""
        return self.selection.best

    def learn(self, steps: int, callback: Callable[[Self], object] | None = None) -> Self:
        """Take more steps in the environment. Afterwards ``q`` holds the best evaluated weights.

        ``callback(agent)`` runs after each round of updates, and stops training by returning True.
        A later call goes on from the latest weights, where this one stopped.
        """
        steps = whole("steps", steps, 0)
        memory.check_learning(self, steps)
        self.planned_steps = self.steps + steps
        self.env = self.environment()
        self.selection.show_latest(self.q)
        try:
            with deferred_interrupt() as interrupted:
                self._rejoin()
                while self.steps < self.planned_steps and not interrupted.is_set():
                    self._one_round()
                    if callback is not None and self._call_back(callback):
                        break
        finally:
            self.selection.show_best(self.q)
        return self

    def _call_back(self, callback: Callable[[Self], object]) -> bool:
        """Return whether to stop. A callback that evaluates the agent uses its environment."""
        rng = self.env.unwrapped.np_random
        stop = callback(self) in (True,)
        if not stop and self.env.unwrapped.np_random is not rng:  # a seeded reset replaces it
            self._rejoin()
        return stop

    def _one_round(self) -> None:
        """Act for ``train_every`` steps, then update, and evaluate if that is due."""
        settings = self.settings
        span = settings.schedule_steps or max(self.planned_steps, SHORTEST_SCHEDULE)
        began = self.steps - self.steps % settings.train_every
        self._follow_schedules(began, span)
        self._gather(min(began + settings.train_every, self.planned_steps) - self.steps)
        if self.steps % settings.train_every == 0 and self.steps >= settings.warmup:
            self._update(began)
        if settings.evaluations and self.updates and self._evaluation_is_due(began, span):
            self._evaluate(is_last=self.steps == self.planned_steps >= span)

    def _follow_schedules(self, step: int, span: int) -> None:
        """Lower the step size and ε along straight lines. A longer plan does not raise ε again."""
        settings = self.settings
        done = min(step / span, 1.0)
        self.learner.optimizer.lr = settings.lr * (1 - done * (1 - settings.final_lr_fraction))
        left = (
            1 - done / settings.exploration_fraction if done < settings.exploration_fraction else 0
        )
        planned = settings.final_epsilon + left * (settings.first_epsilon - settings.final_epsilon)
        self.epsilon = min(self.epsilon, planned)

    def _gather(self, steps: int) -> None:
        epsilon = self.epsilon if self.updates else 1.0
        for _ in range(steps):
            state = self._state()
            action = self.exploration.choose(epsilon, self.rng)
            exploring = action is not None
            if action is None:
                action = int(self._values(state).argmax())
            self.replay.add(state, action, *self._take(action), exploring)
            if self._episode is None:
                self.exploration.steps_left = 0

    def _update(self, began: int) -> None:
        settings = self.settings
        if not self.updates:
            self.learner.copy_to_target()
            if settings.scale_observations:
                self.encoder.fit(self.replay.batch(np.arange(len(self.replay))).states)
        elif (every := settings.target_every) and began // every < self.steps // every:
            self.learner.copy_to_target()
        at_once = max(_NUMBERS_AT_ONCE // (settings.batch_size * self.encoder.blank().size), 1)
        total = 0.0
        for start in range(0, settings.updates, at_once):
            count = min(at_once, settings.updates - start)
            batches = self.replay.sample((count, settings.batch_size), self.rng)
            total += float(self.learner.update_on_each(batches).sum(dtype=np.float64))
        self.updates += settings.updates
        self.loss = total / settings.updates
        self._refuse_divergence(self.loss)

    def _refuse_divergence(self, loss: float) -> None:
        """For large errors the Huber loss is about |δ|, and no true value exceeds r / (1 − γ)."""
        limit = max(self.replay.largest_reward, 1) / max(1 - self.settings.discount, 1e-4)
        if not loss < 1000 * limit:
            raise DivergenceError(
                f"Training diverged at step {self.steps:,}: the TD error is {loss:.3g}, though "
                f"these rewards allow no value beyond {limit:.3g}. Lower lr (now "
                f"{self.settings.lr:g}), and check the size of the observations."
            )

    def _evaluation_is_due(self, began: int, span: int) -> bool:
        """Evaluate at even intervals, and at the end of ``learn`` unless little has happened."""
        interval = max(span // self.settings.evaluations, 1)
        if self.steps == self.planned_steps:
            return not self.scores or self.steps - self.scores[-1].step >= interval // 10
        return began // interval < self.steps // interval

    def _evaluate(self, is_last: bool) -> None:
        """On a tie, the last weights win: their policy is as good, and they have learned longer."""
        games = play(self.act, self.env, np.random.default_rng([self.seed, 3, self.steps]), None)
        episodes = self.settings.evaluation_episodes
        self.selection.consider(self.q, self.steps, games, episodes, wins_ties=is_last)
        if self.steps < self.planned_steps:
            self._rejoin()

    def _rejoin(self) -> None:
        self._values.expect(math.inf)
        if not self._return_to_episode():
            self.replay.end_episode()
            self.exploration.steps_left = 0

    def environment(self) -> Any:
        """Return the environment. A loaded agent that was given none makes its own."""
        if self.env is None:
            made = self.make_environment()
            self.check_fits(made)
            self.env = made
        return self.env

    def make_environment(self, name: str | None = None, /, **options: Any) -> Any:
        """Make the training environment anew, with ``options`` over its own, or the one named."""
        return make_again(self.env_recipe, name, options)

    def save(self, path: FilePath) -> None:
        """Write all that is needed to act, and to go on learning as if nothing had happened."""
        agent_file.save(self, path)

    @classmethod
    def load(
        cls, path: FilePath, env: Any = None, *, q: Module | None = None, jit: bool | None = None
    ) -> Self:
        """Read a checkpoint, or the one in a run's folder. It holds data only, and no code.

        An agent that was given its own ``q`` needs one of the same structure here.
        """
        agent = cls.__new__(cls)
        agent_file.restore(agent, path, env, q, jit)
        return agent
