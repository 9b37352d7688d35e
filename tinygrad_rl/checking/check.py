"""Compare backpropagation with finite differences."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tinygrad_rl.core import Tensor, apply, as_tensor, backpropagate, intercept
from tinygrad_rl.core.functional import vjp
from tinygrad_rl.errors import GradientError


def check_grad(
    f: Callable[..., Any],
    *arrays: Any,
    wrt: Iterable[Tensor] = (),
    order: int = 1,
    hold_detached: bool = False,
) -> str:
    """Check the gradient of f by its arguments and by the tensors ``wrt``."""
    variables = [Tensor(x, True, dtype=np.float64) for x in arrays] + list(wrt)
    originals = [x._data for x in variables]
    held: dict[int, Tensor] = {}
    rng = np.random.default_rng(0)

    def run() -> Tensor:
        count = 0

        def handler(op: Any, operands: Any, params: Any) -> Tensor:
            nonlocal count
            if op.kind == "random" or (
                op.name == "stop_gradient" and (hold_detached or params["reason"] == "TD target")
            ):
                count += 1
                return held.setdefault(count, apply(op, operands, params))
            return apply(op, operands, params)

        with intercept(handler):
            return as_tensor(f(*variables[: len(arrays)]))

    try:
        for x in variables:
            x._data = x._data.astype(np.float64)
        root = run()
        seed = rng.uniform(0.5, 1.5, root.shape)
        grads = backpropagate(root, seed)
        for x in variables:
            start = x._data
            for _ in range(3):
                direction = rng.normal(size=x.shape)
                ends = []
                for step in (1e-6, -1e-6):
                    x._data = start + step * direction
                    ends.append(np.sum(run()._data * seed))
                x._data = start
                expected, actual = (ends[0] - ends[1]) / 2e-6, np.sum(grads.get(x, 0) * direction)
                if not np.isclose(actual, expected, rtol=1e-4, atol=1e-6):
                    raise GradientError(f"Finite differences give {expected}, backprop {actual}.")
    finally:
        for x, original in zip(variables, originals, strict=True):
            x._data = original
    if order == 2 and arrays:

        def slopes(*xs: Any) -> Any:
            return np.concatenate([np.ravel(g) for g in vjp(f, *xs)[1](seed)])

        check_grad(slopes, *arrays, hold_detached=hold_detached)
    return "Gradient check passed."
