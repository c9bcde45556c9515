"""TODO: what this module does."""

from stepscope.contract.warnings import (
    GRAPH_KERNELS_UNMATCHED,
    GRAPH_WITHOUT_CAPTURE,
    NO_WINDOW,
    UNSUPPORTED_DEVICE,
    WINDOW_IN_WARMUP,
    WINDOW_SHORTENED,
    WINDOW_WITHHELD,
    warning,
)
from stepscope.store.database import Database, Row

_OF_OPERATORS = "state = 'saved' AND NOT only_memory"
_STEPS_FOR_DEFAULT_WINDOWS = 10


def is_watched(database: Database) -> bool:
    """Whether stepscope recorded the source, as opposed to another tool."""
    return bool(database.value("SELECT bool_or(watched) FROM processes"))


def is_from_nvtx(database: Database) -> bool:
    """Whether Nsight or nvprof recorded the source, so that torch.profiler's settings are no remedy."""
    return bool(database.value("SELECT bool_or(tool IN ('nsight', 'nvprof')) FROM processes"))


def is_foreign_to_torch(database: Database) -> bool:
    """Whether it is MXNet's, or a file of memory alone, where advice about torch's profiler would mislead."""
    return bool(database.value("SELECT bool_or(tool IN ('mxnet', 'allocator')) FROM processes"))


def is_from_ring(database: Database) -> bool:
    """Whether its operators are the flight recorder's, which hardly slows them and keeps no shapes."""
    return bool(database.value("SELECT bool_or(tool = 'ring') FROM processes"))


def is_launched(database: Database) -> bool:
    """Whether `stepscope run` chose the windows, so that its flags are the remedy for a poor one."""
    return bool(database.value("SELECT count(command) FROM processes"))


def window_remedy(database: Database) -> str:
    """For a run in which no window was saved."""
    if not database.value("SELECT count(torch_version) FROM processes"):
        return "The program did not import torch."
    if database.value(f"SELECT count(*) FROM warnings WHERE code = '{WINDOW_WITHHELD}'"):
        return "The other warning says why."
    if database.value("SELECT count(*) FROM steps") > _STEPS_FOR_DEFAULT_WINDOWS:
        return "Record again with the default options for windows."
    return "For a program with few steps or none, try --window-start 0."


def window_warnings(database: Database) -> list[Row]:
    """What a reader of operator figures should know about the window that they come from."""
    if is_from_ring(database):
        return []
    found, launched = [], is_launched(database)
    if not database.value("SELECT count(*) FROM events") and is_watched(database):
        return [warning(NO_WINDOW, "No window recorded operators." + f" {window_remedy(database)}" * launched)]
    for limit, flag in (("events", "--window-events"), ("time", "--window-seconds")):
        if count := database.value(f"SELECT count(*) FROM windows WHERE {_OF_OPERATORS} AND ended_by = '{limit}'"):
            setting = flag if launched else "max_events"
            message = f"The window closed early, at its limit on {limit} ({setting}), and may hold only part of a step."
            found.append(warning(WINDOW_SHORTENED, message, count))
    too_early = launched and database.value(
        f"""
        SELECT count(*) FROM windows JOIN (SELECT process, min(end_ns) AS first_end FROM steps GROUP BY process)
        USING (process) WHERE {_OF_OPERATORS} AND start_ns < first_end
        """
    )
    if too_early:
        message = (
            "Operators include start-up or the first step, which are not typical. For steady steps, the program "
            "must run more of them than --window-start."
        )
        found.append(warning(WINDOW_IN_WARMUP, message, too_early))
    return found


# MERGED Tells a reader of operators or modules that a graph's kernels could have theirs too.


def graph_replay_warnings(database: Database) -> list[Row]:
    if not database.value("SELECT EXISTS (FROM device_events)") or is_from_nvtx(database):
        return []
    count = database.value(
        f"""
        SELECT count(*) FROM device_events SEMI JOIN (
            SELECT process, id AS launch FROM events WHERE kind = 'runtime' AND contains(name, 'GraphLaunch')
        ) USING (process, launch)
        WHERE process NOT IN (SELECT process FROM events WHERE replayed)
        AND NOT EXISTS (FROM warnings WHERE code = '{GRAPH_KERNELS_UNMATCHED}')
        """
    )
    message = "Kernels replayed from a graph have no operator. --graph-capture takes a trace of its capture."
    return [warning(GRAPH_WITHOUT_CAPTURE, message, count)] if count else []


def has_stacks(database: Database) -> bool:
    """Whether torch's profiler recorded Python's stacks, so that `with_stack=True` is no remedy."""
    return bool(database.value("SELECT EXISTS (FROM events WHERE stack IS NOT NULL)")) or (
        not is_watched(database) and bool(database.value("SELECT EXISTS (FROM stacks)"))
    )


def has_unseen_device(database: Database) -> bool:
    return bool(database.value(f"SELECT count(*) FROM warnings WHERE code = '{UNSUPPORTED_DEVICE}'"))
