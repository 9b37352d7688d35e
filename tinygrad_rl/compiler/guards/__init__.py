"""Stage 2: find what a step touches outside itself, and check it on each call.

Read in this order: ``links``, ``bytecode``, ``allowlist``, ``probes``, ``reads``, ``lines``,
``watcher``, ``changes``, ``guarded``, ``conditions``.
"""

from tinygrad_rl.compiler.guards.conditions import guard_value, write_guards
from tinygrad_rl.compiler.guards.guarded import guarded_trace

__all__ = ["guard_value", "guarded_trace", "write_guards"]
