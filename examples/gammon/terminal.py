"""Playing against the network in a terminal, and asking it about a move."""

import numpy as np

import tinygrad_rl as tg
from examples.gammon import rules
from examples.gammon.learning import features, greedy
from tinygrad_rl import nn

_UNITS = ("1 or more", "2 or more", "3 or more", "those past 3")
#: What each input of the network stands for, with all points counted as the mover counts them.
INPUTS = [
    *(f"own checkers on {point}: {unit}" for point in range(1, 25) for unit in _UNITS),
    *(f"opposing checkers on {25 - point}: {unit}" for point in range(1, 25) for unit in _UNITS),
    *(
        f"{whose} checkers {where}"
        for where in ("on the bar", "off")
        for whose in ("own", "opposing")
    ),
]


def picture(board: np.ndarray) -> str:
    """Draw a board from its own player's side, whose checkers are x."""

    def half(points: range) -> list[str]:
        held = [(board[0, p], board[1, 25 - p]) for p in points]
        cells = [f"{x}x" if x else f"{o}o" if o else "." for x, o in held]
        return ["".join(f"{text:>4}" for text in row) for row in (points, cells)]

    sides = zip("xo", board, strict=True)
    rest = "    ".join(
        f"{mark}: {row[rules.BAR]} on the bar, {row[rules.OFF]} off" for mark, row in sides
    )
    return "\n".join([*half(range(13, 25)), "", *half(range(12, 0, -1))[::-1], f"  {rest}"])


def notation(before: np.ndarray, after: np.ndarray) -> str:
    """Write a move as "8/5 6/5", with a * for each hit."""
    change, names = after[0] - before[0], {rules.BAR: "bar", rules.OFF: "off"}
    left, reached = (np.repeat(rules.PLACES, np.maximum(n, 0))[::-1] for n in (-change, change))
    steps = [f"{names.get(a, a)}/{names.get(b, b)}" for a, b in zip(left, reached, strict=True)]
    hits = [f" *{25 - point}" for point in np.flatnonzero(after[1] < before[1])]
    return (" ".join(steps) or "no move") + "".join(hits)


def choices(board: np.ndarray, dice: np.ndarray) -> np.ndarray:
    return np.unique(rules.legal_moves(board[None], dice[None])[1], axis=0)


def explanation(net: nn.Module, board: np.ndarray, dice: np.ndarray) -> str:
    """List the best moves, say what sets the first above the second, and derive the main slope."""
    moves = choices(board, dice)
    inputs = features(moves)
    values = tg.sigmoid(net(inputs)).data[:, 0]
    ranking = np.argsort(-values)
    lines = [f"V = {values[k]:.3f}   {notation(board, moves[k])}" for k in ranking[:5]]
    if len(moves) > 1:
        best, second = inputs[ranking[:2]]
        x = tg.Tensor(best, requires_grad=True)
        value = tg.sigmoid(net(x)[0]).named("V")
        value.backward()
        effects = x.grad * (best - second)
        main = [k for k in np.argsort(-abs(effects))[:4] if effects[k]]
        lines += ["", "From the second move to the first, slope × change of each input:"]
        lines += [f"{effects[k]:+.4f}   {INPUTS[k]}, {second[k]:.3g} → {best[k]:.3g}" for k in main]
        lines += ["", str(tg.explain(value, (x, int(main[0]))))] if main else []
    return "\n".join(lines)


def ask(net: nn.Module, board: np.ndarray, dice: np.ndarray) -> np.ndarray:
    """Return the board after the move that the person picks."""
    moves = choices(board, dice)
    print(f"\n{picture(board)}\nYou roll {dice[0]} and {dice[1]}.")
    numbered = {str(number): after for number, after in enumerate(moves, 1)}
    print("\n".join(f"{number:>4}: {notation(board, after)}" for number, after in numbered.items()))
    while (answer := input("Your move's number, or ? for advice: ").strip()) not in numbered:
        print(explanation(net, board, dice) if answer == "?" else f"Type 1 to {len(moves)}.")
    return numbered[answer]


def play(net: nn.Module, rng: np.random.Generator) -> None:
    board, player, is_yours = rules.START, greedy(net), rng.random() < 0.5
    while not rules.has_won(board[::-1]):
        dice = rules.roll(rng, board[None])
        if is_yours:
            after = ask(net, board, dice[0])
        else:
            after = rules.move(player, board[None], dice)[0]
            print(f"It rolls {dice[0]}, and plays, from its side: {notation(board, after)}")
        board, is_yours = after[::-1], not is_yours
    print("It wins." if is_yours else "You win.")
