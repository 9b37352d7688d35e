"""The backgammon example: its rules beside OpenSpiel's, its learning, and its commands."""

import itertools
import json

import numpy as np
import pytest

import tinygrad_rl as tg
from examples.gammon import learning, opponents, rules, terminal
from examples.gammon.__main__ import main


def board_of(state, mover):
    """Read an OpenSpiel position, in which player 0 moves from point 0 towards point 23."""
    board, seen = np.zeros((2, 26), np.int8), state.observation_tensor(0)
    for side, player in enumerate((mover, 1 - mover)):
        points = [state.board(player, k) for k in range(24)]
        board[side, 1:25] = points[::-1] if player == 0 else points
        board[side, rules.BAR] = seen[192 + 3 * player]
        board[side, rules.OFF] = 15 - board[side].sum()
    return board


def ends_of_turn(state, mover):
    if state.current_player() != mover:
        return {board_of(state, mover).tobytes()}
    return set().union(*[ends_of_turn(state.child(a), mover) for a in state.legal_actions()])


def test_the_legal_moves_are_openspiels():
    pyspiel, rng, turns = pytest.importorskip("pyspiel"), np.random.default_rng(0), 0
    for _ in range(6):
        state = pyspiel.load_game("backgammon").new_initial_state()
        while not state.is_terminal():
            is_new_turn = state.is_chance_node()
            state.apply_action(rng.choice(state.legal_actions()))
            if is_new_turn and not state.is_chance_node():
                mover = state.current_player()
                dice = np.array(state.observation_tensor(0)[198:], int)
                ours = terminal.choices(board_of(state, mover), dice)
                assert {board.tobytes() for board in ours} == ends_of_turn(state, mover)
                turns += 1
    assert turns > 300


def test_the_opening_roll_is_any_of_the_thirty_that_are_no_double():
    dice = rules.roll(np.random.default_rng(0), np.tile(rules.START, (1000, 1, 1)))
    assert set(map(tuple, dice)) == set(itertools.permutations(range(1, 7), 2))


def test_pubeval_reads_a_point_as_tesauro_does_and_tells_a_race(tmp_path):
    (tmp_path / "w.json").write_text(json.dumps({"contact": [*range(122)], "race": [-1] * 122}))
    player, board = opponents.pubeval(tmp_path / "w.json"), np.zeros((1, 2, 26), np.int8)
    board[0, 0, [23, rules.OFF]], board[0, 1, [22, rules.BAR]] = (5, 3), (1, 2)
    # Point 23 has the inputs 5 to 9, and the opponent's 22 is point 3, with 105 to 109.
    assert player(board, board) == pytest.approx(7 + 9 + 105 + 120 + 121 / 5)
    passed = np.zeros_like(board)
    passed[0, :, 12] = 1
    assert player(passed, passed) == -2


@pytest.mark.parametrize(
    "text", ["race: 1", "[1]", '{"race": []}', '{"race": [1], "contact": [1]}']
)
def test_a_file_that_is_not_pubevals_weights_is_refused(tmp_path, text):
    (tmp_path / "w.json").write_text(text)
    with pytest.raises(ValueError, match=r"w\.json must be JSON with .* 122 numbers"):
        opponents.pubeval(tmp_path / "w.json")


def test_lambda_returns_give_the_step_of_an_eligibility_trace_that_changes_sign():
    rng, is_last = np.random.default_rng(0), np.isin(np.arange(12), [4, 11])
    values, gradients = rng.random(12), rng.normal(size=(12, 3))
    step = trace = np.zeros(3)
    for t in range(12):
        trace = gradients[t] - learning.LAMBDA * trace
        step = step + ((1 if is_last[t] else 1 - values[t + 1]) - values[t]) * trace
        trace = trace * ~is_last[t]
    assert (learning.lambda_returns(values, is_last) - values) @ gradients == pytest.approx(step)


def test_the_step_size_falls_to_zero_over_the_training_time_without_the_stops(monkeypatch):
    seconds, steps = [0], []

    def half_a_minute(lr):
        steps.append(lr / learning.LR)
        seconds.append(30)

    monkeypatch.setattr(learning, "learner", lambda net, rng: half_a_minute)
    monkeypatch.setattr(learning.time, "process_time", lambda: sum(seconds))
    for stop, games in enumerate(learning.train(None, None, [1, 2]), 1):
        assert games == 2 * stop * learning.GAMES_PER_ROUND
        seconds.append(1000)
    assert steps == pytest.approx([1, 0.75, 0.5, 0.25])


def test_a_player_wins_half_of_a_match_against_itself():
    rng = np.random.default_rng(0)
    player = opponents.at_random(rng)
    assert rules.share_won(player, player, 601, rng) == pytest.approx(0.5, abs=0.07)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("gammon") / "net.safetensors"
    net = learning.new_network(rng)
    learn = learning.learner(net, rng)
    for _ in range(24):
        learn(learning.LR)
    tg.save(net, path)
    return str(path)


def test_a_little_self_play_beats_a_random_player(weights):
    net, rng = learning.new_network(), np.random.default_rng(1)
    tg.load(weights, into=net)
    assert rules.share_won(learning.greedy(net), opponents.at_random(rng), 200, rng) >= 0.95


def test_a_move_is_explained_down_to_a_checked_derivation(weights, capsys):
    main(["explain", "3", "1", "--weights", weights])
    shown = capsys.readouterr().out
    assert shown.count("V = 0.") >= 5
    assert "checkers on" in shown
    assert "finite differences" in shown
    assert "✗" not in shown


def test_a_person_can_play_a_whole_game(weights, capsys, monkeypatch):
    answers = itertools.chain(["99", "?"], itertools.repeat("1"))
    monkeypatch.setattr("builtins.input", lambda prompt: next(answers))
    main(["play", "--weights", weights, "--seed", "0"])
    shown = capsys.readouterr().out
    assert "Type 1 to" in shown
    assert "V = 0." in shown
    assert shown.endswith(("It wins.\n", "You win.\n"))
