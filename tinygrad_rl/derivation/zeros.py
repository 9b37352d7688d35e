"""Why a derivative is 0."""

import numpy as np

from tinygrad_rl.core.graph import dependents_of, sources_of
from tinygrad_rl.derivation.paths import Path, PathSums
from tinygrad_rl.typesetting.document import Phrase
from tinygrad_rl.typesetting.formula import Call, Number, symbols_in, with_numbers


def why_zero(sums: PathSums, largest: Path | None) -> Phrase:
    """Return the cause of a derivative of 0, as a sentence."""
    if largest is None:
        return _why_no_path(sums)
    if sums.size > 0:
        return ["The paths cancel: their sum is 0."]
    zero = next((factor for factor in largest.factors if factor.value == 0), None)
    if zero is None:
        return ["The product of the factors is too small for floating point, and rounds to 0."]
    start = "It is 0 because " if sums.count == 1 else "Every path has a 0 in it, such as "
    if isinstance(zero.formula, Number):
        return [start, zero.partial, " = 0: a small change there does not get through."]
    inputs = symbols_in(zero.formula)
    if isinstance(zero.formula, Call) and zero.formula.primed and len(inputs) == 1:
        flat = f" = 0: {zero.formula.name} is flat at "
        return [start, zero.formula, flat, inputs[0], " = ", with_numbers(inputs[0]), "."]
    return [start, zero.formula, " = 0."]


def _why_no_path(sums: PathSums) -> Phrase:
    graph, variable, output = sums.graph, sums.variable, sums.output.symbol
    start: Phrase = [output, " does not depend on ", variable.symbol]
    if variable.quantity.node in graph.behind:
        after = dependents_of(graph.root, [variable.quantity.node]) & graph.quantities.keys()
        where = [graph.quantities[x].symbol for x in graph.stops if x in after]
        start = ["No gradient flows from ", output, " to ", variable.symbol]
        return [*start, ": the gradient stops at ", where[0] if where else "a detached value", "."]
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
        cut = node not in sums.cone and any(source in sums.cone for source in sources_of(node))
        if cut and node.op is not None and node.op.selects and node.op.kind != "move":
            if node.op.name == "where":
                return [*start, " here: it is in a branch that np.where did not choose."]
            return [*start, f" here: {node.op.name} leaves it out."]
    reached = [
        s for s in graph.quantities.values() if s.node in sums.cone and s is not variable.quantity
    ]
    if not reached:
        return [
            *start,
            ": the forward pass used other elements of ",
            variable.quantity.symbol,
            " only.",
        ]
    last = reached[-1]
    if last is sums.output.quantity and sums.cone[last.node].flat[sums.output.flat]:
        return ["Every step from ", variable.symbol, " to ", output, " ends in a slope of 0."]
    first, *others = np.flatnonzero(sums.cone[last.node])
    more = f" and {len(others)} more of its kind" if others else ""
    end: Phrase = [f"{more}, which ", output, " does not use."]
    return [*start, ": that leads only to ", last.at(int(first)).symbol, *end]
