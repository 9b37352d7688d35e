"""A picture as a Graphviz graph. This is the only place where text becomes DOT."""

import html
import textwrap
from collections.abc import Iterable, Sequence

import graphviz

from tinygrad_rl.drawing import palette
from tinygrad_rl.drawing.palette import INK, Scale, blend, hue_of
from tinygrad_rl.drawing.picture import Arrow, Card, Line, Picture, Point

_TABLE = '<table border="0" cellborder="0" cellspacing="0" cellpadding="{}">{}</table>'
_NOTE_WIDTH = 100  # characters


def _text(text: str, colour: str, *, size: int | None = None, bold: bool = False) -> str:
    """Return markup that shows the text letter for letter, and what cannot be printed as \\n."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    text = html.escape(text or " ").replace("\\", "\\\\")  # Graphviz would expand \N and \G
    point_size = f' point-size="{size}"' if size else ""
    return f'<font color="{colour}"{point_size}>{f"<b>{text}</b>" if bold else text}</font>'


def _row(line: Line, size: int | None = None) -> str:
    size = size or (11 if line.role == "note" else None)
    pen = f' bgcolor="{palette.MARKER}"' if line.marked else ""
    bold = line.bold or line.marked
    if line.continues:
        return (
            f'<tr><td></td><td align="left">{_text("     " + line.text, INK[line.role])}</td></tr>'
        )
    if not line.symbol:
        text = _text(line.text, INK[line.role], size=size, bold=bold)
        return f'<tr><td colspan="2"{pen}>{text}</td></tr>'
    symbol = _text(
        line.symbol, INK["name" if line.role == "value" else line.role], size=size, bold=bold
    )
    number = _text(f" = {line.text}", INK[line.role], size=size, bold=bold)
    return f'<tr><td align="right"{pen}>{symbol}</td><td align="left"{pen}>{number}</td></tr>'


def _label(lines: Sequence[Line], size: int | None = None, padding: int = 1) -> str:
    rows = "".join(_row(line, size) for line in lines)
    return f"<{_TABLE.format(padding, rows)}>"


def _point(point: Point) -> str:
    return f"{point[0]:.1f},{point[1]:.1f}"


def _card_style(card: Card, scale: Scale) -> dict[str, str]:
    style = {"label": _label(card.lines), "fillcolor": palette.PAPER, "color": palette.LINE}
    shapes = ["filled"] if card.kind == "leaf" else ["filled", "rounded"]
    if card.kind == "constant":
        style |= {"fillcolor": "#f3f4f6", "color": palette.FAINT}
        shapes = ["filled"]
    if card.kind == "fold":
        style["peripheries"] = "2"
    if card.gradient:
        hue = hue_of(card.gradient, card.signed)
        style |= {"fillcolor": blend(hue, 0.03 + 0.23 * scale(card.gradient) ** 2), "color": hue}
        if card.signed and card.gradient < 0:
            shapes.append("dashed")
    if card.highlighted:
        style |= {"color": INK["name"], "penwidth": "2.6"}
    if card.has_finding:
        style |= {"color": INK["finding"], "penwidth": "4"}
    if card.position:
        style |= {"pos": _point(card.position), "width": f"{card.width / 72:.3f}"}
    return style | {"style": ",".join(shapes)}


def _tag_style(arrow: Arrow, line: dict[str, str]) -> dict[str, str]:
    """Return the style of a label that lies on its arrow, framed in the arrow's colour."""
    return {
        "label": _label(arrow.lines, 12, padding=0),
        "style": "filled,rounded",
        "fillcolor": palette.PAPER,
        "color": line.get("color", palette.LINE),
        "penwidth": "1.6" if arrow.highlighted else "0.8",
        "margin": "0.11,0.05",
        "width": "0.2",
    }


def _arrow_style(arrow: Arrow, scale: Scale) -> dict[str, str]:
    style = {"color": palette.FAINT if arrow.route else palette.LINE}
    if arrow.gradient:
        size = scale(arrow.gradient) ** 2
        style["color"] = blend(hue_of(arrow.gradient), 0.35 + 0.55 * size)
        style["penwidth"] = f"{0.7 + 1.8 * size:.2f}"
    if arrow.gradient and arrow.gradient < 0:
        style["style"] = "dashed"
    if arrow.bundle:  # translucent, since it may be painted over other arrows
        style |= {"color": palette.LINE + "24", "penwidth": "5", "arrowhead": "none"}
    if arrow.highlighted:
        style |= {"color": INK["name"], "penwidth": "3.2"}
    if arrow.stopped:
        style |= {"style": "dotted", "color": palette.LINE, "arrowhead": "tee", "penwidth": "1.6"}
    if arrow.route:
        style["pos"] = f"e,{_point(arrow.route[-1])} {' '.join(map(_point, arrow.route[:-1]))}"
    elif arrow.lines:
        style["label"] = _label(arrow.lines, 12)
    return style


def _legend(picture: Picture, scale: Scale) -> str:
    """Return a row of swatches for the colours that the picture uses."""
    signed = any(card.gradient and card.signed for card in picture.cards)
    entries = [(palette.POSITIVE, "positive"), (palette.NEGATIVE, "negative (dashed)")] * signed
    if any(card.gradient and not card.signed for card in picture.cards):
        entries.append((palette.UNSIGNED, "a tensor's"))
    if not entries:
        return ""
    cells = [
        f"<td>{_text(picture.coloured_by + ', deeper when larger: ', INK['note'], size=11)}</td>"
    ]
    for hue, meaning in entries:
        cells += [f'<td width="11" bgcolor="{blend(hue, s)}"></td>' for s in (0.12, 0.35, 0.8)]
        cells.append(f"<td>{_text(f' {meaning}   ', INK['note'], size=11)}</td>")
    if any(line.marked for card in picture.cards for line in card.lines):
        cells.append(f'<td width="22" bgcolor="{palette.MARKER}"></td>')
        cells.append(f"<td>{_text(' factor of the path', INK['note'], size=11)}</td>")
    return _TABLE.format(0, f"<tr>{''.join(cells)}</tr>")


def _caption(picture: Picture, scale: Scale) -> str:
    """Return the notes and the legend, or nothing."""
    rows = [
        _text(text, INK[note.role], size=13 if note.role == "finding" else 11)
        for note in picture.notes
        for text in textwrap.wrap(note.text, _NOTE_WIDTH, subsequent_indent="    ")
    ]
    cells = [f'<td align="left">{row}</td>' for row in rows]
    if legend := _legend(picture, scale):
        cells.append(f'<td align="left">{legend}</td>')
    if not cells:
        return ""
    body = "".join(f"<tr>{cell}</tr>" for cell in ['<td height="12"></td>', *cells])
    return f"<{_TABLE.format(2, body)}>"


def _title(lines: Sequence[Line]) -> str:
    """Return the rows of a derivation, with their equals signs in one column."""
    rows = "".join(_row(line, 12 if line.role == "note" else 19) for line in lines)
    return f"""<{_TABLE.format(2, rows + '<tr><td height="14"></td></tr>')}>"""


def _new_graph() -> graphviz.Digraph:
    font = {"fontname": palette.FONT, "fontsize": "14"}
    return graphviz.Digraph(
        graph_attr={**font, "pad": "0.25", "nodesep": "0.25", "ranksep": "0.3"},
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
    """Return a graph to be measured: a node for the title, each card, and each arrow's label."""
    graph = _new_graph()
    graph.node("title", _title(picture.title), shape="plain")
    for card in picture.cards:
        graph.node(card.id, **_card_style(card, Scale([card.gradient])))
    for arrow in arrows:
        graph.node(arrow.id, **_tag_style(arrow, {}))
    return graph


def graph_of(picture: Picture) -> graphviz.Digraph:
    """Return the graph of a picture. Node names are ids of our own, never a user's text."""
    graph = _new_graph()
    scale = Scale(card.gradient for card in picture.cards)
    graph.attr(label=_caption(picture, scale), labelloc="b")
    cards = graphviz.Digraph("cards")
    if picture.title_position:
        graph.attr(layout="nop2", outputorder="edgesfirst")  # nop2 keeps the given positions
        if picture.title:
            where = _point(picture.title_position)
            graph.node("title", _title(picture.title), id="title", shape="plain", pos=where)
    else:
        graph.attr(rankdir="TB" if picture.downward else "LR")
        if picture.title:  # a graph has one label, so the title belongs to an unseen frame
            cards.name = "cluster_cards"
            cards.attr(label=_title(picture.title), labelloc="t", peripheries="0", id="title")
    for card in picture.cards:
        cards.node(card.id, id=card.id, **_card_style(card, scale))
    graph.subgraph(cards)
    for count, (heading, point) in enumerate(picture.headings):
        label = f"<{_text(heading, INK['note'], size=13)}>"
        graph.node(f"heading{count}", label, shape="plain", pos=_point(point))

    arrow_scale = Scale(arrow.gradient for arrow in picture.arrows)
    for arrow in picture.arrows:
        style = _arrow_style(arrow, arrow_scale)
        graph.edge(arrow.tail.id, arrow.head.id, id=arrow.id, **style)
        if arrow.label_position:
            name, where = f"{arrow.id}_label", _point(arrow.label_position)
            graph.node(name, id=name, pos=where, **_tag_style(arrow, style))
    return graph
