"""From a term to a formula. Side by side is a matrix product, and ⊙ is an elementwise one."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tinygrad_rl.derivation.symbolic.algebra import as_ratio
from tinygrad_rl.derivation.symbolic.index_form import Closed, IndexSpeller, subscripted, tight
from tinygrad_rl.derivation.symbolic.simplify import is_transposed
from tinygrad_rl.derivation.symbolic.terms import Term, is_number
from tinygrad_rl.ops.reductions import layout_of
from tinygrad_rl.typesetting.formula import (
    Call,
    Formula,
    Infix,
    Joined,
    Number,
    Partial,
    Position,
    Power,
    Product,
    Sum,
    Symbol,
    Transposed,
    Words,
)

COMPARISONS = {
    "np.greater": ">",
    "np.less": "<",
    "np.greater_equal": "≥",
    "np.less_equal": "≤",
    "np.equal": "=",
    "np.not_equal": "≠",
}
_NAMES = {
    "np.bitwise_and": "and",
    "np.bitwise_or": "or",
    "np.invert": "not",
    "np.logical_not": "not",
    "broadcast_to": "broadcast",
    "maximum": "maximum",
    "minimum": "minimum",
}
_REDUCTIONS = ("sum", "max", "min")


def shown_parts(term: Term) -> list[Term]:
    """Return the terms that the formula of a term mentions."""
    return term.parts[:1] if term.form == "alias" else term.parts


def _multiplied(factors: Sequence[Formula], sign: str) -> Formula:
    parts = [x if isinstance(x, Power) else tight(x) for x in factors]
    return Infix(tuple(parts), sign) if len(factors) > 1 else factors[0]


class Speller(IndexSpeller):
    """Writes whole terms."""

    def expanded(self, term: Term) -> Formula:
        args, params = term.args, term.params
        match term.form:
            case "number":
                return Number(float(term.value))
            case "line" | "cast" if term.dtype.kind == "f":
                return self(args[0])
            case "addition":
                return Sum(tuple(map(self, self._addends(term))))
            case "product":
                return self._product(term)
            case "matmul":
                chained = args[0].form == "matmul" and args[0] not in self.symbols
                left = self(args[0]) if chained else tight(self(args[0]))
                return Infix((left, tight(self(args[1]))), "" if term.ndim else "·")
            case "outer":
                return _multiplied([self(x) for x in args], "⊗")
            case "transpose" if is_transposed(term):
                return Transposed(tight(self(args[0])))
            case "alias":
                settings = self._settings(dict(params.get("settings", ())))
                return Call(params["name"], (self(args[0]), *settings), "of" in params)
            case "index":
                return subscripted(self(args[0]), map(self._position, params["index"]))
            case "broadcast_to" if is_number(args[0]):
                number, shape = args[0].value, tuple(Number(float(n)) for n in term.shape)
                ones = Call("ones" if number else "zeros", shape)
                return ones if number in (0, 1) else Product(float(number), (ones,))
            case "reshape" | "broadcast_to" if index := new_axes(args[0].shape, term.shape):
                return subscripted(self(args[0]), map(self._position, index))
            case "reshape":
                return Call("reshape", (self(args[0]), Words(str(term.shape))))
            case "rows":
                rows = Call("arange", (Number(float(term.size)),))
                return subscripted(
                    rows, [Words(":"), *[Words("None")] * (term.ndim - 1)] * (term.ndim > 1)
                )
            case "onehot":
                return Call("onehot", (self(args[0]),))
            case "scatter":
                places = [
                    Joined((tight(self(x)), Words(" at "), self._index(index)))
                    for x, index in zip(args, params["indices"], strict=True)
                ]
                into = Words(f"shape={term.shape}")
                if len(places) > 4:  # as a sum, they can be folded
                    return Sum(tuple(Call("scatter", (place, into)) for place in places))
                return Call("scatter", (*places, into))
            case "patches" | "unpatch":
                plain = {"dilation": (1,) * len(params["kernel"]), "fill": 0.0}
                plain["padding"] = ((0, 0),) * len(params["kernel"])
                plain["stride"] = params["kernel"]
                plain["fill"] = params.get("fill") if params["padding"] == plain["padding"] else 0.0
                window = {k: x for k, x in params.items() if k not in plain or x != plain[k]}
                return Call(term.form, (self(args[0]), *self._settings(window)))
            case "opaque":
                number = f"_{params['position'] + 1}" * (len(args) > 3)
                return Call(f"{params['of'].name}_vjp{number}", tuple(map(self, args)))
            case "item":
                return subscripted(self(args[0]), [Position(params["k"])])
            case form if form in _REDUCTIONS:
                return self._reduction(term, form)
            case form if form in COMPARISONS and not params:
                sign = Words(f" {COMPARISONS[form]} ")
                return Closed((Words("["), self(args[0]), sign, self(args[1]), Words("]")))
        if term.form in ("softmax", "log_softmax") and params["axis"] == (term.ndim - 1,):
            params = {}
        return Call(name_of(term), (*map(self._argument, args), *self._settings(params)))

    def _addends(self, term: Term) -> Iterator[Term]:
        waiting = list(term.args[::-1])
        while waiting:
            x = waiting.pop()
            if x.form == "addition" and x not in self.symbols:
                waiting += x.args[::-1]
            else:
                yield x

    def _argument(self, x: Any) -> Formula:
        if isinstance(x, Term):
            return self(x)
        if isinstance(x, (list, tuple)) and any(isinstance(part, Term) for part in x):
            return Call("", tuple(map(self._argument, x)))
        if isinstance(x, np.ndarray):
            return Words(str(x.tolist()) if x.size <= 6 else "…")
        plain = isinstance(x, (int, float, str, tuple, list, np.generic, np.dtype)) or x is None
        return Words(str(x) if plain else getattr(x, "__name__", type(x).__name__))

    def _settings(self, params: Mapping[str, Any]) -> list[Formula]:
        return [
            Joined((Words(f"{key}="), self._argument(_lone(x) if key == "axis" else x)))
            for key, x in params.items()
            if not (key == "keepdims" and not x)
        ]

    def _position(self, part: Any) -> Formula:
        if isinstance(part, slice):
            ends = [[] if n is None else [Position(n)] for n in (part.start, part.stop, part.step)]
            step = [Words(":"), *ends[2]] if ends[2] else []
            return Joined((*ends[0], Words(":"), *ends[1], *step))
        if isinstance(part, int):
            return Position(part)
        return Words("...") if part is ... else self._argument(part)

    def _index(self, index: Sequence[Any]) -> Formula:
        return subscripted(Symbol(""), map(self._position, index or [...]))

    def _reduction(self, term: Term, name: str) -> Formula:
        x, axis, keepdims = term.args[0], term.params["axis"], term.params["keepdims"]
        if len(axis) == x.ndim and not keepdims:
            return Call(name, (self(x),))
        if keepdims and axis == (x.ndim - 1,):
            return Call(f"row{name}", (self(x),))
        return Call(name, (self(x), *self._settings(term.params)))

    def _product(self, term: Term) -> Formula:
        coefficient = term.params["coefficient"]
        numbers: list[Formula] = []
        above: list[Formula] = []
        below: list[Formula] = []
        for x, n in zip(term.args, term.params["powers"], strict=True):
            formula = self(x)
            if n == 1 and x not in self.symbols and (left := _beside_a_mean(x, coefficient)):
                coefficient, formula = left, self._reduction(x, "mean")
            if abs(n) == 0.5:
                formula = Call("sqrt", (formula,))
            elif abs(n) != 1:
                formula = Power(formula, Number(float(abs(n))))
            (below if n < 0 else above if x.ndim else numbers).append(formula)
        factors = [x if isinstance(x, Power) else tight(x) for x in numbers]
        if above:
            top = _multiplied(above, "⊙")
            factors.append(tight(top) if isinstance(top, (Product, Partial, Sum)) else top)
        size, divisor, is_root = as_ratio(abs(coefficient))
        bottom: list[Formula] = [Number(divisor)] * (divisor != 1)
        bottom = [Call("sqrt", tuple(bottom))] if is_root else bottom
        if below:
            whole = _multiplied(below, "⊙")
            bottom.append(whole if isinstance(whole, Power) else tight(whole))
        factors += [Power(x, Number(-1.0)) for x in bottom]
        if coefficient == 1 and len(factors) == 1 and not bottom:
            return factors[0]
        return Product(math.copysign(size, coefficient), tuple(factors))


def _beside_a_mean(x: Term, coefficient: float) -> float:
    """Return what is left of a coefficient if a sum is written as a mean, or 0 if it is none."""
    if x.form != "sum" or abs(coefficient) == 0.5:
        return 0
    left = coefficient * layout_of(x.args[0].shape, x.params["axis"]).count_each
    is_plain = any(math.isclose(abs(left), size, rel_tol=1e-14) for size in (1, 0.5))
    return round(2 * left) / 2 if is_plain else 0


def name_of(term: Term) -> str:
    """Return what a formula calls the function of a term."""
    if term.form in _NAMES or term.form.startswith("np."):
        return _NAMES.get(term.form, term.form.removeprefix("np."))
    symbol: str = term.op.symbol
    return symbol if term.form == "custom" or (symbol.isalpha() and symbol != "Σ") else term.form


def _lone(axis: Any) -> Any:
    return axis[0] if isinstance(axis, tuple) and len(axis) == 1 else axis


def new_axes(before: Sequence[int], after: Sequence[int]) -> list[Any] | None:
    """Return the index, such as [:, None], that only adds axes of length 1, if there is one."""
    left, index = list(before), []
    for n in after:
        if left and left[0] == n:
            index.append(slice(None))
            left.pop(0)
        elif n == 1:
            index.append(None)  # type: ignore[arg-type]
        else:
            return None
    return None if left else index
