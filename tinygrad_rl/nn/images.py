"""Layers for images, of shape (channels, height, width), and signals, of (channels, length)."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_rl.arguments import Pair, Rng, flag, pair, weight_dtype, whole
from tinygrad_rl.core import Parameter, Tensor
from tinygrad_rl.core.expansion import run_compound
from tinygrad_rl.errors import ArgumentError, ShapeError
from tinygrad_rl.nn.init import Init, initialise
from tinygrad_rl.nn.layer import Layer, floats
from tinygrad_rl.nn.module import Module
from tinygrad_rl.ops.compound import Compound
from tinygrad_rl.ops.convolution import convolution
from tinygrad_rl.ops.sliding import Window, max_pool, mean_pool

_Each = tuple[int, ...]


class _Sliding(Module):
    """A module that looks at an image through a window, which it moves in strides."""

    #: The axes along which the window moves.
    _axes: tuple[str, ...] = ("height", "width")

    @property
    def _layout(self) -> str:
        return f"(channels, {', '.join(self._axes)})"

    def _each(self, name: str, value: Any, least: int = 1) -> _Each:
        if len(self._axes) == 2:
            return pair(name, value, least)
        is_wrapped = isinstance(value, (tuple, list)) and len(value) == 1
        return (whole(name, value[0] if is_wrapped else value, least),)

    def _set_window(
        self, kernel_size: Pair, stride: Pair, padding: Pair | str, dilation: Pair = 1
    ) -> None:
        self.kernel_size = self._each("kernel_size", kernel_size)
        self.stride, self.dilation = self._each("stride", stride), self._each("dilation", dilation)
        self._span = list(Window(self.kernel_size, self.stride, self.dilation, ()).span)
        self.padding = padding if isinstance(padding, str) else self._each("padding", padding, 0)
        if not isinstance(self.padding, str):
            self._margins = [(n, n) for n in self.padding]
        elif padding == "valid":
            self._margins = [(0, 0)] * len(self._axes)
        elif padding == "same" and max(self.stride) == 1:
            self._margins = [((n - 1) // 2, n // 2) for n in self._span]
        else:
            raise ArgumentError(
                f'padding must be a number, one for each axis, "valid", or "same" with stride 1, '
                f"and got {padding!r} with stride {stride}."
            )

    def _title(self) -> str:
        return repr(self)

    def _window_for(self, x: Tensor) -> Window:
        """Return the window, unless the images have the wrong axes or are too small for it."""
        shape, rank = x.shape, len(self._axes)
        if len(shape) - rank not in (1, 2):
            raise ShapeError(
                f"{self._title()} takes shape {self._layout}, or a batch of those, and "
                f"got shape {shape}. For one channel, use x[..., None{', :' * rank}]."
            )
        for k, (before, after) in enumerate(self._margins):
            if before + shape[k - rank] + after < self._span[k]:
                raise ShapeError(
                    f"{self._title()} needs {'an image' if rank == 2 else 'a length'} of at least "
                    f"{'×'.join(map(str, self._span))} with its padding, and got shape {shape}."
                )
        return Window(self.kernel_size, self.stride, self.dilation, tuple(self._margins))

    def extra_repr(self) -> str:
        shown = f"kernel_size={self.kernel_size}, stride={self.stride}"
        if any(self.padding):
            shown += f", padding={self.padding!r}"
        return shown if max(self.dilation) == 1 else f"{shown}, dilation={self.dilation}"


class _Conv(Layer, _Sliding):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair | str = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        init: Init = "glorot",
        dtype: DTypeLike = np.float32,
        rng: Rng = None,
    ) -> None:
        self.in_channels = whole("in_channels", in_channels)
        self.out_channels = whole("out_channels", out_channels)
        self.groups = whole("groups", groups)
        if in_channels % groups or out_channels % groups:
            raise ArgumentError(
                f"groups={groups} must divide both in_channels={in_channels} and "
                f"out_channels={out_channels}."
            )
        self._set_window(kernel_size, stride, padding, dilation)
        shape, dtype = (out_channels, in_channels // groups, *self.kernel_size), weight_dtype(dtype)
        self.weight = Parameter(np.zeros(shape, dtype))
        self.bias = Parameter(np.zeros(out_channels, dtype)) if flag("bias", bias) else None
        initialise(init, self.weight, self.bias, rng)

    def forward(self, x: Any) -> Tensor:
        """Take one image or a batch."""
        x = self._input(x, self.weight)
        rank = len(self._axes)
        if x.ndim > rank and (channels := x.shape[-rank - 1]) != self.in_channels:
            raise ShapeError(
                f"{self._title()} takes {self.in_channels} channels, and got {channels}, in "
                f"shape {x.shape}. The last axes must be {self._layout}."
            )
        window, is_batch = self._window_for(x), x.ndim > rank + 1
        weights = (self.weight,) if self.bias is None else (self.weight, self.bias)
        batch = x if is_batch else x.reshape((1, *x.shape))
        z = run_compound(convolution, (batch, *weights), window=window)[0]
        z = z if is_batch else z.reshape(z.shape[1:])
        z.name = self._sum_name
        return z

    def extra_repr(self) -> str:
        groups = f", groups={self.groups}" * (self.groups > 1)
        bias = ", bias=False" * (self.bias is None)
        return f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}{groups}{bias}"


class Conv2d(_Conv):
    """z[o, h, w] = Σ weight[o, c, i, j] · x[c, h + i, w + j] + bias[o], as one matrix product.

    >>> Conv2d(3, 8, kernel_size=3, padding="same")(np.zeros((3, 30, 32))).shape
    (8, 30, 32)
    """


class Conv1d(_Conv):
    """z[o, t] = Σ weight[o, c, i] · x[c, t + i] + bias[o], on shape (channels, length)."""

    _axes = ("length",)


class _Pool(_Sliding):
    def __init__(self, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0) -> None:
        self._set_window(kernel_size, kernel_size if stride is None else stride, padding)
        if any(2 * max(m) > k for m, k in zip(self._margins, self.kernel_size, strict=True)):
            raise ArgumentError(
                f"padding must be at most half of kernel_size={kernel_size}, and got {padding}."
            )

    def _pooled(self, op: Compound, x: Tensor, fill: float) -> Tensor:
        window = self._window_for(x)
        if any(map(any, window.margins)):
            widths = [(0, 0)] * (x.ndim - len(self._axes)) + self._margins
            x = np.pad(x, widths, constant_values=fill)  # type: ignore[assignment]
        return run_compound(op, (x,), window=window)[0]


class MaxPool2d(_Pool):
    """The largest value in each window. Ties share the gradient."""

    def forward(self, x: Any) -> Any:
        """Take one image or a batch."""
        return self._pooled(max_pool, floats(x), -np.inf)


class AvgPool2d(_Pool):
    """The mean of each window. Padding counts as zeros."""

    def forward(self, x: Any) -> Any:
        """Take one image or a batch."""
        return self._pooled(mean_pool, floats(x), 0.0)


class MaxPool1d(MaxPool2d):
    """The largest value in each window of a signal. Ties share the gradient."""

    _axes = ("length",)


class AvgPool1d(AvgPool2d):
    """The mean of each window of a signal. Padding counts as zeros."""

    _axes = ("length",)
