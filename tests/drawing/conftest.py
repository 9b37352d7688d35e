import re
import xml.etree.ElementTree as ET
from itertools import groupby

import numpy as np
import pytest

from examples import gallery

SVG = "{http://www.w3.org/2000/svg}"


def _height(text):
    return text.get("y")


class Seen:
    """What a reader sees in a drawing's SVG: the text and the outline of each part, by id."""

    def __init__(self, drawing):
        root = ET.fromstring(drawing.svg())
        self.width, self.height = (float(root.get(side)[:-2]) for side in ("width", "height"))
        self.text = "\n".join(text.text for text in root.iter(f"{SVG}text")).replace("\n =", " =")
        self.groups = {g.get("id"): g for g in root.iter(f"{SVG}g") if g.get("class") != "graph"}

    def says(self, name):
        runs = [text.text for text in self.groups[name].iter(f"{SVG}text")]
        return "\n".join(runs).replace("\n =", " =")

    def find(self, text):
        """Return the id of the one card or label with this text."""
        (name,) = [
            n for n in self.groups if n != "title" and n[:2] != "a_" and text in self.says(n)
        ]
        return name

    def _cells(self, name, role=""):
        wanted = re.compile(rf"a_{name}_\d+_{role}")
        return [group for key, group in self.groups.items() if wanted.match(key)]

    def grids(self, name):
        """Return the numbers of each grid in a box, row by row as they lie on the page."""
        return [
            [[x.text for x in row] for _, row in groupby(group.iter(f"{SVG}text"), _height)]
            for group in self._cells(name)
        ]

    def fills(self, name, role):
        """Return the colour of each cell of a box's heat map."""
        (group,) = self._cells(name, role)
        return [x.get("fill") for x in group.iter(f"{SVG}polygon") if x.get("fill") != "none"]

    def outline(self, name):
        return next(x for x in self.groups[name] if x.tag in (f"{SVG}path", f"{SVG}polygon"))

    def points(self, name):
        outline = self.outline(name)
        numbers = (outline.get("d") or outline.get("points")).translate(str.maketrans("MC,", "   "))
        return np.array(numbers.split(), float).reshape(-1, 2)

    def boxes(self):
        """Return the corners of each card and each framed label."""
        names = [name for name in self.groups if name[1:].isdigit() and name[0] == "n"]
        names += [name for name in self.groups if name.endswith("_label")]
        return {name: (self.points(name).min(0), self.points(name).max(0)) for name in names}


@pytest.fixture(scope="session")
def seen():
    return Seen


@pytest.fixture
def q():
    """Q of the reference network."""
    return gallery.reference_q()


@pytest.fixture(
    params=[
        *["fc:w", "<lambda>", "w\\", "x&amp;y", "{a|b}", "</script>", "<!--<script>"],
        *['say "hi"', "\\N\\G\\l", "$svg ${x}", "重み", "<img src=x onerror=alert(1)>"],
    ]
)
def odd_name(request):
    return request.param
