"""Forward and backward of each family of operations, beside PyTorch and autograd.

Each case is the gradient of Σ f(a, b) by both inputs. All start from NumPy arrays in memory and
use the quickest ordinary route: leaves made once for us and PyTorch, ``grad`` for autograd.
"""

import autograd
import autograd.numpy as anp
import numpy as np
import torch
from autograd.scipy.special import expit, logsumexp

import tinygrad_rl as tg
from examples.benchmarks.harness import Row, assert_same, time_each

SIZES = {"8×8": 8, "700×700": 700}
NUMPY_NAMES = {"sigmoid": tg.sigmoid, "logsumexp": tg.logsumexp, "np": np}
AUTOGRAD_NAMES = {"sigmoid": expit, "logsumexp": logsumexp, "np": anp}
TORCH_NAMES = {"sigmoid": torch.sigmoid, "logsumexp": torch.logsumexp, "np": torch}

# Each case is a NumPy expression, with PyTorch's spelling where that differs. `rows` is an index.
CASES = {
    "a * b + a / b": None,
    "np.exp(a) * np.tanh(b)": None,
    "np.sqrt(a) + b**3": None,
    "sigmoid(a) * b": None,
    "np.maximum(a, b)": None,
    "np.where(a > b, a, b * b)": None,
    "np.sum(a, 0) * np.mean(b, 1)": None,
    "np.max(a, 1) * np.prod(b, 0)": "a.amax(1) * b.prod(0)",
    "np.var(a, 0) * np.std(b, 1)": "a.var(0, correction=0) * b.std(1, correction=0)",
    "np.cumsum(a, 1) * b": None,
    "logsumexp(a, 1) * b[0]": None,
    "a[1:, ::2] * b[:-1, ::2]": None,
    "a[rows] * b": None,
    "a[rows, rows] * b[0]": None,
    "np.sort(np.ravel(a)) * np.ravel(b)": "a.ravel().sort().values * b.ravel()",
    "np.reshape(a.T, (-1,)) * np.ravel(b)": None,
    "np.concatenate([a, b]) ** 2": None,
    "np.tile(a, (2, 1)) * np.repeat(b, 2, 0)": "a.tile(2, 1) * b.repeat_interleave(2, 0)",
    "np.roll(a, 1, 0) * np.tril(b)": None,
    "np.pad(a * b, 1, 'constant')": "np.nn.functional.pad(a * b, (1, 1, 1, 1))",
    "a @ b": None,
    "np.outer(a[0], b[0]) * np.trace(a)": None,
    "np.tensordot(a, b, ([0], [1]))": None,
    "np.einsum('ij,kj->ik', a, b)": None,
    "np.linalg.norm(a) * np.linalg.norm(b, axis=0)": "a.norm() * b.norm(dim=0)",
    "np.linalg.solve(a, b)": None,
    "np.linalg.inv(a) * np.linalg.det(b)": None,
}


def inputs_for(text, size):
    rng = np.random.default_rng(0)
    a, b = rng.uniform(0.9, 1.1, (2, size, size))
    if "solve" in text or "inv" in text:
        a, b = (np.eye(size) + (x - 1) / size for x in (a, b))
    return a, b, rng.integers(size, size=size)


def by_backward(f, a, b):
    def run():
        a.grad = b.grad = None
        f(a, b).sum().backward()
        return a.grad, b.grad

    return run


def contestants(text, size):
    a, b, rows = inputs_for(text, size)

    def function(source, names, index):
        return eval(f"lambda a, b: {source}", {**names, "rows": index})

    of_autograd = function(text, AUTOGRAD_NAMES, rows)
    gradient = autograd.grad(lambda a, b: anp.sum(of_autograd(a, b)), (0, 1))
    return (
        by_backward(function(text, NUMPY_NAMES, rows), tg.Parameter(a), tg.Parameter(b)),
        by_backward(
            function(CASES[text] or text, TORCH_NAMES, torch.tensor(rows)),
            *[torch.tensor(x, requires_grad=True) for x in (a, b)],
        ),
        lambda: gradient(a, b),
    )


def rows():
    torch.set_num_threads(1)
    for label, size in SIZES.items():
        for text in CASES:
            ours, of_torch, of_autograd = contestants(text, size)
            assert_same(ours(), [g.numpy() for g in of_torch()])
            assert_same(ours(), of_autograd())
            us, *peers = time_each(ours, of_torch, of_autograd, rounds=7)
            # Small arrays are held to the quicker peer, large ones to autograd.
            first, second = zip(peers, ("PyTorch", "autograd"), strict=True)
            (seconds, peer), other = sorted([first, second]) if size < 100 else (second, first)
            note = f"{other[1]}: {other[0] / us:.2f}×"
            yield Row(f"`{text}`, {label}", us, peer, seconds, 1, note)
