"""docs/operations.md lists what the tables hold. Run this module to bring it up to date."""

import textwrap
from pathlib import Path

from tinygrad_rl.operation import PRIMITIVES
from tinygrad_rl.ops.failures import name_of
from tinygrad_rl.ops.registry import DIFFERENTIABLE, SCIPY_SPECIAL, VALUE_ONLY

PAGE = Path(__file__).parents[2] / "docs" / "operations.md"
MARK = "<!-- generated -->\n"
FAMILIES = {
    "Elementwise": ["operation", "elementwise", "choices", "activations"],
    "Reductions and running totals": ["reductions", "spread", "scans", "ordering"],
    "Sampled curves": ["sampled_curves"],
    "Indexing and shapes": ["indexing", "shapes", "joining", "patterns"],
    "Products and linear algebra": ["matmul", "products", "linalg", "decompositions"],
}
OUR_OWN = "sigmoid relu leaky_relu softplus softmax log_softmax logsumexp scatter_add"


def section(title, names, preface=""):
    listed = ", ".join(f"`{name}`" for name in sorted(set(names)))
    return f"\n## {title}\n\n{textwrap.fill(preface + listed, 100)}\n"


def family_of(ours):
    module = "matmul" if getattr(ours, "kind", "") == "linalg" else ours.__module__.split(".")[-1]
    return next(title for title, modules in FAMILIES.items() if module in modules)


def page():
    text = PAGE.read_text("utf-8").partition(MARK)[0] + MARK
    for title in FAMILIES:
        functions = [f for f, ours in DIFFERENTIABLE.items() if family_of(ours) == title]
        text += section(title, map(name_of, functions))
    text += section("SciPy", [*SCIPY_SPECIAL, "digamma"], "These ufuncs of `scipy.special`: ")
    text += section("Beyond NumPy", [f"tg.{name}" for name in OUR_OWN.split()])
    text += section("Plain results", map(name_of, VALUE_ONLY), "These have no gradient to lose: ")
    return text + section("Primitives", PRIMITIVES, "All of the above are composed of these: ")


def test_the_page_of_operations_is_current():
    assert PAGE.read_text("utf-8") == page()


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
