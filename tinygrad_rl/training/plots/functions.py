"""What an activation or a whole network computes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tinygrad_rl.arguments import whole
from tinygrad_rl.core import Tensor, enable_grad
from tinygrad_rl.errors import ShapeError
from tinygrad_rl.nn.activations import activation_for
from tinygrad_rl.state.isolation import Isolation
from tinygrad_rl.training.inference import evaluating, modules_of
from tinygrad_rl.training.plots.canvas import axes, legend, numbers, padded
from tinygrad_rl.transforms.derivatives import grad

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MARKERS = "os^Dv<>PX*"


def activations(
    functions: Any = ("sigmoid", "tanh", "relu"),
    *,
    limits: tuple[float, float] = (-3, 3),
    ax: Axes | None = None,
) -> Axes:
    """Plot elementwise functions, and dashed, the derivatives that backpropagation gives them.

    Give a name or a function, a list of them, or a dict of them by label.
    """
    if isinstance(functions, str) or callable(functions):
        functions = [functions]
    if isinstance(functions, Mapping):
        labelled = list(functions.items())
    else:
        labelled = [(getattr(f, "__name__", getattr(f, "name", f)), f) for f in functions]
    z = np.linspace(*limits, 600)
    curves = [(label, *_value_and_slope(activation_for(f), z)) for label, f in labelled]

    ax = axes(ax, "z", "f(z) and f′(z)")
    entries = []
    widths = np.linspace(1.6, 1 + 0.7 * len(curves[:5]), len(curves))[::-1]  # so that overlaps show
    for (label, values, slopes), width in zip(curves, widths, strict=True):
        (line,) = ax.plot(z, values, linewidth=width)
        (dashes,) = ax.plot(z, slopes, "--", color=line.get_color(), linewidth=width)
        entries += [(line, label), (dashes, f"{label}′")]
    ax.grid(alpha=0.25)
    legend(ax, entries)
    return ax


def _value_and_slope(function: Callable[[Any], Any] | None, z: Any) -> tuple[Any, Any]:
    f = function or (lambda z: z)
    with enable_grad():
        return numbers(f(Tensor(z))), numbers(grad(lambda z: np.sum(f(z)))(z))


def decision_boundary(
    model: Callable[[Any], Any],
    x: Any,
    y: Any,
    *,
    threshold: float | None = None,
    labels: Sequence[str] = ("x₁", "x₂"),
    resolution: int = 200,
    ax: Axes | None = None,
) -> Axes:
    """Plot examples with two inputs, over the regions that a model gives to each class.

    Several outputs choose the largest. One output is cut at ``threshold``, by default midway
    between the two classes' labels; give 0 for a logit.
    """
    points, classes = numbers(x), numbers(y)
    if points.ndim != 2 or points.shape[1] != 2 or classes.shape[:1] != points.shape[:1]:
        raise ShapeError(
            "decision_boundary needs x of shape (examples, 2) and a y for each example, and got "
            f"shapes {points.shape} and {classes.shape}."
        )
    classes = classes.reshape(len(points), -1)
    classes = classes[:, 0] if classes.shape[1] == 1 else classes.argmax(axis=1)
    resolution = whole("resolution", resolution, least=2)
    grid = np.meshgrid(*(np.linspace(*padded(column, 0.2), resolution) for column in points.T))
    rows = []
    with evaluating(modules_of(model)), Isolation(model) as isolation:
        for row in np.stack(grid, axis=-1):  # one at a time, so a wide network needs little memory
            isolation.reset()
            rows.append(numbers(model(row)))
    outputs = np.reshape(rows, (resolution, resolution, -1))

    if outputs.shape[-1] == 1:
        names = np.unique(classes)
        if len(names) > 2:
            raise ShapeError(f"One output tells two classes apart, and y has {len(names)}.")
        if len(names) == 1:
            names = np.array([0, names[0] or 1]) if names[0] >= 0 else np.array([names[0], 1])
        threshold = float(names.mean()) if threshold is None else threshold
        above = outputs[..., 0] - threshold
        margins = [np.where(above == 0, 1e-30, -above), above]  # a tie goes to the lower class
    else:
        names = np.arange(outputs.shape[-1])
        if not np.isin(classes, names).all():
            raise ShapeError(
                f"With {len(names)} outputs, y must count classes from 0 to {names[-1]}."
            )
        margins = [outputs[..., k] - np.delete(outputs, k, -1).max(axis=-1) for k in names]

    ax = axes(ax, labels[0], labels[1])
    entries: list[tuple[Any, object]] = []
    for k, (name, margin) in enumerate(zip(names, margins, strict=True)):
        if margin.max() > 0:  # a class wins where its margin over the others is positive
            ax.contourf(*grid, margin, [0, np.inf], colors=f"C{k}", alpha=0.18)
            if margin.min() < 0:
                ax.contour(*grid, margin, [0], colors="0.2", linewidths=1)
        dots = ax.scatter(
            points[classes == name, 0],
            points[classes == name, 1],
            s=70 if len(points) < 30 else 22,
            color=f"C{k}",
            marker=_MARKERS[k % len(_MARKERS)],
            edgecolors="white",
            linewidths=0.6,
            zorder=3,
        )
        entries.append((dots, f"class {name:g}"))
    if outputs.shape[-1] == 1:
        entries.append((ax.plot([], color="0.2", linewidth=1)[0], f"output = {threshold:g}"))
    legend(ax, entries)
    return ax
