"""What is printed is true: each formula, read from its text, gives the number beside it."""

import math
import re

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tinygrad_rl as tg
from tests.derivation.reading import FUNCTIONS, sigmoid
from tests.primitive_cases import CASES
from tinygrad_rl import nn, optim, rl
from tinygrad_rl.derivation.notation import NOTATIONS
from tinygrad_rl.derivation.recursion import Deltas
from tinygrad_rl.derivation.templates import elementwise_slope
from tinygrad_rl.operation import PRIMITIVES
from tinygrad_rl.trees import map_leaves
from tinygrad_rl.typesetting.document import Equations, Prose, Table
from tinygrad_rl.typesetting.formula import Call, Joined, Number, Partial, Symbol, symbols_in
from tinygrad_rl.typesetting.style import TEXT, Style

EXACT = Style(digits=17)

#: What a reader takes each function to be. Any other is NumPy's of that name.
MEANINGS = FUNCTIONS | {
    "max": lambda *x: max(x),
    "min": lambda *x: min(x),
    "detach": lambda x: x,
    "norm": math.hypot,
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "leaky_relu": lambda x, slope=0.01: x if x > 0 else slope * x,
    "leaky_relu_d": lambda x, slope=0.01: 1 if x > 0 else slope,
    "huber": lambda e, delta: e * e / 2 if abs(e) <= delta else delta * (abs(e) - delta / 2),
    "logistic_loss": lambda x, t: np.logaddexp(0, x) - t * x,
    "nan": math.nan,
    "inf": math.inf,
}
#: The primitives that are not written by their names.
SIGNS = {
    "add": "+", "subtract": "−", "negative": "−", "multiply": "×", "divide": "÷", "power": "^",
    "matmul": "@", "floor_divide": "//", "remainder": "%", "identity": "=", "absolute": "abs",
    "maximum": "max", "minimum": "min", "sum": "Σ", "prod": "Π", "sigmoid": "σ", "ndtr": "Φ",
}  # fmt: skip


class UnreadError(Exception):
    """A step has a letter, a ∂ between inner quantities, a whole tensor or words."""


class Functions(dict):
    def __missing__(self, name):
        if name.endswith("_d"):
            f = self[name[:-2]]
            return lambda x, **kw: (f(x + 1e-6, **kw) - f(x - 1e-6, **kw)) / 2e-6
        if not isinstance(getattr(np, name, None), np.ufunc) and name not in ("clip", "where"):
            raise UnreadError
        return getattr(np, name)


def read(formula, values=None):
    """Look each symbol up by its printed name, print the result, and let Python work it out."""

    def is_unit(part):
        is_entry = isinstance(part, Joined) and isinstance(part.parts[0], Call)
        return is_entry or isinstance(part, (Symbol, Partial))

    def look_up(part):
        if is_unit(part) and TEXT(part) not in values:
            raise UnreadError
        return Number(float(values[TEXT(part)])) if is_unit(part) else part

    text = EXACT(map_leaves(look_up, formula, is_unit))
    if re.search("Σ|…|more|factors|other|\\[|@", text):
        raise UnreadError
    for printed, python in zip("·−²^'×÷", ("*", "-", "**2", "**", "_d", "*", "/"), strict=True):
        text = text.replace(printed, python)
    text = re.sub(r"(?<![\w.])\d+\.?\d*(e[-+]\d+)?", r"number(\g<0>)", text)
    with np.errstate(all="ignore"):
        value = eval(text, {}, Functions(MEANINGS, number=np.float64))
    if isinstance(value, tuple):
        raise UnreadError
    return value


def names_of(graph):
    """Return the number that each printed name, ∂, δ and entry of a softmax stands for."""
    values, deltas = {}, Deltas(graph)
    for quantity in graph.quantities.values():
        for element in map(quantity.at, range(quantity.value.size)):
            assert element.name not in values, "two numbers have one name"
            values[element.name] = element.value
            if quantity.node.requires_grad:
                slope = graph.gradient(element)
                values[TEXT(Partial(graph.output.symbol, element.symbol))] = slope
                delta = deltas.of(quantity, [k + 1 for k in element.index])
                values[TEXT(delta)] = slope * deltas.sign_of(quantity)
        if len(quantity.shape) == 1:
            shares = np.exp(quantity.value) / np.exp(quantity.value).sum()
            for k, share in enumerate(shares, 1):
                values[f"softmax({quantity.name})_{k}"] = share
                values[f"log_softmax({quantity.name})_{k}"] = np.log(share)
    return values


def check_equations(worked, values):
    """Check that all readable steps of each equation agree, and return how many there were."""
    chains = []
    for block in worked.blocks():
        if isinstance(block, Prose) and str(block.phrase[0]).startswith("With the new weights"):
            break
        for line in block.lines if isinstance(block, Equations) else ():
            chains += [[line.left]] if line.left or not line.relation else []
            chains[-1] += [step for step in line.right if step]
            if line.note and line.note[0] == "where ":
                chains.insert(0, [line.note[1], line.note[3]])
        if isinstance(block, Table) and "formula" in block.rows[0]:
            chains += [[row[2], row[3]] for row in block.rows[1:] if row[2]]
    count = 0
    for chain in chains:
        found = []
        for step in filter(None, chain):
            try:
                found.append(read(step, values))
            except UnreadError:
                continue
        expected = pytest.approx(found[-1:] * len(found), rel=1e-6, abs=1e-7, nan_ok=True)
        assert found == expected, " = ".join(map(TEXT, filter(None, chain)))
        count += max(len(found) - 1, 0)
    return count


def check_defined(worked):
    """Each name that we made up is the left side of an equation, or is described in words."""
    text = worked.text(width=1000)
    for symbol in symbols_in([vars(block) for block in worked.blocks()]):
        if symbol.base in ("v", "u") and symbol.subscript != ("k",):
            name = f"{symbol.base}_{symbol.subscript[0]}"
            defined = re.search(rf"(^ *|where ){name}(\(.*?\))? =", text, re.M)
            assert defined or f"{symbol.base}_k is the k-th" in text, f"{name} in\n{text}"


swish = tg.named_step(name="swish")(lambda x: x * tg.sigmoid(x))
STEPS = [
    lambda a, b: a + b,
    lambda a, b: -a - 2 * b,
    lambda a, b: a * b / 3,
    lambda a, b: a / (1 + b**2),
    lambda a, b: np.tanh(a) ** 2 * np.cos(b),
    lambda a, b: (1.5 + np.sin(a)) ** np.tanh(b),
    lambda a, b: np.sqrt(1 + a * a) - np.exp(-abs(b)),
    lambda a, b: np.maximum(a, b / 2 + 0.1) + tg.leaky_relu(b, 0.3),
    lambda a, b: np.where(a > 0, a, -b),
    lambda a, b: a * b.detach(),
    lambda a, b: swish(a) - b.mean(),
    lambda a, b: a.var() * b,
    lambda a, b: a[::-1] * (b @ b) / 4,
    lambda a, b: tg.softmax(a) * b,
    lambda a, b: nn.functional.cross_entropy(a, 1) + b,
    lambda a, b: nn.functional.huber_loss(a, b + 0.3, delta=0.4) * b,
    lambda a, b: np.linalg.norm(a) + np.log(2 + np.sin(b)),
]


@settings(max_examples=settings().max_examples * 3)
@given(st.integers(0, 10**6))
@example(154)  # a step with no formula, beside another way to the same tensor
@example(231)
def test_each_formula_of_a_random_graph_gives_the_number_beside_it(seed):
    rng = np.random.default_rng(seed)
    size, named = rng.integers(2, 4), rng.choice([0, 0.6])
    leaves = [tg.Parameter(rng.normal(size=size), name=name) for name in ("w", "x")]
    plan = [
        (STEPS[rng.integers(len(STEPS))], rng.integers(k + 2), rng.random() < named)
        for k in range(rng.integers(1, 4))
    ]

    def loss():
        nodes = leaves[::-1]
        for k, (step, other, has_name) in enumerate(plan):
            node = step(nodes[-1], nodes[other])
            nodes.append(node.named("hgq"[k]) if has_name else node)
        return nodes[-1][0] * nodes[-1][1]

    subject, opened = loss if rng.random() < 0.5 else loss(), bool(rng.random() < 0.3)
    d = tg.explain(subject, "w_1", opened=opened)
    sheet = tg.explain_step(subject, optim.SGD(leaves, lr=0.1), opened=opened)
    for worked in (d, sheet):
        assert check_equations(worked, names_of(worked.graph))
        check_defined(worked)
    assert "✗" not in d.text()


@settings(max_examples=settings().max_examples * 2)
@given(st.integers(0, 10**6), st.sampled_from(list(NOTATIONS)))
def test_each_formula_of_a_random_network_holds_in_each_notation(seed, notation):
    rng = np.random.default_rng(seed)
    sizes = [*rng.integers(1, 4, rng.integers(1, 4)).tolist(), 2]
    activation = str(rng.choice(["sigmoid", "tanh", "relu"]))
    net = nn.MLP(sizes, activation, dtype=np.float64, rng=rng)
    for layer in net.layers:
        layer.bias.assign(rng.normal(size=layer.bias.shape))
    batch = (2,) * rng.integers(2)
    now, later = rng.normal(size=(2, *batch, sizes[0]))
    reward, ended = rng.normal(size=batch), rng.random(batch) < 0.3

    def loss():
        return rl.td_loss(net(now)[..., 0], rl.q_target(reward, net(later), ended, 0.9))

    subject = loss if rng.random() < 0.5 else loss()
    d = tg.explain(subject, (net.layers[0].weight, (0, 0)), notation=notation)
    sheet = tg.explain_step(subject, optim.SGD(net.parameters(), lr=0.1), notation=notation)
    parts = {"γ": 0.9}
    for k, (r, q) in enumerate(zip(reward.flat, net(later).data.max(-1).flat, strict=True), 1):
        below = f"_{k}" if batch else ""
        parts |= {f"r{below}": r, f"R{below}": r, f"max Q′{below}": q}
    for worked in (d, sheet, *([d.true_gradient] if subject is loss else [])):
        assert check_equations(worked, parts | names_of(worked.graph))
        check_defined(worked)


def check_notation(call):
    """Hold a primitive's symbol, and its written slopes, against its forward function."""
    op = PRIMITIVES[call.name]
    assert op.symbol == SIGNS.get(op.name, op.name)
    inputs = [tg.Tensor(array, True, f"x{k}") for k, array in enumerate(call.arrays)]
    node = call(*inputs)
    if not op.slopes or not isinstance(node, tg.Tensor) or node.op is None or not node.size:
        return
    # The first element of the result reads the first element of each input.
    first = {f"x{k}": Number(float(np.ravel(x)[0])) for k, x in enumerate(node.saved) if np.size(x)}
    first["out"] = Number(float(np.ravel(node.data)[0]))
    for k, position in enumerate(call.positions):
        alike = len(set(map(np.shape, node.saved))) == 1
        if not call.arrays[k].size or not (op.kind == "elementwise" or (alike and node.size == 1)):
            continue

        def moved(step, k=k):
            arrays = [np.array(array) for array in call.arrays]
            arrays[k].flat[0] += step
            return float(np.ravel(call(*arrays))[0])

        right, left = ((moved(step) - moved(0)) / step for step in (1e-6, -1e-6))
        if math.isclose(left, right, rel_tol=1e-3, abs_tol=1e-4) and op.name != "cast":
            written = read(elementwise_slope(node, position, first.__getitem__))
            assert written == pytest.approx((left + right) / 2, rel=1e-4, abs=1e-5)


def check_on_samples(name, examples):
    @settings(max_examples=examples, phases=["generate"], report_multiple_bugs=False)
    @given(CASES[name])
    def check(call):
        with np.errstate(all="ignore"):
            check_notation(call)

    check()


@pytest.mark.parametrize("name", PRIMITIVES)
def test_a_primitives_notation_agrees_with_its_forward_function(name):
    check_on_samples(name, 15 if PRIMITIVES[name].slopes else 1)


def corruptions():
    for name, op in PRIMITIVES.items():
        yield pytest.param(name, "symbol", "cosine", id=f"{name}-symbol")
        for k, slope in enumerate(op.slopes if name != "cast" else ()):
            wrong = (*op.slopes[:k], f"−({slope})", *op.slopes[k + 1 :])
            yield pytest.param(name, "slopes", wrong, id=f"{name}-slope{k}")


@pytest.mark.parametrize(("name", "field", "wrong"), list(corruptions()))
def test_that_check_fails_on_any_corrupted_notation(name, field, wrong, monkeypatch):
    monkeypatch.setattr(PRIMITIVES[name], field, wrong)
    with pytest.raises(AssertionError):
        check_on_samples(name, 15)


def test_a_slope_that_does_not_give_its_number_is_not_printed(monkeypatch):
    x = tg.Parameter(1.0, name="x")
    assert "−sin(x)" in tg.explain(np.cos(x).named("y"), x).text()
    monkeypatch.setattr(PRIMITIVES["cos"], "slopes", ("sin({0})",))
    text = tg.explain(np.cos(x).named("y"), x).text()
    assert "sin" not in text and "-0.8415" in text


def test_a_cast_is_written_with_a_slope_of_one():
    x = tg.Parameter(1.0, name="x")
    node = x.astype(np.float32)
    assert read(elementwise_slope(node, 0, {}.get)) == 1
