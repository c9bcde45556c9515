"""`python -m stepscope.compat.pyprof.prof`, which prints a table of the kernels that `parse` or PyProf has listed."""

import argparse
import csv
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice
from typing import NamedTuple, TextIO

from stepscope.compat import command
from stepscope.compat.pyprof.kernel_lines import KernelLine, KernelWork, read_lines
from stepscope.contract.units import printable
from stepscope.costs.kernel_names import multiplies_matrices, uses_tensor_cores
from stepscope.costs.model import Family
from stepscope.output.exports.results import csv_cell

_UNKNOWN, _NONE = "na", "-"
_ADDITIONS = ("add", "add_", "__add__", "__iadd__")
_Cells = dict[str, str | int | None]


class _Column(NamedTuple):
    header: str
    width: int  # It applies under `-w`. Columns of width 0 share what is left.
    is_number: bool = False


_COLUMNS = {
    "idx": _Column("Idx", 7, is_number=True),
    "seq": _Column("SeqId", 7),
    "altseq": _Column("AltSeqId", 7),
    "tid": _Column("TId", 12, is_number=True),
    "layer": _Column("Layer", 10),
    "trace": _Column("Trace", 25),
    "dir": _Column("Direction", 5),
    "sub": _Column("Sub", 3, is_number=True),
    "mod": _Column("Module", 15),
    "op": _Column("Op", 15),
    "kernel": _Column("Kernel", 0),
    "params": _Column("Params", 0),
    "sil": _Column("Sil(ns)", 10, is_number=True),
    "tc": _Column("TC", 2),
    "device": _Column("Device", 3, is_number=True),
    "stream": _Column("Stream", 3, is_number=True),
    "grid": _Column("Grid", 12),
    "block": _Column("Block", 12),
    "flops": _Column("FLOPs", 12, is_number=True),
    "bytes": _Column("Bytes", 12, is_number=True),
    "rank": _Column("Rank", 4, is_number=True),
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m stepscope.compat.pyprof.prof",
        description="Print a row for each GPU kernel that `parse` listed.",
    )
    parser.add_argument("file", nargs="?", help="what `parse` printed (default: standard input)")
    parser.add_argument(
        "-c",
        dest="columns",
        type=_parse_columns,
        default="idx,dir,sub,mod,op,kernel,params,sil",
        help=f"any of {', '.join(_COLUMNS)}, joined by commas (default: %(default)s)",
    )
    shape = parser.add_mutually_exclusive_group()
    shape.add_argument("--csv", action="store_true", help="print CSV")
    shape.add_argument("-w", dest="width", type=int, default=0, help="print aligned columns that fill this width")
    options = parser.parse_args(arguments)
    return command.run("prof", lambda: _print_table(options))


def _parse_columns(text: str) -> list[str]:
    for column in (columns := text.split(",")):
        if column not in _COLUMNS:
            raise argparse.ArgumentTypeError(f"{column!r} is not a column; use {','.join(_COLUMNS)}")
    return columns


def _print_table(options: argparse.Namespace) -> None:
    is_aligned = options.width > 0
    widths = _fitted_widths(options.columns, options.width) if is_aligned else None
    path = None if options.file == "-" else options.file
    with _opened(path) as lines:
        rows = _rows_of(_costed(read_lines(lines, path or "standard input")), last_frame_only=is_aligned)
        first = list(islice(rows, 1))  # The wrong kind of file should fail before the header is printed.
        if widths:
            _print_aligned(options.columns, chain(first, rows), widths)
        elif options.csv:
            _print_csv(options.columns, chain(first, rows))
        else:
            _print_words(options.columns, chain(first, rows))


def _opened(path: str | None) -> TextIO:
    try:
        return open(0 if path is None else path, encoding="utf-8-sig", errors="replace", closefd=path is not None)
    except OSError as error:
        raise command.PyProfRefusal(f"{path}: {error.strerror}") from None


def _costed(kernels: Iterable[KernelLine]) -> Iterator[KernelLine]:
    """Yield the kernels with their work, which has to be computed for lines that PyProf wrote."""
    for is_costed, alike in groupby(kernels, lambda kernel: kernel.work is not None):
        if is_costed:
            yield from alike
        else:
            # The import is late because it loads DuckDB and all of the derivation.
            from stepscope.compat.pyprof.marker_costs import with_work

            yield from with_work(list(alike))


class _ShownCall(NamedTuple):
    """The call that a kernel is shown under."""

    module: str
    operator: str
    layers: list[str]
    frames: list[str]
    is_marked: bool


def _rows_of(kernels: Iterable[KernelLine], last_frame_only: bool) -> Iterator[_Cells]:
    forward: dict[tuple[int | None, int], _ShownCall] = {}
    for index, kernel in enumerate(kernels, 1):
        module, operator = (next(iter(names), "") or _UNKNOWN for names in (kernel.modules, kernel.operators))
        call = _ShownCall(module, operator, kernel.layers, kernel.frames, bool(kernel.call_markers))
        if kernel.direction == "fprop":
            # Backward takes the call of its forward. Our own `parse` has already done that for unmarked calls.
            if call.is_marked or kernel.rank is None:
                forward |= {(kernel.rank, number): call for number in kernel.sequences + kernel.other_sequences}
            call = call._replace(operator="bias") if _adds_a_bias(kernel) else call
        elif kernel.sequences and not call.is_marked:
            call = forward.get((kernel.rank, kernel.sequences[0]), call)
        work = kernel.work or KernelWork(None, None, None, None)
        frames = [frame.rpartition("/")[2] for frame in call.frames[-1:]] if last_frame_only else call.frames
        yield {
            "idx": index,
            "seq": _listed(kernel.sequences) or _NONE,
            "altseq": _listed(kernel.other_sequences) or _NONE,
            "tid": kernel.tid,
            "layer": ":".join(call.layers) or _NONE,
            "trace": _listed(frames) or _NONE,
            "dir": kernel.direction,
            "sub": kernel.sub,
            "mod": call.module,
            "op": call.operator,
            "kernel": kernel.short_name.replace(" ", "_"),
            "params": work.params or "na=na,",
            "sil": kernel.duration_ns,
            "tc": _tensor_cores(kernel.name, work.family, call),
            "device": kernel.device,
            "stream": kernel.stream,
            "grid": _listed(kernel.grid) or None,
            "block": _listed(kernel.block) or None,
            "flops": work.flops,
            "bytes": work.bytes,
            "rank": kernel.rank,
        }


def _listed(values: Iterable[object]) -> str:
    return ",".join(map(str, values))


def _adds_a_bias(kernel: KernelLine) -> bool:
    if kernel.operators[:1] != ["linear"] or multiplies_matrices(kernel.name):
        return False
    # `addmm` may first copy the bias into its result.
    return kernel.operators[-1] in _ADDITIONS or (
        kernel.operators[-1] in ("addmm", "linear") and "elementwise" in kernel.name
    )


def _tensor_cores(name: str, family: Family | None, call: _ShownCall) -> str:
    uses = uses_tensor_cores(name)
    if uses is not None and multiplies_matrices(name):
        return str(int(uses))
    if family is None:
        return _NONE if call.is_marked or (uses is False and call.module != _UNKNOWN) else _UNKNOWN
    return _UNKNOWN if uses is None and (family.is_matrix_work or family in (Family.FUSED, Family.USER)) else _NONE


def _print_csv(columns: list[str], rows: Iterable[_Cells]) -> None:
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writerow(_COLUMNS[column].header for column in columns)
    for row in rows:
        values = (_UNKNOWN if row[column] is None else row[column] for column in columns)
        writer.writerow(value if value == _NONE else csv_cell(value) for value in values)


def _print_words(columns: list[str], rows: Iterable[_Cells]) -> None:
    print(*(_COLUMNS[column].header for column in columns))
    for row in rows:
        print(" ".join(_text(row[column]) for column in columns))


def _print_aligned(columns: list[str], rows: Iterable[_Cells], widths: list[int]) -> None:
    """Text is cut to its column, and a number never is."""
    as_text = [f"{{:<{width}.{width}}} " for width in widths]
    cells = zip(columns, widths, as_text, strict=True)
    line = "".join(f"{{:>{width}}} " if _COLUMNS[column].is_number else text for column, width, text in cells)
    print("".join(as_text).format(*(_COLUMNS[column].header for column in columns)))
    for row in rows:
        print(line.format(*(_text(row[column]) for column in columns)))


def _fitted_widths(columns: list[str], total: int) -> list[int]:
    widths = [_COLUMNS[column].width for column in columns]
    if total < sum(widths):
        raise command.PyProfRefusal(f"the columns {','.join(columns)} need -w {sum(widths)} or more")
    share = (total - sum(widths)) // max(widths.count(0), 1)
    return [width or share for width in widths]


def _text(value: object) -> str:
    return _UNKNOWN if value is None else printable(str(value))


if __name__ == "__main__":
    sys.exit(main())
