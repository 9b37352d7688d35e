"""What all subcommands share: the parser, the exit codes and the console."""

import argparse
import io
import os
import re
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from tinygrad_rl.cli import evaluate, exercise, explain, lab, train
from tinygrad_rl.errors import ArgumentError, TinygradError
from tinygrad_rl.typesetting.text import for_console

#: The modules of this package that each add one subcommand, by ``register(commands)``.
COMMANDS = (explain, exercise, lab, train, evaluate)


class Parser(argparse.ArgumentParser):
    """Raises on bad input, and takes ``-1,0.5`` and ``-1e-3`` as values and not as options."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._negative_number_matcher = re.compile(r"-(\.?\d|inf|nan)")

    def error(self, message: str) -> NoReturn:
        raise ArgumentError(f"{message}. See {self.prog} --help.")

    def format_help(self) -> str:
        return for_console(super().format_help())


def _parser() -> Parser:
    parser = Parser(prog="tinygrad-rl", description="The autodiff engine that shows its work.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for command in COMMANDS:
        command.register(commands)
    parser.set_defaults(run=lambda arguments: parser.print_help(), advice="See tinygrad-rl --help.")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. Return 0, or 2 after one line on bad input."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments, unknown = _parser().parse_known_args(argv)
        if unknown:
            raise ArgumentError(f"unrecognized arguments: {' '.join(unknown)}. {arguments.advice}")
        status: int | None = arguments.run(arguments)
        print(end="", flush=True)  # unlike sys.stdout.flush(), this bears a closed stdout
    except BrokenPipeError:  # the reader, such as head, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (TinygradError, OSError, MemoryError) as error:
        line = " ".join(f"tinygrad-rl: {str(error) or type(error).__name__}".splitlines())
        print(for_console(line, sys.stderr), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status or 0
