"""A long chain of operations, broken into rows like a line of text, so that it fits a slide.

Graphviz lays the graph out as one strip. We cut the strip where few arrows cross, and stack it.
"""

import itertools
import json
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_rl.drawing.output.dot import graph_of, sizing_graph
from tinygrad_rl.drawing.output.render import measure, render
from tinygrad_rl.drawing.picture import MOST_ARROWS, Picture, Point, column_numbers, refuse_past

Points = NDArray[np.float64]

#: A 16:9 slide. A strip that fits it at this scale is left whole.
SLIDE, _WHOLE = (960.0, 540.0), 0.77
#: The share of the text's size that it is worth to bend one arrow less.
_PRICE_OF_BEND = 0.07
_MOST_CUT_ARROWS, _CAPTION = 6, 90.0
_MOST_BENDS = 800
_MARGIN, _LANE, _CORNER, _TIP = 14.0, 8.0, 10.0, 8.0


def bezier(controls: Any, t: Any) -> Any:
    """Return the points of a cubic Bézier curve, for t from 0 to 1."""
    return np.array([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3]).T @ controls


def _points(text: str) -> Points:
    return np.array([pair.split(",")[-2:] for pair in text.split()], float)


@dataclass
class _Strip:
    """Graphviz's layout: each box's box, and each arrow's spline followed by its tip."""

    centres: Points
    halves: Points
    splines: list[Points]
    labels: list[Points | None]

    @classmethod
    def of(cls, picture: Picture) -> "_Strip":
        bare = Picture(picture.boxes, picture.arrows, tangled=picture.tangled)
        layout = json.loads(render(graph_of(bare).source, "json0"))
        found: dict[str, Any] = {
            x.get("id"): x for x in layout["objects"] + layout.get("edges", [])
        }
        boxes, arrows = ([found[x.id] for x in parts] for parts in (bare.boxes, bare.arrows))
        strip = cls(
            np.vstack([_points(box["pos"]) for box in boxes]),
            36 * np.array([[box["width"], box["height"]] for box in boxes], float),
            [np.roll(_points(arrow["pos"]), -1, axis=0) for arrow in arrows],
            [_points(arrow["lp"])[0] if "lp" in arrow else None for arrow in arrows],
        )
        strip._stand_upright(picture)
        return strip

    def _stand_upright(self, picture: Picture) -> None:
        """Draw each arrow from above or below straight, with its label on its right."""
        upright = {k: arrow for k, arrow in enumerate(picture.arrows) if arrow.side}
        labelled = [arrow for arrow in upright.values() if arrow.lines]
        sizes = measure(sizing_graph(Picture(), labelled).source) if labelled else {}
        for k, arrow in upright.items():
            tail, head = map(picture.boxes.index, (arrow.tail, arrow.head))
            down = np.sign(self.centres[tail, 1] - self.centres[head, 1])
            start = self.centres[tail, 1] - down * self.halves[tail, 1]
            end = self.centres[head, 1] + down * self.halves[head, 1]
            wide = sizes.get(arrow.id, (0, 0))[0]
            x = self.centres[head, 0] - min(wide / 2, self.halves[[tail, head], 0].min() - _MARGIN)
            heights = [*np.linspace(start, end + down * _TIP, 4), end]
            self.splines[k] = np.column_stack([np.full(5, x), heights])
            self.labels[k] = np.array([x + wide / 2, (start + end) / 2]) if wide else None

    def is_blocked(self, arrow: int, head: int) -> bool:
        """Tell whether an upright arrow passes a box of its column."""
        low, high = self.splines[arrow].min(0), self.splines[arrow].max(0)
        low[0] = high[0] = self.centres[head, 0]
        inner = self.halves - 1
        return bool(((self.centres - inner < high) & (low < self.centres + inner)).all(1).any())

    def crossing(self, x: float) -> list[int]:
        """Return the arrows that a cut at x would meet."""
        return [k for k, spline in enumerate(self.splines) if spline[0, 0] < x < spline[-1, 0]]

    @cached_property
    def ink(self) -> Points:
        """Points that outline all that is drawn."""
        corners = [self.centres + sign * self.halves for sign in (-1, 1)]
        labels = [x + np.array([0, 10]) for x in self.labels if x is not None]
        return np.vstack([*corners, *self.curves, *labels])

    @cached_property
    def curves(self) -> list[Points]:
        return [_sampled(spline) for spline in self.splines]

    def heights(self, start: float, end: float) -> Points:
        """Return how high the ink between two cuts lies."""
        return self.ink[(start <= self.ink[:, 0]) & (self.ink[:, 0] <= end), 1]

    def cuts(self, title: float) -> list[float]:
        """Return where the rows start and end, so that the text on a slide is largest."""
        lefts, rights = (self.centres[:, 0] + sign * self.halves[:, 0] for sign in (-1, 1))
        start, end = lefts.min() - _MARGIN, rights.max()
        if (width := end - start) * _WHOLE <= SLIDE[0]:
            return [start, end]
        free = [x for x in set(lefts - _MARGIN) if not ((lefts < x) & (x < rights)).any()]
        cut = {x: count for x in free if 0 < (count := len(self.crossing(x))) <= _MOST_CUT_ARROWS}

        def even(rows: int, thrift: float) -> list[float]:
            chosen = set()
            for aim in np.linspace(start, end, rows + 1)[1:-1]:
                if near := [x for x in cut if abs(x - aim) < 0.45 * width / rows]:
                    chosen.add(min(near, key=lambda x: (abs(x - aim) + thrift * cut[x], x)))
            return [start, *sorted(chosen), end]

        def merit(cuts: list[float]) -> float:
            rows = list(itertools.pairwise(cuts))
            height = sum(np.ptp(self.heights(*row)) + 2 * _MARGIN for row in rows)
            scale = min(SLIDE[0] / np.diff(cuts).max(), SLIDE[1] / (height + title + _CAPTION), 1)
            bends = sum(cut[x] for x in cuts[1:-1]) / max(len(rows) - 1, 1)
            return float(scale * (1 - _PRICE_OF_BEND * bends))

        counts = range(1, min(math.ceil(width / SLIDE[0]), 20) + 2)
        return max((even(rows, thrift) for rows in counts for thrift in (250, 0)), key=merit)


def wrap(picture: Picture) -> None:
    """Place the parts of a picture in rows. One that is short, or too tangled, is left to dot."""
    # Graphviz takes time for each column that an arrow passes.
    column = column_numbers([(arrow.tail, arrow.head) for arrow in picture.arrows])
    passes = sum(column[arrow.head] - column[arrow.tail] for arrow in picture.arrows)
    refuse_past(MOST_ARROWS, passes, "arrows, counted once for each column", "max_nodes")
    picture.tangled = passes - len(picture.arrows) > _MOST_BENDS
    strip = _Strip.of(picture)
    # Graphviz may put another box between a weight and its step. That weight goes back to the left.
    while blocked := [
        arrow
        for k, arrow in enumerate(picture.arrows)
        if arrow.side and strip.is_blocked(k, picture.boxes.index(arrow.head))
    ]:
        for arrow in blocked:
            arrow.side = 0
        strip = _Strip.of(picture)
    height = measure(sizing_graph(Picture(title=picture.title), []).source)["title"][1]
    cuts = strip.cuts(height)
    if len(cuts) == 2 and not any(arrow.side for arrow in picture.arrows):
        return
    met = [strip.crossing(x) for x in cuts[1:]]  # at the end of each row
    curves = strip.curves

    # Each row's shift from the strip to the page, and the height of the channel below it.
    shifts, channels, top = [], [], 0.0
    for (start, end), arrows in zip(itertools.pairwise(cuts), met, strict=True):
        inked = strip.heights(start, end)
        shifts.append(np.array([-start, top - inked.max()]))
        channels.append(top - np.ptp(inked) - _MARGIN)
        top = channels[-1] - _MARGIN - _LANE * (len(arrows) - 1)

    def placed(point: Points) -> Point:
        x, y = point + shifts[int(np.searchsorted(cuts[1:-1], point[0]))]
        return x, y

    for box, centre in zip(picture.boxes, strip.centres, strict=True):
        box.position = placed(centre)
    for k, arrow in enumerate(picture.arrows):
        label, spline, curve = strip.labels[k], strip.splines[k], curves[k]
        arrow.label_position = None if label is None else placed(label)
        rows = [row for row, arrows in enumerate(met[:-1]) if k in arrows]
        if not rows:
            arrow.route = list(map(placed, spline))
            continue
        line = [placed(point) for point in curve if point[0] < cuts[rows[0] + 1]]
        for row in rows:
            cut = cuts[row + 1]
            heights = {n: np.interp(cut, *curves[n].T) for n in met[row]}
            lane = sorted(heights, key=heights.__getitem__).index(k)  # the lowest turns first
            right = cut + shifts[row][0] + _CORNER + _LANE * lane
            left, level = -_CORNER - _LANE * (len(heights) - lane), channels[row] - _LANE * lane
            before, after = (heights[k] + shifts[n][1] for n in (row, row + 1))
            line += [(right, before), (right, level), (left, level), (left, after)]
            line += [placed(point) for point in curve if cut < point[0] < cuts[row + 2]]
        x, y = spline[-2] + shifts[rows[-1] + 1]  # the arrowhead's start, even if before the cut
        line += [(x, y)] * (line[-1] != (x, y))
        arrow.route = [*_rounded(np.array(line)), placed(spline[-1])]
    picture.title_position = (float(np.diff(cuts).max()) / 2, height / 2 + 6)


def _sampled(spline: Points) -> Points:
    """Return points along a spline, without its tip."""
    t = np.linspace(0, 1, 7)[1:]
    pieces = (bezier(spline[k : k + 4], t) for k in range(0, len(spline) - 4, 3))
    return np.vstack([spline[:1], *pieces])


def _rounded(line: Points) -> list[Point]:
    """Return a spline that follows a line, with its corners rounded."""
    spline = [line[0]]
    for before, corner, after in zip(line, line[1:], line[2:], strict=False):
        enter, leave = (
            corner + (other - corner) * min(0.5, _CORNER / (np.hypot(*(other - corner)) + 1e-9))
            for other in (before, after)
        )
        spline += [spline[-1], enter, enter, corner, corner, leave]
    return [(x, y) for x, y in [*spline, spline[-1], line[-1], line[-1]]]
