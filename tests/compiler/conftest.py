import pytest

from tinygrad_rl.compiler.runtime import variant


@pytest.fixture(params=["native", "NumPy"])
def each_runner(request, monkeypatch):
    if request.param == "NumPy":
        monkeypatch.setattr(variant, "_can_be_native", lambda program: False)
