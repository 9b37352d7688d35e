"""Any earlier update, in bounded memory: a few snapshots, and the updates between made again."""

import copy
import math
from typing import Any, Self

from tinygrad_rl.drawing.stepper.scene import Data
from tinygrad_rl.laboratory.experiment import Experiment
from tinygrad_rl.typesetting.labels import number

#: Past so many snapshots, or points of the curve, they are kept half as often.
MOST_SNAPSHOTS, MOST_POINTS = 128, 80


class Timeline:
    """The past of an experiment and, after going back, its future."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment, self.furthest = experiment, 0
        self._stride = self._width = 1
        #: Snapshots by update. Those just after a change by the reader cannot be made again.
        self._changes: dict[int, Any] = {0: experiment.snapshot()}
        self._snapshots: dict[int, Any] = {}
        #: The sum and the number of the scores in each stretch of ``_width`` updates.
        self._scores: dict[int, tuple[float, int]] = {}

    def copy(self) -> Self:
        """Return the timeline as it is now, for undoing."""
        twin = copy.copy(self)
        twin._changes, twin._snapshots = dict(self._changes), dict(self._snapshots)
        twin._scores = dict(self._scores)
        return twin

    def advance(self) -> None:
        """Make the next update."""
        experiment = self.experiment
        score = experiment.advance()
        now = experiment.updates
        if now in self._changes:
            experiment.restore(self._changes[now])
        if now <= self.furthest:
            return
        self.furthest = now
        if score is not None and math.isfinite(score):
            self._add((now - 1) // self._width, score, 1)
        if now > MOST_POINTS * self._width:
            scores, self._scores, self._width = self._scores, {}, 2 * self._width
            for stretch, (total, count) in scores.items():
                self._add(stretch // 2, total, count)
        if now % self._stride == 0:
            self._snapshots[now] = experiment.snapshot()
        if len(self._snapshots) > MOST_SNAPSHOTS:
            self._stride *= 2
            self._snapshots = {k: x for k, x in self._snapshots.items() if k % self._stride == 0}

    def _add(self, stretch: int, total: float, count: int) -> None:
        before = self._scores.get(stretch, (0.0, 0))
        self._scores[stretch] = before[0] + total, before[1] + count

    def note_change(self) -> None:
        """Begin another future here, since the reader has changed a weight or a setting."""
        now = self.experiment.updates
        self._changes = {k: x for k, x in self._changes.items() if k < now}
        self._changes[now] = self.experiment.snapshot()
        if now < self.furthest:
            self._snapshots = {k: x for k, x in self._snapshots.items() if k < now}
            self._scores = {k: x for k, x in self._scores.items() if k < now // self._width}
            self.furthest = now

    def go_to(self, update: int) -> None:
        """Put the experiment where it was after so many updates."""
        known = self._snapshots | self._changes
        self.experiment.restore(known[max(k for k in known if k <= update)])
        while self.experiment.updates < update:
            self.advance()

    def shown(self) -> Data:
        """Return the position, and the curve of mean scores within a unit square."""
        means, window = {}, []
        for stretch, sums in sorted(self._scores.items()):
            window.append(sums)
            while sum(count for _, count in window[1:]) >= self.experiment.scores_in_a_mean:
                del window[0]
            totals, counts = zip(*window, strict=True)
            means[stretch * self._width] = sum(totals) / sum(counts)
        low, high = min(means.values(), default=0.0), max(means.values(), default=0.0)
        length = max(self.furthest, 1)
        points = [
            [round(x / length, 4), round((y / 2 - low / 2) / (high / 2 - low / 2), 4)]
            for x, y in means.items()
            if high / 2 > low / 2
        ]
        curve = {
            "name": self.experiment.score_name,
            "points": points or [[x / length, 0.5] for x in means],
            "low": number(low),
            "high": number(high),
            "now": self.experiment.updates / length,
        }
        return {"updates": self.experiment.updates, "furthest": self.furthest, "curve": curve}
