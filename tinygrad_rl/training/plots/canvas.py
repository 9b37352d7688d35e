"""What all plots share. matplotlib is imported only when something is drawn."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_rl.core import Tensor, no_grad

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: Beyond this, colours repeat and a legend tells nothing apart.
MOST_LEGEND_ENTRIES = 10


def numbers(values: Any) -> NDArray[np.float64]:
    """Return Tensors, arrays or lists of them as one plain array."""
    with no_grad():
        return np.asarray(Tensor(values).data, np.float64)


def axes(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    """Return the Axes to draw on, labelled."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(7, 4.2), layout="constrained")[1]
    ax.set_xlabel(xlabel, parse_math=False)
    ax.set_ylabel(ylabel, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def legend(ax: Axes, entries: Sequence[tuple[Any, object]]) -> None:
    """Explain (artist, label) pairs beside the plot, where they hide no data.

    Labels are shown letter for letter. matplotlib would parse "$" and drop "_name".
    """
    if entries:
        handles = [handle for handle, _ in entries]
        box = ax.legend(
            handles, [" "] * len(handles), loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False
        )
        for text, (_, label) in zip(box.get_texts(), entries, strict=True):
            text.set(text=str(label), parse_math=False)


def padded(values: NDArray[np.float64], share: float) -> tuple[float, float]:
    """Return limits that hold the finite values, with a share of their range to spare."""
    finite = values[np.isfinite(values)]
    margin = share * np.ptp(finite) or 1.0
    return float(finite.min() - margin), float(finite.max() + margin)
