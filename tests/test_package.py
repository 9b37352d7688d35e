import subprocess
import sys

import tinygrad_rl as tg

HEAVY = "graphviz pygraphviz gymnasium safetensors matplotlib tqdm llvmlite loky hypothesis"
HEAVY += " filelock psutil pypdf"


def test_importing_the_package_loads_no_dependency_but_numpy():
    program = "import sys; from tinygrad_rl import nn, optim, rl; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout
    assert {"numpy", *HEAVY.split()} & set(loaded.split()) == {"numpy"}


def test_every_public_name_exists_and_is_documented():
    assert [name for name in tg.__all__ if not getattr(tg, name).__doc__] == []
