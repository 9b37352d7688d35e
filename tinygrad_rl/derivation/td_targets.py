"""What a derivation says where the gradient stops: a TD target's parts, and what is held fixed."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tinygrad_rl.core import Tensor
from tinygrad_rl.core.notes.names import TD_TARGET
from tinygrad_rl.core.notes.unrecorded import Backup
from tinygrad_rl.derivation.elements import ElementGraph
from tinygrad_rl.derivation.forward import forward_equation, forward_pass, values_of
from tinygrad_rl.derivation.notation import Notation
from tinygrad_rl.derivation.quantities import Element, Quantity
from tinygrad_rl.typesetting.document import Block, Equation, Equations, Phrase, Prose
from tinygrad_rl.typesetting.formula import (
    Call,
    Formula,
    Number,
    Product,
    Sum,
    Symbol,
    Words,
    chained,
    with_numbers,
)
from tinygrad_rl.typesetting.symbols import symbol_of

#: The most stops that are named, transitions of a batch worked out, and lines behind a stop.
_MOST_NAMED, _MOST_TRANSITIONS, _MOST_BEHIND = 3, 3, 12
_MOST_CHOICES = 6
TRUE_GRADIENT = Prose(["The true gradient, which flows through every stop:"], heading=True)


def cause_of(stop: Tensor) -> str:
    """Say what stopped a gradient, so that it can follow "it"."""
    causes = {TD_TARGET: "is a TD target", "detach": "is detached"}
    how = "under" if stop.stopped == "no_grad" else "by"
    return causes.get(str(stop.stopped), f"was computed {how} {stop.stopped}")


def held_fixed(graph: ElementGraph, variable: Tensor | None = None) -> str:
    """Return what finite differences do not move, as "target held fixed", or else ""."""
    unnamed = {"detach": "the detached value", "no_grad": "the value from no_grad"}
    names = dict.fromkeys(
        graph.quantities[x].name
        if x in graph.quantities
        else unnamed.get(str(x.stopped), f"the value from {x.stopped}")
        for x in graph.stops
        if x is not variable
    )
    if len(names) > _MOST_NAMED:
        return f"{len(graph.stops):,} stopped values held fixed"
    return f"{' and '.join(names)} held fixed" if names else ""


def target_formula(backup: Backup, notation: Notation) -> Formula:
    """Return r + γ · max Q′ in a notation's letters."""
    future = chained(symbol_of(notation.discount), Words(backup.name))
    return Sum((symbol_of(notation.reward), future))


def stop_blocks(graph: ElementGraph, *, behind: bool = True) -> list[Block]:
    """Work out each TD target, say where the gradient stops, and show what is ``behind`` that."""
    live = [x for x in graph.quantities.values() if x.node not in graph.behind]
    targets = [x for x in live if hasattr(x.node, "backup")][-_MOST_NAMED:]
    others = [x for x in live if x.node.stopped and x not in targets]
    blocks: list[Block] = []
    for target in targets:
        flows = "stops at" if target.node.stopped else "flows on through"
        heading: Phrase = [f"The gradient {flows} the TD target:"]
        blocks += [Prose(heading, heading=behind), *_backup_blocks(graph, target)]
    for stop in others[-_MOST_NAMED:]:
        heading = ["The gradient stops at ", stop.symbol, f", which {cause_of(stop.node)}"]
        blocks.append(Prose([*heading, ":" if behind else "."], heading=behind))
        if behind:
            lines = list(forward_pass(graph, [stop], _MOST_BEHIND).lines)
            if len(lines) < stop.value.size:  # of a batch, work out the first few
                first = map(stop.at, range(min(stop.value.size, _MOST_TRANSITIONS)))
                lines += [x for x in map(partial(forward_equation, graph), first) if x.right[0]]
            blocks.append(Equations(lines))
    if any(stop.node.op is None for stop in others):
        blocks.append(
            Prose(["  To see how it was computed, give a function in place of the loss."])
        )
    shown = [x for x in graph.quantities.values() if x.node in graph.behind and x.is_computed]
    shown = [x for x in shown if not (targets and x.node.name in ("r", "γ", "terminated"))]
    if behind and shown:
        heading = ["Behind the stop, where no gradient flows:"]
        blocks += [Prose(heading, heading=True), forward_pass(graph, shown, _MOST_BEHIND)]
    return blocks


def _backup_blocks(graph: ElementGraph, target: Quantity) -> list[Block]:
    backup, size = target.node.backup, target.value.size
    ended = np.broadcast_to(backup.terminated, target.shape).ravel()
    shown = list(range(min(size, _MOST_TRANSITIONS)))
    if ended.any() and not ended[shown].any():  # both kinds of transition are worth seeing
        shown[-1] = int(ended.argmax())
    lines = [line for flat in shown for line in _transition(graph, target.at(flat))]
    if size > len(shown):
        lines.append(Equation(target.symbol, [values_of(target.value)]))
    reward, discount = symbol_of(graph.notation.reward), symbol_of(graph.notation.discount)
    legend: Phrase = ["  ", reward, " is the reward, ", discount, " the discount, and "]
    return [Equations(lines), Prose([*legend, Symbol(backup.name), f" {backup.meaning}."])]


def _transition(graph: ElementGraph, target: Element) -> list[Equation]:
    """Return target = r + γ·max Q′ for one transition, and its TD error if that has a letter."""
    backup, notation = target.quantity.node.backup, graph.notation
    position = tuple(k + 1 for k in target.index) if target.quantity.value.size > 1 else ()

    def part(symbol: Symbol, values: Any) -> Symbol:
        value = float(np.broadcast_to(values, target.quantity.shape)[target.index])
        below = symbol.subscript + (position if np.ndim(values) else ())
        return replace(symbol, subscript=below, value=value)

    reward = part(symbol_of(notation.reward), backup.reward)
    future = part(Symbol(backup.name), backup.future)
    ended = bool(part(Symbol(""), backup.terminated).value)
    formula: Formula = reward
    if not ended:
        discount = part(symbol_of(notation.discount), backup.discount)
        formula = Sum((reward, Product(1.0, (discount, future))))
    flag = f"terminated = {ended}" + ", so nothing follows" * ended
    steps = [formula, with_numbers(formula), Number(target.value)]
    lines = [Equation(target.symbol, steps, [flag])]
    choices = None if backup.choices is None or position else np.ravel(backup.choices)
    if choices is not None and not ended and len(choices) <= _MOST_CHOICES and not graph.behind:
        largest = Call("max", tuple(Number(float(x)) for x in choices))
        lines.append(Equation(future, [largest, with_numbers(future)]))
    if notation.td_error and (prediction := _prediction(graph, target)):
        error = Sum((target.symbol, Product(-1.0, (prediction.symbol,))))
        delta = replace(symbol_of(notation.td_error), subscript=position)
        value = Number(target.value - prediction.value)
        lines.append(Equation(delta, [error, with_numbers(error), value], ["the TD error"]))
    return lines


def _prediction(graph: ElementGraph, target: Element) -> Element | None:
    """Return the element that a loss compares with a target, if it has a name."""
    stop = target.quantity.node
    for node in graph.nodes:
        if node.op and node.op.name in ("subtract", "huber_loss"):
            others = [x for x in node.inputs if x is not stop]
            if len(others) == 1 and isinstance(x := others[0], Tensor) and x.shape == stop.shape:
                if x in graph.quantities:
                    return graph.quantities[x].at(target.flat)
                return graph.copied_from(Quantity(x, x.data, Symbol("")).at(target.flat))
    return None
