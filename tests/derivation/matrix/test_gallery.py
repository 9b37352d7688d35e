"""The gallery's derivations. Run as a module, this file writes them anew."""

import re
import runpy
from pathlib import Path

import pytest

import tinygrad_rl as tg
from tests.derivation.matrix.reader import assert_true_as_written

ROOT = Path(__file__).parents[3]
PAGE = ROOT / "docs" / "gallery-derivations.md"
SLIDE = re.compile(r"(?ms)(\(\.\./(examples/slides/\w+\.py)\)[^`]*```text\n)(.*?)^```$")


def derivation_of(program):
    return tg.explain(runpy.run_path(str(ROOT / program))["loss"])


def slides():
    return {match[2]: match[3] for match in SLIDE.finditer(PAGE.read_text("utf-8"))}


@pytest.mark.parametrize(
    "program", sorted(ROOT.glob("examples/slides/[a-z]*.py")), ids=lambda x: x.stem
)
def test_a_slide_is_what_its_program_prints_and_is_true_and_short(program):
    d = derivation_of(program)
    assert slides()[program.relative_to(ROOT).as_posix()] == d.text() + "\n"
    assert len(d.text().splitlines()) <= 25
    assert d.backprop.agrees and d.finite_differences.agrees
    assert_true_as_written(d)


if __name__ == "__main__":
    fresh = SLIDE.sub(lambda m: f"{m[1]}{derivation_of(m[2]).text()}\n```", PAGE.read_text("utf-8"))
    PAGE.write_text(fresh, "utf-8")
