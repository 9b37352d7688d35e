"""Which boxes leave the chain of steps, to stand above or below it."""

from collections.abc import Mapping

from tinygrad_rl.drawing.picture import Arrow, Box, Picture

_TALL = 10  # rows of a heat map. A box with such images has no room above or below it.


def set_weights_aside(picture: Picture) -> None:
    """Put weights above and below the first step that reads them, so that the chain is short."""
    into, out_of = picture.arrows_by_box()
    for box, arrows in into.items():
        if any(line.grid and line.grid.cells.shape[1] > _TALL for line in box.lines):
            continue
        own = [x for x in arrows if not into[x.tail] and out_of[x.tail][0] is x]
        if len(own) == len(arrows) > 0:  # the chain starts here, with an input on the left
            own.remove(next((x for x in own if x.tail.kind == "constant"), own[0]))
            if len(own) == 1 and all(len(out_of[x.tail]) == 1 for x in arrows):
                continue
        own = [x for x in own if sum(other.tail is x.tail for other in arrows) == 1]
        # Another reader in the same column would be reached through the boxes between.
        if any(len(out_of[x.tail]) > 1 for x in own):
            later = _reached_from(box, out_of)
            own = [x for x in own if all(other.head in later for other in out_of[x.tail])]
        own.sort(key=lambda arrow: arrow.tail.kind == "constant")
        inputs_only = all(arrow.tail.kind == "constant" for arrow in own)
        for arrow, side in zip(own, (-1, 1) if inputs_only else (1, -1), strict=False):
            arrow.side = side


def _reached_from(box: Box, out_of: Mapping[Box, list[Arrow]]) -> set[Box]:
    found, waiting = {box}, [box]
    while waiting:
        heads = {arrow.head for arrow in out_of[waiting.pop()]} - found
        found |= heads
        waiting += heads
    return found
