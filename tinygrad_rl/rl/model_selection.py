"""Keeping the best weights, since Q-learning can get worse as well as better.

The highest of several noisy scores is too high. So the episodes that choose the weights are never
those that are reported for them, and an earlier leader must win again on new episodes to stay.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tinygrad_rl.nn import Module
from tinygrad_rl.rl.evaluation import Evaluation, Rollout
from tinygrad_rl.rl.network_state import NetworkState
from tinygrad_rl.training.plain_data import same

#: Plays with the network's present weights. Equal numbers give equal seeds.
Games = Callable[[int], Iterator[Rollout]]
#: Fewer episodes say too little about their own spread.
_ENOUGH_TO_JUDGE = 4
#: A play-off looks this often at whether a lead is this many standard errors. Between equal
#: policies it then finds one about once in 40 times.
_LOOKS, _EVIDENCE = 3, 2.3


class Score(NamedTuple):
    """An evaluation during training: when it was, the mean return, and over how many episodes."""

    step: int
    mean: float
    episodes: int


def measure(games: Iterator[Rollout], episodes: int, steps: int, least: int = 1) -> Evaluation:
    """Play up to some episodes, within a budget of steps.

    The episode that overruns the budget is left out, as long ones are likelier to. That keeps the
    mean unbiased.
    """
    played: list[Rollout] = []
    for game in itertools.islice(games, episodes):
        steps -= game.length
        if steps >= 0 or len(played) < least:
            played.append(game)
        if steps <= 0 and len(played) >= least:
            break
    return Evaluation.of(played)


@dataclass
class Selection:
    """The scores so far, the best weights, and the latest ones while the network holds the best."""

    scores: list[Score] = field(default_factory=list)
    #: The leading weights, their score on episodes that decided nothing, and its standard error.
    best_weights: dict[str, Any] | None = None
    best: Score | None = None
    error: float = math.nan
    latest_weights: dict[str, Any] | None = None
    #: The mean and the standard error by which the leader came to lead.
    bar: tuple[float, float] = (-math.inf, 0.0)
    #: Whether the leader is the last to be evaluated, or is clearly better than that.
    is_clear: bool = True

    def consider(
        self, q: Module, step: int, games: Games, episodes: int, budget: int, *, is_last: bool
    ) -> Evaluation | None:
        """Score the weights. If they take the lead, return their evaluation on new episodes."""
        result = measure(games(0), episodes, budget)
        self.scores.append(Score(step, result.mean, len(result.returns)))
        gap = self.bar[0] - result.mean
        if gap >= 0 and not is_last:
            self.is_clear = gap > 3 * math.hypot(self.bar[1], result.error) or not gap
            return None
        self.is_clear = True
        if gap > 0 and self._wins_play_off(q, games, episodes, budget):
            return None
        fresh = measure(games(1), episodes, budget)
        self.best_weights, self.bar = NetworkState(q).read(), (result.mean, result.error)
        self.best, self.error = Score(step, fresh.mean, len(fresh.returns)), fresh.error
        return fresh

    def _wins_play_off(self, q: Module, games: Games, episodes: int, budget: int) -> bool:
        """Tell whether the leader beats the network's weights, when both play the same seeds."""
        assert self.best_weights is not None
        episodes, leads = max(episodes, _ENOUGH_TO_JUDGE), list[float]()
        for look in range(2, 2 + _LOOKS):
            later = measure(games(look), episodes, budget, _ENOUGH_TO_JUDGE).returns
            with NetworkState(q).holding(self.best_weights):
                earlier = measure(games(look), len(later), budget, _ENOUGH_TO_JUDGE).returns
            leads += (earlier - later[: len(earlier)]).tolist()
            count, lead = len(leads), np.mean(leads)
            student = 1 + (_EVIDENCE**2 + 1) / (4 * (count - 1))  # few episodes need a wider lead
            if lead > _EVIDENCE * student * np.std(leads, ddof=1) / math.sqrt(count):
                return True
            if lead <= 0:
                break
        return False

    def show_best(self, q: Module) -> None:
        """Put the leader into the network, and set the latest weights aside."""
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
                self.bar = Selection.bar
        self.latest_weights = None


def is_like_chance(result: Evaluation, chance: Evaluation) -> bool:
    """Tell whether noise could hide a difference from the results of random actions."""
    noise = math.hypot(*np.nan_to_num([result.error, chance.error]))
    always_wins = result.returns.min() > chance.returns.max()  # however widely chance scatters
    return abs(result.mean - chance.mean) < 2 * noise and not always_wins


def doubt_about(result: Evaluation, chance: Evaluation) -> str | None:
    """Return why a policy seems to have learned nothing, given the results of random actions."""
    if is_like_chance(result, chance):
        ours, theirs = (f"{x.mean:.4g} ± {np.nan_to_num(x.error):.2g}" for x in (result, chance))
        return f"its mean return of {ours} cannot be told from the {theirs} that random actions get"
    if result.mean <= chance.mean:
        return f"its mean return is {result.mean:.4g}, and random actions get {chance.mean:.4g}"
    if result.mean < 0 and not result.std and not result.terminated:
        return f"each of its episodes runs out of time, with a return of {result.mean:.4g}"
    return None
