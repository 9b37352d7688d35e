import gc
import os
import tempfile

from hypothesis import HealthCheck, settings

# Small matrices gain nothing from BLAS threads, and parallel test workers would fight over them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("MPLBACKEND", "Agg")
_JIT_CACHE = tempfile.TemporaryDirectory(prefix="tinygrad_rl-tests-")
os.environ["TINYGRAD_RL_CACHE"] = _JIT_CACHE.name

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=25, derandomize=True, **_COMMON)
settings.register_profile("thorough", max_examples=1000, **_COMMON)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # or each full collection would walk through thousands of tests
