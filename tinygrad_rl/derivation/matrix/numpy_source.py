"""Writes a backward pass as a function in plain NumPy."""

import inspect
import itertools
import keyword
import re
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Mapping

from tinygrad_rl.core import Tensor
from tinygrad_rl.derivation.matrix.naming import Names
from tinygrad_rl.derivation.matrix.numpy_expressions import ATOM, HELPERS, ExpressionWriter
from tinygrad_rl.derivation.symbolic.terms import Term, behind
from tinygrad_rl.typesetting.style import TEXT, in_ascii

_TEMPLATE = '''\
import numpy as np

{helpers}
@takes({shapes})
{decorator}def gradients({parameters}):
    """Return the gradient of {output} by each variable, in a dict by name.{caution}"""
{body}
    return {results}
'''
#: What follows the names of the inputs that may depend on the others.
DEPENDENT = (
    " may have been computed outside the graph from the other inputs, and will not follow them."
)
_BRANCHED = (
    "A value of the graph was compared, or read as a number. If that chose a branch or went into "
    "the result, the code keeps it, and is right only where it stays the same."
)
_RESERVED = {*keyword.kwlist, *HELPERS, "np", "gradients", "float", "slice", "list", "len"}
_RESERVED |= {"zip", "range", "tuple", "int", "bool", "dict", "ValueError", "__debug__"}
_KINDS = {"f": "float", "b": "bool"}
_WIDTH, _LONGEST = 100, 76


class NumPySource(ExpressionWriter):
    """The code for a trace: ``text``, and the identifier of each of its ``inputs``."""

    def __init__(self, names: Names, keys: Mapping[Tensor, str]) -> None:
        super().__init__()
        self._names, trace = names, names.trace
        self._used, self._temporaries = set(_RESERVED), itertools.count(1)
        results = {key: trace.gradients[node] for node, key in keys.items()}
        for node, key in keys.items():  # the user's own names come first
            self._identifiers[trace.terms[node]] = self._new_identifier(key)
        self.inputs = {x: self._identifier(x) for x in names.given if x.form == "given"}

        trace.table.as_numpy, trace.table.rearranges = True, False
        terms = behind([*names.backward, *results.values()], self._parts)
        wanted = set(terms)
        lines = [x for x in [*names.forward, *names.backward] if x in wanted]
        terms = behind(lines, self._parts)
        uses = Counter(part for term in terms for part in self._parts(term))
        body, whole = [], {x.args[0] for x in lines if x.form == "line"}
        for term in terms:
            if term.form == "given":
                self.inputs.setdefault(term, self._identifier(term))
                self._written[term] = self.inputs[term], ATOM
                continue
            text, _ = self._written[term] = self._expression(term)
            shared = uses[term] > 1 and len(text) > _LONGEST / 4
            if term in names.symbols or shared or (len(text) > _LONGEST and term not in whole):
                name = self._identifier(term)
                body.append(f"    {name} = {text}")
                self._written[term] = name, ATOM
        pairs = [f"{key!r}: {self._text(term)}" for key, term in results.items()]
        dependent = trace.dependent_inputs()
        unsure = ", ".join(x for term, x in self.inputs.items() if term in dependent)
        cautions = [unsure + DEPENDENT] * bool(unsure) + [_BRANCHED] * bool(trace.constants.escaped)
        self._helpers.add("takes")
        shapes = [
            f"{name}=({_KINDS.get(x.dtype.kind, 'int')}, {x.shape})"
            for x, name in self.inputs.items()
        ]
        self.text = _TEMPLATE.format(
            shapes=_wrapped(shapes, 4),
            helpers="".join(f"\n{_source_of(x)}\n" for x in HELPERS if x in self._helpers),
            decorator='@np.errstate(all="ignore")  # np.where discards what is not finite\n'
            * trace.is_careful,
            parameters=_wrapped(list(self.inputs.values()), 4),
            output=_safe(TEXT(names.output)),
            caution=_paragraph(" ".join(cautions)),
            body="\n".join(body),
            results=f"{{{_wrapped(pairs, 8)}}}",
        )

    def _new_identifier(self, text: str) -> str:
        name = _safe(text)
        while name in self._used:
            name += "_"
        self._used.add(name)
        return name

    def _identifier(self, term: Term) -> str:
        if term not in self._identifiers:
            names = self._names
            node = names.node_of.get(term)
            if term in names.gradient_of:
                text = f"d{self._identifier(names.trace.terms[names.gradient_of[term]])}"
            elif term not in names.symbols:
                text = f"tmp_{next(self._temporaries)}"
            else:
                symbol = names.symbols[term]
                set_apart = symbol.scope or symbol.call or symbol.base.endswith("′")  # type: ignore[attr-defined]
                plain = node is not None and node.name and not set_apart
                text = node.name if plain and term.form in ("line", "given") else TEXT(symbol)  # type: ignore[assignment, union-attr]
            self._identifiers[term] = self._new_identifier(text)
        return self._identifiers[term]


def _paragraph(text: str) -> str:
    """Return a text as the second paragraph of a docstring."""
    rows = textwrap.fill(text, _WIDTH - 4)
    return f"\n\n{textwrap.indent(rows, '    ')}\n    " if text else ""


def _safe(text: str) -> str:
    """Return an identifier that reads like a name, whatever that holds."""
    text = unicodedata.normalize("NFKD", re.sub("['′]", "_prime", text))
    name = re.sub(r"\W+", "_", in_ascii(text).replace("\\", "_"), flags=re.ASCII)
    name = name if name == text else name.strip("_")
    return name if name.isidentifier() else f"x_{name}".rstrip("_")


def _wrapped(items: list[str], indent: int) -> str:
    if len(line := ", ".join(items)) <= _LONGEST:
        return line
    pad = " " * indent
    text = ", ".join(item.replace(" ", "\0") for item in items) + ","
    rows = textwrap.wrap(text, _WIDTH - indent, break_long_words=False, break_on_hyphens=False)
    return "".join(f"\n{pad}{row}" for row in rows).replace("\0", " ") + f"\n{pad[4:]}"


def _source_of(name: str) -> str:
    return re.sub(r": Any| -> Any", "", inspect.getsource(HELPERS[name]))
