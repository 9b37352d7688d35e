"""What every layer must do, driven by one table, and then the values of each."""

import copy
import inspect
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_rl as tg
from tinygrad_rl import nn, optim
from tinygrad_rl.ops.sliding import LOOKED_UP
from tinygrad_rl.testing import arrays, check_example

IMAGE = (2, 4, 5)


class First(nn.Module):
    """The first result of a layer that takes the input once or more."""

    def __init__(self, layer, times=1):
        self.layer, self.times = layer, times

    def forward(self, x):
        return self.layer(*[x] * self.times)[0]


#: For each case: how to make it from ``dtype`` and ``rng``, and the shape of one example.
CASES = {
    "Linear": (lambda **k: nn.Linear(3, 2, **k), (3,)),
    "Linear, no bias": (lambda **k: nn.Linear(3, 2, False, **k), (3,)),
    "MLP": (lambda **k: nn.MLP([3, 4, 2], "tanh", "sigmoid", **k), (3,)),
    "Perceptron": (lambda **k: nn.Perceptron(3, 2, **k), (3,)),
    "RBF": (lambda **k: nn.RBF(3, 4, width=2.0, **k), (3,)),
    "LayerNorm": (lambda dtype, rng: nn.LayerNorm(3, 0.01, dtype=dtype), (3,)),
    "LayerNorm, two axes": (lambda dtype, rng: nn.LayerNorm((2, 3), 0.01, dtype=dtype), (2, 3)),
    "Embedding": (lambda **k: nn.Embedding(5, 3, **k), ()),
    "Embedding, padded": (lambda **k: nn.Embedding(5, 3, 0, **k), (2,)),
    "Dropout": (lambda dtype, rng: nn.Dropout(0.3, rng=rng), (6,)),
    "Conv2d": (lambda **k: nn.Conv2d(2, 3, 2, **k), IMAGE),
    "Conv2d, every setting": (
        lambda **k: nn.Conv2d(2, 4, (2, 3), (2, 1), 1, (1, 2), 2, **k),
        IMAGE,
    ),
    "Conv1d": (lambda **k: nn.Conv1d(2, 4, 3, 2, 1, 1, 2, **k), (2, 5)),
    "MaxPool1d": (lambda **k: nn.MaxPool1d(3, 2, 1), (2, 5)),
    "AvgPool1d": (lambda **k: nn.AvgPool1d(2), (2, 5)),
    "BatchNorm1d": (lambda dtype, rng: nn.BatchNorm1d(3, dtype=dtype).eval(), (3,)),
    "BatchNorm2d": (lambda dtype, rng: nn.BatchNorm2d(2, dtype=dtype), IMAGE),
    "LSTM": (lambda **k: First(nn.LSTM(2, 2, batch_first=True, **k)), (3, 2)),
    "GRU": (lambda **k: First(nn.GRU(2, 1, 2, True, True, 0.3, True, **k)), (3, 2)),
    "MultiheadAttention": (
        lambda **k: First(nn.MultiheadAttention(4, 2, 0.3, batch_first=True, **k), 3),
        (3, 4),
    ),
    "GELU, exact": (lambda **k: nn.GELU("none"), (3,)),
    "MaxPool2d": (lambda **k: nn.MaxPool2d(3, 2, 1), IMAGE),
    "AvgPool2d": (lambda **k: nn.AvgPool2d(2), IMAGE),
    "Flatten": (lambda **k: nn.Flatten(-2), (2, 3)),
    "Sequential": (
        lambda **k: nn.Sequential(nn.Linear(3, 4, **k), np.sin, nn.Linear(4, 2, **k)),
        (3,),
    ),
    **{
        name: (lambda name=name, **k: getattr(nn, name)(), (3,))
        for name in [
            "Identity",
            "Sigmoid",
            "Tanh",
            "Sign",
            "Softplus",
            "ReLU",
            "LeakyReLU",
            "ELU",
            "GELU",
            "SiLU",
            "Softmax",
            "LogSoftmax",
        ]
    },
}
every_case = pytest.mark.parametrize("case", CASES)


def make(case, dtype=np.float64):
    return CASES[case][0](dtype=dtype, rng=0)


def inputs(case, *batch, dtype=np.float64, seed=1):
    rng, shape = np.random.default_rng(seed), (*batch, *CASES[case][1])
    if case.startswith("Embedding"):
        return rng.integers(1, 5, shape)
    return rng.normal(size=shape).astype(dtype)


def with_input_weight(case):
    """Return a Parameter that the layer's output depends on, and a function of the input."""
    layer = make(case)
    if layer.parameters():
        return layer.parameters()[0], layer
    gain = tg.Parameter(np.full(CASES[case][1], 0.7), name="gain")
    return gain, lambda x: layer(gain * x)


def test_the_table_has_every_layer():
    classes = {name for name in nn.__all__ if inspect.isclass(getattr(nn, name))}
    layers = {n for n in classes if issubclass(getattr(nn, n), nn.Module) and "Loss" not in n}
    assert layers - {"Module"} <= CASES.keys()


@every_case
@settings(max_examples=settings().max_examples // 4)
@given(data=st.data())
def test_gradients_match_finite_differences(case, data):
    layer = make(case)
    shape = (*data.draw(st.sampled_from([(), (1,), (2,)])), *CASES[case][1])
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    for p in layer.parameters():
        p.assign(p.data + rng.uniform(-0.5, 0.5, p.shape))
    if case.startswith("Embedding"):
        indices = rng.integers(5, size=shape)
        assert check_example(lambda: layer(indices), wrt=layer.parameters())
    else:
        x = data.draw(arrays(shape, domain=(-3, 3))) + rng.normal(0, 0.01, shape)  # off the kinks
        assert check_example(layer, x, wrt=layer.parameters() or None)


@every_case
def test_second_derivatives_match_finite_differences(case):
    weight, function = with_input_weight(case)
    x = inputs(case, 2)
    assert check_example(lambda: function(x) ** 2, wrt=[weight], order=2)


@every_case
def test_a_batch_gives_what_its_examples_give_one_by_one(case):
    layer, x = make(case).eval(), inputs(case, 3)
    np.testing.assert_allclose(layer(x).data, [layer(row.tolist()).data for row in x], atol=1e-12)
    assert layer(x[:0]).shape == (0, *layer(x).shape[1:])


@every_case
def test_float32_stays_float32(case):
    assert make(case, np.float32)(inputs(case, 2, dtype=np.float32)).dtype == np.float32


@every_case
def test_no_grad_gives_the_same_values_and_no_graph(case):
    x = inputs(case, 2)
    with tg.no_grad():
        quiet = make(case)(x)
    recorded = make(case)(x)
    np.testing.assert_array_equal(quiet.data, recorded.data)
    assert (quiet.requires_grad, quiet.name) == (False, recorded.name)


@every_case
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_computes_the_same_and_shares_nothing(case, clone):
    layer, x = make(case), inputs(case, 2)
    twin = clone(layer)
    np.testing.assert_array_equal(twin(x).data, layer(x).data)
    assert repr(twin) == repr(layer)
    assert [p.name for p in twin.parameters()] == [p.name for p in layer.parameters()]
    assert not set(twin.parameters()) & set(layer.parameters())


@every_case
@pytest.mark.parametrize("batch", [(), (2,)])
def test_explain_gives_the_gradient_and_draw_shows_it(case, batch):
    weight, function = with_input_weight(case)
    y = function(inputs(case, *batch))
    q = (y * np.random.default_rng(0).normal(size=y.shape)).sum().named("Q")
    q.backward()
    index = np.unravel_index(abs(weight.grad).argmax(), weight.shape)
    derivation = tg.explain(q, (weight, index))
    assert derivation.value == pytest.approx(weight.grad[index], abs=1e-12)
    assert "✗" not in str(derivation)
    for view in ("ops", "neurons"):
        assert "Q" in tg.draw(q, view=view, highlight=(weight, index)).source


@every_case
def test_a_compiled_step_learns_what_the_eager_one_does(case):
    def learn(wrap):
        weight, function = with_input_weight(case)
        opt = optim.SGD([weight], lr=0.1)

        @wrap
        def step(x):
            loss = np.sin(function(x)).sum()
            opt.minimize(loss)
            return loss

        return [step(inputs(case, 2, seed=k)).item() for k in range(3)], weight.data

    for compiled, eager in zip(learn(tg.jit), learn(lambda f: f), strict=True):
        np.testing.assert_allclose(compiled, eager, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Sigmoid", [0.119202922, 0.5, 0.731058579]),
        ("Tanh", [-0.96402758, 0, 0.761594156]),
        ("Sign", [-1, 0, 1]),
        ("Softplus", [0.126928011, 0.693147181, 1.313261688]),
        ("ReLU", [0, 0, 1]),
        ("LeakyReLU", [-0.02, 0, 1]),
        ("ELU", [-0.864664717, 0, 1]),
        ("GELU", [-0.045402306, 0, 0.841191991]),
        ("SiLU", [-0.238405844, 0, 0.731058579]),
        ("Softmax", [0.035119027, 0.25949646, 0.705384513]),
        ("LogSoftmax", [-3.349012217, -1.349012217, -0.349012217]),
    ],
)
def test_activations_give_their_known_values(name, expected):
    np.testing.assert_allclose(getattr(nn, name)()([-2, 0, 1]).data, expected, atol=1e-9)


def test_elu_has_slope_one_at_zero_and_does_not_overflow():
    assert tg.grad(lambda x: nn.ELU()(x).sum())(np.array([0.0, 1000.0])).tolist() == [1, 1]


@pytest.mark.parametrize("count", [1, 3, 2000])
@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 1e4), (np.float64, 1e9)])
def test_rbf_is_a_gaussian_of_the_distance_even_far_from_the_origin(count, dtype, offset):
    rng = np.random.default_rng(0)
    centers, x = ((rng.normal(size=(n, 3)) + offset).astype(dtype) for n in (4, count))
    widths = np.array([0.5, 1, 2, 3])
    expected = np.exp(-((x[:, None] - centers) ** 2).sum(-1) / (2 * widths**2))
    y = nn.RBF(3, 4, centers=centers, width=widths, dtype=dtype)(x)
    np.testing.assert_allclose(y.data, expected, atol=1e-6)
    assert y.dtype == dtype


def test_rbf_has_the_right_gradient_on_a_large_batch():
    layer, x = make("RBF"), inputs("RBF", 2000)
    assert tg.check_grad(
        lambda shift: layer(x + shift).mean(0), np.zeros(3), wrt=layer.parameters()
    )


def test_rbf_units_overlap_by_default():
    centers = np.linspace(0, 1000, 21)[:, None]
    halfway = nn.RBF(1, 21, centers=centers)(centers[:-1] + 25).data
    assert 0.5 < halfway.max() < 0.95


def test_layer_norm_standardises_each_example():
    layer = nn.LayerNorm(4, eps=1e-12, dtype=np.float64)
    layer.weight.assign([1, 1, 2, 2])
    layer.bias.assign([0, 0, 0, 10])
    np.testing.assert_allclose(
        layer([[5, 7, 5, 7], [3] * 4]).data, [[-1, 1, -2, 12], [0, 0, 0, 10]]
    )
    assert nn.LayerNorm(4, elementwise_affine=False).parameters() == []


def test_embedding_adds_up_repeats_and_leaves_the_padding_out():
    table = nn.Embedding(4, 2, padding_idx=-1, rng=0)
    rows = table([2, 0, 2, 3])
    rows.sum().backward()
    np.testing.assert_array_equal(rows.data, [*table.weight.data[[2, 0, 2]], [0, 0]])
    assert table.weight.grad[:, 0].tolist() == [1, 0, 2, 0]


@pytest.mark.parametrize("index", [-1, 4, 0.5, np.nan])
def test_embedding_refuses_an_index_that_is_not_a_row(index):
    table = nn.Embedding(4, 2)
    with pytest.raises(tg.ArgumentError, match="from 0 to 3"):
        table([0, index])
    compiled = tg.jit(table)
    compiled(np.array([0, 1], type(index)))
    with pytest.raises(tg.ArgumentError, match="from 0 to 3"):
        compiled(np.array([0, index]))


def test_dropout_keeps_the_mean_draws_afresh_and_stops_in_eval():
    layer, x = nn.Dropout(0.25, rng=0), np.ones(20_000)
    first, second = layer(x).data, layer(x).data
    assert set(first) == {0, 1 / 0.75}
    assert first.mean() == pytest.approx(1, abs=0.02)
    assert (first != second).any()
    np.testing.assert_array_equal(layer.eval()(x).data, x)
    assert not nn.Dropout(1.0)(x).data.any()


def test_a_compiled_network_follows_train_and_eval():
    net, x = nn.Sequential(nn.Dropout(0.5, rng=0)), np.ones(64)
    compiled = tg.jit(net)
    assert compiled(x).data.min() == 0
    net.eval()
    assert compiled(x).data.min() == 1
    net.train()
    assert compiled(x).data.min() == 0


@given(data=st.data(), groups=st.integers(1, 2))
def test_conv2d_is_the_sum_that_defines_it(data, groups):
    k, s, d, p = (data.draw(st.tuples(*[st.integers(low, low + 2)] * 2)) for low in (1, 1, 1, 0))
    layer = nn.Conv2d(4, 2, k, s, p, d, groups, init=1.0, dtype=np.float64, rng=0)
    x = np.random.default_rng(0).normal(size=(4, 7, 8))
    padded, z = np.pad(x, [(0, 0), (p[0], p[0]), (p[1], p[1])]), layer(x).data
    assert z.shape[1:] == tuple(
        (x.shape[1 + a] + 2 * p[a] - d[a] * (k[a] - 1) - 1) // s[a] + 1 for a in (0, 1)
    )
    for o, h, w in np.ndindex(z.shape):
        channels = np.split(padded, groups)[o * groups // 2]
        window = channels[:, h * s[0] :: d[0], w * s[1] :: d[1]][:, : k[0], : k[1]]
        assert z[o, h, w] == pytest.approx(
            (window * layer.weight.data[o]).sum() + layer.bias.data[o]
        )


def test_same_padding_puts_the_odd_row_and_column_last():
    layer = nn.Conv2d(1, 1, 2, padding="same", init=nn.init.ones_)
    assert layer([[[1, 2], [3, 4]]]).tolist() == [[[10, 6], [7, 4]]]


def test_pooling_takes_the_largest_or_the_mean():
    x = -np.arange(1.0, 9).reshape(1, 2, 4)
    assert nn.functional.max_pool2d(x, 2).tolist() == [[[-1, -3]]]
    assert nn.MaxPool2d(2, padding=1)(x).tolist() == [[[-1, -2, -4], [-5, -6, -8]]]
    assert nn.functional.avg_pool2d(x, 2).tolist() == [[[-3.5, -5.5]]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: nn.MLP([4, 8, 2])(np.ones((5, 3))),
            r"Layer 1 of MLP, Linear\(4, 8\), takes 4 inputs, and got 3",
        ),
        (
            lambda: nn.Sequential(nn.Linear(2, 3), nn.Linear(4, 1))([1, 2]),
            r"Layer 2 .* takes 4 inputs, and got 3",
        ),
        (lambda: nn.Linear(1, 2)([1, 2, 3]), r"x\[:, None\]"),
        (lambda: nn.Linear(1, 2)(3.0), r"Write \[x\]"),
        (lambda: nn.RBF(2, 3)([1.0]), r"RBF\(2, 3\) takes 2 inputs, and got 1"),
        (lambda: nn.LayerNorm(3)(np.ones((3, 1))), r"ends in \(3,\), and got shape \(3, 1\)"),
        (lambda: nn.Conv2d(3, 1, 2)(np.ones((8, 8, 3))), "takes 3 channels, and got 8"),
        (lambda: nn.Conv2d(1, 1, 2)(np.ones((8, 8))), "For one channel"),
        (lambda: nn.Conv2d(1, 1, 5)(np.ones((1, 4, 8))), "at least 5×5"),
        (lambda: nn.Flatten()([1.0]), r"shape \(1,\)"),
        (lambda: nn.RBF(2, 3, centers=np.ones((2, 3))), r"shape \(3, 2\)"),
    ],
)
def test_a_wrong_shape_names_the_layer_and_both_sizes(call, message):
    with pytest.raises(tg.ShapeError, match=message):
        call()
    with tg.no_grad(), pytest.raises(tg.ShapeError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.Linear(0, 2), "in_features must be a whole number"),
        (lambda: nn.Linear(2, 2.0), "out_features must be a whole number"),
        (lambda: nn.Linear(2, 2, "relu"), "bias must be True or False"),
        (lambda: nn.Linear(2, 2, dtype=int), "np.float32 or np.float64"),
        (lambda: nn.Linear(2, 2, rng="seed"), "rng must be"),
        (lambda: nn.Linear(2, 2, init="lecun"), "Unknown init 'lecun'. Use glorot"),
        (lambda: nn.MLP([4]), "two or more sizes"),
        (lambda: nn.MLP(4, 32, 2), "two or more sizes"),
        (lambda: nn.MLP([4, 2], "rleu"), "Unknown activation 'rleu'. Use linear, sigmoid"),
        (lambda: nn.RBF(2, 2, width=0), "above 0"),
        (lambda: nn.RBF(1, 1, centers=[[np.nan]]), "finite centers"),
        (lambda: nn.LayerNorm(()), "normalized_shape"),
        (lambda: nn.LayerNorm(3, eps=0), "eps must be above 0"),
        (lambda: nn.Embedding(3, 2, padding_idx=3), "below 3"),
        (lambda: nn.Dropout(50), "from 0 to 1"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), "must divide"),
        (lambda: nn.Conv2d(1, 1, 3, 2, "same"), "stride 1"),
        (lambda: nn.Conv2d(1, 1, (1, 2, 3)), r"\(height, width\)"),
        (lambda: nn.MaxPool2d(2, padding=2), "at most half"),
        (lambda: nn.Softmax(np.ones(2)), "dim must be the number of an axis"),
        (lambda: nn.GELU("erf"), "tanh"),
        (lambda: nn.ReLU(np.ones(2)), "inplace must be True or False"),
    ],
)
def test_a_bad_setting_is_refused_by_name(call, message):
    with pytest.raises(tg.TinygradError, match=message):
        call()


def test_a_function_that_only_pytorch_has_says_what_to_write():
    with pytest.raises(AttributeError, match=r"Use nn\.Dropout"):
        nn.functional.dropout(np.ones(2))


@pytest.mark.parametrize("case", ["Conv2d, every setting", "MaxPool2d", "AvgPool2d"])
def test_a_large_batch_is_sliced_as_single_images_are_looked_up(case):
    layer = CASES[case][0](dtype=np.float64, rng=0)
    x = np.random.default_rng(0).normal(size=(250, *IMAGE))
    assert x.size > LOOKED_UP
    np.testing.assert_allclose(layer(x).data, [layer(image).data for image in x], atol=1e-12)
    tg.check_grad(layer, x, wrt=layer.parameters() or None)
