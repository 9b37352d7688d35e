"""Numbers, lists and settings, as people type them."""

import argparse
import ast
import contextlib
import math
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

from tinygrad_rl.errors import ArgumentError, LimitError

MOST_SEEDS = 10_000
_CONSTANTS = {"true": True, "false": False, "none": None, "inf": math.inf, "nan": math.nan}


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


def _whole(text: str, least: int) -> int:
    digits = re.sub(r",(?=\d{3}(,|$))", "", text.strip())
    if re.fullmatch(r"[1-9]\d{0,2}\.000", digits):
        raise argparse.ArgumentTypeError(f"{text} could be read in two ways. Leave out the point")
    with contextlib.suppress(ValueError, OverflowError):
        number = int(digits) if digits.isdecimal() else float(digits)
        if number == int(number) and number >= least:
            return int(number)
    raise argparse.ArgumentTypeError(f"expected a whole number, {least} or more, and got {text!r}")


def count(text: str) -> int:
    """Read 50000, 50_000, 50,000 or 5e4."""
    return _whole(text, 1)


def seed(text: str) -> int:
    """Read a number from 0."""
    return _whole(text, 0)


def environment_id(text: str) -> str:
    """Read an id or module:id. The module may be in the current folder, as under ``python -m``."""
    if ":" in text and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return text


def seeds(words: Sequence[str], first: int | None) -> list[int]:
    """Read a count of seeds from the first, a range or a list.

    >>> seeds(["3"], 5), seeds(["0-2,", "7"], None)
    ([5, 6, 7], [0, 1, 2, 7])
    """
    parts = " ".join(words).replace(",", " ").split()
    found = [re.fullmatch(r"(\d+)(?:(?:-|\.\.)(\d+))?", part) for part in parts]
    spans = [range(int(m[1]), int(m[2] or m[1]) + 1) for m in found if m]
    if len(words) == 1 and words[0].strip().isdecimal():
        spans = [range(first or 0, (first or 0) + int(words[0]))]
    elif first is not None:
        raise ArgumentError("--seeds already says which seeds to use. Leave out --seed.")
    if not (parts and all(found) and all(spans)):
        raise ArgumentError(
            f"--seeds takes a count (10), a range (0-9) or a list (3,5,8), not {' '.join(words)}."
        )
    if sum(span.stop - span.start for span in spans) > MOST_SEEDS:
        raise LimitError(f"A sweep takes at most {MOST_SEEDS:,} seeds.")
    return list(dict.fromkeys(number for span in spans for number in span))


class _Constants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        name = node.id.lower()
        return ast.Constant(_CONSTANTS[name]) if name in _CONSTANTS else node


def literal(text: str) -> Any:
    """Read a Python literal, in which true, false, none, inf and nan may stand, or else text.

    >>> literal("(TRUE, -inf)"), literal("8x8")
    ((True, -inf), '8x8')
    """
    try:
        return ast.literal_eval(_Constants().visit(ast.parse(text.replace("−", "-"), mode="eval")))
    except (ValueError, SyntaxError, TypeError):
        return text


def assignment(text: str) -> tuple[str, Any]:
    """Read NAME=VALUE."""
    name, equals, value = (part.strip() for part in text.partition("="))
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, and got {text!r}")
    if value.lower() in ("no", "off"):  # as text, Python would take it for true
        raise argparse.ArgumentTypeError(f"""write {name}=false, or "{name}='{value}'" for text""")
    return name.replace("-", "_"), literal(value)


#: The keywords of ``add_argument`` for an option that takes NAME=VALUE pairs.
ASSIGNMENTS: dict[str, Any] = {
    "type": assignment,
    "action": "extend",
    "nargs": "+",
    "default": [],
    "metavar": "NAME=VALUE",
}
