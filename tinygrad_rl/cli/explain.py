"""``tinygrad-rl explain``: derive, update, draw and diagnose one weight."""

from __future__ import annotations

import argparse
import re
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

import tinygrad_rl as tg
from tinygrad_rl.cli import typed
from tinygrad_rl.derivation import Derivation, ElementGraph
from tinygrad_rl.derivation.choice import names_a_whole
from tinygrad_rl.derivation.notation import NOTATIONS
from tinygrad_rl.errors import ArgumentError

if TYPE_CHECKING:
    from tinygrad_rl.cli.lesson import Lesson, MatrixLesson
    from tinygrad_rl.cli.scenario import Scenario

MOST_STEPS = 10_000


def register(commands: argparse._SubParsersAction[Any]) -> None:
    """Add the subcommand and its options."""
    parser = commands.add_parser(
        "explain",
        help="derive the gradient of one weight, and update it",
        description="Print the forward pass, the chain rule for one weight, and its deep "
        "Q-learning update. With no options, that is w_111 of the 2-2-1 reference network.",
    )
    parser.set_defaults(run=run)
    network, update, shown = add_options(parser)
    add = network.add_argument
    add("--seed", type=int, help="draw the weights from this seed")
    add("--checkpoint", metavar="PATH", help="use an agent that train saved")
    add("--action", type=int, help="the agent's action (default: the greedy one)")
    update.add_argument(
        "--after", type=int, default=0, metavar="N", help="first take N steps on this experience"
    )
    add, medium = shown.add_argument, shown.add_mutually_exclusive_group().add_argument
    add("--code", action="store_true", help="print that backward pass as NumPy, and nothing else")
    add("--diagnose", action="store_true", help="also look for dead units, NaNs and the like")
    add("--without-answers", action="store_true", help="leave blanks, as an exercise")
    medium("--ascii", action="store_true", help="print ASCII only")
    medium("--latex", action="store_true", help="print a LaTeX document")
    add("--draw", metavar="FILE", help="draw to .svg, .png, .pdf, .dot or .html")
    add("--view", choices=("neurons", "ops"), help="what --draw shows (default neurons)")


def add_options(parser: argparse.ArgumentParser) -> tuple[Any, Any, Any]:
    """Add the options that ``exercise`` has too, and return their groups."""
    parser.add_argument(
        "weight",
        nargs="?",
        metavar="WEIGHT",
        help="w_111, b_21, w_1_12_3, y_01, or w_1 for a whole matrix",
    )

    network = parser.add_argument_group("the network")
    add = network.add_argument
    add("--layers", nargs="+", metavar="N", help="sizes from the inputs to the outputs: 4,8,2")
    add("--activation", metavar="NAME", help="sigmoid (default), tanh, relu, leaky_relu, sign, ...")
    add("--output-activation", metavar="NAME", help="default: linear, or sigmoid after sigmoids")
    add("--weights", nargs="+", metavar="W", help="your own: w_111 w_112 w_121 ... w_211 ...")
    add("--biases", nargs="+", metavar="B", help="your own: b_11 b_12 ... b_21 ...")
    add("--input", "--state", nargs="+", metavar="X", help="the input or the state: 1,0.5")
    add("--output", type=int, metavar="J", help="which output is Q, from 1 (default 1)")

    update = parser.add_argument_group("the experience and the update")
    add, future = update.add_argument, update.add_mutually_exclusive_group().add_argument
    add("--reward", type=typed.number, metavar="R", help="default 1")
    future("--next-q", type=typed.number, metavar="Q", help="the best next value (default 0.8)")
    future("--next-state", "--next-input", nargs="+", metavar="X", help="take it from this state")
    future("--terminated", action="store_true", help="the episode ended, so there is none")
    add("--discount", type=typed.number, metavar="X", help="default 0.9")
    add("--lr", type=typed.number, metavar="X", help="the step size (default 0.5)")
    add("--momentum", type=typed.number, default=0.0, metavar="X", help="default 0")

    group = parser.add_argument_group("what to show")
    add = group.add_argument
    add("--notation", type=str.lower, choices=NOTATIONS, default="yang-ying", help="whose letters")
    add("--paths", type=int, default=5, metavar="N", help="how many paths to list (default 5)")
    add("--digits", type=int, default=4, metavar="N", help="significant digits (default 4)")
    add("--matrix", action="store_true", help="derive whole tensors, in matrix form")
    add("--sheet", action="store_true", help="also work out the update of all weights")
    return network, update, group


def recover_weight(arguments: argparse.Namespace) -> None:
    """In ``--input 1 0.5 w_211``, the list of numbers has swallowed the weight."""
    for option in ("layers", "weights", "biases", "input", "next_state"):
        words = getattr(arguments, option)
        named = words and len(words) > 1 and re.fullmatch(r"(?!inf|nan)[^\W\d].*", words[-1], re.I)
        if named and arguments.weight is None:
            arguments.weight = words.pop()


def _loss(scenario: Scenario, q: tg.Tensor) -> tg.Tensor:
    """½δ² with a constant target. Its gradient is the lecture's δ · ∂Q/∂w."""
    next_q = np.asarray(scenario.next_q or 0.0, q.dtype)
    target = tg.rl.td_target(scenario.reward, next_q, scenario.terminated, scenario.discount)
    return tg.rl.td_loss(q, target)


def _most_telling(graph: ElementGraph) -> Any:
    """A trained network's w_111 often has gradient 0, so take the first layer's largest."""
    first = next(
        quantity
        for quantity in graph.quantities.values()
        if isinstance(quantity.node, tg.Parameter) and quantity.node.requires_grad
    )
    return first.at(int(np.argmax(np.abs(graph.gradient(first)))))


def lesson_of(
    arguments: argparse.Namespace, scenario: Scenario, rows: int = 24
) -> Lesson | MatrixLesson:
    """Work out what the options ask of a scenario. A sheet has up to so many rows."""
    from tinygrad_rl.cli.lesson import Lesson, MatrixLesson

    if scenario.reward is None and (arguments.sheet or arguments.after):
        raise ArgumentError("An update needs an experience: give --reward and --next-state.")
    optimizer = tg.optim.SGD(scenario.network.parameters(), scenario.lr, arguments.momentum)
    for _ in range(arguments.after):
        optimizer.minimize(_loss(scenario, scenario.q()))
    if arguments.after:
        scenario.description += f" Steps taken on this experience so far: {arguments.after:,}."

    q, weight, notation = scenario.q(), arguments.weight, arguments.notation
    graph = ElementGraph(q, notation=notation)
    loss = None if scenario.reward is None else _loss(scenario, q)
    findings = tg.diagnose(q) if arguments.diagnose else None
    in_matrix_form = arguments.matrix or arguments.code or (weight and names_a_whole(graph, weight))
    sheet = None
    if loss is not None and (arguments.sheet or not in_matrix_form):
        sheet = tg.explain_step(loss, optimizer, weights=rows, notation=notation)
    if in_matrix_form:
        whole = tg.explain(q if loss is None else loss, weight and [weight], notation=notation)
        return MatrixLesson(scenario, whole, sheet, findings, q)
    if weight is None:
        weight = _most_telling(graph) if arguments.checkpoint else "w_111"
    derivation = Derivation(graph, weight, paths=arguments.paths)
    return Lesson(scenario, derivation, sheet, arguments.sheet, findings, q)


@np.errstate(all="ignore")  # an overflow shows as inf in the working, where --diagnose finds it
def run(arguments: argparse.Namespace) -> None:
    """Do all that can fail before anything is printed."""
    from tinygrad_rl.cli.scenario import scenario_of

    recover_weight(arguments)
    if arguments.view and not arguments.draw:
        raise ArgumentError("--view needs --draw FILE.")
    if not 0 <= arguments.after <= MOST_STEPS:
        raise ArgumentError(f"--after must be from 0 to {MOST_STEPS:,}, and got {arguments.after}.")
    others = ("draw", "latex", "sheet", "diagnose", "without_answers")
    if arguments.code and any(getattr(arguments, name) for name in others):
        raise ArgumentError("--code prints code alone. Ask for the rest with --matrix.")
    lesson = lesson_of(arguments, scenario_of(arguments))
    derivation, highlight = lesson.derivation, None
    if isinstance(derivation, Derivation):
        highlight = derivation.variable.quantity.node, derivation.variable.index
    elif arguments.code:
        print(derivation.code(), end="", flush=True)
        return
    page = lesson.without_answers() if arguments.without_answers else lesson
    if arguments.latex:
        text = page.latex(document=True, digits=arguments.digits)
    else:
        text = page.console_text(ascii=arguments.ascii, digits=arguments.digits)
    if arguments.draw is not None:
        drawing = tg.draw(
            lesson.q,
            view=arguments.view or "neurons",
            highlight=highlight,
            notation=arguments.notation,
            digits=arguments.digits,
            findings=lesson.findings or (),
        )
        (drawing.without_answers() if arguments.without_answers else drawing).save(arguments.draw)
    print(text, flush=True)
    if arguments.draw:
        print(f"Drew {arguments.draw}", file=sys.stderr)
