"""Tests the rule of a recorded node by itself, at the values that the node saw."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tinygrad_rl.checking.causes import Cause, cause_of
from tinygrad_rl.checking.comparison import Comparison, Mismatch, random_weights
from tinygrad_rl.checking.differences import RTOL
from tinygrad_rl.checking.flat_function import Variable, element_name
from tinygrad_rl.checking.graph_function import GradientFunction, GraphFunction, tracked_inputs
from tinygrad_rl.checking.report import Fault
from tinygrad_rl.core import Tensor, apply, backpropagate
from tinygrad_rl.core.graph import nodes_of
from tinygrad_rl.errors import UnsupportedError
from tinygrad_rl.operation import PRIMITIVES, Primitive, Value
from tinygrad_rl.ops.elementwise import flat
from tinygrad_rl.state.isolation import Isolation

#: How many uses of one primitive are tested, where a graph has more.
SAMPLE = 32
_ON_TENSORS = (
    "cannot be differentiated again. Write it with NumPy functions of g, out and the inputs, "
    "which are Tensors at second order: no .data, .item() or np.asarray."
)
_UNEXPLAINED = Cause("unexplained", "The gradient is wrong, but no single rule could be blamed.")


@np.errstate(all="ignore")
def wrong_rules(
    root: Tensor, *, builtins: bool = False, sample: int | None = SAMPLE, rtol: float = RTOL
) -> list[Fault]:
    """Return a fault for each primitive behind ``root`` whose rule disagrees with its values.

    Built-in primitives are trusted unless ``builtins``. Of each primitive, ``sample`` uses are
    tested, spread from its smallest inputs to its largest; None tests all. Kinks are passed over.

    >>> import tinygrad_rl as tg
    >>> cube = tg.primitive("cube", lambda x: x**3, lambda g, out, x: g * 2 * x**2)
    >>> print(wrong_rules(cube(tg.Parameter(2.0)) + 1)[0].message)
    The rule of cube is wrong: at x = 2 it gives ∂out/∂x = 8, and finite differences give 12.
    """
    faults: dict[Primitive | None, Fault] = {}
    for node, live in _uses(root, builtins, sample):
        if node.op not in faults:
            with Isolation(node.op, node.params) as isolation:
                comparison = _compare(node, live, rtol, isolation)
                if fault := _wrong_rule(node, comparison, thorough=sample is None):
                    faults[node.op] = fault
    return list(faults.values())


def rule_tests(comparison: Comparison[GraphFunction]) -> Callable[..., list[Fault]]:
    """Return ``wrong_rules`` for one graph, with its answers remembered."""
    root = comparison.function.base.root
    return functools.cache(functools.partial(wrong_rules, root, rtol=comparison.rtol))


def blame(
    comparison: Comparison[GraphFunction],
    mismatch: Mismatch,
    test_rules: Callable[..., list[Fault]],
) -> Fault | Cause:
    """Return the wrong rule or other cause of a mismatch. The cheapest are tried first."""
    if faults := test_rules() or test_rules(builtins=True):
        return faults[0]
    if (cause := cause_of(comparison, mismatch)) is not None:
        return cause
    return next(iter(test_rules(builtins=True, sample=None)), _UNEXPLAINED)


def second_order(first: Comparison[GraphFunction]) -> Comparison[GraphFunction]:
    """Return the comparison that takes a function's gradient as the function."""
    gradient = GradientFunction(first.function, first.claim.seed, first.live)
    return Comparison(gradient, first.rng, first.rtol)


def rule_without_derivative(function: GraphFunction, rtol: float) -> Cause | None:
    """Find a rule that gives right values, but cannot itself be differentiated."""
    for node, live in _uses(function.base.root, True, SAMPLE):
        assert node.op is not None
        blamed = Cause("wrong rule", f"The rule of {node.op.name} {_ON_TENSORS}", node)
        try:
            second = second_order(_compare(node, live, rtol, function.isolation))
            mismatch = _first_mismatch(second)
        except UnsupportedError:
            return blamed
        if mismatch and (cause := cause_of(second, mismatch)) and cause.may_be_a_rule:
            return blamed
    return None


def _uses(root: Tensor, builtins: bool, sample: int | None) -> Iterator[tuple[Tensor, Value]]:
    """Yield the nodes to test, each with the mask of its elements that count."""
    nodes = nodes_of(root)
    by_primitive: dict[Primitive, list[Tensor]] = {}
    for node in nodes:
        if node.op is not None and (builtins or PRIMITIVES.get(node.op.name) is not node.op):
            by_primitive.setdefault(node.op, []).append(node)

    # A rule need not be right for an element that np.where, relu or an index leaves out.
    grads = None
    if by_primitive and any(node.op and node.op.selects for node in nodes):
        seed = random_weights(np.random.default_rng(0), root.shape).astype(root.dtype)
        grads = backpropagate(root, seed[()])

    for op, uses in by_primitive.items():
        if isinstance(op.vjp, tuple) and all(rule is flat for rule in op.vjp):
            continue  # steps that are finer than rounding would look like a slope
        if sample is not None and len(uses) > sample:
            uses.sort(key=lambda node: float(np.sum(node.saved[0], dtype=np.float64)))
            uses = [uses[k] for k in np.linspace(0, len(uses) - 1, sample, dtype=int)]
        for node in uses:
            if node.dtype.kind == "f" and tracked_inputs(node):
                yield node, True if grads is None else np.abs(grads.get(node, 0)) > 0


def _compare(
    node: Tensor, live: Value, rtol: float, isolation: Isolation
) -> Comparison[GraphFunction]:
    """Set up one node as a function of its own tracked inputs."""
    op, positions = node.op, tracked_inputs(node)
    assert op is not None

    def alone(leaves: Sequence[Tensor]) -> Tensor:
        given = dict(zip(positions, leaves, strict=True))
        return apply(op, tuple([given.get(k, x) for k, x in enumerate(node.saved)]), node.params)

    variables = [
        Variable("x" if len(node.inputs) == 1 else f"x{k}", np.asarray(node.saved[k]))
        for k in positions
    ]
    return Comparison(
        GraphFunction(alone, variables, isolation), np.random.default_rng(0), rtol, live=live
    )


def _first_mismatch(comparison: Comparison[GraphFunction]) -> Mismatch | None:
    judgements = comparison.judgements(one_by_one=comparison.function.point.size <= 16)
    return next((x.mismatch for x in judgements if x.mismatch), None)


def _ignores_g(root: Tensor) -> bool:
    grads = backpropagate(root, np.zeros(root.shape, root.dtype)[()])
    return any(np.any(np.abs(grad) > 0) for grad in grads.values())


def _wrong_rule(
    node: Tensor, comparison: Comparison[GraphFunction], *, thorough: bool
) -> Fault | None:
    if not thorough:  # spend little on an array that is full of kinks
        comparison.budget = max(comparison.budget // 16, 2)
    mismatch = _first_mismatch(comparison)
    if mismatch is None or not comparison.is_repeatable():
        return None
    assert node.op is not None
    k, element = comparison.function.locate(mismatch.position)
    value = comparison.function.point[mismatch.position]
    expected, actual = mismatch.expected, mismatch.actual
    if mismatch.output is None:
        slope, hint = f"∂(Σ g·out)/∂{element}", ", so see how it uses g"
    else:
        slope, hint = f"∂{element_name('out', node.shape, mismatch.output)}/∂{element}", ""
    if _ignores_g(comparison.function.base.root):
        hint = ". It gives a gradient even where g is 0: multiply all of it by g"
    which = f" for input {list(tracked_inputs(node))[k]}" if len(node.inputs) > 1 else ""
    message = (
        f"The rule of {node.op.name}{which} is wrong: at {element} = {value:.6g} it gives "
        f"{slope} = {actual:.7g}, and finite differences give {expected:.7g}{hint}."
    )
    return Fault("wrong rule", message, element, expected, actual, node)
