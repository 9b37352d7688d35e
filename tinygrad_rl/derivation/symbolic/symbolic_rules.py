"""A primitive's own rules, run on terms."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_rl.derivation.symbolic.algebra import compact, spread
from tinygrad_rl.derivation.symbolic.terms import (
    ALIAS,
    Term,
    TermTable,
    is_number,
    operation,
    values_of,
)
from tinygrad_rl.operation import PRIMITIVES, Primitive, Rule, Value
from tinygrad_rl.ops.indexing import SparseGradient, dense


def _run_rule(*args: Value, of: Primitive, position: int, settings: Any) -> Value:
    arrays, params = [np.asarray(x)[()] for x in args], dict(settings)
    return dense(of.rules(arrays, params)[position](*arrays, **params))  # type: ignore[misc]


#: What a rule gives where it cannot run on terms: it calls another library, or looks at a number.
OPAQUE = operation("opaque", _run_rule)


def is_primed(op: Primitive | None) -> bool:
    """Tell whether an operation's slope is written f′(x), as an activation's is."""
    if op is None or PRIMITIVES.get(op.name) is not op or not op.differentiable:
        return False
    return op.kind == "elementwise" and not op.slopes and len(op.vjp) == 1  # type: ignore[arg-type]


def slope_of(op: Primitive, y: Term, x: Term, **params: Any) -> Term:
    """Return the slope of a function of one number: what its rule gives for g = 1."""
    one = spread(x.table.lift(1.0), y.shape)
    return x.table.lift(op.vjp[0](one, y, x, **params))  # type: ignore[index, misc]


def _with_prime(op: Primitive) -> Rule:
    def rule(g: Term, y: Term, x: Term, **params: Any) -> Any:
        slope = slope_of(op, y, x, **params)
        if not is_number(compact(slope)):
            settings = tuple(params.items())
            slope = x.table.make(ALIAS, x, slope, name=op.symbol, of=op, settings=settings)
        return g * slope

    return rule


def on_terms(op: Primitive, table: TermTable) -> Primitive:
    """Return a primitive whose rules give a term, whatever they do."""

    def guarded(rule: Rule, position: int | None) -> Callable[..., Any]:
        def run(g: Value, *values: Value, **params: Any) -> Any:
            args = (table.lift(g), *[table.known_as(x) if type(x) is Term else x for x in values])
            try:
                return lifted(rule(*args, **params))
            except Exception:  # a real fault comes up again, when the rule runs on arrays
                shares = [
                    opaque(args, params, k)
                    for k in (range(len(values) - 1) if position is None else [position])
                ]
                return shares if position is None else shares[0]

        return run

    def lifted(share: Any) -> Any:
        if isinstance(share, (list, tuple)):
            return list(map(lifted, share))
        return share if share is None or type(share) is SparseGradient else table.lift(share)

    def opaque(args: Any, params: Any, position: int) -> Term:
        settings = tuple(values_of(params).items())
        return table.make(
            OPAQUE, *map(table.lift, args), of=op, position=position, settings=settings
        )

    if callable(op.vjp):
        return dataclasses.replace(op, vjp=guarded(op.vjp, None))
    rules = (_with_prime(op),) if is_primed(op) else op.vjp
    return dataclasses.replace(op, vjp=tuple(r and guarded(r, k) for k, r in enumerate(rules)))
