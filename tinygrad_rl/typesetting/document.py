"""A worked text as blocks of prose, equations and tables, which are the same in every medium."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar

from tinygrad_rl.typesetting.formula import BLANK, Formula, Words

T = TypeVar("T")
#: Words and formulas in turn.
Phrase: TypeAlias = Sequence[str | Formula]


class Equation(NamedTuple):
    """``left = right[0] = right[1]``, then a note. With no left side, it goes on from above."""

    left: Formula | None
    #: A step that is None is skipped.
    right: Sequence[Formula | None]
    note: Phrase = ()
    relation: str = "="

    def sides(self, style: Callable[[Formula], str]) -> list[str]:
        """Spell the steps on the right, but for those that say nothing new."""
        steps = dict.fromkeys(style(step) for step in self.right if step)
        if self.left and len(steps) > 1 and self.relation == "=":
            steps.pop(style(self.left), None)
        return [*steps, *[style(BLANK)] * (self.right.count(BLANK) - 1)]


@dataclass
class Prose:
    phrase: Phrase
    #: Whether it starts a new part, with some room above.
    heading: bool = False
    #: Whether it is an item below a heading, and so indented on a line of its own.
    listed: bool = False


@dataclass
class Equations:
    lines: Sequence[Equation]
    indent: int = 2


@dataclass
class Table:
    """The first row is the head. The first column is aligned left, and the others right."""

    rows: Sequence[Sequence[str | Formula]]


Block: TypeAlias = Prose | Equations | Table


def abridged(
    items: Sequence[T], most: int, lines_of: Callable[[T], list[Equation]]
) -> list[Equation]:
    """Return the lines of some items. Of too many, only the first and last are written."""
    if len(items) <= max(most, 3):
        return [line for item in items for line in lines_of(item)]
    first, last = items[: max(most // 2, 1)], items[-max((most - 1) // 2, 1) :]
    gap = Equation(
        None, [Words(f"… {len(items) - len(first) - len(last):,} more steps …")], relation=""
    )
    return [*abridged(first, most, lines_of), gap, *abridged(last, most, lines_of)]
