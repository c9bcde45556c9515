"""`stepscope trigger`."""

import argparse
import sys
from pathlib import Path
from typing import Any

from stepscope.errors import StepscopeError


def add_command(commands: Any) -> None:
    text = "record a window now, on every rank of a running job"
    parser = commands.add_parser("trigger", help=text, description=text)
    parser.set_defaults(execute=_execute)
    parser.add_argument("run", type=Path, metavar="RUN", help="the job's run folder")
    parser.add_argument("--steps", type=int, default=3, metavar="N", help="steps that the window covers (3)")
    parser.add_argument(
        "--timeout", type=float, default=60, metavar="SECONDS", help="stop waiting then; the request stands (60)"
    )
    parser.add_argument("--format", dest="printed_as", choices=("text", "json", "csv"), default="text")


def _execute(options: argparse.Namespace) -> int:
    from stepscope.launch.triggering import trigger
    from stepscope.render.data_formats import write_csv, write_json
    from stepscope.render.terminal import console_on, print_warnings
    from stepscope.render.trigger import print_trigger

    try:
        outcome = trigger(options.run, options.steps, options.timeout)
    except OSError as error:
        raise StepscopeError(f"{error.filename or options.run}: {error.strerror}") from None
    if options.printed_as == "json":
        write_json(sys.stdout, outcome)
        return 0
    if options.printed_as == "csv":
        write_csv(sys.stdout, outcome)
    else:
        print_trigger(console_on(sys.stdout), outcome)
    print_warnings(console_on(sys.stderr), outcome["warnings"])
    return 0
