"""`stepscope trigger`."""

import argparse
from pathlib import Path
from typing import Any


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
    from stepscope.cli.printing import print_as
    from stepscope.launch.triggering import trigger
    from stepscope.output.text.trigger import trigger_text

    print_as(options.printed_as, trigger(options.run, options.steps, options.timeout), trigger_text)
    return 0
