"""Pictures of graphs, derivations and findings.

One of the ``views`` says what a ``picture`` shows, with its tensors as ``grids``. ``layout`` places
its parts, and ``output`` writes it. The ``stepper`` adds slides and derivations, to make a page.
``blanks`` makes a picture an exercise, and ``builds`` a series of slides.
"""

from tinygrad_rl.drawing.drawing import FORMATS, Drawing, draw

__all__ = ["FORMATS", "Drawing", "draw"]
