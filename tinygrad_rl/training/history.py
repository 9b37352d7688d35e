"""What ``fit`` returns."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

Reason: TypeAlias = Literal[
    "epochs", "target_loss", "patience", "callback", "divergence", "interrupt", "error"
]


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

    def _add(
        self, validation_loss: float | None, scores: dict[str, float], values: dict[str, Any]
    ) -> None:
        """Add what was measured after the latest epoch."""
        for series, latest in ((self.metrics, scores), (self.recorded, values)):
            for name, value in latest.items():
                series[name].append(value)
        if validation_loss is not None:
            self.validation_loss.append(validation_loss)
            if not self.best_epoch or validation_loss < self.validation_loss[self.best_epoch - 1]:
                self.best_epoch = self.epochs

    def _drop_unmeasured(self, *, has_validation: bool) -> None:
        """Forget an epoch that was trained, if training ended before it was measured."""
        lengths = [len(self.validation_loss)] * has_validation
        lengths += [len(scores) for scores in self.metrics.values()]
        lengths += [len(values) - 1 for values in self.recorded.values()]
        del self.loss[min(lengths, default=self.epochs) :]

    def latest(self) -> str:
        """Return the last epoch's figures as one line."""
        series = {"loss": self.loss, "validation_loss": self.validation_loss, **self.metrics}
        return ", ".join(f"{name}={values[-1]:.4g}" for name, values in series.items() if values)

    def __repr__(self) -> str:
        parts = [f"epochs={self.epochs}", self.latest(), f"stopped={self.stopped!r}"]
        return f"History({', '.join(filter(None, parts))})"
