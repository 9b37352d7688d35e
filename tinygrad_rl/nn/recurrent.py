"""Recurrent layers. Their cells are in ``ops/recurrence.py``."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_rl.arguments import Rng, flag, fraction, generator, weight_dtype, whole
from tinygrad_rl.core import Parameter, Tensor
from tinygrad_rl.core.expansion import is_plain, run_compound
from tinygrad_rl.errors import ArgumentError, ShapeError
from tinygrad_rl.nn.init import uniform_
from tinygrad_rl.nn.layer import Layer
from tinygrad_rl.nn.layers import dropped
from tinygrad_rl.ops.operands import value_of
from tinygrad_rl.ops.recurrence import CELLS, recurrence, stepper
from tinygrad_rl.transforms.scan import scan

_State = tuple[Any, ...]


def _is_finite(x: Tensor) -> bool:
    return bool(np.count_nonzero(np.isfinite(value_of(x))) == x.size)


class _Recurrent(Layer):
    """The Parameters have PyTorch's names and shapes: each gate's rows in turn."""

    _letters = ()
    _cell: ClassVar[str]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: DTypeLike = np.float32,
        rng: Rng = None,
    ) -> None:
        self.input_size = whole("input_size", input_size)
        self.hidden_size = size = whole("hidden_size", hidden_size)
        self.num_layers, self.bias = whole("num_layers", num_layers), flag("bias", bias)
        self.batch_first = flag("batch_first", batch_first)
        self.bidirectional = flag("bidirectional", bidirectional)
        self.dropout, self.rng = fraction("dropout", dropout), generator(rng)
        self.dtype = weight_dtype(dtype)
        for layer in range(num_layers):
            width = size * (1 + bidirectional) if layer else input_size
            columns = {"weight_ih": [width], "weight_hh": [size]}
            columns |= {"bias_ih": [], "bias_hh": []} if bias else {}
            for suffix in self._suffixes(layer):
                for name, rest in columns.items():
                    p = Parameter(np.zeros((CELLS[self._cell].gates * size, *rest), dtype))
                    setattr(
                        self, name + suffix, uniform_(p, -(size**-0.5), size**-0.5, rng=self.rng)
                    )

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def forward(self, x: Any, hx: Any = None) -> tuple[Tensor, Any]:
        """Return the last layer's h at every step, and the final state of every layer.

        x has shape (steps, batch, inputs), or (batch, steps, inputs) with ``batch_first``, or
        (steps, inputs). A state has shape (layers · directions, batch, hidden), and starts at 0.
        """
        y: Any = self._input(x, self)
        swapped, batched = self.batch_first and y.ndim == 3, y.ndim == 3
        if y.ndim not in (2, 3) or y.shape[-1] != self.input_size or not y.shape[int(swapped)]:
            axes = "batch, steps" if self.batch_first else "steps, batch"
            raise ShapeError(
                f"{self._title()} takes shape ({axes}, {self.input_size}) or (steps, "
                f"{self.input_size}), with one step or more, and got shape {y.shape}."
            )
        y = y.swapaxes(0, 1) if swapped else y
        starts, finals = self._starts(hx, y), []
        y = y if batched else y[:, None]
        for layer in range(self.num_layers):
            if layer and self.training:
                y = dropped(y, self.dropout, self.rng)
            runs = [self._run(y, next(starts), suffix) for suffix in self._suffixes(layer)]
            finals += [final for final, _ in runs]
            y = np.concatenate([hs for _, hs in runs], -1) if self.bidirectional else runs[0][1]
        join = np.stack if batched else np.concatenate
        state = tuple(join(parts) for parts in zip(*finals, strict=True))
        y = y.swapaxes(0, 1) if swapped else y if batched else y[:, 0]
        return y.named(self._output_name), state if len(state) > 1 else state[0]

    def _starts(self, hx: Any, x: Tensor) -> Iterator[_State]:
        """Return the first state of each layer and direction, with a batch axis."""
        count, names = self.num_layers * (1 + self.bidirectional), CELLS[self._cell].state_names
        shape = (count, *x.shape[1:-1], self.hidden_size)
        dtype = np.result_type(x.dtype, self.weight_hh_l0.dtype)  # type: ignore[attr-defined]
        each = (math.prod(shape[1:-1]), self.hidden_size)
        if hx is None:
            zeros = np.zeros(each, dtype)
            return itertools.repeat(tuple([Tensor(zeros, name=f"{name}_0") for name in names]))
        given = hx if len(names) > 1 else [hx]
        if not isinstance(given, (tuple, list)) or len(given) != len(names):
            raise ArgumentError(
                f"{self._title()} takes its state as a pair (h, c), and got a {type(hx).__name__}."
            )
        parts = [Tensor(part, dtype=dtype) for part in given]
        for name, part in zip(names, parts, strict=True):
            if part.shape != shape:
                raise ShapeError(
                    f"{self._title()} needs {name} of shape {shape}, with the layers and "
                    f"directions on the first axis, and got shape {part.shape}."
                )
        return (
            tuple(part[k] if x.ndim == 3 else part[k : k + 1] for part in parts)
            for k in range(count)
        )

    def _run(self, x: Any, start: _State, suffix: str) -> tuple[_State, Any]:
        """Run one layer in one direction. Return its last state, and h at every step."""
        names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")[: 4 if self.bias else 2]
        weights, reverse = [getattr(self, n + suffix) for n in names], suffix.endswith("reverse")
        # A gate can hide an inf. Only the single operations then tell what reaches the result.
        given = (x, *start, *weights)
        if is_plain(given) and all(map(_is_finite, given)):
            inputs, steps = (x[::-1] if reverse else x, *given[1:]), len(x)
            y = run_compound(recurrence, inputs, cell=self._cell)[0]
            final = tuple([y[k] for k in range(steps - 1, len(y))])
            hs = y if len(y) == steps else y[:steps]
            return final, hs[::-1] if reverse else hs
        advance, from_x = stepper(CELLS[self._cell], x, *weights)

        def step(state: _State, from_x: Any) -> tuple[_State, Any]:
            state = advance(state, from_x)[0]
            return state, state[0]

        return scan(step, start, from_x, reverse=reverse)

    def _shown(self) -> Iterator[tuple[str, Any]]:
        return iter(())

    def extra_repr(self) -> str:
        usual = {"num_layers": 1, "bias": 1, "batch_first": 0, "dropout": 0, "bidirectional": 0}
        changed = [f", {x}={getattr(self, x)}" for x in usual if getattr(self, x) != usual[x]]
        return f"{self.input_size}, {self.hidden_size}{''.join(changed)}"


class LSTM(_Recurrent):
    """c ← σ(f) · c + σ(i) · tanh(g) and h ← σ(o) · tanh(c), where i, f, g, o = W x + U h + b.

    >>> output, (h, c) = LSTM(3, 8)(np.zeros((20, 5, 3)))
    >>> output.shape, h.shape
    ((20, 5, 8), (1, 5, 8))
    """

    _cell = "lstm"


class GRU(_Recurrent):
    """h ← (1 − z) · n + z · h, where r, z = σ(W x + U h + b) and n = tanh(W x + r · U h)."""

    _cell = "gru"
