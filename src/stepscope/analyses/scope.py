"""Which steps a figure speaks of."""

from dataclasses import dataclass

from stepscope.contract.warnings import NO_WINDOW, WINDOW_IN_WARMUP, WINDOW_SHORTENED, WINDOW_WITHHELD, warning
from stepscope.store.database import Database, Row, literal
from stepscope.store.schema import STEP_KINDS, UNCOUNTED_PHASES

EVERYTHING = "true"
COUNTED = f"phase NOT IN {UNCOUNTED_PHASES}"
# What comes only now and then is best sought in all of these steps, even where few of them are steady.
ORDINARY = "(steady OR after_change)"
_OF_OPERATORS = "state = 'saved' AND NOT only_memory"
_STEPS_FOR_DEFAULT_WINDOWS = 10
_STEP_KEY = "process * 4294967296 + step"


@dataclass
class Scope:
    """Steps of the main kind: training if there is any."""

    kind: str | None
    steady_steps: int
    recorded_steps: float
    is_recorded: str = "recorded > 0"  # a condition on `steps`

    @property
    def steady(self) -> str:
        """A condition on any table with `process` and `step`."""
        return self._steps_that("steady") if self.kind else EVERYTHING

    @property
    def ordinary(self) -> str:
        return self._steps_that(ORDINARY) if self.kind else EVERYTHING

    @property
    def recorded(self) -> str:
        return self._steps_that(self.is_recorded) if self.recorded_steps else EVERYTHING

    def _steps_that(self, condition: str) -> str:
        return steps_where(f"kind = {literal(self.kind or '')} AND {condition}")


def is_watched(database: Database) -> bool:
    """Whether stepscope recorded the source, as opposed to another tool."""
    return bool(database.value("SELECT bool_or(watched) FROM processes"))


def is_from_nvtx(database: Database) -> bool:
    """Whether Nsight or nvprof recorded the source, so that torch.profiler's settings are no remedy."""
    return bool(database.value("SELECT bool_or(tool IN ('nsight', 'nvprof')) FROM processes"))


def is_beyond_advice(database: Database) -> bool:
    """Whether it is MXNet's, or a file of memory alone, where advice about torch's profiler would mislead."""
    return bool(database.value("SELECT bool_or(tool IN ('mxnet', 'allocator')) FROM processes"))


def is_of_a_ring(database: Database) -> bool:
    """Whether its operators are the flight recorder's, which hardly slows them and keeps no shapes."""
    return bool(database.value("SELECT bool_or(tool = 'ring') FROM processes"))


def steps_where(condition: str) -> str:
    return f"{_STEP_KEY} IN (SELECT {_STEP_KEY} FROM steps WHERE {condition})"


def is_launched(database: Database) -> bool:
    """Whether `stepscope run` chose the windows, so that its flags are the remedy for a poor one."""
    return bool(database.value("SELECT count(command) FROM processes"))


def main_scope(database: Database) -> Scope:
    if not is_watched(database):  # a trace has all of its steps recorded, so the steady ones speak for it
        recorded = "steady"
    elif database.value("SELECT EXISTS (FROM events WHERE kind = 'operator')"):
        # A window of kernels alone would dilute the operators' time per step.
        recorded = f"recorded > 0 AND {_STEP_KEY} IN (SELECT {_STEP_KEY} FROM events WHERE kind = 'operator')"
    else:
        recorded = "recorded > 0"
    kinds = database.rows(
        f"""
        SELECT kind, count(*) FILTER (steady) AS steady_steps,
               coalesce(sum(recorded) FILTER ({recorded}), 0) AS recorded_steps
        FROM steps GROUP BY kind
        """
    )
    if not kinds:
        return Scope(None, 0, 0)
    main = min(kinds, key=lambda row: STEP_KINDS.index(row["kind"]))
    return Scope(**main, is_recorded=recorded)


def step_time(database: Database, scope: Scope, average: str = "median") -> int:
    """The one that every command quotes. Tables of a step's parts add up to its `avg`."""
    query = f"SELECT {average}(duration_ns)::BIGINT FROM steps WHERE steady AND kind = ?"
    return int(database.value(query, [scope.kind]) or 0)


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
    if is_of_a_ring(database):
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
