"""A picture as an exercise: what is given stays, and every other number becomes a blank."""

from collections.abc import Iterable

from tinygrad_rl.drawing.picture import Arrow, Box, Picture, Row
from tinygrad_rl.typesetting.style import TEXT


def blank_out(picture: Picture) -> None:
    """Take the answers out of a picture, before its layout can follow their sizes."""
    parts: list[Box | Arrow] = [*picture.boxes, *picture.arrows]
    for part in parts:
        part.lines, part.gradient = _blanked(part.lines, isinstance(part, Arrow)), None
    for arrow in picture.arrows:
        arrow.details = _blanked(arrow.details, True)
    picture.notes = [note for note in picture.notes if note.role == "note"]


def _blanked(lines: Iterable[Row], on_arrow: bool) -> list[Row]:
    rows = []
    for line in lines:
        if line.given or line.role in ("name", "note"):
            rows.append(line)
        elif line.symbol or on_arrow:
            start = "× " * line.text.startswith("× ")
            rows.append(Row(line.role, line.symbol, start + TEXT.blank, line.bold))
    return rows
