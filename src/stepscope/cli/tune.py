"""The command that tries fixes: `tune`."""

import argparse
import contextlib
import os
import re
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from stepscope.cli.run import add_program_command, command_of
from stepscope.cli.streams import add_format_option, print_as
from stepscope.contract.errors import StepscopeError
from stepscope.contract.layout import DEFAULT_WINDOW

TAKE_A_VALUE = ["-o", "--output", "--budget", "--patch", "--only", "--format"]

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}
_LEAST_SECONDS = 5


def add_tune(commands: Any) -> None:
    text = (
        "Try fixes, measure each, and write the best as a patch. The program is started many times, for its first "
        "steps only. Your files are never changed, but the program's own network calls go out each time."
    )
    parser = add_program_command(commands, "tune", text, _tune)
    parser.add_argument(
        "--budget",
        type=_seconds,
        default="5m",
        metavar="TIME",
        help="the most time to take, such as 90s or 1h; allow twenty times the program's start-up (default: 5m)",
    )
    what = parser.add_mutually_exclusive_group()
    what.add_argument(
        "--patch",
        type=Path,
        metavar="FILE",
        help="measure and check only this patch, as `git diff` writes it; it must not be applied yet",
    )
    what.add_argument(
        "--only",
        type=lambda text: text.split(","),
        metavar="REMEDY,...",
        help="try only these built-in fixes, such as workers,fused,compile",
    )
    parser.add_argument("--no-report", action="store_true", help="do not write report.html")
    add_format_option(parser, has_markdown=True)


def _seconds(text: str) -> float:
    if not (found := re.fullmatch(r"(\d{1,9}(?:\.\d*)?)([smh]?)", text)):
        raise argparse.ArgumentTypeError(f"must be a time such as 90s, 20m or 1h, not {text!r}")
    if (seconds := float(found[1]) * _SECONDS[found[2]]) < _LEAST_SECONDS:
        raise argparse.ArgumentTypeError(f"must be {_LEAST_SECONDS}s or more, not {text}")
    return seconds


def _tune(options: argparse.Namespace) -> int:
    on_status = _status_printer(options.budget)
    command, name, place = command_of(options.program, "tune")
    from stepscope.analyses.tuning import TrialRow
    from stepscope.api.reading import load
    from stepscope.contract import layout
    from stepscope.contract.criteria import StallRule
    from stepscope.contract.results import table_of
    from stepscope.launch import folder, sharing
    from stepscope.output.text.tuning import tuning_text
    from stepscope.tune.recording import ProgramFailed
    from stepscope.tune.session import Request, tune

    if sharing.has_peers(command, os.environ):
        raise StepscopeError("tune starts the whole job itself, on one host; write `stepscope tune -- torchrun ...`")
    manifest = {
        "command": command,
        "git_commit": folder.git_commit(place),
        "launcher_pid": os.getpid(),
        "window": DEFAULT_WINDOW._asdict(),
        "stall": StallRule()._asdict(),
    }
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    take_folder = partial(sharing.exclusive_lease, options.output, name, force=options.force, manifest=manifest)
    try:
        run, result = tune(Request(command, options.budget, options.only, options.patch), take_folder, on_status)
    except ProgramFailed as error:
        print(error.output, file=sys.stderr, end="\n" if error.output else "")
        raise
    print_as(options.printed_as, result, partial(tuning_text, run=run), lambda _: table_of(TrialRow, result["trials"]))
    print(f"Saved in {run}", file=sys.stderr)
    was_interrupted = result["tuning"] is not None and result["tuning"]["ended_by"] == "interrupt"
    if not options.no_report:
        with contextlib.suppress(KeyboardInterrupt):
            load(run).report(run / layout.REPORT)
            print(f"Report: {run / layout.REPORT}", file=sys.stderr)
    return 128 + signal.SIGINT if was_interrupted else 0


def _status_printer(budget: float) -> Callable[[str], None]:
    from stepscope.contract.units import printable

    start = time.monotonic()

    def clock(seconds: float) -> str:
        return f"{seconds // 60:.0f}:{int(seconds % 60):02}"

    return lambda text: print(
        f"[{clock(time.monotonic() - start)} of {clock(budget)}] {printable(text)}", file=sys.stderr
    )
