"""``jit``: trace a step, simplify it, fuse its loops, and run it as native code.

``step`` is what the user calls, and ``policy`` decides when it is compiled. Then, in order:

1. ``tracing`` records the program.
2. ``guards`` notes what the step reads from outside, to check it on each call.
3. ``loops`` turns the operations into fused loops, splits large ones, and gives them memory.
4. ``codegen`` writes the loops out, and has LLVM make machine code of them.
5. ``runtime`` runs that on the arguments and weights, or runs the program on NumPy.

A stage imports only from earlier ones.
"""

from tinygrad_rl.compiler.step import Step, auto_jit, jit

__all__ = ["Step", "auto_jit", "jit"]
