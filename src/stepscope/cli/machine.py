"""The commands that ask about this machine: `doctor` and `peaks`."""

import argparse
import sys
from typing import Any

from stepscope.cli.streams import add_format_option, print_as
from stepscope.contract.errors import StepscopeError


def add_doctor(commands: Any) -> None:
    text = (
        "Check that recording works on this machine. It records a tiny job with known answers on the CPU and on each "
        "model of GPU, and says what to do about each check that fails."
    )
    parser = commands.add_parser("doctor", description=text, usage="stepscope doctor [OPTIONS] [-- PYTHON]")
    parser.set_defaults(execute=_doctor)
    parser.add_argument(
        "python", nargs="*", metavar="PYTHON", help="the command that starts another environment's Python"
    )
    add_format_option(parser)


def _doctor(options: argparse.Namespace) -> int:
    from stepscope.doctor.examination import examine
    from stepscope.doctor.result import doctor_text

    result = examine(options.python or [sys.executable])
    print_as(options.printed_as, result, doctor_text)
    return 0 if result["passed"] else 1


def add_peaks(commands: Any) -> None:
    text = "List the top speeds of known GPUs, or measure this machine's. MFU is a share of such a peak."
    parser = commands.add_parser("peaks", description=text)
    parser.set_defaults(execute=_peaks)
    parser.add_argument("--measure", action="store_true", help="measure the CPU and the first GPU afresh")
    parser.add_argument(
        "--threads", type=int, metavar="N", help="threads with which to measure the CPU (default: torch's own)"
    )
    add_format_option(parser)


def _peaks(options: argparse.Namespace) -> int:
    from stepscope.output.text.peaks import peaks_text
    from stepscope.peaks.listing import measured_list, published_list

    if options.threads is not None and not options.measure:
        raise StepscopeError("--threads needs --measure")
    if options.threads is not None and not 1 <= options.threads <= 4096:
        raise StepscopeError(f"--threads must be from 1 to 4096, not {options.threads}")
    data = measured_list(options.threads) if options.measure else published_list()
    print_as(options.printed_as, data, peaks_text)
    return 0
