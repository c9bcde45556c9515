"""Prints a command's result in the format that was asked for."""

import sys
from collections.abc import Callable

from rich.console import Console

from stepscope.analyses.table import Data
from stepscope.render.data_formats import write_csv, write_json
from stepscope.render.terminal import console_on, print_warnings


def print_as(printed_as: str, data: Data, print_text: Callable[[Console, Data], None]) -> None:
    if printed_as == "json":
        write_json(sys.stdout, data)
        return
    if printed_as == "csv":
        write_csv(sys.stdout, data)
    else:
        print_text(console_on(sys.stdout), data)
    print_warnings(console_on(sys.stderr), data["warnings"])
