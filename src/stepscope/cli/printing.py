"""Prints a command's result in the format that was asked for."""

import io
import sys
from collections.abc import Callable
from typing import TypeVar

from rich.console import Console

from stepscope.analyses.table import Data
from stepscope.output.exports.data import write_csv, write_json
from stepscope.output.terminal import console_on, print_warnings

Printed = TypeVar("Printed", bound=Data)


def print_as(
    printed_as: str,
    data: Printed,
    print_text: Callable[[Console, Printed], None],
    as_table: Callable[[Printed], Data] = lambda data: data,
) -> None:
    if printed_as != "text" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    if printed_as == "json":
        write_json(sys.stdout, data)
        return
    if printed_as == "csv":
        write_csv(sys.stdout, as_table(data))
    else:
        print_text(console_on(sys.stdout), data)
    sys.stdout.flush()  # or the notes would come first where both streams go to one file
    print_notes(data)


def print_notes(data: Data) -> None:
    print_warnings(console_on(sys.stderr), data["warnings"])
