"""DQN's update: one step on a batch from replay."""

import copy
import math
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_rl.compiler import auto_jit
from tinygrad_rl.compiler.runtime.variant import native_obstacle
from tinygrad_rl.core import Tensor
from tinygrad_rl.nn import huber_loss
from tinygrad_rl.operation import Value
from tinygrad_rl.optim import Adam
from tinygrad_rl.rl.encoder import EncodedQ
from tinygrad_rl.rl.network_state import NetworkState
from tinygrad_rl.rl.qfunctions import Inference
from tinygrad_rl.rl.replay import Batch
from tinygrad_rl.rl.settings import DQNSettings
from tinygrad_rl.rl.targets import double_q_target, q_target


class ReplayLearner:
    """Adam on the Huber loss between Q(s, a) and a target from a slower copy of Q."""

    def __init__(self, q: EncodedQ, settings: DQNSettings, jit: bool | None) -> None:
        self.q, self.settings = q, settings
        self.target = copy.deepcopy(q.form).named("target").eval()
        self._inference = Inference(q.form)
        self.optimizer = Adam(q.parameters(), lr=settings.lr)
        self._states = NetworkState(self.target), NetworkState(q.form)
        self._pairs = list(
            zip(self.target._stored().values(), q.form._stored().values(), strict=True)
        )
        self._step = auto_jit(self.update, jit)
        self._step.expect(math.inf)
        self._owes_advice = jit is None  # auto_jit is quiet where native code is not to be had

    def loss(self, *batch: Value) -> Tensor:
        """Return the loss on the columns of a ``Batch``."""
        states, actions, rewards, next_states, terminated, discounts = batch
        q = self.q.form
        with self._inference():
            next_q = self.target(self.q.inputs(next_states))
            chooser_q = q(self.q.inputs(next_states)) if self.settings.double else None
        if chooser_q is None:
            target = q_target(rewards, next_q, terminated, discounts)
        else:
            target = double_q_target(rewards, next_q, chooser_q, terminated, discounts)
        return huber_loss(q(self.q.inputs(states), actions), target)

    def update(self, *batch: Value) -> Value:
        """Take one step, and return the loss from before it."""
        loss = self.loss(*batch)
        self.optimizer.minimize(loss, max_norm=self.settings.max_grad_norm)
        if self.settings.target_every is None:
            for slow, fast in self._pairs:
                slow.assign(slow.data + self.settings.target_rate * (fast.data - slow.data))
        return loss.data

    def update_on_each(self, batches: Batch) -> NDArray[Any]:
        """Take a step on each of some batches, and return their losses."""
        if self.settings.target_every is None:
            self._copy_plain_values()
        if self._owes_advice and (obstacle := native_obstacle()):
            warnings.warn(f"DQN is learning on NumPy, more slowly. {obstacle}", stacklevel=2)
        self._owes_advice = False
        return np.asarray(self._step.scan(*batches))

    def copy_to_target(self) -> None:
        """Make the target network equal to Q."""
        for slow, fast in self._pairs:
            slow.assign(fast.data)
        self._copy_plain_values()

    def _copy_plain_values(self) -> None:
        target, online = self._states
        target.write_plain(online.read_plain())
