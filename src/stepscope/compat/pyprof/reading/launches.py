"""The kernels in a capture's tables, as the lines of the pipe."""

import json
from collections import Counter
from collections.abc import Iterator
from functools import cache

from stepscope.analyses.common.scope import COUNTED
from stepscope.compat.pyprof.host_ranges import EnclosingRanges, HostRange, bare
from stepscope.compat.pyprof.kernel_lines import KernelLine, KernelWork
from stepscope.compat.pyprof.reading import params
from stepscope.costs.kernel_names import short_name
from stepscope.costs.model import Family
from stepscope.store.database import Database, Row

_KERNELS_AT_A_TIME = 50_000
_IS_CALL = "kind = 'operator' AND (types IS NOT NULL OR regexp_full_match(name, '(torch|Tensor)\\.[\\w.]+'))"
_LEFT_OUT_BY_PYPROF = (
    "/torch/nn/modules/", "/torch/nn/functional.py", "/torch/tensor.py", "/torch/_tensor.py", "/torch/_utils.py",
    "/torch/_jit_internal.py", "/torch/autograd/__init__.py", "/torch/optim/", "/apex/optimizers/", "/pyprof/nvtx/",
)  # fmt: skip


def kernels_in(database: Database) -> Iterator[KernelLine]:
    """Process by process, in order of start."""
    for process in database.rows("SELECT process, tool FROM processes ORDER BY rank, process"):
        yield from _Process(database, process["process"], has_markers=process["tool"] is not None).kernels()


class _Process:
    def __init__(self, database: Database, process: int, has_markers: bool) -> None:
        self._database, self._own = database, f"process = {process:d}"
        self._is_call = _IS_CALL if has_markers else "false"
        # Only the original wraps torch's functions. Its captures get its own rules, so that old results still compare.
        wraps_torch = f"{self._is_call} AND regexp_matches(name, '^(torch|Tensor)\\.')"
        self._by_pyprof = database.value(f"SELECT count(*) > 0 FROM events WHERE {self._own} AND {wraps_torch}")
        self._stacks = {row["stack"]: row for row in database.rows(f"FROM stacks WHERE {self._own}")}
        self._frames = cache(self._frames_of)
        self._ranges: dict[int, HostRange] = {}
        self._launched: Counter[int] = Counter()
        self._latest: tuple[object, int] = None, 0

    def kernels(self) -> Iterator[KernelLine]:
        database, own = self._database, self._own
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
        """The events around these launches, and around the forward operators of those."""
        found = self._database.connection.execute(f"""
            WITH RECURSIVE own AS NOT MATERIALIZED (FROM events WHERE {self._own}), wanted(id) AS (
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
        else:
            names = (forward if forward.dispatched and not (around.calls or row["is_recomputed"]) else around).names()

        numbers = [row[key] for key in ("outer_sequence", "sequence") if row[key] is not None]
        if is_bprop:
            numbers.reverse()
        main = numbers[: 0 if in_backward and not is_bprop else 1]  # old torch numbered what has no forward, too
        unit = (around.node if is_bprop else None) or next(iter(around.dispatched or around.operators[::-1]), None)
        if self._by_pyprof:
            sub = self._count_in_a_row((main, names) if numbers else None)
        else:
            sub = self._count(unit.id if unit else around.calls[-1].id if around.calls else row["caller"])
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
            sequences=main,
            sub=sub,
            other_sequences=numbers[len(main) :],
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
            text: str | None = params.of_problem(row["family"], row["sizes"], row["dtype"], is_linear)
        else:
            text = described and params.of_inputs(described.shapes, described.types)
        return KernelWork(row["flops"], row["traffic_bytes"], row["family"] and Family(row["family"]), text)

    def _count(self, event: int | None) -> int:
        """How many kernels it launched before this one."""
        if event is None:
            return 0
        self._launched[event] += 1
        return self._launched[event] - 1

    def _count_in_a_row(self, operator: object) -> int:
        """PyProf's count, which runs on through further calls with the same name and number."""
        if operator is None:
            return 0
        self._latest = operator, self._latest[1] + 1 if operator == self._latest[0] else 0
        return self._latest[1]

    def _spelled(self, operator: HostRange) -> str:
        return bare(operator.own_name) if self._by_pyprof else operator.own_name

    def _frames_of(self, stack: int | None) -> list[str]:
        frames = []
        while stack is not None:
            frame = self._stacks[stack]
            text = f"{frame['file']}:{frame['line']}"
            if self._by_pyprof:
                is_shown = not any(part in text for part in _LEFT_OUT_BY_PYPROF)
            else:
                is_shown = frame["user_stack"] == stack
            frames += [text] * is_shown
            stack = frame["parent"]
        return frames[::-1]


def _layers(row: Row) -> list[str]:
    """Without labels, the module's path says the same."""
    labelled = [label.split(":")[1] for label in json.loads(row["labels"] or "[]") if label.startswith("layer:")]
    return labelled or ([row["path"]] if row["path"] else [])


def _line(row: Row) -> list[str]:
    return [f"{row['file']}:{row['line']}"] if row["file"] else []


@cache
def _geometry(sizes: str | None) -> tuple[int, ...]:
    found = json.loads(sizes or "[]")
    return tuple(found) if isinstance(found, list) and all(type(size) is int for size in found) else ()
