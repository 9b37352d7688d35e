"""Primitives that stand for several operations, with a rule in closed form.

One node in place of a chain saves calls and passes over memory. ``core/expansion.py`` runs them,
and puts the chain back for whoever reads the graph.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tinygrad_rl.operation import Kind, Params, Primitive, Rule, Value, builtin

#: ``steps(*inputs, **params)`` returns the output, and the results on the way that the rule reads.
Steps = Callable[..., tuple[Value, Any]]
#: ``shares(g, by_products, *inputs, **params)`` returns a function for each input, which gives its
#: share. ``by_products`` is a function too, so that nothing is computed unless it is needed.
LazyShares = Callable[..., Sequence[Callable[[], Value]]]


class Compound(Primitive):
    """A primitive whose node keeps its output and by-products, as the setting ``kept``."""

    __slots__ = ("is_compiled_whole", "shares", "steps")

    steps: Steps
    shares: LazyShares
    #: Whether ``jit`` takes the rule. Otherwise it differentiates the steps.
    is_compiled_whole: bool

    def rules(self, args: Sequence[Value], params: Params) -> Sequence[Rule | None]:
        settings = {**params}
        kept = settings.pop("kept", None)
        # Given Tensors or other values, the by-products must be computed from those.
        if kept is None or kept[0] is not args[1]:
            return Primitive.rules(self, args, settings)
        shares = self.shares(args[0], lambda: kept[1], *args[2:], **settings)
        return [lambda *_, _share=share, **__: _share() for share in shares]


def compound(
    name: str,
    steps: Steps,
    shares: LazyShares,
    *,
    kind: Kind,
    is_compiled_whole: bool = False,
    **details: Any,
) -> Compound:
    """Declare a built-in compound primitive."""

    def forward(*inputs: Value, kept: Any = None, **params: Any) -> Value:
        return steps(*inputs, **params)[0]

    def rule(g: Value, y: Value, *inputs: Value, kept: Any = None, **params: Any) -> list[Value]:
        lazy = shares(g, lambda: steps(*inputs, **params)[1], *inputs, **params)
        return [share() for share in lazy]

    op = builtin(name, forward, joint=rule, kind=kind, cls=Compound, **details)
    assert isinstance(op, Compound)
    op.steps, op.shares, op.is_compiled_whole = steps, shares, is_compiled_whole
    return op
