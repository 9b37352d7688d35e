"""Radial basis units, normalisation, embeddings, dropout and flattening."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tinygrad_rl.arguments import (
    Rng,
    axis,
    flag,
    fraction,
    generator,
    positions,
    positive,
    weight_dtype,
    whole,
)
from tinygrad_rl.core import Parameter, Tensor, as_tensor
from tinygrad_rl.core.expansion import run_compound
from tinygrad_rl.errors import ArgumentError, ShapeError
from tinygrad_rl.nn.init import Init, initialise
from tinygrad_rl.nn.layer import Layer, floats
from tinygrad_rl.nn.module import Module
from tinygrad_rl.ops.normalization import normalize
from tinygrad_rl.ops.sampling import uniform_like

#: The most differences between inputs and centres that RBF holds for a batch.
_DIFFERENCES = 16384


class RBF(Layer):
    """Radial basis units: y_j = exp(−z_j), where z_j = ‖x − c_j‖² / (2 s_j²).

    ``centers[j-1]`` is c_j, drawn from ±1 unless given. ``widths[j-1]`` is s_j. Both learn.

    >>> RBF(1, 2, centers=[[0.0], [1.0]], width=1.0)([0.0]).data.round(3)
    array([1.   , 0.607], dtype=float32)
    """

    _letters = (("centers", "c"), ("widths", "s"))

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        centers: ArrayLike | None = None,
        width: ArrayLike | None = None,
        dtype: DTypeLike = np.float32,
        rng: Rng = None,
    ) -> None:
        self.in_features = whole("in_features", in_features)
        self.out_features = whole("out_features", out_features)
        shape = (self.out_features, self.in_features)
        if centers is None:
            centers = generator(rng).uniform(-1, 1, shape)
        self.centers = Parameter(centers, dtype=weight_dtype(dtype))
        if self.centers.shape != shape:
            raise ShapeError(
                f"RBF needs one row of centers for each unit, shape {shape}, and got shape "
                f"{self.centers.shape}."
            )
        if not np.isfinite(self.centers.data).all():
            raise ArgumentError("RBF needs finite centers, and got an inf or a NaN.")
        widths = Tensor(self._spacing() if width is None else width).data
        if widths.shape not in ((), shape[:1]) or not np.all((widths > 0) & (widths < np.inf)):
            raise ArgumentError(
                f"width must be one number above 0, or one for each of the {out_features} units, "
                f"and got {width!r}."
            )
        self.widths = Parameter(np.broadcast_to(widths, shape[:1]), dtype=dtype)

    def _spacing(self) -> float:
        """Return about the distance between neighbouring centres, so that the units overlap."""
        spread = math.sqrt(self.centers.data.var(axis=0, dtype=np.float64).sum()) or 1.0
        return min(spread, 3 * spread / math.pow(self.out_features, 1 / self.in_features))

    def forward(self, x: Any) -> Tensor:
        """Take one example, or a batch along the leading axes."""
        x = self._input(x, self.centers)
        if x.shape[-1:] != self.centers.shape[1:]:
            raise self._wrong_width(x, self.in_features)
        z = self._squared_distances(x) * (0.5 / np.square(self.widths))
        y: Any = np.exp(-z.named(self._sum_name))
        return y.named(self._output_name)  # type: ignore[no-any-return]

    def _squared_distances(self, x: Any) -> Any:
        # Either way x meets the centres first, so that the graph holds it even if it is plain data.
        if x.ndim == 1:
            return np.square(x - self.centers).sum(-1)
        if x.size * self.out_features <= _DIFFERENCES:
            centers = self.centers.reshape((-1, *(1,) * (x.ndim - 1), self.in_features))
            return np.square(x - centers).sum(-1).transpose((*range(1, x.ndim), 0))
        # ‖x‖² − 2x·c + ‖c‖² needs no array of all differences. Its terms cancel, so they are taken
        # in float64, from an origin among the centres.
        dtype = np.result_type(x.dtype, self.centers.dtype)
        c = self.centers.astype(np.float64, copy=False)
        x, c = x - c[0], c - c[0]
        squares = x @ (-2 * c.T) + np.square(x).sum(-1, keepdims=True) + np.square(c).sum(-1)
        return squares.astype(dtype, copy=False)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}"


def normalized(x: Tensor, w: Any, b: Any, axes: tuple[int, ...], eps: float) -> tuple[Tensor, Any]:
    """Return w · (x − mean) / √(variance + eps) + b, and the variance. w and b may be None."""
    affine = () if w is None else (w,) if b is None else (w, b)
    z, (variance, *_) = run_compound(normalize, (x, *affine), axes=axes, eps=eps)
    return z + b if w is None and b is not None else z, variance


class LayerNorm(Layer):
    """z = w · (x − mean) / √(variance + eps) + b, over the last axes of each example."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        several = isinstance(normalized_shape, Sequence) and len(normalized_shape) > 0
        lengths: Any = normalized_shape if several else [normalized_shape]
        shape = tuple(whole("normalized_shape", n) for n in lengths)
        self.normalized_shape, self.eps = shape, positive("eps", eps)
        self.dtype = weight_dtype(dtype)
        affine, bias = flag("elementwise_affine", elementwise_affine), flag("bias", bias)
        self.weight = Parameter(np.ones(shape, dtype)) if affine else None
        self.bias = Parameter(np.zeros(shape, dtype)) if affine and bias else None

    def forward(self, x: Any) -> Tensor:
        """Take one example, or a batch along the leading axes."""
        x, shape = self._input(x, self), self.normalized_shape
        if x.shape[-len(shape) :] != shape:
            raise ShapeError(
                f"{self._title()} takes a shape that ends in {shape}, and got shape {x.shape}."
            )
        axes = tuple(range(x.ndim - len(shape), x.ndim))
        z = normalized(x, self.weight, self.bias, axes, self.eps)[0]
        z.name = self._sum_name
        return z

    def extra_repr(self) -> str:
        shape = self.normalized_shape
        return f"{shape if len(shape) > 1 else shape[0]}, eps={self.eps}"


class Embedding(Layer):
    """A table with a learned row for each index. ``padding_idx`` always gives zeros."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        init: Init = "normal",
        dtype: DTypeLike = np.float32,
        rng: Rng = None,
    ) -> None:
        self.num_embeddings = count = whole("num_embeddings", num_embeddings)
        self.embedding_dim = whole("embedding_dim", embedding_dim)
        if padding_idx is not None and whole("padding_idx", padding_idx, -count) >= count:
            raise ArgumentError(f"padding_idx must be below {count}, and got {padding_idx}.")
        self.padding_idx = None if padding_idx is None else int(padding_idx) % count
        self.weight = Parameter(np.zeros((count, embedding_dim), weight_dtype(dtype)))
        initialise(init, self.weight, None, rng)

    def forward(self, indices: Any) -> Tensor:
        """Take one index or an array of them, and add an axis of length ``embedding_dim``."""
        rows = positions(as_tensor(indices).data, self.num_embeddings, "Embedding's indices")
        z: Tensor = self.weight[rows]
        if self.padding_idx is not None:
            z = np.where((rows != self.padding_idx)[..., None], z, 0)  # type: ignore[assignment]
        z.name = self._sum_name
        return z

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}"


def dropped(x: Any, p: float, rng: np.random.Generator) -> Any:
    """Set each element to 0 with probability p, and divide the rest by 1 − p."""
    if p == 0:
        return x
    kept = uniform_like(x, rng=rng) >= p
    return x * (kept.astype(x.dtype) * (1 / (1 - p) if p < 1 else 0.0))


class Dropout(Module):
    """In training, sets each element to 0 with probability p, and divides the rest by 1 − p."""

    def __init__(self, p: float = 0.5, inplace: bool = False, *, rng: Rng = None) -> None:
        self.p = fraction("p", p)
        self.rng = generator(rng)

    def forward(self, x: Any) -> Any:
        """Take any shape. After ``eval()``, return the input."""
        x = floats(x)
        return dropped(x, self.p, self.rng) if self.training else x

    def extra_repr(self) -> str:
        return f"p={self.p}"


class Flatten(Module):
    """Joins the axes from ``start_dim`` to ``end_dim`` into one.

    The default keeps the first axis, as the batch. ``Flatten(-3)`` takes one image or a batch.
    """

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = axis("start_dim", start_dim), axis("end_dim", end_dim)

    def forward(self, x: Any) -> Any:
        """Return the same elements with fewer axes."""
        x, first, last = as_tensor(x), self.start_dim, self.end_dim
        shape, rank = x.shape, x.ndim
        if not (-rank <= first < rank and -rank <= last < rank and first % rank <= last % rank):
            raise ShapeError(f"{self!r} cannot join those axes of shape {shape}.")
        end = last % rank + 1
        return x.reshape((*shape[:first], math.prod(shape[first:end]), *shape[end:]))

    def extra_repr(self) -> str:
        return f"start_dim={self.start_dim}, end_dim={self.end_dim}"
