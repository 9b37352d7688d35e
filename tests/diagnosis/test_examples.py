"""The programs for slides are healthy. Those that train are watched in tests/examples."""

import importlib
from pathlib import Path

import pytest

import tinygrad_rl as tg

SLIDES = sorted(path.stem for path in (Path(__file__).parents[2] / "examples/slides").glob("*.py"))


@pytest.mark.parametrize("name", SLIDES)
def test_a_slide_gives_no_finding(name):
    assert not tg.diagnose(importlib.import_module(f"examples.slides.{name}").loss)
