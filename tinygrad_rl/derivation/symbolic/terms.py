"""Terms: arrays that remember the expression which gave them.

A rule is plain NumPy, so run on terms it writes itself down. Equal expressions are one object.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np

from tinygrad_rl import trees
from tinygrad_rl.errors import UnsupportedError
from tinygrad_rl.operation import NO_PARAMS, Params, Primitive, Value
from tinygrad_rl.ops.custom import CustomPrimitive
from tinygrad_rl.ops.interface import ArrayInterface

T = TypeVar("T")


class Term(ArrayInterface):
    """``op(*args, **params)``, and its value. Terms may stand anywhere in args and params."""

    __slots__ = {
        "args": None,
        "form": "'matmul' for a primitive, 'np.greater' for another call, 'custom' for a user's.",
        "op": "A primitive, a function that has no rule, or None for a leaf.",
        "order": "Above that of its parts.",
        "params": None,
        "parts": "The terms among args and params.",
        "table": None,
        "value": None,
    }
    _rank = 2

    def __init__(
        self,
        table: TermTable,
        form: str,
        value: Value,
        op: Any,
        args: Sequence[Any],
        params: Params,
    ) -> None:
        self.table, self.form, self.value = table, form, value
        self.op: Any = op
        self.args, self.params, self.order = tuple(args), params, len(table.terms)
        self.parts: list[Term] = terms_in((self.args, dict(params)))

    shape = property(lambda self: np.shape(self.value))
    dtype = property(lambda self: np.asarray(self.value).dtype)
    ndim = property(lambda self: np.ndim(self.value))
    size = property(lambda self: np.size(self.value))

    def _apply(self, op: Primitive, operands: Any, params: Params = NO_PARAMS) -> Term:  # type: ignore[override]
        return self.table.apply(op, operands, params)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Params) -> Any:
        if self.table.as_numpy:
            return self._call_without_rule(function, args, kwargs)
        return super().__array_function__(function, types, args, kwargs)

    def _call_without_rule(self, function: Any, args: tuple[Any, ...], kwargs: Params) -> Any:
        if function in _OF_SHAPE_ALONE:
            return function(*values_of(args), **values_of(dict(kwargs)))
        if kwargs.get("out") is not None or function.__name__ in _IN_PLACE:
            self._refuse()
        if isinstance(function, np.ufunc):
            args = tuple(map(self.table.lift, args))
        whole = self.table.apply(function, args, kwargs)
        if not isinstance(whole.value, (tuple, list)):
            return whole
        items = (self.table.make(ITEM, whole, k=k) for k in range(len(whole.value)))
        return trees.with_children(whole.value, items)

    def _plain(self) -> Term:
        return self

    def _rarely(self) -> bool:
        expected, self.table.expects_nan = self.table.expects_nan, False
        return expected or bool(self.value)

    def _require(self, error: Exception) -> None:
        if not np.all(self.value):
            raise error

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError("A formula cannot depend on the numbers that are put into it.")

    __array__ = __bool__ = __float__ = __int__ = __index__ = _refuse

    def __repr__(self) -> str:
        return f"<term {self.form} of shape {self.shape}>"


_OF_SHAPE_ALONE = (np.shape, np.ndim, np.size, np.result_type, np.zeros_like, np.ones_like)
_IN_PLACE = ("at", "copyto", "put", "putmask", "place", "put_along_axis", "fill_diagonal")


def terms_in(tree: Any) -> list[Term]:
    """Return the terms among some arguments."""
    return [x for x in trees.flatten(tree) if isinstance(x, Term)]


def values_of(tree: Any) -> Any:
    """Return some arguments with the value of each term in its place."""
    return trees.map_leaves(lambda x: x.value if isinstance(x, Term) else x, tree)


def behind(roots: Iterable[T], parts: Callable[[T], Iterable[T]]) -> list[T]:
    """Return some terms or nodes and all that they are made of, each after its parts."""
    found: dict[T, None] = {}
    entered: set[T] = set()
    waiting = [(root, False) for root in roots][::-1]
    while waiting:
        term, complete = waiting.pop()
        if complete:
            found[term] = None
        elif term not in entered:
            entered.add(term)
            waiting += [(term, True), *[(part, False) for part in parts(term)][::-1]]
    return list(found)


def _key(x: Any) -> Any:
    if isinstance(x, (tuple, list)):
        return tuple(map(_key, x))
    if isinstance(x, slice):
        return slice, x.start, x.stop, x.step
    return (type(x), x) if isinstance(x, (int, float, str, np.generic, np.dtype)) else id(x)


class TermTable:
    """All terms of one derivation. ``simplify`` may give a simpler term for a call, or None."""

    def __init__(self, simplify: Callable[[TermTable, str, Sequence[Any], Params], Term | None]):
        self._simplify = simplify
        self.terms: dict[Any, Term] = {}
        self._lines: dict[Term, Term] = {}
        #: Whether factors may be moved about. A forward pass stays as its author wrote it.
        self.rearranges = False
        #: Whether NumPy's functions are recorded as they are, and not as our primitives.
        self.as_numpy = False
        #: Whether to tell backprop, when it next asks, that it met a NaN: see ``core/masks.py``.
        self.expects_nan = False
        #: Whether vectors are columns, so that a layer is written W x.
        self.columns = False
        #: The axes along which a term is known to add up to 0.
        self.centered: dict[Term, tuple[int, ...]] = {}

    def leaf(self, value: Value) -> Term:
        """Return a new term that is given, and not computed."""
        term = self.terms[object()] = Term(self, "given", value, None, (), NO_PARAMS)
        return term

    def lift(self, x: Value) -> Term:
        """Return a term as it is, and a number or an array as a literal."""
        if isinstance(x, Term):
            return x
        array = np.asarray(x)
        if (
            array.ndim
            and array.size
            and array.dtype.kind in "fb"
            and (array == array.flat[0]).all()
        ):
            return np.broadcast_to(self.lift(array.flat[0]), array.shape)  # type: ignore[return-value]
        value = array if array.ndim else array.item()
        if (key := _key(value)) not in self.terms:
            form = "literal" if array.ndim else "number"
            self.terms[key] = Term(self, form, value, None, (), NO_PARAMS)
        return self.terms[key]

    def apply(self, op: Any, args: Sequence[Any], params: Params, value: Value = None) -> Term:
        """Return the simplest term for a call. Given its ``value``, the call is not run."""
        if isinstance(op, Primitive):
            args = [self.lift(x) for x in args]
        simpler = self._simplify(self, _form(op), args, params)
        return self.known_as(self._made(op, args, params, value) if simpler is None else simpler)

    def line(self, term: Term, key: int, *, stands_in: bool = False) -> Term:
        """Return a line for a term. If it ``stands_in``, later uses of the term refer to it."""
        line = self.make(_LINE, term, key=key)
        if stands_in and term.op is not None and term.form not in ("line", "broadcast_to"):
            self._lines.setdefault(term, line)
        return line

    def known_as(self, term: Term) -> Term:
        """Return the line that stands in for a term, or else the term."""
        return self._lines.get(term, term)

    def make(self, op: Any, /, *args: Any, **params: Any) -> Term:
        """Return the term for a call, just as it is."""
        return self._made(op, args, params, None)

    def _made(self, op: Any, args: Sequence[Any], params: Params, value: Value) -> Term:
        key = (op, _key(args), _key(sorted(params.items(), key=lambda item: item[0])))
        if key not in self.terms:
            if value is None:
                run = op.forward if isinstance(op, Primitive) else op
                given = values_of(tuple(args))
                if isinstance(op, Primitive) and not isinstance(op, _Own):
                    given = _with_an_array(given)
                value = run(*given, **values_of(dict(params)))
            self.terms[key] = Term(self, _form(op), value, op, args, params)
        return self.terms[key]


def _with_an_array(values: Sequence[Value]) -> Sequence[Value]:
    """A forward function may take a Python number, but not as all of its operands."""
    plain = all(isinstance(x, (int, float)) for x in values)
    return [np.asarray(x)[()] for x in values] if plain else values


def _form(op: Any) -> str:
    if isinstance(op, CustomPrimitive):
        return "custom"
    return op.name if isinstance(op, Primitive) else f"np.{op.__name__}"


class _Own(Primitive):
    __slots__ = ()


def operation(name: str, forward: Callable[..., Value], symbol: str | None = None) -> Primitive:
    """Declare an operation that only terms use. It needs no rule."""
    return _Own(name, forward, (), "custom", symbol or name)


#: One of the results of a call that has several.
ITEM = operation("item", lambda whole, k: whole[k])
#: A term with a line and a symbol of its own. Nothing is simplified across it.
_LINE = operation("line", lambda x, key: x)
#: It is written as a function of its first part, and computed as its second: tanh′(z), log(p).
ALIAS = operation("alias", lambda shown, computed, **how: computed)


def is_number(term: Term, value: float | None = None) -> bool:
    """Tell whether a term is one literal number, or a certain one."""
    return term.form == "number" and (value is None or term.value == value)
