"""TD-Gammon (Tesauro, 1995): a network learns backgammon by playing itself, with TD(λ).

V(s) is the chance that the player who has just moved goes on to win. A player makes the move with
the highest V, and the dice do all the exploring. The next position is the opponent's, so

    δ = (1 − V(s′)) − V(s)        e ← −λ e + ∇V(s)        w ← w + lr · δ · e

with the target 1 after the winning move. The trace changes sign with the player.
"""

import time
from collections.abc import Iterator

import numpy as np

import tinygrad_rl as tg
from examples.gammon import rules
from tinygrad_rl import nn

HIDDEN, TRACE_DECAY = 128, 0.7
GAMES_AT_ONCE = 128
#: Tesauro's four inputs for n checkers on a point: n ≥ 1, n ≥ 2, n ≥ 3, and half of the rest.
UNITS = np.array([[n >= 1, n >= 2, n >= 3, max(n - 3, 0) / 2] for n in range(16)], np.float32)


def features(boards: np.ndarray) -> np.ndarray:
    """Return 196 inputs for each board: the points of both players, their bars, and borne off."""
    points = UNITS.take(boards[:, :, 1:25], axis=0).reshape(-1, 192)
    bars, off = boards[:, :, rules.BAR] / 2, boards[:, :, rules.OFF] / 15
    return np.concatenate([points, bars, off], axis=1, dtype=np.float32)


def new_network(rng: np.random.Generator | None = None) -> nn.MLP:
    return nn.MLP([196, HIDDEN, 1], "sigmoid", "sigmoid", rng=rng)


def greedy(net: nn.Module) -> rules.Player:
    """Return the player who scores a move by V. Its moves go through one compiled shape."""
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


def step_size(games: int) -> float:
    return 0.1 / (1 + games / 100_000)


def train(net: nn.Module, rng: np.random.Generator) -> Iterator[int]:
    """Learn without end. Yield the number of games after each."""
    weights = dict(net.named_parameters())
    traces = {name: tg.Parameter(0 * w.data, requires_grad=False) for name, w in weights.items()}

    @tg.jit
    @tg.no_grad()
    def update(position, next_position, is_last, lr):
        value, gradient = tg.value_and_grad(lambda net: net(position)[0])(net)
        delta = np.where(is_last, 1, 1 - net(next_position)[0]) - value
        for name, w in weights.items():
            e = gradient[name] - TRACE_DECAY * traces[name]
            w.assign(w + lr * delta * e)
            traces[name].assign(np.where(is_last, 0, e))

    for games, boards in enumerate(self_play(net, rng), 1):
        positions = features(boards)
        update.scan(positions, np.roll(positions, -1, 0), rules.has_won(boards), step_size(games))
        yield games


def train_for(learning: Iterator[int], minutes: float) -> int:
    """Go on learning for some minutes of processor time, and return the games played in all."""
    end = time.process_time() + 60 * minutes
    return next(games for games in learning if time.process_time() >= end)
