"""Run ours and the peers side by side on one core, and print the ratios.

Usage: python -m examples.benchmarks [SUITE ...] [--write]
"""

import argparse
import importlib
import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
PAGE = HERE.parents[1] / "docs" / "performance.md"
# Settings that would slow BLAS down, or make each import compile its source anew.
UNSET = ("OPENBLAS_", "PYTHONDONTWRITEBYTECODE")
SUITES = sorted(path.stem for path in HERE.glob("*.py") if "\ndef rows(" in path.read_text("utf-8"))


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    scale, unit = next((s, u) for s, u in ((1, "s"), (1e-3, "ms"), (0, "µs")) if seconds >= s)
    return f"{seconds / (scale or 1e-6):.3g} {unit}".replace("1e+03", "1000")


HEADINGS = ["Work", "Ours", "Peer", "Peer's time", "Ratio", "Target", "Note"]
#: The page opens with these rows: the first of a suite whose work matches a pattern.
HEADLINES = [
    ("compiled", "DQN update, 4-64-64-2"),
    ("compiled", "Classifier step"),
    ("networks", "Compiled step: .*28×28"),
    ("networks", "Compiled step: .*transformer"),
    ("cartpole", "CartPole"),
    ("short_rounds", "DQN on CartPole"),
    ("eager", "TD step"),
    ("eager", "Scalar chain"),
    ("networks", "Eager step: LSTM"),
    ("layers", "Adam, 784"),
]
MODES = {"compiled": "compiled", "eager": "eager", "layers": "eager"}


def cells_of(row) -> list[str]:
    ratio = target = ""
    if row.theirs is not None:
        ratio = f"{row.theirs / row.ours:.2f}×"
        if row.target is not None:
            target = f"{row.target:g}× {'met' if row.theirs / row.ours >= row.target else 'missed'}"
    return [row.work, duration(row.ours), row.peer, duration(row.theirs), ratio, target, row.note]


def print_table(suite: str) -> None:
    """Print a suite's rows as Markdown, without the columns that it leaves empty."""
    rows = [cells_of(row) for row in importlib.import_module(f"{__package__}.{suite}").rows()]
    used = [any(column) for column in zip(*rows, strict=True)]
    for cells in (HEADINGS, ["---"] * len(HEADINGS), *rows):
        print(f"| {' | '.join(itertools.compress(cells, used))} |")


def run_alone(suite: str) -> str:
    """Run a suite in a process of its own, on one core, with BLAS free to pick its best kernel."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(UNSET)}
    environment |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONUTF8": "1"}
    command = [sys.executable, "-m", __package__, "--inside", suite]
    lines = []
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, encoding="utf-8"
    ) as run:
        for line in run.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    if run.returncode:
        sys.exit(f"The {suite} suite failed. Its peers come with: pip install '.[bench]'")
    return "".join(line for line in lines if line.startswith("|"))


def around(page: str, name: str) -> list[str]:
    """Return the text before a table, the table, and the text after it."""
    return re.split(f"(?s)(?<=<!-- {name} -->\n)(.*)(?=<!-- /{name} -->)", page)


def with_table(page: str, name: str, table: str) -> str:
    before, _, after = around(page, name)
    return before + table + after


def headlines(page: str) -> str:
    """Return the table that opens the page, from the rows further down."""
    columns = ["Work", "Ours", "Peer", "Ratio", "Target"]
    lines = [columns, ["---"] * len(columns)]
    for suite, pattern in HEADLINES:
        names, *rows = [x[2:-2].split(" | ") for x in around(page, suite)[1].splitlines()] or [[]]
        for row in [x for x in rows if re.match(pattern, x[0])][:1]:
            how = "" if re.search("(?i)compiled|eager|CartPole", row[0]) else f", {MODES[suite]}"
            lines.append([row[0] + how, *[row[names.index(name)] for name in columns[1:]]])
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"unknown suite {', '.join(unknown)}: choose from {', '.join(SUITES)}")
    if options.inside:
        print_table(options.inside)
        return
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    for suite in options.suites or SUITES:
        print(f"\n## {suite}\n", flush=True)
        table = run_alone(suite)
        if options.write:
            page = with_table(PAGE.read_text("utf-8"), suite, table)
            PAGE.write_text(with_table(page, "headlines", headlines(page)), "utf-8")


if __name__ == "__main__":
    main()
