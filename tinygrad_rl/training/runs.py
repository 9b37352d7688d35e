"""What a sweep returns."""

import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.training.history import History

_MOST_ROWS_SHOWN = 40


@dataclass(frozen=True)
class Run:
    """One call of the swept function: its settings, and its value or its error."""

    settings: Mapping[str, Any]
    value: Any = None
    error: BaseException | None = None
    seconds: float = 0.0

    @property
    def label(self) -> str:
        """The settings as one line: ``lr=0.1, seed=3``."""
        return ", ".join(f"{name}={_brief(value)}" for name, value in self.settings.items())


class Runs(tuple[Run, ...]):
    """The runs of a sweep, in the order of the grid. It prints as a table."""

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Runs(found) if isinstance(index, slice) else found

    @property
    def successes(self) -> "Runs":
        """The runs that returned."""
        return Runs([run for run in self if run.error is None])

    @property
    def failures(self) -> "Runs":
        """The runs that raised an error, or whose process died."""
        return Runs([run for run in self if run.error is not None])

    @property
    def values(self) -> list[Any]:
        """What each run returned. If one failed, this raises its error: see ``successes``."""
        for run in self:
            if run.error is not None:
                raise run.error
        return [run.value for run in self]

    def grouped(self, setting: str) -> dict[Any, "Runs"]:
        """Split the runs by the value of one setting."""
        groups: dict[Any, list[Run]] = {}
        for run in self:
            if setting not in run.settings:
                raise ArgumentError(f"The run {run.label} has no setting {setting!r}.")
            value = run.settings[setting]
            groups.setdefault(tuple(value) if isinstance(value, list) else value, []).append(run)
        return {value: Runs(runs) for value, runs in groups.items()}

    def best(self, key: Callable[[Any], Any] | str | None = None, *, highest: bool = False) -> Run:
        """Return the run with the lowest score, or the highest. Failures and NaN never win.

        The score is the run's value, ``value[key]`` for text, or ``key(value)``.
        """
        scored = []
        for run in self.successes or self:
            value = Runs([run]).values[0]  # with no success, this raises the first error
            if isinstance(value, History) and not callable(key):
                raise ArgumentError(
                    "best() needs one number for each run, and a History has one for each epoch. "
                    "Write best(lambda history: history.loss[-1]), or min(history.validation_loss)."
                )
            score = value if key is None else value[key] if isinstance(key, str) else key(value)
            if np.shape(score) != () or not isinstance(np.asarray(score).item(), numbers.Real):
                raise ArgumentError(
                    f"best() needs one number for each run, and got {_brief(score)}. Pick one "
                    'with a key, as in best("loss") or best(lambda value: value[0]).'
                )
            if not np.isnan(score):
                scored.append((float(score), run))
        if not scored:
            raise ArgumentError("No run has a score that is a number.")
        return (max if highest else min)(scored, key=lambda pair: pair[0])[1]

    def __repr__(self) -> str:
        shown = self[:_MOST_ROWS_SHOWN]
        names = list(dict.fromkeys(name for run in shown for name in run.settings))
        rows = [[*names, "value"]]
        for run in shown:
            cells = [_brief(run.settings.get(name, "")) for name in names]
            rows.append([*cells, f"failed: {run.error!r:.70}" if run.error else _brief(run.value)])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        if len(self) > len(shown):
            lines.append(f"... and {len(self) - len(shown)} more")
        return "\n".join(lines)


def _brief(value: Any) -> str:
    if isinstance(value, (float, np.floating)):
        return f"{value:.6g}"
    if isinstance(value, dict):
        text = ", ".join(f"{key}={_brief(item)}" for key, item in value.items())
    else:
        text = " ".join(str(getattr(value, "__name__", value)).split())
    return text if len(text) <= 70 else f"{text[:67]}..."
