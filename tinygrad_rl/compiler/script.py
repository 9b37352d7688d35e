"""Writing the few lines of Python that run on each call, where a loop over checks is too slow."""

import re
from collections.abc import Callable
from typing import Any

#: What a script returns when it was written for another kind of call.
MISS = object()

_TEMPLATE = """\
def run(args, kwargs, {objects}):
    try:
        {checks}
    except (AttributeError, LookupError, ValueError):
        return MISS
    {body}
"""


class Script:
    """The checks that decide whether a program fits a call, and the objects that they name."""

    def __init__(self) -> None:
        self._checks: list[str] = []
        self._objects: dict[str, Any] = {"MISS": MISS}
        self._names: dict[int, str] = {}

    def name(self, value: Any) -> str:
        """Return the name under which the code can use an object."""
        if value is None or type(value) is bool:
            return repr(value)
        if id(value) not in self._names:
            self._names[id(value)] = f"known_{len(self._names)}"
            self._objects[self._names[id(value)]] = value
        return self._names[id(value)]

    def borrow(self, value: Any, expression: str) -> None:
        """Reach an object through an expression, so that the script does not keep it alive."""
        self.require(f"id({expression}) == {id(value)}")
        self.require(f"type({expression}) is {self.name(type(value))}")
        self._names[id(value)] = expression

    def add(self, line: str) -> None:
        """Add a line to the checks."""
        self._checks.append(line)

    def require(self, condition: str) -> None:
        """Add a check."""
        self.add(f"if not ({condition}): return MISS")

    @property
    def check_count(self) -> int:
        """How many lines the checks have so far."""
        return len(self._checks)

    def function(self, body: list[str], count: int | None = None) -> Callable[..., Any]:
        """Return ``run(args, kwargs)``, which makes the first or all checks, and runs a body."""
        checks, rest = "\n        ".join(self._checks[:count]), "\n    ".join(body)
        used = set(re.findall(r"\w+", f"{checks} {rest}"))
        objects = [
            f"{name}={name}" for name in self._objects if name in used
        ]  # locals are quickest
        source = _TEMPLATE.format(objects=", ".join(objects), checks=checks, body=rest)
        exec(compile(source, "<jit call>", "exec"), self._objects)
        return self._objects.pop("run")  # type: ignore[no-any-return]
