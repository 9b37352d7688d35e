"""Recurrent layers and attention, against their equations."""

import numpy as np
import pytest

import tinygrad_rl as tg
from tinygrad_rl import nn
from tinygrad_rl.errors import ArgumentError, CheckpointError, DTypeError
from tinygrad_rl.training import layout_1

X = np.random.default_rng(0).normal(size=(5, 2, 4))


def sigma(x):
    return 1 / (1 + np.exp(-x))


def test_an_lstm_follows_its_equations():
    lstm = nn.LSTM(4, 3, dtype=np.float64, rng=0)
    w, u, b_x, b_h = (p.data for p in lstm.parameters())
    h = c = np.zeros((2, 3))
    for x in X:
        i, f, g, o = np.split(x @ w.T + b_x + h @ u.T + b_h, 4, -1)
        c = sigma(f) * c + sigma(i) * np.tanh(g)
        h = sigma(o) * np.tanh(c)
    output, state = lstm(X)
    np.testing.assert_allclose([output[-1].data, state[0][0].data, state[1][0].data], [h, h, c])


def test_a_gru_follows_its_equations_backwards_too():
    gru = nn.GRU(4, 3, bidirectional=True, dtype=np.float64, rng=0)
    w, u, b_x, b_h = (p.data for p in gru.parameters()[4:])
    h = np.zeros((2, 3))
    for x in X[::-1]:
        a, b = np.split(x @ w.T + b_x, 3, -1), np.split(h @ u.T + b_h, 3, -1)
        r, z = sigma(a[0] + b[0]), sigma(a[1] + b[1])
        h = (1 - z) * np.tanh(a[2] + r * b[2]) + z * h
    output, last = gru(X)
    np.testing.assert_allclose([output[0, :, 3:].data, last[1].data], [h, h])


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_state_carries_a_sequence_and_its_gradient_across_calls(kind):
    layer, x = kind(4, 3, 2, dtype=np.float64, rng=0), tg.Tensor(X)
    whole = tg.value_and_grad(lambda x: layer(x)[0][-1].sum())(x)
    parts = tg.value_and_grad(lambda x: layer(x[2:], layer(x[:2])[1])[0][-1].sum())(x)
    for a, b in zip(whole, parts, strict=True):
        np.testing.assert_allclose(tg.Tensor(a).data, tg.Tensor(b).data)


def test_attention_follows_its_equation():
    layer, x = nn.MultiheadAttention(4, 2, dtype=np.float64, rng=0), X[:, 0]
    q, k, v = np.split(x @ layer.in_proj_weight.data.T, 3, -1)
    heads = []
    for head in (slice(0, 2), slice(2, 4)):
        e = np.tril(np.exp(q[:, head] @ k[:, head].T / np.sqrt(2)))
        heads.append(e / e.sum(1, keepdims=True) @ v[:, head])
    expected = np.hstack(heads) @ layer.out_proj.weight.data
    np.testing.assert_allclose(layer(x, x, x, is_causal=True)[0].data, expected)
    np.testing.assert_allclose(layer(x, x, x, attn_mask=np.tri(5) == 0)[0].data, expected)


def test_a_query_with_every_key_hidden_attends_to_nothing_and_gives_no_nan():
    layer = nn.MultiheadAttention(4, 2, rng=0)
    output, weights = layer(X, X, X, key_padding_mask=[[True] * 5, [False] * 5])
    output.sum().backward()
    np.testing.assert_allclose(weights.data.sum(-1), [[0] * 5, [1] * 5], rtol=1e-6)
    assert np.isfinite(layer.in_proj_weight.grad).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.LSTM(3, 2)(X), r"\(steps, batch, 3\)"),
        (lambda: nn.LSTM(4, 2)(X[:0]), "one step or more"),
        (lambda: nn.LSTM(4, 2)(X, np.zeros((2, 1, 2, 2))), r"pair \(h, c\)"),
        (lambda: nn.GRU(4, 3)(X, np.zeros((2, 3))), r"h of shape \(1, 2, 3\)"),
        (lambda: nn.MultiheadAttention(4, 3), "must divide"),
        (lambda: nn.MultiheadAttention(4, 2)(X, X[:, :1], X[:, :1]), "tokens, batch"),
        (lambda: nn.MultiheadAttention(4, 2)(X, X, X, np.ones((5, 2), bool)), r"\(2, 5\)"),
        (lambda: nn.MultiheadAttention(4, 2)(X, X, X, np.ones((2, 5), int)), "mask == 0"),
    ],
)
def test_what_does_not_fit_is_refused(call, message):
    with pytest.raises((ArgumentError, DTypeError), match=message):
        call()


@pytest.mark.parametrize(
    ("make", "other"),
    [
        (lambda: nn.GRU(4, 3, 2, dropout=0.5), lambda: nn.GRU(4, 3, 2, True, True, 0.5)),
        (lambda: nn.MultiheadAttention(4, 2, 0.5), lambda: nn.MultiheadAttention(4, 1, 0.5)),
        (lambda: nn.MLP([4, 2, 2], nn.GELU("none")), lambda: nn.MLP([4, 2, 2], "gelu")),
        (nn.GELU, lambda: nn.GELU("none")),
    ],
)
def test_a_checkpoint_gives_the_same_function_or_is_refused(make, other, tmp_path):
    layer = make()
    tg.save(layer, tmp_path / "layer")
    twin = tg.load(tmp_path / "layer", into=make())
    args = [X] * (3 if isinstance(layer, nn.MultiheadAttention) else 1)
    np.testing.assert_array_equal(twin(*args)[0].data, layer(*args)[0].data)
    with pytest.raises(CheckpointError):
        tg.load(tmp_path / "layer", into=other())


def test_a_checkpoint_of_the_tanh_gelu_in_layout_1_does_not_load_as_the_exact_one():
    saved = {"activations": {"0": "gelu"}}
    assert layout_1.restore_model(nn.Sequential(nn.GELU()), saved, []) == []
    with pytest.raises(ArgumentError, match="gelu"):
        layout_1.restore_model(nn.Sequential(nn.GELU("none")), saved, [])
