"""Parses the command line and turns errors into one line. Heavy imports wait until a command needs them."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from stepscope import __version__
from stepscope.cli import diff, peaks, read, run, trigger
from stepscope.errors import StepscopeError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StepscopeError(f"{message} (see `{self.prog} --help`)")


def _parser() -> _Parser:
    parser = _Parser(prog="stepscope", description="Says where a PyTorch step's time goes.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"stepscope {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    run.add_command(commands)
    read.add_commands(commands)
    trigger.add_command(commands)
    diff.add_command(commands)
    peaks.add_command(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        ours, program = run.split_off_program(arguments) if arguments[:1] == ["run"] else (arguments, [])
        options = _parser().parse_args(ours, argparse.Namespace(program=program))
        status: int = options.execute(options)
        sys.stdout.flush()
    except StepscopeError as error:
        from stepscope.render.units import printable

        print("stepscope:", printable(str(error)), file=sys.stderr)
        return 2
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status
