"""DQN's update: one step on a batch from replay."""

import copy
import functools
import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_rl.compiler import auto_jit
from tinygrad_rl.compiler.runtime.variant import native_obstacle
from tinygrad_rl.core import Parameter, Tensor, as_tensor
from tinygrad_rl.errors import ArgumentError, ShapeError
from tinygrad_rl.nn import huber_loss
from tinygrad_rl.operation import Value
from tinygrad_rl.optim import Optimizer
from tinygrad_rl.rl.action_masks import RULED_OUT, masked
from tinygrad_rl.rl.encoded_q import EncodedQ
from tinygrad_rl.rl.network_state import NetworkState
from tinygrad_rl.rl.qfunctions import Inference
from tinygrad_rl.rl.replay import ReplayBuffer, as_batch
from tinygrad_rl.rl.settings import DQNSettings
from tinygrad_rl.rl.targets import double_q_target, q_target

#: Batches are drawn many at a time, but no more than this many numbers of them.
_NUMBERS_AT_ONCE = 2**20
#: Fewer updates than this do not repay setting up a native loop.
_WORTH_A_SCAN = 16


@dataclass
class Minibatch:
    """A ``Batch`` as a loss gets it: states are the network's inputs, and rewards in its units."""

    states: Value
    actions: Value
    rewards: Value
    next_states: Value
    terminated: Value
    discounts: Value
    #: True for the actions that the next states allow, or None if the environment has no masks.
    next_masks: Value | None


class ReplayLearner:
    """Descends on the loss between Q(s, a) and a target from a slower copy of Q."""

    def __init__(
        self,
        q: EncodedQ,
        settings: DQNSettings,
        optimizer: Optimizer,
        loss: Callable[..., Any] | None,
        jit: bool | None,
    ) -> None:
        self.q, self.settings, self.optimizer = q, settings, optimizer
        self._ratios = [group["lr"] / (optimizer.lr or 1) for group in optimizer.param_groups]
        self._ratios[0] = 1.0
        self._loss, self._takes_networks = _as_loss(loss, settings)
        self.target = copy.deepcopy(q.form).named("target").eval()
        self._inference = Inference(q.form)
        self._states = NetworkState(self.target), NetworkState(q.form)
        self._pairs = list(
            zip(self.target._stored().values(), q.form._stored().values(), strict=True)
        )
        self._at_once = max(_NUMBERS_AT_ONCE // (settings.batch_size * q.encoder.blank().size), 1)
        self._step = auto_jit(self._update_on, jit)
        self._owes_advice = jit is None  # auto_jit is quiet where native code is not to be had

    def loss(self, *batch: Value) -> Tensor:
        """Return the loss on the columns of a ``Batch``, and on the next masks if they follow."""
        losses = self._losses(*batch)[0]
        return as_tensor(_one_each(losses, batch[1]).mean()) if losses.ndim else losses

    def _losses(self, *columns: Value) -> tuple[Tensor, Value]:
        """Return the loss of each run, and its error."""
        states, actions, rewards, next_states, terminated, discounts, masks = (*columns, None)[:7]
        q, inputs, rewards = self.q.form, self.q.inputs, rewards / self.q.scale.data
        batch = Minibatch(
            inputs(states), actions, rewards, inputs(next_states), terminated, discounts, masks
        )
        if self._takes_networks:
            losses = as_tensor(self._loss(q, self.target, batch))
            return losses, losses.data
        target, prediction = self._td_target(batch), q(batch.states, actions)
        return as_tensor(self._loss(prediction, target)), target.data - prediction.data

    def _td_target(self, batch: Minibatch) -> Tensor:
        with self._inference():  # each call gets a copy, since it may scale its input in place
            next_q = self.target(batch.next_states.copy()).data
            chooser_q = self.q.form(batch.next_states).data if self.settings.double else next_q
        chooser_q, ended = masked(chooser_q, batch.next_masks), batch.terminated
        if self.q.has_users_code:  # a state whose actions are all ruled out has no future
            ended = ended | (chooser_q.max(-1) <= RULED_OUT)
        if self.settings.double:
            return double_q_target(batch.rewards, next_q, chooser_q, ended, batch.discounts)
        return q_target(batch.rewards, chooser_q, ended, batch.discounts)

    def update(self, *columns: Value) -> Value:
        """Take one step, and return the loss from before it.

        A ``Batch`` may be followed by masks and then by weights. With those, return the errors too.
        """
        batch, weights = columns[:7], (*columns, None, None)[7]
        if weights is None:
            loss = self.loss(*batch)
        else:
            losses, errors = self._losses(*batch)
            loss = (_one_each(losses, batch[1]) * weights.astype(losses.dtype)).mean()
        self.optimizer.minimize(loss, max_norm=self.settings.max_grad_norm)
        if self.settings.target_every is None:
            for slow, fast in self._pairs:
                slow.assign(_towards(slow.data, fast, self.settings.target_rate))
        return loss.data if weights is None else (loss.data, errors)

    def _update_on(self, ends: Value, records: Value, masks: Value, weights: Value) -> Value:
        return self.update(*as_batch(ends, records), masks, weights)

    def learn_from(
        self, replay: ReplayBuffer, updates: int, rng: np.random.Generator, progress: float
    ) -> float:
        """Take some steps on batches from a replay, and return their mean loss."""
        if self.q.has_users_code and self.settings.target_every is None:
            self._copy_plain_values()
        if self._owes_advice and (obstacle := native_obstacle()):
            warnings.warn(f"DQN is learning on NumPy, more slowly. {obstacle}", stacklevel=2)
        self._owes_advice = False
        total, left, size = 0.0, updates, self.settings.batch_size
        while left:
            count = min(left, self._at_once) if left >= _WORTH_A_SCAN else 1
            rows, weights = replay.draw(size if count == 1 else (count, size), rng, progress)
            step: Callable[..., Any] = self._step if count == 1 else self._step.scan
            losses = step(*replay.gather(rows), weights)
            if weights is not None:
                losses, errors = losses
                if np.isfinite(errors).all():  # else the agent reports the divergence
                    replay.report(rows, errors)
            total += float(losses if count == 1 else losses.sum(dtype=np.float64))
            left -= count
        return total / updates

    def set_lr(self, lr: float) -> None:
        """Set the step size of the optimizer's first group. Others keep their ratio to it."""
        for group, ratio in zip(self.optimizer._groups, self._ratios, strict=False):
            if group.lr.value != lr * ratio:  # a compiled step would have to fetch it again
                group.lr.value = lr * ratio

    def copy_to_target(self) -> None:
        """Make the target network equal to Q."""
        for slow, fast in self._pairs:
            slow.assign(fast.data)
        self._copy_plain_values()

    def _copy_plain_values(self) -> None:
        target, online = self._states
        target.write_plain(online.read_plain())


def _towards(slow: Value, fast: Parameter, rate: float) -> Value:
    """Move a target network's value. A count or a mask has nothing in between, and is copied."""
    if fast.dtype.kind != "f":
        return fast.data
    if fast.requires_grad:
        return slow + rate * (fast.data - slow)
    is_finite = np.isfinite(slow)
    return np.where(is_finite, slow + rate * (fast.data - np.where(is_finite, slow, 0)), fast.data)


def _one_each(losses: Tensor, actions: Value) -> Tensor:
    if losses.shape != actions.shape:
        raise ShapeError(
            f"The loss must give one number for each of the {len(actions)} transitions, and gave "
            f'shape {losses.shape}. Take no mean: pass reduction="none".'
        )
    return losses


def _as_loss(loss: Any, settings: DQNSettings) -> tuple[Callable[..., Any], bool]:
    """Return a loss that takes no mean if it can help it, and whether it takes the networks."""
    if loss is None:
        loss = functools.partial(huber_loss, delta=settings.huber_delta)
    if not callable(loss) or isinstance(loss, type):
        raise ArgumentError(
            "loss must be a function of (prediction, target), such as nn.mse_loss, or of "
            f"(q, target_network, batch), and got {loss!r:.60}."
        )
    parameters = inspect.signature(getattr(loss, "forward", loss)).parameters
    needed = [p for p in parameters.values() if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    if "reduction" in parameters:
        loss = functools.partial(loss, reduction="none")
    return loss, len(needed) == 3
