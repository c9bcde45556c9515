"""Prints a command's result in the format that was asked for."""

import io
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from stepscope.output.document import Document, warnings_text
from stepscope.output.exports.results import write_csv, write_json
from stepscope.output.terminal import print_document

Printed = TypeVar("Printed", bound=Mapping[str, Any])


def print_as(
    printed_as: str,
    data: Printed,
    as_text: Callable[[Printed], Document],
    as_table: Callable[[Printed], Mapping[str, Any]] = lambda data: data,
) -> None:
    if printed_as != "text" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    if printed_as == "json":
        write_json(sys.stdout, data)
        return
    if printed_as == "csv":
        write_csv(sys.stdout, as_table(data))
    else:
        print_document(sys.stdout, as_text(data))
    sys.stdout.flush()  # or the notes would come first where both streams go to one file
    print_notes(data)


def print_notes(data: Mapping[str, Any]) -> None:
    print_document(sys.stderr, warnings_text(data["warnings"]))
