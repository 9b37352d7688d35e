"""What a gradient check found, as data, as text and as HTML."""

from __future__ import annotations

import html
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from tinygrad_rl.core import Tensor
from tinygrad_rl.errors import GradientError


@dataclass(frozen=True)
class Fault:
    """A reason why a gradient is wrong."""

    #: "wrong rule", "cut", "not finite" or "unexplained"; from ``check_backward``, the pattern.
    kind: str
    message: str
    #: The element whose gradient is wrong. For a wrong rule, it is in that operation's own input.
    element: str
    #: The slope by finite differences, and by backpropagation.
    expected: float
    actual: float
    node: Tensor | None = field(default=None, repr=False, compare=False)
    #: From ``check_backward`` and ``check_module``: the argument or Parameter that it is about.
    variable: str = ""

    @property
    def operation(self) -> str | None:
        """The name of the operation at fault."""
        return self.node.op.name if self.node is not None and self.node.op else None


class Skip(NamedTuple):
    """Elements of one variable that finite differences cannot judge, all for one reason."""

    variable: str
    #: One of them, or "" where they come from many calls.
    element: str
    size: int
    reason: str
    order: int

    def __str__(self) -> str:
        more = f" and {self.size - 1:,} more" if self.size > 1 else ""
        which = f"{self.element}{more}" if self.element else f"{self.size:,} of {self.variable}"
        return f"Skipped {which}{at_order(self.order)}: {self.reason}."


def at_order(order: int) -> str:
    """Return the words that mark a line as being about second derivatives."""
    return " at second order" if order == 2 else ""


@dataclass(repr=False)
class Report:
    """The result of a check. A ``GradientError`` carries one as ``.report``."""

    order: int
    #: How many elements agree. At order 2, an element counts once for each order.
    checked: int = 0
    skips: list[Skip] = field(default_factory=list)
    #: Why the check failed, in one line, or None.
    failure: str | None = None
    #: Empty if the check passed, or failed because there was nothing that it could judge.
    faults: list[Fault] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: From ``check_op``: the simplest inputs at which the check fails.
    inputs: tuple[Any, ...] = ()
    #: From ``check_backward``: "right", "wrong" or "unknown" for the gradient of each argument.
    verdicts: dict[str, str] = field(default_factory=dict)

    @property
    def fault(self) -> Fault | None:
        """The first fault. ``check_grad`` stops at that one."""
        return self.faults[0] if self.faults else None

    @property
    def passed(self) -> bool:
        """Whether something was judged, and all of it agrees."""
        return self.failure is None

    @property
    def skipped(self) -> int:
        """How many elements were skipped."""
        return sum(skip.size for skip in self.skips)

    def add_skip(self, new: Skip) -> None:
        """Count a skip in with any earlier one of the same variable, reason and order."""
        for k, old in enumerate(self.skips):
            if (old.variable, old.reason, old.order) == (new.variable, new.reason, new.order):
                self.skips[k] = old._replace(size=old.size + new.size)
                return
        self.skips.append(new)

    def or_raise(self, cause: BaseException | None = None) -> Self:
        """Return the report if the check passed, or else raise it as a ``GradientError``."""
        if self.passed:
            return self
        error = GradientError(repr(self))
        error.report = self
        raise error from cause

    def to_dict(self) -> dict[str, Any]:
        """Return the report as data for ``json.dumps``. A number that is not finite is None."""
        return {
            "passed": self.passed,
            "checked": self.checked,
            "skipped": self.skipped,
            "verdicts": dict(self.verdicts),
            "faults": [
                {
                    **{k: getattr(fault, k) for k in ("variable", "kind", "message", "element")},
                    "expected": fault.expected if math.isfinite(fault.expected) else None,
                    "actual": fault.actual if math.isfinite(fault.actual) else None,
                }
                for fault in self.faults
            ],
        }

    def __bool__(self) -> bool:
        return self.passed

    def _lines(self) -> list[str]:
        if self.faults:
            messages = [fault.message for fault in self.faults]
            if self.verdicts:
                return [f"{self.failure}", *messages, *self.notes]
            return [*messages, f"{self.failure}", *self.notes]
        orders = " to second order" if self.order == 2 else ""
        headline = self.failure or (
            f"Gradient check passed{orders}: {self.checked:,} checked, {self.skipped:,} skipped."
        )
        return [headline, *map(str, self.skips), *self.notes]

    def __repr__(self) -> str:
        return "\n  ".join(self._lines())

    def _repr_html_(self) -> str:
        headline, *details = map(html.escape, self._lines())
        mark, colour = ("✓", "#2e8540") if self.passed else ("✗", "#d1352b")
        rows = "".join(f"<div>{line}</div>" for line in details)
        style = f"border-left: 4px solid {colour}; padding: 0.3em 0.8em; line-height: 1.5"
        return f'<div style="{style}"><strong>{mark} {headline}</strong>{rows}</div>'
