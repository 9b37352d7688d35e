"""The steps of a picture as slide builds: each page adds numbers, and nothing moves."""

import copy
import io
import textwrap
from collections.abc import Iterable, Iterator

import graphviz
import numpy as np

from tinygrad_rl.drawing.output.dot import caption_of, graph_of
from tinygrad_rl.drawing.output.palette import FONT, INK, MARKER, blend
from tinygrad_rl.drawing.output.render import measure, render
from tinygrad_rl.drawing.output.tables import styled, table
from tinygrad_rl.drawing.picture import Arrow, Box, Slide
from tinygrad_rl.drawing.views.view import GraphView
from tinygrad_rl.errors import LimitError

MOST_STEPS = 300
_WIDTH, _MOST_ROWS = 100, 8  # of a step's working, in characters and rows


def sources_of_steps(view: GraphView) -> Iterator[str]:
    """Yield the DOT of the start and of each step. What is still to come takes its room unseen."""
    slides = [Slide(False, "", [], []), *view.slides()]
    if len(slides) > MOST_STEPS:
        raise LimitError(
            f"This picture has {len(slides):,} steps, and the limit is {MOST_STEPS}. Lower "
            "max_nodes or max_neurons so that more is folded."
        )
    picture = copy.deepcopy(view.picture)
    parts: list[Box | Arrow] = [*picture.boxes, *picture.arrows]
    picture.title, picture.notes = [], [x for x in picture.notes if x.role == "note"]
    for part in parts:  # a highlight gives the result away, and here marks the step
        part.highlighted, part.lines = False, [x for x in part.lines if x.role != "finding"]
        for line in part.lines:
            line.marked = False
    workings = [_working(view, slide) for slide in slides]
    sizing = graphviz.Digraph(node_attr={"shape": "plain", "fontname": FONT})
    for count, working in enumerate(workings):
        sizing.node(str(count), f"<{table(working, 2)}>")
    sizes = {int(name): np.round(size) for name, size in measure(sizing.source).items()}
    width, height = np.max([*sizes.values()], axis=0)
    legend = caption_of(picture)[1:-1]
    for count, working in enumerate(workings):
        waiting = {(part.id, x.backward) for x in slides[count + 1 :] for part in x.finds}
        forward = any(not x.backward for x in slides[count:])
        unseen = [x for x in parts if forward or (x.id, True) in waiting]
        for part in parts:
            for line in part.lines:
                to_come = line.role == "value" and not line.given and (part.id, False) in waiting
                line.veiled = to_come or (line.role == "gradient" and part in unseen)
        graph = graph_of(picture, unseen)
        for part in slides[count].finds:
            if isinstance(part, Box):
                graph.node(part.id, color=INK["name"], fillcolor=blend(MARKER, 0.35))
        # Every step's working takes the room of the largest, so that all pages have one size.
        spare = (
            f'<tr><td width="{width:.0f}" height="{height - sizes[count][1] + 12:.0f}"></td></tr>'
        )
        rows = (
            f'<tr><td height="20"></td></tr>{working}{spare}<tr><td align="left">{legend}</td></tr>'
        )
        graph.attr(label=f"<{table(rows, 2)}>")
        yield str(graph.source)


def _working(view: GraphView, slide: Slide) -> str:
    """Return a step's title and equations as the rows of a table."""
    phase = "Backward" if slide.backward else "Forward"
    texts = [slide.note] * bool(slide.note)
    for line in slide.equations:
        texts.append(" = ".join([view.write(line.left or ""), *line.sides(view.write)]))
    rows = [row for text in texts for row in textwrap.wrap(text, _WIDTH, subsequent_indent="    ")]
    rows[_MOST_ROWS:] = ["…"] * (len(rows) > _MOST_ROWS)
    title = f"{phase}: {slide.title}" if slide.title else "Inputs and weights are given."
    cells = (styled(x, INK["name"], size=15, bold=not k) for k, x in enumerate([title, *rows]))
    return "".join(f'<tr><td align="left">{cell}</td></tr>' for cell in cells)


def as_one_pdf(sources: Iterable[str]) -> bytes:
    """Return a PDF with a page for each graph."""
    from pypdf import PdfWriter

    writer, file = PdfWriter(), io.BytesIO()
    for source in sources:
        writer.append(io.BytesIO(render(source, "pdf")))
    writer.write(file)
    return file.getvalue()
