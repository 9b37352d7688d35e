"""Numbers and lists of numbers, as people type them."""

import argparse
import math
import re
from collections.abc import Sequence

from tinygrad_rl.errors import ArgumentError


def number(text: str) -> float:
    """Read one finite number. As an argparse type, its error names the option."""
    try:
        value = float(text.replace("−", "-"))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise argparse.ArgumentTypeError(f"expected a number such as 0.5, and got {text!r}")
    return value


def _pieces(words: Sequence[str], separators: str) -> list[str]:
    inside = re.sub(r"""[\[\](){}'"]""", " ", " ".join(words))
    return re.split(rf"\s*[{separators}]\s*|\s+", inside.strip().rstrip(",").strip())


def numbers(option: str, words: Sequence[str]) -> list[float]:
    """Read a list of numbers.

    >>> numbers("--input", ["[1", "-0.5]"]) == numbers("--input", ["1, -0.5"]) == [1, -0.5]
    True
    """
    try:
        return [number(piece) for piece in _pieces(words, ",;")]
    except argparse.ArgumentTypeError:
        raise ArgumentError(
            f"{option} needs finite numbers, such as 1,0.5, and got {' '.join(words)!r}."
        ) from None


def sizes(option: str, words: Sequence[str]) -> list[int]:
    """Read the sizes of a network's layers.

    >>> sizes("--layers", ["2-2-1"]) == sizes("--layers", ["[2,", "2,", "1]"]) == [2, 2, 1]
    True
    """
    pieces = _pieces(words, ",;x×–-")
    if len(pieces) < 2 or not all(re.fullmatch("[1-9][0-9]{0,11}", piece) for piece in pieces):
        raise ArgumentError(
            f"{option} needs two or more whole numbers from 1 up, from the inputs to the outputs, "
            f"such as 2,2,1, and got {' '.join(words)!r}."
        )
    return list(map(int, pieces))
