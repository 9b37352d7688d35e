"""What holds for the derivation of any graph, against numbers worked out without the engine."""

import dataclasses
import itertools
import math
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_rl as tg
from tests.derivation.reading import FUNCTIONS, entries, evaluate, name
from tests.primitive_cases import CASES
from tinygrad_rl import nn
from tinygrad_rl.derivation import Derivation, ElementGraph
from tinygrad_rl.operation import PRIMITIVES
from tinygrad_rl.typesetting.document import Equations
from tinygrad_rl.typesetting.formula import Infix, Over, Sum, Symbol, replaced
from tinygrad_rl.typesetting.style import TEXT, Style

EXACT = Style(digits=17)
SYMBOLS = {"sigmoid": "σ", "tanh": "tanh", "relu": "relu", "leaky_relu": "leaky_relu"}


@dataclasses.dataclass
class Network:
    """A random network and its output, with every y, z, w, b and δ from plain NumPy."""

    output: tg.Tensor
    values: dict
    gradients: dict
    variable: str


@st.composite
def networks(draw):
    sizes = draw(st.lists(st.sampled_from([1, 2, 3, 4, 11]), min_size=2, max_size=5))
    activation = draw(st.sampled_from(list(SYMBOLS)))
    batch = draw(st.sampled_from([(), (), (2,), (5,)]))
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    net = nn.MLP(sizes, activation, activation, dtype=np.float64, rng=rng)
    for layer in net.layers:
        layer.bias.assign(rng.normal(size=layer.bias.shape))
    f, slope = (np.vectorize(FUNCTIONS[SYMBOLS[activation] + d], [float]) for d in ("", "_d"))

    ys, zs, values, gradients = [rng.normal(size=(*batch, sizes[0]))], [], {}, {}
    for layer in net.layers:
        zs.append(ys[-1] @ layer.weight.data + layer.bias.data)
        ys.append(f(zs[-1]))
    if batch:
        wanted = rng.normal(size=ys[-1].shape)
        output = ((net(ys[0]) - tg.Tensor(wanted, name="d")) ** 2).mean().named("L")
        values |= {name("d", *np.add(k, 1)): wanted[k] for k in np.ndindex(wanted.shape)}
        values |= {name("d", k + 1): v for k, v in enumerate(wanted.flat) if wanted.size == 1}
        back = 2 * (ys[-1] - wanted) / wanted.size
    else:
        output, back = net(ys[0])[0].named("Q"), np.eye(sizes[-1])[0]
    for number in range(len(zs), 0, -1):
        layer, y, delta = net.layers[number - 1], ys[number - 1], back * slope(zs[number - 1])
        back = delta @ layer.weight.data.T
        for base, array in (("z", zs[number - 1]), ("y", ys[number]), ("δ", delta)):
            values |= entries(base, number, array, bool(batch))
        values |= entries("w", number, layer.weight.data) | entries("b", number, layer.bias.data)
        gradients |= entries("w", number, np.atleast_2d(y).T @ np.atleast_2d(delta))
        gradients |= entries("b", number, np.atleast_2d(delta).sum(0))
    values |= entries("y", 0, ys[0], bool(batch))
    gradients |= entries("y", 0, back, bool(batch))
    return Network(output, values, gradients, draw(st.sampled_from(sorted(gradients))))


@settings(max_examples=settings().max_examples * 4)
@given(networks())
def test_value_is_the_gradient_and_each_symbol_is_its_number(case):
    d = tg.explain(case.output, case.variable)
    assert d.value == pytest.approx(case.gradients[case.variable], abs=1e-12)
    assert d.backprop.agrees and d.finite_differences.agrees is not False
    assert d.finite_differences.value == pytest.approx(d.value, abs=1e-6)
    assert sum(path.value for path in d.paths) + d.remainder == pytest.approx(d.value, abs=1e-12)
    for factor in (factor for path in d.paths for factor in path.factors):
        assert evaluate(EXACT(factor.formula), case.values) == pytest.approx(factor.value)
    assert len(d.text().splitlines()) <= 25


def _with_letters(formula, letters):
    def put(symbol):
        subscript = tuple(letters.get(label, label) for label in symbol.subscript)
        example = letters.get(symbol.example, symbol.example)
        return dataclasses.replace(symbol, subscript=subscript, example=example)

    return replaced(formula, put)


def _first_formula(d):
    """Return what is printed under the ∂ by ∂ of the result."""
    return d.blocks()[0].lines[1].right[0]


def _value_of(formula, letters, values):
    """Evaluate a formula with letters. A Σ runs over all positions that exist."""
    if isinstance(formula, Over):
        total = 0
        for positions in itertools.product(range(1, 12), repeat=len(formula.letters)):
            inner = letters | dict(zip(formula.letters, positions, strict=True))
            try:
                total += _value_of(formula.body, inner, values)
            except KeyError:
                continue
        return total
    if isinstance(formula, Infix):
        return math.prod(_value_of(factor, letters, values) for factor in formula.operands)
    if isinstance(formula, Sum):
        return sum(_value_of(term, letters, values) for term in formula.terms)
    return evaluate(EXACT(_with_letters(formula, letters)), values)


@settings(max_examples=settings().max_examples * 2)
@given(networks().filter(lambda case: tg.explain(case.output, case.variable).count > 1))
def test_each_line_of_the_recursion_holds_for_every_value_of_its_letters(case):
    d = tg.explain(case.output, case.variable)
    assert _value_of(_first_formula(d), {}, case.values) == pytest.approx(d.value, abs=1e-12)
    lines = [line for b in d.blocks() if isinstance(b, Equations) for line in b.lines]
    for line in (x for x in lines if isinstance(x.left, Symbol) and x.left.base == "δ"):
        left = line.left
        free = [label for label in (*left.subscript, left.example) if isinstance(label, str)]
        checked = 0
        for positions in itertools.product(range(1, 12), repeat=len(free)):
            letters = dict(zip(free, positions, strict=True))
            if (expected := case.values.get(TEXT(_with_letters(left, letters)))) is not None:
                assert _value_of(line.right[0], letters, case.values) == pytest.approx(expected)
                checked += 1
        assert checked


#: Each step of a hand-wired graph: how to take it, and its slope by each input.
STEPS = [
    (lambda a, b: a + b, lambda a, b: (1, 1)),
    (lambda a, b: a - 2 * b, lambda a, b: (1, -2)),
    (lambda a, b: a * np.sin(b), lambda a, b: (np.sin(b), a * np.cos(b))),
    (lambda a, b: a / (1 + b**2), lambda a, b: (1 / (1 + b**2), -2 * a * b / (1 + b**2) ** 2)),
    (lambda a, b: np.tanh(a * b), lambda a, b: np.array([b, a]) / np.cosh(a * b) ** 2),
]


@settings(max_examples=settings().max_examples * 4)
@given(st.integers(0, 10**6), st.integers(2, 9), st.integers(1, 6))
def test_paths_and_remainder_match_an_enumeration_of_a_hand_wired_graph(seed, size, listed):
    rng = np.random.default_rng(seed)
    nodes = [tg.Tensor(rng.uniform(0.5, 1.5), True, f"n{k}") for k in range(2)]
    # For each node, the product along each way from n0, by the named nodes that the way passes.
    ways = [{(): 1.0}, {}]
    for k in range(2, size + 2):
        step, slopes = STEPS[rng.integers(len(STEPS))]
        inputs = (k - 1, rng.integers(k))
        node = step(*(nodes[i] for i in inputs))
        if k in (2, size + 1) or rng.random() < 0.7:
            node = node.named(f"n{k}")
        here = defaultdict(float)
        for i, slope in zip(inputs, slopes(*(nodes[i].item() for i in inputs)), strict=True):
            for passed, product in ways[i].items():
                here[(*passed, k) if node.name else passed] += product * slope
        nodes.append(node)
        ways.append(here)

    d = tg.explain(nodes[-1], nodes[0], paths=listed)
    expected = ways[-1]
    assert d.count == len(expected)
    assert d.value == pytest.approx(sum(expected.values()), abs=1e-12)
    assert d.backprop.agrees and d.finite_differences.agrees is not False
    largest = sorted(map(abs, expected.values()), reverse=True)[:listed]
    assert [abs(path.value) for path in d.paths] == pytest.approx(largest, abs=1e-12)
    values = {node.name: node.item() for node in nodes}
    for path in d.paths:
        passed = tuple(int(element.name[1:]) for element in path.elements[-2::-1])
        assert path.value == pytest.approx(expected.pop(passed), abs=1e-12)
        for factor in (factor for factor in path.factors if "∂" not in factor.symbol):
            assert evaluate(EXACT(factor.formula), values) == pytest.approx(factor.value, abs=1e-12)
    assert d.remainder == pytest.approx(sum(expected.values()), abs=1e-12)
    assert len(d.text().splitlines()) <= 25 + 2 * max(listed - 5, 0)


@pytest.mark.parametrize("primitive", [name for name in CASES if PRIMITIVES[name].differentiable])
@settings(max_examples=max(settings().max_examples // 4, 1))
@given(data=st.data())
def test_every_primitive_is_derived_as_backprop_has_it(primitive, data):
    call, rng = data.draw(CASES[primitive]), np.random.default_rng(0)
    inputs = [tg.Tensor(array, True, f"x{k}") for k, array in enumerate(call.arrays)]
    with np.errstate(all="ignore"):
        result = call(*inputs)
        if data.draw(st.booleans()):
            result = result.named("r")
        output = (result * rng.normal(size=result.shape)).sum().named("s") * 2
    output.backward()
    for x in (x for x in inputs if x.size and x.grad is not None):
        index = np.unravel_index(data.draw(st.integers(0, x.size - 1)), x.shape)
        d = tg.explain(output, (x, index))
        if np.isfinite(x.grad[index]):
            assert d.value == pytest.approx(x.grad[index], rel=1e-5, abs=1e-6)
        assert "✗" not in d.text()


def test_a_search_past_its_budget_says_so_and_keeps_the_value_and_the_total():
    net, rng = nn.MLP([3, 30, 30, 30, 2], "tanh", dtype=np.float64, rng=0), np.random.default_rng(0)
    graph = ElementGraph((net(rng.normal(size=(8, 3))) ** 2).mean())
    whole, cut = Derivation(graph, "w_111"), Derivation(graph, "w_111", budget=2000)
    assert whole.complete and whole.count == 8 * 30 * 30 * 2
    assert not cut.complete and "The largest that we found" in cut.text()
    assert cut.value == pytest.approx(whole.value, rel=1e-12)
    assert sum(path.value for path in cut.paths) + cut.remainder == pytest.approx(whole.value)
    assert cut.text().splitlines()[:2] == whole.text().splitlines()[:2]


def test_slopes_kept_from_one_example_do_not_pass_for_a_formula_of_all():
    net, x = nn.MLP([3, 30, 30, 30, 2], "tanh", dtype=np.float64, rng=0), np.full((20, 3), 1e-6)
    x[7] = 1
    d = Derivation(ElementGraph(net(x).sum()), "w_111", budget=100)
    assert not d.complete and "⁽⁸⁾" not in d.text().partition("Multiplied out")[0]
