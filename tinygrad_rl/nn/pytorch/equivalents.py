"""PyTorch's functions and methods, by name and with its arguments, written in ours."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_rl.core import as_tensor
from tinygrad_rl.errors import ArgumentError, ShapeError
from tinygrad_rl.nn import functional
from tinygrad_rl.nn.distributions import Normal
from tinygrad_rl.nn.images import AvgPool1d, AvgPool2d, MaxPool1d, MaxPool2d
from tinygrad_rl.nn.layers import Flatten, dropped
from tinygrad_rl.ops import activations, special
from tinygrad_rl.ops.sampling import uniform_like

#: These take an ``rng``.
RANDOM = {"dropout", "scaled_dot_product_attention", "rand", "randn", "rand_like", "randn_like"}
RANDOM |= {"empty", "normal"}
#: These read no value of a tensor.
SHAPE_ONLY = {"shape", "size", "len", "dim", "ndim", "numel", "zeros_like", "ones_like"}
#: Before these, integers and flags are cast to the dtype of the result.
PROMOTING = {"add", "sub", "mul", "div", "truediv", "pow", "rsub", "rdiv", "rtruediv", "rpow"}
PROMOTING |= {"radd", "rmul", "exp", "log", "sqrt", "sin", "cos", "cat", "stack", "outer"}


def _lengths(given: tuple[Any, ...]) -> tuple[Any, ...]:
    """Take ``f(2, 3)`` and ``f((2, 3))`` alike."""
    return tuple(given[0]) if len(given) == 1 and isinstance(given[0], (tuple, list)) else given


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(
        x: Any, dim: Any = None, keepdim: bool = False, *, axis: Any = None, keepdims: bool = False
    ) -> Any:
        dim = axis if dim is None else dim
        return function(
            x, tuple(dim) if isinstance(dim, list) else dim, keepdims=keepdim or keepdims
        )

    return reduce


def _spread(function: Callable[..., Any]) -> Callable[..., Any]:
    def spread(
        x: Any,
        dim: Any = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: Any = None,
    ) -> Any:
        ddof = int(unbiased) if correction is None else correction
        return _reduction(lambda *a, **k: function(*a, ddof=ddof, **k))(x, dim, keepdim)

    return spread


def _extreme(whole: Any, position: Any, pairwise: Any) -> Callable[..., Any]:
    def extreme(x: Any, dim: Any = None, keepdim: bool = False) -> Any:
        if dim is None or not isinstance(dim, int):
            return whole(x) if dim is None else pairwise(x, dim)
        index = position(x, dim, keepdims=True)
        results = np.take_along_axis(x, index, dim), index
        return results if keepdim else tuple(y.squeeze(dim) for y in results)

    return extreme


def _sort(x: Any, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Any:
    keys = as_tensor(x).data
    if descending:  # from the far end, so that equal elements keep their order
        index = x.shape[dim] - 1 - np.flip(np.argsort(np.flip(keys, dim), dim, stable=True), dim)
    else:
        index = np.argsort(keys, dim, stable=True)
    return np.take_along_axis(x, index, dim), index


def _topk(x: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    if k > x.shape[dim]:
        raise ShapeError(f"topk needs {k} elements or more on axis {dim}, and got shape {x.shape}.")
    return tuple(np.take(y, np.arange(k), dim) for y in _sort(x, dim, largest))


def _glu(x: Any, dim: int = -1) -> Any:
    value, gate = np.split(x, 2, dim)
    return value * activations.sigmoid(gate)


def _cosine_similarity(x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Any:
    a, b = (x / np.clip(_norm(x, 2, dim, True), eps, None) for x in np.broadcast_arrays(x1, x2))
    return (a * b).sum(dim)


def _norm(x: Any, p: Any = 2, dim: Any = None, keepdim: bool = False, **unset: Any) -> Any:
    order = 2 if p in ("fro", None) else p
    return _reduction(lambda x, axis, **k: np.linalg.vector_norm(x, axis=axis, ord=order, **k))(
        x, dim, keepdim
    )


def _squeeze(x: Any, dim: Any = None) -> Any:
    axes = range(x.ndim) if dim is None else np.atleast_1d(dim).tolist()
    return x.squeeze(tuple(k for k in axes if x.shape[k] == 1))


def _expand(x: Any, *sizes: Any) -> Any:
    sizes = _lengths(sizes)
    return np.broadcast_to(
        x, [x.shape[k] if n == -1 else n for k, n in enumerate(sizes, -len(sizes))]
    )


def _split(x: Any, split_size: Any, dim: int = 0) -> Any:
    if isinstance(split_size, int):
        return np.split(x, list(range(split_size, x.shape[dim], split_size)), dim)
    return np.split(x, np.cumsum(split_size)[:-1].tolist(), dim)


def _gather(x: Any, dim: int, index: Any) -> Any:
    """Unlike ``np.take_along_axis``, this does not broadcast the index."""
    places: list[Any] = list(np.indices(index.shape, sparse=True))
    places[dim] = index
    return as_tensor(x)[tuple(places)]


def _pad(x: Any, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    widths = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[-2::-2], pad[::-2], strict=True))
    if mode == "constant":
        return np.pad(x, widths, constant_values=value or 0)
    modes: Any = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
    return np.pad(x, widths, modes[mode])


def _layer_norm(
    x: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    axes = tuple(range(-len(normalized_shape), 0))
    z = (x - x.mean(axes, keepdims=True)) * (x.var(axes, keepdims=True) + eps) ** -0.5
    z = z if weight is None else z * weight
    return z if bias is None else z + bias


def _group_norm(x: Any, num_groups: int, weight: Any, bias: Any, eps: float) -> Any:
    groups = x.reshape((len(x), num_groups, -1))
    z = _layer_norm(groups, groups.shape[-1:], eps=eps).reshape(x.shape)
    z = z if weight is None else z * _by_channel(weight, x)
    return z if bias is None else z + _by_channel(bias, x)


def _rms_norm(x: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    mean_square = (x * x).mean(tuple(range(-len(normalized_shape), 0)), keepdims=True)
    z = x * (mean_square + (float(np.finfo(x.dtype).eps) if eps is None else eps)) ** -0.5
    return z if weight is None else z * weight


def _by_channel(values: Any, x: Any) -> Any:
    return values.reshape((-1, *[1] * (x.ndim - 2)))


def _embedding(
    x: Any, weight: Any, padding_idx: Any = None, norm_type: Any = 2, **unset: Any
) -> Any:
    _require_unset(unset)
    rows = as_tensor(weight)[x]
    return (
        rows
        if padding_idx is None
        else np.where((x == padding_idx)[..., None], rows.detach(), rows)
    )


def _require_unset(settings: dict[str, Any]) -> None:
    if changed := [name for name, value in settings.items() if value]:
        raise ArgumentError(f"there is no {changed[0]} here.")


def _pool(kind: Any) -> Callable[..., Any]:
    def pool(x: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, **unset: Any) -> Any:
        _require_unset(unset | {"dilation": unset.get("dilation", 1) != 1})
        return kind(kernel_size, stride or None, padding)(x)

    return pool


def _adaptive_mean(rank: int) -> Callable[..., Any]:
    def pool(x: Any, output_size: Any) -> Any:
        sizes = output_size if isinstance(output_size, (tuple, list)) else [output_size] * rank
        for axis, count in enumerate(sizes, x.ndim - rank):
            if x.shape[axis] % count:
                raise ShapeError(f"Adaptive pooling needs {count} to divide {x.shape[axis]}.")
            x = _unflatten(x, axis, (count, -1)).mean(axis + 1)
        return x

    return pool


def _unflatten(x: Any, dim: int, sizes: Any) -> Any:
    return x.reshape((*x.shape[:dim], *sizes, *x.shape[dim % x.ndim + 1 :]))


def _made(make: Callable[..., Any]) -> Callable[..., Any]:
    def made(*sizes: Any, size: Any = None, dtype: Any = None, **rng: Any) -> Any:
        return make(_lengths(sizes) if size is None else size, **rng).astype(dtype or "float32")

    return made


def _noise(shape: Any, rng: Any) -> Any:
    """Draw as a distribution does, so that under ``vmap`` each example gets its own."""
    return Normal(0.0, 1.0).sample(tuple(shape), rng=rng)


def _like(name: str) -> Callable[..., Any]:
    return lambda x, *args, dtype=None, **rng: FUNCTIONS[name](
        x.shape, *args, dtype=dtype or x.dtype, **rng
    )


def _new(name: str) -> Callable[..., Any]:
    return lambda x, *args, dtype=None: FUNCTIONS[name](*args, dtype=dtype or x.dtype)


def _typed(array: Any, dtype: Any) -> Any:
    return array.astype(dtype or ("float32" if array.dtype.kind == "f" else array.dtype))


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: function(b, a)


def _pointwise(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, inplace=False, **settings: function(*args, **settings)


def _where(condition: Any, a: Any, b: Any) -> Any:
    result = np.where(condition, a, b)
    return result if hasattr(a, "dtype") or hasattr(b, "dtype") else _typed(result, None)


_OPERATORS = "add sub mul truediv floordiv mod pow matmul eq ne lt le gt ge neg invert getitem"
_AS_IN_NUMPY = """exp expm1 log log1p log2 sqrt square reciprocal abs sign floor ceil sin cos tan
    tanh sinh cosh maximum minimum logaddexp outer dot einsum logical_and logical_or logical_not
    isnan isfinite isinf moveaxis swapaxes broadcast_to"""
_ACTIVATIONS = "relu leaky_relu elu silu sigmoid"
_ALIASES = {
    "view": "reshape",
    "div": "truediv",
    "rdiv": "rtruediv",
    "mm": "matmul",
    "bmm": "matmul",
    "concat": "cat",
    "clip": "clamp",
    "data": "detach",
    "ndim": "dim",
    "movedim": "moveaxis",
    "reshape_as": "view_as",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "as_tensor": "tensor",
}

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **{f"r{name}": _reflected(getattr(operator, name)) for name in _OPERATORS.split()[:8]},
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{name: _pointwise(getattr(functional, name)) for name in _ACTIVATIONS.split()},
    "and": operator.and_,
    "or": operator.or_,
    "getitem": lambda x, index: (as_tensor(x) if type(x) is np.ndarray else x)[index],
    # Elementwise
    "rsqrt": lambda x: x**-0.5,
    "erf": special.erf,
    "gelu": lambda x, approximate="none": functional.gelu(x, approximate),
    "softplus": lambda x, beta=1, threshold=20: np.where(
        x * beta > threshold, x, activations.softplus(x * beta) / beta
    ),
    "log_sigmoid": lambda x: -activations.softplus(-x),
    "mish": _pointwise(lambda x: x * np.tanh(activations.softplus(x))),
    "hardtanh": _pointwise(lambda x, min_val=-1.0, max_val=1.0: np.clip(x, min_val, max_val)),
    "glu": _glu,
    "lerp": lambda x, end, weight: x + weight * (end - x),
    "relu6": _pointwise(lambda x: np.clip(x, 0, 6)),
    "clamp": lambda x, min=None, max=None: np.clip(x, min, max),
    "clamp_min": lambda x, min: np.clip(x, min, None),
    "where": _where,
    "masked_fill": lambda x, mask, value: np.where(mask, value, x),
    "to": lambda x, dtype: x.astype(dtype, copy=False),
    "detach": lambda x: as_tensor(x).detach(),
    "clone": lambda x: x,
    # Reductions
    **{
        x: _reduction(getattr(np, x)) for x in ("sum", "mean", "prod", "amax", "amin", "all", "any")
    },
    **{x: _reduction(getattr(np, x)) for x in ("argmax", "argmin")},
    "logsumexp": _reduction(activations.logsumexp),
    "var": _spread(np.var),
    "std": _spread(np.std),
    "max": _extreme(np.max, np.argmax, np.maximum),
    "min": _extreme(np.min, np.argmin, np.minimum),
    "norm": _norm,
    "linalg_vector_norm": lambda x, ord=2, dim=None, keepdim=False: _norm(x, ord, dim, keepdim),
    "linalg_norm": lambda x, ord=None, dim=None, keepdim=False: np.linalg.norm(
        x, ord, dim, keepdim
    ),
    "normalize": lambda x, p=2, dim=1, eps=1e-12, out=None: (
        x / np.clip(_norm(x, p, dim, True), eps, None)
    ),
    "cosine_similarity": _cosine_similarity,
    "sort": _sort,
    "topk": _topk,
    "cumsum": lambda x, dim: np.cumsum(x, dim),
    "softmax": lambda x, dim, dtype=None: activations.softmax(x, dim),
    "log_softmax": lambda x, dim, dtype=None: activations.log_softmax(x, dim),
    # Sizes and shapes
    "shape": np.shape,
    "size": lambda x, dim=None: x.shape if dim is None else x.shape[dim],
    "len": len,
    "dim": np.ndim,
    "numel": np.size,
    "reshape": lambda x, *sizes, shape=None: x.reshape(_lengths(sizes) if shape is None else shape),
    "view_as": lambda x, other: x.reshape(other.shape),
    "flatten": lambda x, start_dim=0, end_dim=-1: Flatten(start_dim, end_dim).forward(x),
    "unflatten": _unflatten,
    "squeeze": _squeeze,
    "unsqueeze": lambda x, dim: np.expand_dims(x, dim),
    "transpose": lambda x, dim0, dim1: x.swapaxes(dim0, dim1),
    "permute": lambda x, *axes, dims=None: x.transpose(dims or _lengths(axes)),
    "t": np.transpose,
    "T": np.transpose,
    "mT": np.matrix_transpose,
    "expand": _expand,
    "expand_as": lambda x, other: np.broadcast_to(x, other.shape),
    "broadcast_tensors": np.broadcast_arrays,
    "repeat": lambda x, *counts: np.tile(x, _lengths(counts)),
    "repeat_interleave": lambda x, repeats, dim=None: np.repeat(x, repeats, dim),
    "cat": lambda tensors, dim=0, axis=0: np.concatenate(tensors, dim or axis),
    "stack": lambda tensors, dim=0, axis=0: np.stack(tensors, dim or axis),
    "split": _split,
    "chunk": lambda x, chunks, dim=0: _split(x, math.ceil(x.shape[dim] / chunks), dim),
    "unbind": lambda x, dim=0: np.unstack(x, axis=dim),
    "gather": _gather,
    "index_select": lambda x, dim, index: np.take(as_tensor(x), index, dim),
    "flip": lambda x, *axes, dims=None: np.flip(x, dims or _lengths(axes)),
    "roll": lambda x, shifts, dims=None: np.roll(x, shifts, dims),
    "tril": lambda x, diagonal=0: np.tril(x, diagonal),
    "triu": lambda x, diagonal=0: np.triu(x, diagonal),
    "pad": _pad,
    # Layers as functions
    "linear": lambda x, weight, bias=None: x @ weight.T if bias is None else x @ weight.T + bias,
    "layer_norm": _layer_norm,
    "group_norm": _group_norm,
    "rms_norm": _rms_norm,
    "prelu": lambda x, weight: np.where(x > 0, x, x * _by_channel(weight, x)),
    "embedding": _embedding,
    "one_hot": lambda x, num_classes: functional.one_hot(x, num_classes).astype(np.int64),
    "max_pool1d": _pool(MaxPool1d),
    "max_pool2d": _pool(MaxPool2d),
    "avg_pool1d": _pool(AvgPool1d),
    "avg_pool2d": _pool(AvgPool2d),
    "adaptive_avg_pool1d": _adaptive_mean(1),
    "adaptive_avg_pool2d": _adaptive_mean(2),
    "scaled_dot_product_attention": functional.scaled_dot_product_attention,
    "dropout": _pointwise(lambda x, p=0.5, training=True, *, rng: dropped(x, p * training, rng)),
    # New tensors
    "zeros": _made(np.zeros),
    "ones": _made(np.ones),
    "rand": _made(lambda shape, rng: uniform_like(as_tensor(np.zeros(shape)), rng=rng)),
    "randn": _made(_noise),
    "empty": _made(lambda shape, rng: np.zeros(shape)),  # random only in that it is not compared
    "normal": lambda x, *, rng: _noise(x.shape, rng).astype(x.dtype),  # x.normal_()
    "full": lambda size, fill_value, dtype=None: _typed(np.full(size, fill_value), dtype),
    "arange": lambda *bounds, dtype=None: _typed(np.arange(*bounds), dtype),
    "linspace": lambda start, end, steps, dtype=None: _typed(np.linspace(start, end, steps), dtype),
    "eye": lambda *sizes, dtype=None: _typed(np.eye(*sizes), dtype),
    "tensor": lambda data, dtype=None: _typed(as_tensor(data), dtype),
    **{f"{name}_like": _like(name) for name in ("zeros", "ones", "full", "rand", "randn")},
    **{f"new_{name}": _new(name) for name in ("zeros", "ones", "full")},
}
FUNCTIONS |= {alias: FUNCTIONS[name] for alias, name in _ALIASES.items()}
