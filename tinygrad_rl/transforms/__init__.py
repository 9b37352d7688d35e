"""Functions that make functions: ``grad`` and its relatives, and ``vmap``. All of them nest.

``derivatives`` runs the core's walk on fresh variables. ``vmap`` runs a function on ``batched``
values, for which ``batching`` turns each primitive into one on the whole batch. ``scan`` is a loop.
"""
