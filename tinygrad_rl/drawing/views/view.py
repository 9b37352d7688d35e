"""What the two views have in common: a picture, its slides, and the weights in it."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from tinygrad_rl.derivation import Derivation, ElementGraph
from tinygrad_rl.derivation.paths import Path
from tinygrad_rl.derivation.quantities import Element
from tinygrad_rl.diagnosis import Finding
from tinygrad_rl.drawing.picture import Arrow, Box, Picture, Row, Slide
from tinygrad_rl.typesetting.formula import Formula, Partial, Symbol
from tinygrad_rl.typesetting.labels import counted, number, write

#: The paths of a derivation that a picture follows.
SHOWN_PATHS = 3
#: The most weights of one box that the page derives.
CLICKABLE = 12
_LONGEST_TITLE = 110  # characters
_MOST_FACTORS = 12
_MOST_MARKS = 3  # on one box


class GraphView(ABC):
    """One way to show a graph."""

    picture: Picture
    graph: ElementGraph
    #: The highlighted derivative, if any.
    derivation: Derivation | None = None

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
        """Tell whether the output is one number that was computed from something tracked."""
        return bool(self.graph.root.size == 1 and self.graph.root.requires_grad)

    def partial(self, symbol: Symbol) -> str:
        """Write the derivative of the output: ∂Q/∂z₂₁."""
        return write(Partial(self.graph.output.symbol, symbol))

    def annotate(self, findings: Sequence[Finding]) -> None:
        """Add the title, the highlighted paths, the findings, and why gradients may be missing."""
        picture, root = self.picture, self.graph.root
        if self.derivation is not None:
            picture.title = self._title(self.derivation)
            for part in self.parts_on(self.derivation.paths):
                part.highlighted = True
        if self.has_gradients:
            picture.coloured_by = f"Gradient of {write(self.graph.output.symbol)}"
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
        paths, total = derivation.paths, number(derivation.value)
        workings = [path.working(_MOST_FACTORS) for path in paths]
        if derivation.reason:
            self.picture.note(derivation.reason)
        if derivation.count > 1:
            rows = [
                ["+", _fitted(x.formula) or f"path {count}", f"   (= {number(path.value)})"]
                for count, (x, path) in enumerate(zip(workings, paths, strict=True), 1)
            ]
            if (others := derivation.count - len(paths)) or not derivation.complete:
                rest = counted(others, "other path") if derivation.complete else "all other paths"
                rows.append(["+", rest, f"   (sum = {number(derivation.remainder)})"])
            rows[0][0] = "="
        else:
            sides = dict.fromkeys(_fitted(side) for working in workings for side in working[1:])
            rows = [["=", side] for side in sides if side not in ("", total)]
        rows.append(["=", total])
        return [["" if k else write(derivation.partial), *row] for k, row in enumerate(rows)]


def _fitted(formula: Formula | None) -> str:
    text = write(formula) if formula else ""
    return text if len(text) <= _LONGEST_TITLE else ""
