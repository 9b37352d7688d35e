"""Why a derivative is 0."""

import numpy as np

from tinygrad_rl.core.graph import sources_of
from tinygrad_rl.derivation.paths import Path, PathSums
from tinygrad_rl.typesetting.formula import Call, Number, symbols_in
from tinygrad_rl.typesetting.line_breaking import Phrase


def why_zero(routes: PathSums, largest: Path | None) -> Phrase:
    """Return the cause of a derivative of 0, as a sentence."""
    if largest is None:
        return _why_no_path(routes)
    if routes.size > 0:
        return ["The paths cancel: their sum is 0."]
    zero = next((factor for factor in largest.factors if factor.value == 0), None)
    if zero is None:
        return ["The product of the factors is too small for floating point, and rounds to 0."]
    start = "It is 0 because " if routes.count == 1 else "Every path has a 0 in it, such as "
    if isinstance(zero.formula, Number):
        return [start, zero.partial, " = 0: a small change there does not get through."]
    inputs = list(symbols_in(zero.formula))
    if isinstance(zero.formula, Call) and len(inputs) == 1 and inputs[0].value is not None:
        cause: Phrase = [
            f": {zero.formula.name} is flat at ",
            inputs[0],
            " = ",
            Number(inputs[0].value),
        ]
        return [start, zero.formula, " = 0", *(cause if zero.formula.primed else ()), "."]
    return [start, zero.formula, " = 0."]


def _why_no_path(routes: PathSums) -> Phrase:
    graph, variable, output = routes.graph, routes.variable, routes.output.symbol
    start: Phrase = [output, " does not depend on ", variable.symbol]
    if variable.quantity.node not in graph.quantities:
        cuts = sorted({node.stopped for node in graph.nodes if node.stopped})
        if cuts:
            return [
                "No gradient flows from ",
                output,
                " to ",
                variable.symbol,
                f": it was not used, or only behind a stopped gradient ({', '.join(cuts)}).",
            ]
        return [*start, ": the forward pass did not use it."]
    for node in graph.nodes:
        shut = node.op is not None and node.op.chosen and node not in routes.cone
        if shut and any(source in routes.cone for source in sources_of(node)):
            return [*start, " here: it is in a branch that np.where did not choose."]
    reached = [
        s for s in graph.quantities.values() if s.node in routes.cone and s is not variable.quantity
    ]
    if not reached:
        return [
            *start,
            ": the forward pass used other elements of ",
            variable.quantity.symbol,
            " only.",
        ]
    last = reached[-1]
    if last is routes.output.quantity and routes.cone[last.node].flat[routes.output.flat]:
        return ["Every step from ", variable.symbol, " to ", output, " ends in a slope of 0."]
    first, *others = np.flatnonzero(routes.cone[last.node])
    more = f" and {len(others)} more of its kind" if others else ""
    end: Phrase = [f"{more}, which ", output, " does not use."]
    return [*start, ": that leads only to ", last.at(int(first)).symbol, *end]
