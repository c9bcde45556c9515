"""Parses the command line and turns errors into one line. Heavy imports wait until a command needs them."""

import argparse
import signal
import sys
import textwrap
from collections.abc import Sequence
from typing import Any, NoReturn

from stepscope.cli import machine, read, run, skill, top, tune
from stepscope.contract import __version__
from stepscope.contract.errors import StepscopeError

_STARTS_A_PROGRAM = {"run": run.TAKE_A_VALUE, "tune": tune.TAKE_A_VALUE}
TASKS = {
    "Find a fix, try it, confirm it": ("run", "summary", "report", "whatif", "tune", "diff"),
    "See where the time and the memory go": (
        "steps", "lines", "modules", "ops", "kernels", "device", "memory", "compile", "ranks",
    ),
    "Look at a job that is running or stuck": ("top", "hang", "trigger"),
    "Take the data elsewhere": ("sql", "export"),
    "Set up": ("doctor", "peaks", "skill"),
}  # fmt: skip
EPILOG = (
    "Start with `stepscope run train.py`, or with `stepscope summary FILE` for another tool's capture. "
    "`stepscope COMMAND --help` explains a command.",
    "The exit status is 0 on success, 1 for a failed gate or check, and 2 for bad usage or input. "
    "`run` exits as its program did.",
    "STEPSCOPE_RUNS names another folder for new runs than ./stepscope-runs, and STEPSCOPE_CACHE another cache than "
    "~/.cache/stepscope.",
)
_WIDTH = 79


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)  # Any new flag could break a script that abbreviates.

    def error(self, message: str) -> NoReturn:
        raise StepscopeError(f"{message} (see `{self.prog} --help`)")


class _MainParser(_Parser):
    """argparse cannot group commands, so this writes its own help. A command's line is its first sentence."""

    commands: dict[str, _Parser]

    def format_help(self) -> str:
        parts = [f"{self.format_usage()}\n{self.description}"]
        for task, names in TASKS.items():
            parts.append("\n".join([f"{task}:", *map(self._line, names)]))
        return "\n\n".join([*parts, *(textwrap.fill(each, _WIDTH) for each in EPILOG)]) + "\n"

    def _line(self, name: str) -> str:
        first = (self.commands[name].description or "").partition(". ")[0].removesuffix(".")
        return textwrap.fill(f"  {name:9}{first}", _WIDTH, subsequent_indent=" " * 11)


def _parser() -> _MainParser:
    parser = _MainParser(prog="stepscope", description="Says why a PyTorch step is slow, and what a fix would gain.")
    parser.add_argument("--version", action="version", version=f"stepscope {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True, parser_class=_Parser)
    parser.commands = commands.choices
    for add in (
        run.add_run,
        tune.add_tune,
        read.add_commands,
        top.add_top,
        run.add_trigger,
        read.add_diff,
        machine.add_peaks,
        machine.add_doctor,
        skill.add_skill,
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
        run.point_out_misplaced(program, vars(options))
        status: int = options.execute(options)
        return status
    finally:
        sys.stdout.flush()


def _refuse(cause: str) -> int:
    from stepscope.contract.redaction import redact_text
    from stepscope.contract.units import printable

    print("stepscope:", printable(redact_text(cause)), file=sys.stderr)
    return 2
