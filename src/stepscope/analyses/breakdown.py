"""How long is a step, and where does its time go? These are the summary's figures, without its findings."""

from collections.abc import Callable, Iterable
from typing import Annotated, TypedDict, TypeVar

from stepscope.analyses.common.provenance import window_warnings
from stepscope.analyses.common.scope import (
    EventTables,
    Scope,
    main_scope,
    recorded_tables,
    sum_by_phase,
    with_launched_time,
)
from stepscope.analyses.device import DeviceRow, DeviceUsage, device, devices_per_step
from stepscope.analyses.generation import GenerationTimes, generation_times
from stepscope.analyses.kernels import KernelName
from stepscope.analyses.library_lines import calls_libraries
from stepscope.analyses.lines import LibraryCoverage, LineRow, LinesResult, lines_of_a_step
from stepscope.analyses.memory.usage import MemoryOverview, memory_overview
from stepscope.analyses.module_groups import GroupTimes, ModuleRoles
from stepscope.analyses.modules import ModuleAmounts, ModuleTimes, module_times
from stepscope.analyses.operators import OperatorTimes, operator_times
from stepscope.analyses.steps import (
    PhaseTimes,
    ProcessTotals,
    StepsOfKind,
    StepTimes,
    process_totals,
    step_time_warnings,
    steps_by_kind,
)
from stepscope.analyses.utilisation import Utilisation, utilisation
from stepscope.contract.results import Rank, all_null, select_keys
from stepscope.costs.kernel_names import short_name
from stepscope.peaks.peak import Peaks
from stepscope.store.database import Database
from stepscope.store.schema import PHASES

_TOP = 5
_TOP_IN_LIBRARIES = 8  # A library spreads over more lines than the call of it does.
_LARGE_PART = 1 / 3
_HIDDEN_IN_COPIES = 1 / 5
_Part = TypeVar("_Part")


class ProcessRow(TypedDict):
    """One recorded process or trace file."""

    process: Annotated[int, "Its number in [the tables](tables.md)"]
    rank: Rank
    origin: Annotated[str, "The file or subfolder that it came from"]
    watched: Annotated[bool, "Whether stepscope recorded it"]
    world_size: Annotated[int | None, "The number of ranks in the job"]
    pid: Annotated[int | None, "Its process id"]
    start_ns: Annotated[int, "The first moment that was recorded"]
    end_ns: Annotated[int, "The last moment that was recorded"]
    command: Annotated[str | None, "What `stepscope run` started"]
    ending: Annotated[str | None, "How that command ended"]
    python_version: Annotated[str | None, "Python's version"]
    torch_version: Annotated[str | None, "The version of torch"]
    device_name: Annotated[str | None, "The device that it computed on"]
    cpu_name: Annotated[str | None, "The host's processor"]
    threads: Annotated[int | None, "The number of torch's intra-op threads"]
    cores: Annotated[int | None, "The cores that it may use, by its affinity and its container's quota"]
    git_commit: Annotated[str | None, "The commit of the program's checkout"]
    tool: Annotated[str | None, "What recorded it, as in [the table](tables.md#processes)"]
    flight_recorder: Annotated[bool | None, "Whether the flight recorder was running"]


class PartOfStep(TypedDict):
    """The size of one of a step's largest parts."""

    amount_ns: Annotated[int, "Its part of the mean step, or of a capture without steps"]
    share: Annotated[float, "Its share of all the time of its sort"]


class _KernelTime(KernelName):
    duration_ns: Annotated[int, "Its exposed time in the recorded steps"]


class TopOperator(OperatorTimes, PartOfStep):
    """One of the largest operators, with its times in the recorded steps."""


class TopKernel(_KernelTime, PartOfStep):
    """One of the largest kernels."""


class TopModule(ModuleTimes, PartOfStep):
    """One of the largest modules, with its times in the recorded steps."""


class TopClassPart(GroupTimes, PartOfStep):
    """The modules of a class that one other class holds, with their times in the recorded steps."""


class TopModuleClass(GroupTimes, PartOfStep):
    """One of the largest classes of module, with its times in the recorded steps."""

    parts: Annotated[list[TopClassPart], "Its largest parts, by the class that holds them"]


class TopLine(LineRow, PartOfStep):
    """One of the largest lines."""


class StepBreakdown(StepTimes, Utilisation, ProcessTotals):
    """The time of a step of the main kind, and its largest parts."""

    steps: Annotated[int, "The number of steps, with warm-up and evaluation"]
    kind: Annotated[str | None, "The main kind of step, which is training if there is any"]
    phases: Annotated[PhaseTimes, "The mean steady step by phase, or the whole of a capture without steps"]
    device_phases: Annotated[PhaseTimes | None, "A step's device work, by the phase that launched it"]
    device_coverage: Annotated[float | None, "The share of device work whose launch is known"]
    kinds: Annotated[list[StepsOfKind], "The same figures for each kind of step, the main one first"]
    generation: Annotated[GenerationTimes | None, "The speed of [text generation](../frameworks.md#text-generation)"]
    recorded_steps: Annotated[float, "How many steps the operators, kernels and modules come from, per process"]
    ops: Annotated[list[TopOperator], "The largest operators, by device time if there is any, or else by self time"]
    kernels: Annotated[list[TopKernel], "The largest kernels"]
    modules: Annotated[list[TopModule], "The largest modules, without their children"]
    module_classes: Annotated[list[TopModuleClass], "The same by class, where layers repeat"]
    lines: Annotated[list[TopLine], "The largest lines, by host time"]
    device_lines: Annotated[list[TopLine], "The largest lines, by the device work that they launched"]
    worker_lines: Annotated[list[TopLine], "The largest lines inside DataLoader workers"]
    library_calls: Annotated[list[TopLine], "Libraries' largest lines, where a call of one holds much of the step"]
    device_library_calls: Annotated[list[TopLine], "The same by the device work that they launched, in a trace"]
    libraries: Annotated[LibraryCoverage | None, "What those two lists could follow; null where they are empty"]
    devices: Annotated[list[DeviceRow], "The rows of `device`, over the whole capture"]
    devices_per_step: Annotated[list[DeviceUsage], "The same for a mean step"]
    memory: Annotated[MemoryOverview, "The peak of [tensors' memory](memory.md), and any trouble with it"]
    processes: Annotated[list[ProcessRow], "The processes that were recorded"]


def step_breakdown(database: Database, peaks: Peaks) -> StepBreakdown:
    scope = main_scope(database)
    recorded, recorded_steps = recorded_tables(database, scope), scope.recorded_steps
    kinds = steps_by_kind(database)
    processes = database.rows_as(ProcessRow, "FROM processes ORDER BY rank, process")
    phases = kinds[0]["phases"] if kinds else _phase_times(database, "phases", len(processes))
    used = utilisation(database, scope, peaks)
    devices = device(database)["rows"]
    # Shares of device time are of all of it, with the work that has no operator, module or line.
    device_ns, launched_ns = database.rows(
        "SELECT coalesce(sum(duration_ns), 0) AS everything, "
        f"coalesce(sum(duration_ns) FILTER (phase IS NOT NULL), 0) AS launched FROM {recorded.device_events}"
    )[0].values()

    ops = operator_times(database, events=with_launched_time(recorded))
    working = [row for row in ops if devices or row["kind"] != "annotation"] or ops
    work_ns = device_ns if devices else sum(row["self_cpu_ns"] for row in working)
    top_ops = _top(working, lambda row: row["self_device_ns" if devices else "self_cpu_ns"], recorded_steps, work_ns)
    top_kernels = _top(_longest_kernels(database, recorded), lambda row: row["duration_ns"], recorded_steps, device_ns)
    modules = module_times(database, recorded) if database.has_rows("module_calls") else []

    def own_time(row: ModuleAmounts) -> int:
        return row["self_device_ns" if devices else "self_ns"] or 0

    modules_ns = max(work_ns, sum(map(own_time, modules)))
    top_modules = _top(modules, own_time, recorded_steps, modules_ns)

    lines = lines_of_a_step(database, scope, recorded)
    deeper = _lines_with_libraries(database, scope, recorded, lines, device_ns)
    in_libraries = [row for row in deeper["rows"] if row["library"]] if deeper else []

    def top_lines(amount: Callable[[LineRow], int | None], steps: float, whole: int) -> list[TopLine]:
        return [{**row, **part} for row, part in _top(lines["rows"], amount, steps, whole)]

    def top_calls(amount: Callable[[LineRow], int | None], steps: float, whole: int) -> list[TopLine]:
        return [{**row, **part} for row, part in _top(in_libraries, amount, steps, whole, _TOP_IN_LIBRARIES)]

    memory, memory_warnings = memory_overview(database)
    warnings = step_time_warnings(database, scope) + window_warnings(database) + used["warnings"]
    warnings += (deeper or lines)["warnings"]
    return {
        "steps": sum(kind["steps"] for kind in kinds),
        "kind": scope.kind,
        **(select_keys(StepTimes, kinds[0]) if kinds else all_null(StepTimes)),
        "phases": phases,
        "device_phases": _phase_times(database, recorded.device_events, recorded_steps or 1) if devices else None,
        "device_coverage": launched_ns / device_ns if device_ns else None,
        "kinds": kinds,
        "generation": generation_times(database, kinds),
        **used,
        **process_totals(database),
        "recorded_steps": recorded_steps / len(processes),
        "ops": [{**row, **part} for row, part in top_ops],
        "kernels": [{**row, **part} for row, part in top_kernels],
        "modules": [{**row, **part} for row, part in top_modules],
        "module_classes": _top_classes(modules, own_time, recorded_steps, modules_ns),
        "lines": top_lines(lambda row: row["time_ns"], scope.steady_steps, lines["total_ns"]),
        "device_lines": top_lines(lambda row: row["device_ns"], recorded_steps, device_ns),
        "worker_lines": top_lines(lambda row: row["worker_ns"], _steps_beside_workers(database, scope), 0),
        "library_calls": top_calls(lambda row: row["time_ns"], scope.steady_steps, lines["total_ns"]),
        "device_library_calls": top_calls(lambda row: row["device_ns"], recorded_steps, device_ns),
        "libraries": deeper["libraries"] if deeper else None,
        "devices": devices,
        "devices_per_step": devices_per_step(database, scope) if devices else [],
        "memory": memory,
        "processes": processes,
        "warnings": warnings + memory_warnings,
    }


def _steps_beside_workers(database: Database, scope: Scope) -> int:
    """Count the steady steps up to the last sample of a worker, since workers are sampled only at first."""
    sampled_until = "SELECT process, max(time_ns) AS last_ns FROM samples WHERE worker NOT NULL GROUP BY process"
    query = f"SELECT count(*) FROM steps LEFT JOIN ({sampled_until}) USING (process) WHERE {scope.steady}"
    return int(database.value(f"{query} AND coalesce(start_ns < last_ns + 1e9, true)"))


def _phase_times(database: Database, table: str, divisor: float) -> PhaseTimes:
    amounts = sum_by_phase(database, "duration_ns", table)
    return select_keys(PhaseTimes, {f"{phase}_ns": round(amounts[phase] / divisor) for phase in PHASES})


def _longest_kernels(database: Database, recorded: EventTables) -> list[_KernelTime]:
    query = f"SELECT name, sum(duration_ns) AS ns FROM {recorded.device_events} GROUP BY 1 ORDER BY 2 DESC, 1"
    return [
        {"name": row["name"], "duration_ns": row["ns"], "short_name": short_name(row["name"])}
        for row in database.rows(f"{query} LIMIT {_TOP}")
    ]


def _top_classes(
    modules: list[ModuleTimes], own_time: Callable[[ModuleAmounts], int], steps: float, whole: int
) -> list[TopModuleClass]:
    """List classes only where the list of modules would leave much of the time out, in copies of the same layers."""
    roles = ModuleRoles(modules)
    listed = sorted(modules, key=own_time, reverse=True)[:_TOP]
    hidden_ns = sum(own_time(row) for row in roles.repeated() if row not in listed)
    if hidden_ns <= _HIDDEN_IN_COPIES * sum(map(own_time, modules)):
        return []
    by_parent = [group.times for group in roles.groups(lambda role: (role.type, role.parent))]

    def parts_of(kind: str | None) -> list[TopClassPart]:
        parts = (row for row in by_parent if row["type"] == kind)
        return [{**row, **part} for row, part in _top(parts, own_time, steps, whole)]

    classes = (group.times for group in roles.groups(lambda role: role.type))
    return [{**row, **part, "parts": parts_of(row["type"])} for row, part in _top(classes, own_time, steps, whole)]


def _lines_with_libraries(
    database: Database, scope: Scope, recorded: EventTables, lines: LinesResult, device_ns: int
) -> LinesResult | None:
    """Go on into libraries, if one line holds much of the step and much of the step turns out to be theirs."""
    on_host = [lines["unattributed_ns"], *(row["time_ns"] for row in lines["rows"])]
    on_device = [row["device_ns"] or 0 for row in lines["rows"]]
    if max(on_host) <= _LARGE_PART * lines["total_ns"] and max(on_device, default=0) <= _LARGE_PART * device_ns:
        return None
    if not calls_libraries(database, scope.steady):
        return None
    deeper = lines_of_a_step(database, scope, recorded, libraries=True)
    if not (followed := deeper["libraries"]):
        return None
    launched_ns = sum(row["device_ns"] or 0 for row in deeper["rows"] if row["library"])
    is_much_of_host = followed["share"] > _LARGE_PART * (1 - followed["backward_share"])
    return deeper if is_much_of_host or launched_ns > _LARGE_PART * device_ns else None


def _top(
    rows: Iterable[_Part], amount: Callable[[_Part], int | None], steps: float, whole: int, most: int = _TOP
) -> list[tuple[_Part, PartOfStep]]:
    """Pick the largest few rows. Shares are of `whole`, or of the sum of all rows if that is larger."""
    ranked = sorted(((size, row) for row in rows if (size := amount(row))), key=lambda pair: -pair[0])
    whole = max(whole, sum(size for size, _ in ranked))
    return [(row, {"amount_ns": round(size / (steps or 1)), "share": size / whole}) for size, row in ranked[:most]]
