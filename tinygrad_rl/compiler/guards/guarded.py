"""Tracing a step under watch, for its program and its reads, or the reason why there is none."""

import dataclasses
from collections.abc import Callable
from typing import Any

from tinygrad_rl import trees
from tinygrad_rl.compiler.guards.changes import undo_changes
from tinygrad_rl.compiler.guards.reads import Seen
from tinygrad_rl.compiler.guards.watcher import Watcher
from tinygrad_rl.compiler.tracing import error_handling, refusals
from tinygrad_rl.compiler.tracing.leaves import is_input, is_leaf
from tinygrad_rl.compiler.tracing.trace import Call, Trace, trace


def guarded_trace(
    function: Callable[..., Any], call: Call, *, own_only: bool = False, **options: Any
) -> tuple[Trace, list[Seen]]:
    """Return a step's program, and what it has read from outside. Nothing there has changed.

    Raises ``RunEagerly`` if only an eager run would do all that the step says, and with
    ``own_only`` also before any code of the user's runs. Other ``TraceError``s are refusals.
    """
    fixed = [leaf for leaf in trees.flatten(call, is_leaf) if not is_input(leaf)]
    _check_containers(call)
    error_handling.require_float_errors_ignored()
    reads, programs = None, []
    for _ in range(2):
        watcher = Watcher(function, fixed, reads, own_only=own_only)
        reads = watcher.reads
        try:
            programs.append(trace(function, call, watcher, **options))
        finally:
            outside = reads.outside()
            changes = undo_changes(outside)
        if changes:
            raise refusals.changed_state(" and ".join(dict.fromkeys(changes)))
        if any(seen.has_graph for seen in outside):
            raise refusals.outside_graph()
        if not watcher.ran_users_code:
            return programs[0], outside
    # The second run is a net beneath the allow-list, for the user's code that is not repeatable.
    if programs[0].fingerprint() != programs[1].fingerprint():
        raise refusals.changed_state("two runs on the same arguments computed different things")
    return programs[1], outside


def _check_containers(tree: Any) -> None:
    """A program is given the items of a batch. What else the batch holds would be left behind."""
    members = trees.children(tree, is_leaf)
    if members is None:
        return
    fields = members if dataclasses.is_dataclass(tree) else ()
    attributes = getattr(tree, "__dict__", {})
    if attributes is not tree and (extra := [name for name in attributes if name not in fields]):
        raise refusals.run_eagerly(
            f"is given a {type(tree).__name__} that holds .{extra[0]} besides its fields or items"
        )
    for member in members.values():
        _check_containers(member)
