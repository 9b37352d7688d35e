"""Stage 2: find what a step reads from outside, and check it on each call."""

from tinygrad_rl.compiler.guards.guarded import guarded_trace
from tinygrad_rl.compiler.guards.guards import guard_value, write_guards

__all__ = ["guard_value", "guarded_trace", "write_guards"]
