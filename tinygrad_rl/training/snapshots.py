"""Going back to an earlier moment of training."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from tinygrad_rl.core import Parameter, Setting
from tinygrad_rl.optim import Optimizer
from tinygrad_rl.optim.lr_scheduler import LRScheduler
from tinygrad_rl.state.contents import GENERATORS, random_state, reachable, set_random_state
from tinygrad_rl.state.isolation import remember
from tinygrad_rl.training.examples import all_finite
from tinygrad_rl.training.inference import Measure, Model, modules_of

#: The values of the Parameters, the Settings and the generators. None of them needs a copy.
Snapshot: TypeAlias = tuple[list[Any], list[Any], list[Any]]


class TrainingState:
    """All that a step changes: weights, buffers, the optimizer and random generators."""

    def __init__(
        self, model: Model, loss: Measure, optimizer: Optimizer, schedule: LRScheduler | None
    ) -> None:
        self._optimizer, self._schedule = optimizer, schedule
        self._modules = modules_of(model, loss)
        held = list(reachable([model, loss, vars(optimizer)]).values())
        self._parameters = [value for value in held if isinstance(value, Parameter)]
        self._settings = [value for value in held if isinstance(value, Setting)]
        self._generators = [value for value in held if isinstance(value, GENERATORS)]
        # A mask that holds −inf from the start is no sign of divergence.
        self._watched = [p for p in optimizer.params if all_finite(p.data)]

    def snapshot(self) -> Snapshot:
        """Return the present moment, cheaply enough to do so before every step."""
        return (
            [p._array for p in self._parameters],  # .data would add a tenth to a small step
            [setting.value for setting in self._settings],
            [random_state(generator) for generator in self._generators],
        )

    def restore(self, snapshot: Snapshot) -> None:
        """Go back to a moment, and forget the gradients."""
        self._set(snapshot)
        self._optimizer.zero_grad()

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Undo what calls that only try the model out do to its buffers and generators."""
        snapshot = self.snapshot()
        try:
            yield
        finally:
            self._set(snapshot)

    def _set(self, snapshot: Snapshot) -> None:
        arrays, numbers, random_states = snapshot
        for parameter, array in zip(self._parameters, arrays, strict=True):
            parameter.adopt(array)
        for setting, number in zip(self._settings, numbers, strict=True):
            setting.value = number
        for generator, state in zip(self._generators, random_states, strict=True):
            set_random_state(generator, state)

    def remember(self) -> Callable[[], None]:
        """Return a function that goes back to now, also in what changes only between epochs."""
        snapshot = self.snapshot()
        restore_model = remember(self._modules)
        states = [(part, part.state_dict()) for part in (self._optimizer, self._schedule) if part]

        def go_back() -> None:
            restore_model()
            for part, state in states:
                part.load_state_dict(state)
            self.restore(snapshot)

        return go_back

    def is_finite(self) -> bool:
        """Tell whether no weight has become inf or NaN."""
        return all(all_finite(p._array) for p in self._watched)
