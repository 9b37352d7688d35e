"""How large a value the rewards allow: no return exceeds max |r| / (1 − γ).

The targets of ``rl`` are given r and γ. Where a target y is written by hand, in Tensors or in
NumPy, they are read from its numbers: examples with equal rewards lie on a line y = r + γ max Q'.
"""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from tinygrad_rl.core import Tensor, as_tensor
from tinygrad_rl.core.graph import sources_of
from tinygrad_rl.diagnosis.anatomy import op_name
from tinygrad_rl.diagnosis.mixing import commonest
from tinygrad_rl.operation import Value
from tinygrad_rl.watching.steps import SampledStep

#: A line is looked for among at most so many examples of a batch that has at least so many.
_MOST_POINTS, _SMALLEST_BATCH = 32, 8


class TargetSizes(NamedTuple):
    """The largest reward in a batch of targets, their discount, and the largest of them."""

    reward: float
    discount: float
    value: float


def targets_in(step: SampledStep, networks: Collection[Any]) -> Iterator[TargetSizes]:
    """Yield what a step shows of its TD targets, if it has any."""
    if given := [x for x in _operands(step) if hasattr(x, "backup")]:
        for x in given:
            yield TargetSizes(_largest(x.backup.reward), _largest(x.backup.discount), _largest(x))
        return
    for following, columns in _candidates(step, networks):
        for y in columns:
            discount = common_slope(following.max(1), y)
            if discount and (discount < 1 or _is_unscaled(step, networks)):
                # Double Q-learning may have taken another action, and at an end y is r itself.
                rewards = np.minimum(abs(y[:, None] - discount * following).min(1), abs(y))
                others = (_largest(x) for x in columns if x is not y)
                yield TargetSizes(max([_largest(rewards), *others]), discount, _largest(y))
                return


def middle_target(step: SampledStep, networks: Collection[Any]) -> tuple[float, float] | None:
    """Return the largest next value of a batch, and a target that different next states share.

    After a max with no axis, these pairs lie on one line from step to step.
    """
    for following, columns in _candidates(step, networks):
        for y in columns:
            if (computed := abs(y - y.round()) > 0).any():
                value, sharers = commonest(y[computed])
                spread = np.ptp(following.max(1)[computed][sharers])  # one state may round two ways
                if 4 * sharers.sum() > len(y) and spread > 1e-4 * _largest(following):
                    return float(following.max()), value
    return None


def _largest(values: Any) -> float:
    sizes = abs(np.asarray(as_tensor(values).data, float))
    return float(np.max(sizes, initial=0, where=np.isfinite(sizes)))


def _operands(step: SampledStep) -> list[Tensor]:
    return list({x: None for node in step.grads for x in sources_of(node)})


def _outputs(step: SampledStep, networks: Collection[Any]) -> list[Tensor]:
    return [
        result
        for function, _, _, result in step.calls
        if any(function is net for net in networks) and isinstance(result, Tensor)
    ]


def _is_unscaled(step: SampledStep, networks: Collection[Any]) -> bool:
    """Tell whether an error is taken of the outputs as they are. If not, a slope is no discount."""
    learned = [x.data for x in _outputs(step, networks) if x in step.grads]
    errors = [x for x in step.grads if op_name(x) in ("subtract", "huber_loss")]
    predictions = [x for error in errors for x in sources_of(error) if x.requires_grad]
    return any(np.isin(x.data, values).all() for x in predictions for values in learned)


def _candidates(
    step: SampledStep, networks: Collection[Any]
) -> Iterator[tuple[Value, list[Value]]]:
    """Yield each output that got no gradient, and the constants that may be targets made of it."""
    outputs = _outputs(step, networks)
    unlearned = [x for x in outputs if x not in step.grads and x.ndim and len(x) >= _SMALLEST_BATCH]
    for output in unlearned[-2:]:
        constants = [x for x in _operands(step) if not x.requires_grad and x.dtype.kind == "f"]
        yield (
            output.data.astype(float).reshape(len(output), -1),
            [x.data.astype(float).ravel() for x in constants if x.size == len(output)],
        )


def common_slope(x: Value, y: Value) -> float | None:
    """Return the slope of a line through many of the points, four at least. It is not 1."""
    x, kept = np.unique(x[:_MOST_POINTS], return_index=True)
    slopes = np.round((y[kept, None] - y[kept]) / (x[:, None] - x), 3)
    values, counts = np.unique(slopes[(slopes > 0.1) & (slopes != 1)], return_counts=True)
    enough = max(len(x) ** 2 // 8, 12)
    return float(values[counts.argmax()]) if counts.max(initial=0) >= enough else None
