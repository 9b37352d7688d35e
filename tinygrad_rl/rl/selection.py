"""Keeping the best weights, since Q-learning can get worse as well as better."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tinygrad_rl.nn import Module
from tinygrad_rl.rl.evaluation import Outcome

#: Fewer episodes say too little about their own spread.
_ENOUGH_TO_JUDGE = 5


class Score(NamedTuple):
    """An evaluation during training: when it was, the mean return, and over how many episodes."""

    step: int
    mean: float
    episodes: int


@dataclass
class Selection:
    """The scores so far, the best weights, and the latest ones while the network holds the best."""

    scores: list[Score] = field(default_factory=list)
    best: Score | None = None
    best_weights: dict[str, Any] | None = None
    latest_weights: dict[str, Any] | None = None

    def consider(self, q: Module, step: int, games: Iterator[Outcome], budget: float) -> None:
        """Score the weights on about ``budget`` steps. On a tie, the later ones win."""
        returns: list[float] = []
        for game in games:
            returns.append(game.reward)
            budget -= game.length
            if budget <= 0 or self._cannot_win(returns):
                break
        score = Score(step, statistics.fmean(returns), len(returns))
        self.scores.append(score)
        if self.best is None or score.mean >= self.best.mean:
            self.best, self.best_weights = score, q.state_dict()

    def _cannot_win(self, returns: list[float]) -> bool:
        count = len(returns)
        if self.best is None or count < _ENOUGH_TO_JUDGE or count % _ENOUGH_TO_JUDGE:
            return False
        hope = np.mean(returns) + 3 * np.std(returns, ddof=1) / math.sqrt(count)
        return bool(hope < self.best.mean)

    def show_best(self, q: Module) -> None:
        """Put the best weights into the network, and set the latest aside."""
        if self.best_weights is not None:
            self.latest_weights = q.state_dict()
            q.load_state_dict(self.best_weights)

    def show_latest(self, q: Module) -> None:
        """Undo ``show_best``. Weights that the user has set since then stay, with no score."""
        if self.latest_weights is not None and self.best_weights is not None:
            if all(np.array_equal(v, self.best_weights[k]) for k, v in q.state_dict().items()):
                q.load_state_dict(self.latest_weights)
            else:
                self.best = self.best_weights = None
        self.latest_weights = None
