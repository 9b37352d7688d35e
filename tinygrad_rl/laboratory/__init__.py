"""The lab: the stepper, alive.

An ``experiment`` is a copy of the user's ``function`` or a ``learning`` agent in its world, and a
``timeline`` moves it between updates. A ``session`` answers the front end's requests, which reach
it by the ``server`` or the ``widget``. ``opening`` has ``tg.lab``.
"""

from tinygrad_rl.laboratory.opening import Lab, lab

__all__ = ["Lab", "lab"]
