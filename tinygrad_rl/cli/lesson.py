"""The page that ``explain`` prints: forward pass, derivation, and one step of deep Q-learning."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tinygrad_rl.cli.scenario import Scenario
from tinygrad_rl.core import Tensor
from tinygrad_rl.derivation import Derivation, MatrixDerivation, Sheet
from tinygrad_rl.derivation.forward import forward_pass
from tinygrad_rl.derivation.notation import DEFAULT
from tinygrad_rl.derivation.quantities import Quantity
from tinygrad_rl.derivation.questions import forward_questions
from tinygrad_rl.derivation.sheet import CARRIED
from tinygrad_rl.diagnosis import Findings
from tinygrad_rl.typesetting.document import Block, Equation, Equations, Phrase, Prose
from tinygrad_rl.typesetting.formula import (
    BLANK,
    Formula,
    Number,
    Product,
    Sum,
    Symbol,
    with_numbers,
)
from tinygrad_rl.typesetting.symbols import symbol_of
from tinygrad_rl.typesetting.worked import Worked

_ALL_WEIGHTS = Prose(["For all weights, that is a step down the loss:"], heading=True)
_IN_NUMBERS = Prose(["The same in numbers, with the update:"], heading=True)


@dataclass(repr=False)
class Lesson(Worked):
    """All that the command was asked to show."""

    scenario: Scenario
    derivation: Derivation
    #: The update of all weights, or of the one that is derived. None with no experience.
    sheet: Sheet | None
    whole_sheet: bool
    findings: Findings | None
    q: Tensor

    def blocks(self) -> Sequence[Block]:
        derivation = self.derivation
        blocks: list[Block] = [
            Prose([self.scenario.description]),
            Prose(["Forward pass:"], heading=True),
            forward_pass(derivation.graph),
            Prose(["Chain rule:"], heading=True),
            *derivation.blocks(),
        ]
        if self.sheet is not None and derivation.variable.quantity.node in self.sheet.new:
            blocks += self._update(self.sheet)
        if self.sheet is not None and self.whole_sheet:
            quantities = self._of_the_loss(self.sheet)
            blocks += [_ALL_WEIGHTS, forward_pass(self.sheet.graph, quantities)]
            blocks += self.sheet.blocks_after_forward_pass()
        return [*blocks, *_diagnosis(self.findings)]

    def questions(self) -> Sequence[Block]:
        blocks = [Prose([self.scenario.description]), *self.derivation.questions()]
        if self.sheet is not None and self.derivation.variable.quantity.node in self.sheet.new:
            settings, update = self._update(self.sheet)
            assert isinstance(update, Equations)
            lines = [x._replace(right=[x.right[0], BLANK]) for x in update.lines if x.left]
            variable = self.derivation.variable
            if (carried := self.sheet[variable.quantity.node, variable.index].momentum) is not None:
                lines.insert(0, Equation(CARRIED, [Number(carried)]))
            blocks += [settings, Equations(lines)]
        if self.sheet is not None and self.whole_sheet:
            reward, *future, _ = self._settings()
            value = Sum((reward, *[Product(1.0, tuple(future))] * (not self.scenario.terminated)))
            target, *rest = self._of_the_loss(self.sheet)
            blocks += [
                _ALL_WEIGHTS,
                Equations([Equation(target.symbol, [value, with_numbers(value), BLANK])]),
            ]
            blocks += forward_questions(self.sheet.graph, rest)
            blocks += self.sheet.questions_after_forward_pass()
        return blocks

    def _of_the_loss(self, sheet: Sheet) -> list[Quantity]:
        known = self.derivation.graph.quantities
        return [x for x in sheet.graph.quantities.values() if x.node not in known]

    def _settings(self) -> tuple[Symbol, Symbol, Symbol, Symbol]:
        scenario, notation = self.scenario, self.derivation.graph.notation
        letters = (
            notation.reward,
            "α" if notation == DEFAULT else notation.discount,
            notation.step_size,
        )
        reward, discount, lr = (
            replace(symbol_of(letter), value=value)
            for letter, value in zip(
                letters, (scenario.reward, scenario.discount, scenario.lr), strict=True
            )
        )
        best = Symbol("max Q′", value=scenario.next_q)
        return reward, discount, best, lr

    def _update(self, sheet: Sheet) -> list[Block]:
        """Each lecture has its own letters, and its own sign of δ."""
        scenario, derivation = self.scenario, self.derivation
        notation = derivation.graph.notation
        adds = notation.negative_delta or notation.td_error is not None
        q, weight = derivation.output.symbol, derivation.variable.symbol
        reward, discount, best, lr = self._settings()
        future = [] if scenario.terminated else [(discount, best)]
        target = (scenario.reward or 0.0) + sum((a.value or 0) * (b.value or 0) for a, b in future)
        sign = 1.0 if adds else -1.0
        delta = Symbol("δ", value=sign * (target - derivation.output.value))
        terms = [Product(sign, factors) for factors in [(reward,), *future]]
        error = Sum((*terms, Product(-1.0, (q,))) if adds else (q, *terms))

        update = sheet[(derivation.variable.quantity.node, derivation.variable.index)]
        rule: list[Formula] = [weight, Product(sign, (lr, delta, derivation.partial))]
        numbers = [
            with_numbers(weight),
            with_numbers(Product(sign, (lr, delta, Number(derivation.value)))),
        ]
        if update.momentum is not None:
            rule.append(CARRIED)
            numbers.append(Number(update.momentum))
        given: list[Phrase] = [["reward ", reward, " = ", with_numbers(reward)]]
        if future:
            given += [
                ["discount ", discount, " = ", with_numbers(discount)],
                [best, " = ", with_numbers(best)],
            ]
        given.append(["step size ", lr, " = ", with_numbers(lr)])
        settings = [part for phrase in given for part in (*phrase, ", ")][:-1]
        title = "Deep Q-learning" + (" at the end of an episode" if scenario.terminated else "")
        return [
            Prose([f"{title}, with ", *settings, ":"], heading=True),
            Equations(
                [
                    Equation(delta, [error, with_numbers(error), with_numbers(delta)]),
                    Equation(weight, [Sum(tuple(rule))], relation="←"),
                    Equation(None, [Sum(tuple(numbers))]),
                    Equation(None, [Number(update.new)]),
                ]
            ),
        ]


@dataclass(repr=False)
class MatrixLesson(Worked):
    """The same for whole tensors."""

    scenario: Scenario
    derivation: MatrixDerivation
    sheet: Sheet | None
    findings: Findings | None
    q: Tensor

    def blocks(self) -> Sequence[Block]:
        blocks: list[Block] = [Prose([self.scenario.description]), *self.derivation.blocks()]
        if self.sheet is not None:
            blocks += [_IN_NUMBERS, *self.sheet.blocks()]
        return [*blocks, *_diagnosis(self.findings)]

    def questions(self) -> Sequence[Block]:
        blocks = [Prose([self.scenario.description]), *self.derivation.questions()]
        if self.sheet is not None:
            blocks += [_IN_NUMBERS, *forward_questions(self.sheet.graph)]
            blocks += self.sheet.questions_after_forward_pass()
        return blocks


def _diagnosis(findings: Findings | None) -> list[Block]:
    if findings is None:
        return []
    heading = Prose(["Diagnosis:" if findings else "Diagnosis: no findings."], heading=True)
    return [heading, *(Prose([f"  {finding}"]) for finding in findings)]
