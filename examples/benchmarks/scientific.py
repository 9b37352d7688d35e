"""SciPy's ufuncs, decompositions and sampled curves, beside PyTorch, in float64.

A row is a forward and a backward pass. Ours is eager, and the note has the ratio under ``jit``.
"""

import numpy as np
import torch
from numpy import linalg
from scipy import special
from torch.nn import functional

from examples.benchmarks.standard_layers import beside

T = torch.linalg


def torch_interp(a):
    x, fp, xp = a[1:].ravel(), a[0], torch.linspace(0, 1, len(a), dtype=a.dtype)
    k = torch.searchsorted(xp, x.detach(), right=True) - 1
    return torch.lerp(fp[k], fp[k + 1], (x - xp[k]) / (xp[k + 1] - xp[k]))


def torch_convolve(a):
    kernel = a[0, :15].flip(0)
    return functional.conv1d(a.reshape(1, 1, -1), kernel[None, None], padding=len(kernel) - 1)[0, 0]


def torch_linspace(a):
    return torch.lerp(a[0], a[1], torch.linspace(0, 1, len(a), dtype=a.dtype)[:, None])


def same(name):
    return getattr(special, name), getattr(torch.special, name)


# Ours, and PyTorch's. The squares hide the signs of vectors, which LAPACK chooses freely.
CASES = {
    **{
        name: same(name) for name in ("expit", "logit", "erf", "erfc", "ndtr", "gammaln", "digamma")
    },
    "xlogy": (lambda a: special.xlogy(a, a), lambda a: torch.xlogy(a, a)),
    "cholesky": (lambda a: linalg.cholesky(a @ a.T), lambda a: T.cholesky(a @ a.T)),
    "eigh": (lambda a: linalg.eigh(a + a.T)[1] ** 2, lambda a: T.eigh(a + a.T)[1] ** 2),
    "eigvalsh": (lambda a: linalg.eigvalsh(a + a.T), lambda a: T.eigvalsh(a + a.T)),
    "svd": (lambda a: linalg.svd(a)[0] ** 2, lambda a: T.svd(a)[0] ** 2),
    "svdvals": (linalg.svdvals, T.svdvals),
    "slogdet": (lambda a: linalg.slogdet(a)[1], lambda a: T.slogdet(a)[1]),
    "pinv": (linalg.pinv, T.pinv),
    "interp": (lambda a: np.interp(a[1:].ravel(), np.linspace(0, 1, len(a)), a[0]), torch_interp),
    "convolve": (lambda a: np.convolve(a.ravel(), a[0, :15]), torch_convolve),
    "trapezoid": (np.trapezoid, torch.trapezoid),
    "gradient": (lambda a: np.gradient(a, axis=1), lambda a: torch.gradient(a, dim=1)[0]),
    "linspace": (lambda a: np.linspace(a[0], a[1], len(a)), torch_linspace),
    "rot90": (np.rot90, torch.rot90),
    "partition": (lambda a: np.partition(a, 3)[:, 3], lambda a: a.kthvalue(4).values),
}


def rows():
    torch.set_num_threads(1)
    for size in (8, 300):
        a = np.random.default_rng(0).uniform(0.1, 0.9, (size, size))
        for name, (ours, theirs) in CASES.items():
            yield beside(f"`{name}`", ours, [], theirs, [], a)
