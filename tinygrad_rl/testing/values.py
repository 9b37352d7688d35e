"""Strategies for shapes, arrays and tensors. All shrink towards few axes and round numbers."""

import math
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.typing import DTypeLike, NDArray

from tinygrad_rl.core import Tensor
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.ops.shapes import Shape, as_shape

#: Where elements come from: the bounds (low, high), or a strategy for one number.
Domain: TypeAlias = tuple[float, float] | st.SearchStrategy[float]
ShapeLike: TypeAlias = int | Shape | st.SearchStrategy[Shape]

DOMAIN = (-10.0, 10.0)
#: How far an infinite bound reaches.
_FAR = 1e3


def is_bounds(domain: Any) -> bool:
    """Tell whether a domain is a pair of numbers."""
    pair = isinstance(domain, (tuple, list)) and len(domain) == 2
    return pair and all(isinstance(bound, Real) for bound in domain)


def finite_bounds(domain: tuple[float, float]) -> tuple[float, float]:
    """Return the bounds of a domain, with an infinite one brought within reach."""
    if not is_bounds(domain) or not domain[0] < domain[1]:
        raise ArgumentError(
            f"A domain is (low, high) with low < high, or a strategy, and got {domain!r}."
        )
    low, high = map(float, domain)
    if math.isinf(low):
        low = min(high, 0) - _FAR
    if math.isinf(high):
        high = max(low, 0) + _FAR
    return low, high


def _elements(domain: Domain) -> st.SearchStrategy[float]:
    if isinstance(domain, st.SearchStrategy):
        return domain
    low, high = finite_bounds(domain)
    # Hypothesis favours numbers like 1e-300, at which x * x underflows in most correct rules.
    tiny = 1e-6 * min(high - low, 1) if low <= 0 <= high else 0
    return st.floats(low, high).map(lambda x: x if abs(x) >= tiny else 0.0)


def shapes(
    *, min_dims: int = 0, max_dims: int = 3, min_side: int = 1, max_side: int = 3
) -> st.SearchStrategy[Shape]:
    """Draw a small shape. ``min_side=0`` includes empty arrays."""
    return hnp.array_shapes(
        min_dims=min_dims, max_dims=max_dims, min_side=min_side, max_side=max_side
    )


def broadcastable_shapes(
    count: int = 2, *, max_dims: int = 3, min_side: int = 1, max_side: int = 3
) -> st.SearchStrategy[tuple[Shape, ...]]:
    """Draw a tuple of shapes that broadcast together."""
    together = hnp.mutually_broadcastable_shapes(
        num_shapes=count, max_dims=max_dims, min_side=min_side, max_side=max_side
    )
    return together.map(lambda drawn: drawn.input_shapes)


def arrays(
    shape: ShapeLike | None = None, *, domain: Domain = DOMAIN, dtype: DTypeLike = np.float64
) -> st.SearchStrategy[NDArray[Any]]:
    """Draw a NumPy array. Zeros, ties and the bounds themselves come up often."""
    if not isinstance(shape, st.SearchStrategy):
        shape = shapes() if shape is None else st.just(as_shape(shape))
    elements = _elements(domain)

    def filled(drawn: Shape) -> st.SearchStrategy[NDArray[Any]]:
        # By default, most elements would share one value. Keep that for large arrays.
        fill = st.nothing() if math.prod(drawn) <= 64 else None
        return hnp.arrays(np.float64, drawn, elements=elements, fill=fill)

    return shape.flatmap(filled).map(lambda array: array.astype(dtype))


def tensors(
    shape: ShapeLike | None = None,
    *,
    domain: Domain = DOMAIN,
    dtype: DTypeLike = np.float64,
    requires_grad: bool = True,
) -> st.SearchStrategy[Tensor]:
    """Draw a leaf Tensor, with the values of ``arrays``."""
    return arrays(shape, domain=domain, dtype=dtype).map(lambda x: Tensor(x, requires_grad))
