"""Batch normalisation."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_rl.arguments import flag, fraction, positive, weight_dtype, whole
from tinygrad_rl.core import Parameter, Tensor
from tinygrad_rl.errors import ShapeError
from tinygrad_rl.nn.layer import Layer
from tinygrad_rl.nn.layers import normalized
from tinygrad_rl.ops.operands import value_of
from tinygrad_rl.ops.shapes import reshape
from tinygrad_rl.ops.shortcuts import total


class _BatchNorm(Layer):
    #: For each number of axes that an input may have, which of them holds the channels.
    _channel_axis: ClassVar[dict[int, int]]
    _layout: ClassVar[str]

    running_mean: Any = None
    running_var: Any = None
    num_batches_tracked: Any = None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        bias: bool = True,
        dtype: DTypeLike = np.float32,
    ) -> None:
        self.num_features = n = whole("num_features", num_features)
        self.eps, self.dtype = positive("eps", eps), weight_dtype(dtype)
        self.momentum = None if momentum is None else fraction("momentum", momentum)
        self.affine, bias = flag("affine", affine), flag("bias", bias)
        self.track_running_stats = flag("track_running_stats", track_running_stats)
        self.weight = Parameter(np.ones(n, dtype)) if affine else None
        self.bias = Parameter(np.zeros(n, dtype)) if affine and bias else None
        if track_running_stats:
            self.register_buffer("running_mean", np.zeros(n, dtype))
            self.register_buffer("running_var", np.ones(n, dtype))
            self.register_buffer("num_batches_tracked", np.int64(0))

    def forward(self, x: Any) -> Tensor:
        """Take a batch, or after ``eval()`` also one example."""
        x = self._input(x, self)
        axis = self._channel_axis.get(x.ndim)
        if axis is None or x.shape[axis] != self.num_features:
            raise ShapeError(
                f"{self._title()} takes shape {self._layout} with {self.num_features} channels, "
                f"and got shape {x.shape}."
            )

        shape = (-1, *[1] * (x.ndim - 1 - axis))

        def per_channel(values: Any) -> Any:
            return values if values is None or len(shape) == 1 else reshape(values, shape)

        if self.training or self.running_mean is None:
            z = self._by_batch(x, axis, per_channel(self.weight), per_channel(self.bias))
        else:
            scale = (self.running_var + self.eps) ** -0.5
            scale = scale if self.weight is None else scale * self.weight
            z = (x - per_channel(self.running_mean)) * per_channel(scale)
            z = z if self.bias is None else z + per_channel(self.bias)
        z.name = self._sum_name
        return z

    def _by_batch(self, x: Tensor, axis: int, w: Any, b: Any) -> Tensor:
        """Normalise by the batch's own statistics, and move the running ones towards them."""
        others, count = tuple(k for k in range(x.ndim) if k != axis), x.size // self.num_features
        if count < 2:
            raise ShapeError(
                f"{self._title()} needs two or more values for each channel to find a variance, "
                f"and got shape {x.shape}. Pass a larger batch, or call eval() on the network to "
                "use its running statistics."
            )
        z, variance = normalized(x, w, b, others, self.eps)
        if self.running_mean is not None and self.track_running_stats:
            seen = self.num_batches_tracked.data + 1
            share = 1 / seen if self.momentum is None else self.momentum
            values = value_of(x)
            is_half = x.dtype.itemsize == 2  # then the sum alone would overflow
            mean = values.mean(others) if is_half else total(values, others, False) / count
            unbiased = value_of(variance).reshape(-1) * (count / (count - 1))
            for running, new in ((self.running_mean, mean), (self.running_var, unbiased)):
                running.assign((1 - share) * running.data + share * new)
            self.num_batches_tracked.assign(seen)
        return z

    def _shown(self) -> Iterator[tuple[str, Any]]:
        return iter(())

    def extra_repr(self) -> str:
        off = [f", {x}=False" for x in ("affine", "track_running_stats") if not getattr(self, x)]
        return f"{self.num_features}, eps={self.eps}, momentum={self.momentum}{''.join(off)}"


class BatchNorm1d(_BatchNorm):
    """z = w · (x − mean) / √(variance + eps) + b, for each channel, over the batch.

    After ``eval()`` it uses the running mean and variance that training has left.

    >>> BatchNorm1d(1)([[1.0], [3.0]]).data.round(3)
    array([[-1.],
           [ 1.]], dtype=float32)
    """

    _channel_axis: ClassVar = {1: 0, 2: 1, 3: 1}
    _layout = "(batch, channels) or (batch, channels, length)"


class BatchNorm2d(_BatchNorm):
    """``BatchNorm1d`` for images: each channel is normalised over the batch and the pixels."""

    _channel_axis: ClassVar = {3: 0, 4: 1}
    _layout = "(batch, channels, height, width)"
