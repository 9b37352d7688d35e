"""Writes one term as an expression in plain NumPy."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from tinygrad_rl.derivation.symbolic import numpy_helpers
from tinygrad_rl.derivation.symbolic.algebra import as_ratio
from tinygrad_rl.derivation.symbolic.simplify import is_transposed
from tinygrad_rl.derivation.symbolic.spelling import new_axes
from tinygrad_rl.derivation.symbolic.terms import Term, behind
from tinygrad_rl.errors import UnsupportedError
from tinygrad_rl.operation import Primitive
from tinygrad_rl.ops.registry import DIFFERENTIABLE

HELPERS = {k: x for k, x in vars(numpy_helpers).items() if inspect.isfunction(x)}
#: How tightly an expression binds.
_COMPARISON, _LOGIC, _SUM, _PRODUCT, _SIGN, _POWER, ATOM = range(7)
_SIGNS = {
    **{f"np.{name}": (sign, _COMPARISON) for name, sign in (("greater", ">"), ("less", "<"))},
    "np.greater_equal": (">=", _COMPARISON),
    "np.less_equal": ("<=", _COMPARISON),
    "np.equal": ("==", _COMPARISON),
    "np.not_equal": ("!=", _COMPARISON),
    "np.bitwise_and": ("&", _LOGIC),
    "np.bitwise_or": ("|", _LOGIC),
    "matmul": ("@", _PRODUCT),
}
#: These are written as np.<name>(*args, **params).
_AS_THEY_ARE = ("outer", "clip", "where", "roll", "cumsum", "cumprod", "prod")
_METHODS = ("sum", "max", "min", "reshape", "transpose", "cast")
_OWN = (
    *("given", "number", "literal", "line", "alias", "addition", "product", "index", "item"),
    *("rows", "broadcast_to", "contraction", "concatenate", "stack"),
)


class ExpressionWriter:
    """Writes each term from the text of its parts, which must be in ``_written`` by then."""

    def __init__(self) -> None:
        #: The text of each term so far, and how tightly it binds.
        self._written: dict[Term, tuple[str, int]] = {}
        self._identifiers: dict[Term, str] = {}
        self._lowered: dict[Term, Term] = {}
        self._helpers: set[str] = set()

    def _parts(self, term: Term) -> list[Term]:
        """Return what a term is computed from. A primitive that NumPy lacks is spelled out."""
        if term.form == "alias":
            return term.parts[1:]
        if term in self._lowered or not (_is_written(term) or _numpy_name(term)):
            return [self._lower(term)]
        return term.parts

    def _lower(self, term: Term) -> Term:
        if term not in self._lowered:
            try:
                if term.form == "opaque" or not isinstance(term.op, Primitive):
                    raise UnsupportedError("it is not written in NumPy's functions alone")
                args = [
                    x.value if x.form == "number" and len(term.args) > 1 else x for x in term.args
                ]
                lowered = term.table.lift(term.op.forward(*args, **term.params))
                if term in {*behind([lowered], lambda x: x.parts if x.order > term.order else [])}:
                    raise UnsupportedError("NumPy has no such function")
            except Exception as error:
                op = term.params["of"] if term.form == "opaque" else term.op
                what = op.name if isinstance(op, Primitive) else op.__name__
                rule = "the rule of " * (term.form == "opaque")
                raise UnsupportedError(
                    f"code() cannot write {rule}{what} as plain NumPy: {str(error).rstrip('.')}. "
                    "The derivation and its .value do not need that."
                ) from error
            self._lowered[term] = lowered
        return self._lowered[term]

    def _text(self, x: Any, least: int = _COMPARISON) -> str:
        """Return an argument, in brackets if it binds less tightly than it must."""
        if isinstance(x, Term):
            text, binds = self._written[x]
            return text if binds >= least else f"({text})"
        if isinstance(x, (tuple, list)):
            return f"({', '.join(map(self._text, x))}{',' * (len(x) == 1)})"
        if isinstance(x, slice):
            return f"slice({x.start}, {x.stop}, {x.step})"
        if isinstance(x, np.ndarray):
            return f"np.array({self._text(x.tolist())}, {self._text(x.dtype)}).reshape({x.shape})"
        if isinstance(x, (np.dtype, type)):
            return "float" if np.dtype(x) == float else f"np.{np.dtype(x).name}"
        x = x.item() if isinstance(x, np.generic) else x
        if isinstance(x, float) and not np.isfinite(x):
            return "np.nan" if np.isnan(x) else "-" * (x < 0) + "np.inf"
        if not (x is None or x is ... or isinstance(x, (int, float, str))):
            raise UnsupportedError(f"code() cannot write a {type(x).__name__} as plain NumPy.")
        return "..." if x is ... else ascii(x)

    def _call(self, function: str, args: Any, params: Mapping[str, Any]) -> tuple[str, int]:
        settings = [
            f"{key}={self._text(x[0] if key == 'axis' and type(x) is tuple and len(x) == 1 else x)}"
            for key, x in params.items()
            if not (key == "keepdims" and x is False)
        ]
        return f"{function}({', '.join([*map(self._text, args), *settings])})", ATOM

    def _subscript(self, part: Any) -> str:
        if not isinstance(part, slice):
            return self._text(part)
        ends = ["" if n is None else str(n) for n in (part.start, part.stop, part.step)]
        return ":".join(ends).removesuffix(":")

    def _expression(self, term: Term) -> tuple[str, int]:
        args, params, form = term.args, term.params, term.form
        if term in self._lowered or form in ("line", "alias"):
            return self._written[self._parts(term)[0]]
        if form in _SIGNS and not params:
            sign, binds = _SIGNS[form]
            least = binds + (form != "matmul") + (binds == _LOGIC) * 5
            least = _SIGN if form == "matmul" and args[0].form != "matmul" else min(least, ATOM)
            return (
                f"{self._text(args[0], least)} {sign} {self._text(args[1], max(least, binds + 1))}",
                binds,
            )
        first = self._text(args[0], ATOM) if args else ""
        if args and isinstance(args[0], Term) and args[0].form == "number":
            first = f"np.array({self._text(args[0])})"
        match form:
            case "number" | "literal":
                text = self._text(term.value)
                return text, _SIGN if text.startswith("-") else ATOM
            case "addition":
                addends = [self._text(x, _SUM + (k > 0)) for k, x in enumerate(args)]
                later = (f" - {x[1:]}" if x.startswith("-") else f" + {x}" for x in addends[1:])
                return addends[0] + "".join(later), _SUM
            case "product":
                return self._product(term)
            case "index":
                return f"{first}[{', '.join(map(self._subscript, params['index'])) or '()'}]", ATOM
            case "reshape" if index := new_axes(args[0].shape, term.shape):
                return f"{first}[{', '.join(map(self._subscript, index))}]", ATOM
            case "item":
                return f"{first}[{params['k']}]", ATOM
            case "rows":
                return f"np.arange({term.size})" + f".reshape{term.shape}" * (term.ndim > 1), ATOM
            case "broadcast_to" if args[0].form == "number":
                return self._call("np.full", (term.shape, args[0]), {})
            case "broadcast_to":
                return self._call("np.broadcast_to", (args[0], term.shape), {})
            case "contraction":
                return self._call("np.einsum", (params["subscripts"], *args), {})
            case "concatenate" | "stack":
                return self._call(f"np.{form}", (args,), params)
            case "transpose" if is_transposed(term):
                return first + (".T" if term.ndim == 2 else ".swapaxes(-1, -2)"), ATOM
            case "sum" | "max" | "min":
                whole = len(params["axis"]) == args[0].ndim and not params["keepdims"]
                return self._call(f"{first}.{form}", (), {} if whole else params)
            case "reshape" | "transpose" | "cast":
                method = "astype" if form == "cast" else form
                return self._call(f"{first}.{method}", params.values(), {})
        if form in HELPERS:
            self._helpers |= {form, *["window_index"] * ("patch" in form)}
            return self._call(form, args, params)
        return self._call(_numpy_name(term) or f"np.{form}", args, params)

    def _product(self, term: Term) -> tuple[str, int]:
        coefficient = term.params["coefficient"]
        above: list[str] = []
        below: list[str] = []
        for x, n in zip(term.args, term.params["powers"], strict=True):
            x = x.args[1] if x.form == "alias" and x not in self._identifiers else x
            if x.form == "cast" and n == 1 and above and x not in self._identifiers:
                x = x.args[0]  # beside floats, a flag needs no cast
            text = self._text(x, _SIGN) if abs(n) == 1 else f"{self._text(x, ATOM)}**{abs(n):.17g}"
            (above if n > 0 else below).append(text)
        size, divisor, is_root = as_ratio(abs(coefficient))
        if divisor != 1:
            below.append(f"{divisor:.0f}" + "**0.5" * is_root)
        if size != 1:
            above.insert(0, repr(size).removesuffix(".0"))
        text = "-" * (coefficient < 0) + " / ".join([" * ".join(above) or "1", *below])
        return text, _POWER if len(above) == 1 and not below and coefficient > 0 else _PRODUCT


def _is_written(term: Term) -> bool:
    return term.form in (*_OWN, *_METHODS, *_AS_THEY_ARE, *HELPERS, *_SIGNS)


def _numpy_name(term: Term) -> str | None:
    """Return how code calls the function of a term, if it is one of NumPy's own."""
    if isinstance(term.op, Primitive):
        ufunc = getattr(np, term.form, None)
        return (
            f"np.{term.form}" if callable(ufunc) and DIFFERENTIABLE.get(ufunc) is term.op else None
        )
    function, name = term.op, term.form.removeprefix("np.")
    owner: Any = getattr(function, "__self__", None)
    if isinstance(owner, np.ufunc) and vars(np).get(owner.__name__) == owner:
        return f"np.{owner.__name__}.{name}"
    for path, module in (
        ("np", np),
        ("np.linalg", np.linalg),
        ("np.fft", np.fft),
        ("np.lib.stride_tricks", np.lib.stride_tricks),
    ):
        if getattr(module, name, None) is function:
            return f"{path}.{name}"
    return None
