"""What a command writes: its result to stdout, and notes and progress to stderr."""

import argparse
import contextlib
import io
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TextIO, TypedDict, TypeVar

from stepscope.contract.errors import StepscopeError

if TYPE_CHECKING:
    from stepscope.output.document import Document

Printed = TypeVar("Printed", bound=Mapping[str, Any])


def add_format_option(parser: argparse.ArgumentParser, has_markdown: bool = False) -> None:
    choices = ("text", *["markdown"] * has_markdown, "json", "csv")
    meaning = "JSON and CSV have every figure, with times in nanoseconds"
    meaning += "; Markdown is cut to 8,000 characters" * has_markdown
    parser.add_argument("--format", dest="printed_as", choices=choices, default="text", help=meaning)


class Answer(TypedDict):
    """What a command prints, as JSON that can be kept. Its documents are laid out only for the terminal at hand."""

    data: str | None  # JSON, CSV or Markdown
    text: list[Any]
    notes: list[Any]


def print_as(
    printed_as: str | None,
    result: Printed,
    as_text: "Callable[[Printed], Document]",
    as_csv: Callable[[Printed], Mapping[str, Any]] = dict,
) -> None:
    """Print the result in that format, if there is one, and then its warnings."""
    print_answer(answer_of(printed_as, result, as_text, as_csv))


def answer_of(
    printed_as: str | None,
    result: Printed,
    as_text: "Callable[[Printed], Document]",
    as_csv: Callable[[Printed], Mapping[str, Any]] = dict,
) -> Answer:
    from stepscope.output.document import warnings_text
    from stepscope.output.exports.results import write_csv, write_json

    text = list(as_text(result)) if printed_as in ("text", "markdown") else []
    notes = list(warnings_text(result["warnings"], text))
    data = io.StringIO(newline="")
    if printed_as == "json":
        write_json(data, result)
    elif printed_as == "csv":
        write_csv(data, as_csv(result))
    elif printed_as == "markdown":
        from stepscope.output.markdown import markdown

        data.write(markdown(text, notes))
    return {
        "data": data.getvalue() or None,
        "text": text if printed_as == "text" else [],
        "notes": [] if printed_as in ("json", "markdown") else notes,  # Those hold the notes themselves.
    }


def print_answer(answer: Answer) -> None:
    if answer["data"] is not None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", errors="replace")
        sys.stdout.write(answer["data"])
    _print_blocks(sys.stdout, answer["text"])
    sys.stdout.flush()  # Otherwise the notes would come first where both streams go to one file.
    _print_blocks(sys.stderr, answer["notes"])


def _print_blocks(stream: TextIO, blocks: list[Any]) -> None:
    if blocks:
        from stepscope.output.document import restored
        from stepscope.output.terminal import print_document

        print_document(stream, map(restored, blocks))


@contextlib.contextmanager
def progress(name: str) -> Iterator[Callable[[int, int], None]]:
    """Show how far an import has come. A terminal gets one line that is redrawn, and a log a line now and then."""
    live = sys.stderr.isatty()
    every = 0.2 if live else 5.0
    due = time.monotonic() + every

    def update(done: int, total: int) -> None:
        nonlocal due
        if time.monotonic() >= due or (live and done >= total):
            due = time.monotonic() + every
            text = f"Reading {name[-40:]}: {done / total:.0%} of {total / 1e6:,.0f} MB" if done < total else "Linking"
            print(f"\r\x1b[K{text}" if live else text, end="" if live else "\n", file=sys.stderr, flush=True)

    try:
        yield update
    finally:
        if live:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


class _Forgiving(io.FileIO):
    """Drops all that follows a failure, so that a command still ends with its own status, as under `| head`."""

    holds_the_result = False
    _has_failed = False

    def write(self, data: Any) -> int:
        try:
            return len(data) if self._has_failed else super().write(data)
        except OSError as error:
            self._has_failed = True
            if self.holds_the_result and not isinstance(error, BrokenPipeError):
                raise StepscopeError(f"cannot write the result: {error.strerror}") from None
            return len(data)


def _like(stream: TextIO | None, holds_the_result: bool) -> TextIO:
    """Reopen a standard stream. Python gives None for one whose descriptor was closed when it started."""
    file = _Forgiving(stream.fileno(), "w", closefd=False) if stream else _Forgiving(os.devnull, "w")
    file.holds_the_result = holds_the_result
    encoding = stream.encoding if stream else "utf-8"
    errors = "replace" if holds_the_result else "backslashreplace"
    is_prompt = file.isatty() or not holds_the_result
    return io.TextIOWrapper(io.BufferedWriter(file), encoding, errors, line_buffering=is_prompt)


@contextlib.contextmanager
def forgiving_streams() -> Iterator[None]:
    """Replace the standard streams by ones that survive a reader that has gone, or a full disk."""
    with (
        _like(sys.stdout, holds_the_result=True) as results,
        _like(sys.stderr, holds_the_result=False) as notes,
        contextlib.redirect_stdout(results),
        contextlib.redirect_stderr(notes),
    ):
        yield
