"""Parses the command line and turns errors into one line. Heavy imports wait until a command needs them."""

import argparse
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from stepscope.cli import machine, read, run, top, tune
from stepscope.contract import __version__
from stepscope.contract.errors import StepscopeError

_STARTS_A_PROGRAM = {"run": run.TAKE_A_VALUE, "tune": tune.TAKE_A_VALUE}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)  # Any new flag could break a script that abbreviates.

    def error(self, message: str) -> NoReturn:
        raise StepscopeError(f"{message} (see `{self.prog} --help`)")


def _parser() -> _Parser:
    parser = _Parser(prog="stepscope", description="Says where a PyTorch step's time goes.")
    parser.add_argument("--version", action="version", version=f"stepscope {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for add in (
        run.add_run,
        tune.add_tune,
        read.add_commands,
        top.add_top,
        run.add_trigger,
        read.add_diff,
        machine.add_peaks,
        machine.add_doctor,
    ):
        add(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return _execute(list(sys.argv[1:] if arguments is None else arguments))
    except StepscopeError as error:
        return _refuse(str(error))
    except OSError as error:  # The machine is at fault, as with a full or missing folder for temporary files.
        return _refuse(f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error))
    except MemoryError:
        return _refuse("this machine has too little free memory to read the source")
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _execute(arguments: list[str]) -> int:
    try:
        take_a_value = _STARTS_A_PROGRAM.get(arguments[0]) if arguments else None
        ours, program = run.split_off_program(arguments, take_a_value) if take_a_value else (arguments, [])
        options = _parser().parse_args(ours, argparse.Namespace(program=program))
        status: int = options.execute(options)
        return status
    finally:
        sys.stdout.flush()


def _refuse(cause: str) -> int:
    from stepscope.contract.redaction import redact_text
    from stepscope.contract.units import printable

    print("stepscope:", printable(redact_text(cause)), file=sys.stderr)
    return 2
