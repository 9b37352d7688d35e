"""Two yardsticks: a random player, and Gerry Tesauro's linear player pubeval."""

import json
from pathlib import Path

import numpy as np

from examples.gammon import rules
from tinygrad_rl import ArgumentError

#: pubeval's inputs for a point: one opposing checker; 1, 2 or more, and 3 of its own; the rest.
_UNITS = np.array([[n == -1, n == 1, n >= 2, n == 3, max(n - 3, 0) / 2] for n in range(-15, 16)])


def at_random(rng: np.random.Generator) -> rules.Player:
    return lambda before, after: rng.random(len(after))


def pubeval(path: str | Path) -> rules.Player:
    """Read a JSON file with the weights: the lists "race" and "contact", of 122 numbers each."""
    try:
        weights = json.loads(Path(path).expanduser().read_bytes())
        race, contact = np.array([weights["race"], weights["contact"]], float).reshape(2, 122)
    except (KeyError, TypeError, ValueError) as error:
        wanted = 'JSON with the lists "race" and "contact", of 122 numbers each'
        raise ArgumentError(f"{path} must be {wanted}: {error!r}.") from None

    def player(before: np.ndarray, after: np.ndarray) -> np.ndarray:
        points = after[:, 0, 24:0:-1] - after[:, 1, 1:25]
        bar, off = after[:, 1, rules.BAR] / 2, after[:, 0, rules.OFF] / 15
        inputs = np.column_stack([_UNITS[points + 15].reshape(-1, 120), bar, off])
        have_passed = rules.rearmost(before).sum(1) < 25
        return np.where(have_passed, inputs @ race, inputs @ contact)

    return player
