"""Values and gradients on PyTorch's own sample inputs. Opt-in: ``pytest -m peers``."""

import functools

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tinygrad_rl as tg

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]


class NotNumpyError(Exception):
    """The sample uses a form that NumPy's function does not have."""


def require(condition):
    if not condition:
        raise NotNumpyError


def axis_of(x, dim):
    """PyTorch lets a scalar have an axis 0, and reads an empty tuple as all axes."""
    return None if x.ndim == 0 or dim in ((), []) else tuple(dim) if isinstance(dim, list) else dim


def reduction(f):
    return lambda x, dim=None, keepdim=False, **kw: f(x, axis_of(x, dim), keepdims=keepdim, **kw)


def spread(f):
    def call(x, dim=None, unbiased=True, keepdim=False, correction=None):
        dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
        ddof = int(unbiased) if correction is None else correction
        return f(x, axis_of(x, dim), ddof=ddof, keepdims=keepdim)

    return call


def on_axis(f):
    """For functions that keep the shape, and that PyTorch also runs on scalars."""

    def call(x, dim=-1, dtype=None):
        return f(np.atleast_1d(x), axis=dim).reshape(x.shape)

    return call


def sort(x, dim=-1, descending=False, stable=False):
    sign = -1 if descending else 1
    return sign * on_axis(functools.partial(np.sort, stable=True))(sign * x, dim)


def gather(x, dim, index):
    require(x.ndim == index.ndim > 0)
    cropped = tuple(slice(None if k == dim % x.ndim else n) for k, n in enumerate(index.shape))
    return np.take_along_axis(x[cropped], index, dim)


def index_add(x, dim, index, source, alpha=1):
    require(x.ndim)
    return tg.scatter_add(x, (*[slice(None)] * (dim % x.ndim), index.ravel()), alpha * source)


def pad(x, widths, mode="constant", value=None):
    require(min(widths, default=0) >= 0)
    pairs = [(0, 0)] * (x.ndim - len(widths) // 2) + np.reshape(widths, (-1, 2))[::-1].tolist()
    if mode == "constant":
        return np.pad(x, pairs, constant_values=value or 0)
    return np.pad(x, pairs, {"replicate": "edge", "circular": "wrap"}.get(mode, mode))


def unfold(x, dim, size, step):
    require(x.ndim)
    return sliding_window_view(x, size, dim)[
        (*[slice(None)] * (dim % x.ndim), slice(0, None, step))
    ]


def norm(x, ord=None, dim=None, keepdim=False):
    is_matrix = (x.ndim if dim is None else np.size(dim)) == 2
    require(not (is_matrix and ord in (2, -2, "nuc")))  # the two choose differently at ties
    return np.linalg.norm(x, ord, dim, keepdim)


def solve(a, b):
    stack_of_vectors = b.ndim > 1 and b.shape == a.shape[:-1]
    return np.linalg.solve(a, b[..., None])[..., 0] if stack_of_vectors else np.linalg.solve(a, b)


def squeeze(x, dim=None):
    dims = range(x.ndim) if dim is None or not x.ndim else np.atleast_1d(dim).astype(int)
    return np.squeeze(x, tuple(int(k) for k in dims if x.shape[k] == 1))


def cat(xs, dim=0):
    require(len({x.ndim for x in xs}) == 1)
    return np.concatenate(xs, dim)


def tensordot(a, b, dims):
    require(
        isinstance(dims, int) or all(a.shape[i] == b.shape[j] for i, j in zip(*dims, strict=True))
    )
    return np.tensordot(a, b, dims)


def einsum(xs, subscripts):
    sources, arrow, result = subscripts.partition("->")
    require(not arrow or "..." in result or "..." not in sources)
    return np.einsum(subscripts, *xs)


def softplus(x, beta=1, threshold=20):
    return np.where(x * beta > threshold, x, tg.softplus(x * beta) / beta)


SAME_NAME = """abs acos acosh asin asinh atan atan2 atanh ceil cos cosh exp exp2 expm1 floor fmod
    fmax fmin hypot log log10 log1p log2 logaddexp maximum minimum pow reciprocal remainder sign sin
    sinh sqrt square tan tanh trunc copysign deg2rad rad2deg floor_divide nan_to_num matmul dot
    inner outer kron reshape ravel broadcast_to hstack vstack dstack column_stack hsplit vsplit
    dsplit tile take trace flipud fliplr"""
OURS = {name: getattr(np, name) for name in SAME_NAME.split()} | {
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "mul": np.multiply,
    "true_divide": np.divide,
    "neg": np.negative,
    "round": np.round,
    "clamp": lambda x, min=None, max=None: np.clip(x, min, max),
    "where": lambda a, condition, b: np.where(condition, a, b),
    "sigmoid": tg.sigmoid,
    "nn.functional.relu": tg.relu,
    "nn.functional.leaky_relu": lambda x, negative_slope=0.01: tg.leaky_relu(x, negative_slope),
    "nn.functional.softplus": softplus,
    "softmax": on_axis(tg.softmax),
    "log_softmax": on_axis(tg.log_softmax),
    "logsumexp": reduction(tg.logsumexp),
    "sum": reduction(np.sum),
    "mean": reduction(np.mean),
    "prod": reduction(np.prod),
    "amax": reduction(np.max),
    "amin": reduction(np.min),
    "var": spread(np.var),
    "std": spread(np.std),
    "cumsum": on_axis(np.cumsum),
    "cumprod": on_axis(np.cumprod),
    "diff": lambda x, n=1, dim=-1, prepend=None, append=None: np.diff(x, n, dim, prepend, append),
    "sort": sort,
    "__getitem__": lambda x, index: x[index],
    "gather": gather,
    "take_along_dim": lambda x, i, dim=None: np.take_along_axis(
        x, i.ravel() if dim is None else i, dim
    ),
    "index_select": lambda x, dim, i: np.take(x, i.ravel(), dim) if x.ndim else x,
    "index_add": index_add,
    "permute": np.transpose,
    "transpose": lambda x, i, j: np.swapaxes(x, i, j) if x.ndim else x,
    "movedim": np.moveaxis,
    "squeeze": squeeze,
    "unsqueeze": np.expand_dims,
    "cat": cat,
    "stack": lambda xs, dim=0: np.stack(xs, dim),
    "tensor_split": lambda x, parts, dim=0: np.array_split(x, parts, dim),
    "unbind": lambda x, dim=0: np.unstack(x, axis=dim),
    "repeat_interleave": lambda x, repeats, dim=None, **_: np.repeat(x, repeats, dim),
    "flip": lambda x, dims: np.flip(x, dims if x.ndim else None),
    "roll": lambda x, shifts, dims=None: np.roll(x, shifts, None if dims == () else dims),
    "nn.functional.pad": pad,
    "diag": lambda x, diagonal=0: np.diag(x, diagonal),
    "diagonal": lambda x, offset=0, dim1=0, dim2=1: np.diagonal(x, offset, dim1, dim2),
    "tril": np.tril,
    "triu": np.triu,
    "unfold": unfold,
    "tensordot": tensordot,
    "einsum": einsum,
    "linalg.norm": norm,
    "linalg.solve": solve,
    "linalg.inv": np.linalg.inv,
    "linalg.det": np.linalg.det,
}


def converted(value, leaves):
    """Return PyTorch's argument as ours, and list the pairs of leaves."""
    import torch

    if isinstance(value, (list, tuple)):
        items = [converted(item, leaves) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if not isinstance(value, torch.Tensor):
        return np.dtype(str(value)[6:]) if isinstance(value, torch.dtype) else value
    if not value.requires_grad:
        return value.numpy()
    if value not in leaves:
        leaves[value] = tg.Tensor(value.detach().numpy(), requires_grad=True)
    return leaves[value]


def compare(name, info, sample):
    import torch

    leaves = {}
    args = converted([sample.input, *sample.args], leaves)
    ours = OURS[name](*args, **{k: converted(v, leaves) for k, v in sample.kwargs.items()})
    theirs = info(sample.input, *sample.args, **sample.kwargs)
    theirs = theirs.values if name == "sort" else theirs
    if isinstance(theirs, torch.Tensor):
        ours, theirs = [ours], [theirs]
    for y, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(y.data, expected.detach(), rtol=1e-7, atol=1e-9, strict=True)
        if not expected.requires_grad or name == "floor_divide":  # PyTorch has no rule for //
            continue
        weights = torch.randn_like(expected)
        wanted = torch.autograd.grad(expected, [*leaves], weights, True, allow_unused=True)
        for leaf in leaves.values():
            leaf.grad = 0
        y.backward(weights.numpy())
        for leaf, gradient in zip(leaves.values(), wanted, strict=True):
            gradient = np.zeros(leaf.shape) if gradient is None else gradient.numpy()
            # Where PyTorch gives NaN, our conventions apply: see test_edges.py.
            gradient = np.where(np.isnan(gradient), leaf.grad, gradient)
            np.testing.assert_allclose(leaf.grad, gradient, rtol=1e-7, atol=1e-9, strict=True)


@pytest.mark.parametrize("name", OURS)
def test_values_and_gradients_agree_with_pytorch(name, record_property):
    import torch
    from torch.testing._internal.common_methods_invocations import op_db

    torch.manual_seed(0)
    compared = 0
    for info in [info for info in op_db if info.name == name]:
        for sample in info.sample_inputs("cpu", torch.float64, requires_grad=True):
            try:
                compare(name, info, sample)
            except NotNumpyError:
                continue
            except Exception as error:
                error.add_note(sample.summary())
                raise
            compared += 1
    record_property("samples", compared)
    assert compared
