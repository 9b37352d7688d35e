"""What the views have in common: a picture, its slides, and the weights in it."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from tinygrad_rl.core import Tensor
from tinygrad_rl.derivation import Derivation, ElementGraph
from tinygrad_rl.derivation.derivation import require_graph
from tinygrad_rl.derivation.elements import tensor_and_index
from tinygrad_rl.derivation.notation import Notation
from tinygrad_rl.derivation.paths import Path
from tinygrad_rl.derivation.quantities import Element, Quantity
from tinygrad_rl.diagnosis import Finding
from tinygrad_rl.drawing.picture import Arrow, Box, Picture, Row, Slide
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.typesetting.formula import Formula, Partial, Symbol
from tinygrad_rl.typesetting.labels import LabelStyle, counted
from tinygrad_rl.typesetting.symbols import symbol_of

#: The paths of a derivation that a picture follows.
SHOWN_PATHS = 3
#: The most weights of one box that the page derives.
CLICKABLE = 12
_LONGEST_TITLE = 110  # characters
_MOST_FACTORS = 12
_DIGITS = 4
_MOST_MARKS = 3  # on one box


@dataclass(frozen=True)
class Options:
    """The settings of ``draw``, once they are checked."""

    view: str
    highlight: Any
    findings: Sequence[Finding]
    notation: str | Notation
    digits: int | None
    gradients: bool
    true_gradient: bool
    opened: tuple[str, ...] | Literal[True]
    example: int | None
    max_nodes: int
    max_neurons: int | None
    max_layers: int
    #: False in an exercise, where nothing may depend on a computed number.
    answers: bool = True

    def highlighted_tensors(self) -> set[Tensor]:
        """Return the tensor to highlight, unless it is given by name."""
        if self.highlight is None or isinstance(self.highlight, str):
            return set()
        given = self.highlight
        return {given if isinstance(given, Tensor) else tensor_and_index(given)[0]}


class GraphView(ABC):
    """One way to show a graph."""

    def __init__(self, graph: ElementGraph, options: Options) -> None:
        self.graph, self.options, self.picture = graph, options, Picture()
        #: What is highlighted: the derivation of one number, or a whole tensor.
        self.derivation: Derivation | None = None
        self.whole: Quantity | None = None
        self.digits = options.digits or _DIGITS
        #: The styles of plain text, and of the picture's rows, which can have subscripts.
        self.write, self.label = LabelStyle(self.digits), LabelStyle(self.digits, marked=True)

    def find_highlight(self) -> Element | Quantity | None:
        """Return the number or the whole tensor that is to be highlighted."""
        wanted = self.options.highlight
        if isinstance(wanted, (str, Tensor)):
            for quantity in self.graph.quantities.values():
                if quantity.value.size > 1 and _is_meant(quantity, wanted):
                    require_graph(self.graph.root)
                    return quantity
        if isinstance(wanted, Tensor) and wanted.size > 1:
            raise ArgumentError(
                f"The tensor to highlight, of shape {wanted.shape}, is not in this graph. Give one "
                "that the output was computed from, or its name."
            )
        return None if wanted is None else self.graph.find(wanted)

    @abstractmethod
    def highlight_whole(self, quantity: Quantity) -> None:
        """Mark where a whole tensor is used."""

    @abstractmethod
    def slides(self) -> Iterator[Slide]:
        """Yield the forward pass and then the backward pass."""

    @abstractmethod
    def weights(self) -> Iterator[tuple[Box | Arrow, Element]]:
        """Yield the numbers that a reader can click, each with the part that shows it."""

    @abstractmethod
    def parts_on(self, paths: Sequence[Path]) -> list[Box | Arrow]:
        """Return the boxes and arrows through which some paths run."""

    @abstractmethod
    def boxes_for(self, finding: Finding) -> list[Box]:
        """Return the boxes on which to mark a finding."""

    def derive(self, element: Element, **options: Any) -> Derivation:
        """Return the derivation of a weight. The options are those of ``Derivation``."""
        return Derivation(self.graph, element, paths=SHOWN_PATHS, **options)

    @property
    def has_gradients(self) -> bool:
        """Tell whether gradients are wanted, of one number that comes from something tracked."""
        return self.options.gradients and bool(
            self.graph.root.size == 1 and self.graph.root.requires_grad
        )

    @cached_property
    def true_gradients(self) -> dict[Tensor, Any]:
        """The gradients if nothing stopped them. A leaf is the same node in both graphs."""
        wanted = self.options.true_gradient and self.has_gradients
        return self.graph.unstopped.gradients if wanted else {}

    @property
    def output_symbol(self) -> Symbol:
        """What the picture calls the output."""
        graph = self.graph
        return graph.output.symbol if graph.root.size == 1 else graph.quantities[graph.root].symbol

    def partial(self, symbol: Symbol) -> str:
        """Write the derivative of the output: ∂Q/∂z₂₁."""
        return self.label(Partial(self.output_symbol, symbol))

    def annotate(self) -> None:
        """Add the title, the highlighted paths, the findings, and why gradients may be missing."""
        picture, root, findings = self.picture, self.graph.root, self.options.findings
        if self.derivation is not None:
            picture.title = self._title(self.derivation)
            for part in self.parts_on(self.derivation.paths):
                part.highlighted = True
        if self.whole is not None:
            self.highlight_whole(self.whole)
        if self.has_gradients or not self.options.gradients:
            picture.coloured_by = f"Gradient of {self.label(self.output_symbol)}"
        elif root.size != 1:
            picture.note(
                f"The output has shape {root.shape}. To see gradients, draw one number: pick an "
                f"element, as in y[{', '.join('0' * root.ndim)}], or reduce with y.sum()."
            )
        else:
            cause = (
                f"it was cut off by {root.stopped}" if root.stopped else "nothing in it is tracked"
            )
            picture.note(f"This value has no graph: {cause}.")
        if self.true_gradients:
            picture.note("The true gradient also passes the stop. Training uses the other one.")
        kinds = Counter(finding.kind for finding in findings)
        messages = []
        for count, finding in enumerate(findings, 1):
            mark = f"⚠ {finding.kind}" + (f" ({count})" if kinds[finding.kind] > 1 else "")
            messages.append(Row("finding", "", f"{mark}: {finding.message}"))
            for box in self.boxes_for(finding):
                if sum(line.role == "finding" for line in box.lines) < _MOST_MARKS:
                    box.lines.append(Row("finding", "", mark, bold=True))
        picture.notes[:0] = messages

    def _title(self, derivation: Derivation) -> list[list[str]]:
        """Return the chain rule: one path's factors, or a row for each path, which add up."""
        number, write = self.label.number, self.label
        paths, total = derivation.paths, number(derivation.value)
        workings = [path.working(_MOST_FACTORS) for path in paths]
        if derivation.reason:
            self.picture.note("".join(map(write, derivation.why_zero())))
        if derivation.variable.quantity.node.stopped:
            name = write(derivation.variable.symbol)
            self.picture.note(f"The gradient stops at {name}: backprop does not use this slope.")
        if derivation.count > 1:
            rows = [
                ["+", fitted(write, x.formula) or f"path {count}", f"   (= {number(path.value)})"]
                for count, (x, path) in enumerate(zip(workings, paths, strict=True), 1)
            ]
            if (others := derivation.count - len(paths)) or not derivation.complete:
                rest = counted(others, "other path") if derivation.complete else "all other paths"
                rows.append(["+", rest, f"   (sum = {number(derivation.remainder)})"])
            rows[0][0] = "="
        else:
            sides = dict.fromkeys(
                fitted(write, side) for working in workings for side in working[1:]
            )
            rows = [["=", side] for side in sides if side not in ("", total)]
        rows.append(["=", total])
        return [["" if k else write(derivation.partial), *row] for k, row in enumerate(rows)]


def flows_along(path: Path) -> bool:
    """Tell whether backprop takes a path. One that starts at a stopped value is only a what-if."""
    return not path.elements[-1].quantity.node.stopped


def _is_meant(quantity: Quantity, wanted: str | Tensor) -> bool:
    if isinstance(wanted, Tensor):
        return quantity.node is wanted
    return wanted == quantity.name or symbol_of(wanted) == quantity.symbol


def fitted(write: LabelStyle, formula: Formula | None) -> str:
    """Return a formula for a title, or nothing if it is too long for one."""
    text = write(formula) if formula else ""
    return text if len(text) <= _LONGEST_TITLE else ""
