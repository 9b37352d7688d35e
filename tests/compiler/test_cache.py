"""Machine code on disk, and life without the jit extra."""

import os
import subprocess
import sys

import numpy as np
import pytest

import tinygrad_rl as tg
from tinygrad_rl.compiler.codegen import cache, machine

PROGRAM = """
import sys
import numpy as np
import tinygrad_rl as tg

result = tg.jit(lambda x: (x * 3).sum())(np.arange(5.0)), tg.jit(np.sum)(np.ones(2))
print(*result, "tinygrad_rl.compiler.codegen.translation" in sys.modules)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TINYGRAD_RL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def start(program=PROGRAM):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", program], text=True, **pipes)


def afresh(function, x):
    machine.compiled.cache_clear()
    return tg.jit(function)(x).tolist()


def test_parallel_processes_fill_the_cache_and_a_later_one_compiles_nothing():
    for process in [start() for _ in range(3)]:
        assert process.communicate()[0].startswith("30.0 2.0")
    assert start().communicate() == ("30.0 2.0 False\n", "")


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-9], lambda x: x[:-1] + b"?"])
def test_a_damaged_file_is_replaced(folder, damage):
    afresh(np.negative, np.ones(2))
    machine.compiled.cache_clear()
    good = {path: path.read_bytes() for path in folder.iterdir()}
    for path, content in good.items():
        path.write_bytes(damage(content))
    assert afresh(np.negative, np.ones(2)) == [-1, -1]
    assert any(path.read_bytes() == content for path, content in good.items())


def test_another_compiler_does_not_take_this_ones_files(folder, monkeypatch):
    afresh(np.negative, np.ones(2))
    count = len(os.listdir(folder))
    monkeypatch.setattr(machine, "_toolchain", lambda: b"another version")
    afresh(np.negative, np.ones(2))
    assert len(os.listdir(folder)) == count + 1


def test_a_folder_that_cannot_be_made_costs_only_time(folder):
    folder.write_text("a file is in the way")
    assert afresh(np.negative, np.ones(2)) == [-1, -1]


def test_the_folder_stays_small_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(cache, "KEPT_FILES", 4)
    folder.mkdir()
    (folder / "notes.txt").touch()
    for k in range(20):
        cache.write(f"key{k}", b"code")
    assert "notes.txt" in os.listdir(folder)
    assert len(os.listdir(folder)) <= 5


def test_without_the_extra_steps_work_and_one_warning_gives_the_command():
    output, errors = start("import sys; sys.modules['llvmlite'] = None" + PROGRAM).communicate()
    assert output == "30.0 2.0 False\n"
    assert errors.count('pip install ".[jit]"') == 1
    assert errors.startswith("<string>:6:")


OBSTACLES = {
    "too old": "import llvmlite.binding as llvm; llvm.llvm_version_info = (15, 0, 7)",
    "not loadable": (
        "import ctypes; ctypes.CDLL = lambda *_, load=ctypes.CDLL, **__: load('no such library')"
    ),
    # PR_SET_MDWE: memory that was writable may never become executable.
    "not allowed to execute": "import ctypes; assert not ctypes.CDLL(None).prctl(65, 1, 0, 0, 0)",
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_steps_run_on_numpy_where_llvmlite_cannot_be_used(obstacle):
    setup = "import numpy; " + OBSTACLES[obstacle]
    if "prctl" in setup and subprocess.run([sys.executable, "-c", setup], check=False).returncode:
        pytest.skip("This system cannot forbid executable memory.")
    output, errors = start(setup + PROGRAM).communicate()
    assert output == "30.0 2.0 False\n"
    assert errors.count("running each operation with NumPy") == 1
