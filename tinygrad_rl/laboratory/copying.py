"""A copy of a function together with the model that it uses."""

import copy
import functools
from types import CellType, FunctionType
from typing import Any

from tinygrad_rl.errors import UnsupportedError
from tinygrad_rl.state import contents


def copy_with_variables(value: Any, memo: dict[int, Any]) -> Any:
    """Do ``copy.deepcopy``, but also copy the variables that the user's functions name.

    What cannot be copied, such as a module or an open file, is shared.

    >>> sizes = [1]
    >>> copy_with_variables(functools.partial(list.append, sizes), {})(2)
    >>> sizes
    [1]
    """
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, functools.partial):
        func, *args = (copy_with_variables(x, memo) for x in (value.func, *value.args))
        keywords = {name: copy_with_variables(x, memo) for name, x in value.keywords.items()}
        return functools.partial(func, *args, **keywords)
    if isinstance(value, FunctionType):
        return _function_copy(value, memo)
    known = len(memo)
    try:
        return copy.deepcopy(value, memo)
    except (TypeError, UnsupportedError):
        while len(memo) > known:  # these copies are half made
            memo.popitem()
        return value


def _function_copy(function: FunctionType, memo: dict[int, Any]) -> FunctionType:
    is_users = contents.is_users(function)
    if not is_users and not hasattr(function, "__wrapped__"):
        return function
    variables, closure = function.__globals__, function.__closure__ or ()
    namespace = memo.setdefault(id(variables), dict(variables)) if is_users else variables
    cells = tuple(memo.setdefault(id(cell), CellType()) for cell in closure)
    twin = memo[id(function)] = FunctionType(function.__code__, namespace, None, None, cells)
    vars(twin).update(vars(function))
    for name in variables.keys() & contents.names_in(function.__code__) if is_users else ():
        namespace[name] = copy_with_variables(variables[name], memo)
    contents.copy_captured(function, twin, lambda x: copy_with_variables(x, memo))
    return twin
