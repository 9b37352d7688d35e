"""``jit``: trace a step, simplify it, fuse its loops, and run it as native code.

In the order of their work: ``step`` is what the user calls. ``tracing`` records the program, while
``watching`` notes what the step reads from outside. ``lowering`` turns each operation into loops,
``fusion`` groups the loops, ``planning`` gives them memory, ``source`` writes them out, and
``translation`` gives them to LLVM. ``native`` runs the result on the weights, kept in ``state``.
"""

from tinygrad_rl.compiler.step import Step, auto_jit, jit

__all__ = ["Step", "auto_jit", "jit"]
