"""`stepscope peaks`."""

import argparse
from typing import Any

from stepscope.contract.errors import StepscopeError


def add_command(commands: Any) -> None:
    text = "list the devices that --peak knows, or measure this machine"
    parser = commands.add_parser("peaks", help=text, description=text)
    parser.set_defaults(execute=_execute)
    parser.add_argument("--measure", action="store_true", help="measure the CPU and the first GPU afresh")
    parser.add_argument("--threads", type=int, metavar="N", help="for measuring the CPU (default: torch's own)")
    parser.add_argument("--format", dest="printed_as", choices=("text", "json", "csv"), default="text")


def _execute(options: argparse.Namespace) -> int:
    from stepscope.cli.printing import print_as
    from stepscope.output.text.peaks import peaks_text
    from stepscope.peaks.listing import measured_list, published_list

    if options.threads is not None and not options.measure:
        raise StepscopeError("--threads needs --measure")
    if options.threads is not None and not 1 <= options.threads <= 4096:
        raise StepscopeError(f"--threads must be from 1 to 4096, not {options.threads}")
    data = measured_list(options.threads) if options.measure else published_list()
    print_as(options.printed_as, data, peaks_text)
    return 0
