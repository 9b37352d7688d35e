"""Pictures of graphs, derivations and findings."""

from tinygrad_rl.drawing.drawing import FORMATS, Drawing, draw

__all__ = ["FORMATS", "Drawing", "draw"]
