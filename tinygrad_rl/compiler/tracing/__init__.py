"""Stage 1: run a step on tracers, and record its program.

``trace`` runs it, ``traced`` is the tracer, and ``program`` and ``tape`` hold what it records. For
``tg.scan``, read ``forward_scan``, ``bodies`` and ``backward_scan``; for draws, ``generators``.
"""
