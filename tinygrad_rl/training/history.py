"""What ``fit`` returns."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

Reason: TypeAlias = Literal["epochs", "target_loss", "patience", "callback", "divergence"]


@dataclass(repr=False)
class History:
    """What was measured. Each list has one entry for each epoch."""

    #: The loss over the training data, each batch measured just before its step.
    loss: list[float] = field(default_factory=list)
    #: The loss over the validation data, after the epoch. Empty without validation data.
    validation_loss: list[float] = field(default_factory=list)
    #: Each metric after the epoch, on the validation data, or else on the training data.
    metrics: dict[str, list[float]] = field(default_factory=dict)
    #: What each ``record`` function returned. An extra entry 0 is from before training.
    recorded: dict[str, list[Any]] = field(default_factory=dict)
    #: Why training stopped, or None while it runs.
    stopped: Reason | None = None
    #: The epoch with the lowest validation loss, counted from 1.
    best_epoch: int | None = None

    @property
    def epochs(self) -> int:
        """The number of epochs done."""
        return len(self.loss)

    def latest(self) -> str:
        """Return the last epoch's figures as one line."""
        series = {"loss": self.loss, "validation_loss": self.validation_loss, **self.metrics}
        return ", ".join(f"{name}={values[-1]:.4g}" for name, values in series.items() if values)

    def __repr__(self) -> str:
        parts = [f"epochs={self.epochs}", self.latest(), f"stopped={self.stopped!r}"]
        return f"History({', '.join(filter(None, parts))})"
