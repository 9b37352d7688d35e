"""Sample calls of every built-in primitive, as Hypothesis strategies: ``CASES[name]``."""

from dataclasses import dataclass, field

import numpy as np
import scipy.special  # noqa: F401  (gammaln needs it, and a trace cannot import)
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from tinygrad_rl.core.notes.names import TD_TARGET
from tinygrad_rl.operation import PRIMITIVES
from tinygrad_rl.ops.recurrence import CELLS
from tinygrad_rl.ops.sliding import Window
from tinygrad_rl.testing import arrays, broadcastable_shapes, shapes


@dataclass(frozen=True)
class Call:
    """One call of a primitive. ``call(*call.arrays)`` makes it, on arrays or on Tensors."""

    name: str
    operands: tuple
    params: dict = field(default_factory=dict)

    @property
    def positions(self):
        """Where the float arrays are among the operands. The others are flags and numbers."""
        return [
            k
            for k, x in enumerate(self.operands)
            if isinstance(x, np.ndarray) and x.dtype.kind == "f"
        ]

    @property
    def arrays(self):
        return [self.operands[k] for k in self.positions]

    def __call__(self, *values):
        given = dict(zip(self.positions, values, strict=True))
        operands = [given.get(k, x) for k, x in enumerate(self.operands)]
        return PRIMITIVES[self.name](*operands, **self.params)


ANY = (-4, 4)
POSITIVE = (0.1, 4)
UNIT = (-0.95, 0.95)
NONZERO = st.floats(0.25, 4) | st.floats(-4, -0.25)
#: Mostly 1, so that empty arrays come up without taking over.
MIN_SIDE = st.sampled_from([1] * 7 + [0])


def values(shape, domain=ANY):
    return arrays(shape, domain=domain)


def any_shape(min_dims=0):
    return MIN_SIDE.flatmap(lambda side: shapes(min_dims=min_dims, min_side=side))


def axis_of(x):
    return st.integers(0, x.ndim - 1)


# Each strategy below draws (operands, params).


@st.composite
def elementwise(draw, *domains, **settings):
    drawn = draw(broadcastable_shapes(len(domains), max_dims=2, min_side=draw(MIN_SIDE)))
    operands = [draw(values(*pair)) for pair in zip(drawn, domains, strict=True)]
    if len(domains) > 1 and draw(st.integers(0, 3)) == 3:  # a Python number, as in 2 * x
        k = draw(st.integers(0, len(domains) - 1))
        operands[k] = draw(values((), domains[k])).item()
    return operands, {key: draw(st.sampled_from(options)) for key, options in settings.items()}


@st.composite
def whole_power(draw):
    return [draw(values(any_shape())), draw(st.integers(0, 4))], {}


@st.composite
def where(draw):
    flags, *branches = draw(broadcastable_shapes(3, max_dims=2, min_side=draw(MIN_SIDE)))
    return [draw(hnp.arrays(bool, flags)), *[draw(values(shape)) for shape in branches]], {}


@st.composite
def over_axes(draw, *, keepdims=True, empty=True):
    x = draw(values(any_shape() if empty else shapes()))
    params = {"axis": tuple(k for k in range(x.ndim) if not draw(st.booleans()))}
    if keepdims:
        params["keepdims"] = draw(st.booleans())
    return [x], params


@st.composite
def along_axis(draw, **settings):
    """Each setting is a function from the length of the axis to a strategy."""
    x = draw(values(any_shape(1)))
    axis = draw(axis_of(x))
    return [x], {"axis": axis} | {key: draw(of(x.shape[axis])) for key, of in settings.items()}


@st.composite
def reshape(draw):
    x = draw(values(any_shape()))
    return [x], {"shape": draw(st.sampled_from([(x.size,), x.shape[::-1], (1, *x.shape)]))}


@st.composite
def transpose(draw):
    x = draw(values(any_shape()))
    return [x], {"axes": tuple(draw(st.permutations(range(x.ndim))))}


@st.composite
def broadcast_to(draw):
    own, other = draw(broadcastable_shapes(2, min_side=draw(MIN_SIDE)))
    return [draw(values(own))], {"shape": np.broadcast_shapes(own, other)}


def indices_of(shape):
    basic = hnp.basic_indices(shape, allow_newaxis=True)
    options = [basic.map(lambda index: index if isinstance(index, tuple) else (index,))]
    if shape:
        rows = hnp.arrays(
            np.intp, shapes(max_dims=2), elements=st.integers(-shape[0], shape[0] - 1)
        )
        options += [
            hnp.integer_array_indices(shape, result_shape=shapes(max_dims=2)),
            st.tuples(rows),
            st.tuples(hnp.arrays(bool, shape)),
        ]
    return st.one_of(options)


@st.composite
def index(draw):
    x = draw(values(shapes()))
    return [x], {"index": draw(indices_of(x.shape))}


@st.composite
def scatter(draw):
    shape = draw(shapes(max_dims=2))
    indices = tuple(draw(st.lists(indices_of(shape), min_size=1, max_size=3)))
    updates = [draw(values(np.zeros(shape)[index].shape)) for index in indices]
    return updates, {"indices": indices, "shape": shape}


@st.composite
def concatenate(draw):
    shape = draw(shapes(min_dims=1, max_dims=2))
    axis = draw(st.integers(0, len(shape) - 1))
    lengths = draw(st.lists(st.sampled_from([1, 2, 3, 0]), min_size=1, max_size=3))
    return [draw(values((*shape[:axis], n, *shape[axis + 1 :]))) for n in lengths], {"axis": axis}


@st.composite
def stack(draw):
    shape = draw(shapes(max_dims=2, min_side=draw(MIN_SIDE)))
    parts = draw(st.lists(values(shape), min_size=1, max_size=3))
    return parts, {"axis": draw(st.integers(0, len(shape)))}


@st.composite
def matmul(draw):
    drawn = hnp.mutually_broadcastable_shapes(
        signature=np.matmul.signature, max_dims=2, min_side=draw(MIN_SIDE), max_side=2
    )
    return [draw(values(shape)) for shape in draw(drawn).input_shapes], {}


@st.composite
def matrices(draw, *, invertible=False):
    n = draw(st.integers(1, 3))
    a = draw(values((*draw(st.sampled_from([(), (1,), (2,)])), n, n)))
    return a + 4 * (n + 1) * np.eye(n) if invertible else a  # a dominant diagonal


@st.composite
def solve(draw):
    a = draw(matrices(invertible=True))
    batch, columns = draw(st.sampled_from([(), (2,)])), draw(st.integers(1, 2))
    return [a, draw(values((*batch, a.shape[-1], columns)))], {}


@st.composite
def separated(draw, *, square=False, **params):
    """A matrix whose eigenvalues and singular values are far from each other and from 0."""
    m = draw(st.integers(1, 3))
    n = m if square else draw(st.integers(1, 3))
    # LAPACK's choice of a vector's sign jumps where an element is 0.
    a = draw(values((*draw(st.sampled_from([(), (2,)])), m, n), (0.2, 0.6)))
    return [a + np.eye(m, n) * np.array([8.0, 5.0, 2.0])[:n]], params


@st.composite
def window_and_lengths(draw, *, padded):
    def each_axis(strategy):
        return tuple(draw(strategy) for _ in range(rank))

    rank, margin = draw(st.integers(1, 2)), st.integers(0, 2 * padded)
    measures = [each_axis(st.integers(1, 2)) for _ in ("size", "stride", "dilation")]
    window = Window(*measures, each_axis(st.tuples(margin, margin)))
    return window, tuple(span + draw(st.integers(0, 2)) for span in window.span)


@st.composite
def pooling(draw):
    window, lengths = draw(window_and_lengths(padded=False))
    if draw(st.booleans()):  # side by side
        window = window._replace(stride=window.size, dilation=(1,) * len(lengths))
    return [draw(values((draw(st.integers(1, 2)), *lengths)))], {"window": window}


@st.composite
def convolution(draw):
    window, lengths = draw(window_and_lengths(padded=True))
    batch, groups, inputs, outputs = (draw(st.integers(1, 2)) for _ in range(4))
    x, w = (batch, groups * inputs, *lengths), (groups * outputs, inputs, *window.size)
    given = [x, w] if draw(st.booleans()) else [x, w, w[:1]]
    return [draw(values(shape)) for shape in given], {"window": window}


@st.composite
def normalize(draw):
    axes, affine = draw(st.sampled_from([((1,), (3,)), ((0,), (3,)), ((1,), (2, 1)), ((0, 1), ())]))
    given = [(2, 3), affine, affine][: 3 - draw(st.integers(0, 2))]
    return [draw(values(shape)) for shape in given], {"axes": axes, "eps": 0.5}


@st.composite
def log_likelihood(draw):
    rows = draw(shapes(max_dims=2))
    labels = draw(hnp.arrays(np.intp, rows, elements=st.integers(0, 2)))
    return [draw(values((*rows, 3)))], {"labels": labels, "scale": -0.5}


@st.composite
def recurrence(draw):
    cell = draw(st.sampled_from(sorted(CELLS)))
    batch, size = draw(st.integers(1, 2)), draw(st.integers(1, 2))
    steps = draw(st.sampled_from([1, 1, 1, 2]))  # jit unrolls them, which takes time
    rows, start = CELLS[cell].gates * size, [(batch, size)] * len(CELLS[cell].state_names)
    given = [(steps, batch, 1), *start, (rows, 1), (rows, size)]
    given += [] if draw(st.booleans()) else [(rows,)] * 2
    return [draw(values(shape, UNIT)) for shape in given], {"cell": cell}


def each(names, strategy):
    return dict.fromkeys(names.split(), strategy)


_ARGUMENTS = {
    **each(
        "negative square absolute exp exp2 expm1 sin cos arctan sinh cosh tanh arcsinh sign floor "
        "ceil trunc rint identity sigmoid relu softplus gelu silu erf erfc ndtr",
        elementwise(ANY),
    ),
    **each("sqrt log log2 log10 log1p gammaln", elementwise(POSITIVE)),
    "polygamma": elementwise((0.5, 4), n=[0, 1, 2]),
    **each("arcsin arccos arctanh tan", elementwise(UNIT)),
    **each("reciprocal cbrt", elementwise(NONZERO)),
    "arccosh": elementwise((1.1, 4)),
    **each("add subtract multiply hypot logaddexp maximum minimum", elementwise(ANY, ANY)),
    **each("divide arctan2 floor_divide remainder fmod", elementwise(ANY, NONZERO)),
    "power": elementwise(POSITIVE, ANY) | whole_power(),
    "clip": elementwise(ANY, ANY, ANY),
    "where": where(),
    "huber": elementwise(ANY, delta=[1.0, 2.5]),
    "huber_loss": elementwise(ANY, ANY, delta=[1.0, 2.5], scale=[1.0, 0.25]),
    "logistic_loss": elementwise(ANY, (0, 1)),
    "leaky_relu": elementwise(ANY, slope=[0.01, 0.3]),
    "cast": elementwise(ANY, dtype=[np.dtype(np.float64), np.dtype(np.float32)]),
    "stop_gradient": elementwise(ANY, reason=[TD_TARGET]),
    "uniform_like": st.tuples(
        st.tuples(values(any_shape())),
        st.fixed_dictionaries({"rng": st.integers(0, 99).map(np.random.default_rng)}),
    ),
    **each("sum prod sum_of_squares norm", over_axes()),
    **each("max min logsumexp", over_axes(empty=False)),
    **each("softmax log_softmax center", over_axes(keepdims=False)),
    **each("cumsum cumprod", along_axis()),
    "roll": along_axis(shift=lambda n: st.integers(-4, 4)),
    "windows": along_axis(size=lambda n: st.integers(min(n, 1), n))
    | along_axis(
        size=lambda n: st.integers(min(n, 1), (n + 1) // 2),
        step=lambda n: st.integers(1, 3),
        gap=lambda n: st.integers(1, 2),
    ),
    **each("max_pool mean_pool", pooling()),
    "convolution": convolution(),
    "normalize": normalize(),
    "log_likelihood": log_likelihood(),
    "recurrence": recurrence(),
    "reshape": reshape(),
    "transpose": transpose(),
    "broadcast_to": broadcast_to(),
    "index": index(),
    "scatter": scatter(),
    "concatenate": concatenate(),
    "stack": stack(),
    "matmul": matmul(),
    "solve": solve(),
    "inv": matrices(invertible=True).map(lambda a: ([a], {})),
    "slogdet": matrices(invertible=True).map(lambda a: ([a], {})),
    **each("cholesky eigh", separated(square=True)),
    "svd": separated(full=False) | separated(square=True, full=True),
    "vectors": values(any_shape()).map(lambda v: ([v, np.False_], {})),
    "pinv": separated(rcond=None),
    "det": matrices().map(lambda a: ([a], {})),
}

CASES = {
    name: strategy.map(lambda drawn, name=name: Call(name, tuple(drawn[0]), drawn[1]))
    for name, strategy in _ARGUMENTS.items()
}
