"""docs/reference.md lists every public name. Run this module to bring it up to date."""

import importlib
import inspect
from pathlib import Path

import numpy as np

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
MARK = "<!-- generated -->\n"
MODULES = {
    "tg": "tinygrad_rl",
    "nn": "tinygrad_rl.nn",
    "nn.functional": "tinygrad_rl.nn.functional",
    "nn.distributions": "tinygrad_rl.nn.distributions",
    "nn.init": "tinygrad_rl.nn.init",
    "optim": "tinygrad_rl.optim",
    "optim.lr_scheduler": "tinygrad_rl.optim.lr_scheduler",
    "rl": "tinygrad_rl.rl",
    "tg.plots": "tinygrad_rl.training.plots",
    "tinygrad_rl.testing": "tinygrad_rl.testing",
}
#: What the calls return: users meet these classes, and never import them.
RESULTS = [
    "derivation.derivation.Derivation",
    "derivation.sheet.Sheet",
    "drawing.drawing.Drawing",
    "checking.report.Report",
    "compiler.step.Step",
    "training.history.History",
    "training.runs.Runs",
    "rl.evaluation.Evaluation",
]


#: Members that only the package itself calls.
INTERNAL = """forward function of environment check_fits pack blank features index
    pack_any from_numbers from_packed fit console_text blocks_after_forward_pass add_skip
    or_raise"""


class Shown(str):
    __repr__ = str.__str__


def call_of(thing):
    if isinstance(thing, property) or (inspect.isclass(thing) and issubclass(thing, Exception)):
        return ""
    if inspect.isclass(thing) and thing.__init__ is object.__init__:
        return "()"
    parameters = inspect.signature(thing.__init__ if inspect.isclass(thing) else thing).parameters
    plain = [
        p.replace(annotation=p.empty, default=Shown(p.default.__name__))
        if callable(p.default) and p.default is not p.empty
        else p.replace(annotation=p.empty)
        for p in parameters.values()
        if p.name not in ("self", "cls")
    ]
    return str(inspect.Signature(plain))


def row(name, thing):
    if thing in (list, dict) or isinstance(thing, np.ufunc):
        other = f"np.{thing.__name__}" if isinstance(thing, np.ufunc) else thing.__name__
        return f"| `{name}` | Another name for `{other}`. |\n"
    assert thing.__doc__, f"{name} has no docstring"
    summary = " ".join(inspect.cleandoc(thing.__doc__).split("\n\n")[0].split())
    return (
        f"| `{name}{call_of(thing)}` | " + summary.replace("``", "`").replace("|", "\\|") + " |\n"
    )


def members_of(cls, seen):
    """Return the documented methods and properties that no class before has listed."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("tinygrad_rl")]
    for base in own:
        for name, member in vars(base).items():
            member = getattr(member, "__func__", member)
            usable = inspect.isfunction(member) or isinstance(member, property)
            if usable and member.__doc__ and name[0] != "_" and (base, name) not in seen:
                seen.add((base, name))
                if (
                    name not in INTERNAL.split()
                    and inspect.getattr_static(cls, name) is vars(base)[name]
                ):
                    yield f"{cls.__name__}.{name}", member


def table(title, things, seen):
    text = f"\n## {title}\n\n| Name | What it does |\n|---|---|\n"
    for name, thing in things:
        text += row(name, thing)
        if inspect.isclass(thing):
            text += "".join(row(*member) for member in members_of(thing, seen))
    return text


def public_names(module):
    here = [n for n, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__]
    return getattr(module, "__all__", [name for name in here if name[0] != "_"])


def page():
    text, seen = PAGE.read_text("utf-8").partition(MARK)[0] + MARK, set()
    for title, path in MODULES.items():
        module = importlib.import_module(path)
        things = [(name, getattr(module, name)) for name in public_names(module)]
        things = [pair for pair in things if callable(pair[1]) and pair[1] not in seen]
        seen.update(thing for _, thing in things)
        # Base classes come first, so that shared methods are listed under them.
        things.sort(key=lambda pair: len(getattr(pair[1], "__mro__", ())))
        text += table(f"`{title}`", things, seen)
    text += "\n## What the calls return\n\n| Name | What it does |\n|---|---|\n"
    for path in RESULTS:
        module, _, name = path.rpartition(".")
        cls = getattr(importlib.import_module(f"tinygrad_rl.{module}"), name)
        text += "".join(row(*member) for member in members_of(cls, set()))
    return text


def test_the_reference_is_current():
    assert PAGE.read_text("utf-8") == page()


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
