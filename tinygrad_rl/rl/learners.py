"""TD(λ), Q(λ) and SARSA(λ): each makes a prediction and a target, and ``traces`` does the rest.

Each call of the model gets a copy of the state, since it may scale its input in place.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_rl.compiler import auto_jit
from tinygrad_rl.nn import Module
from tinygrad_rl.operation import Value
from tinygrad_rl.optim import Optimizer
from tinygrad_rl.rl import checks
from tinygrad_rl.rl.action_masks import mask_of, masked
from tinygrad_rl.rl.qfunctions import PerActionQ, as_q_function
from tinygrad_rl.rl.targets import q_target, td_target
from tinygrad_rl.rl.traces import OnlineLearner, one_value


class TDLearner(OnlineLearner):
    """TD(λ) for the value V(s) of a state, with the target r + γ V(s').

    >>> from tinygrad_rl import optim, rl
    >>> v = rl.VTable(3)
    >>> TDLearner(v, optim.SGD(v.parameters(), lr=0.5)).update(0, 1.0, 1, False), v(0).item()
    (1.0, 0.5)
    """

    def __init__(
        self,
        v: Callable[..., Any],
        optimizer: Optimizer,
        discount: float = 1.0,
        trace_decay: float = 0.0,
        *,
        semi_gradient: bool = True,
        jit: bool | None = None,
    ) -> None:
        super().__init__(v, optimizer, discount, trace_decay, semi_gradient)
        self.v = v
        self._step = auto_jit(self._update, jit)

    def update(
        self, state: Any, reward: Any, next_state: Any, terminated: Any, truncated: Any = False
    ) -> float:
        """Learn from one transition. Return δ = target − prediction, from before the change."""
        transition = self._transition(state, reward, next_state, terminated, truncated)
        return float(self._take(self._step, *transition))

    def _update(
        self, state: Value, reward: Value, next_state: Value, terminated: Value, ended: Value
    ) -> Value:
        with self._inference(record=not self.semi_gradient):
            next_value = one_value(self.v(next_state.copy()), "V(s)")
        target = td_target(
            reward, next_value, terminated, self._discount, semi_gradient=self.semi_gradient
        )
        return self._learn(one_value(self.v(state.copy()), "V(s)"), target, ended, True)


class ControlLearner(OnlineLearner):
    """A learner of Q(s, a), in any form. A plain Module is read as having an output per action."""

    def __init__(
        self,
        q: Module,
        optimizer: Optimizer,
        discount: float = 0.99,
        trace_decay: float = 0.0,
        *,
        semi_gradient: bool = True,
        jit: bool | None = None,
    ) -> None:
        self.q = as_q_function(q)
        super().__init__(self.q, optimizer, discount, trace_decay, semi_gradient)
        self.jit = jit
        self._n_actions: int | None = None
        self._step = auto_jit(self._update, jit)
        # With a step for each action, the other networks get no gradient, not even one of zeros
        # that momentum would act on.
        actions = range(self.q.n_actions if isinstance(self.q, PerActionQ) else 0)
        self._action_steps = [auto_jit(functools.partial(self._update, a), jit) for a in actions]

    def _update(self, action: Value, *transition: Value) -> Value:
        raise NotImplementedError

    def _count_actions(self, state: Value) -> int:
        if self._n_actions is None:
            with self._inference():
                values = self.q(state.copy())
            one_value(values[..., 0], "Q(s, a)")
            self._n_actions = values.shape[-1]
        return self._n_actions

    def _action(self, action: Any, state: Value) -> np.int64:
        count = self._count_actions(state)
        index = action if type(action) is int else one_value(action, "An action").data
        checks.positions("Actions", index, count)
        return np.int64(index)

    def _run(self, action: Any, state: Value, *rest: Value) -> float:
        index = self._action(action, state)
        if self._action_steps:
            return float(self._take(self._action_steps[index], state, *rest))
        return float(self._take(self._step, index, state, *rest))


class QLearner(ControlLearner):
    """Watkins's Q(λ), with the target r + γ max_a Q(s', a). An action that is not greedy clears
    the traces, since what follows it says nothing of the greedy policy.

    >>> from tinygrad_rl import optim, rl
    >>> q = rl.QTable(3, 2)
    >>> QLearner(q, optim.SGD(q.parameters(), lr=0.5)).update(0, 1, 1.0, 2, False), q(0).tolist()
    (1.0, [0.0, 0.5])
    """

    def update(
        self,
        state: Any,
        action: Any,
        reward: Any,
        next_state: Any,
        terminated: Any,
        truncated: Any = False,
        *,
        mask: Any = None,
        next_mask: Any = None,
    ) -> float:
        """Learn from one transition. Return δ = target − prediction, from before the change.

        The masks are true for the actions that each state allows.
        """
        transition = self._transition(state, reward, next_state, terminated, truncated)
        count = self._count_actions(transition[0])
        return self._run(action, *transition, mask_of(mask, count), mask_of(next_mask, count))

    def _update(self, action: Value, *transition: Value) -> Value:
        state, reward, next_state, terminated, ended, mask, next_mask = transition
        with self._inference(record=not self.semi_gradient):
            next_q = masked(self.q(next_state.copy()).reshape(-1), next_mask)
            values = masked(self.q(state.copy()).reshape(-1), mask) if self.traces else None
        greedy = values is None or values[action] == values.max()
        target = q_target(
            reward, next_q, terminated, self._discount, semi_gradient=self.semi_gradient
        )
        return self._learn(
            one_value(self.q(state.copy(), action), "Q(s, a)"), target, ended, greedy
        )


class SarsaLearner(ControlLearner):
    """SARSA(λ), with the target r + γ Q(s', a') for the action a' that is taken next."""

    def update(
        self,
        state: Any,
        action: Any,
        reward: Any,
        next_state: Any,
        next_action: Any,
        terminated: Any,
        truncated: Any = False,
    ) -> float:
        """Learn from one transition. Return δ = target − prediction, from before the change."""
        transition = self._transition(state, reward, next_state, terminated, truncated)
        following = self._action(0 if terminated else next_action, transition[0])
        return self._run(action, *transition, following)

    def _update(self, action: Value, *transition: Value) -> Value:
        state, reward, next_state, terminated, ended, next_action = transition
        with self._inference(record=not self.semi_gradient):
            next_value = one_value(self.q(next_state.copy(), next_action), "Q(s, a)")
        target = td_target(
            reward, next_value, terminated, self._discount, semi_gradient=self.semi_gradient
        )
        return self._learn(one_value(self.q(state.copy(), action), "Q(s, a)"), target, ended, True)
