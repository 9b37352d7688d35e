"""Keeping the best weights, since Q-learning can get worse as well as better."""

import itertools
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tinygrad_rl.nn import Module
from tinygrad_rl.rl.evaluation import Rollout
from tinygrad_rl.rl.network_state import NetworkState
from tinygrad_rl.training.plain_data import same

#: Fewer episodes say too little about their own spread.
_ENOUGH_TO_JUDGE = 4
#: An evaluation that has taken this many steps begins no further episode.
STEP_BUDGET = 15_000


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
    #: The highest return of any evaluation episode.
    record: float = -math.inf

    def consider(
        self, q: Module, step: int, games: Iterator[Rollout], episodes: int, *, wins_ties: bool
    ) -> None:
        """Score the weights, and keep them if they beat the best. Stop early once they cannot."""
        bar = self.best.mean if self.best else -math.inf

        def wins(mean: float) -> bool:
            return mean > bar or (wins_ties and mean == bar)

        returns, steps = [], 0
        for game in itertools.islice(games, episodes):
            returns.append(game.reward)
            self.record = max(self.record, game.reward)
            steps += game.length
            if steps >= STEP_BUDGET:
                break
            if len(returns) >= _ENOUGH_TO_JUDGE and not wins(self._hope(returns, episodes)):
                break
        score = Score(step, statistics.fmean(returns), len(returns))
        self.scores.append(score)
        if wins(score.mean):
            self.best, self.best_weights = score, NetworkState(q).read()

    def _hope(self, returns: list[float], episodes: int) -> float:
        """Return the most that the mean is likely to be once all episodes are played."""
        by_spread = np.mean(returns) + 3 * np.std(returns, ddof=1) / math.sqrt(len(returns))
        by_record = statistics.fmean(returns + [self.record] * (episodes - len(returns)))
        return min(float(by_spread), by_record)

    def show_best(self, q: Module) -> None:
        """Put the best weights into the network, and set the latest aside."""
        if self.best_weights is not None:
            state = NetworkState(q)
            self.latest_weights = state.read()
            state.write(self.best_weights)

    def show_latest(self, q: Module) -> None:
        """Undo ``show_best``. Weights that the user has set since then stay, with no score."""
        if self.latest_weights is not None and self.best_weights is not None:
            state, best = NetworkState(q), self.best_weights
            if all(np.array_equal(v, best[path]) for path, v in q.state_dict().items()):
                edited = {
                    k: v for k, v in state.read_plain().items() if not same(v, best.get(k, v))
                }
                state.write(self.latest_weights | edited)
                self.best_weights = best | edited
            else:
                self.best = self.best_weights = None
        self.latest_weights = None
