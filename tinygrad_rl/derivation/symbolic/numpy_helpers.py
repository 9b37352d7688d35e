"""The functions that generated code may need. Their source is copied into it, annotations aside."""

from typing import Any

import numpy as np


def takes(**expected: Any) -> Any:
    """Make arrays of the inputs. Their sizes stand in the code as numbers, so refuse others."""

    def as_array(name: Any, x: Any) -> Any:
        x, (kind, shape) = np.asarray(x), expected[name]
        if x.shape != shape:
            raise ValueError(f"This code is for {name} of shape {shape}, and got shape {x.shape}.")
        return x * 1.0 if kind is float else x

    def decorate(function: Any) -> Any:
        def checked(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip(expected, args, strict=False), **kwargs)
            return function(**{name: as_array(name, x) for name, x in given.items()})

        checked.__doc__ = function.__doc__
        return checked

    return decorate


def sigmoid(x: Any) -> Any:
    return np.exp(-np.logaddexp(0, -x))


def softmax(x: Any, axis: Any) -> Any:
    e = np.exp(x - x.max(axis, keepdims=True, initial=np.finfo(x.dtype).min))
    return e / np.maximum(e.sum(axis, keepdims=True), 1)  # a row that is all masked gives zeros


def log_softmax(x: Any, axis: Any) -> Any:
    x = x - x.max(axis, keepdims=True, initial=np.finfo(x.dtype).min)
    return x - np.log(np.maximum(np.exp(x).sum(axis, keepdims=True), 1))


def onehot(labels: Any, count: Any) -> Any:
    places = np.arange(count)
    return np.equal.outer(places[labels], places).astype(float)


def scatter(*updates: Any, indices: Any, shape: Any) -> Any:
    """Zeros, with each update added at its index."""
    total = np.zeros(shape)
    for index, update in zip(indices, updates, strict=True):
        np.add.at(total, index, update)
    return total


def window_index(shape: Any, kernel: Any, stride: Any, dilation: Any) -> Any:
    """The index that reads x[..., u + i, v + j] into [..., u, v, i, j]."""
    axes = list(zip(shape[-len(kernel) :], kernel, stride, dilation, strict=True))
    starts = [np.arange(0, n - (k - 1) * d, s) for n, k, s, d in axes]
    grid = np.ix_(*starts, *[d * np.arange(k) for _, k, _, d in axes])
    return (..., *[grid[a] + grid[len(axes) + a] for a in range(len(axes))])


def patches(x: Any, kernel: Any, stride: Any, dilation: Any, padding: Any, fill: Any) -> Any:
    """What a window sees at each place."""
    x = np.pad(x, [(0, 0)] * (x.ndim - len(kernel)) + list(padding), constant_values=fill)
    return x[window_index(x.shape, kernel, stride, dilation)]


def unpatch(g: Any, shape: Any, kernel: Any, stride: Any, dilation: Any, padding: Any) -> Any:
    """Add each element of the patches back to where it came from."""
    margins = [(0, 0)] * (len(shape) - len(kernel)) + list(padding)
    total = np.pad(np.zeros(shape), margins)
    np.add.at(total, window_index(total.shape, kernel, stride, dilation), g)
    return total[tuple(slice(a, a + n) for n, (a, _) in zip(shape, margins, strict=True))]
