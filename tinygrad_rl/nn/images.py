"""Layers for images, of shape (channels, height, width) or (batch, channels, height, width)."""

import functools
import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_rl.arguments import Pair, Rng, flag, pair, weight_dtype, whole
from tinygrad_rl.core import Parameter, Tensor
from tinygrad_rl.errors import ArgumentError, ShapeError
from tinygrad_rl.nn.init import Init, initialise
from tinygrad_rl.nn.layer import Layer, floats
from tinygrad_rl.nn.module import Module
from tinygrad_rl.ops.indexing import gather

#: Up to this many elements, looking each up is quicker than a slice for each place in the window.
_LOOKED_UP = 8192

_Two = tuple[int, int]


def _stacked_taps(x: Any, kernel_size: _Two, stride: _Two, dilation: _Two, axis: int) -> Any:
    """Stack, for each place in the window, the image that it sees as the window moves."""
    cuts = [
        [slice(place * gap, n - (size - 1 - place) * gap, step) for place in range(size)]
        for n, size, step, gap in zip(x.shape[-2:], kernel_size, stride, dilation, strict=True)
    ]
    return np.stack([x[..., rows, columns] for rows, columns in itertools.product(*cuts)], axis)


@functools.lru_cache(maxsize=64)
def _tap_positions(shape: tuple[int, ...], *window: Any) -> Any:
    """Return where in the flattened images each element of their stacked taps comes from."""
    return _stacked_taps(np.arange(math.prod(shape)).reshape(shape), *window)


class _Sliding(Module):
    """A module that looks at an image through a window, which it moves in strides."""

    def _set_window(
        self, kernel_size: Pair, stride: Pair, padding: Pair | str, dilation: Pair = 1
    ) -> None:
        self.kernel_size, self.stride = pair("kernel_size", kernel_size), pair("stride", stride)
        self.dilation = pair("dilation", dilation)
        self._span = [d * (k - 1) + 1 for k, d in zip(self.kernel_size, self.dilation, strict=True)]
        self.padding = padding if isinstance(padding, str) else pair("padding", padding, 0)
        if not isinstance(self.padding, str):
            self._margins = [(n, n) for n in self.padding]
        elif padding == "valid":
            self._margins = [(0, 0), (0, 0)]
        elif padding == "same" and self.stride == (1, 1):
            self._margins = [((n - 1) // 2, n // 2) for n in self._span]
        else:
            raise ArgumentError(
                f'padding must be a number, a pair, "valid", or "same" with stride 1, and got '
                f"{padding!r} with stride {stride}."
            )

    def _title(self) -> str:
        return repr(self)

    def _taps(self, x: Any, axis: int, fill: float = 0.0) -> Any:
        """Pad the images, and return their taps, stacked on a new axis."""
        if x.ndim not in (3, 4):
            raise ShapeError(
                f"{self._title()} takes shape (channels, height, width), or a batch of those, and "
                f"got shape {x.shape}. For one channel, use x[..., None, :, :]."
            )
        given = x.shape
        if any(map(any, self._margins)):
            x = np.pad(x, [(0, 0)] * (x.ndim - 2) + self._margins, constant_values=fill)
        if any(n < span for n, span in zip(x.shape[-2:], self._span, strict=True)):
            raise ShapeError(
                f"{self._title()} needs an image of at least {self._span[0]}×{self._span[1]} with "
                f"its padding, and got shape {given}."
            )
        window = (self.kernel_size, self.stride, self.dilation, axis)
        taps = math.prod(self.kernel_size) / math.prod(self.stride)
        if type(x.data) is np.ndarray and x.size * max(taps, 1) <= _LOOKED_UP:
            return gather(x.reshape((x.size,)), index=(_tap_positions(x.shape, *window),))
        return _stacked_taps(x, *window)

    def extra_repr(self) -> str:
        shown = f"kernel_size={self.kernel_size}, stride={self.stride}"
        if self.padding != (0, 0):
            shown += f", padding={self.padding!r}"
        return shown if self.dilation == (1, 1) else f"{shown}, dilation={self.dilation}"


class Conv2d(Layer, _Sliding):
    """z[o, h, w] = Σ weight[o, c, i, j] · x[c, h + i, w + j] + bias[o], as one matrix product.

    >>> Conv2d(3, 8, kernel_size=3, padding="same")(np.zeros((3, 30, 32))).shape
    (8, 30, 32)
    """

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
        if x.ndim >= 3 and x.shape[-3] != self.in_channels:
            raise ShapeError(
                f"{self._title()} takes {self.in_channels} channels, and got {x.shape[-3]}, in "
                f"shape {x.shape}. The last three axes must be (channels, height, width)."
            )
        patches = self._taps(x, axis=-3)
        *batch, _, _, height, width = patches.shape
        groups = (self.groups,) if self.groups > 1 else ()
        depth = self.weight.size // self.out_channels
        columns = patches.reshape((*batch, *groups, depth, height * width))
        products = self.weight.reshape((*groups, -1, depth)) @ columns
        z: Tensor = products.reshape((*batch, self.out_channels, height, width))
        if self.bias is not None:
            z = z + self.bias.reshape((-1, 1, 1))
        z.name = self._sum_name
        return z

    def extra_repr(self) -> str:
        groups = f", groups={self.groups}" * (self.groups > 1)
        bias = ", bias=False" * (self.bias is None)
        return f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}{groups}{bias}"


class _Pool(_Sliding):
    def __init__(self, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0) -> None:
        self._set_window(kernel_size, kernel_size if stride is None else stride, padding)
        if any(2 * max(m) > k for m, k in zip(self._margins, self.kernel_size, strict=True)):
            raise ArgumentError(
                f"padding must be at most half of kernel_size={kernel_size}, and got {padding}."
            )


class MaxPool2d(_Pool):
    """The largest value in each window. Ties share the gradient."""

    def forward(self, x: Any) -> Any:
        """Take one image or a batch."""
        return self._taps(floats(x), axis=0, fill=-np.inf).max(0)


class AvgPool2d(_Pool):
    """The mean of each window. Padding counts as zeros."""

    def forward(self, x: Any) -> Any:
        """Take one image or a batch."""
        return self._taps(floats(x), axis=0).mean(0)
