"""TD-Gammon: a 198-80-1 network learns backgammon by playing itself, with TD(λ).

The network estimates the chance that player 0 wins from a position. Player 0 makes the move that
leaves it highest, and player 1 the one that leaves it lowest. The dice do all the exploring.

Usage: python -m examples.rl.td_gammon [GAMES]      (needs: pip install open_spiel)
"""

import sys
from collections.abc import Callable, Iterator

import numpy as np

import tinygrad_rl as tg
from tinygrad_rl import nn, optim, rl

try:
    import pyspiel
except ImportError:
    sys.exit("This example needs OpenSpiel's backgammon. Run: pip install open_spiel")

GAME = pyspiel.load_game("backgammon")
Player = Callable[[pyspiel.State], int]


def features(states: list[pyspiel.State], mover: int) -> np.ndarray:
    """Return 198 inputs for each position that a move has left.

    Each player has four units for each of the 24 points, and one each for the bar, the checkers
    borne off, and being next to move. OpenSpiel's last two numbers, the dice, are left out.
    """
    inputs = np.array([state.observation_tensor(0) for state in states], np.float32)[:, :198]
    inputs[:, :192] = tesauro_units(inputs[:, :192].reshape(-1, 4)).reshape(-1, 192)
    moves_again = [state.current_player() == mover for state in states]  # doubles take two moves
    following = np.where(moves_again, mover, 1 - mover)
    inputs[:, 194], inputs[:, 197] = following == 0, following == 1
    return inputs


def tesauro_units(units: np.ndarray) -> np.ndarray:
    """OpenSpiel marks n = 1, 2 or 3 checkers and counts the rest. Tesauro marks n ≥ 1, 2 and 3."""
    extra = units[:, 3:]
    checkers = units[:, :3] @ [[1], [2], [3]] + np.where(extra, extra + 3, 0)
    return np.hstack([checkers >= [1, 2, 3], extra / 2])


def greedy(net: nn.Module) -> Player:
    def choose(state: pyspiel.State) -> int:
        mover, moves = state.current_player(), state.legal_actions()
        results = [state.child(move) for move in moves]
        for move, result in zip(moves, results, strict=True):
            if result.is_terminal():
                return move
        with tg.no_grad():
            chances = net(features(results, mover)).data[:, 0]
        return moves[chances.argmax() if mover == 0 else chances.argmin()]

    return choose


def play(players: list[Player], rng: np.random.Generator) -> Iterator[tuple[pyspiel.State, int]]:
    """Yield the position after each move of one game, and who moved."""
    state = GAME.new_initial_state()
    while not state.is_terminal():
        if state.is_chance_node():
            rolls, chances = zip(*state.chance_outcomes(), strict=True)
            state.apply_action(rng.choice(rolls, p=chances))
        else:
            mover = state.current_player()
            state.apply_action(players[mover](state))
            yield state, mover


def train(games: int = 1000, seed: int = 0) -> nn.MLP:
    rng = np.random.default_rng(seed)
    net = nn.MLP([198, 80, 1], activation="sigmoid", output_activation="sigmoid", rng=rng)
    learner = rl.TDLearner(net, optim.SGD(net.parameters(), lr=0.1), discount=1.0, trace_decay=0.7)
    for _ in range(games):
        before = None
        for state, mover in play([greedy(net)] * 2, rng):
            after, ended = features([state], mover)[0], state.is_terminal()
            if before is not None:
                learner.update(before, float(ended and mover == 0), after, ended)
            before = after
    return net


def wins_against_random(net: nn.Module, games: int = 500, seed: int = 1) -> float:
    """The share of games that the network wins, taking each side in turn."""
    rng, wins = np.random.default_rng(seed), 0
    for game in range(games):
        side = game % 2
        players: list[Player] = [lambda state: rng.choice(state.legal_actions())] * 2
        players[side] = greedy(net)
        *_, (state, _) = play(players, rng)
        wins += state.returns()[side] > 0
    return wins / games


def main(games: int = 1000) -> None:
    for played in (0, games):
        share = wins_against_random(train(played))
        print(f"After {played:,} games it wins {share:.1%} of 500 against a random player.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
