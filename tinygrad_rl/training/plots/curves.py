"""Values over the course of training."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_rl.arguments import whole
from tinygrad_rl.errors import ArgumentError, ShapeError
from tinygrad_rl.training.history import History
from tinygrad_rl.training.plots.canvas import MOST_LEGEND_ENTRIES, axes, legend, numbers
from tinygrad_rl.training.runs import Runs

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Array = NDArray[np.float64]


def learning_curves(
    curves: Any,
    x: Any = None,
    *,
    xlabel: str = "epoch",
    ylabel: str = "loss",
    smooth: int = 1,
    log: bool | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot a History, a sequence of values, a list of either, or a dict of those by label.

    A list, or a sweep's runs, is drawn as their mean in a band from lowest to highest.
    ``x`` gives the positions, once for all or arranged like ``curves``. ``smooth`` averages that
    many latest values. A loss that spans more than a factor of 100 gets a logarithmic axis.
    """
    smooth = whole("smooth", smooth)
    lines = []
    for label, value in curves.items() if isinstance(curves, Mapping) else [("", curves)]:
        positions = x[label] if isinstance(x, Mapping) else x
        for part, runs in _parts(value).items():
            name = ", ".join(filter(None, [str(label), part]))
            lines.append((name, *_on_one_axis([_smoothed(run, smooth) for run in runs], positions)))
    if not lines:
        raise ArgumentError("learning_curves got no curves.")

    ax = axes(ax, xlabel, ylabel)
    entries = []
    for name, steps, table in lines:
        (line,) = ax.plot(steps, table.mean(axis=0), marker="o" if len(steps) == 1 else None)
        if len(table) > 1:
            band = table.min(axis=0), table.max(axis=0)
            ax.fill_between(steps, *band, color=line.get_color(), alpha=0.2, linewidth=0)
            name = f"{name}\nmean and range\nof {len(table)} runs".lstrip()
        if name:
            entries.append((line, name))
    if log is None:
        values = np.concatenate([table.compressed() for *_, table in lines])
        log = ylabel == "loss" and values.size > 0 and 0 < 100 * values.min() < values.max()
    ax.set_yscale("log" if log else "linear")
    if x is None:
        ax.locator_params(axis="x", integer=True)
    ax.grid(alpha=0.25)
    legend(ax, entries)
    return ax


def _runs_of(value: Any) -> list[Any]:
    """Return a list of runs, from one run or several."""
    if isinstance(value, History):
        return [value]
    if isinstance(value, Runs):
        value = value.values
    if not np.iterable(value) or not (items := list(value)):
        raise ArgumentError(f"A curve needs one value or more, and got {value!r:.60}.")
    return items if isinstance(items[0], History) or np.ndim(items[0]) else [items]


def _parts(value: Any) -> dict[str, list[Any]]:
    runs = _runs_of(value)
    if not isinstance(runs[0], History):
        return {"": runs}
    training = [run.loss for run in runs]
    if not all(run.validation_loss for run in runs):
        return {"": training}
    return {"training": training, "validation": [run.validation_loss for run in runs]}


def _smoothed(run: Any, window: int) -> Array:
    values = numbers(run)
    if values.ndim != 1 or not values.size:
        raise ShapeError(f"A curve needs one row of numbers, and got shape {values.shape}.")
    window = min(window, len(values))
    # A window is the end of one block and the start of the next. Subtracting running totals
    # would drown the small losses of late epochs in the large early ones.
    blocks = np.pad(values, (0, -len(values) % window)).reshape(-1, window)
    sums: Array = blocks.cumsum(axis=1)
    sums[1:, :-1] += blocks[:-1, :0:-1].cumsum(axis=1)[:, ::-1]
    return sums.ravel()[: len(values)] / np.minimum(np.arange(1, len(values) + 1), window)


def _on_one_axis(runs: list[Array], x: Any) -> tuple[Array, np.ma.MaskedArray[Any, Any]]:
    """Return common positions, and a row of values for each run, masked where it has none."""
    if x is None:
        places = [np.arange(1.0, len(run) + 1) for run in runs]
    else:
        places = [numbers(row) for row in _runs_of(x)]
        places = places * len(runs) if len(places) == 1 else places
    if (given := [len(row) for row in places]) != (needed := [len(run) for run in runs]):
        raise ShapeError(f"x needs a position for each value: got lengths {given} for {needed}.")
    if len(runs) == 1:
        return places[0], np.ma.masked_invalid(runs)
    if any((np.diff(row) < 0).any() for row in places):
        raise ArgumentError("To average several runs, each one's x must be in rising order.")
    steps = np.unique(np.concatenate(places))
    steps = steps[np.linspace(0, len(steps) - 1, min(len(steps), max(needed)), dtype=int)]
    rows = [np.interp(steps, *pair, np.nan, np.nan) for pair in zip(places, runs, strict=True)]
    return steps, np.ma.masked_invalid(rows)


def hidden_codes(
    codes: Any, *, labels: Sequence[str] | None = None, ax: Axes | None = None
) -> Axes:
    """Plot the value of each hidden unit for one input, from a row for each epoch."""
    return _over_training(codes, labels, "unit ", "hidden value", ax)


def weights(values: Any, *, labels: Sequence[str] | None = None, ax: Axes | None = None) -> Axes:
    """Plot each weight, from an array of weights for each epoch."""
    return _over_training(values, labels, "w ", "weight", ax)


def _over_training(
    values: Any, labels: Sequence[str] | None, prefix: str, ylabel: str, ax: Axes | None
) -> Axes:
    table = numbers(values)
    if not table.ndim or not table.size:
        raise ShapeError(f"Expected values for each epoch, and got shape {table.shape}.")
    columns = table.reshape(len(table), -1)
    count = columns.shape[1]
    if labels is None and count <= MOST_LEGEND_ENTRIES:
        indices = np.ndindex(table.shape[1:] or (1,))
        labels = [prefix + ",".join(str(k + 1) for k in index) for index in indices]
    if labels is not None and len(labels) != count:
        raise ShapeError(f"There are {count} lines, and {len(labels)} labels.")

    ax = axes(ax, "epoch", ylabel)
    if labels is None:
        from matplotlib.collections import LineCollection

        points = np.stack(np.broadcast_arrays(np.arange(len(table)), columns.T), axis=-1)
        ax.add_collection(LineCollection(list(points), linewidths=0.6, alpha=0.4))
        ax.autoscale_view()
    else:
        legend(ax, list(zip(ax.plot(columns), labels, strict=True)))
    ax.locator_params(axis="x", integer=True)
    ax.grid(alpha=0.25)
    return ax
