"""From DOT to SVG, PNG and PDF, by the Graphviz that pygraphviz carries."""

import contextlib
import functools
import html
import importlib.resources
import importlib.util
import os
import re
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from string import Template
from typing import Any

#: A PNG has this many pixels to the inch, unless a side would be longer than MAX_PIXELS.
DPI = 192
MAX_PIXELS = 8000
#: The pixels of a notebook's output that a laptop's screen of 1366 by 768 has in view.
CELL = (880, 520)
#: To fit its height, a picture shrinks to no fewer pixels a point than this. It then scrolls.
_LEAST_SCALE = 0.6

_GRAPHVIZ = threading.Lock()  # its parser and its layouts keep their state in C globals


def resource(path: str) -> str:
    """Return the text of a file that ships in ``drawing``."""
    return (importlib.resources.files("tinygrad_rl.drawing") / path).read_text("utf-8")


@contextlib.contextmanager
def _our_fonts() -> Iterator[None]:
    """Point Fontconfig at the fonts that Matplotlib ships, since a slim container has none."""
    matplotlib = importlib.util.find_spec("matplotlib")  # found, but too slow to import
    assert matplotlib is not None and matplotlib.origin is not None
    bundled = Path(matplotlib.origin).parent / "mpl-data" / "fonts" / "ttf"
    text = Template(resource("output/fonts.template")).substitute(bundled=html.escape(str(bundled)))
    theirs = os.environ.get("FONTCONFIG_FILE")
    with tempfile.TemporaryDirectory() as folder:
        settings = Path(folder, "fonts.conf")
        settings.write_text(text, "utf-8")
        os.environ["FONTCONFIG_FILE"] = str(settings)
        try:
            yield
        finally:
            del os.environ["FONTCONFIG_FILE"]
            os.environ.update({} if theirs is None else {"FONTCONFIG_FILE": theirs})


@contextlib.contextmanager
def _no_c_warnings() -> Iterator[None]:
    """Hide what C code prints: the wheel's Fontconfig warns about a newer system's settings."""
    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


@functools.cache
def _graph_class() -> Any:
    """Load Graphviz. It sets up its fonts once, when it first measures a label."""
    from pygraphviz import AGraph

    with _our_fonts(), _no_c_warnings():
        AGraph(string="graph { a }").draw(format="plain", prog="dot")
    return AGraph


def render(source: str, file_format: str) -> bytes:
    """Lay out a DOT graph by the engine that it names, and return the file."""
    with _GRAPHVIZ, contextlib.closing(_graph_class()(string=source)) as graph:
        if file_format == "png":
            side = MAX_PIXELS / DPI
            for name, value in (("dpi", DPI), ("size", f"{side},{side}")):
                graph.graph_attr[name] = graph.graph_attr.get(name) or value
        return bytes(graph.draw(format=file_format, prog=graph.graph_attr.get("layout") or "dot"))


def measure(source: str) -> dict[str, tuple[float, float]]:
    """Return the width and height, in points, of each node of a DOT graph."""
    nodes = re.findall(r"(?m)^node (\S+) \S+ \S+ (\S+) (\S+)", render(source, "plain").decode())
    return {name: (72 * float(width), 72 * float(height)) for name, width, height in nodes}


def _script(found: re.Match[str]) -> str:
    shift = "0.3em" if found[1] == "sub" else "-0.45em"
    return f'dy="{shift}" font-size="{0.8 * float(found[2]):.2f}"'


def svg_of(source: str, tooltips: Mapping[str, str]) -> str:
    """Return an ``<svg>`` element. On hover its parts say their numbers, and not their ids."""
    svg = render(source, "svg").decode()
    svg = re.sub(r"(?s)<!--.*?-->\n", "", svg[svg.index("<svg") :])
    # Graphviz gives a cell an id only if the cell has a tooltip.
    svg = re.sub(r'(?s)<a xlink:title="&#45;">(.*?)</a>', r"\1", svg)
    # A browser does not shrink a script as the other formats do, and Firefox does not shift it.
    svg = re.sub(r'baseline-shift="(sub|super)" font-size="([\d.]+)"', _script, svg)

    def retitle(group: re.Match[str]) -> str:
        tooltip = tooltips.get(group["id"])
        return group["tag"] + (f"<title>{html.escape(tooltip)}</title>" if tooltip else "")

    return re.sub(r'(?P<tag><g id="(?P<id>[^"]*)"[^>]*>)\n<title>[^<]*</title>', retitle, svg)


def fitted_to_cell(svg: str) -> str:
    """Return an SVG that is shown no larger than a notebook's cell, which would cut it off."""

    def resized(size: re.Match[str]) -> str:
        width, height = float(size[1]), float(size[2])
        scale = min(4 / 3, CELL[0] / width, max(CELL[1] / height, _LEAST_SCALE))
        return f'width="{width * scale:.0f}" height="{height * scale:.0f}"'

    return re.sub(r'width="([\d.]+)pt" height="([\d.]+)pt"', resized, svg, count=1)
