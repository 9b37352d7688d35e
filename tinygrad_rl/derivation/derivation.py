"""``explain``: one derivative, worked out by the chain rule."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from tinygrad_rl.arguments import flag, whole
from tinygrad_rl.core import Tensor, seed_for
from tinygrad_rl.derivation.elements import ElementGraph
from tinygrad_rl.derivation.glossary import glossary
from tinygrad_rl.derivation.paths import MOST_SLOPES, Path, path_sums
from tinygrad_rl.derivation.questions import problem
from tinygrad_rl.derivation.recursion import Recursion
from tinygrad_rl.derivation.recursion_text import RecursionText
from tinygrad_rl.derivation.stops import require_history
from tinygrad_rl.derivation.td_targets import TRUE_GRADIENT, cause_of, held_fixed, stop_blocks
from tinygrad_rl.derivation.verification import Check, agree, finite_differences
from tinygrad_rl.derivation.zeros import why_zero
from tinygrad_rl.errors import LimitError, NoGraphError
from tinygrad_rl.typesetting.document import (
    Block,
    Equation,
    Equations,
    Phrase,
    Prose,
    Table,
)
from tinygrad_rl.typesetting.formula import (
    BLANK,
    Formula,
    Joined,
    Number,
    Partial,
    Words,
)
from tinygrad_rl.typesetting.style import TEXT
from tinygrad_rl.typesetting.text import height_of
from tinygrad_rl.typesetting.worked import Worked

MOST_PATHS = 10_000
_MOST_LINES, _MOST_FACTORS, _USUAL_PATHS = 25, 9, 5
_RECURSION_LINES, _GLOSSARY_LINES = 8, 4  # that long paths must leave free


def require_graph(root: Tensor) -> None:
    """Refuse an output of several numbers, and one with no graph, where a 0 would mislead."""
    seed_for(root)
    if root.stopped == "no_grad" or not (root.requires_grad or root.stopped or root.op):
        raise NoGraphError(
            "There is nothing to derive: the output recorded no graph. Compute it from a Parameter "
            "or a Tensor with requires_grad=True, outside tg.no_grad()."
        )


def is_recorded(graph: ElementGraph, constant: Tensor) -> bool:
    """Tell whether a constant is in the graph, and no other there may be computed from it."""
    since = getattr(constant, "unrecorded_since", math.inf)
    later = (x.order >= since and not (x.requires_grad or x.stopped or x.op) for x in graph.nodes)
    return constant in graph.quantities and not any(later)


class Derivation(Worked):
    """A derivative as a sum over paths, each a product of local factors.

    Several can share one ``ElementGraph``. ``check=False`` leaves the finite differences out of
    the text, and ``budget`` is the most slopes that are followed back from one quantity.
    ``true_gradient`` adds the derivative through the stops to the text.
    """

    def __init__(
        self,
        graph: ElementGraph,
        variable: Any,
        *,
        paths: int = _USUAL_PATHS,
        check: bool = True,
        budget: int = MOST_SLOPES,
        true_gradient: bool = False,
    ) -> None:
        self.graph, paths = graph, whole("paths", paths)
        require_graph(graph.root)
        self.variable = graph.find(variable)
        node = self.variable.quantity.node
        if not node.requires_grad and not is_recorded(graph, node):
            raise NoGraphError(
                f"The graph holds no full record of {self.variable.quantity.name}. Make it with "
                "requires_grad=True before the forward pass."
            )
        self._check, self._listed = check, paths
        self._sums = sums = path_sums(graph, self.variable, budget)
        if min(paths, sums.count) > MOST_PATHS:
            raise LimitError(f"At most {MOST_PATHS:,} paths can be listed, and got paths={paths}.")
        if node.stopped and not sums.complete:
            raise LimitError(f"Too many paths lead from {self.variable.name} to add them up.")
        self._beside = self.true_gradient if flag("true_gradient", true_gradient) else None
        self.output = sums.output
        #: The sum over all paths of the product of their factors.
        self.value = sums.total
        #: The largest paths, by size.
        self.paths: list[Path] = list(sums.largest(paths))
        #: The number of all paths. It is a lower bound if the search was not ``complete``.
        self.count = int(sums.count) if sums.count < 2**53 else sums.count
        self.complete = sums.complete
        all_listed = self.complete and self.count == len(self.paths)
        #: The sum of the paths that are not listed.
        self.remainder = 0.0 if all_listed else self.value - sum(p.value for p in self.paths)

    @cached_property
    def true_gradient(self) -> Derivation:
        """The same derivative with no stop: for a TD loss, the true gradient of ½δ²."""
        graph, (quantity, index) = self.graph, (self.variable.quantity, self.variable.index)
        require_history(graph.stops)
        twins = (x for x in graph.unstopped.quantities.values() if x.symbol == quantity.symbol)
        variable = next(twins, quantity)[index]
        return Derivation(graph.unstopped, variable, paths=self._listed, check=self._check)

    @cached_property
    def backprop(self) -> Check:
        """The same derivative by the engine's backward pass."""
        graph, sums = self.graph, self._sums
        value = graph.gradient(self.variable)
        if self.variable.quantity.node.stopped:
            return Check(value, None, "the gradient stops here")
        if math.isnan(value) and math.isnan(self.value):
            return Check(value, None)
        reached = [node for node in sums.cone if node in graph.gradients]
        types = {node.dtype for node in reached if node.dtype.kind == "f"}
        rounding = 64 * max((float(np.finfo(dtype).eps) for dtype in types), default=0)
        if agree(value, self.value, rounding * sums.size):
            return Check(value, True)
        # Terms may also cancel inside one factor, or add up their rounding along a long chain.
        largest = max(float(np.max(np.abs(graph.gradients[node]))) for node in reached)
        tolerance = rounding * (largest + sums.size * len(reached))
        return Check(value, agree(value, self.value, tolerance))

    @cached_property
    def finite_differences(self) -> Check:
        """The same derivative by moving the variable a little, which uses no derivative rule."""
        check = finite_differences(self.graph, self.variable, self.value, self._sums.size)
        held = held_fixed(self.graph, self.variable.quantity.node) if check.agrees else ""
        return replace(check, remark="; ".join(filter(None, [check.remark, held])))

    @property
    def reason(self) -> str | None:
        """Why the derivative is 0, or None if it is not."""
        return "".join(map(TEXT, self.why_zero())) or None

    def why_zero(self) -> Phrase:
        """Return the ``reason`` as words and formulas."""
        return why_zero(self._sums, next(iter(self.paths), None)) if self.value == 0 else ()

    @property
    def partial(self) -> Partial:
        """What is derived: ∂Q/∂w_111."""
        return Partial(self.output.symbol, self.variable.symbol)

    @cached_property
    def _recursion(self) -> Recursion:
        return Recursion(self._sums)

    @cached_property
    def _recursion_text(self) -> RecursionText:
        return RecursionText(self._recursion, self.paths)

    def blocks(self) -> Sequence[Block]:
        blocks = [*self._chain_rule(), *stop_blocks(self.graph)]
        if self._beside is None:
            return blocks
        true, held = self._beside, held_fixed(self.graph)
        return [
            Prose([f"The semi-gradient, with {held or 'nothing held fixed'}:"], heading=True),
            *blocks,
            TRUE_GRADIENT,
            *(true._chain_rule() if true.count != self.count else [true._result([])]),
            Prose(["Side by side:"], heading=True),
            Table(
                [
                    ["", "semi-gradient", "true gradient", "difference"],
                    [self.partial, *map(Number, (self.value, true.value, true.value - self.value))],
                ]
            ),
        ]

    def questions(self) -> Sequence[Block]:
        # Paths are listed by size, so even which of them appear would tell something.
        kinds = ["Chain rule"] if self._beside is None else ["Semi-gradient", "True gradient"]
        blocks = problem(self.graph)
        for kind in kinds:
            heading = f"{kind}, as partial derivatives, as formulas, in numbers, and its value:"
            room = Joined((BLANK,) * 4)
            lines = [Equation(self.partial, [room]), *[Equation(None, [room])] * 2]
            blocks += [Prose([heading], heading=True), Equations([*lines, Equation(None, [BLANK])])]
        return blocks

    def _notes(self) -> list[Block]:
        node, symbol = self.variable.quantity.node, self.variable.symbol
        stop: Phrase = [
            "The gradient stops here: ",
            symbol,
            f" {cause_of(node)}, so backprop gives it no ",
            "gradient, and passes none on. The slope above is how ",
            self.output.symbol,
            " would change if it moved.",
        ]
        return [Prose(phrase) for phrase in (node.stopped and stop, self.why_zero()) if phrase]

    def _chain_rule(self) -> list[Block]:
        """Return the derivation itself, within the lines that it is allowed."""
        allowed = _MOST_LINES + 2 * max(len(self.paths) - _USUAL_PATHS, 0)
        on_paths = [factor.upper for path in self.paths for factor in path.factors]
        steps = [x for x in on_paths if x.quantity.invented and x != self.output]
        steps = steps if self.count == 1 and len(on_paths) <= _MOST_FACTORS else []
        passed = (x.quantity for path in self.paths for x in path.elements[:-1])
        calls = (x for x in passed if x.node in self.graph.calls)
        first = [*steps, *(x.at(0) if x.value.size == 1 else x for x in dict.fromkeys(calls))]
        if self.paths and (steps or self.output.quantity.invented):
            first.append(self.output)
        if self.count <= 1:
            working = self.paths[0].working(_MOST_FACTORS) if self.paths else []
            blocks = [self._result(working), *self._notes()]
        else:
            blocks = self._sum_over_paths(allowed)
            needed = height_of(glossary(self.graph, blocks, _GLOSSARY_LINES, first))
            if height_of(blocks) + needed > allowed:
                blocks = self._sum_over_paths(allowed - needed)
        return [*blocks, *glossary(self.graph, blocks, allowed - height_of(blocks), first)]

    @cached_property
    def _sum_over_uses(self) -> Equations:
        labels = [k + 1 for k in self.variable.index]
        return self._result(self._recursion.expression(self.variable.quantity, labels))

    def _sum_over_paths(self, allowed: int) -> list[Block]:
        result, notes = self._sum_over_uses, self._notes()
        allowed -= height_of([result, *notes])
        for_paths = allowed - height_of(self._recursion_text.blocks(_RECURSION_LINES))
        # Paths that wrap give up their middle, and then the smallest are left to the remainder.
        fewer = range(len(self.paths), 0, -1) if self._listed <= _USUAL_PATHS else [len(self.paths)]
        for shown, most in itertools.product(fewer, range(_MOST_FACTORS, 3, -1)):
            listing = self._listing(most, shown)
            if height_of(listing) <= for_paths:
                break
        return [
            result,
            *notes,
            *self._recursion_text.blocks(allowed - height_of(listing)),
            *listing,
        ]

    def _result(self, steps: Sequence[Formula | None]) -> Equations:
        stopped = self.variable.quantity.node.stopped
        checks: Phrase = ["backprop ", Number(self.backprop.value), self.backprop.mark]
        checks = ["backprop stops here"] if stopped else checks
        if self._check:
            second = self.finite_differences
            checks = [*checks, "   ", "finite differences ", Number(second.value), second.mark]
        distinct = {TEXT(step): step for step in steps if step}
        for same in (self.partial, Number(self.value)):
            distinct.pop(TEXT(same), None)
        lines = [Equation(None, [step]) for step in distinct.values()]
        lines.append(Equation(None, [Number(self.value)], checks))
        return Equations([lines[0]._replace(left=self.partial), *lines[1:]], indent=0)

    def _listing(self, most_factors: int, shown: int) -> list[Block]:
        count = _counted(self.count)
        remainder = self.remainder + sum(path.value for path in self.paths[shown:])
        lines = []
        all_zero = self._sums.size == 0 and shown < self.count
        for path in self.paths[: 1 if all_zero else shown]:
            _, formula, numbers = path.working(most_factors)
            lines.append(Equation(Number(path.value), [formula]))
            if len(path.factors) > 1 and numbers != formula:
                lines.append(Equation(None, [numbers]))
        if all_zero:
            heading = f"Multiplied out, that is a sum over {count} paths, each of them 0, such as:"
        elif not self.complete:
            heading = f"Multiplied out, that is more than {count} paths. The largest that we found:"
            lines.append(Equation(Number(remainder), [Words("the sum of all other paths")]))
        elif shown < self.count:
            which = "The largest" if shown == 1 else f"The {shown} largest"
            heading = f"Multiplied out, that is a sum over {count} paths. {which}:"
            others = self.count - shown
            rest = "the other path" if others == 1 else f"the sum of the other {_counted(others)}"
            rest = rest if others < 1e15 else "the sum of all other paths"
            lines.append(Equation(Number(remainder), [Words(rest)]))
        else:
            heading = f"Multiplied out, that is a sum over {count} paths:"
        return [Prose([heading], heading=True), Equations(lines)]


def _counted(count: float) -> str:
    if math.isinf(count):
        return "more than 1e308"
    return f"{count:,.0f}" if count < 1e15 else f"about {count:.2g}"
