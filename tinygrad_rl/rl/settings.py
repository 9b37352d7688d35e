"""The settings of DQN. The defaults are one recipe for all environments."""

import dataclasses
import difflib
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tinygrad_rl.arguments import flag, fraction, positive, whole
from tinygrad_rl.errors import ArgumentError


@dataclass(frozen=True)
class DQNSettings:
    """Each is also a keyword of ``DQN``. docs/reinforcement-learning.md describes them."""

    # The default network
    hidden: tuple[int, ...] = (64, 64)
    activation: str = "relu"
    scale_observations: bool = True

    # The target
    discount: float = 0.99
    n_step: int = 5
    double: bool = True
    target_rate: float = 0.01
    target_every: int | None = None

    # The updates
    lr: float = 2e-3
    final_lr_fraction: float = 0.02
    max_grad_norm: float | None = None
    batch_size: int = 64
    replay_size: int = 100_000
    warmup: int = 1000
    train_every: int = 64
    updates: int = 64

    # Exploration
    first_epsilon: float = 1.0
    final_epsilon: float = 0.01
    exploration_fraction: float = 0.2
    max_hold: int = 30

    # Schedules and evaluation
    schedule_steps: int | None = None
    evaluations: int = 10
    evaluation_episodes: int = 50

    def __post_init__(self) -> None:
        def check(names: str, rule: Any, *args: Any) -> None:
            for name in names.split():
                value = getattr(self, name)
                if value is not None or getattr(DQNSettings, name) is not None:
                    object.__setattr__(self, name, rule(name, value, *args))

        check("hidden", _sizes)
        check("scale_observations double", flag)
        check("n_step target_every batch_size replay_size warmup train_every", whole)
        check("updates max_hold schedule_steps evaluation_episodes", whole)
        check("evaluations", whole, 0)
        check("discount target_rate final_lr_fraction", fraction)
        check("first_epsilon final_epsilon exploration_fraction", fraction)
        check("lr target_rate max_grad_norm", positive)
        if not isinstance(self.activation, str):
            raise ArgumentError("activation must be a name. For any other network, pass q=.")

    @classmethod
    def of(cls, **given: Any) -> Self:
        """Like the constructor, but a misspelt name gets a suggestion."""
        names = [field.name for field in dataclasses.fields(cls)]
        for name in given.keys() - names:
            close = difflib.get_close_matches(name, names, 1)
            advice = f"Did you mean {close[0]}?" if close else f"It has {', '.join(names)}."
            raise ArgumentError(f"DQN has no setting {name!r}. {advice}")
        return cls(**given)


def _sizes(name: str, value: Any) -> tuple[int, ...]:
    return tuple(whole(name, size) for size in (value if np.iterable(value) else [value]))
