"""Reads the printed text of a derivation in matrix form, and works out each line as written.

It knows the signs and the names of functions, and nothing of how the text was made.
"""

import itertools
import re

import numpy as np

from tinygrad_rl.derivation.symbolic import numpy_helpers
from tinygrad_rl.operation import PRIMITIVES

COMPARISONS = {">": ">", "<": "<", "≥": ">=", "≤": "<=", "=": "==", "≠": "!="}
NUMBER = r"-?(?:\d+\.?\d*(?:e[-+]\d+)?|inf\b|nan\b)"
BY_SYMBOL = {op.symbol: op for op in PRIMITIVES.values()} | PRIMITIVES


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis, keepdims=True, initial=-1e300))
    return e / e.sum(axis, keepdims=True)


def scatter(*pairs, shape):
    total = np.zeros(shape)
    for update, index in pairs:
        np.add.at(total, index, update)
    return total


def element(x, *index):
    """A term whose place does not exist is left out."""
    exists = all(k % 1 == 0 and 0 <= k < n for k, n in zip(index, x.shape, strict=True))
    return x[tuple(map(int, index))] if exists else 0.0


def window(function):
    def run(x, kernel, stride=None, dilation=None, padding=None, **more):
        dilation, padding = dilation or (1,) * len(kernel), padding or ((0, 0),) * len(kernel)
        more = more if "shape" in more else {"fill": 0, **more}
        return function(
            x, kernel=kernel, stride=stride or kernel, dilation=dilation, padding=padding, **more
        )

    return run


FUNCTIONS = {
    **{name: getattr(np, name) for name in "sum mean max min arange reshape sqrt log".split()},  # noqa: SIM905
    **{name: getattr(np, name) for name in ("maximum", "minimum", "transpose", "einsum")},
    **{
        f"row{name}": lambda x, name=name: getattr(np, name)(x, -1, keepdims=True)
        for name in ("sum", "mean", "max", "min")
    },
    "softmax": softmax,
    "step": lambda x: np.heaviside(x, 0.5),
    "log_softmax": lambda x, axis=-1: np.log(softmax(x, axis)),
    "ones": lambda *shape: np.ones(shape),
    "zeros": lambda *shape: np.zeros(shape),
    "broadcast": np.broadcast_to,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "scatter": scatter,
    "patches": window(numpy_helpers.patches),
    "unpatch": window(numpy_helpers.unpatch),
}


def function(name, own):
    if name in own or name in FUNCTIONS:
        return own.get(name) or FUNCTIONS[name]
    if name.endswith("'"):
        f = function(name[:-1], own)
        return lambda x, **k: (f(x, **k) - f(x - 1e-8, **k)) / 1e-8  # at a kink, from the left
    if name not in BY_SYMBOL:
        return getattr(np, name, None) or getattr(np.linalg, name)

    def run(*args, **params):
        op = BY_SYMBOL[name]
        if "axis" in params and op.kind == "reduction" and not name.startswith("cum"):
            params["axis"] = tuple(np.atleast_1d(params["axis"]).astype(int).tolist())
            params = {"keepdims": False, **params} if "softmax" not in name else params
        return op.forward(*map(np.asarray, args), **params)

    return run


class Translation:
    """One formula as a Python expression."""

    def __init__(self, text, symbols, letters):
        self.rest, self.symbols, self.letters = text, symbols, list(letters)
        self.python = self.sum()
        assert not self.rest, f"cannot read {self.rest!r} in {text!r}"

    def take(self, pattern):
        if match := re.match(pattern, self.rest):
            self.rest = self.rest[match.end() :]
        return match

    def sum(self):
        text = self.product()
        while sign := self.take(r" ([+−]) "):
            text = f"({text} {sign[1].replace('−', '-')} {self.product()})"
        return text

    def product(self):
        if self.take("−"):
            return f"(-{self.product()})"
        if sigma := self.take(r"Σ_([A-Za-z]+) "):
            self.letters += sigma[1]
            loops = " ".join(f"for _{k} in PLACES" for k in sigma[1])
            return f"sum({self.product()} {loops})"
        text = self.postfix()
        while sign := self.take(r" ⊙ | ⊗ | · |·|/| (?![-+−=<>≥≤≠]|at )"):
            how = {"⊙": "np.multiply", "⊗": "np.outer", "/": "np.divide", "": "np.matmul"}
            how["·"] = "np.dot" if sign[0] != "·" else "np.multiply"
            text = f"{how[sign[0].strip()]}({text}, {self.postfix()})"
        return text

    def postfix(self):
        text = self.atom()
        while sign := self.take(r"[ᵀ²^\[]"):
            if sign[0] == "[":
                index = self.index()
                text = (
                    f"element({text}, *{index})"
                    if re.search(r"\b_[A-Za-z]\b", index)
                    else f"{text}[{index}]"
                )
            elif sign[0] == "ᵀ":
                text = f"np.swapaxes({text}, -1, -2)"
            else:
                text = f"np.power({text} * 1.0, {2 if sign[0] == '²' else self.atom()})"
        return text

    def index(self):
        parts = []
        while not self.take(r"\]"):
            if cut := self.take(r"(-?\d*):(-?\d*)(?::(-?\d+))?"):
                parts.append(f"slice({', '.join(x or 'None' for x in cut.groups())})")
            elif letter := self.letters and re.match(
                rf"[{''.join(self.letters)}\d ()+−·/]+(?=[,\]])", self.rest
            ):
                self.take(re.escape(letter[0]))
                plain = letter[0].replace("·", "*").replace("−", "-")
                parts.append(re.sub("([A-Za-z])", r"_\1", plain))
            else:
                parts.append("..." if self.take(r"\.\.\.") else self.sum())
            self.take(", ")
        return f"({''.join(f'{part}, ' for part in parts)})"

    def arguments(self):
        parts = []
        while not self.take(r"\)"):
            key = self.take(r"\w+=")
            parts.append((key[0] if key else "") + self.sum())
            if self.take(r" at \["):
                parts[-1] = f"({parts[-1]}, {self.index()})"
            if self.take(r",(?=\))"):
                parts[-1] += ","
            self.take(", ")
        return ", ".join(parts)

    def atom(self):
        for name in filter(self.rest.startswith, self.symbols):
            if not re.match(r"(?![ᵀ²])[\w(′']|\.\w", self.rest[len(name) :]):
                self.rest = self.rest[len(name) :]
                return f"SYMBOLS[{name!r}]"
        if plain := self.take(NUMBER + r"|None|True|False|\"[a-zA-Z,>-]+\""):
            return f"({plain[0]})"
        if self.take(r"\["):
            left, sign = self.sum(), self.take(r" (.) ")[1]
            text = f"({left} {COMPARISONS[sign]} {self.sum()})"
            assert self.take(r"\]")
            return f"({text} * 1.0)"
        if dtype := self.take(r"(?:float|int|bool)\d*\b"):
            return f"np.dtype({dtype[0]!r})"
        name = self.take(r"([\w']*)\(")
        assert name, f"{self.rest!r} starts with a symbol that is not defined"
        inside = self.arguments()
        return f"function({name[1]!r}, OWN)({inside})" if name[1] else f"({inside})"


def with_number(text, letter, n):
    """Put a number in the place of the letter of a recursion."""

    def worked(match):
        expression = re.sub(rf"(\d)({letter})", r"\1*\2", match["e"]).replace("−", "-")
        return str(eval(expression, {letter: n}))

    form = rf"(?P<e>−?\d*{letter}(?:[+−]\d+)?)"
    text = re.sub(rf"\^\{{?\({form}\)\}}?", lambda match: f"^({worked(match)})", text)
    for around in (rf"(?<=[_^])\{{{form}\}}", rf"(?<=[_^#:\[]){form}(?![A-Za-z])"):
        text = re.sub(around, worked, text)
    return re.sub(
        rf"(?<=[#.])\({form}\)|(?<=\w)(?<!onehot)\((?P<f>{letter})\)(?=\.)",
        lambda m: worked(m) if m["e"] else str(n),
        text,
    )


def written_out(text):
    """Replace a Σ over a range by its terms."""
    while sigma := re.search(r"Σ_\{(\w)=(\d+)\.\.(\d+)\} ", text):
        depth, end = 0, sigma.end()
        while end < len(text) and not (depth == 0 and re.match(r" [+−=] |[),]", text[end:])):
            depth, end = depth + (text[end] in "([") - (text[end] in ")]"), end + 1
        places = range(int(sigma[2]), int(sigma[3]) + 1)
        terms = [f"({with_number(text[sigma.end() : end], sigma[1], n)})" for n in places]
        text = f"{text[: sigma.start()]}({' + '.join(terms)}){text[end:]}"
    return text


def equations(derivation):
    """Yield the sides of each line, with every recursion written out."""
    for row in derivation.text(digits=17, width=10**6).splitlines():
        if not row.startswith("  "):
            continue
        line, _, note = row.strip().partition(" " * 8)
        lines = [line]
        if loop := re.search(r"for (\w) = (\d+),.* (\d+)$", note):
            first, last = int(loop[2]), int(loop[3])
            step = 1 if last > first else -1
            lines = [with_number(line, loop[1], n) for n in range(first, last + step, step)]
        for one in lines:
            yield _sides(written_out(one))


def _sides(line):
    depths = itertools.accumulate((c == "[") - (c == "]") for c in line)
    cuts = [k for k, depth in enumerate(depths) if not depth and line.startswith(" = ", k)]
    return [line[a + 3 : b] for a, b in itertools.pairwise([-3, *cuts, len(line)])]


def value_of(formula, symbols, letters, shape, own):
    python = Translation(formula, sorted(symbols, key=len, reverse=True), letters).python
    used = [x for name, x in symbols.items() if repr(name) in python]
    largest = max((n for x in used for n in np.shape(x)), default=1)
    scope = {"np": np, "SYMBOLS": symbols, "OWN": own, "PLACES": range(largest)}
    scope |= {"function": function, "element": element, "inf": np.inf, "nan": np.nan}
    code = compile(python, "formula", "eval")
    if not letters:
        return eval(code, scope)
    values = [
        eval(code, scope | {f"_{k}": n for k, n in zip(letters, index, strict=True)})
        for index in np.ndindex(shape)
    ]
    return np.reshape(values, shape)


def assert_true_as_written(derivation, **own):
    """Each line gives its symbol's value, from symbols that are given or have a line."""
    symbols = {name: np.asarray(x) for name, x in derivation.symbols.items()}
    symbols = {k: x.astype(float) if x.dtype.kind == "f" else x for k, x in symbols.items()}
    text, defined = derivation.text(), set()
    widths = sorted({n for x in symbols.values() for n in x.shape})
    for left, *steps in equations(derivation):
        letters = []
        if element_of := re.fullmatch(r"\(?(.+?)\)?\[([A-Za-z, ]+)\]", left):
            left, letters = element_of[1], element_of[2].split(", ")
        expected = symbols[left]
        defined.add(left)
        for step in steps[steps[0].lstrip("−(").startswith("∂") and left[0] != "∂" :]:
            outcomes = []
            for width in widths if "onehot" in step else [0]:  # its width is left to the reader
                own["onehot"] = lambda k, width=width: np.eye(width)[k]
                try:
                    with np.errstate(all="ignore"):
                        outcomes.append(value_of(step, symbols, letters, expected.shape, own))
                except (ValueError, IndexError):
                    if not width:
                        raise
            assert any(close(x, expected) for x in outcomes), f"{left} = {step}\n{text}"
    given = derivation.text(width=10**6).splitlines()[0]
    for name in symbols.keys() - defined:
        assert f" {name}" in given or " for " in given, f"{name} is not defined\n{text}"
    return len(defined)


def close(actual, expected):
    scale = np.max(np.abs(expected * 1.0), initial=1, where=np.isfinite(expected))
    return np.shape(actual) == np.shape(expected) and np.allclose(
        actual, expected, 1e-4, 1e-5 * scale, equal_nan=True
    )


def run_code(derivation, **changed):
    """Run the generated source where nothing but NumPy can be imported."""
    source, scope = derivation.code(), {}
    assert re.findall(r"^\s*(?:import|from) .*", source, re.MULTILINE) == ["import numpy as np"]
    exec(source, scope)
    with np.errstate(all="ignore"):
        return scope["gradients"](**derivation.inputs | changed)
