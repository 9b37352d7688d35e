"""Says what the signs and the functions of some formulas mean."""

from collections.abc import Iterable, Iterator

from tinygrad_rl.derivation.symbolic.index_form import is_contraction
from tinygrad_rl.derivation.symbolic.simplify import simplify
from tinygrad_rl.derivation.symbolic.spelling import COMPARISONS, Speller, shown_parts
from tinygrad_rl.derivation.symbolic.symbolic_rules import slope_of
from tinygrad_rl.derivation.symbolic.terms import Term, TermTable, behind
from tinygrad_rl.typesetting.document import Phrase
from tinygrad_rl.typesetting.formula import Call, Formula, Symbol
from tinygrad_rl.typesetting.style import TEXT

#: A definition longer than this, in characters, helps less than its name.
_LONGEST = 60
_MEANINGS = {
    "onehot": "onehot(k) is 1 at place k, counted from 0",
    "outer": "⊗ is the outer product",
    "scatter": "scatter adds values into zeros, at the given places",
    "huber": "huber(e) is e²/2 up to |e| = delta, and goes on in a straight line",
    "logistic_loss": "logistic_loss(x, t) = −t·log σ(x) − (1 − t)·log(1 − σ(x))",
    "leaky_relu": "leaky_relu(x) is x above 0, and slope·x elsewhere",
    "windows": "windows lists each run of so many neighbours, on a new last axis",
    **dict.fromkeys(COMPARISONS, "[condition] is 1 or 0"),
}


def legend(terms: Iterable[Term], printed: str) -> list[Phrase]:
    """Return a phrase for each function or sign that some terms, as ``printed``, need explained."""
    phrases: dict[str, Phrase] = {}
    for term in terms:
        for phrase in _meanings(term, printed, phrases):
            phrases.setdefault("".join(map(TEXT, phrase)), phrase)
    return [phrase for phrase in phrases.values() if phrase]


def _meanings(term: Term, printed: str, known: dict[str, Phrase]) -> Iterator[Phrase]:
    form, params = term.form, term.params
    if form == "alias" and "of" in params:
        if (key := f"{params['name']} {params['settings']}") not in known:
            known[key] = ()
            yield from _slope(term)
    elif form == "alias" and params["name"] == "step":
        yield ["step(x) is 1 above 0, 0 below, and ½ at 0"]
    elif form in _MEANINGS:
        yield [_MEANINGS[form]]
    elif form in ("sum", "max", "min") and params["keepdims"] and "row" in printed:
        names = [f"row{x}" for x in ("sum", "mean", "max", "min") if f"row{x}(" in printed]
        if names:
            yield [f"{' and '.join(names)} give{'s' * (len(names) == 1)} one number for each row"]
    elif form == "opaque":
        yield [f"{params['of'].name}_vjp(g, output, inputs) is the rule of {params['of'].name}"]
    elif form == "custom":
        yield from _definition(term, known)
    if form in ("patches", "unpatch"):
        if "Σ" in printed and (is_contraction(term) or any(map(any, params["padding"]))):
            yield ["a Σ leaves out the terms whose place does not exist"]
        if form == "patches" and "patches(" in printed:
            yield ["patches lists the windows on new last axes, side by side if it has no stride"]
        if form == "unpatch" and "unpatch(" in printed:
            yield ["unpatch adds such windows back into place"]


def _placeholders(term: Term, count: int) -> tuple[list[Term], Speller]:
    table = TermTable(simplify)
    leaves = [table.leaf(x.value) for x in term.args[:count]]
    symbols = [Symbol("x", (k + 1,) * (count > 1)) for k in range(count)]
    return leaves, Speller(dict(zip(leaves, symbols, strict=True)))


def _short(result: Term, spell: Speller) -> Formula | None:
    terms = behind([result], shown_parts)
    if len(terms) > _LONGEST / 4 or any(x.form == "literal" for x in terms):
        return None
    formula = spell(result)
    return formula if len(TEXT(formula)) <= _LONGEST else None


def _slope(term: Term) -> Iterator[Phrase]:
    (x,), spell = _placeholders(term, 1)
    op, settings = term.params["of"], dict(term.params["settings"])
    slope = slope_of(op, op(x, **settings), x, **settings)
    primed = Call(op.symbol, (spell(x),), primed=True)
    if formula := _short(slope, spell):
        yield [primed, " = ", formula]
        if any(part.form in COMPARISONS for part in behind([slope], shown_parts)):
            yield [_MEANINGS["np.less"]]
    else:
        yield [primed, " is the slope of ", Call(op.symbol, (spell(x),))]


def _definition(term: Term, known: dict[str, Phrase]) -> Iterator[Phrase]:
    if (key := f"{term.op.name} {id(term.op)}") in known:
        return
    known[key] = ()
    leaves, spell = _placeholders(term, len(term.args))
    try:
        formula = _short(term.op.forward(*leaves, **term.params), spell)
        formula = None if getattr(formula, "name", None) == term.op.symbol else formula
    except Exception:  # it calls another library, or looks at a number
        formula = None
    call = Call(term.op.symbol, tuple(map(spell, leaves)))
    yield (
        [call, " = ", formula] if formula and not term.params else [call, " is your own primitive"]
    )
