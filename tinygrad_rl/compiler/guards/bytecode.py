"""Finding in bytecode the chains of reads, such as ``self.config["gamma"]``, on each line."""

from __future__ import annotations

import collections
import dis
import functools
import types
from dataclasses import dataclass, field
from typing import Any, Literal

from tinygrad_rl.compiler.guards.links import Link, attribute

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR")
#: These leave the operands on the stack as they are.
_SKIPPED = ("EXTENDED_ARG", "PUSH_NULL", "PRECALL", "KW_NAMES", "NOP", "RESUME", "NOT_TAKEN")
_LOOKING_INSIDE = ("FORMAT_", "CONVERT_VALUE", "COMPARE_OP", "CONTAINS_OP")


@dataclass(eq=False)
class Chain:
    """A root, and the links that the code follows from it. An unknown root is a computed value."""

    scope: Literal["local", "global", "globals()", "module", "constant", "unknown"] = "unknown"
    root: Any = None
    links: list[Link] = field(default_factory=list)
    #: If the code calls the end of the chain, the arguments.
    arguments: list[Chain] | None = None
    #: Whether the code sets or deletes the last link.
    is_store: bool = False


@dataclass
class Line:
    """What one line of code reads."""

    chains: list[Chain] = field(default_factory=list)
    #: The operands of each ``is``.
    identity_tests: list[tuple[Chain, Chain]] = field(default_factory=list)
    #: Whether it formats or compares, which C code may do attribute by attribute.
    looks_inside: bool = False


@functools.lru_cache(maxsize=4096)
def lines_of(code: types.CodeType) -> dict[int | None, Line]:
    """Return what each line of a function reads."""
    reader = _Reader()
    for instruction in dis.get_instructions(code):
        reader.read(instruction)
    return dict(reader.lines)


class _Reader:
    """Follows the interpreter's stack, with a chain for each operand. What it loses is unknown."""

    def __init__(self) -> None:
        self.lines: dict[int | None, Line] = collections.defaultdict(Line)
        self._stack: list[Chain] = []
        self._stored: set[tuple[int | None, str]] = set()
        self._number: int | None = None

    def _pop(self, count: int) -> list[Chain]:
        return [self._stack.pop() if self._stack else Chain() for _ in range(count)][::-1]

    def _start(self, chain: Chain) -> Chain:
        self.lines[self._number].chains.append(chain)
        return chain

    def _extend(self, chain: Chain, link: Link) -> Chain:
        if chain.scope == "unknown" and not chain.links:
            self._start(chain)
        chain.links.append(link)
        return chain

    def read(self, instruction: dis.Instruction) -> None:
        name, argument = instruction.opname, instruction.argval
        self._number = instruction.positions and instruction.positions.lineno
        line, push = self.lines[self._number], self._stack.append
        line.looks_inside |= name.startswith(_LOOKING_INSIDE) or instruction.argrepr == "%"
        if instruction.is_jump_target:
            self._stack.clear()
        if name in _SKIPPED:
            return
        if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            push(self._start(Chain("constant", argument)))
        elif name.endswith(("_GLOBAL", "_NAME", "_DEREF")) and name != "IMPORT_NAME":
            self._variable(name, argument)
        elif "_FAST" in name:
            roots = argument if isinstance(argument, tuple) else (argument,)
            for k, root in enumerate(roots):
                self._variable("LOAD" if k and "LOAD" in name else name, root)
        elif name in _ATTRIBUTES:
            chain = self._extend(self._pop(1)[0], attribute(argument))
            chain.is_store = not name.startswith("LOAD")
            push(chain)
            if chain.is_store:
                self._stack.clear()
        elif name == "LOAD_SUPER_ATTR":
            self._pop(3)
            push(self._extend(Chain(), attribute(argument)))
        elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and instruction.argrepr == "[]"):
            owner, key = self._pop(2)
            is_named = key.scope == "constant" and type(key.root) is str and not key.links
            push(self._extend(owner, Link("item", key.root)) if is_named else Chain())
        elif name in ("CALL", "CALL_KW"):
            self._pop(name == "CALL_KW")
            callee, *callee.arguments = self._pop(argument + 1)
            if (callee.scope, callee.root, callee.links) == ("global", "globals", []):
                callee.scope = "globals()"
            push(callee if callee.scope == "globals()" and not callee.links else Chain())
        elif name == "IS_OP":
            left, right = self._pop(2)
            line.identity_tests.append((left, right))
            push(Chain())
        elif name == "IMPORT_NAME":
            level, members = self._pop(2)
            module = "." * level.root + argument
            for member in members.root or ():
                self._start(Chain("module", module, [attribute(member)]))
            self._start(Chain("module", module))
            self._stack.clear()
        elif name == "MATCH_CLASS":
            for taken in (*self._pop(1)[0].root, "__match_args__"):
                self._extend(Chain(), attribute(taken))
            self._stack.clear()
        elif name.startswith(("BINARY_", "UNARY_", "BUILD_", "FORMAT_", "CONVERT_", "COMPARE_")):
            self._pop(1 - dis.stack_effect(instruction.opcode, instruction.arg))
            push(Chain())
        else:
            self._stack.clear()

    def _variable(self, name: str, root: str) -> None:
        scope: Any = "global" if name.endswith(("_GLOBAL", "_NAME")) else "local"
        # Where a line binds a name and then uses it, the value is not yet there to see.
        is_new = (self._number, root) in self._stored
        chain = Chain() if is_new else self._start(Chain(scope, root))
        if name.startswith("LOAD"):
            self._stack.append(chain)
        else:
            chain.is_store = True
            self._stored.add((self._number, root))
            self._stack.clear()
