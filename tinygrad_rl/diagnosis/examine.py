"""``tg.diagnose``: get a graph and its gradients, and let each kind of finding look at them."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import numpy as np

from tinygrad_rl.checking import wrong_rules
from tinygrad_rl.checking.graph_function import CallSite, call_site
from tinygrad_rl.core import Tensor, as_tensor, backpropagate
from tinygrad_rl.core.expansion import expanded_nodes
from tinygrad_rl.core.graph import nodes_of
from tinygrad_rl.diagnosis.anatomy import Anatomy
from tinygrad_rl.diagnosis.broadcasts import accidental_broadcasts
from tinygrad_rl.diagnosis.findings import Finding, Findings, Kind
from tinygrad_rl.diagnosis.flow import uneven_flow
from tinygrad_rl.diagnosis.logits import squashed_twice, unreachable_targets
from tinygrad_rl.diagnosis.mixing import mixed_examples, mixed_outside_the_graph, one_target_for_all
from tinygrad_rl.diagnosis.non_finite import first_non_finite
from tinygrad_rl.diagnosis.symmetry import symmetric_units
from tinygrad_rl.diagnosis.td_errors import cut_off, gradients_through_targets
from tinygrad_rl.diagnosis.units import idle_units
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.operation import Value
from tinygrad_rl.state.recording import Recording, recording, refuse_torch

#: A fault in a loop repeats. Only this many findings of one kind are reported.
MOST_OF_A_KIND = 10


def _examine(root: Tensor, recorded: Recording) -> Iterator[Finding]:
    graph = Anatomy(nodes := expanded_nodes(root))
    grads = backpropagate(root, np.ones(root.shape, root.dtype)[()]) if root.requires_grad else {}
    non_finite = list(first_non_finite(root, nodes, grads, recorded.histories))
    targets = [*gradients_through_targets(nodes), *cut_off(root)]
    sizes: list[Finding] = []
    if not non_finite:  # sizes mean nothing once there is a NaN
        sizes = [*symmetric_units(graph, grads)] or [
            *idle_units(nodes, grads),
            *uneven_flow(nodes, grads),
        ]
    rules = [
        Finding("wrong_rule", fault.message, root if fault.node is None else fault.node)
        for fault in wrong_rules(root)
    ]
    recorded.join()  # the rest also follow the steps that no gradient flows through
    whole = Anatomy(nodes_of(root)) if recorded.histories else graph
    mixed = [*mixed_examples(whole)] or [*one_target_for_all(whole)]
    yield from (*non_finite, *accidental_broadcasts(whole), *mixed)
    squashed = [*squashed_twice(whole), *unreachable_targets(graph)]
    # An output that cannot reach its targets goes flat, and other weights would not mend that.
    sizes = [x for x in sizes if all(x.node is not other.node for other in squashed)]
    yield from (*squashed, *targets, *sizes, *rules)


@np.errstate(all="ignore")
def diagnose(loss: Tensor | Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Findings:
    """Look for the usual reasons why a network does not learn. Nothing is changed.

    Give the loss, or a function that computes it and that function's arguments. With a function,
    findings carry a file and line, and can point into code that ran under ``no_grad``.

    >>> x = Tensor([4.0, -1.0], requires_grad=True)
    >>> [finding.kind for finding in diagnose(lambda: np.sqrt(x).sum())]
    ['non_finite']
    """
    if isinstance(loss, Tensor) and not (args or kwargs):
        return _findings(loss, _examine(loss, Recording()), {})
    refuse_torch(loss, "diagnose")
    places: dict[Tensor, CallSite] = {}

    def note_place(result: Tensor) -> None:
        places[result] = call_site()

    def rerun(step: Tensor, edit: Callable[[Value], Value]) -> Tensor:
        originals = iter(places)

        def edited(result: Tensor) -> None:
            if next(originals, None) is step and result.shape == step.shape:
                result._array = edit(result.data)

        with recording(cast(Any, loss), args, kwargs, edited) as again:
            again.join()
            return as_tensor(again.result)

    root: Any = loss
    if callable(loss):
        with recording(loss, args, kwargs, note_place) as recorded:
            root = recorded.result
            found = list(_examine(root, recorded)) if isinstance(root, Tensor) else None
        if found is not None:
            if all(finding.kind != "mixing" for finding in found):
                found += mixed_outside_the_graph(root, list(places), rerun)
            return _findings(root, found, places)
        refuse_torch(root, "diagnose")
    raise ArgumentError(
        "diagnose needs a loss Tensor, or a function that returns one and its arguments, and "
        f"got {type(root).__name__}. Pass the loss itself, not its .item() or .data."
    )


def _findings(root: Tensor, found: Iterable[Finding], places: dict[Tensor, CallSite]) -> Findings:
    kept: dict[Kind, list[Finding]] = {}
    for finding in found:
        file, line = places.get(finding.node) or (None, None)
        finding = dataclasses.replace(finding, file=file, line=line)
        of_kind = kept.setdefault(finding.kind, [])
        if len(of_kind) < MOST_OF_A_KIND and str(finding) not in map(str, of_kind):
            of_kind.append(finding)
    return Findings(root, (finding for of_kind in kept.values() for finding in of_kind))
