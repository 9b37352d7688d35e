"""What a value should have been: the targets of temporal-difference learning, and their loss.

A target is a constant to the gradient unless ``semi_gradient=False`` asks for the residual
gradient. ``terminated`` means that no future follows. A time limit (``truncated``) is no such end:
the next value still counts. The formulas are those of Sutton and Barto, Reinforcement Learning.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from tinygrad_rl.arguments import fraction, whole
from tinygrad_rl.core import Tensor, apply, as_tensor
from tinygrad_rl.core.notes.names import RESIDUAL_TARGET, TD_TARGET
from tinygrad_rl.core.notes.unrecorded import Backup
from tinygrad_rl.core.tensor import new_node
from tinygrad_rl.errors import ShapeError
from tinygrad_rl.nn.losses import squared_error
from tinygrad_rl.operation import Value
from tinygrad_rl.ops.elementwise import identity, stop_gradient
from tinygrad_rl.ops.operands import as_operand
from tinygrad_rl.ops.shortcuts import extremes
from tinygrad_rl.rl import checks
from tinygrad_rl.rl.qfunctions import select
from tinygrad_rl.state.recording import RECORDS_ALL

_FLAG = np.dtype(bool)
#: The first six fields of a ``Backup``, not yet checked.
_Parts = tuple[Any, Any, Value, Any, str, str]


def td_target(
    reward: Any,
    next_value: Any,
    terminated: Any,
    discount: Any = 0.99,
    *,
    semi_gradient: bool = True,
) -> Tensor:
    """Return r + γ V(s'), or r alone where the episode terminated.

    >>> td_target([1.0, 1.0], [5.0, 5.0], [False, True], discount=0.9).tolist()
    [5.5, 1.0]
    """
    next_value = _floats(next_value, semi_gradient)
    parts = reward, discount, next_value, terminated, "V′", "the value of the next state"
    return _target("td_target", parts, semi_gradient)


def q_target(
    reward: Any, next_q: Any, terminated: Any, discount: Any = 0.99, *, semi_gradient: bool = True
) -> Tensor:
    """Return r + γ max_a Q(s', a), with the actions along the last axis.

    >>> q_target(1.0, [2.0, 5.0], False, discount=0.9).item()
    5.5
    """
    values = _action_values("q_target", next_q, semi_gradient)
    best = extremes(np.maximum, values, (values.ndim - 1,), False)
    meaning = "the value of the best action in the next state"
    parts = reward, discount, best, terminated, "max Q′", meaning
    return _target("q_target", parts, semi_gradient, values)


def double_q_target(
    reward: Any,
    next_q: Any,
    chooser_q: Any,
    terminated: Any,
    discount: Any = 0.99,
    *,
    semi_gradient: bool = True,
) -> Tensor:
    """Return r + γ Q(s', argmax_a Q_chooser(s', a)): one network chooses, the other values.

    >>> double_q_target(1.0, [2.0, 5.0], [7.0, 3.0], False, discount=0.5).item()
    2.0
    """
    next_q = _action_values("double_q_target", next_q, semi_gradient)
    chooser_q = _floats(chooser_q, semi_gradient=True)
    _same_shape("double_q_target", "next_q", next_q, "chooser_q", chooser_q)
    chosen = select(next_q, np.argmax(chooser_q, axis=-1))
    meaning = "the value of the next action that the other network rates best"
    parts = reward, discount, chosen, terminated, "Q′", meaning
    return _target("double_q_target", parts, semi_gradient)


def sarsa_target(
    reward: Any,
    next_q: Any,
    next_action: Any,
    terminated: Any,
    discount: Any = 0.99,
    *,
    semi_gradient: bool = True,
) -> Tensor:
    """Return r + γ Q(s', a'), for the action that is really taken next.

    >>> sarsa_target(1.0, [2.0, 5.0], 0, False, discount=0.5).item()
    2.0
    """
    taken = select(_action_values("sarsa_target", next_q, semi_gradient), next_action)
    parts = reward, discount, taken, terminated, "Q′", "the value of the action taken next"
    return _target("sarsa_target", parts, semi_gradient)


def expected_sarsa_target(
    reward: Any,
    next_q: Any,
    next_probabilities: Any,
    terminated: Any,
    discount: Any = 0.99,
    *,
    semi_gradient: bool = True,
) -> Tensor:
    """Return r + γ Σ_a π(a | s') Q(s', a).

    >>> expected_sarsa_target(1.0, [2.0, 6.0], [0.75, 0.25], False, discount=0.5).item()
    2.5
    """
    caller = "expected_sarsa_target"
    next_q = _action_values(caller, next_q, semi_gradient)
    policy = _in_dtype(next_probabilities, next_q.dtype)
    _same_shape(caller, "next_q", next_q, "next_probabilities", policy)
    checks.probabilities("next_probabilities", policy)
    # An action that is masked with −inf has probability 0, and 0 · inf would be NaN.
    mean = (policy * np.where((policy == 0) & (next_q == -np.inf), 0, next_q)).sum(axis=-1)
    meaning = "the mean of the next action values under the policy"
    return _target(caller, (reward, discount, mean, terminated, "V′", meaning), semi_gradient)


def n_step_target(
    rewards: Any,
    next_values: Any,
    terminated: Any,
    discount: float = 0.99,
    *,
    n: int,
    truncated: Any = False,
    semi_gradient: bool = True,
) -> Tensor:
    """Return r_t + γ r_(t+1) + … + γⁿ V(s_(t+n)) for each step t, with time along the first axis.

    ``next_values[t]`` is the value of the state that step t led to. A sum stops early at the end
    of an episode or of the sequence.

    >>> n_step_target([1.0, 2.0, 4.0], [0.0, 8.0, 16.0], False, discount=0.5, n=2).tolist()
    [4.0, 8.0, 12.0]
    """
    caller = "n_step_target"
    values = _floats(next_values, semi_gradient)
    rewards, terminated, cut = _steps(caller, rewards, values, terminated, truncated)
    ahead = values
    for _ in range(min(whole("n", n), len(values)) - 1):
        returns = _backup(caller, rewards, ahead, terminated, discount)
        ahead = np.where(cut, values, np.concatenate([returns[1:], values[-1:]]))
    meaning = "the return from the next state on, which is one step shorter"
    parts = rewards, discount, ahead, terminated, "G′", meaning
    return _target(caller, parts, semi_gradient)


def lambda_return(
    rewards: Any,
    next_values: Any,
    terminated: Any,
    discount: float = 0.99,
    *,
    trace_decay: float,
    truncated: Any = False,
    semi_gradient: bool = True,
) -> Tensor:
    """Return G_t = r_t + γ ((1 − λ) V(s_(t+1)) + λ G_(t+1)), with time along the first axis.

    >>> lambda_return([1.0, 2.0], [4.0, 0.0], [False, True], discount=1, trace_decay=0.5).tolist()
    [4.0, 2.0]
    """
    caller, decay = "lambda_return", fraction("trace_decay", trace_decay)
    values = _floats(next_values, semi_gradient)
    rewards, terminated, cut = _steps(caller, rewards, values, terminated, truncated)
    ahead = [values[-1]]
    for t in reversed(range(len(values) - 1)):
        later = _backup(caller, rewards[t + 1], ahead[-1], terminated[t + 1], discount)
        ahead.append(np.where(cut[t], values[t], (1 - decay) * values[t] + decay * later))
    meaning = "the next state's value, mixed with the next step's target by the trace decay"
    parts = rewards, discount, np.stack(ahead[::-1]), terminated, "G′", meaning
    return _target(caller, parts, semi_gradient)


def td_loss(prediction: Any, target: Any) -> Tensor:
    """Return the mean of ½δ², where δ = target − prediction.

    >>> td_loss([1.0, 2.0], [3.0, 2.0]).item()
    1.0
    """
    return squared_error("td_loss", prediction, target, "mean", 0.5)


def _checked(
    caller: str, reward: Any, future: Value, terminated: Any, discount: Any
) -> tuple[Value, Value, Value]:
    """Return the reward, the flags and the discount. One number may stand for a whole batch."""
    dtype = future.dtype  # followed, so that float64 rewards do not widen a float32 graph
    if terminated is not False:
        terminated = _fitted(caller, "terminated flag", terminated, _FLAG, future)
    if type(discount) is not float or not 0 <= discount <= 1:
        if isinstance(discount, (float, int, np.number)):
            discount = fraction("discount", discount)
        else:
            discount = _fitted(caller, "discount", discount, dtype, future)
    if type(reward) is not float:
        reward = _fitted(caller, "reward", reward, dtype, future)
    return reward, terminated, discount


def _discounted(future: Value, reward: Value, terminated: Value, discount: Value) -> Value:
    if terminated is not False:
        future = np.where(terminated, 0, future)  # multiplying by 0 would let a NaN through
    return reward + discount * future


def _backup(caller: str, reward: Any, future: Value, terminated: Any, discount: Any) -> Value:
    """Return r + γ · future."""
    return _discounted(future, *_checked(caller, reward, future, terminated, discount))


def _target(caller: str, parts: _Parts, semi_gradient: bool, choices: Value = None) -> Tensor:
    """Return r + γ · future as a target, with a note of its parts for derivations to show."""
    reward, discount, future, terminated, name, meaning = parts
    reward, terminated, discount = _checked(caller, reward, future, terminated, discount)
    kept = (_kept(reward), _kept(discount), _kept(future), _kept(terminated))
    if RECORDS_ALL.get():
        reward, discount = _named(reward, "r", future.dtype), _named(discount, "γ", future.dtype)
        terminated = _named(terminated, "terminated", _FLAG)
        future = identity(as_tensor(future)).named(name)
    value = _discounted(future, reward, terminated, discount)
    if semi_gradient:
        fresh = new_node(value) if type(value) is ndarray else as_tensor(value)
        target = apply(stop_gradient, (fresh,), {"reason": TD_TARGET})
    else:
        target = as_tensor(value).named(RESIDUAL_TARGET)
    target.backup = Backup(*kept, name, meaning, None if future.ndim else _kept(choices))
    return target


def _kept(part: Any) -> Value:
    """Return a value that holds no graph, and that the caller cannot edit later."""
    if type(part) is ndarray:
        return part.copy()
    return part.data if isinstance(part, Tensor) else part


def _named(part: Any, name: str, dtype: np.dtype[Any]) -> Tensor:
    return part if isinstance(part, Tensor) else Tensor(part, name=name, dtype=dtype)


def _floats(values: Any, semi_gradient: bool) -> Value:
    """Return a Tensor where its gradient is wanted, and else plain values, which are quicker."""
    if not isinstance(values, Tensor):
        values = as_operand(values)
    if semi_gradient and isinstance(values, Tensor) and not RECORDS_ALL.get():
        values = values._plain()
    return values if values.dtype.kind == "f" else _in_dtype(values, np.dtype(float))


def _in_dtype(values: Any, dtype: np.dtype[Any]) -> Value:
    values = as_operand(values)
    return values if values.dtype == dtype else values.astype(dtype)


def _fitted(caller: str, name: str, given: Any, dtype: np.dtype[Any], next_value: Value) -> Value:
    values = checks.flags(name, given) if dtype.kind == "b" else _in_dtype(given, dtype)
    if values.ndim:
        _same_shape(caller, name, values, "next value", next_value)
    return values


def _action_values(caller: str, next_q: Any, semi_gradient: bool) -> Value:
    values = _floats(next_q, semi_gradient)
    if not values.ndim or not values.shape[-1]:
        raise ShapeError(
            f"{caller} needs a value for each action along the last axis, and got shape "
            f"{values.shape}. For one next value, use td_target."
        )
    return values


def _steps(caller: str, rewards: Any, values: Value, terminated: Any, truncated: Any) -> Value:
    """Return the rewards and both flags in the shape of the values, the last step as truncated."""
    rewards = _in_dtype(rewards, values.dtype)
    _same_shape(caller, "reward", rewards, "next value", values)
    if not values.ndim or not len(values):
        raise ShapeError(f"{caller} needs one or more steps, and got shape {values.shape}.")
    last = np.zeros(values.shape, bool)
    last[-1] = True
    terminated, truncated = (
        np.broadcast_to(_fitted(caller, name, flags, last.dtype, values), values.shape)
        for name, flags in (("terminated flag", terminated), ("truncated flag", truncated))
    )
    return rewards, terminated, truncated | last


def _same_shape(caller: str, name: str, a: Value, other: str, b: Value) -> None:
    if a.shape == b.shape:
        return
    advice = "They must be the same."
    if caller == "q_target" and a.ndim > b.ndim:
        advice += " q_target takes the max itself, so give it the values of all actions."
    for label, longer, shorter in ((name, a, b), (other, b, a)):
        if longer.shape == (*shorter.shape, 1):
            both = np.broadcast_shapes(a.shape, b.shape)
            index = ", ".join([*":" * shorter.ndim, "0"])
            advice = f"They would broadcast to {both}. Index the {label} with [{index}]."
    raise ShapeError(
        f"{caller} got a {name} of shape {a.shape} and a {other} of shape {b.shape}. {advice}"
    )
