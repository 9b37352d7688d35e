"""A long chain of operations, broken into rows like a line of text, so that it fits a slide.

Graphviz lays the graph out as one strip. We cut the strip where few arrows cross, and stack it.
"""

import itertools
import json
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_rl.drawing.output.dot import graph_of, sizing_graph
from tinygrad_rl.drawing.output.render import measure, render
from tinygrad_rl.drawing.picture import MOST_ARROWS, Picture, Point, column_numbers, refuse_past

Points = NDArray[np.float64]

#: A strip of up to this many points is left whole. A slide is 960 wide, and ROW is a row's aim.
_WIDEST, _ROW = 1250, 1100
_WIDTH_PER_CUT_ARROW = 700  # the longer the strip, the more arrows it is worth bending
_MOST_BENDS = 800
_MARGIN, _LANE, _CORNER = 14.0, 8.0, 10.0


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
        return cls(
            np.vstack([_points(box["pos"]) for box in boxes]),
            36 * np.array([[box["width"], box["height"]] for box in boxes], float),
            [np.roll(_points(arrow["pos"]), -1, axis=0) for arrow in arrows],
            [_points(arrow["lp"])[0] if "lp" in arrow else None for arrow in arrows],
        )

    def crossing(self, x: float) -> list[int]:
        """Return the arrows that a cut at x would meet."""
        return [k for k, spline in enumerate(self.splines) if spline[0, 0] < x < spline[-1, 0]]

    def cuts(self) -> list[float]:
        """Return where the rows start and end: just before a column, and evenly if possible."""
        lefts, rights = (self.centres[:, 0] + sign * self.halves[:, 0] for sign in (-1, 1))
        start, end = lefts.min() - _MARGIN, rights.max()
        free = [x for x in set(lefts - _MARGIN) if not ((lefts < x) & (x < rights)).any()]
        most = min(6, max(2, (end - start) // _WIDTH_PER_CUT_ARROW))
        cut = {x: count for x in free if 0 < (count := len(self.crossing(x))) <= most}
        width, height = end - start, np.ptp(self.centres[:, 1])
        rows = max(2, round(width / _ROW)) if width > max(_WIDEST, 3 * height) else 1
        chosen = set()
        for aim in np.linspace(start, end, rows + 1)[1:-1]:
            if near := [x for x in cut if abs(x - aim) < 0.45 * width / rows]:
                chosen.add(min(near, key=lambda x: (abs(x - aim) + 250 * cut[x], x)))
        return [start, *sorted(chosen), end]


def wrap(picture: Picture) -> None:
    """Place the parts of a picture in rows. One that is short, or too tangled, is left to dot."""
    # Graphviz takes time for each column that an arrow passes.
    column = column_numbers([(arrow.tail, arrow.head) for arrow in picture.arrows])
    passes = sum(column[arrow.head] - column[arrow.tail] for arrow in picture.arrows)
    refuse_past(MOST_ARROWS, passes, "arrows, counted once for each column", "max_nodes")
    picture.tangled = passes - len(picture.arrows) > _MOST_BENDS
    strip = _Strip.of(picture)
    cuts = strip.cuts()
    if len(cuts) == 2:
        return
    met = [strip.crossing(x) for x in cuts[1:]]  # at the end of each row
    curves = [_sampled(spline) for spline in strip.splines]
    corners = [strip.centres + sign * strip.halves for sign in (-1, 1)]
    ink = np.vstack(
        [*corners, *curves, *(x + np.array([0, 10]) for x in strip.labels if x is not None)]
    )

    # Each row's shift from the strip to the page, and the height of the channel below it.
    shifts, channels, top = [], [], 0.0
    for (start, end), arrows in zip(itertools.pairwise(cuts), met, strict=True):
        inked = ink[(start <= ink[:, 0]) & (ink[:, 0] <= end), 1]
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
    height = measure(sizing_graph(Picture(title=picture.title), []).source)["title"][1]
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
