"""`python -m stepscope.compat.pyprof.parse`, which prints a line for each kernel of a capture, for `prof` to read."""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from pathlib import Path

from stepscope.analyses.common.scope import COUNTED
from stepscope.analyses.common.stacks import StackTable
from stepscope.analyses.table import capture_warnings
from stepscope.compat import command
from stepscope.compat.pyprof.host_ranges import EnclosingRanges, HostRange, without_aten
from stepscope.compat.pyprof.kernel_lines import KernelLine, KernelWork, as_line
from stepscope.contract.warnings import GRAPHS_NOT_EXPANDED, warning
from stepscope.costs.arguments import Tensor, decode, rebuild
from stepscope.costs.kernel_names import short_name
from stepscope.costs.model import Family
from stepscope.ingest.building import tables_of
from stepscope.output.document import warnings_text
from stepscope.output.terminal import print_document
from stepscope.store.database import Database, Row

_KERNELS_AT_A_TIME = 50_000
_IS_CALL = "kind = 'operator' AND (types IS NOT NULL OR regexp_full_match(name, '(torch|Tensor)\\.[\\w.]+'))"
_LEFT_OUT_BY_PYPROF = (
    "/torch/nn/modules/", "/torch/nn/functional.py", "/torch/tensor.py", "/torch/_tensor.py", "/torch/_utils.py",
    "/torch/_jit_internal.py", "/torch/autograd/__init__.py", "/torch/optim/", "/apex/optimizers/", "/pyprof/nvtx/",
)  # fmt: skip


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m stepscope.compat.pyprof.parse",
        description="Print a Python dict for each GPU kernel, for `prof`.",
    )
    parser.add_argument("file", help="an Nsight Systems or nvprof capture, a trace, a run folder, or a folder of ranks")
    source = parser.parse_args(arguments).file
    if not source:  # An unset shell variable gives this, which Path would take for the working folder.
        parser.error("the file's name is empty")
    return command.run("parse", lambda: _print_kernels(Path(source).expanduser()))


def _print_kernels(source: Path) -> None:
    database = Database(tables_of(source).resolve())
    notes = capture_warnings(database)
    if replays := database.value("SELECT count(*) FROM device_events WHERE kind = 'graph'"):
        message = "Graph replays that were recorded without their kernels are left out."
        notes.append(warning(GRAPHS_NOT_EXPANDED, message, replays))
    print_document(sys.stderr, warnings_text(notes))
    count = 0
    for kernel in kernels_in(database):
        print(as_line(kernel))
        count += 1
    if not count:
        print("Found 0 kernels. `stepscope ops` shows work on the CPU.", file=sys.stderr)


def kernels_in(database: Database) -> Iterator[KernelLine]:
    """Yield a capture's kernels, process by process and in order of start."""
    for process in database.rows("SELECT process, tool FROM processes ORDER BY rank, process"):
        yield from _ProcessKernels(
            database, process["process"], has_markers=process["tool"] in ("nsight", "nvprof")
        ).kernels()


class _ProcessKernels:
    def __init__(self, database: Database, process: int, has_markers: bool) -> None:
        self._database, self._in_process = database, f"process = {process:d}"
        self._is_call = _IS_CALL if has_markers else "false"
        # Only PyProf itself wraps torch's functions. Its captures get its own rules, so that old results still compare.
        wraps_torch = f"{self._is_call} AND regexp_matches(name, '^(torch|Tensor)\\.')"
        self._by_pyprof = database.value(f"SELECT count(*) > 0 FROM events WHERE {self._in_process} AND {wraps_torch}")
        self._stacks = StackTable(database, process)
        self._frames = cache(self._frames_of)
        self._ranges: dict[int, HostRange] = {}
        self._launched: Counter[int] = Counter()
        self._latest: tuple[object, int] = None, 0

    def kernels(self) -> Iterator[KernelLine]:
        database, own = self._database, self._in_process
        database.connection.execute(f"""
            CREATE OR REPLACE TEMPORARY TABLE launches AS
            SELECT (row_number() OVER (ORDER BY kernel.start_ns, kernel.id) - 1) AS place, kernel.*,
                   caller.id AS caller, tid, family, dtype, sizes,
                   recomputed_flops = nullif(costs.flops, 0) AS is_recomputed
            FROM (FROM device_events WHERE {own} AND kind = 'kernel' AND coalesce({COUNTED}, true)) kernel
            LEFT JOIN (FROM events WHERE {own}) caller ON caller.id = coalesce(kernel.operator, launch)
            LEFT JOIN (FROM costs WHERE {own}) costs ON costs.event = charged_to
            LEFT JOIN (FROM threads WHERE {own}) threads ON threads.thread = caller.thread
            ORDER BY place
        """)
        for first in range(0, database.value("SELECT count(*) FROM launches"), _KERNELS_AT_A_TIME):
            batch = f"FROM launches WHERE place BETWEEN {first:d} AND {first + _KERNELS_AT_A_TIME - 1:d}"
            self._ranges = self._ranges_around(batch)
            yield from map(self._kernel, database.rows(f"{batch} ORDER BY place"))

    def _ranges_around(self, batch: str) -> dict[int, HostRange]:
        """Fetch the events around a batch of launches, and around the forward operators of those events."""
        found = self._database.connection.execute(f"""
            WITH RECURSIVE own AS NOT MATERIALIZED (FROM events WHERE {self._in_process}), wanted(id) AS (
                SELECT caller {batch} UNION SELECT unnest([parent, forward]) FROM own JOIN wanted USING (id)
            )
            SELECT id, parent, forward, CASE WHEN kind != 'runtime' THEN name ELSE '' END, kind = 'operator',
                   {self._is_call}, shapes, types, arguments
            FROM own SEMI JOIN wanted USING (id)
        """)
        return {row[0]: HostRange(*row) for row in found.fetchall()}

    def _around(self, event: int | None) -> EnclosingRanges:
        ranges = []
        while event is not None:
            ranges.append(self._ranges[event])
            event = ranges[-1].parent
        return EnclosingRanges([each for each in reversed(ranges) if each.name])

    def _kernel(self, row: Row) -> KernelLine:
        around = self._around(row["caller"])
        in_backward = row["phase"] == "backward"
        is_bprop = around.is_named_backward if self._by_pyprof else in_backward
        # A gradient's accumulation has no number, and only borrows its neighbour's forward.
        forward = self._around(around.node.forward if around.node and row["sequence"] is not None else None)
        if self._by_pyprof:
            names = around.names_as_pyprof()
        elif forward.dispatched and not (around.calls or row["is_recomputed"]):
            names = forward.names()
        else:
            names = around.names()

        numbers = [row[key] for key in ("outer_sequence", "sequence") if row[key] is not None]
        if is_bprop:
            numbers.reverse()
        # Old versions of torch also numbered backward work that has no forward.
        sequences = [] if in_backward and not is_bprop else numbers[:1]
        unit = around.node if is_bprop and around.node else around.main_operator
        if self._by_pyprof:
            sub = self._count_in_a_row((sequences, names) if numbers else None)
        elif unit:
            sub = self._count(unit.id)
        else:
            sub = self._count(around.calls[-1].id if around.calls else row["caller"])
        # PyProf leaves it to `prof` to find where backward work came from.
        has_place = not (self._by_pyprof and in_backward and not around.calls)
        return KernelLine(
            short_name=short_name(row["name"]),
            duration_ns=row["duration_ns"],
            layers=_layers(row) if has_place else [],
            frames=(self._frames(row["stack"]) or _line(row)) if has_place else [],
            module_markers=around.module_markers(),
            call_markers=around.call_markers(),
            sequence_markers=[f"{self._spelled(unit)}, seq = {numbers[0]}"] if unit and numbers else [],
            sequences=sequences,
            sub=sub,
            other_sequences=numbers[len(sequences) :],
            direction="bprop" if is_bprop else "fprop",
            modules=[module for module, _ in names] or ["na"],
            operators=[operator for _, operator in names],
            tid=int(row["tid"]) if (row["tid"] or "").isdecimal() else row["tid"],
            device=row["device"],
            stream=row["stream"],
            grid=_geometry(row["grid"]),
            block=_geometry(row["block"]),
            name=row["name"],
            rank=row["rank"],
            work=self._work(row, around, forward),
        )

    def _work(self, row: Row, around: EnclosingRanges, forward: EnclosingRanges) -> KernelWork:
        charged = self._ranges.get(row["charged_to"])
        described = charged if charged and charged.shapes else around.with_shapes() or forward.with_shapes()
        if row["sizes"]:
            is_linear = any(each.name.endswith("linear") for each in (*around.ranges, *forward.ranges))
            text: str | None = _problem_params(row["family"], row["sizes"], row["dtype"], is_linear)
        else:
            text = _input_params(described.shapes, described.types) if described else None
        family = Family(row["family"]) if row["family"] else None
        return KernelWork(row["flops"], row["traffic_bytes"], family, text)

    def _count(self, event: int | None) -> int:
        """Count a kernel of this event, and return how many the event launched before it."""
        if event is None:
            return 0
        self._launched[event] += 1
        return self._launched[event] - 1

    def _count_in_a_row(self, operator: object) -> int:
        """Count as PyProf does, running on through consecutive calls with the same name and number."""
        if operator is None:
            return 0
        self._latest = operator, self._latest[1] + 1 if operator == self._latest[0] else 0
        return self._latest[1]

    def _spelled(self, operator: HostRange) -> str:
        return without_aten(operator.own_name) if self._by_pyprof else operator.own_name

    def _frames_of(self, stack: int | None) -> list[str]:
        places = [f"{frame.file}:{frame.line}" for frame in self._stacks[stack] if frame.is_users or self._by_pyprof]
        if self._by_pyprof:
            return [place for place in places if not any(part in place for part in _LEFT_OUT_BY_PYPROF)]
        return places


def _layers(row: Row) -> list[str]:
    """Return the kernel's `layer:` labels, or else its module's path."""
    labelled = [label.split(":")[1] for label in json.loads(row["labels"] or "[]") if label.startswith("layer:")]
    return labelled or ([row["path"]] if row["path"] else [])


def _line(row: Row) -> list[str]:
    return [f"{row['file']}:{row['line']}"] if row["file"] else []


@cache
def _geometry(sizes: str | None) -> tuple[int, ...]:
    found = json.loads(sizes or "[]")
    return tuple(found) if isinstance(found, list) and all(type(size) is int for size in found) else ()


@lru_cache(1 << 12)
def _problem_params(family: str, sizes: str, dtype: str | None, is_linear: bool) -> str:
    """Write a problem's sizes and type in PyProf's notation, such as `M=32,N=8,K=16,fp32,`."""
    named = json.loads(sizes)
    if family == Family.MATMUL and {"M", "N"} <= named.keys():
        # BLAS counts by columns, so its M is the width of the result.
        batch = named.pop("B", 1) if is_linear else 1
        named["M"], named["N"] = named["N"], named["M"] * batch
    return "".join(f"{letter}={size}," for letter, size in named.items()) + (f"{_short_dtype(dtype)}," if dtype else "")


@lru_cache(1 << 12)
def _input_params(shapes: str, types: str | None) -> str | None:
    """Write a call's tensors in PyProf's notation, such as `[35,200]fp32;[200]fp32`."""
    try:
        arguments = rebuild(decode(shapes, types, None, None))[0]
    except (TypeError, ValueError, LookupError, AttributeError):  # A trace can hold anything in their place.
        return None
    listed = (each for argument in arguments for each in (argument if isinstance(argument, list) else [argument]))
    tensors = [each for each in listed if isinstance(each, Tensor)]
    # A number reaches most operators as a tensor without dimensions.
    sized = [tensor for tensor in tensors if tensor.shape] or tensors
    return (
        ";".join(f"[{','.join(map(str, tensor.shape))}]{_short_dtype(tensor.dtype or '')}" for tensor in sized) or None
    )


def _short_dtype(dtype: str) -> str:
    return dtype.replace("bfloat", "bf").replace("float", "fp")


if __name__ == "__main__":
    sys.exit(main())
