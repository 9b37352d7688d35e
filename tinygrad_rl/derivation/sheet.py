"""``explain_step``: one update of an optimizer, worked out weight by weight."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tinygrad_rl.arguments import whole
from tinygrad_rl.checking.rerun import replay
from tinygrad_rl.core import Tensor
from tinygrad_rl.derivation.backward_lines import BackwardLines
from tinygrad_rl.derivation.derivation import require_graph
from tinygrad_rl.derivation.elements import ElementGraph
from tinygrad_rl.derivation.forward import forward_pass
from tinygrad_rl.derivation.glossary import glossary
from tinygrad_rl.derivation.notation import Notation, notation_of
from tinygrad_rl.derivation.quantities import Element
from tinygrad_rl.derivation.questions import asked, problem
from tinygrad_rl.derivation.td_targets import held_fixed, stop_blocks
from tinygrad_rl.derivation.verification import moving
from tinygrad_rl.errors import ArgumentError, LimitError
from tinygrad_rl.optim import SGD, Optimizer
from tinygrad_rl.state.isolation import Isolation
from tinygrad_rl.state.recording import recorded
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
    Call,
    Formula,
    Number,
    Partial,
    Sum,
    Symbol,
    negated,
    times,
)
from tinygrad_rl.typesetting.style import TEXT
from tinygrad_rl.typesetting.symbols import symbol_of
from tinygrad_rl.typesetting.worked import Worked

MOST_ROWS = 10_000
_GLOSSARY_LINES = 10

_LAST_CHANGE = Call("Δw", (Sum((Symbol("t"), Number(-1))),))
#: The momentum term, μ·Δw(t − 1).
CARRIED = times(Symbol("μ"), _LAST_CHANGE)


@dataclass(frozen=True)
class Update:
    """What one step does to one weight."""

    name: str
    old: float
    gradient: float
    #: The part of the change that earlier steps leave behind: μ·Δw(t−1). None if there is no such.
    momentum: float | None
    new: float
    #: What the optimizer remembers for this weight after the step, by name.
    memory: dict[str, float]

    @property
    def change(self) -> float:
        return self.new - self.old


def explain_step(
    loss: Tensor | Callable[[], Tensor],
    optimizer: Optimizer,
    *,
    weights: Any = 24,
    notation: str | Notation = "yang-ying",
    opened: bool | str | Collection[str] = (),
) -> Sheet:
    """Work out what ``optimizer.minimize(loss)`` would do, and change nothing.

    ``weights`` is a list of the weights to show, or how many of those that change most. The
    loss may be a function that returns it. ``notation`` and ``opened`` are as for ``explain``.

    >>> from tinygrad_rl import Parameter
    >>> w = Parameter([0.3, 0.5, 0.0], name="w")
    >>> error = 0.5 * (1 - w @ np.array([0.5, 0.5, 1.0])) ** 2
    >>> [round(row.new, 9) for row in explain_step(error, SGD([w], lr=0.5)).rows]
    [0.45, 0.65, 0.3]
    """
    loss = recorded(loss, "explain_step")
    if not isinstance(loss, Tensor) or not isinstance(optimizer, Optimizer):
        raise ArgumentError(
            "explain_step needs a loss Tensor and an optimizer, in that order, and got "
            f"{type(loss).__name__} and {type(optimizer).__name__}."
        )
    graph = ElementGraph(loss, notation=notation, name=notation_of(notation).loss, opened=opened)
    return Sheet(graph, optimizer, weights)


class Sheet(Worked):
    """The worked sheet of one update. ``sheet["w_111"]`` gives any weight's ``Update``."""

    @np.errstate(all="ignore")
    def __init__(self, graph: ElementGraph, optimizer: Optimizer, weights: Any) -> None:
        self.graph, self._output = graph, graph.output
        require_graph(graph.root)
        # The optimizer may step before the sheet is read, so take all that is needed now.
        self._old = {p: p.data for p in optimizer.params}
        moved = [p for p in optimizer.params if p.requires_grad and p in graph.gradients]
        with Isolation(optimizer):
            self._after = {p: optimizer.preview(p, graph.gradients[p]) for p in moved}
        #: The value of each of the optimizer's Parameters after the step.
        self.new = {
            p: np.array(self._after[p][0] if p in self._after else old, p.dtype)
            for p, old in self._old.items()
        }
        self._memory = optimizer.memory
        self._recalled = {p: optimizer._recall(p) for p in optimizer.params}
        self._counted = ["step"] * optimizer.counts_steps
        self._carried = {}
        if "velocity" in optimizer.memory:
            slot = optimizer.memory.index("velocity")
            shares = {p: getattr(optimizer.of(p), "momentum", 1.0) for p in moved}
            self._carried = {p: shares[p] * optimizer.state[p][slot].data for p in moved}
        self._step_size = symbol_of(graph.notation.step_size)
        self._slope = Partial(self._output.symbol, Symbol("w"))
        self._descent = negated(times(self._step_size, self._slope))
        plain = type(optimizer) is SGD and not optimizer.weight_decay and not optimizer.nesterov
        plain = plain and len(optimizer.param_groups) == 1
        self._lr = optimizer.lr if plain else None
        self._rule = self._sgd_rule(optimizer) if plain else _described(optimizer)
        self._shown = self._chosen(weights)
        self._by_size = isinstance(weights, (int, np.integer)) and weights < self._total
        #: The weights that the sheet shows.
        self.rows = [self[element] for element in self._shown]

    def __getitem__(self, weight: Any) -> Update:
        element = self.graph.find(weight)
        p: Any = element.quantity.node
        if p not in self.new:
            raise ArgumentError(f"{element.name} is not one of this optimizer's weights.")
        index, slots = element.index, zip(self._memory, self._after.get(p, ())[1:], strict=False)
        return Update(
            element.name,
            float(self._old[p][index]),
            self.graph.gradient(element) if p in self._after else 0.0,
            float(self._carried[p][index]) if p in self._carried else None,
            float(self.new[p][index]),
            {name: float(values[index]) for name, values in slots},
        )

    def _chosen(self, weights: Any) -> list[Element]:
        if not isinstance(weights, (int, np.integer)):
            listed = weights if isinstance(weights, list) else [weights]
            return [self.graph.find(weight) for weight in listed]
        if min(whole("weights", weights), self._total) > MOST_ROWS:
            raise LimitError(f"A sheet has at most {MOST_ROWS:,} rows. Use sheet.new for all.")
        candidates = []
        for position, p in enumerate(self._after):
            sizes = np.nan_to_num(np.abs(self.new[p] - self._old[p]), nan=np.inf).ravel()
            largest = np.argpartition(-sizes, weights)[:weights] if sizes.size > weights else None
            for flat in range(sizes.size) if largest is None else largest:
                candidates.append((-float(sizes[flat]), position, int(flat)))
        quantities = [self.graph.quantities[p] for p in self._after]
        kept = sorted(candidate[1:] for candidate in sorted(candidates)[:weights])
        return [quantities[position].at(flat) for position, flat in kept]

    @property
    def _total(self) -> int:
        return sum(p.size for p in self._after)

    @cached_property
    def _rerun(self) -> dict[Tensor, Any]:
        with np.errstate(all="ignore"), Isolation({node.op for node in self.graph.nodes}):
            return replay(moving(self.graph), {p: self.new[p] for p in self._after})

    @property
    def new_loss(self) -> float:
        """The loss with the new weights, on the same data and with the same targets."""
        value: Any = self._rerun.get(self.graph.root, self.graph.root.data)
        return float(value.item())

    def _sgd_rule(self, optimizer: Any) -> Phrase:
        w, change = Symbol("w"), Symbol("Δw")
        size: Phrase = [", with step size ", self._step_size, " = ", Number(optimizer.lr)]
        if not optimizer.memory:
            return [w, " ← ", Sum((w, self._descent)), *size]
        rule: Phrase = [w, " ← ", Sum((w, change)), ", ", change, " = "]
        momentum: Phrase = [" and momentum ", Symbol("μ"), " = ", Number(optimizer.momentum)]
        return [*rule, Sum((self._descent, CARRIED)), *size, *momentum]

    def blocks(self) -> Sequence[Block]:
        forward: list[Block] = [Prose(["Forward pass:"], heading=True), forward_pass(self.graph)]
        blocks = [
            *forward,
            *stop_blocks(self.graph, behind=False),
            *self.blocks_after_forward_pass(),
        ]
        return [*blocks, *glossary(self.graph, blocks, _GLOSSARY_LINES)]

    def blocks_after_forward_pass(self) -> Sequence[Block]:
        """Return the backward pass, the update and its effect."""
        return [
            *self._backward.blocks(),
            Prose(["Update: ", *self._rule], heading=True),
            *self._table(),
            self._new_weights(),
            Equations(self._afterwards()),
        ]

    def questions(self) -> Sequence[Block]:
        return [*problem(self.graph), *self.questions_after_forward_pass()]

    def questions_after_forward_pass(self) -> Sequence[Block]:
        """Return the backward pass, the update and the new loss, to be filled in."""
        shown = self._shown
        if self._by_size:  # which weights change most is an answer too
            every = (self.graph.quantities[p].at(k) for p in self._after for k in range(p.size))
            shown = list(itertools.islice(every, len(shown)))
        memory: list[str | Formula] = [f"old {name}" for name in self._memory]
        if self._lr is not None and memory:
            memory = [_LAST_CHANGE]
        head = ["weight", "old", *memory, *self._counted]
        rows: list[list[str | Formula]] = [[*head, self._slope, Symbol("Δw"), "new"]]
        for element in shown:
            p: Any = element.quantity.node
            known = [self._old[p], *self._recalled[p]]
            numbers = (Number(float(np.broadcast_to(x, p.shape)[element.index])) for x in known)
            rows.append([element.symbol, *numbers, BLANK, BLANK, BLANK])
        return [
            *self._backward.questions(),
            Prose(["Update: ", *self._rule], heading=True),
            *([Table(rows)] if shown else []),
            self._new_weights(),
            asked([self._output.symbol], 1),
        ]

    def _new_weights(self) -> Prose:
        held = held_fixed(self.graph)
        return Prose([f"With the new weights{held and f', and {held}'}:"], heading=True)

    @cached_property
    def _backward(self) -> BackwardLines:
        return BackwardLines(self.graph, len(self._shown))

    def _table(self) -> list[Block]:
        rows, lr = self.rows, self._lr
        found = [line and line.right[0] for line in map(self._backward.equation, self._shown)]
        columns: dict[str | Formula, list[Any]] = {"weight": [e.symbol for e in self._shown]}
        columns["old"] = [Number(row.old) for row in rows]
        formulas = [x if x and len(TEXT(x)) <= 44 else "" for x in found]
        if any(formulas):
            columns["formula"] = formulas
        columns[self._slope] = [Number(row.gradient) for row in rows]
        if lr is not None:
            columns[self._descent] = [Number(-lr * row.gradient) for row in rows]
        if self._carried:
            title = CARRIED if lr is not None else "momentum term"
            columns[title] = [Number(row.momentum or 0.0) for row in rows]
        for name in self._memory:
            if name != "velocity":
                columns[f"new {name}"] = [Number(row.memory.get(name, 0.0)) for row in rows]
        if lr is None or self._carried:
            columns[Symbol("Δw")] = [Number(row.change) for row in rows]
        columns["new"] = [Number(row.new) for row in rows]

        blocks: list[Block] = (
            [Table([list(columns), *zip(*columns.values(), strict=True)])] if rows else []
        )
        if self._by_size:
            blocks.append(Prose([f"These {len(rows)} of {self._total:,} weights change most."]))
        if still := [p for p in self._old if p not in self._after]:
            names = ", ".join(p.name or "one with no name" for p in still[:6])
            more = f" and {len(still) - 6} more" if len(still) > 6 else ""
            blocks.append(
                Prose([f"Frozen or unused by the loss, and so unchanged: {names}{more}."])
            )
        return blocks

    def _afterwards(self) -> list[Equation]:
        """Show the loss, and the prediction if it is one number."""
        sources = self.graph.sources(self._output.quantity)
        moved = [x for x in sources if x.node.op and x.value.size == 1 and x.node in self._rerun]
        lines = [_then_and_now(x.at(0), np.ravel(self._rerun[x.node])[0]) for x in moved[:2]]
        return [*lines, _then_and_now(self._output, self.new_loss)]


def _then_and_now(element: Element, value: float) -> Equation:
    return Equation(element.symbol, [Number(float(value))], ["it was ", Number(element.value)])


def _described(optimizer: Optimizer) -> Phrase:
    """An optimizer's docstring starts with its update equation."""
    equation = inspect.cleandoc(type(optimizer).__doc__ or "").partition("\n")[0]
    return [repr(optimizer), f": {equation}" if equation else ""]
