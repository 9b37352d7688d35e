"""Attention: each query takes a mean of the values, weighted by how well their keys match it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_rl.arguments import Rng, finite, flag, fraction, generator, weight_dtype, whole
from tinygrad_rl.core import Parameter, Tensor
from tinygrad_rl.core.notes.names import LayerName
from tinygrad_rl.errors import ArgumentError, DTypeError, ShapeError
from tinygrad_rl.nn.init import glorot_uniform_
from tinygrad_rl.nn.layer import Layer, floats
from tinygrad_rl.nn.layers import dropped
from tinygrad_rl.nn.linear import Linear
from tinygrad_rl.ops.activations import softmax
from tinygrad_rl.ops.operands import as_operand


def _masked(scores: Any, mask: Any, hides: bool) -> Any:
    """Add a mask of floats. One of flags sets a score to −inf where it equals ``hides``."""
    if mask.dtype.kind == "f":
        return scores + mask.astype(scores.dtype, copy=False)
    if mask.dtype.kind != "b":
        raise DTypeError(
            f"A mask holds flags, where True {'hides' if hides else 'shows'} a key, or floats that "
            f"are added to the scores, and got {mask.dtype}. Compare it, as in mask == 0."
        )
    return np.where(mask, -np.inf, scores) if hides else np.where(mask, scores, -np.inf)


def _scores(query: Any, key: Any, is_causal: bool, scale: float | None = None) -> Any:
    scale = query.shape[-1] ** -0.5 if scale is None else finite("scale", scale)
    scores = (query * scale) @ key.mT
    if flag("is_causal", is_causal):
        return _masked(scores, np.tri(*scores.shape[-2:], dtype=bool), hides=False)
    return scores


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    rng: Rng = None,
) -> Any:
    """Return softmax(query @ keyᵀ / √width) @ value. Here True in a mask shows a key."""
    scores = _scores(floats(query), floats(key), is_causal, scale)
    if attn_mask is not None:
        scores = _masked(scores, as_operand(attn_mask), hides=False)
    weights = softmax(scores)
    if fraction("dropout_p", dropout_p):
        weights = dropped(weights, dropout_p, generator(rng))
    return weights @ floats(value)


class MultiheadAttention(Layer):
    """softmax(Q Kᵀ / √width) V in each head, where Q, K and V are linear maps of the inputs.

    >>> x = np.zeros((5, 7, 8))
    >>> output, weights = MultiheadAttention(8, 2, batch_first=True)(x, x, x, is_causal=True)
    >>> output.shape, weights[0, 1].data
    ((5, 7, 8), array([0.5, 0.5, 0. , 0. , 0. , 0. , 0. ], dtype=float32))
    """

    _letters = ()

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        dtype: DTypeLike = np.float32,
        rng: Rng = None,
    ) -> None:
        self.embed_dim = size = whole("embed_dim", embed_dim)
        self.num_heads = whole("num_heads", num_heads)
        if size % num_heads:
            raise ArgumentError(f"num_heads={num_heads} must divide embed_dim={embed_dim}.")
        self.kdim = size if kdim is None else whole("kdim", kdim)
        self.vdim = size if vdim is None else whole("vdim", vdim)
        self.dropout, self.rng = fraction("dropout", dropout), generator(rng)
        self.batch_first, self.dtype = flag("batch_first", batch_first), weight_dtype(dtype)

        def weight(*shape: int) -> Parameter:
            return glorot_uniform_(Parameter(np.zeros(shape, dtype)), rng=self.rng)

        # These have PyTorch's names and shapes: the rows for Q, K and V in turn.
        self.in_proj_weight = weight(3 * size, size) if self.kdim == self.vdim == size else None
        if self.in_proj_weight is None:
            self.q_proj_weight = weight(size, size)
            self.k_proj_weight = weight(size, self.kdim)
            self.v_proj_weight = weight(size, self.vdim)
        self.in_proj_bias = Parameter(np.zeros(3 * size, dtype)) if flag("bias", bias) else None
        self.out_proj = Linear(size, size, bias, dtype=dtype, rng=self.rng)

    def forward(
        self,
        query: Any,
        key: Any,
        value: Any,
        key_padding_mask: Any = None,
        need_weights: bool = True,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Any]:
        """Return the output, and the weight that each query gave each key.

        An input has shape (tokens, batch, width), or (batch, tokens, width) with ``batch_first``,
        or (tokens, width). True in a mask hides a key, and ``is_causal`` hides all later ones.
        """
        first = self._input(query, self)
        inputs = [first, *(first if x is query else self._floats(x) for x in (key, value))]
        swapped = first.ndim == 3 and not self.batch_first
        self._check_shapes([x.shape for x in inputs], swapped)
        q, k, v = (self._heads(x, position, swapped) for position, x in enumerate(inputs))

        scores = _scores(q, k, is_causal)
        *batch, heads, queries, keys = scores.shape
        if attn_mask is not None:
            each_head = (heads * (batch[0] if batch else 1), queries, keys)
            mask = self._mask("attn_mask", attn_mask, (queries, keys), each_head)
            scores = _masked(scores, mask if mask.ndim == 2 else mask.reshape(scores.shape), True)
        if key_padding_mask is not None:
            mask = self._mask("key_padding_mask", key_padding_mask, (*batch, keys))
            scores = _masked(scores, mask[..., None, None, :], True)
        weights = softmax(scores)
        if self.training:
            weights = dropped(weights, self.dropout, self.rng)

        means = np.moveaxis(weights @ v, -2, 0 if swapped else -3)
        joined = means.reshape(first.shape)
        joined.name = LayerName("a", self._sum_name.layer, self._sum_name.scope)
        output = self.out_proj(joined)
        output.name = self._sum_name
        if not need_weights:
            return output, None
        return output, weights.mean(-3) if average_attn_weights else weights

    def _floats(self, x: Any) -> Tensor:
        return floats(x) if isinstance(x, Tensor) else Tensor(x, dtype=self.dtype)

    def _heads(self, x: Any, position: int, swapped: bool) -> Any:
        """Return Q, K or V, in shape (batch, heads, tokens, width of a head)."""
        rows = slice(position * self.embed_dim, (position + 1) * self.embed_dim)
        if self.in_proj_weight is None:
            z = x @ getattr(self, f"{'qkv'[position]}_proj_weight").T
        else:
            z = x @ self.in_proj_weight[rows].T
        if self.in_proj_bias is not None:
            z = z + self.in_proj_bias[rows]
        z = z.reshape((*x.shape[:-1], self.num_heads, self.embed_dim // self.num_heads))
        return np.moveaxis(z, 0 if swapped else -3, -2)

    def _check_shapes(self, shapes: list[tuple[int, ...]], swapped: bool) -> None:
        (q, k, v), widths = shapes, (self.embed_dim, self.kdim, self.vdim)
        fits = len(q) in (2, 3) and len(q) == len(k) == len(v) and k[:-1] == v[:-1]
        fits = fits and (q[-1], k[-1], v[-1]) == widths
        if not fits or (len(q) == 3 and q[int(swapped)] != k[int(swapped)]):
            axes = "batch, tokens" if self.batch_first else "tokens, batch"
            raise ShapeError(
                f"{self._title()} takes a query, a key and a value of shape ({axes}, width) or "
                f"(tokens, width), with widths {widths} and a value for each key, and got shapes "
                f"{q}, {k} and {v}."
            )

    def _mask(self, name: str, given: Any, *shapes: tuple[int, ...]) -> Any:
        if (mask := as_operand(given)).shape not in shapes:
            raise ShapeError(
                f"{self._title()} needs {name} of shape {' or '.join(map(str, shapes))}, and got "
                f"shape {mask.shape}."
            )
        return mask

    def _shown(self) -> Iterator[tuple[str, Any]]:
        return iter(())

    def extra_repr(self) -> str:
        return f"{self.embed_dim}, {self.num_heads}" + ", batch_first=True" * self.batch_first
