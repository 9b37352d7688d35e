"""Deep Q-learning with replay and a target network. Read ``learn`` first."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from tinygrad_rl.arguments import whole
from tinygrad_rl.errors import DivergenceError
from tinygrad_rl.nn import Module
from tinygrad_rl.rl import dqn_file, memory, parts
from tinygrad_rl.rl.actor import Actor
from tinygrad_rl.rl.encoder import Encoder
from tinygrad_rl.rl.environments import Origin, make_env
from tinygrad_rl.rl.evaluation import Evaluation
from tinygrad_rl.rl.exploration import Exploration, falling
from tinygrad_rl.rl.interrupts import deferred_interrupt
from tinygrad_rl.rl.model_selection import Score, Selection
from tinygrad_rl.rl.network_state import NetworkState
from tinygrad_rl.rl.networks import default_network
from tinygrad_rl.rl.qfunctions import as_q_function
from tinygrad_rl.rl.replay import ReplayBuffer
from tinygrad_rl.rl.replay_learner import ReplayLearner
from tinygrad_rl.rl.trials import STEP_BUDGET
from tinygrad_rl.training.checkpoint_file import FilePath

#: Schedules span at least this, so that many short calls of ``learn`` act like one long one.
SHORTEST_SCHEDULE = 50_000
#: Schedules move at most once in this many steps, since that takes as long as an update.
_TICK = 64


class DQN(Actor):
    """An agent for any Gymnasium environment with Discrete actions: an id, an Env or a VectorEnv.

    ``q`` is any Q-function form or Module. ``loss`` is a function of (prediction, target) or of
    (q, target_network, batch), ``optimizer`` a class or a function of the Parameters, and
    ``replay`` a ``ReplayBuffer``. Other keywords are ``DQNSettings``.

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
        loss: Callable[..., Any] | None = None,
        optimizer: Any = None,
        replay: ReplayBuffer | None = None,
        jit: bool | None = None,
        **settings: Any,
    ) -> None:
        self.env, given = make_env(env), parts.Parts(q, loss, optimizer, replay)
        self._build(Origin.of(self.env, seed), given, jit, settings)

    def _build(
        self, origin: Origin, given: parts.Parts, jit: bool | None, chosen: dict[str, Any]
    ) -> None:
        """Set up all but the environment, which a loaded agent can do without."""
        layout, actions, _, seed = origin
        q, settings = given.q, given.settings(layout, chosen)
        self._given, self._given_loss = given.names(), given.loss
        if q is None:
            q = default_network(Encoder(layout), len(actions), settings, seed)
        super().__init__(as_q_function(q), origin, jit, batched=True)
        optimizer, settings = given.make_optimizer(self.q, settings, "lr" in chosen)
        self.settings, self.action_masks = settings, settings.action_masks
        self.cut_returns = settings.cut_returns
        self.learner = ReplayLearner(self.q, settings, optimizer, given.loss, jit)
        self.q.check_separate(self.learner.target)
        self.replay = given.make_replay(layout, settings)
        self.exploration = Exploration(len(actions), settings.max_hold)
        self.selection = Selection()
        self.epsilon = settings.first_epsilon
        #: The step up to which the latest call of ``learn`` was asked to go.
        self.planned_steps = 0
        self.updates = 0
        self._kept: Evaluation | None = None

    @property
    def scores(self) -> list[Score]:
        """The evaluations that were made during training."""
        return self.selection.scores

    @property
    def best(self) -> Score | None:
        """The score of the weights that ``q`` keeps, on episodes that did not choose them."""
        return self.selection.best if self.selection.is_clear else None

    def __repr__(self) -> str:
        remark = "" if self._kept else ", which also chose them"  # as in version 0.1.0
        return self._summary(self.best, self.selection.error, remark)

    def learn(self, steps: int, callback: Callable[[Self], object] | None = None) -> Self:
        """Take more steps. ``q`` then holds the last weights, unless earlier ones proved better.

        ``callback(agent)`` runs after each round of updates, and stops training by returning True.
        A later call goes on from the latest weights, where this one stopped.
        """
        steps = whole("steps", steps, 0)
        memory.check_learning(self, steps)
        self.planned_steps = self.steps + steps
        self.env = self.environment()
        self.selection.show_latest(self.q)
        self._span = self.settings.schedule_steps or max(self.planned_steps, SHORTEST_SCHEDULE)
        self._interval = max(self._span // max(self.settings.evaluations, 1), 1)
        self._next_tick, had_doubt = 0, self._is_doubted()
        code = callback, self._given_loss, self.learner.optimizer, self.replay
        try:
            with deferred_interrupt() as interrupted, self._long_loop(self.learner._step, *code):
                self._rejoin()
                while self.steps < self.planned_steps and not interrupted.is_set():
                    self._one_round()
                    if callback is not None and self._call_back(callback):
                        break
        except DivergenceError:
            self.selection.is_clear = True
            raise
        finally:
            if self.selection.is_clear:
                self.selection.show_best(self.q)
        if not self.updates and steps:
            self.doubt = f"updates begin after a warm-up of {self.settings.warmup:,} steps"
        self._warn_of_doubt(had_doubt)
        return self

    def _call_back(self, callback: Callable[[Self], object]) -> bool:
        """Return whether to stop. A callback that evaluates the agent uses its environment."""
        inner, self._is_lent = self.env.unwrapped, False
        rng = inner._np_random  # a seeded reset replaces it
        stop = callback(self) in (True,)
        if not stop and (self._is_lent or inner._np_random is not rng):
            self._rejoin()
        return stop

    def _one_round(self) -> None:
        """Act for ``train_every`` steps, then update, and evaluate if that is due."""
        settings, every = self.settings, self.settings.train_every
        began = self.steps - self.steps % every
        if began >= self._next_tick:
            self._follow_schedules(began - began % _TICK if every < _TICK else began)
        self._gather(min(began + every, self.planned_steps), self.epsilon if self.updates else 1.0)
        rounds = (self.steps - began) // every  # many environments can take several in one step
        if rounds and self.steps >= settings.warmup:
            self._update(began, rounds * settings.updates)
        if settings.evaluations and self.updates and self._evaluation_is_due(began):
            self._evaluate(is_last=self.steps >= self.planned_steps)

    def _follow_schedules(self, step: int) -> None:
        """Lower the step size and ε along straight lines. A longer plan does not raise ε again."""
        settings, self._next_tick = self.settings, step + _TICK
        done = self._progress = min(step / self._span, 1.0)
        self.learner.set_lr(settings.lr * (1 - done * (1 - settings.final_lr_fraction)))
        planned = falling(
            settings.first_epsilon, settings.final_epsilon, done, settings.exploration_fraction
        )
        self.epsilon = min(self.epsilon, planned)

    def _update(self, began: int, updates: int) -> None:
        settings = self.settings
        if not self.updates:
            self.doubt = None
            self.learner.copy_to_target()
            if settings.scale_observations:
                states = self.replay.batch(np.arange(len(self.replay))).states
                is_ours = "q" not in self._given
                images = (is_ours and settings.convolutional) or self.q.image is not None
                self.encoder.fit(states, keep_flags=not is_ours, images=images)
        elif (every := settings.target_every) and began // every < self.steps // every:
            self.learner.copy_to_target()
        if settings.scale_rewards and (not self.updates or began // _TICK < self.steps // _TICK):
            was = self.q.scale.item()
            if (scale := self.replay.rewards.scale(was)) != was:
                self.q.scale.assign(scale)
        self.loss = self.learner.learn_from(self.replay, updates, self.rng, self._progress)
        self.updates += updates
        if not self.loss < 1000:
            self._refuse_divergence(self.loss, self.q.scale.item())

    def _refuse_divergence(self, loss: float, scale: float) -> None:
        """No true value exceeds r / (1 − γ). The Huber loss of a large error δ is delta · |δ|."""
        settings = self.settings
        limit = max(self.replay.rewards.largest, scale) / max(1 - settings.discount, 1e-4)
        error = scale * (math.sqrt(loss) if "loss" in self._given else loss / settings.huber_delta)
        if not error < 1000 * limit:
            raise DivergenceError(
                f"Training diverged at step {self.steps:,}: the TD error is {error:.3g}, though "
                f"these rewards allow no value beyond {limit:.3g}. Lower lr (now "
                f"{settings.lr:g}), and check the size of the observations."
            )

    def _evaluation_is_due(self, began: int) -> bool:
        """Evaluate at even intervals, and at the end of ``learn`` unless little has happened."""
        if self.steps < self.planned_steps:
            return began // self._interval < self.steps // self._interval
        is_recent = self.best and self.steps - self.scores[-1].step < self._interval // 10
        return not is_recent or began < self._span <= self.steps

    def _evaluate(self, is_last: bool) -> None:
        episodes = self.settings.evaluation_episodes
        budget = min(self._interval if is_last else self._interval // 2, STEP_BUDGET)
        fresh = self.selection.consider(
            self.q, self.steps, self._games, episodes, budget, is_last=is_last
        )
        if fresh is not None:
            self._kept, self.doubt = fresh, None
        if not is_last:
            self._rejoin()
        elif self._kept is not None:
            with NetworkState(self.q).holding(self.selection.best_weights or {}):
                self._compare_with_chance(self._kept, episodes, budget)

    def environment(self) -> Any:
        """Return the environment. A loaded agent that was given none makes its own."""
        self._is_lent = True
        return super().environment()

    def save(self, path: FilePath) -> None:
        """Write all that is needed to act, and to go on learning as if nothing had happened."""
        dqn_file.save(self, path)

    @classmethod
    def load(
        cls,
        path: FilePath,
        env: Any = None,
        *,
        q: Module | None = None,
        loss: Callable[..., Any] | None = None,
        optimizer: Any = None,
        replay: ReplayBuffer | None = None,
        jit: bool | None = None,
    ) -> Self:
        """Read a checkpoint, or the one in a run's folder. It holds data only, and no code.

        So an agent that was given code of your own needs the like again here.
        """
        agent = cls.__new__(cls)
        dqn_file.restore(agent, path, env, parts.Parts(q, loss, optimizer, replay), jit)
        return agent
