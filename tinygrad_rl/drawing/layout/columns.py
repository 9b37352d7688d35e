"""The layout of the neuron view: centred columns, straight arrows, and labels that keep apart.

Graphviz's own layout bends the arrows between two full layers, and leaves it unclear which label
belongs to which. Lengths are in points, and y grows upward.
"""

import statistics
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tinygrad_rl.drawing.layout.wrapping import SLIDE, bezier
from tinygrad_rl.drawing.output.dot import sizing_graph
from tinygrad_rl.drawing.output.render import measure
from tinygrad_rl.drawing.picture import MOST_ARROWS, Arrow, Box, Picture, Row, refuse_past

_LEAST_GAP, _LEAST_SPACING, _LANE, _TIP = 70.0, 12.0, 11.0, 8.0
_MOST_LABELS = 9  # between two columns
#: Where along its arrow a label may sit.
_SPOTS = np.linspace(0.2, 0.8, 25)
#: The widths that a gap is tried at, as multiples of its widest label.
_STRETCHES = np.array([1.0, 1.4, 1.8, 2.2])
#: A picture that must shrink below this share to fit a slide is tried narrower.
_LEGIBLE = 0.82
#: The lengths past which a narrow layout breaks a row, and the only row of a label.
_LONGEST_ROW, _LONGEST_LABEL = 16, 14
_SAMPLES = np.linspace(0, 1, 60)


@dataclass
class _Span:
    """The part of an arrow that crosses one gap, from one height to another."""

    arrow: Arrow
    start: float
    end: float
    #: Whether it leaves a lane or enters one. It does so level, and is otherwise straight.
    from_lane: bool
    to_lane: bool

    def controls(self) -> np.ndarray:
        """Return the heights of a cubic Bézier curve's four points, evenly spaced across."""
        third = (self.end - self.start) / 3
        inner = self.start + third * (not self.from_lane), self.end - third * (not self.to_lane)
        return np.array([self.start, *inner, self.end])


def arrange(picture: Picture) -> None:
    """Give every box, arrow and label of a picture its place, so that it fills a slide."""
    usual = (first := _Placement(picture, narrow=False)).run()
    if usual.across < min(_LEGIBLE, usual.down):
        narrow = _Placement(picture, narrow=True).run()
        if min(narrow.across, narrow.down) < 1.1 * usual.across or narrow.labels < usual.labels:
            _Placement(picture, narrow=False, sizes=first.sizes).run()


class _Fit(NamedTuple):
    """The scales at which a layout's width and height fit a slide, and the labels it placed."""

    across: float
    down: float
    labels: int


def _length(line: Row) -> float:
    """Count the characters of a row. Raised and lowered ones are smaller."""
    return sum(0.6 if unicodedata.decomposition(c).startswith("<su") else 1 for c in str(line))


class _Placement:
    """One try. A ``narrow`` one breaks long rows in two, and spends height to save width."""

    def __init__(
        self, picture: Picture, *, narrow: bool, sizes: dict[str, tuple[float, float]] | None = None
    ) -> None:
        columns = picture.columns
        self.picture, self.columns, self.narrow = picture, columns, narrow
        #: In each column, the height of each box's centre and of each arrow that passes by.
        self.heights: list[dict[Box | Arrow, float]] = []
        picture.headings.clear()
        for box in picture.boxes:
            box.position = None
            for line in box.lines:
                line.stacked = narrow and _length(line) > _LONGEST_ROW
        for arrow in picture.arrows:
            arrow.route, arrow.label_position = [], None
            longest = _LONGEST_ROW if len(arrow.lines) > 1 else _LONGEST_LABEL
            for line in arrow.lines:
                line.stacked = narrow and _length(line) > longest
        self.column_of = {box: k for k, column in enumerate(columns) for box in column.boxes}
        #: The arrows that cross the gap before each column.
        self.crossing: dict[int, list[Arrow]] = defaultdict(list)
        for arrow in picture.arrows:
            for k in range(self.column_of[arrow.tail], self.column_of[arrow.head]):
                self.crossing[k + 1].append(arrow)
        passes = sum(map(len, self.crossing.values()))
        refuse_past(MOST_ARROWS, passes, "arrows, counted once for each column", "max_layers")
        self.labelled = {k: self._worth_labels(k) for k in range(len(columns))}
        labelled = [arrow for arrows in self.labelled.values() for arrow in arrows]
        self.sizes = sizes or measure(sizing_graph(picture, labelled).source)
        self.tallest = max(sum(self.sizes[box.id][1] for box in c.boxes) for c in columns)

    def _worth_labels(self, k: int) -> list[Arrow]:
        arrows = [a for a in self.crossing[k] if a.lines and self.column_of[a.head] == k]
        if len(arrows) > _MOST_LABELS or any(arrow.essential for arrow in arrows):
            arrows = [arrow for arrow in arrows if arrow.highlighted or arrow.essential]
        arrows.sort(key=lambda a: (not any(x.marked or x.bold for x in a.lines), not a.highlighted))
        return arrows[:_MOST_LABELS]

    def run(self) -> _Fit:
        for k in range(len(self.columns)):
            self._stack(k)
        top = max(
            (y + self._half_height(part) for ys in self.heights for part, y in ys.items()),
            default=0.0,
        )
        right = 0.0
        for k, column in enumerate(self.columns):
            width = max((self.sizes[box.id][0] for box in column.boxes), default=0.0)
            left = right + self._cross(k, right) if k else 0.0
            right = left + width
            for box in column.boxes:
                box.position, box.width = (left + width / 2, self.heights[k][box]), width
            if column.heading:
                self.picture.headings.append((column.heading, (left + width / 2, top + 20)))
        top += 36 if self.picture.headings else 6
        self.picture.title_position = (right / 2, top + self.sizes["title"][1] / 2)
        height = 2 * top + self.sizes["title"][1] + 20 * len(self.picture.notes) + 30
        width = max(right, self.sizes["title"][0]) + 36
        labels = sum(arrow.label_position is not None for arrow in self.picture.arrows)
        return _Fit(SLIDE[0] / width, SLIDE[1] / height, labels)

    def _half_height(self, part: Box | Arrow) -> float:
        return self.sizes[part.id][1] / 2 if isinstance(part, Box) else 0.0

    def _before(self, arrow: Arrow, k: int) -> float:
        """Return the height at which an arrow leaves the column before this one."""
        heights = self.heights[k - 1]
        return heights[arrow] if arrow in heights else heights[arrow.tail]

    def _stack(self, k: int) -> None:
        """Order a column by where its arrows come from, and centre it."""
        column, arriving = self.columns[k], self.crossing[k]
        lanes = [arrow for arrow in arriving if self.column_of[arrow.head] > k]

        def pull(block: Sequence[Box | Arrow]) -> float:
            heights = [self._before(a, k) for a in arriving if a.head in block or a in block]
            return statistics.fmean(heights) if heights else -1e9

        blocks: list[Sequence[Box | Arrow]] = [*([lane] for lane in lanes), *column.blocks]
        labels = max(len(self.labelled[k]), len(self.labelled.get(k + 1, ())))
        spacing = _LEAST_SPACING
        if len(column.boxes) > 1:  # labels need air between the arrows
            used = sum(2 * self._half_height(box) for box in column.boxes)
            wanted = max(min(130 + 45 * labels, 460) * (labels > 1), 0.7 * self.tallest)
            wanted = max(wanted, min(110 * labels, 420) * self.narrow)
            spacing = (wanted - used) / (len(column.boxes) - 1)
            spacing = min(max(spacing, _LEAST_SPACING), 260 if self.narrow else 150)
        y, after_box, ys = 0.0, False, {}
        for block in sorted(blocks, key=pull, reverse=True):
            for part in block:
                is_box = isinstance(part, Box)
                room = spacing if is_box and after_box else _LANE * (1 + is_box + after_box)
                y -= room + self._half_height(part)
                ys[part] = y
                y, after_box = y - self._half_height(part), is_box
        ends = [ys[c] + s * self._half_height(c) for c in column.boxes for s in (1, -1)]
        middle = (max(ends, default=0) + min(ends, default=0)) / 2
        self.heights.append({part: height - middle for part, height in ys.items()})

    def _spans(self, k: int) -> list[_Span]:
        """Return the arrows of a gap. They fan out along a box's side, to keep tips apart."""
        here, before = self.heights[k], self.heights[k - 1]
        spans = [
            _Span(
                arrow,
                self._before(arrow, k),
                here[arrow] if arrow in here else here[arrow.head],
                from_lane=arrow in before,
                to_lane=arrow in here,
            )
            for arrow in self.crossing[k]
        ]
        leaving, arriving = defaultdict(list), defaultdict(list)
        for span in sorted(spans, key=lambda span: (span.start, span.end)):
            if span.arrow not in before:
                leaving[span.arrow.tail].append(span)
            if span.arrow not in here:
                arriving[span.arrow.head].append(span)
        for fans, end in ((leaving, "start"), (arriving, "end")):
            for box, fan in fans.items():
                pitch = min(16.0, max(2 * self._half_height(box) - 18, 6) / len(fan))
                for place, span in enumerate(fan):
                    setattr(span, end, getattr(span, end) + pitch * (place - (len(fan) - 1) / 2))
        return spans

    def _cross(self, k: int, left: float) -> float:
        """Route and label the arrows before a column, and return the width that they need."""
        spans = self._spans(k)
        widest = max((self.sizes[arrow.id][0] for arrow in self.labelled[k]), default=0.0)
        least = _LEAST_GAP if self.narrow else min(_LEAST_GAP + 3 * len(spans), 220)
        margin, price = (46, 4.0) if self.narrow else (70, 1.5)
        widths = np.maximum(least, widest * _STRETCHES + margin)
        costs, places = self._place_labels(k, spans, widths)
        best = (costs + price * _STRETCHES).argmin()
        for arrow, (xs, ys) in places.items():
            if not np.isnan(xs[best]):
                arrow.label_position = left + float(xs[best]), float(ys[best])
        for span in spans:
            self._route(span, left, left + widths[best])
        return float(widths[best])

    def _place_labels(
        self, k: int, spans: Sequence[_Span], widths: np.ndarray
    ) -> tuple[np.ndarray, dict[Arrow, np.ndarray]]:
        """Put each label where it hides least, for each of some widths of the gap.

        Return each width's cost, and each label's x and y in it. Those are NaN if the label would
        cover another, and so is left to hover.
        """
        places: dict[Arrow, np.ndarray] = {}
        totals, tries = np.zeros(len(widths)), np.arange(len(widths))
        harm = np.array([3 if s.arrow.highlighted else 0.1 if s.arrow.bundle else 1 for s in spans])
        weight, xs = min(1, 6 / max(len(spans), 1)), _SPOTS[:, None] * widths
        controls = np.array([span.controls() for span in spans]).reshape(-1, 4).T
        heights, spots = bezier(controls, _SAMPLES), bezier(controls, _SPOTS).T
        for arrow in self.labelled[k]:
            own = next(n for n, span in enumerate(spans) if span.arrow is arrow)
            (wide, high), ys = self.sizes[arrow.id], spots[own][:, None]
            free = (wide / 2 + 10 <= xs) & (xs <= widths - wide / 2 - 18)
            for other, (x, y) in places.items():
                across, down = np.add(self.sizes[other.id], (wide, high)) / 2 + 4
                free &= ~((np.abs(xs - x) < across) & (np.abs(ys - y) < down))
            near = np.abs(_SAMPLES * widths[:, None] - xs[..., None]) < wide / 2
            level = np.abs(heights - ys[..., None]) < high / 2 + 2
            hidden = np.matmul(near, level, dtype=np.float32) > 0  # by spot, width and arrow
            hidden[..., own] = False
            if arrow.optional and not arrow.highlighted:
                free &= ~hidden[..., harm >= 1].any(axis=-1)
            costs = np.where(free, weight * (hidden @ harm) + np.abs(_SPOTS - 0.5)[:, None], 20)
            best = costs.argmin(axis=0)
            places[arrow] = np.where(free[best, tries], [xs[best, tries], ys[best, 0]], np.nan)
            totals += costs[best, tries]
        return totals, places

    def _route(self, span: _Span, left: float, right: float) -> None:
        route = span.arrow.route
        points = np.column_stack([np.linspace(left, right, 4), span.controls()])
        if span.from_lane:  # first along the lane, past the column before
            route += [route[-1], (left, span.start)]
        if not span.to_lane:
            tip, direction = points[3].copy(), points[3] - points[2]
            points[3] -= direction / np.hypot(*direction) * _TIP * (not span.arrow.bundle)
            points = np.vstack([points, tip])
        route += [(x, y) for x, y in points.tolist()]
