"""Tracing a step under watch."""

from collections.abc import Callable
from typing import Any

from tinygrad_rl import trees
from tinygrad_rl.compiler.guards import guards
from tinygrad_rl.compiler.guards.watching import Seen, Watcher
from tinygrad_rl.compiler.tracing import refusals
from tinygrad_rl.compiler.tracing.leaves import is_input, is_leaf
from tinygrad_rl.compiler.tracing.trace import Call, Trace, trace


def guarded_trace(
    function: Callable[..., Any], call: Call, *, own_only: bool = False, **options: Any
) -> tuple[Trace, list[tuple[str, Seen]]]:
    """Return a step's program, and what it has read from outside."""
    earlier, programs = None, []
    for _ in range(2):
        watcher = Watcher([function, *[x for x in trees.flatten(call, is_leaf) if not is_input(x)]])
        try:
            programs.append(trace(function, call, watcher, **options))
        finally:
            reads = guards.outside_reads(watcher, earlier)
            changes = guards.undo_changes(reads)
        if changes:
            raise refusals.changed_state(" and ".join(dict.fromkeys(changes)))
        if any(seen.has_graph for _, seen in reads):
            raise refusals.outside_graph()
        earlier = watcher
    if programs[0].fingerprint() != programs[1].fingerprint():
        raise refusals.changed_state("two runs on the same arguments computed different things")
    return programs[1], reads
