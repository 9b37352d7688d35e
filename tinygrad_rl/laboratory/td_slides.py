"""One update of Q-learning, worked out from the transition to the new weight."""

import dataclasses
from typing import NamedTuple

from tinygrad_rl.derivation import ElementGraph
from tinygrad_rl.derivation.quantities import Element
from tinygrad_rl.derivation.sheet import CARRIED
from tinygrad_rl.drawing.picture import Slide
from tinygrad_rl.laboratory.experiment import LabSettings
from tinygrad_rl.laboratory.walk import WalkStep
from tinygrad_rl.typesetting.document import Equation
from tinygrad_rl.typesetting.formula import (
    Formula,
    Number,
    Partial,
    Product,
    Sum,
    Symbol,
    chained,
    with_numbers,
)
from tinygrad_rl.typesetting.symbols import symbol_of


class WeightChange(NamedTuple):
    """What the update does to one weight, and the slopes by which."""

    weight: Element
    slope: float
    #: The target's slope by the weight, or None where the gradient is stopped there.
    target_slope: float | None
    #: The last change, this one, and the weight after it.
    velocity: float
    step: float
    new: float


def _valued(name: str, value: float) -> Symbol:
    return dataclasses.replace(symbol_of(name), value=value)


def _minus(first: Formula, second: Formula) -> Formula:
    return Sum((first, Product(-1.0, (second,))))


def _worked(left: Symbol, formula: Formula) -> Equation:
    return Equation(left, [formula, with_numbers(formula), with_numbers(left)])


def td_slides(
    story: str,
    now: WalkStep,
    settings: LabSettings,
    graph: ElementGraph,
    best_next: float,
    target_value: float,
    change: WeightChange | None,
) -> list[Slide]:
    """Return the transition, the target, δ and, for a chosen weight, its new value."""
    q, letters = graph.output, graph.notation
    reward, target = _valued(letters.reward, now.reward), _valued(letters.target, target_value)
    future = chained(
        _valued(letters.discount, settings.discount), Symbol("max Q′", value=best_next)
    )
    backup = _worked(target, reward if now.terminated else Sum((reward, future)))
    delta = _valued(letters.td_error or "δ", target_value - q.value)
    ending = "No Q′ follows the end." if now.terminated else ""
    slides = [
        Slide(True, "Transition", [], [], note=story),
        Slide(True, "Target", [backup], [], note=ending),
        Slide(True, "Error", [_worked(delta, _minus(target, q.symbol))], []),
    ]
    if change is None:
        return [*slides, Slide(True, "New weight", [], [], note="Choose a weight to follow.")]

    weight, lr = change.weight.symbol, _valued(letters.step_size, settings.lr)
    slope: Formula = Partial(q.symbol, weight)
    size: Formula = Number(change.slope)
    if change.target_slope is not None:
        slope = _minus(slope, Partial(target, weight))
        size = _minus(size, Number(change.target_slope))
    rule, numbers = [chained(lr, delta, slope)], [with_numbers(chained(lr, delta, size))]
    if settings.momentum:
        rule.append(CARRIED)
        numbers.append(chained(Number(settings.momentum), Number(change.velocity)))
    step = Symbol("Δw", value=change.step)
    equations = [
        Equation(step, [Sum(tuple(rule)), Sum(tuple(numbers)), with_numbers(step)]),
        Equation(weight, [Sum((weight, step)), Number(change.new)], relation="←"),
    ]
    return [*slides, Slide(True, "New weight", equations, [])]
