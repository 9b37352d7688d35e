import pytest

from tinygrad_rl.compiler.loops import splitting
from tinygrad_rl.compiler.runtime import threads, variant


@pytest.fixture(params=["native", "NumPy"])
def each_runner(request, monkeypatch):
    if request.param == "NumPy":
        monkeypatch.setattr(variant, "_can_be_native", lambda program: False)


@pytest.fixture
def in_parts(monkeypatch):
    """Split every kernel that can be split, however small, over three threads."""
    cut = splitting._cut
    monkeypatch.setattr(splitting, "LEAST_WORK", (0, 0, 0))
    monkeypatch.setattr(splitting, "_cut", lambda *x: cut(*x) and cut(*x)._replace(overhead=0))
    monkeypatch.setattr(threads, "allowed", lambda: 3)


@pytest.fixture(params=["whole", "in parts"])
def whole_or_in_parts(request):
    if request.param == "in parts":
        request.getfixturevalue("in_parts")
