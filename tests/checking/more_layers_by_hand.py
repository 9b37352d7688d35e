"""More planted bugs, in backward passes of other styles than those of ``layers_by_hand``.

Each layer takes the name of a bug, or None, and returns its two passes and its arguments.
"""

import numpy as np

from tests.checking.layers_by_hand import normal


def dense(bug):
    """Examples are columns, and the gradients come back in a dict."""

    def forward(A, W, b):
        return np.dot(W, A) + b, {"A": A, "W": W}

    def backward(dZ, cache):
        A, W = cache["A"], cache["W"]
        m = A.shape[1]
        grads = {
            "dA": np.dot(W.T, dZ),
            "dW": np.dot(dZ, A.T),
            "db": np.sum(dZ, axis=1, keepdims=True),
        }
        if bug == "1/m in dW":
            grads["dW"] = 1 / m * np.dot(dZ, A.T)
        if bug == "db is dZ":
            grads["db"] = dZ
        if bug == "db of the last example":
            for i in range(m):
                grads["db"] = dZ[:, i : i + 1]
        if bug == "W not transposed":
            grads["dA"] = np.dot(W, dZ)
        if bug == "outer product reversed":
            grads["dW"] = sum(np.outer(A[:, i], dZ[:, i]) for i in range(m))
        if bug == "db summed whole":
            grads["db"] = np.full((len(W), 1), dZ.sum())
        if bug == "no keepdims":
            grads["db"] = np.sum(dZ, axis=1)
        return grads

    return forward, backward, normal((3, 5), (3, 3), (3, 1))


def rectifier(bug):
    def forward(z):
        return z * (z > 0), z

    def backward(upstream, z):
        if bug == "local slope alone":
            return np.heaviside(z, 0)
        if bug == "gated by upstream":
            upstream[upstream <= 0] = 0
        elif bug == "gate reversed":
            upstream[z > 0] = 0
        elif bug == "times the output":
            upstream *= np.maximum(z, 0)
        else:
            upstream[z <= 0] = 0
        return upstream

    return forward, backward, normal((4, 6))


def softmax_loss(bug):
    def forward(scores, labels):
        e = np.exp(scores - scores.max(axis=1, keepdims=True))
        p = e / e.sum(axis=1, keepdims=True)
        onehot = np.eye(scores.shape[1])[labels]
        return -np.sum(onehot * np.log(p)) / len(p), (p, onehot)

    def backward(dloss, cache):
        p, onehot = cache
        n, classes = p.shape
        if bug == "labels minus p":
            return dloss * (onehot - p) / n
        if bug == "not averaged":
            return dloss * (p - onehot)
        if bug == "averaged over classes too":
            return dloss * (p - onehot) / (n * classes)
        if bug == "dloss unused":
            return (p - onehot) / n
        if bug == "misplaced bracket":
            return dloss * (p - onehot / n)
        return dloss * (p - onehot) / n

    return forward, backward, [*normal((6, 4)), np.array([0, 3, 1, 1, 2, 0])]


def batch_norm(bug):
    """The backward pass goes node by node."""

    def forward(x, scale, shift):
        centred = x - np.mean(x, axis=0)
        std = np.sqrt(np.mean(centred**2, axis=0) + 1e-5)
        return scale * centred / std + shift, (centred, std, scale)

    def backward(dy, cache):
        centred, std, scale = cache
        n = len(dy)
        dshift = np.einsum("nd->d", dy)
        dscale = np.einsum(
            "nd,nd->d", dy, centred if bug == "dscale not normalised" else centred / std
        )
        dnorm = dy * scale
        dstd = -np.sum(dnorm * centred, axis=0) / std**2
        dvar = dstd / std if bug == "slope of the root" else 0.5 * dstd / std
        dcentred = dnorm / std + 2 * centred * dvar / n
        dx = dcentred - dcentred.mean(axis=0)
        if bug == "mean taken as constant":
            dx = dcentred
        if bug == "statistics taken as constant":
            dx = dnorm / std
        if bug == "dshift averaged":
            dshift = np.average(dy, axis=0)
        return (dx, dshift, dscale) if bug == "shift before scale" else (dx, dscale, dshift)

    return forward, backward, normal((5, 3), 3, 3)


def convolution(bug):
    """Channels come last, and the loop is over the kernel's taps."""

    def forward(images, kernel, bias):
        padded = np.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)])
        _, h, w, _ = images.shape
        out = sum(padded[:, i : i + h, j : j + w] @ kernel[i, j] for i, j in np.ndindex(3, 3))
        return out + bias, (padded, kernel)

    def backward(dout, cache):
        padded, kernel = cache
        _, h, w, _ = dout.shape
        dpadded, dkernel = np.zeros_like(padded), np.zeros_like(kernel)
        for i, j in np.ndindex(3, 3):
            window = np.s_[:, i : i + h, j : j + w]
            tap = kernel[2 - i, 2 - j] if bug == "kernel rotated" else kernel[i, j]
            if bug == "windows assigned":
                dpadded[window] = dout @ tap.T
            else:
                dpadded[window] += dout @ tap.T
            place = (j, i) if bug == "taps transposed" else (i, j)
            dkernel[place] = np.tensordot(padded[window], dout, axes=([0, 1, 2], [0, 1, 2]))
        dimages = dpadded[:, 1:-1, 1:-1]
        if bug == "padding kept":
            dimages = dpadded
        if bug == "cropped from the corner":
            dimages = dpadded[:, :h, :w]
        dbias = (
            dout.mean(axis=(1, 2)).sum(axis=0)
            if bug == "dbias averaged over pixels"
            else dout.sum(axis=(0, 1, 2))
        )
        return dimages, dkernel, dbias

    return forward, backward, normal((2, 4, 3, 2), (3, 3, 2, 2), 2)


def recurrent_step(bug):
    """One example, as vectors, with the weights in a dict."""

    def forward(x, h, params):
        new = np.tanh(params["U"] @ x + params["W"] @ h + params["b"])
        return new, (x, h, params, new)

    def backward(dnew, cache):
        x, h, params, new = cache
        slope = 1 - np.tanh(new) ** 2 if bug == "tanh taken twice" else 1 - new * new
        draw = dnew * slope
        grads = {"U": np.outer(draw, x), "W": np.outer(draw, h), "b": draw}
        dx, dh = draw @ params["U"], draw @ params["W"]
        if bug == "W on the wrong side":
            dh = params["W"] @ draw
        if bug == "U and W exchanged":
            grads["U"], grads["W"] = grads["W"], grads["U"]
        if bug == "descent direction":
            grads["b"] = -draw
        return dx, dh, grads

    x, h, U, W, b = normal(3, 3, (3, 3), (3, 3), 3)
    return forward, backward, [x, h, {"U": U / 2, "W": W / 2, "b": b}]


def embedding(bug):
    def forward(tokens, table):
        return np.take(table, tokens, axis=0), (tokens, table.shape)

    def backward(dvectors, cache):
        tokens, shape = cache
        dtable = np.zeros(shape)
        if bug == "fancy +=":
            dtable[tokens.ravel()] += dvectors.reshape(-1, shape[1])
            return dtable
        for sentence, dsentence in zip(tokens, dvectors, strict=True):
            if bug == "+= for each sentence":
                dtable[sentence] += dsentence
            elif bug == "counts alone":
                np.add.at(dtable, sentence, 1)
            else:
                np.add.at(dtable, sentence, dsentence)
        return dtable

    return forward, backward, [np.array([[1, 4, 1, 0], [2, 4, 5, 5]]), *normal((7, 3))]


# The layer, the bug, the gradients that it makes wrong, and its name.
BUGS = [
    (dense, "1/m in dW", "W", "factor"),
    (dense, "db is dZ", "b", "missing sum"),
    (dense, "db of the last example", "b", "missing sum"),
    (dense, "W not transposed", "A", "transpose"),
    (dense, "outer product reversed", "W", "transpose"),
    (dense, "db summed whole", "b", "wrong axis"),
    (dense, "no keepdims", "b", "shape"),
    (rectifier, "local slope alone", "z", "dout ignored"),
    (rectifier, "gated by upstream", "z", "not linear"),
    (rectifier, "gate reversed", "z", "mask"),
    (rectifier, "times the output", "z", "slope"),
    (softmax_loss, "labels minus p", "scores", "sign"),
    (softmax_loss, "not averaged", "scores", "factor"),
    (softmax_loss, "averaged over classes too", "scores", "factor"),
    (softmax_loss, "dloss unused", "scores", "dout ignored"),
    (softmax_loss, "misplaced bracket", "scores", "unexplained"),
    (batch_norm, "dscale not normalised", "scale", "slope"),
    (batch_norm, "slope of the root", "x", "unexplained"),
    (batch_norm, "mean taken as constant", "x", "missing path"),
    (batch_norm, "statistics taken as constant", "x", "missing path"),
    (batch_norm, "dshift averaged", "shift", "factor"),
    (batch_norm, "shift before scale", "scale shift", "swapped"),
    (convolution, "kernel rotated", "images", "flipped"),
    (convolution, "windows assigned", "images", "missing sum"),
    (convolution, "taps transposed", "kernel", "transpose"),
    (convolution, "padding kept", "images", "shape"),
    (convolution, "cropped from the corner", "images", "unexplained"),
    (convolution, "dbias averaged over pixels", "bias", "factor"),
    (recurrent_step, "tanh taken twice", "x h U W b", "slope"),
    (recurrent_step, "W on the wrong side", "h", "transpose"),
    (recurrent_step, "U and W exchanged", "U W", "swapped"),
    (recurrent_step, "descent direction", "b", "sign"),
    (embedding, "fancy +=", "table", "overwritten"),
    (embedding, "+= for each sentence", "table", "overwritten"),
    (embedding, "counts alone", "table", "dout ignored"),
]
