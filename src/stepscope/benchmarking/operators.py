"""Operator tables, from calls of their own: the profiler slows what it records."""

import contextlib
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NotRequired, TypedDict

import torch

from stepscope.benchmarking.state import Accelerators
from stepscope.benchmarking.timing import VariantTimer
from stepscope.capture.process.log import Log, now
from stepscope.capture.windows import gpu_tracing
from stepscope.capture.windows.controller import WindowClient, WindowController
from stepscope.capture.windows.policies import Scheduled
from stepscope.capture.windows.schedules import Turn
from stepscope.capture.windows.settings import NamedTrace
from stepscope.capture.windows.step_detector import Progress
from stepscope.capture.windows.window import ProfilerWindow
from stepscope.contract import layout
from stepscope.contract.warnings import KERNELS_LOST, NO_OPERATORS, STEPS_INFERRED, WarningRow, warning

if TYPE_CHECKING:
    from stepscope.analyses.operators import OperatorTimes

_MOST_CALLS = 10
_DURATION_NS = 50_000_000
_LABEL = "stepscope.benchmark "


class OperatorPerCall(TypedDict):
    """One operator's counts and times as `stepscope ops` gives them, as means per call of the variant."""

    name: Annotated[str, "The operator, runtime call or annotation"]
    input_shapes: NotRequired[Annotated[Any, "The shapes of its arguments, with `by_shape`"]]
    kind: Annotated[str, "`operator`, `runtime` or `annotation`"]
    calls: Annotated[float, "How often it ran"]
    self_cpu_ns: Annotated[int, "Host time, without its children"]
    total_cpu_ns: Annotated[int, "Host time, with its children"]
    self_device_ns: Annotated[int | None, "The device work that it launched itself"]
    total_device_ns: Annotated[int | None, "The device work that it and its children launched"]


# There is a table for each variant's position and direction.
OperatorTables = dict[tuple[int, str], list[OperatorPerCall]]


def operator_tables(
    timers: Sequence[VariantTimer],
    by_shape: bool,
    accelerators: Accelerators,
    seed: Callable[[int], None],
    warnings: list[WarningRow],
) -> OperatorTables:
    """One window serves all variants, since starting the profiler and reading its trace are what is slow."""
    with tempfile.TemporaryDirectory(prefix="stepscope-") as folder:
        log = Log(str(Path(folder, layout.LOG)), lambda message: warnings.append(warning(NO_OPERATORS, message)))
        # The trace is deleted at once, so it may take all of the free space.
        log.share = 1
        settings = NamedTrace(name="Operators", device=bool(accelerators.modules), shapes=by_shape)
        with _open_window(log, settings) as window:
            for position, timer in enumerate(timers if window and window.holds_the_profiler else ()):
                seed(0)
                _record(position, timer, accelerators.synchronize)
        if not (window and window.trace):
            return {}
        return _read(Path(folder), by_shape, bool(window.news["on_gpu"]), warnings)


class _Untimed:
    """No steps are watched, so nobody needs to know of the pauses that a window takes."""

    def held_up_since(self, start: int) -> int:
        return now()

    def window_opened(self, window: ProfilerWindow) -> None:
        pass


@contextlib.contextmanager
def _open_window(log: Log, settings: NamedTrace) -> Iterator[ProfilerWindow | None]:
    controller, policy = WindowController(log, _Untimed(), Progress()), Scheduled()
    controller.profile = WindowClient(policy, log)
    policy.take_turn(Turn((settings,)))
    try:
        controller.open_if_due(now())
        yield controller.window
    finally:
        controller.finish()
        gpu_tracing.detach(log, is_last_chance=True)


def _record(position: int, timer: VariantTimer, synchronize: Callable[[], None]) -> None:
    variant = timer.variant

    def run(is_counted: bool) -> None:
        def marked(direction: str, call: Callable[[], Any]) -> Any:
            with torch.profiler.record_function(f"{_LABEL}{position} {direction}" if is_counted else "warm-up"):
                result = call()
            synchronize()
            return result

        output = marked("forward", variant.call)
        if variant.runs_backward:
            marked("backward", variant.prepare_backward(output))

    with variant.blamed():
        run(is_counted=False)
        for _ in range(min(int(_DURATION_NS / max(timer.typical_ns, 1)) + 1, _MOST_CALLS)):
            run(is_counted=True)


def _read(folder: Path, by_shape: bool, on_gpu: bool, warnings: list[WarningRow]) -> OperatorTables:
    # These load Arrow and DuckDB, which should not be in the process while calls are timed.
    from stepscope.analyses.operators import operator_times
    from stepscope.analyses.table import capture_warnings
    from stepscope.ingest.building import store_tables
    from stepscope.store.database import Database

    store_tables(folder)
    database, tables = Database(folder / layout.TABLES), {}
    is_ours = f"starts_with(name, '{_LABEL}')"
    with contextlib.closing(database):
        spans = "list([start_ns, start_ns + duration_ns]) AS spans"
        for row in database.rows(f"SELECT name, {spans} FROM events WHERE {is_ours} GROUP BY name"):
            # Operators are chosen by time, not by nesting: on an accelerator, backward runs on threads of its own.
            inside = " OR ".join(f"start_ns BETWEEN {start} AND {end}" for start, end in row["spans"])
            totals = operator_times(database, by_shape, f"NOT {is_ours} AND ({inside})")
            position, direction = row["name"].removeprefix(_LABEL).split()
            tables[int(position), direction] = [_per_call(total, len(row["spans"])) for total in totals]
        # A working recording would have at least our own syncs.
        if on_gpu and not database.value("SELECT count(*) FROM events WHERE kind = 'runtime'"):
            warnings.append(warning(KERNELS_LOST, "The recording of the GPU failed, so operators have no device time."))
        warnings += ({**each, "count": 1} for each in capture_warnings(database) if each["code"] != STEPS_INFERRED)
    return tables


def _per_call(total: "OperatorTimes", calls: int) -> OperatorPerCall:
    count = total["calls"] / calls
    row: OperatorPerCall = {
        **total,
        "calls": int(count) if count.is_integer() else round(count, 2),
        "self_cpu_ns": round(total["self_cpu_ns"] / calls),
        "total_cpu_ns": round(total["total_cpu_ns"] / calls),
    }
    for key in ("self_device_ns", "total_device_ns"):
        if (ns := total[key]) is not None:
            row[key] = round(ns / calls)
    if "input_shapes" in total:
        row["input_shapes"] = json.loads(total["input_shapes"] or "null")
    return row
