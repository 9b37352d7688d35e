"""The gradient of whole tensors, worked out in matrix form."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from tinygrad_rl.arguments import flag
from tinygrad_rl.core import Tensor
from tinygrad_rl.derivation.elements import ElementGraph
from tinygrad_rl.derivation.levels import ToOpen
from tinygrad_rl.derivation.matrix import verdicts
from tinygrad_rl.derivation.matrix.naming import MOST_NODES, Names, forward_trace, has_own_symbol
from tinygrad_rl.derivation.matrix.numpy_source import DEPENDENT, NumPySource
from tinygrad_rl.derivation.matrix.pass_lines import MOST_LINES, MOST_NUMBERS, PassLines
from tinygrad_rl.derivation.questions import blank_if_number, in_full, target_question
from tinygrad_rl.derivation.stops import require_history
from tinygrad_rl.derivation.symbolic.legend import legend
from tinygrad_rl.derivation.td_targets import TRUE_GRADIENT, held_fixed, stop_blocks
from tinygrad_rl.derivation.verification import Check
from tinygrad_rl.errors import LimitError
from tinygrad_rl.state.isolation import Isolation
from tinygrad_rl.typesetting.document import Block, Equation, Equations, Phrase, Prose
from tinygrad_rl.typesetting.formula import BLANK, Number, Values
from tinygrad_rl.typesetting.style import TEXT
from tinygrad_rl.typesetting.worked import Page, Worked


class MatrixDerivation(Worked):
    """The forward pass and the backward pass to some tensors, each line a formula with its shape.

    With ``by_name``, the value is a dict. ``fold=False`` writes every layer and time step out.
    """

    @np.errstate(all="ignore")
    def __init__(
        self,
        graph: ElementGraph,
        variables: Sequence[Tensor],
        *,
        by_name: bool = True,
        opened: ToOpen = (),
        fold: bool = True,
        true_gradient: bool = False,
    ) -> None:
        self.graph, self._variables = graph, list(variables)
        self._opened, self._fold, self._by_name = opened, flag("fold", fold), by_name
        self._names = names = self._derived(as_written=True)
        self._gradients = {}
        for node in variables:
            value = np.asarray(names.trace.gradients[node].value)
            value = value.T if node in graph.transposed else value
            self._gradients[node] = np.array(value, np.result_type(node.dtype, np.float16))
        #: What ``value`` and the code call each variable.
        self._keys = {x: str(x.name) for x in variables if x.name}
        if len({*self._keys.values()}) < len(variables):
            known = {x.node: x.name for x in graph.quantities.values() if has_own_symbol(x)}
            self._keys = {x: known.get(x) or TEXT(names.symbol(x)) for x in variables}
        values = {self._keys[node]: g[()] for node, g in self._gradients.items()}
        #: The gradient, or a dict of them by name.
        self.value: Any = values if by_name else next(iter(values.values()))
        self._beside = self.true_gradient if flag("true_gradient", true_gradient) else None

    @cached_property
    def true_gradient(self) -> "MatrixDerivation":
        """The same derivation with no stop: for a TD loss, the true gradient of ½δ²."""
        require_history(self.graph.stops)
        graph = self.graph.unstopped
        twins = {node.order: node for node in graph.nodes}
        variables = [twins.get(node.order, node) for node in self._variables]
        return MatrixDerivation(graph, variables, by_name=self._by_name, fold=self._fold)

    def _derived(self, as_written: bool) -> Names:
        """Trace the graph: as the notation writes it, or as the arrays are stored."""
        with Isolation({node.op for node in self.graph.nodes}):
            trace = forward_trace(self.graph, self._variables, self._opened, as_written)
            trace.backward(at_any_point=not as_written)
        return Names(self.graph, trace)

    @property
    def symbols(self) -> dict[str, Any]:
        """The value of each symbol in the formulas, by how plain text writes it."""
        return {TEXT(x): np.array(term.value)[()] for term, x in self._names.symbols.items()}

    @cached_property
    @np.errstate(all="ignore")
    def backprop(self) -> Check:
        """Whether the formulas give what the engine's backward pass does."""
        return verdicts.against_backprop(self.graph, self._gradients)

    @cached_property
    @np.errstate(all="ignore")
    def finite_differences(self) -> Check:
        """Whether moving the variables a little, which uses no rule, gives the same gradients."""
        quantities = self.graph.quantities
        values = {x: quantities[x].value if x in quantities else x.data for x in self._variables}
        check = verdicts.against_differences(self.graph, values)
        return Check(0, False) if check.agrees and self.backprop.agrees is False else check

    @cached_property
    @np.errstate(all="ignore")
    def _source(self) -> NumPySource:
        with Isolation({node.op for node in self.graph.nodes}):
            return NumPySource(self._derived(as_written=False), self._keys)

    def code(self) -> str:
        """Return source that imports only NumPy and defines ``gradients(**inputs)``.

        That function returns a dict by name, and is right at any inputs of the same shapes.
        """
        return self._source.text

    @property
    def inputs(self) -> dict[str, Any]:
        """The arrays with which to call the function in ``code()``, by the names it gives them."""
        return {name: np.array(x.value) for x, name in self._source.inputs.items()}

    def blocks(self) -> Sequence[Block]:
        if self._beside is None:
            return self._blocks
        blocks = self._beside.blocks()[1:]
        if _sides_of(self._blocks[2]) == _sides_of(blocks[1]):
            blocks = blocks[3:]  # the forward pass is the same
        return [*self._blocks, TRUE_GRADIENT, *blocks]

    def in_numbers(self) -> Worked:
        """Return every line written out with its numbers, as the key to ``without_answers()``."""
        valued = {x for x in self._names.symbols if x.size}
        lines = PassLines(self._names, fold=False, valued=valued)
        blocks = self._stated()
        for title, part in (("Forward pass:", lines.forward), ("Backward pass:", lines.backward)):
            blocks += [Prose([title], heading=True), Equations(part)] if part else []
        return Page(blocks)

    def _stated(self) -> list[Block]:
        names, stated = self._names, []
        for term in names.given[:MOST_LINES]:
            if (node := names.node_of.get(term)) is not None and hasattr(node, "backup"):
                stated += target_question(self.graph, self.graph.quantities[node])
            else:
                values = in_full(np.asarray(term.value))
                stated.append(
                    Equation(names.symbols[term], [values], self._lines.note([term], None))
                )
        return [Prose(["Given, with shapes in brackets:"], heading=True), Equations(stated)]

    def questions(self) -> Sequence[Block]:
        blocks, forward, backward = self._stated(), self._lines.forward, self._lines.backward
        if forward:
            lines = [x._replace(right=list(map(blank_if_number, x.right))) for x in forward]
            blocks += [Prose(["Forward pass:"], heading=True), Equations(lines)]
        asked = [line for x in backward for line in _asked(x)]
        blocks += [Prose(["Backward pass:"], heading=True), Equations(asked)]
        if self._beside is not None:
            blocks += [TRUE_GRADIENT, self._beside.questions()[-1]]
        return blocks

    @cached_property
    def _lines(self) -> PassLines:
        results = () if self._by_name else map(self._names.trace.gradients.get, self._variables)
        valued = {x for x in results if x is not None and 0 < x.size <= MOST_NUMBERS}
        return PassLines(self._names, fold=self._fold, valued=valued)

    @cached_property
    @np.errstate(all="ignore")
    def _blocks(self) -> list[Block]:
        names, lines = self._names, self._lines
        terms, forward, backward = lines.terms, lines.forward, lines.backward
        printed = " ".join(TEXT(x) for line in [*forward, *backward] for x in line.right if x)
        meanings = [part for phrase in legend(terms, printed) for part in (*phrase, "; ")]
        blocks: list[Block] = [Prose(lines.given())]
        if forward:
            blocks += [Prose(["Forward pass:"], heading=True), Equations(forward)]
        if any(hasattr(x, "backup") and x.op is None for x in self.graph.stops):
            blocks += stop_blocks(self.graph)  # the graph has no steps to show for such a target
        blocks += [Prose(["Backward pass:"], heading=True), Equations(backward)]
        if meanings:
            blocks.append(Prose(["Here ", *meanings[:-1], "."], heading=True))
        dependent = names.trace.dependent_inputs()  # of a stop, its own remark says as much
        if unsure := [x for x in names.given if x in dependent and not lines.remark(x)]:
            shown = [part for x in unsure[:MOST_NUMBERS] for part in (", ", names.symbols[x])]
            more = " and others" * (len(unsure) > MOST_NUMBERS)
            blocks.append(Prose([*shown[1:], more + DEPENDENT], heading=True))
        return [*blocks, Prose(self._verdicts(), heading=True)]

    def _verdicts(self) -> Phrase:
        second = self.finite_differences
        remarks = filter(None, [held_fixed(self.graph) if second.agrees else "", second.remark])
        second = replace(second, remark="; ".join(remarks))
        return [f"backprop{self.backprop.mark}   finite differences{second.mark}"]


def require_writable(nodes: Sequence[Tensor]) -> None:
    """Refuse a graph that nobody could read the derivation of."""
    if len(nodes) > MOST_NODES:
        raise LimitError(
            f"A derivation in matrix form takes a graph of at most {MOST_NODES:,} nodes, and got "
            f"{len(nodes):,}. Explain fewer time steps, or use whole arrays in place of a loop."
        )


def _sides_of(block: Block) -> list[Any]:
    return [line[:2] for line in block.lines] if isinstance(block, Equations) else []


def _asked(line: Equation) -> list[Equation]:
    """Blank out a line of the backward pass, but for what its δ stands for."""
    if line.left is None:  # it stands for lines that are left out
        return [line]
    is_delta = len(line.right) > 1 and not isinstance(line.right[1], (Number, Values))
    if not is_delta and "∂" not in TEXT(line.left):
        return []  # a step on the way, whose name means nothing without its formula
    return [line._replace(right=[*line.right[:is_delta], *[BLANK] * (len(line.right) - is_delta)])]
