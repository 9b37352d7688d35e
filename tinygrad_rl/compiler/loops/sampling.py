"""The basic draws, made by the same C functions that a Generator's methods call.

NumPy exports those for compiled code: see "Extending via CFFI" in its manual.
"""

import ctypes
import functools
from typing import Any

import numpy as np

_FUNCTIONS = {
    ("random", "float64"): "random_standard_uniform_fill",
    ("random", "float32"): "random_standard_uniform_fill_f",
    ("standard_normal", "float64"): "random_standard_normal_fill",
    ("standard_normal", "float32"): "random_standard_normal_fill_f",
    ("integers", "int64"): "random_bounded_uint64_fill",
    ("permutation", "int64"): "random_interval",
}


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(np.random._generator.__file__)


def addresses_for(rng: Any, method: str, dtype: np.dtype[Any]) -> Any:
    """Return the addresses of a basic draw's function and of the generator's state."""
    function = getattr(_library(), _FUNCTIONS[method, dtype.name])
    pointers = ctypes.cast(function, ctypes.c_void_p), rng.bit_generator.ctypes.bit_generator
    return np.array([pointer.value for pointer in pointers], np.uint64).view(np.int64)
