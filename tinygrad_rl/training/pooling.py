"""How the loss of a whole set follows from its batches. The loss is tried on a sample to see.

Call these with the model in evaluation mode.
"""

from typing import Any, Literal, TypeAlias

import numpy as np

from tinygrad_rl import trees
from tinygrad_rl.core import Tensor, as_tensor, enable_grad
from tinygrad_rl.core.graph import nodes_of
from tinygrad_rl.training.examples import Examples
from tinygrad_rl.training.inference import Measure, Model, one_number

#: Add up the batches' losses, average them, or keep the predictions and take their loss.
Pooling: TypeAlias = Literal["sum", "mean", "predictions"]

#: A prime, so that two parts never hold the classes in the same proportions.
_SAMPLE_SIZE = 61
_TOLERANCE = 1e-5


def is_separable(model: Model, loss: Measure, data: Examples) -> bool:
    """Tell whether predictions can be made in batches and joined, and their loss taken later.

    They cannot if an output has no row for each example, or if the loss reads what the model's
    latest call has left behind, such as the KL term of an autoencoder.
    """
    rows = np.linspace(0, len(data) - 1, 13, dtype=int)
    prediction = model(data.x[rows])
    at_once = one_number("loss", loss(prediction, data.y[rows]))
    model(data.x[0 * rows])
    later = one_number("loss", loss(prediction, data.y[rows]))
    lengths = {getattr(leaf, "shape", ())[:1] for leaf in trees.flatten(prediction)}
    return lengths == {rows.shape} and np.array_equal(at_once, later, equal_nan=True)


def mixes_examples(model: Model, data: Examples) -> bool:
    """Tell whether a prediction depends on the rest of its batch, as with batch statistics."""
    rows = np.linspace(0, len(data) - 1, 13, dtype=int)

    def first_prediction(rows: np.ndarray) -> list[Any]:
        return [as_tensor(leaf).data[0] for leaf in trees.flatten(model(data.x[rows]))]

    first, again, alone = map(first_prediction, (rows, rows, 0 * rows))
    is_repeatable = all(map(np.array_equal, first, again))  # noise would look like mixing
    return is_repeatable and not all(map(np.allclose, first, alone))


def pooling_of(model: Model, loss: Measure, data: Examples) -> Pooling:
    """Return the cheapest way that gives the loss of a whole epoch.

    Class weights and ignored labels make a loss neither the sum nor the mean of its parts' losses.
    """

    def loss_of(rows: np.ndarray) -> float:
        return one_number("loss", loss(model(data.x[rows]), data.y[rows]))

    rows = _sample(data)
    whole = loss_of(rows)
    cuts = np.array([3, 20])
    left, right = np.array([(loss_of(rows[:cut]), loss_of(rows[cut:])) for cut in cuts]).T
    sum_error = abs(left + right - whole).max()
    mean_error = abs((left * cuts + right * (len(rows) - cuts)) / len(rows) - whole).max()
    closest: Pooling = "sum" if sum_error < mean_error else "mean"
    # Parts with equal losses, as from weights of 0, fit every kind of mean, and so show nothing.
    is_telling = abs(left - right).max() > 0.02 * abs(whole)
    if is_telling and min(sum_error, mean_error) <= _TOLERANCE * abs(whole):
        return closest
    if is_separable(model, loss, data) and not _is_pairwise(model, loss, data.pick(rows)):
        return "predictions"
    return closest


def _sample(data: Examples) -> np.ndarray:
    """Return the numbers of some examples, which show rare targets as well as common ones."""
    targets = data.y.reshape(len(data), -1)
    keys = np.einsum("ij,j", targets, np.arange(1.0, targets.shape[1] + 1))
    distinct = np.unique(keys, return_index=True)[1]
    varied = distinct[np.linspace(0, len(distinct) - 1, _SAMPLE_SIZE // 2, dtype=int)]
    spread = np.linspace(0, len(data) - 1, _SAMPLE_SIZE - len(varied), dtype=int)
    return np.random.default_rng(0).permutation(np.concatenate([varied, spread]))


def _is_pairwise(model: Model, loss: Measure, sample: Examples) -> bool:
    """Tell whether a loss compares all pairs of examples. A whole epoch's would fill memory."""
    prediction = trees.map_leaves(
        lambda leaf: Tensor(leaf, requires_grad=leaf.dtype.kind == "f"), model(sample.x)
    )
    with enable_grad():
        value = loss(prediction, sample.y)
    nodes = nodes_of(value) if isinstance(value, Tensor) else []
    return any(node.shape.count(len(sample)) > 1 for node in nodes)
