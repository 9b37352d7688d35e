"""What a picture shows, before any file format. Both views make one; all text in it is plain."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeAlias

import numpy as np

#: A ``value`` is known after the forward pass and a ``gradient`` after the backward pass.
Role: TypeAlias = Literal["name", "value", "gradient", "note", "finding"]
BoxKind: TypeAlias = Literal["computed", "leaf", "constant", "fold"]
Point: TypeAlias = tuple[float, float]


@dataclass
class Row:
    """One row of a label: ``symbol = text``, or the text alone."""

    role: Role
    symbol: str
    text: str
    bold: bool = False
    #: Under the highlighter pen, as a factor of the highlighted derivative.
    marked: bool = False
    #: It goes on from the text of the row above.
    continues: bool = False
    #: It is broken into rows, so that a wide picture gets narrower. Its label is then centred.
    stacked: bool = False

    def __str__(self) -> str:
        return f"{self.symbol} = {self.text}" if self.symbol else self.text


@dataclass(eq=False)
class Box:
    """A box: a node, a neuron, or many of them folded."""

    id: str
    lines: list[Row]
    kind: BoxKind = "computed"
    #: What colours it. None where no gradient arrives.
    gradient: float | None = None
    #: False where ``gradient`` is the size of many numbers, and so has no sign.
    signed: bool = True
    is_output: bool = False
    highlighted: bool = False
    #: The centre and the least width, where the view does its own layout.
    position: Point | None = None
    width: float = 0.0

    @property
    def has_finding(self) -> bool:
        return any(line.role == "finding" for line in self.lines)


@dataclass(eq=False)
class Arrow:
    """An edge, in the direction of the forward pass."""

    id: str
    tail: Box
    head: Box
    lines: list[Row] = field(default_factory=list)
    #: Rows that show only on hover.
    details: list[Row] = field(default_factory=list)
    gradient: float | None = None
    highlighted: bool = False
    #: No gradient flows back along it.
    stopped: bool = False
    #: It stands for many edges.
    bundle: bool = False
    #: Labelled even where most arrows have no room, and say their numbers only on hover.
    essential: bool = False
    #: The points of a cubic spline and then the arrow's tip, where the view does its own layout.
    route: list[Point] = field(default_factory=list)
    label_position: Point | None = None
    #: Its label lies on it in a frame, and not beside it.
    tagged: bool = False


@dataclass
class Slide:
    """One step of the forward or the backward pass, with its formulas and numbers."""

    backward: bool
    title: str
    lines: list[Row]
    #: The boxes and arrows whose numbers this step finds, and those that it reads.
    finds: Sequence[Box | Arrow]
    reads: Sequence[Box | Arrow] = ()

    @classmethod
    def start(cls, given: Sequence[Box]) -> Self:
        """Return the step before anything is computed."""
        advice = "Inputs and weights are given. Press Next, or the right arrow key, to compute."
        return cls(False, "The start", [Row("note", "", advice)], given)


@dataclass
class Picture:
    """Boxes and arrows, with a title above and notes below."""

    boxes: list[Box] = field(default_factory=list)
    arrows: list[Arrow] = field(default_factory=list)
    #: The rows of the highlighted derivation, cell by cell.
    title: list[list[str]] = field(default_factory=list)
    #: Where the view does its own layout: the title's centre, and captions for the columns.
    title_position: Point | None = None
    headings: list[tuple[str, Point]] = field(default_factory=list)
    #: What the colours stand for: "Gradient of Q".
    coloured_by: str = ""
    notes: list[Row] = field(default_factory=list)
    #: So many arrows pass so many columns that dot would take minutes to bend them all.
    tangled: bool = False

    def box(self, lines: list[Row], kind: BoxKind = "computed") -> Box:
        """Add a box."""
        self.boxes.append(Box(f"n{len(self.boxes)}", lines, kind))
        return self.boxes[-1]

    def arrow(self, tail: Box, head: Box) -> Arrow:
        """Add an arrow."""
        self.arrows.append(Arrow(f"e{len(self.arrows)}", tail, head))
        return self.arrows[-1]

    def note(self, text: str) -> None:
        """Add a sentence below the picture."""
        self.notes.append(Row("note", "", text))

    def arrows_by_box(self) -> tuple[dict[Box, list[Arrow]], dict[Box, list[Arrow]]]:
        """Return the arrows into each box, and those out of it."""
        into: dict[Box, list[Arrow]] = {box: [] for box in self.boxes}
        out_of: dict[Box, list[Arrow]] = {box: [] for box in self.boxes}
        for arrow in self.arrows:
            into[arrow.head].append(arrow)
            out_of[arrow.tail].append(arrow)
        return into, out_of

    def tooltips(self) -> dict[str, str]:
        """Return what each arrow says on hover, by the ids of the arrow and of its label."""
        return {
            name: "\n".join(map(str, arrow.lines + arrow.details))
            for arrow in self.arrows
            for name in (arrow.id, f"{arrow.id}_label")
        }


def bezier(controls: Any, t: Any) -> Any:
    """Return the points of a cubic Bézier curve, for t from 0 to 1."""
    return np.array([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3]).T @ controls


def equation(symbol: str, *sides: str) -> list[Row]:
    """Return a = b = c as rows with their equals signs aligned. A side is written only once."""
    rows = [side for side in dict.fromkeys(sides) if side and side != symbol]
    return [Row("value", "" if k else symbol, side) for k, side in enumerate(rows)]
