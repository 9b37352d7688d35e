"""Strategies for whole computations: expression graphs and networks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from hypothesis import strategies as st
from numpy.typing import DTypeLike, NDArray

from tinygrad_rl.nn import MLP
from tinygrad_rl.ops import activations as our_functions
from tinygrad_rl.testing.values import Domain, arrays, broadcastable_shapes

# Each step takes any shape and any finite value, and has a finite gradient there.
_SMOOTH = (
    "{0} + {1}",
    "{0} * {1}",
    "{0} - {1}",
    "{0} / (1 + {1} * {1})",
    "-{0}",
    "{0} ** 2",
    "np.sin({0})",
    "np.tanh({0})",
    "np.arctan({0})",
    "np.exp(np.cos({0}))",
    "np.log1p(np.square({0}))",
    "np.sqrt(1 + {0} * {0})",
    "(2 + np.sin({0})) ** np.tanh({1})",
    "np.logaddexp({0}, {1})",
    "tg.sigmoid({0})",
    "tg.softplus({0})",
    "tg.softmax({0})",
    "tg.logsumexp({0}, axis=-1, keepdims=True)",
    "np.sum({0})",
    "np.mean(np.atleast_1d({0}), axis=0)",
    "np.var({0})",
    "np.prod(np.cos({0}))",
    "np.transpose({0})",
    "np.ravel({0})[::-1]",
    "np.ravel({0})[[0, -1, 0]]",
    "np.cumsum({0})",
    "np.stack([np.sum({0}), np.mean({1})])",
    "np.concatenate([{0}, {1}], axis=None)[::2]",
    "np.atleast_2d({0}) @ np.atleast_2d({0}).mT",
)
_KINKED = (
    "abs({0})",
    "tg.relu({0})",
    "np.maximum({0}, {1})",
    "np.clip({0}, -1, 1)",
    "np.where({0} > 0, {0}, {1})",
    "np.max({0})",
    "np.sort({0}, axis=None)",
    "np.linalg.norm({0})",
)
#: No step may give more elements, or larger values, than this.
_MOST_ELEMENTS, _LARGEST = 64, 1e6


def _evaluate(source: str, values: dict[str, Any]) -> Any:
    """Run source that is made of the steps above, so that what is printed is what ran."""
    return eval(source, {"np": np, "tg": our_functions}, values)


@dataclass(frozen=True, repr=False)
class Expression:
    """A function that gives one number, and ``inputs`` to call it with. It prints as Python."""

    inputs: tuple[NDArray[Any], ...]
    #: The name and the source of each node. Later ones may use any before them, many times.
    steps: tuple[tuple[str, str], ...]
    result: str

    def __call__(self, *inputs: Any) -> Any:
        values = {f"x{k}": x for k, x in enumerate(inputs)}
        for name, source in self.steps:
            values[name] = _evaluate(source, values)
        return _evaluate(self.result, values)

    def __repr__(self) -> str:
        names = ", ".join(f"x{k}" for k in range(len(self.inputs)))
        body = [f"    {name} = {source}" for name, source in self.steps]
        inputs = f"inputs = {[x.tolist() for x in self.inputs]}"
        return "\n".join([f"def f({names}):", *body, f"    return {self.result}", inputs])


@st.composite
def expression_graphs(
    draw: st.DrawFn,
    *,
    max_inputs: int = 3,
    max_steps: int = 8,
    domain: Domain = (-3, 3),
    smooth: bool = False,
) -> Expression:
    """Draw an ``Expression`` with shared nodes and broadcasting; if ``smooth``, with no kinks."""
    shapes = draw(broadcastable_shapes(draw(st.integers(1, max_inputs)), max_dims=2))
    inputs = tuple(draw(arrays(shape, domain=domain)) for shape in shapes)
    values = {f"x{k}": x for k, x in enumerate(inputs)}
    unused, steps = list(values), []
    for number in range(draw(st.integers(1, max_steps))):
        template = draw(st.sampled_from(_SMOOTH if smooth else _SMOOTH + _KINKED))
        newest_first = st.sampled_from(list(values)[::-1])
        operands = [draw(newest_first) for _ in range(2 if "{1}" in template else 1)]
        source, value = _step(template, operands, values)
        if np.size(value) <= _MOST_ELEMENTS and np.all(np.abs(value) <= _LARGEST):
            values[name := f"v{number}"] = value
            steps.append((name, source))
            unused = [*(x for x in unused if x not in operands), name]
    return Expression(inputs, tuple(steps), " + ".join(f"np.sum({name})" for name in unused))


@np.errstate(all="ignore")
def _step(template: str, operands: Sequence[str], values: dict[str, Any]) -> tuple[str, Any]:
    """Return the source and the value of a step. An operand that does not broadcast is averaged."""
    try:
        np.broadcast_shapes(*[np.shape(values[name]) for name in operands])
    except ValueError:
        operands = [operands[0], f"np.mean({operands[1]})"]
    source = template.format(*operands)
    return source, _evaluate(source, values)


@dataclass(frozen=True, repr=False)
class Network:
    """A model, and an input ``x`` for it: one example or a batch."""

    model: MLP
    x: NDArray[Any]
    #: The call that builds the model, before its biases are drawn.
    source: str

    def __repr__(self) -> str:
        biases = [p.tolist() for p in self.model.parameters()[1::2]]
        return f"{self.source} with biases {biases}, at x = {self.x.tolist()}"


@st.composite
def networks(
    draw: st.DrawFn,
    *,
    max_layers: int = 3,
    max_width: int = 4,
    activations: Sequence[Any] = ("tanh", "sigmoid", "relu", "leaky_relu", "softplus"),
    dtypes: Sequence[DTypeLike] = (np.float64, np.float32),
) -> Network:
    """Draw a ``Network``. ``activations`` holds names or functions, such as your own primitive."""
    sizes = draw(st.lists(st.integers(1, max_width), min_size=2, max_size=max_layers + 1))
    hidden = draw(st.sampled_from(activations))
    output = draw(st.sampled_from([None, *activations]))
    dtype, seed = np.dtype(draw(st.sampled_from(dtypes))), draw(st.integers(0, 2**16))
    model = MLP(sizes, hidden, output, dtype=dtype, rng=seed)
    for bias in model.parameters()[1::2]:
        bias.assign(draw(arrays(bias.shape, domain=(-1, 1))))
    batch = draw(st.sampled_from([(), (1,), (3,)]))
    x = draw(arrays((*batch, sizes[0]), domain=(-3, 3), dtype=dtype))
    return Network(model, x, f"MLP({sizes}, {hidden!r}, {output!r}, dtype='{dtype}', rng={seed})")
