"""The parts of a DQN that a user can replace, and what it makes in place of those not given."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.nn import Module
from tinygrad_rl.optim import Adam, Optimizer
from tinygrad_rl.rl import spaces
from tinygrad_rl.rl.prioritized import PrioritizedReplay
from tinygrad_rl.rl.replay import ReplayBuffer
from tinygrad_rl.rl.settings import DQNSettings


class Parts(NamedTuple):
    """What the user has given. None stands for the default."""

    q: Module | None
    loss: Callable[..., Any] | None
    optimizer: Any
    replay: ReplayBuffer | None

    def names(self) -> list[str]:
        """Return the parts that a checkpoint cannot make again."""
        known = (type(None), ReplayBuffer, PrioritizedReplay)
        return [name for name, part in self._asdict().items() if type(part) not in known]

    def settings(self, layout: spaces.Layout, chosen: dict[str, Any]) -> DQNSettings:
        """Return the chosen settings, with those that the replay decides, and the defaults."""
        if not (self.replay is None or isinstance(self.replay, ReplayBuffer)):
            raise ArgumentError(
                "replay must be a ReplayBuffer, such as rl.PrioritizedReplay(100_000), and got "
                f"{self.replay!r:.60}."
            )
        fixed = {} if self.replay is None else self.replay.fixed_settings()
        for name, value in fixed.items():
            if chosen.get(name, value) != value:
                raise ArgumentError(
                    f"The agent has {name}={chosen[name]}, and its replay has {value}. Make them "
                    "the same."
                )
        return DQNSettings.for_observations(layout, **chosen | fixed)

    def make_replay(self, layout: spaces.Layout, settings: DQNSettings) -> ReplayBuffer:
        """Return the replay, set up for an agent."""
        replay = ReplayBuffer(settings.replay_size) if self.replay is None else self.replay
        if not replay.added:
            replay.n_step, replay.discount = settings.n_step, settings.discount
            replay.stack, replay.interleaved = spaces.stack_of(layout)
        return replay

    def make_optimizer(
        self, q: Module, settings: DQNSettings, has_lr: bool
    ) -> tuple[Optimizer, DQNSettings]:
        """Return the optimizer, and the settings with its step size unless ``lr`` was chosen."""
        made = Adam if self.optimizer is None else self.optimizer
        if isinstance(made, type):
            made = made(q.parameters(), lr=settings.lr)
        elif callable(made):
            made = made(q.parameters())
        if not isinstance(made, Optimizer) or not set(made.params) & set(q.parameters()):
            raise ArgumentError(
                "optimizer must give an Optimizer of the agent's network, as optim.RMSprop and "
                f"lambda params: optim.SGD(params, lr=0.1) do, and got {made!r:.60}."
            )
        return made, settings if has_lr else replace(settings, lr=made.lr)
