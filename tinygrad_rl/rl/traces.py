"""Learning from one transition at a time, with eligibility traces.

With prediction P, target d and δ = d − P, each learner does

    e ← γ λ e + ∇P        w ← w + lr · δ · e

by handing −δ·e to its optimizer as the gradient. With λ = 0 this is the lecture's w ← w + lr·δ·∇P.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_rl.arguments import fraction
from tinygrad_rl.core import Parameter, Tensor, as_tensor
from tinygrad_rl.errors import ArgumentError, DivergenceError, ShapeError
from tinygrad_rl.nn import Module
from tinygrad_rl.operation import Operand, Value
from tinygrad_rl.optim import ObGD, Optimizer
from tinygrad_rl.rl import checks
from tinygrad_rl.rl.qfunctions import Inference, QTable, VTable
from tinygrad_rl.rl.targets import td_loss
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


def one_value(output: Any, subject: str) -> Tensor:
    """Return a model's only output, with no axes."""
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
    return bool(one_value(checks.flags(f"{name} flag", given), name))
