"""``tinygrad-rl exercise``: numbered variants of what ``explain`` works out, each with its key."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tinygrad_rl.cli import explain, typed
from tinygrad_rl.derivation import Derivation
from tinygrad_rl.derivation.questions import given
from tinygrad_rl.derivation.sheet import MOST_ROWS
from tinygrad_rl.errors import ArgumentError, LimitError
from tinygrad_rl.typesetting.document import Prose
from tinygrad_rl.typesetting.worked import Page

if TYPE_CHECKING:
    from tinygrad_rl.cli.lesson import Lesson, MatrixLesson

MOST_VARIANTS, _TRIES = 1000, 200
#: The most layers, and units in one. A key writes no more numbers of a layer.
_LARGEST = 6
#: Numbers to work with by hand. None is 0, which would let a student skip a term.
_TENTHS = [k / 10 for k in range(-9, 10) if k]
_INPUTS, _REWARDS = [-2, -1, -0.5, 0.5, 1, 2], [-1, -0.5, 0.5, 1, 2]
_GAP = Prose([], heading=True)
#: The least size of an answer: it must show in three decimals.
_LEAST = 0.002
#: What a student may not know by heart, by its name in the formulas.
_DEFINITIONS = {
    "σ": "1/(1 + exp(−x))",
    "relu": "max(x, 0)",
    "leaky_relu": "max(x, 0.01·x)",
    "softplus": "log(1 + exp(x))",
    "silu": "x/(1 + exp(−x))",
    "gelu": "x·(1 + tanh(0.7979·(x + 0.04472·x³)))/2",
}


def register(commands: argparse._SubParsersAction[Any]) -> None:
    """Add the subcommand and its options."""
    parser = commands.add_parser(
        "exercise",
        help="write variants of an exercise and their answer keys, as LaTeX",
        description="Write exercise-01.tex, key-01.tex and so on. Each variant draws its own "
        "weights, biases, input, reward and next value, but for those that you give.",
    )
    add = parser.add_argument_group("the variants").add_argument
    add("--out", required=True, metavar="DIR", help="the folder to write to")
    add("--variants", type=typed.count, default=1, metavar="N", help="how many (default 1)")
    add("--seed", type=typed.seed, default=0, help="the same seed gives the same variants")
    add("--overwrite", action="store_true", help="replace files of the same names")
    explain.add_options(parser)
    parser.set_defaults(run=run, checkpoint=None, action=None, after=0, code=False, diagnose=False)


def _lessons(arguments: argparse.Namespace) -> Iterator[Lesson | MatrixLesson]:
    """Yield sound variants that all differ. Asking for more leaves the first ones as they were."""
    from tinygrad_rl.cli.scenario import scenario_of

    rng, seen = np.random.default_rng(arguments.seed), set()
    network: Any = scenario_of(arguments).network
    layers = network.layers
    widest = max(max(layer.weight.shape) for layer in layers)
    if max(widest, len(layers)) > _LARGEST:
        raise LimitError(
            f"An exercise has up to {_LARGEST} layers of {_LARGEST} units, and got {len(layers)} "
            f"of up to {widest:,}. Give smaller --layers."
        )
    lists = {
        "weights": (_TENTHS, sum(layer.weight.size for layer in layers)),
        "biases": (_TENTHS, sum(layer.bias.size for layer in layers)),
        "input": (_INPUTS, layers[0].weight.shape[0]),
    }
    for number in range(1, arguments.variants + 1):
        for _ in range(_TRIES):
            drawn: dict[str, Any] = {k: list(map(str, rng.choice(*x))) for k, x in lists.items()}
            drawn["reward"] = float(rng.choice(_REWARDS))
            if not (arguments.terminated or arguments.next_state):
                drawn["next_q"] = abs(float(rng.choice(_TENTHS)))
            drawn = {k: x for k, x in drawn.items() if getattr(arguments, k) is None}
            options = argparse.Namespace(**vars(arguments) | drawn)
            scenario = scenario_of(options, origin="the weights below")
            lesson = explain.lesson_of(options, scenario, MOST_ROWS)
            if lesson.sheet is None:  # formulas alone would be the same in every variant
                options.sheet = True
                lesson = explain.lesson_of(options, scenario, MOST_ROWS)
            if str(drawn) not in seen and _is_sound(lesson, arguments.lr is not None):
                seen.add(str(drawn))
                yield lesson
                break
        else:
            raise ArgumentError(
                f"Variant {number} came out as a repeat, with an answer of about 0, or with a "
                f"step that raises the loss, in {_TRIES} draws. Fix fewer numbers, use fewer "
                "layers or another activation, set --lr, or ask for a weight that Q depends on."
            )


def _is_sound(lesson: Lesson | MatrixLesson, may_overshoot: bool) -> bool:
    """Tell whether a gradient reaches each layer and the weight, and no sum is on a kink."""
    assert lesson.sheet is not None
    graph, derivation = lesson.sheet.graph, lesson.derivation
    if lesson.sheet.new_loss >= graph.root.item() and not may_overshoot:
        return False
    sums = [x for x in graph.quantities.values() if x.role == "z"]
    sizes = [*(np.abs(x.value).min() for x in sums), *(abs(graph.gradient(x)).max() for x in sums)]
    sizes += [abs(derivation.value)] if isinstance(derivation, Derivation) else []
    return all(_LEAST <= size < 1000 for size in sizes) and bool(derivation.backprop.agrees)


@np.errstate(all="ignore")
def run(arguments: argparse.Namespace) -> None:
    """Make every page before any is written."""
    explain.recover_weight(arguments)
    if arguments.variants > MOST_VARIANTS:
        raise LimitError(f"--variants allows {MOST_VARIANTS:,}, and got {arguments.variants:,}.")
    folder, numbers = Path(arguments.out).expanduser(), range(1, arguments.variants + 1)
    files = [folder / f"{kind}-{k:02}.tex" for k in numbers for kind in ("exercise", "key")]
    if not arguments.overwrite and (taken := next(filter(Path.exists, files), None)):
        raise ArgumentError(f"{taken} exists. Choose another --out, or add --overwrite.")
    texts = []
    for number, lesson in enumerate(_lessons(arguments), 1):
        title = f"variant {number} (seed {arguments.seed})"
        task = f"Exercise, {title}. Fill in the blanks, to {arguments.digits} significant digits."
        graph = lesson.derivation.graph
        used = {node.op.symbol for node in graph.nodes if node.op}
        task += "".join(f" {f}(x) = {text}." for f, text in _DEFINITIONS.items() if f in used)
        description, *working = lesson.blocks()
        # Fewer digits are for the answers, and must not round what is given.
        exercise = Page([Prose([task]), _GAP, *lesson.questions()])
        texts.append(exercise.latex(document=True, digits=max(arguments.digits, 4)))
        key = [description, *given(graph), _GAP, *working]
        page = Page([Prose([f"Answer key, {title}."]), _GAP, *key])
        texts.append(page.latex(document=True, digits=arguments.digits))
    folder.mkdir(parents=True, exist_ok=True)
    for file, text in zip(files, texts, strict=True):
        file.write_text(text, "utf-8")
    print(f"Wrote {files[0].name} to {files[-1].name} in {folder}")
