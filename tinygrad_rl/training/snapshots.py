"""Going back to an earlier moment of training."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_rl.core import Parameter
from tinygrad_rl.nn import Module
from tinygrad_rl.optim import Optimizer
from tinygrad_rl.training.examples import all_finite


def generators_of(model: Any) -> dict[str, np.random.Generator]:
    """Return the generators that a model's modules hold as attributes, by path: ``2.rng``."""
    return {
        f"{path}.{name}".lstrip("."): value
        for path, module in (model.named_modules() if isinstance(model, Module) else [])
        for name, value in vars(module).items()
        if isinstance(value, np.random.Generator)
    }


@dataclass(frozen=True)
class Snapshot:
    """One moment. Values never change, so it holds them and needs no copies."""

    values: list[Any]
    optimizer: dict[str, Any]
    random_states: list[Any]


class TrainingState:
    """All that a step changes: weights, buffers, the optimizer and Dropout's generators."""

    def __init__(self, model: Any, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        stored = model._stored() if isinstance(model, Module) else {}
        self.names: dict[Parameter, str] = {
            p: str(p.name or f"parameter {k}") for k, p in enumerate(optimizer.params)
        } | {p: path for path, p in stored.items()}
        # A mask that holds −inf from the start is no sign of divergence.
        self._watched = [p for p in optimizer.params if all_finite(p.data)]
        self._generators = [rng.bit_generator for rng in generators_of(model).values()]

    def snapshot(self) -> Snapshot:
        """Return the present moment."""
        return Snapshot(
            [p._array for p in self.names],
            self._optimizer.state_dict(),
            [generator.state for generator in self._generators],
        )

    def restore(self, snapshot: Snapshot) -> None:
        """Go back to a moment."""
        self._optimizer.load_state_dict(snapshot.optimizer)
        for parameter, value in zip(self.names, snapshot.values, strict=True):
            parameter._array = value
        for generator, state in zip(self._generators, snapshot.random_states, strict=True):
            generator.state = state

    def is_finite(self) -> bool:
        """Tell whether no weight has become inf or NaN."""
        return all(all_finite(p._array) for p in self._watched)
