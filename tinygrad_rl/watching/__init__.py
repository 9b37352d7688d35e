"""``tg.watch``: what goes wrong over many steps, which no one graph can show.

``hooks.py`` hears from the engine, and ``steps.py`` finds the steps in that. ``measurements.py``
measures a few of them, ``symptoms.py`` judges the samples with ``step_size.py`` and ``rewards.py``,
and ``run.py`` is what the user holds.
"""

from tinygrad_rl.watching.measurements import Sample
from tinygrad_rl.watching.run import Watch, watch

__all__ = ["Sample", "Watch", "watch"]
