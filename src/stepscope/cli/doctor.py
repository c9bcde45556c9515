"""`stepscope doctor`."""

import argparse
import sys
from typing import Any

from stepscope.cli.run import DEFAULT_WINDOW


def add_command(commands: Any) -> None:
    text = "check that recording works on this machine"
    parser = commands.add_parser("doctor", help=text, description=text, usage="stepscope doctor [OPTIONS] [-- PYTHON]")
    parser.set_defaults(execute=_execute)
    parser.add_argument(
        "python", nargs="*", metavar="PYTHON", help="the command that starts another environment's Python"
    )
    parser.add_argument("--format", dest="printed_as", choices=("text", "json", "csv"), default="text")


def _execute(options: argparse.Namespace) -> int:
    from stepscope.cli.printing import print_as
    from stepscope.doctor.examination import examine
    from stepscope.doctor.result import doctor_text

    result = examine(options.python or [sys.executable], DEFAULT_WINDOW)
    print_as(options.printed_as, result, doctor_text)
    return 0 if result["passed"] else 1
