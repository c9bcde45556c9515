"""How a capture was recorded and what it lacks, so that each warning can name a remedy that fits it."""

from stepscope.contract import warnings as codes
from stepscope.contract.warnings import WarningRow, warning
from stepscope.store.database import Database

_HOLDS_OPERATORS = "state = 'saved' AND NOT (only_memory OR inspects)"
_STEPS_FOR_DEFAULT_WINDOWS = 10


def is_watched(database: Database) -> bool:
    """Whether stepscope recorded the capture, as opposed to another tool."""
    return database.has_rows("processes WHERE watched")


def is_launched(database: Database) -> bool:
    """Whether `stepscope run` chose the windows, so that its flags are the remedy for a poor one."""
    return database.has_rows("processes WHERE command IS NOT NULL")


def is_from_nvtx(database: Database) -> bool:
    """Whether Nsight or nvprof recorded the capture, so that torch.profiler's settings are no remedy."""
    return database.has_rows("processes WHERE tool IN ('nsight', 'nvprof')")


def is_from_ring(database: Database) -> bool:
    """Whether the operators come from the flight recorder, which hardly slows them and keeps no shapes."""
    return database.has_rows("processes WHERE tool = 'ring'")


def is_foreign_to_torch(database: Database) -> bool:
    """Whether the capture is of another framework or holds only memory, so that advice about torch would mislead."""
    return database.has_rows("processes WHERE tool NOT IN ('nsight', 'nvprof', 'ring')")


def has_stacks(database: Database) -> bool:
    """Whether torch's profiler recorded Python's stacks, so that `with_stack=True` is no remedy."""
    if database.has_rows("events WHERE stack IS NOT NULL"):
        return True
    return not is_watched(database) and database.has_rows("stacks")


def has_operators(database: Database) -> bool:
    return database.has_rows("events WHERE kind = 'operator'")


def has_shapes(database: Database) -> bool:
    return database.has_rows("events WHERE shapes IS NOT NULL")


def has_device_work(database: Database) -> bool:
    return database.has_rows("device_events")


def has_unseen_device(database: Database) -> bool:
    """Whether the program used a device whose work was not recorded, of which a warning already tells."""
    return database.has_rows(f"warnings WHERE code = '{codes.UNSUPPORTED_DEVICE}'")


def window_remedy(database: Database) -> str:
    """Say what to do about a run in which no window was saved."""
    if not database.has_rows("processes WHERE torch_version IS NOT NULL"):
        return "The program did not import torch."
    if database.has_rows(f"warnings WHERE code = '{codes.WINDOW_WITHHELD}'"):
        return "Another note says why."
    if database.value("SELECT count(*) FROM steps") > _STEPS_FOR_DEFAULT_WINDOWS:
        return "Record again without --window-steps 0 or --memory-steps 0."
    return "For a program with few steps or none, try --window-start 0."


def window_warnings(database: Database) -> list[WarningRow]:
    """Warn of a window that is missing, was cut short, or opened before the steps were typical."""
    if is_from_ring(database):
        return []
    found, launched = [], is_launched(database)
    if not database.has_rows("events") and is_watched(database):
        remedy = f" {window_remedy(database)}" if launched else ""
        return [warning(codes.NO_WINDOW, f"No window recorded operators.{remedy}")]
    for limit, flag in (("events", "--window-events"), ("time", "--window-seconds")):
        if count := database.value(f"SELECT count(*) FROM windows WHERE {_HOLDS_OPERATORS} AND ended_by = '{limit}'"):
            setting = flag if launched else "max_events"
            message = f"Profiling stopped early, at its limit on {limit} ({setting}), and may hold only part of a step."
            found.append(warning(codes.WINDOW_SHORTENED, message, count))
    too_early = f"""
        SELECT count(*) FROM windows JOIN (SELECT process, min(end_ns) AS first_end FROM steps GROUP BY process)
        USING (process) WHERE {_HOLDS_OPERATORS} AND start_ns < first_end
    """
    if launched and (count := database.value(too_early)):
        message = (
            "The program ended before the profiled steps were due, so operators are from start-up or the first step, "
            "which are not typical. Run more steps, or lower --window-start."
        )
        found.append(warning(codes.WINDOW_IN_WARMUP, message, count))
    return found


def graph_replay_warnings(database: Database) -> list[WarningRow]:
    """Warn of kernels that were replayed from a graph, and would have operators if its capture were given."""
    if not has_device_work(database) or is_from_nvtx(database):
        return []
    count = database.value(
        f"""
        SELECT count(*) FROM device_events SEMI JOIN (
            SELECT process, id AS launch FROM events WHERE kind = 'runtime' AND contains(name, 'GraphLaunch')
        ) USING (process, launch)
        WHERE process NOT IN (SELECT process FROM events WHERE replayed)
        AND NOT EXISTS (FROM warnings WHERE code = '{codes.GRAPH_KERNELS_UNMATCHED}')
        """
    )
    message = "Kernels replayed from a graph have no operator. --graph-capture takes a trace of its capture."
    return [warning(codes.GRAPH_WITHOUT_CAPTURE, message, count)] if count else []
