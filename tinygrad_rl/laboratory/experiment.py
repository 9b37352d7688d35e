"""What the lab needs of its subject, be it a function or an agent."""

import contextlib
import dataclasses
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from tinygrad_rl.arguments import fraction, number
from tinygrad_rl.core import Tensor
from tinygrad_rl.derivation import ElementGraph
from tinygrad_rl.derivation.quantities import Element
from tinygrad_rl.diagnosis import Finding
from tinygrad_rl.drawing.picture import Slide
from tinygrad_rl.drawing.stepper.scene import Data
from tinygrad_rl.errors import ArgumentError

#: Each is filled in with a ``Notation``.
LABELS = {
    "lr": "Step size {0.step_size}",
    "momentum": "Momentum μ",
    "discount": "Discount {0.discount}",
    "epsilon": "Exploration ε",
    "stop_gradient": "Stop the gradient at the target",
}


@dataclasses.dataclass(frozen=True)
class LabSettings:
    """What the reader may change about learning."""

    lr: float = 0.1
    momentum: float = 0.0
    discount: float = 0.99
    epsilon: float = 0.1
    stop_gradient: bool = True

    def __post_init__(self) -> None:
        number("The step size", self.lr)
        number("The momentum", self.momentum, below=1)
        fraction("The discount", self.discount)
        fraction("ε", self.epsilon)


def typed_number(text: str) -> float:
    """Read a finite number as people type it, or copy it from the page.

    >>> typed_number(" −0,5 ")
    -0.5
    """
    if re.fullmatch(r"\s*[-+−]?[1-9]\d{0,2},\d{3}\s*", text):
        readings = f"{text.strip().replace(',', '')} or {text.strip().replace(',', '.')}"
        raise ArgumentError(f"That comma can be read in two ways. Type {readings}.")
    try:
        value = float(text.replace("−", "-").replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ArgumentError(f"Expected a finite number such as 0.5, and got {text!r:.40}.")
    return value


class Experiment(ABC):
    """Something that learns one update at a time, and does the same again from the same state."""

    #: The settings that apply, and what the numbers that ``advance`` returns are.
    adjustable: ClassVar[tuple[str, ...]]
    score_name: str
    #: The least number of them behind a point of the curve, once there are so many.
    scores_in_a_mean = 1
    #: How many updates a saved run makes, unless the caller says.
    recorded_updates: ClassVar[int]
    settings: LabSettings
    updates = 0

    @abstractmethod
    def snapshot(self) -> Any:
        """Return all that changes, with the settings, as a value that stays as it is."""

    @abstractmethod
    def restore(self, snapshot: Any) -> None:
        """Go back to a snapshot."""

    @abstractmethod
    def advance(self) -> float | None:
        """Make one update, or raise ``DivergenceError`` and make none. Return a score, if any."""

    @abstractmethod
    def output(self) -> Tensor:
        """Return the tensor to draw, with its graph."""

    @abstractmethod
    def can_edit(self, node: Tensor) -> bool:
        """Tell whether a node of the latest output's graph can be given another value."""

    @abstractmethod
    def assign(self, node: Tensor, value: Any) -> None:
        """Give such a node another value."""

    @abstractmethod
    def updated(self) -> dict[Tensor, Any]:
        """Return what the next update would make of the nodes that it moves."""

    @abstractmethod
    def findings(self) -> Sequence[Finding]:
        """Return what is wrong with learning now."""

    def adjust(self, settings: LabSettings) -> None:
        """Learn by other settings from here on."""
        self.settings = settings

    def watching(self) -> contextlib.AbstractContextManager[Any]:
        """Return a block for the updates of a run, which may add to the findings."""
        return contextlib.nullcontext()

    def update_slides(self, graph: ElementGraph, chosen: Element | None) -> list[Slide]:
        """Work out the next update, if that takes more than the gradient."""
        return []

    def world(self) -> Data | None:
        """Return what to show beside the network."""
        return None
