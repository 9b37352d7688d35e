"""A document as HTML that needs no script or style sheet."""

import html
import unicodedata
from dataclasses import replace

from tinygrad_rl.typesetting.document import Block, Prose, Table
from tinygrad_rl.typesetting.formula import Formula, Symbol
from tinygrad_rl.typesetting.style import Style, superscript

_CELL = "padding:.15em .3em;border:0;vertical-align:baseline"


class Html(Style):
    """Markup of <i>, <sub> and <sup> alone, which browsers and Graphviz labels both take."""

    prime, separator = "′", ","

    def words(self, text: str) -> str:
        return html.escape(super().words(text)).replace("   ", "\u2003\u2003")

    def number(self, value: float) -> str:
        return super().number(value).replace("-", "−")

    def name(self, base: str) -> str:
        return f"<i>{self.words(base)}</i>" if base.strip() else ""

    def lowered(self, text: str) -> str:
        return f"<sub>{self.words(text)}</sub>"

    def ending(self, symbol: Symbol, arguments: str) -> str:
        marks = superscript(replace(symbol, superscript=""))
        return arguments + (f"<sup>{marks}</sup>" if marks else "")

    def lifted(self, text: str) -> str:
        return f"<sup>{self.words(unicodedata.normalize('NFKC', text))}</sup>"

    def power(self, base: str, exponent: Formula) -> str:
        return f"{base}<sup>{self(exponent)}</sup>"


def html_of(block: Block, style: Html) -> str:
    """Return one block as a paragraph or a table."""

    def cell(content: str, side: str) -> str:
        return f'<td style="text-align:{side};{_CELL}">{content}</td>'

    if isinstance(block, Prose):
        above = ".9em" if block.heading else ".3em"
        above += " 0 .3em 1em" if block.listed else " 0 .3em"
        return f'<p style="margin:{above}">{"".join(map(style, block.phrase))}</p>'
    if isinstance(block, Table):
        rows = [
            cell(style(name), "left") + "".join(cell("&emsp;" + style(c), "right") for c in row)
            for name, *row in block.rows
        ]
    else:
        rows = [
            cell(style(line.left) if line.left else "", "right;white-space:nowrap")
            + cell(
                f"{line.relation or '&emsp;'} {' = '.join(line.sides(style))}"
                + (f"&emsp;&emsp;{''.join(map(style, line.note))}" if line.note else ""),
                "left",
            )
            for line in block.lines
        ]
    body = "".join(f'<tr style="background:none">{row}</tr>' for row in rows)
    return f'<table style="border-collapse:collapse;font-size:1em;margin:0 0 0 1em">{body}</table>'
