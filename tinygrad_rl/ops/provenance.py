"""Which comparison a plain array came from. It is known by the array's identity, never its values.

``x > 0`` and ``argmax`` give plain arrays, which a graph then holds as constants. With these notes
a derivation can write them as what they are. Backpropagation reads none of this.
"""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from tinygrad_rl.operation import NO_PARAMS, Operand, Params, Value


class Origin(NamedTuple):
    """The call that gave an array."""

    function: Callable[..., Any]
    operands: Sequence[Any]
    settings: Params
    dtype: np.dtype[Any]
    #: For an array that cannot report an edit, the code and the instruction that received it.
    site: tuple[CodeType, int] | None = None


#: By the id of a living array: what keeps that id true, and its origin.
ORIGINS: dict[int, tuple[Any, Origin]] = {}
#: A NumPy number has no weak references, so the latest are kept alive.
_NUMBERS: deque[int] = deque()
_MOST_NUMBERS = 64


def with_origin(value: Value, origin: Origin | None) -> Value:
    """Note where a value came from. All NumPy flags are two objects, so none has an origin."""
    key, forget = id(value), ORIGINS.pop
    if origin and isinstance(value, np.ndarray):
        ORIGINS[key] = weakref.ref(value, lambda _: forget(key, None)), origin
    elif origin and isinstance(value, np.number):
        ORIGINS[key] = value, origin
        _NUMBERS.append(key)
        if len(_NUMBERS) > _MOST_NUMBERS:
            forget(_NUMBERS.popleft(), None)
    return value


def origin_of(value: Any) -> Origin | None:
    """Return the origin of an array, or of a view that is all of one in another shape."""
    if found := ORIGINS.get(id(value)):
        return found[1]
    if type(value) is np.ndarray and (found := ORIGINS.get(id(value.base))):
        base: Any = value.base
        in_order = value.flags.c_contiguous and base.flags.c_contiguous
        if in_order and (value.size, value.dtype) == (base.size, base.dtype):
            return Origin(np.reshape, (found[1], value.shape), NO_PARAMS, value.dtype)
    return None


def passed_on(origin: Origin, copy: Value) -> Origin:
    """Give the copy of an array that array's origin, with a cast if it has another dtype."""
    if origin.dtype != copy.dtype:
        origin = Origin(np.astype, (origin, copy.dtype), NO_PARAMS, copy.dtype)
    with_origin(copy, origin)
    return origin


def as_noted(value: Any) -> Any:
    """Return an operand as a note keeps it: its origin, or else what no later edit can reach."""
    return origin_of(value) or (np.array(value) if isinstance(value, (np.ndarray, list)) else value)


def _plain(x: Any) -> Any:
    if type(x) in (list, tuple):
        return type(x)(map(_plain, x))
    return x.view(np.ndarray) if isinstance(x, Followed) else x


def _forget(edited: Any) -> None:
    for key, (held, _) in list(ORIGINS.items()):
        if isinstance(held, weakref.ref) and np.may_share_memory(_plain(held()), _plain(edited)):
            ORIGINS.pop(key, None)


def followed(value: Value, origin: Origin) -> Value:
    """Return a result in the form in which the operations on it are noted too."""
    is_number = isinstance(value, np.number)  # it stays one, to serve as a key or a count
    return with_origin(value if is_number else np.asarray(value).view(Followed), origin)


def _follow(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = function(*_plain(args), **kwargs)
    if any(isinstance(x, np.ndarray) for x in kwargs.values()) or isinstance(result, tuple):
        return result
    return followed(result, Origin(function, [*map(as_noted, args)], kwargs, result.dtype))


def _through(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: _follow(function, *args, **kwargs)


def _reshaped(x: Any, *shape: Any, **kwargs: Any) -> Any:
    return np.reshape(x, shape[0] if len(shape) == 1 else shape, **kwargs)


def _cast(x: Any, *args: Any, **kwargs: Any) -> Any:
    return x.astype(*args, **kwargs)


def _part(x: Any, index: Any) -> Any:
    return x[index]


_FOLLOWED = (np.sum, np.mean, np.any, np.all, np.reshape, np.expand_dims, np.squeeze, np.ravel)
CASTS = (np.astype, _cast, np.copy)
#: The steps that can stand between an index and the ``argmax`` whose numbers it holds.
RESHAPES = (*CASTS, np.reshape, np.expand_dims, _reshaped, _part)
_EDITS = (np.copyto, np.put, np.putmask, np.place, np.put_along_axis, np.fill_diagonal)


class Followed(np.ndarray[Any, Any]):
    """A comparison's result while a function is recorded, so that ``~m & n`` has an origin too."""

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, Operand) for x in args):
            return NotImplemented
        if method == "__call__" and not kwargs:
            return _follow(ufunc, *args)
        noted, out = [*map(as_noted, args)], kwargs.get("out", ())
        for x in args[:1] if method == "at" else out:
            _forget(x)
        result = getattr(ufunc, method)(*_plain(args), **{k: _plain(x) for k, x in kwargs.items()})
        if len(out) == 1 and out[0] is self and method == "__call__" and len(kwargs) == 1:
            return with_origin(self, Origin(ufunc, noted, NO_PARAMS, self.dtype))
        return out[0] if len(out) == 1 else result

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(issubclass(kind, Operand) for kind in types):
            return NotImplemented
        if function in _EDITS:
            _forget(args[0] if args else self)
        if args and (function in _FOLLOWED or (function is np.where and len(args) == 3)):
            return _follow(function, *args, **{k: _plain(x) for k, x in kwargs.items()})
        return super().__array_function__(function, types, args, kwargs)

    def __getitem__(self, index: Any) -> Any:
        parts = index if type(index) is tuple else (index,)
        if all(x is None or x is ... or type(x) in (int, slice) for x in parts):
            return _follow(_part, self, parts)
        return _plain(self)[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        _forget(self)
        _plain(self)[index] = value

    def __hash__(self) -> int:  # type: ignore[override]  # it may stand for a NumPy scalar
        return hash(_plain(self)[()])

    def __repr__(self) -> str:
        return repr(_plain(self)[()])

    sum, mean, any, all = _through(np.sum), _through(np.mean), _through(np.any), _through(np.all)
    astype, reshape, copy = _through(_cast), _through(_reshaped), _through(np.copy)
    T = property(_through(np.transpose))
