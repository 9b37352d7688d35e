"""What a picture shows, before any file format. Each view makes one; all text in it is plain."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, TypeVar

from tinygrad_rl.drawing.grids import Grid
from tinygrad_rl.errors import LimitError
from tinygrad_rl.typesetting.document import Equation
from tinygrad_rl.typesetting.labels import runs

#: The most boxes and arrows in one picture. Far fewer can be read.
MOST_BOXES, MOST_ARROWS = 1000, 10_000

T = TypeVar("T")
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
    #: A tensor, shown in place of the text. Below a heat map, the text gives its range.
    grid: Grid | None = None
    #: If set, a formula of more characters than this is broken between its parts.
    longest: int | None = None
    #: It is broken into rows, so that a wide picture gets narrower. Its label is then centred.
    stacked: bool = False
    #: Whether its value went into the graph, and so stays in an exercise.
    given: bool = False
    #: Its number takes its room and does not show, as before the step that finds it.
    veiled: bool = False

    def __str__(self) -> str:
        pieces = runs(f"{self.symbol} = {self.text}" if self.symbol else self.text)
        return "".join({"sub": "_", "sup": "^", "": ""}[kind] + text for text, kind in pieces)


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
    #: The centre and the least width, unless that is left to Graphviz.
    position: Point | None = None
    width: float = 0.0
    #: The name by which it opens, and those of the opened calls that hold it, the innermost last.
    fold: str | None = None
    within: tuple[str, ...] = ()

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
    #: Labelled only where the label covers no other arrow, since nothing else says whose it is.
    optional: bool = False
    #: Its tail stands right above (1) or below (−1) its head, and not to the left (0).
    side: int = 0
    #: The points of a cubic spline and then the arrow's tip, unless that is left to Graphviz.
    route: list[Point] = field(default_factory=list)
    label_position: Point | None = None
    #: Its label lies on it in a frame, and not beside it.
    tagged: bool = False


@dataclass
class Column:
    """Blocks of boxes, one above the other. A block stays together and in order."""

    heading: str
    blocks: list[list[Box]]

    @property
    def boxes(self) -> list[Box]:
        return [box for block in self.blocks for box in block]


@dataclass
class Slide:
    """One step of the forward or the backward pass, with its formulas and numbers."""

    backward: bool
    title: str
    equations: Sequence[Equation]
    #: The boxes and arrows whose numbers this step finds, and those that it reads.
    finds: Sequence[Box | Arrow]
    reads: Sequence[Box | Arrow] = ()
    #: A sentence above the equations.
    note: str = ""


@dataclass
class Picture:
    """Boxes and arrows, with a title above and notes below."""

    boxes: list[Box] = field(default_factory=list)
    arrows: list[Arrow] = field(default_factory=list)
    #: The boxes from left to right, if the view has an order for them.
    columns: list[Column] = field(default_factory=list)
    #: The rows of the highlighted derivation, cell by cell.
    title: list[list[str]] = field(default_factory=list)
    #: Set by the layout: the title's centre, and captions for the columns.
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

    def note(self, text: str, role: Role = "note") -> None:
        """Add a sentence below the picture."""
        self.notes.append(Row(role, "", text))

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


def refuse_past(limit: int, count: int, what: str, setting: str) -> None:
    """Refuse a picture that would be slow to lay out and impossible to read."""
    if count > limit:
        raise LimitError(
            f"This picture would have {count:,} {what}, and the limit is {limit:,}. Lower "
            f"{setting} so that the rest is folded, highlight the weight that you want to follow, "
            "or draw an earlier tensor."
        )


def column_numbers(edges: Sequence[tuple[T, T]]) -> Counter[T]:
    """Put each head right of its tails, and each input just before its first reader.

    The edges into a node must come before those out of it.
    """
    column: Counter[T] = Counter()
    for tail, head in edges:
        column[head] = max(column[head], column[tail] + 1)
    computed = set(column)
    for tail, head in edges:
        if tail not in computed:
            column[tail] = min(column.get(tail, column[head]), column[head] - 1)
    return column
