"""TD-Gammon (Tesauro, 1995): a network learns backgammon by playing itself, with TD(λ).

V(s) is the chance that the player who has just moved goes on to win. A player makes the move with
the highest V, and the dice do all the exploring. The next position s′ is the opponent's, so the
target for V(s), its λ-return, is

    G(s) = 1 − ((1 − λ) V(s′) + λ G(s′))

and 1 after the winning move. This is the forward view of TD(λ): over a game, with the
weights held still, the steps (G − V) ∇V add up to the same as the steps δ · e of an eligibility
trace. It lets the network learn from many positions at once.
"""

import itertools
import time
from collections.abc import Callable, Iterator

import numpy as np

import tinygrad_rl as tg
from examples.gammon import rules
from tinygrad_rl import nn, optim

HIDDEN, LAMBDA, LR = (256, 128), 0.6, 1e-3
GAMES_AT_ONCE, GAMES_PER_ROUND, BATCH = 256, 64, 256
#: Tesauro's four inputs for n checkers on a point: n ≥ 1, n ≥ 2, n ≥ 3, and half of the rest.
UNITS = np.array([[n >= 1, n >= 2, n >= 3, max(n - 3, 0) / 2] for n in range(16)], np.float32)


def features(boards: np.ndarray) -> np.ndarray:
    """Return 196 inputs for each board: the points of both players, their bars, and borne off."""
    points = UNITS.take(boards[:, :, 1:25], axis=0).reshape(-1, 192)
    bars, off = boards[:, :, rules.BAR] / 2, boards[:, :, rules.OFF] / 15
    return np.concatenate([points, bars, off], axis=1, dtype=np.float32)


def new_network(rng: np.random.Generator | None = None) -> nn.MLP:
    """Return a network whose output is the log-odds of a win: V is its sigmoid."""
    return nn.MLP([196, *HIDDEN, 1], "relu", rng=rng)


def greedy(net: nn.Module) -> rules.Player:
    """Return the player who scores a move by its log-odds. Moves go through one compiled shape."""
    value = tg.jit(tg.no_grad()(net))

    def player(before: np.ndarray, after: np.ndarray) -> np.ndarray:
        padded = np.resize(after, (len(after) + -len(after) % 128, 2, 26))
        return value.scan(features(padded).reshape(-1, 128, 196)).data.ravel()[: len(after)]

    return player


def self_play(net: nn.Module, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield game after game, each as the boards after its moves."""
    player, boards = greedy(net), np.tile(rules.START, (GAMES_AT_ONCE, 1, 1))
    histories: list[list[np.ndarray]] = [[] for _ in boards]
    while True:
        after = rules.move(player, boards, rules.roll(rng, boards))
        for history, board in zip(histories, after, strict=True):
            history.append(board)
        boards = after[:, ::-1].copy()
        for game in np.flatnonzero(rules.has_won(after)):
            yield np.array(histories[game])
            histories[game], boards[game] = [], rules.START


def lambda_returns(values: np.ndarray, is_last: np.ndarray) -> np.ndarray:
    """Return G for each position of some games, laid end to end."""
    returns = np.ones_like(values)
    for t in np.flatnonzero(~is_last)[::-1]:
        returns[t] = 1 - ((1 - LAMBDA) * values[t + 1] + LAMBDA * returns[t + 1])
    return returns


def learner(net: nn.Module, rng: np.random.Generator) -> Callable[[float], None]:
    """Return a function that plays a round of games, and learns from it at a given step size."""
    opt, log_odds, games = optim.Adam(net.parameters(), LR), greedy(net), self_play(net, rng)

    @tg.jit
    def update(positions, returns):
        # The slope of this loss in the log-odds is V − G.
        opt.minimize(nn.binary_cross_entropy_with_logits(net(positions)[:, 0], returns))

    def learn(lr: float) -> None:
        boards = np.concatenate(list(itertools.islice(games, GAMES_PER_ROUND)))
        returns = lambda_returns(tg.sigmoid(log_odds(boards, boards)), rules.has_won(boards))
        batches = rng.choice(len(boards), (len(boards) // BATCH, BATCH), replace=False)
        opt.lr = lr
        update.scan(features(boards)[batches], returns[batches])

    return learn


def train(net: nn.Module, rng: np.random.Generator, stops: list[float]) -> Iterator[int]:
    """Yield the games played so far at each stop, given in rising minutes of processor time.

    The step size falls to 0 at the last stop: only small steps average out the luck of the dice.
    """
    learn, minutes, games = learner(net, rng), 0.0, 0
    for stop in stops:
        while minutes < stop:
            start = time.process_time()
            learn(LR * (1 - minutes / stops[-1]))
            minutes += (time.process_time() - start) / 60
            games += GAMES_PER_ROUND
        yield games
