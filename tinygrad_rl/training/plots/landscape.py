"""The error as a function of one weight or two."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tinygrad_rl.arguments import whole
from tinygrad_rl.core import Parameter
from tinygrad_rl.errors import ArgumentError, ShapeError
from tinygrad_rl.state.isolation import Isolation
from tinygrad_rl.training.inference import evaluating, modules_of
from tinygrad_rl.training.plots.canvas import axes, legend, numbers, padded

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def error_landscape(
    error: Callable[..., Any],
    path: Any = None,
    *,
    weights: Sequence[Any] | None = None,
    limits: Any = None,
    labels: Sequence[str] | None = None,
    resolution: int = 61,
    ax: Axes | None = None,
) -> Axes:
    """Plot ``error(w)`` as a curve or ``error(w1, w2)`` as contours, with the path of descent.

    ``path`` has the weights at each step, or is a dict of such paths by label. ``limits`` is
    (low, high) for each weight, by default around the paths. For a network, give ``weights``: one
    or two Parameters or (Parameter, index) pairs. ``error()`` then takes no arguments.
    """
    resolution = whole("resolution", resolution, least=2)
    named = path if isinstance(path, Mapping) else {} if path is None else {"descent": path}
    paths = {label: numbers(steps).reshape(len(steps), -1) for label, steps in named.items()}
    if limits is None:
        if not paths:
            raise ArgumentError("error_landscape needs a path or limits, such as limits=(-1, 5).")
        limits = [padded(column, 0.3) for column in np.concatenate(list(paths.values())).T]
    spans = np.atleast_2d(numbers(limits))
    counts = {len(spans), len(weights or spans), *(steps.shape[1] for steps in paths.values())}
    if counts not in ({1}, {2}) or spans.shape[1] != 2:
        raise ShapeError(
            "A landscape shows one weight or two, with a (low, high) and a column of the path for "
            f"each. The arguments give {' and '.join(map(str, sorted(counts)))} weights."
        )
    labels = labels or (["w"] if len(spans) == 1 else ["w₁", "w₂"])

    with _as_function_of(weights, error) as function:
        height = np.vectorize(lambda *w: numbers(function(*w)).item(), otypes=[float])
        if len(spans) == 1:
            w = np.linspace(spans[0, 0], spans[0, 1], 4 * resolution)
            heights = height(w)
            paths = {label: np.hstack([steps, height(steps)]) for label, steps in paths.items()}
            ax = axes(ax, labels[0], "error")
            ax.plot(w, heights, color="0.35")
        else:
            grid = np.meshgrid(*(np.linspace(low, high, resolution) for low, high in spans))
            heights = np.ma.masked_invalid(height(*grid))
            ax = axes(ax, labels[0], labels[1])
            _draw_contours(ax, grid, heights)
    ax.set(xlim=spans[0], ylim=spans[1] if len(spans) == 2 else ax.get_ylim())

    entries = []
    for label, steps in paths.items():
        (line,) = ax.plot(*steps.T, marker="o", markersize=3, linewidth=1.2)
        ax.plot(*steps[0], "o", markersize=8, markerfacecolor="white", color=line.get_color())
        ax.plot(*steps[-1], "*", markersize=13, markeredgecolor="black", color=line.get_color())
        entries.append((line, label))
    for marker, label in [("o", "start"), ("*", "end")] if paths else []:
        entries.append((ax.plot([], marker, color="black", markerfacecolor="white")[0], label))
    legend(ax, entries)
    return ax


def _draw_contours(ax: Axes, grid: Sequence[Any], heights: Any) -> None:
    # Levels at quantiles crowd into the valleys, where even spacing would show one flat floor.
    levels = np.unique(np.quantile(heights.compressed(), np.linspace(0, 1, 12) ** 2))
    if len(levels) > 1:
        from matplotlib import colormaps

        greys = colormaps["Greys"](np.linspace(0, 0.5, len(levels) - 1))
        ax.contourf(*grid, heights, levels, colors=greys)
        lines = ax.contour(*grid, heights, levels[1:-1], colors="0.45", linewidths=0.5)
        shown = levels[1:-1:2]
        digits = next(n for n in range(2, 18) if len({f"{x:.{n}g}" for x in shown}) == len(shown))
        ax.clabel(lines, shown, fmt=f"%.{digits}g", fontsize=8, colors="0.15")


@contextlib.contextmanager
def _as_function_of(weights: Sequence[Any] | None, error: Callable[..., Any]) -> Iterator[Any]:
    """Give the error as a function of the chosen weights. Each call starts from the same state."""
    places = [w if isinstance(w, tuple) else (w, ...) for w in weights or ()]
    if not all(isinstance(p, Parameter) and p.data[index].size == 1 for p, index in places):
        raise ArgumentError(
            "Each of the weights must be one number, such as (layer.weight, (0, 1))."
        )

    def error_at(*values: float) -> Any:
        isolation.reset()
        if weights is None:
            return error(*values)
        for (parameter, index), value in zip(places, values, strict=True):
            changed = np.array(parameter.data)
            changed[index] = value
            parameter.assign(changed)
        return error()

    with evaluating(modules_of(error)), Isolation(places, error) as isolation:
        yield error_at
