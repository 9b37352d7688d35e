"""Learning from one transition at a time, with eligibility traces.

With prediction P, target d and δ = d − P, each learner does

    e ← γ λ e + ∇P        w ← w + lr · δ · e

by handing −δ·e to its optimizer as the gradient. With λ = 0 this is the lecture's w ← w + lr·δ·∇P.
Each call of the model gets a copy of the state, since it may scale its input in place.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_rl.arguments import fraction
from tinygrad_rl.compiler import auto_jit
from tinygrad_rl.core import Parameter, Tensor, as_tensor
from tinygrad_rl.errors import ArgumentError, DivergenceError, ShapeError
from tinygrad_rl.nn import Module
from tinygrad_rl.operation import Operand, Value
from tinygrad_rl.optim import ObGD, Optimizer
from tinygrad_rl.rl import checks
from tinygrad_rl.rl.action_masks import mask_of, masked
from tinygrad_rl.rl.qfunctions import Inference, PerActionQ, QTable, VTable, as_q_function
from tinygrad_rl.rl.targets import q_target, td_loss, td_target
from tinygrad_rl.training.examples import all_finite


class OnlineLearner:
    """What TD(λ), Q(λ) and SARSA(λ) share: the traces and the change of the weights."""

    def __init__(
        self,
        model: Callable[..., Any],
        optimizer: Optimizer,
        discount: float,
        trace_decay: float,
        semi_gradient: bool,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise ArgumentError(
                f"Expected an optimizer, such as optim.SGD(net.parameters(), lr=0.1), and got "
                f"{optimizer!r:.60}."
            )
        if isinstance(model, Module) and not set(model.parameters()) & set(optimizer.params):
            raise ArgumentError(
                "The optimizer holds none of this network's Parameters, so nothing would be "
                "learned. Make it from this network's .parameters()."
            )
        self.optimizer, self.semi_gradient = optimizer, semi_gradient
        self._discount = fraction("discount", discount)
        self._trace_decay = fraction("trace_decay", trace_decay)
        if trace_decay and not semi_gradient:
            raise ArgumentError("The residual gradient has no traces. Use trace_decay=0.")
        #: The trace e of each Parameter. With λ = 0 there are none.
        self.traces = {
            p: Parameter(np.zeros(p.shape, p.dtype), requires_grad=False)
            for p in (optimizer.params if trace_decay else ())
        }
        self.updates = 0
        self._inference = Inference(model)
        self._table = model.table if isinstance(model, (QTable, VTable)) else None

    @property
    def discount(self) -> float:
        """γ."""
        return self._discount

    @property
    def trace_decay(self) -> float:
        """λ."""
        return self._trace_decay

    def reset_traces(self) -> None:
        """Forget the past, for an episode that is abandoned. One that ends does this itself."""
        for trace in self.traces.values():
            trace.assign(np.zeros(trace.shape))

    def _learn(self, prediction: Tensor, target: Tensor, ended: Value, follows: Value) -> Value:
        """Change the weights, and return δ. Older traces count only where ``follows`` is true."""
        delta = target.data - prediction.data
        traces = []
        self.optimizer._find_gradients(prediction if self.traces else td_loss(prediction, target))
        for parameter, trace in self.traces.items():
            e = np.where(follows, self._discount * self._trace_decay * trace.data, 0)
            if parameter.grad is not None:
                e = e + parameter.grad
            parameter.grad = -delta * e
            traces.append((trace, np.where(ended, 0, e)))
        _refuse_overflow(delta, [p._grad for p in self.optimizer.params if p._grad is not None])
        for trace, e in traces:
            trace.assign(e)
        if isinstance(self.optimizer, ObGD):
            self.optimizer.step(delta)
        else:
            self.optimizer.step()
        return delta

    def _transition(
        self, state: Any, reward: Any, next_state: Any, terminated: Any, truncated: Any
    ) -> tuple[Value, ...]:
        """Check what the user gave, before anything changes, and give each part a fixed type."""
        terminated, truncated = _flag("terminated", terminated), _flag("truncated", truncated)
        state = self._state(state)
        next_state = state if terminated and next_state is None else self._state(next_state)
        if state.shape != next_state.shape:
            raise ShapeError(
                f"The state has shape {state.shape} and the next state {next_state.shape}. They "
                "must be the same."
            )
        reward = np.float64(checks.finite_reward(reward))
        return state, reward, next_state, np.bool_(terminated), np.bool_(terminated or truncated)

    def _state(self, state: Any) -> Value:
        values = state if type(state) is np.ndarray else as_tensor(state).data
        if values.dtype.kind != "f":
            if self._table is not None:
                checks.positions("A table's states", values, len(self._table))
        elif not all_finite(values):
            raise ArgumentError(f"A state must be finite, and got {state!r:.80}.")
        return values

    def _take(self, step: Callable[..., Value], *transition: Value) -> Value:
        try:
            result = step(*transition)
        except DivergenceError:
            self.optimizer.zero_grad()
            raise DivergenceError(
                f"Learning diverged at update {self.updates + 1}: δ or its gradient has overflowed "
                "or is NaN. The weights and traces are those from before it. Lower the step size "
                f"(lr={self.optimizer.lr:g}) or scale the inputs. Off-policy updates with a "
                "network can diverge at any step size."
            ) from None
        self.updates += 1
        return result


def _refuse_overflow(delta: Value, gradients: list[Value]) -> None:
    """Stop before the weights change. Squares overflow first, as they would in Adam's memory."""
    square: Any = delta * delta
    if isinstance(delta, Operand):
        total: Value = sum(((g * g).reshape(-1).sum() for g in gradients), square)
        (total.reshape(1) < math.inf)._require(DivergenceError())
    elif not math.isfinite(sum(map(np.vdot, gradients, gradients), square)):
        raise DivergenceError


def _one_value(output: Any, subject: str) -> Tensor:
    value = as_tensor(output)
    if value.size != 1:
        raise ShapeError(
            f"{subject} must be one number, and got shape {value.shape}. An online learner takes "
            "one state at a time, and V needs a network with one output."
        )
    return value[(0,) * value.ndim] if value.ndim else value


def _flag(name: str, given: Any) -> bool:
    if type(given) is bool:
        return given
    return bool(_one_value(checks.flags(f"{name} flag", given), name))


class TDLearner(OnlineLearner):
    """TD(λ) for the value V(s) of a state, with the target r + γ V(s').

    >>> from tinygrad_rl import optim
    >>> v = VTable(3)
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
            next_value = _one_value(self.v(next_state.copy()), "V(s)")
        target = td_target(
            reward, next_value, terminated, self._discount, semi_gradient=self.semi_gradient
        )
        return self._learn(_one_value(self.v(state.copy()), "V(s)"), target, ended, True)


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
            _one_value(values[..., 0], "Q(s, a)")
            self._n_actions = values.shape[-1]
        return self._n_actions

    def _action(self, action: Any, state: Value) -> np.int64:
        count = self._count_actions(state)
        index = action if type(action) is int else _one_value(action, "An action").data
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

    >>> from tinygrad_rl import optim
    >>> q = QTable(3, 2)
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
            _one_value(self.q(state.copy(), action), "Q(s, a)"), target, ended, greedy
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
            next_value = _one_value(self.q(next_state.copy(), next_action), "Q(s, a)")
        target = td_target(
            reward, next_value, terminated, self._discount, semi_gradient=self.semi_gradient
        )
        return self._learn(_one_value(self.q(state.copy(), action), "Q(s, a)"), target, ended, True)
