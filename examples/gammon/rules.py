"""Backgammon without the cube, for many games at once.

A board has two rows: the checkers of the player whose view it is, and the opponent's. Each counts
its own way: 0 is borne off, 1 to 24 are the points, and 25 is the bar. So one player's point p is
the other's 25 − p.
"""

from collections.abc import Callable

import numpy as np

OFF, BAR = 0, 25
PLACES = np.arange(26, dtype=np.int8)
START = np.zeros((2, 26), np.int8)
START[:, [24, 13, 8, 6]] = 2, 5, 3, 5

#: Given the boards before and after each possible move, a player gives each move a score.
Player = Callable[[np.ndarray, np.ndarray], np.ndarray]


def roll(rng: np.random.Generator, boards: np.ndarray) -> np.ndarray:
    """Return two dice for each game. The opening roll is never a double."""
    dice = rng.integers(1, 7, (len(boards), 2))
    opening = (boards == START).all((1, 2))
    dice[opening, 1] = (dice[opening, 0] + rng.integers(5, size=opening.sum())) % 6 + 1
    return dice


def rearmost(checkers: np.ndarray) -> np.ndarray:
    """Return the highest place that holds a checker."""
    return BAR - (checkers[..., ::-1] > 0).argmax(-1)


def _play_die(boards: np.ndarray, die: np.ndarray, highest: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return each way to play one die: which board it is on, the place left, and the new board."""
    own, rear = boards[:, 0], rearmost(boards[:, 0])[:, None]
    is_open = np.zeros((len(boards), 32), bool)  # from place −6 up, so that a shift is a slice
    is_open[:, 7:] = boards[:, 1, 24::-1] < 2
    is_open[:, 6] = rear[:, 0] <= 6
    can_land = np.lib.stride_tricks.sliding_window_view(is_open, 26, 1)[range(len(die)), 6 - die]
    can_land |= (rear == PLACES) & (rear < die[:, None])  # a larger die bears off the rearmost
    lowest = np.where(rear == BAR, BAR, 1).astype(np.int8)
    rows, source = np.nonzero(
        can_land & (own > 0) & (lowest <= PLACES) & (highest[:, None] >= PLACES)
    )

    after, each, target = boards[rows], np.arange(len(rows)), np.maximum(source - die[rows], OFF)
    after[each, 0, source] -= 1
    after[each, 0, target] += 1
    hit = np.flatnonzero((target > OFF) & (after[each, 1, BAR - target] == 1))
    after[hit, 1, BAR - target[hit]] = 0
    after[hit, 1, BAR] += 1
    return rows, source.astype(np.int8), after


def legal_moves(boards: np.ndarray, dice: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the game and the resulting board of every legal move. Some may be there twice.

    A game with no move has its own board as the only result.
    """
    is_double = dice[:, 0] == dice[:, 1]
    game = np.concatenate([np.arange(len(boards)), np.flatnonzero(~is_double)])
    order = np.tile(np.concatenate([dice, dice[~is_double, ::-1]]), 2)
    boards, pips = boards[game], np.zeros(len(game), int)
    # Any move can be played from the back to the front, which spares most repeats.
    highest = np.full(len(game), BAR, np.int8)
    found = [(game, pips, boards)]
    for turn in range(4):
        going = slice(None) if turn < 2 else is_double[game]
        game, pips, order = game[going], pips[going], order[going]
        rows, highest, boards = _play_die(boards[going], order[:, turn], highest[going])
        game, pips, order = game[rows], pips[rows] + order[rows, turn], order[rows]
        found.append((game, pips, boards))

    game, pips, boards = map(np.concatenate, zip(*found, strict=True))
    most = np.zeros(len(dice), int)  # a player must use as much of the roll as can be used
    np.maximum.at(most, game, pips)
    legal = pips == most[game]
    return game[legal], boards[legal]


def has_won(boards: np.ndarray) -> np.ndarray:
    return boards[..., 0, OFF] == 15


def move(player: Player, boards: np.ndarray, dice: np.ndarray) -> np.ndarray:
    """Return the boards after a player's best moves, still in that player's view."""
    game, results = legal_moves(boards, dice)
    scores = np.where(has_won(results), np.inf, player(boards[game], results))
    best, choice = np.full(len(boards), -np.inf), np.empty(len(boards), int)
    np.maximum.at(best, game, scores)
    winners = np.flatnonzero(scores == best[game])
    choice[game[winners]] = winners
    return results[choice]


def _wins(opener: Player, other: Player, games: int, rng: np.random.Generator) -> int:
    """Return how many games the player who opens them wins."""
    boards, is_openers_turn, wins = np.tile(START, (games, 1, 1)), True, 0
    while len(boards):
        boards = move(opener if is_openers_turn else other, boards, roll(rng, boards))
        wins += int(has_won(boards).sum()) * is_openers_turn
        boards, is_openers_turn = boards[~has_won(boards), ::-1], not is_openers_turn
    return wins


def share_won(player: Player, opponent: Player, games: int, rng: np.random.Generator) -> float:
    """Play a match, in which each side opens half of the games."""
    wins = 0
    for start in range(0, games, 500):  # a part at a time, which bounds the memory
        part = min(500, games - start)
        opened, answered = part // 2, part - part // 2
        wins += _wins(player, opponent, opened, rng)
        wins += answered - _wins(opponent, player, answered, rng)
    return wins / games
