"""What the two views have in common: a picture, its steps, and the weights in it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from tinygrad_rl.derivation import Derivation, Element, ElementGraph, Partial, Path, Symbol
from tinygrad_rl.derivation.formula import Chain
from tinygrad_rl.diagnosis import Finding
from tinygrad_rl.drawing.picture import Arrow, Card, Line, Picture, Step
from tinygrad_rl.drawing.writing import counted, factor, number, product, write
from tinygrad_rl.errors import LimitError

#: The most boxes and arrows in one picture. Far fewer can be read.
MOST_BOXES, MOST_ARROWS = 1000, 10_000
#: The paths of a derivation that a picture follows.
SHOWN_PATHS = 4
_LONGEST_TITLE = 80


def refuse_past(limit: int, count: int, what: str, setting: str) -> None:
    """Refuse a picture that would be slow to lay out and impossible to read."""
    if count > limit:
        raise LimitError(
            f"This picture would have {count:,} {what}, and the limit is {limit:,}. Lower "
            f"{setting} so that the rest is folded, highlight the weight that you want to follow, "
            "or draw an earlier tensor."
        )


class View(ABC):
    """One way to show a graph."""

    picture: Picture
    graph: ElementGraph
    #: The highlighted derivative, if any.
    derivation: Derivation | None = None

    @abstractmethod
    def steps(self) -> Iterator[Step]:
        """Yield the forward pass and then the backward pass."""

    @abstractmethod
    def weights(self) -> Iterator[tuple[Card | Arrow, Element]]:
        """Yield the numbers that a reader can click, each with the part that shows it."""

    @abstractmethod
    def parts_on(self, paths: Sequence[Path]) -> list[Card | Arrow]:
        """Return the cards and arrows through which some paths run."""

    @abstractmethod
    def cards_for(self, finding: Finding) -> list[Card]:
        """Return the cards on which to mark a finding."""

    @abstractmethod
    def derive(self, element: Element, budget: int) -> Derivation:
        """Return the derivation of a weight."""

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
        messages = []
        for count, finding in enumerate(findings, 1):
            messages.append(Line("finding", "", f"⚠ {count}  {finding.message}"))
            for card in self.cards_for(finding):
                card.lines.append(Line("finding", "", f"⚠ {count} {finding.kind}", bold=True))
        picture.notes[:0] = messages

    def _title(self, derivation: Derivation) -> list[Line]:
        """Return the chain rule, in symbols and in numbers that add up to the derivative."""
        paths, total = derivation.paths, number(derivation.value)
        left = write(Partial(derivation.output.symbol, derivation.variable.symbol))
        if not paths:
            return [Line("name", left, total), Line("note", "", derivation.reason or "")]
        chain = write(Chain(tuple(step.formula for step in paths[0].factors)))
        numbers = product(step.value for step in paths[0].factors)
        if derivation.count == 1:
            rows = [write(derivation.headline), numbers]
        else:
            terms = [factor(path.value) for path in paths]
            if others := derivation.count - len(paths):
                rest = counted(others, "other path") if derivation.complete else "other paths"
                terms.append(f"({rest}, sum = {number(derivation.remainder)})")
            rows = [write(derivation.headline), " + ".join(terms)]
        rows = [row for row in dict.fromkeys(rows) if len(row) <= _LONGEST_TITLE and row != total]
        lines = [Line("name", " ", row) for row in rows] + [Line("name", " ", total, bold=True)]
        lines[0].symbol = left
        if derivation.count > 1 and len(chain) <= _LONGEST_TITLE:
            self.picture.note(f"Largest path: {chain} = {numbers} = {number(paths[0].value)}")
        return lines
