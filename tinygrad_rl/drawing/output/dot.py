"""A picture as a Graphviz graph."""

import textwrap
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import graphviz

from tinygrad_rl.drawing.output import palette
from tinygrad_rl.drawing.output.palette import INK, Scale, blend, hue_of
from tinygrad_rl.drawing.output.tables import label_of, styled, table
from tinygrad_rl.drawing.picture import Arrow, Box, Picture, Point

_SPACER = '<tr><td height="12"></td></tr>'
_NOTE_WIDTH = 125  # characters


def _point(point: Point) -> str:
    return f"{point[0]:.1f},{point[1]:.1f}"


def _box_style(box: Box, scale: Scale) -> dict[str, str]:
    label = label_of(box.lines, name=box.id)
    style = {"label": label, "fillcolor": palette.PAPER, "color": palette.LINE}
    shapes = ["filled"] if box.kind == "leaf" else ["filled", "rounded"]
    if box.kind == "constant":
        style |= {"fillcolor": "#f8f9fa", "color": palette.FAINT}
        shapes = ["filled"]
    if box.kind == "fold":
        style["peripheries"] = "2"
    if box.gradient and not box.is_output:
        hue = hue_of(box.gradient, box.signed)
        size = scale(box.gradient) ** 2
        if box.signed:
            style |= {"fillcolor": blend(hue, 0.03 + 0.23 * size), "color": hue}
        else:  # the grids inside have the colours
            style |= {"color": blend(hue, 0.45 + 0.55 * size), "penwidth": f"{1 + size:.2f}"}
        if box.signed and box.gradient < 0 and not (box.highlighted or box.has_finding):
            shapes.append("dashed")
    if box.highlighted:
        style |= {"color": INK["name"], "penwidth": "2.6"}
    if box.has_finding:
        style |= {"color": INK["finding"], "penwidth": "4"}
    if box.position:
        style |= {"pos": _point(box.position), "width": f"{box.width / 72:.3f}"}
    return style | {"style": ",".join(shapes)}


def _tag_style(arrow: Arrow, line: dict[str, str]) -> dict[str, str]:
    """Return the style of a label that lies on its arrow, framed in the arrow's colour."""
    return {
        "label": label_of(arrow.lines, 13, padding=0),
        "style": "filled,rounded",
        "fillcolor": palette.PAPER,
        "color": line.get("color", palette.LINE),
        "penwidth": "1.6" if arrow.highlighted else "0.8",
        "margin": "0.11,0.05",
        "width": "0.2",
    }


def _arrow_style(arrow: Arrow, scale: Scale, strength: float) -> dict[str, str]:
    style = {"color": palette.FAINT if arrow.tagged else palette.LINE}
    if arrow.gradient:
        size = strength * scale(arrow.gradient) ** 2
        style["color"] = blend(hue_of(arrow.gradient), 0.4 + 0.55 * size)
        style["penwidth"] = f"{0.7 + 1.8 * size:.2f}"
    if arrow.gradient and arrow.gradient < 0:
        style["style"] = "dashed"
    if arrow.bundle:  # translucent, since it may be painted over other arrows
        style |= {"color": palette.LINE + "24", "penwidth": "5", "arrowhead": "none"}
    if arrow.highlighted:
        style |= {"color": INK["name"], "penwidth": "3", "style": "solid"}
    if arrow.stopped:
        style |= {"style": "dotted", "color": palette.LINE, "arrowhead": "tee", "penwidth": "1.6"}
        style["arrowsize"] = "1.5"
    if arrow.route:
        style["pos"] = f"e,{_point(arrow.route[-1])} {' '.join(map(_point, arrow.route[:-1]))}"
    elif arrow.tail.kind in ("computed", "fold"):
        style["weight"] = "8"  # keeps the chain of operations in line, with the leaves beside it
    if arrow.lines and not arrow.tagged and (arrow.label_position or not arrow.route):
        style["label"] = label_of(arrow.lines, padding=3)
        style |= {"lp": _point(arrow.label_position)} if arrow.label_position else {}
    return style


def _swatches(what: str, meanings: dict[str, str]) -> list[str]:
    entries = [
        "".join(styled("■", blend(hue, share), size=12) for share in (0.2, 0.5, 1))
        + styled(f" {meaning}    ", INK["note"], size=12)
        for hue, meaning in meanings.items()
    ]
    return [styled(f"{what}, small to large:  ", INK["note"], size=12), *entries] if entries else []


def _legend(picture: Picture) -> str:
    """Return a row of swatches for the colours that the picture uses."""
    parts = [(box.gradient, box.signed) for box in picture.boxes if not box.is_output]
    parts += [(arrow.gradient, True) for arrow in picture.arrows]
    used = {hue_of(gradient, signed) for gradient, signed in parts if gradient}
    meanings = dict(palette.MEANINGS)
    if palette.NEGATIVE in used:
        meanings[palette.NEGATIVE] += " (dashed)"
    lines = [line for box in picture.boxes for line in box.lines]
    if any(line.grid and line.role == "gradient" for line in lines):
        used = used - {palette.UNSIGNED} | {palette.POSITIVE, palette.NEGATIVE}
    entries = _swatches(picture.coloured_by, {h: x for h, x in meanings.items() if h in used})
    if any(line.grid and line.grid.texts is None and line.role == "value" for line in lines):
        entries += _swatches("Value", palette.VALUE_MEANINGS)
    if any(line.marked for line in lines):
        meaning = styled(" a factor in the top row", INK["note"], size=12)
        entries.append(styled("■■", palette.MARKER, size=12) + meaning)
    return "".join(entries)


def caption_of(picture: Picture) -> str:
    """Return the notes and the legend, or nothing."""
    rows = [
        styled(text, INK[note.role], size=13 if note.role == "finding" else 12)
        for note in picture.notes
        for text in textwrap.wrap(note.text, _NOTE_WIDTH, subsequent_indent="    ")
    ]
    body = "".join(
        f'<tr><td align="left">{row}</td></tr>' for row in [*rows, _legend(picture)] if row
    )
    return f"<{table(_SPACER + body, 2)}>" if body else ""


def _title(rows: Sequence[Sequence[str]]) -> str:
    """Return a derivation as a table, with its last row, the result, in bold."""
    body = ""
    for row in rows:
        size, bold = 19 if len(rows) <= 3 else 16, row is rows[-1]
        cells = (
            styled(f"{cell} ", INK["name"], size=size, bold=bold and cell != row[0]) for cell in row
        )
        body += "<tr>" + "".join(f'<td align="left">{cell}</td>' for cell in cells) + "</tr>"
    return f"<{table(body + _SPACER, 2)}>"


def _box_scale(picture: Picture) -> Scale:
    """The output's own gradient is always 1, and would make all of a small loss's look pale."""
    return Scale(box.gradient for box in picture.boxes if not box.is_output)


def _new_graph() -> graphviz.Digraph:
    font = {"fontname": palette.FONT, "fontsize": "14"}
    return graphviz.Digraph(
        graph_attr={**font, "pad": "0.25", "nodesep": "0.25", "ranksep": "0.25"},
        node_attr={
            **font,
            "shape": "box",
            "margin": "0.1,0.06",
            "penwidth": "1.3",
            "height": "0.3",
        },
        edge_attr={**font, "arrowsize": "0.7"},
    )


def sizing_graph(picture: Picture, arrows: Iterable[Arrow]) -> graphviz.Digraph:
    """Return a graph to be measured: a node for the title, each box, and each arrow's label."""
    graph = _new_graph()
    graph.node("title", _title(picture.title), shape="plain")
    for box in picture.boxes:
        graph.node(box.id, **_box_style(box, Scale([box.gradient])))
    for arrow in arrows:
        graph.node(arrow.id, **_tag_style(arrow, {}))
    return graph


def graph_of(picture: Picture, unseen: Collection[Box | Arrow] = ()) -> graphviz.Digraph:
    """Return the graph of a picture. Node names are ids of our own, never a user's text.

    The gradients of ``unseen`` parts colour nothing.
    """
    graph = _new_graph()
    scale = _box_scale(picture)
    graph.attr(label=caption_of(picture), labelloc="b")
    boxes = graphviz.Digraph("boxes")
    if picture.title_position:
        graph.attr(layout="nop2", outputorder="edgesfirst")  # nop2 keeps the given positions
        if picture.title:
            where = _point(picture.title_position)
            graph.node("title", _title(picture.title), id="title", shape="plain", pos=where)
    else:
        graph.attr(rankdir="LR")
        if picture.tangled:
            graph.attr(splines="line", nslimit="0.2", mclimit="0.2", outputorder="edgesfirst")
        if picture.title:  # a graph has one label, so the title belongs to an unseen frame
            boxes.name = "cluster_boxes"
            boxes.attr(label=_title(picture.title), labelloc="t", peripheries="0", id="title")
    for box in picture.boxes:
        style = _box_style(box, scale)
        if box in unseen:  # the frame keeps its width, which the layout counts
            style |= _box_style(replace(box, gradient=None), scale)
        boxes.node(box.id, id=box.id, **style)
    graph.subgraph(boxes)
    for count, (heading, point) in enumerate(picture.headings):
        label = f"<{styled(heading, INK['note'], size=13)}>"
        graph.node(f"heading{count}", label, shape="plain", pos=_point(point))

    arrow_scale = Scale(arrow.gradient for arrow in picture.arrows)
    strength = 1.0 if len(picture.arrows) <= 20 else 0.55  # a thicket of arrows must not shout
    for arrow in picture.arrows:
        shown = replace(arrow, gradient=None) if arrow in unseen else arrow
        style = _arrow_style(shown, arrow_scale, strength)
        if arrow.side and not arrow.route:  # dot keeps the room, and the layout draws the arrow
            with graph.subgraph(graph_attr={"rank": "same"}) as column:
                upper, lower = (arrow.tail.id, arrow.head.id)[:: arrow.side]
                column.edge(upper, lower, id=arrow.id, minlen="2", weight="100")
            continue
        graph.edge(arrow.tail.id, arrow.head.id, id=arrow.id, **style)
        if arrow.tagged and arrow.label_position:
            name, where = f"{arrow.id}_label", _point(arrow.label_position)
            graph.node(name, id=name, pos=where, **_tag_style(arrow, style))
    return graph
