"""Formulas for one step of the chain rule, read off the operations between two quantities."""

import dataclasses
from typing import Any

import numpy as np

from tinygrad_rl.core import Parameter, Tensor
from tinygrad_rl.derivation.elements import ElementGraph
from tinygrad_rl.derivation.formula_values import holds
from tinygrad_rl.derivation.jacobians import (
    Cone,
    Copy,
    Elementwise,
    MatrixProduct,
    Termwise,
    identity_rows,
)
from tinygrad_rl.derivation.quantities import Element, Quantity
from tinygrad_rl.derivation.templates import (
    ARITHMETIC,
    NoFormulaError,
    elementwise_slope,
    filled,
    parsed,
    settings_of,
)
from tinygrad_rl.operation import PRIMITIVES, Primitive
from tinygrad_rl.typesetting.formula import (
    ONE,
    ZERO,
    Call,
    Formula,
    Joined,
    Number,
    Over,
    Partial,
    Symbol,
    Words,
    negated,
    plus,
    raised,
    times,
)
from tinygrad_rl.typesetting.style import TEXT

#: Past these sizes a formula no longer helps: characters, terms of a sum, and operations read.
_LONGEST, _MOST_TERMS, _MOST_STEPS = 64, 4, 60

DIRECT = "direct"

#: Their slope is 0 everywhere, so whatever follows them does not matter.
_STEP_FUNCTIONS = ("sign", "floor", "ceil", "trunc", "rint")


def _builtin_name(op: Primitive) -> str | None:
    return op.name if PRIMITIVES.get(op.name) is op else None


class Writer:
    """Writes the formulas of one element, in terms of the quantities before it."""

    def __init__(
        self, graph: ElementGraph, element: Element, constants: dict[Tensor, str] | None = None
    ) -> None:
        self.graph, self.element = graph, element
        #: If given, constant tensors with no name are written as letters, and listed here.
        self.constants = constants
        #: Whether the formula holds a number or a choice that other elements need not share.
        self.particular = False
        self._steps = 0
        self._in_slope = False

    def _step(self) -> None:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise NoFormulaError

    def _number(self, array: object, flat: int) -> Formula:
        values = np.asarray(array)
        self.particular |= bool(values.size > 1 and values.min() != values.max())
        return Number(float(values.flat[flat]))

    def value(self, node: Tensor, flat: int) -> Formula:
        """Return an element as its symbol, or else as its formula, or in a slope as its number."""
        if node in self.graph.quantities:
            return self.graph.quantities[node].at(flat).symbol
        if node.op is not None and not self._in_slope:
            return self.computed(node, flat)
        if node.op is not None:
            steps = self._steps
            try:
                formula = self.computed(node, flat)
                if len(TEXT(formula)) <= _LONGEST * 2 // 3:
                    return formula
            except NoFormulaError:
                self._steps = steps + 1
            self.particular = True
        elif self.constants is not None and node.size > 1 and np.ptp(node.data * 1.0) > 0:
            letter = self.constants.setdefault(node, "c" + "′" * len(self.constants))
            index = zip(np.unravel_index(flat, node.shape), node.shape, strict=True)
            return Symbol(letter, tuple(int(k) + 1 for k, length in index if length > 1))
        return self._number(node.data, flat)

    def _input(self, node: Tensor, position: int, flat: int) -> Formula:
        source, saved = node.inputs[position], self.graph.jacobian(node).saved[position]
        if isinstance(source, Parameter):  # its symbol stands for one value, and it may have two
            quantity = self.graph.quantities.get(source)
            value = quantity.value if quantity else source.data
            if value is not saved and not np.array_equal(value, saved, equal_nan=True):
                return self._number(saved, flat)
        if not isinstance(source, Tensor):
            return self._number(saved, flat)
        return self.value(source, int(flat))

    def _terms(self, jacobian: Termwise, position: int, flat: int) -> list[Formula]:
        return [self._input(jacobian.node, position, k) for k in jacobian.columns(position, flat)]

    def computed(self, node: Tensor, flat: int) -> Formula:
        """Return the formula by which an element of a node was computed."""
        self._step()
        jacobian = self.graph.jacobian(node)
        name, positions = _builtin_name(jacobian.op), range(len(node.inputs))
        if isinstance(jacobian, Copy):
            position, origin = jacobian.origin(flat)
            return ZERO if position < 0 else self._input(node, position, origin)
        if name in ("softmax", "log_softmax"):
            return self._entry(name, node, flat)
        if not isinstance(jacobian, Termwise):
            raise NoFormulaError
        if len(jacobian.columns(0, flat)) > _MOST_TERMS:
            if isinstance(jacobian, MatrixProduct) and not self._in_slope:
                return self._long_product(jacobian, flat)
            raise NoFormulaError
        in_target = node.stopped or node in self.graph.behind  # where the flag says "terminated"
        flagged = name == "where" and not self._in_slope and in_target
        chooses = name == "where" or (self._in_slope and name in ("clip", "maximum", "minimum"))
        if chooses and not flagged:
            self.particular = True  # write only the input that was taken
            read = [np.ravel(jacobian.saved[k])[jacobian.columns(k, flat)[0]] for k in positions]
            if name == "where":
                return self._terms(jacobian, 1 if read[0] else 2, flat)[0]
            if (result := np.ravel(node.data)[flat]) in read:
                return self._terms(jacobian, read.index(result), flat)[0]
        lines = [self._terms(jacobian, k, flat) for k in positions]
        if isinstance(jacobian, MatrixProduct):
            return plus(*map(times, *_weight_first(node, lines)))
        terms = [term for line in lines for term in line]
        if name == "where" and isinstance(terms[0], Number):
            terms[0] = Words(str(bool(terms[0].value)))
        if name == "sum_of_squares":
            divisor = Number(1 / node.params.get("divisor", 1))
            return times(plus(*(raised(term, Number(2)) for term in terms)), divisor)
        if name == "stop_gradient":
            return Call("detach", tuple(terms)) if node.stopped == "detach" else terms[0]
        if name in ARITHMETIC:
            return ARITHMETIC[name](*terms)
        symbol = jacobian.op.name if jacobian.op.symbol in ("%", "//") else jacobian.op.symbol
        return Call(symbol, (*terms, *settings_of(node)))

    def _long_product(self, jacobian: MatrixProduct, flat: int) -> Formula:
        """Return an element of a product of two quantities as Σ_i w_1i2·y_0i."""
        factors = []
        for position, source in enumerate(jacobian.node.inputs):
            if not isinstance(source, Tensor) or source not in self.graph.quantities:
                raise NoFormulaError
            first = self.graph.quantities[source].at(jacobian.columns(position, flat)[0])
            labels: list[int | str] = [k + 1 for k in first.index]
            labels[-2 if position and source.ndim > 1 else -1] = "i"
            factors.append(first.quantity.labelled(labels))
        return Over(("i",), times(*_weight_first(jacobian.node, factors)))

    def _entry(self, function: str, node: Tensor, flat: int) -> Formula:
        """Return softmax(z_2)_1. The vector needs a name, and must run along the last axis."""
        quantity = self.graph.quantities.get(node.inputs[0])
        if quantity is None or np.size(axis := node.params["axis"]) != 1:
            raise NoFormulaError
        last = len(quantity.shape) - 1
        if last not in quantity.written or np.ravel(axis)[0] not in (-1, last):
            raise NoFormulaError
        element = quantity.at(flat)
        vector = dataclasses.replace(quantity, written=quantity.written[:-1])[element.index].symbol
        call = Call(function, (dataclasses.replace(vector, value=None),))
        return Joined((call, Symbol("", (element.index[-1] + 1,))))

    def slope(self, node: Tensor, flat: int, cone: Cone) -> Formula:
        """Return the slope of an element by the one element from which the cone starts."""
        self._step()
        jacobian, terms = self.graph.jacobian(node), []
        for position, source in jacobian.sources.items():
            if source not in cone:
                continue
            rows = jacobian.pull(position, identity_rows(np.array([flat])), cone[source])
            for column, number in zip(rows.column, rows.slope, strict=True):
                local = self._local(node, flat, position, int(column), float(number))
                named = source in self.graph.quantities
                if not holds(local, float(number)):
                    raise NoFormulaError
                inner = ONE if named else self.slope(source, int(column), cone)
                is_step = isinstance(inner, Call) and inner.primed and inner.name in _STEP_FUNCTIONS
                terms.append(inner if is_step else times(local, inner))
        return plus(*terms)

    def _local(self, node: Tensor, flat: int, position: int, column: int, number: float) -> Formula:
        """Return the slope of one operation's element by one element of one input."""
        jacobian = self.graph.jacobian(node)
        op, name = jacobian.op, _builtin_name(jacobian.op)
        if isinstance(jacobian, MatrixProduct):
            term = np.flatnonzero(jacobian.columns(position, flat) == column)[0]
            return self._input(node, 1 - position, jacobian.columns(1 - position, flat)[term])
        if op.kind == "move":
            return Number(number)
        if op.selects and name != "relu":  # taken or not
            self.particular = True
            return Number(number)
        if name == "logsumexp":
            return self._entry("softmax", node, column)
        if name in ("softmax", "log_softmax"):
            self.particular = True
            named = name == "softmax" and node in self.graph.quantities

            def share(k: int) -> Formula:
                return self.value(node, k) if named else self._entry("softmax", node, k)

            rest = plus(Number(float(column == flat)), negated(share(column)))
            return times(share(flat), rest) if name == "softmax" else rest

        def operand(key: str) -> Formula:
            if key == "out":
                return self.value(node, flat)
            if isinstance(jacobian, Elementwise):
                return self._terms(jacobian, int(key[1]), flat)[0]
            return self._input(node, int(key[1]), column)

        term_by_term = op.slopes and len(set(map(np.shape, jacobian.saved))) == 1
        if not (term_by_term or isinstance(jacobian, Elementwise)):
            raise NoFormulaError
        if (
            name == "sigmoid"
            and self.graph.notation.slope_from_output
            and node in self.graph.quantities
        ):
            return filled(parsed("{out}·(1−{out})"), operand)
        if name == "exp" and node in self.graph.quantities:
            return operand("out")
        return elementwise_slope(node, position, operand)

    @np.errstate(all="ignore")
    def slope_by(self, lower: Element) -> Formula | None:
        """Return ∂element/∂lower with no quantity between, or None if it has no short formula."""
        region, self._in_slope = self.graph.region(self.element.quantity), True
        if len(region) > 10 * _MOST_STEPS:
            return None
        try:
            formula = self.slope(region[-1], self.element.flat, self.graph.cone(lower, region))
        except NoFormulaError:
            return None
        return formula if len(TEXT(formula)) <= _LONGEST else None


def slope_formula(graph: ElementGraph, upper: Element, lower: Element) -> Formula:
    """Return ∂upper/∂lower, for elements of neighbouring quantities: σ'(z_21), or w_211."""
    formula = Writer(graph, upper).slope_by(lower)
    partial = Partial(upper.symbol, lower.symbol)
    return formula or one_step(graph, upper.quantity, lower.quantity, partial)


def one_step(graph: ElementGraph, upper: Quantity, lower: Quantity, partial: Formula) -> Formula:
    """Return the ∂ of one step, marked as direct where the whole derivative has other terms."""
    return Call(DIRECT, (partial,)) if graph.has_detour(upper, lower) else partial


@np.errstate(all="ignore")
def definition(graph: ElementGraph, element: Element) -> Formula | None:
    """Return how the forward pass computed an element, or None if that has no short formula."""
    quantity = element.quantity
    if quantity.node.op is None:
        return None
    try:
        formula = Writer(graph, element).computed(quantity.node, element.flat)
    except NoFormulaError:
        return None
    fits = len(TEXT(formula)) <= 2 * _LONGEST
    return formula if fits and holds(formula, element.value) else None


def _weight_first(product: Tensor, sides: list[Any]) -> list[Any]:
    return sides[::-1] if isinstance(product.inputs[1], Parameter) else sides
