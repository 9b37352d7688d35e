from concurrent.futures import ThreadPoolExecutor

import pytest

import tinygrad_rl as tg
from tinygrad_rl.rl import locks


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(locks, "_PATIENCE", 0)


def is_open_to_others(folder, **how):
    def enter():
        with locks.one_writer(folder, **how):
            pass

    with ThreadPoolExecutor(1) as other:
        error = other.submit(enter).exception()
    assert error is None or isinstance(error, tg.ArgumentError)
    return error is None


@pytest.mark.parametrize(
    ("held", "wanted", "is_open"),
    [
        ("sweep", "sweep", False),
        ("sweep", "other/../sweep", False),
        ("sweep", "sweep/seed-1", False),
        ("sweep/seed-1", "sweep", False),
        ("sweep/seed-1", "sweep/seed-2", True),
        ("runs", "runs/pole", True),
    ],
)
def test_a_sweep_and_its_seeds_cover_each_other(held, wanted, is_open, tmp_path):
    with locks.one_writer(tmp_path / held):
        assert is_open_to_others(tmp_path / wanted) == is_open
    assert is_open_to_others(tmp_path / wanted)


def test_a_sweep_lets_its_own_workers_in(tmp_path):
    with locks.one_writer(tmp_path):
        assert is_open_to_others(tmp_path / "seed-1", for_sweep=True)


def test_a_nested_call_does_not_release_the_lock(tmp_path):
    with locks.one_writer(tmp_path):
        with locks.one_writer(tmp_path):
            pass
        assert not is_open_to_others(tmp_path)
