"""Layers as a course has them written, with right backward passes, and bugs planted in those.

A bug is an edit of the right source, so the two differ in nothing else.
"""

import inspect

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

RNG = np.random.default_rng(0)


def normal(*shapes):
    return [RNG.normal(size=shape) for shape in shapes]


def affine_forward(x, w, b):
    return x.reshape(len(x), -1) @ w + b, (x, w, b)


def affine_backward(dout, cache):
    x, w, _ = cache
    rows = x.reshape(len(x), -1)
    dx = (dout @ w.T).reshape(x.shape)
    dw = rows.T @ dout
    db = dout.sum(0)
    return dx, dw, db


def relu_forward(x):
    return np.maximum(x, 0), x


def relu_backward(dout, x):
    dout[x <= 0] = 0
    return dout


def softmax_forward(scores, y):
    scores -= scores.max(1, keepdims=True)
    p = np.exp(scores) / np.exp(scores).sum(1, keepdims=True)
    return -np.log(p[np.arange(len(y)), y]).mean(), (p, y)


def softmax_backward(dout, cache):
    p, y = cache
    n = len(y)
    p[np.arange(n), y] -= 1
    return p * dout / n


def batchnorm_forward(x, gamma, beta, state):
    mean, std = x.mean(0), np.sqrt(x.var(0) + state["eps"])
    state["running_mean"] = 0.9 * state.get("running_mean", 0) + 0.1 * mean
    unit = (x - mean) / std
    return gamma * unit + beta, (unit, gamma, std)


def batchnorm_backward(dout, cache):
    unit, gamma, std = cache
    dunit = dout * gamma
    dx = (dunit - dunit.mean(0) - unit * (dunit * unit).mean(0)) / std
    dgamma = (dout * unit).sum(0)
    dbeta = dout.sum(0)
    return dx, dgamma, dbeta


def conv_forward(x, w, b, pad):
    padded = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    windows = sliding_window_view(padded, w.shape[2:], (2, 3))
    return np.einsum("nchwij,fcij->nfhw", windows, w) + b[:, None, None], (padded, w, pad)


def conv_backward(dout, cache):
    padded, w, pad = cache
    dpadded, dw, k = np.zeros_like(padded), np.zeros_like(w), w.shape[2]
    for i, j in np.ndindex(dout.shape[2:]):
        window, g = np.s_[:, :, i : i + k, j : j + k], dout[:, :, i, j]
        dpadded[window] += np.einsum("nf,fcij->ncij", g, w)
        dw += np.einsum("nf,ncij->fcij", g, padded[window])
    db = dout.sum((0, 2, 3))
    return dpadded[:, :, pad:-pad, pad:-pad], dw, db


def rnn_forward(x, h, wx, wh, b):
    out = np.tanh(x @ wx + h @ wh + b)
    return out, {"x": x, "h": h, "wx": wx, "wh": wh, "out": out}


def rnn_backward(dout, c):
    dz = dout * (1 - c["out"] ** 2)
    dx, dh = dz @ c["wx"].T, dz @ c["wh"].T
    dwx, dwh = c["x"].T @ dz, c["h"].T @ dz
    db = dz.sum(0)
    return dx, dh, dwx, dwh, db


def embedding_forward(words, table):
    return table[words], (words, table.shape)


def embedding_backward(dout, cache):
    words, shape = cache
    dtable = np.zeros(shape)
    np.add.at(dtable, words, dout)
    return dtable


#: Each layer's forward and backward pass, and arguments. Square ones hide mistakes of shape.
LAYERS = {
    "affine": (affine_forward, affine_backward, normal((5, 2, 2), (4, 3), 3)),
    "square": (affine_forward, affine_backward, normal((4, 4), (4, 4), 4)),
    "relu": (relu_forward, relu_backward, normal((4, 5))),
    "softmax": (softmax_forward, softmax_backward, [*normal((5, 3)), np.array([0, 2, 1, 1, 0])]),
    "batchnorm": (batchnorm_forward, batchnorm_backward, [*normal((6, 3), 3, 3), {"eps": 1e-5}]),
    "conv": (conv_forward, conv_backward, [*normal((2, 2, 4, 4), (3, 2, 3, 3), 3), 1]),
    "rnn": (rnn_forward, rnn_backward, normal((5, 3), (5, 3), (3, 3), (3, 3), 3)),
    "embedding": (embedding_forward, embedding_backward, [np.array([1, 3, 1, 0]), *normal((5, 2))]),
}


def planted(layer, right, wrong):
    """Return the arguments of check_backward, with one piece of the backward pass replaced."""
    forward, backward, args = LAYERS[layer]
    source = inspect.getsource(backward)
    assert source.count(right) == 1
    namespace = {"np": np}
    exec(source.replace(right, wrong), namespace)
    return forward, namespace[backward.__name__], *args


#: The layer, the wrong gradients, their pattern, the right code, and two ways to get it wrong.
BUGS = [
    ("affine", "b", "missing sum", "dout.sum(0)", "dout", "np.ones_like(cache[2]) * dout"),
    ("affine", "b", "factor", "dout.sum(0)", "dout.mean(0)", "np.ones(5) @ dout / len(x)"),
    ("affine", "b", "shape", "dout.sum(0)", "dout.sum(0, keepdims=True)", "np.ones((1, 5)) @ dout"),
    ("affine", "b", "wrong axis", "dout.sum(0)", "dout.sum(1)", "np.einsum('ij->i', dout)"),
    ("square", "b", "wrong axis", "dout.sum(0)", "dout.sum(-1)", "dout @ np.ones(4)"),
    ("affine", "b", "missing sum", "dout.sum(0)", "dout[0]", "[row for row in dout][-1]"),
    (
        "affine",
        "w",
        "transpose",
        "rows.T @ dout",
        "dout.T @ rows",
        "np.einsum('ni,nj->ji', rows, dout)",
    ),
    (
        "square",
        "w",
        "transpose",
        "rows.T @ dout",
        "dout.T @ rows",
        "sum(map(np.outer, dout, rows))",
    ),
    ("square", "x", "transpose", "dout @ w.T", "dout @ w", "np.einsum('nj,ji->ni', dout, w)"),
    (
        "affine",
        "w",
        "factor",
        "rows.T @ dout",
        "rows.T @ dout / 5",
        "(rows[..., None] * dout[:, None]).mean(0)",
    ),
    ("affine", "x", "shape", "(dout @ w.T).reshape(x.shape)", "dout @ w.T", "w.dot(dout.T).T"),
    ("affine", "x w", "swapped", "dx, dw, db", "dw, dx, db", "[dw, dx, db]"),
    (
        "relu",
        "x",
        "dout ignored",
        "return dout",
        "return 1.0 * (x > 0)",
        "return np.heaviside(x, 0)",
    ),
    (
        "relu",
        "x",
        "not linear",
        "dout[x <= 0] = 0",
        "dout[dout <= 0] = 0",
        "dout = np.maximum(dout, 0)",
    ),
    ("relu", "x", "mask", "dout[x <= 0] = 0", "pass", "dout = dout * (np.maximum(x, 0) >= 0)"),
    ("relu", "x", "mask", "dout[x <= 0] = 0", "dout[x > 0] = 0", "dout = np.where(x < 0, dout, 0)"),
    (
        "softmax",
        "scores",
        "factor",
        "p * dout / n",
        "p * dout",
        "np.multiply(dout, p / n) * len(p)",
    ),
    ("softmax", "scores", "factor", "dout / n", "dout / p.size", "dout / n / p.shape[1]"),
    (
        "softmax",
        "scores",
        "sign",
        "p[np.arange(n), y] -= 1",
        "p = np.eye(3)[y] - p",
        "p *= -1; p[range(n), y] += 1",
    ),
    ("softmax", "scores", "dout ignored", "p * dout / n", "p / n", "np.ones_like(dout) * p / n"),
    (
        "batchnorm",
        "x",
        "missing path",
        "(dunit - dunit.mean(0) - unit * (dunit * unit).mean(0)) / std",
        "dunit / std",
        "dout * (gamma / std)",
    ),
    (
        "batchnorm",
        "gamma beta",
        "swapped",
        "dx, dgamma, dbeta",
        "dx, dbeta, dgamma",
        "{'dx': dx, 'dgamma': dbeta, 'dbeta': dgamma}",
    ),
    (
        "batchnorm",
        "gamma",
        "missing sum",
        "(dout * unit).sum(0)",
        "dout * unit",
        "np.einsum('nd,nd->nd', unit, dout)",
    ),
    (
        "batchnorm",
        "gamma",
        "factor",
        "(dout * unit).sum(0)",
        "(dout * unit).mean(0)",
        "np.diag(dout.T @ unit) / 6",
    ),
    (
        "conv",
        "x",
        "missing sum",
        "dpadded[window] += np",
        "dpadded[window] = np",
        "dpadded[window] *= 0; dpadded[window] += np",
    ),
    ("conv", "w", "missing sum", "dw += np", "dw = np", "dw[:] = np"),
    ("conv", "x", "flipped", "g, w)", "g, w[:, :, ::-1, ::-1])", "g, np.rot90(w, 2, (2, 3)))"),
    ("conv", "w", "flipped", "dw, db", "np.flip(dw, (2, 3)), db", "dw[..., ::-1, ::-1], db"),
    ("conv", "b", "missing sum", "dout.sum((0, 2, 3))", "dout.sum((2, 3))", "dout.sum(0)"),
    (
        "conv",
        "x",
        "shape",
        "dpadded[:, :, pad:-pad, pad:-pad]",
        "dpadded",
        "dpadded[:, :, pad:, pad:]",
    ),
    ("rnn", "h", "transpose", 'dz @ c["wh"].T', 'dz @ c["wh"]', '(c["wh"].T @ dz.T).T'),
    (
        "rnn",
        "wx wh",
        "swapped",
        "dx, dh, dwx, dwh, db",
        "dx, dh, dwh, dwx, db",
        "(dx, dh, *[dwx, dwh][::-1], db)",
    ),
    (
        "rnn",
        "x h wx wh b",
        "sign",
        '(1 - c["out"] ** 2)',
        '(c["out"] ** 2 - 1)',
        '(c["out"] - 1) * (c["out"] + 1)',
    ),
    ("rnn", "b", "zero", "dz.sum(0)", "np.zeros(3)", "dz.sum(0) * 0"),
    (
        "embedding",
        "table",
        "overwritten",
        "np.add.at(dtable, words, dout)",
        "dtable[words] += dout",
        "dtable[words] = dout",
    ),
]
