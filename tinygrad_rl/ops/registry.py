"""Which of our functions stands in for which of NumPy's."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])

#: Our version of each differentiable NumPy function and ufunc. One may return NotImplemented for a
#: variant that it has no derivative for.
DIFFERENTIABLE: dict[Callable[..., Any], Callable[..., Any]] = {}

#: The same for the ufuncs of ``scipy.special``. They go by name, so that SciPy need not be loaded.
SCIPY_SPECIAL: dict[str, Callable[..., Any]] = {}

#: Functions that give flags, positions, sizes or fresh arrays. No gradient can be lost in them, so
#: they run on the plain values and return plain values.
VALUE_ONLY: frozenset[Callable[..., Any]] = frozenset(
    getattr(np, name)
    for names in (
        "equal not_equal less less_equal greater greater_equal isclose allclose array_equal",
        "array_equiv isfinite isinf isnan isneginf isposinf signbit isreal iscomplex isin",
        "isrealobj iscomplexobj logical_and logical_or logical_xor logical_not all any",
        "argmax argmin nanargmax nanargmin argsort argpartition argwhere nonzero flatnonzero",
        "count_nonzero searchsorted digitize lexsort shape ndim size result_type can_cast",
        "zeros_like ones_like empty_like array2string array_repr array_str",
        "diag_indices_from tril_indices_from triu_indices_from",
    )
    for name in names.split()
)


def implements(*numpy_functions: Callable[..., Any]) -> Callable[[Function], Function]:
    """Register the decorated function as the differentiable version of NumPy's."""

    def register(function: Function) -> Function:
        DIFFERENTIABLE.update(dict.fromkeys(numpy_functions, function))
        return function

    return register


def implements_for_reals(numpy_function: Callable[..., Any]) -> Callable[[Function], Function]:
    """Like ``implements``, but leave to NumPy the complex values that a compiled step may have."""

    def register(function: Function) -> Function:
        @functools.wraps(function)
        def for_reals(*args: Any, **kwargs: Any) -> Any:
            is_complex = any(x.dtype.kind == "c" for x in args if hasattr(x, "ndim"))
            return NotImplemented if is_complex else function(*args, **kwargs)

        DIFFERENTIABLE[numpy_function] = for_reals
        return function

    return register


def our_ufunc(ufunc: np.ufunc) -> Callable[..., Any] | None:
    """Return the differentiable version of a ufunc of NumPy's or of SciPy's, if there is one."""
    ours = DIFFERENTIABLE.get(ufunc)
    if ours is None and ufunc.__name__ in SCIPY_SPECIAL:
        is_scipys = getattr(sys.modules.get("scipy.special"), ufunc.__name__, None) is ufunc
        return SCIPY_SPECIAL[ufunc.__name__] if is_scipys else None
    return ours
