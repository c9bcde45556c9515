"""`python -m stepscope.compat.pyprof.prof`: a table of the kernels that `parse`, or PyProf's own, has listed."""

import argparse
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice
from typing import TextIO

from stepscope.compat import command
from stepscope.compat.pyprof.kernel_lines import KernelLine, read_lines
from stepscope.compat.pyprof.reading import layouts
from stepscope.compat.pyprof.reading.columns import COLUMNS, rows_of


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m stepscope.compat.pyprof.prof",
        description="Print a row for each GPU kernel that `parse` listed.",
    )
    parser.add_argument("file", nargs="?", help="what `parse` printed (default: standard input)")
    parser.add_argument(
        "-c",
        dest="columns",
        type=_columns,
        default="idx,dir,sub,mod,op,kernel,params,sil",
        help=f"any of {', '.join(COLUMNS)}, joined by commas (default: %(default)s)",
    )
    shape = parser.add_mutually_exclusive_group()
    shape.add_argument("--csv", action="store_true", help="print CSV")
    shape.add_argument("-w", dest="width", type=int, default=0, help="print aligned columns that fill this width")
    options = parser.parse_args(arguments)
    return command.run("prof", lambda: _print_table(options))


def _columns(text: str) -> list[str]:
    for column in (columns := text.split(",")):
        if column not in COLUMNS:
            raise argparse.ArgumentTypeError(f"{column!r} is not a column; use {','.join(COLUMNS)}")
    return columns


def _print_table(options: argparse.Namespace) -> None:
    is_aligned = options.width > 0
    layout: layouts.Layout = layouts.as_csv if options.csv else layouts.as_words
    if is_aligned:
        layout = layouts.in_width(options.width, options.columns)
    path = None if options.file == "-" else options.file
    with _opened(path) as lines:
        rows = rows_of(_costed(read_lines(lines, path or "standard input")), last_frame_only=is_aligned)
        first = list(islice(rows, 1))  # the wrong kind of file should not get a header
        layout(sys.stdout, options.columns, chain(first, rows))


def _opened(path: str | None) -> TextIO:
    try:
        return open(0 if path is None else path, encoding="utf-8-sig", errors="replace", closefd=path is not None)
    except OSError as error:
        raise command.Refused(f"{path}: {error.strerror}") from None


def _costed(kernels: Iterable[KernelLine]) -> Iterator[KernelLine]:
    for is_costed, alike in groupby(kernels, lambda kernel: kernel.work is not None):
        if is_costed:
            yield from alike
        else:
            from stepscope.compat.pyprof.marker_costs import with_work  # which loads all of the analysis

            yield from with_work(list(alike))


if __name__ == "__main__":
    sys.exit(main())
