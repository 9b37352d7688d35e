"""The settings of DQN. The defaults follow the kind of observation, and nothing else."""

import dataclasses
import difflib
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tinygrad_rl.arguments import flag, fraction, positive, whole
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.rl import spaces

#: Labels say nothing of each other, so each state must be visited, and holding an action does not
#: carry the agent anywhere new.
_FOR_LABELS = {"n_step": 1, "max_hold": 1, "exploration_fraction": 0.5, "huber_delta": 10}
#: An update on images costs as much as tens of steps, so there are few, and each must count: a
#: nearer horizon makes the gaps between actions stand out from the noise of the values. Whole
#: returns carry a reward further back, and teach the agent to leave room for a wrong move.
_FOR_IMAGES = {
    "hidden": (64,),
    "discount": 0.97,
    "cut_returns": False,
    "double": False,
    "lr": 7e-4,
    "huber_delta": 10,
    "batch_size": 32,
    "updates": 10,
    "final_epsilon": 0.05,
    "exploration_fraction": 0.1,
    "max_hold": 10,
}
#: Small images get a longer replay: as many as fit in this many bytes, up to a million.
_REPLAY_BYTES = 500_000_000


@dataclass(frozen=True)
class DQNSettings:
    """Each is also a keyword of ``DQN``. docs/dqn.md describes them."""

    # The default network
    hidden: tuple[int, ...] = (64, 64)
    activation: str = "relu"
    convolutional: bool = True

    # What the network is given
    scale_observations: bool = True
    scale_rewards: bool = True
    action_masks: bool = True

    # The target
    discount: float = 0.99
    n_step: int = 5
    cut_returns: bool = True
    double: bool = True
    target_rate: float = 0.01
    target_every: int | None = None

    # The updates
    lr: float = 2e-3
    final_lr_fraction: float = 0.02
    huber_delta: float = 1.0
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
    evaluation_episodes: int = 500

    def __post_init__(self) -> None:
        def check(names: str, rule: Any, *args: Any) -> None:
            for name in names.split():
                value = getattr(self, name)
                if value is not None or getattr(DQNSettings, name) is not None:
                    object.__setattr__(self, name, rule(name, value, *args))

        check("hidden", layer_sizes)
        check("convolutional scale_observations scale_rewards action_masks", flag)
        check("cut_returns double", flag)
        check("n_step target_every batch_size replay_size warmup train_every", whole)
        check("updates max_hold schedule_steps evaluation_episodes", whole)
        check("evaluations", whole, 0)
        check("discount target_rate final_lr_fraction", fraction)
        check("first_epsilon final_epsilon exploration_fraction", fraction)
        check("lr huber_delta target_rate max_grad_norm", positive)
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

    @classmethod
    def for_observations(cls, layout: spaces.Layout, /, **given: Any) -> Self:
        """Return the given settings, and for the rest the defaults that suit some observations."""
        leaves = list(spaces.leaves(layout))
        suited: dict[str, Any] = {}
        if all(leaf["kind"] in spaces.CATEGORICAL for leaf in leaves):
            suited = _FOR_LABELS
        elif any(map(spaces.image_of, leaves)):
            fitting = _REPLAY_BYTES // sum(leaf["low"].nbytes for leaf in leaves)
            suited = _FOR_IMAGES | {"replay_size": min(max(fitting, cls.replay_size), 1_000_000)}
        return cls.of(**suited | given)


def layer_sizes(name: str, value: Any) -> tuple[int, ...]:
    """Return the widths of some layers, of which one may be given as a number."""
    return tuple(whole(name, size) for size in (value if np.iterable(value) else [value]))
