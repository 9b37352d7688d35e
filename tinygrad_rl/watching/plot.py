"""The picture of a watched run. matplotlib is imported only when it is drawn."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tinygrad_rl.diagnosis import Finding
from tinygrad_rl.training.plots.canvas import MOST_LEGEND_ENTRIES, axes
from tinygrad_rl.watching.measurements import Sample

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PANELS = {
    "activation": "Activations (root mean square)",
    "dead": "Dead or saturated units",
    "gradient": "Gradients (root mean square)",
    "update": "Update ÷ weights",
}
_WARNING = "#c0392b"
_MOST_LISTED = 5


def plot_samples(samples: Sequence[Sample], findings: Sequence[Finding], loss_title: str) -> Figure:
    """Draw a panel for each measure, with a line for each layer and a mark at each finding."""
    from matplotlib import colormaps, pyplot, ticker

    figure, grid = pyplot.subplots(2, 3, figsize=(11, 6), layout="constrained")
    steps, layers = [sample.step for sample in samples], _layers(samples)
    last = max([10, steps[-1], *(x.step or 0 for x in findings)])
    colours = colormaps["viridis"](np.linspace(0, 0.85, len(layers)))
    style: dict[str, Any] = {"linewidth": 1.3, "marker": ".", "markersize": 3}
    for ax, (measure, title) in zip(
        grid.flat, ({"loss": loss_title} | _PANELS).items(), strict=False
    ):
        axes(ax, "step (square-root scale)", "").set_title(title, loc="left", fontsize=11)
        if measure == "loss":
            ax.plot(steps, [sample.loss for sample in samples], color="0.2", **style)
        for layer, colour in zip(layers, colours, strict=True) if measure != "loss" else ():
            values = [getattr(sample, measure).get(layer, np.nan) for sample in samples]
            ax.plot(steps, values, color=colour, **style)
        _scale(ax, measure)
        # Faults show in the first few steps or late: a linear or a log axis would hide one kind.
        ax.set_xscale("function", functions=(lambda x: np.sqrt(np.maximum(x, 0)), np.square))
        ax.set_xticks(sorted({int(float(f"{last * x:.1g}")) for x in (0, 0.03, 0.15, 0.4, 0.9)}))
        ax.set_xlim(0, 1.05 * last)
        ax.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
        for finding in findings:
            ax.axvline(finding.step, color=_WARNING, linewidth=0.8, linestyle=":")
    _key(grid.flat[-1], grid.flat[3].lines[: len(layers)], layers, findings)
    return figure


def _layers(samples: Sequence[Sample]) -> list[str]:
    """Return the weights to draw. Of a deep network, they are spread from the first to the last."""
    found = [*{path: 0 for sample in samples for path in sample.activation}]
    found = found or [*{path: 0 for sample in samples for path in sample.gradient}]
    count = min(len(found), MOST_LEGEND_ENTRIES - 2)
    return [found[k] for k in np.linspace(0, len(found) - 1, count).round().astype(int)]


def _scale(ax: Axes, measure: str) -> None:
    from matplotlib import ticker

    values = np.array([line.get_ydata() for line in ax.lines], float)
    values = values[np.isfinite(values)]
    if not values.size:
        note = "no ReLU, sigmoid or tanh" if measure == "dead" else "none seen"
        ax.text(0.5, 0.5, note, ha="center", color="0.4", transform=ax.transAxes)
        ax.set_yticks([])
    elif measure == "dead":
        ax.set_ylim(-0.03, 1.03)
        ax.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    elif values.min() >= 0 and values.max() > 10 * values[values > 0].min(initial=np.inf):
        if values.all():
            ax.set_yscale("log")
        else:  # 0 is what a dead layer has, and must not drop out of the picture
            least = max(values[values > 0].min(), 1e-12 * values.max())
            decades = np.log10(values.max() / least)
            floor = 10 ** np.floor(np.log10(least))
            ax.set_yscale("symlog", linthresh=floor, linscale=max(decades / 6, 0.5))
            ax.set_ylim(-0.2 * floor, 2 * values.max())
            powers = np.arange(np.log10(floor), np.log10(values.max()), decades // 5 + 1)
            ax.set_yticks([0, *10**powers])
        ax.yaxis.set_minor_formatter(ticker.NullFormatter())


def _key(ax: Axes, lines: Sequence[Any], layers: list[str], findings: Sequence[Finding]) -> None:
    """Name the layers and the findings, letter for letter."""
    from matplotlib.lines import Line2D

    ax.axis("off")
    labels = [textwrap.fill(layer, 38) for layer in layers]
    labels += [f"step {finding.step:,}: {finding.kind}" for finding in findings[:_MOST_LISTED]]
    marks = [Line2D([], [], color=_WARNING, linestyle=":")] * (len(labels) - len(layers))
    if len(findings) > _MOST_LISTED:
        labels[-1] += f", and {len(findings) - _MOST_LISTED} more"
    if labels:
        box = ax.legend(
            [*lines, *marks], [" "] * len(labels), loc="upper left", frameon=False, fontsize=9
        )
        for text, label in zip(box.get_texts(), labels, strict=True):
            text.set(text=label, parse_math=False)
