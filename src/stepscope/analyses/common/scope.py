"""Which steps a figure speaks of."""

from dataclasses import dataclass
from typing import NamedTuple

from stepscope.analyses.common.provenance import (
    is_watched,
)
from stepscope.store.database import Database, Row, literal
from stepscope.store.schema import PHASES, STEP_KINDS, UNCOUNTED_PHASES

EVERYTHING = "true"
COUNTED = f"phase NOT IN {UNCOUNTED_PHASES}"
# What comes only now and then is best sought in all of these steps, even where few of them are steady.
ORDINARY = "(steady OR after_change)"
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


def steps_where(condition: str) -> str:
    return f"{_STEP_KEY} IN (SELECT {_STEP_KEY} FROM steps WHERE {condition})"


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


# MERGED Brings the recorded steps onto the headline's clock, so that their parts add up to no more than the mean step.
#
# MERGED A window slows the host, and device work overlaps, so the tables as they stand add up to more.


class EventTables(NamedTuple):
    """Each is SQL for the table of its name, or for some of its rows."""

    events: str = "events"
    module_calls: str = "module_calls"
    device_events: str = "device_events"

    @classmethod
    def where(cls, condition: str) -> "EventTables":
        return cls(*(f"(FROM {name} WHERE {condition})" for name in cls._fields))


def recorded_tables(database: Database, scope: Scope) -> EventTables:
    """Device work keeps its exposed time, and a phase that a window slowed is brought down to its usual length."""
    work = f"FROM device_events WHERE {scope.recorded}"
    on_host, on_device = "1", 1.0
    if scope.recorded_steps:
        on_host = _slowdowns(database, scope)
        exposed = database.value(f"SELECT sum(exposed_ns) {work}") or 1
        on_device = min(step_time(database, scope, "avg") * scope.recorded_steps / float(exposed), 1)
    exposed_ns = f"(exposed_ns * {on_device:.12e})::BIGINT"
    scaled = f"(self_ns * {on_host})::BIGINT AS self_ns, (duration_ns * {on_host})::BIGINT AS duration_ns"
    return EventTables(
        f"""(
            SELECT events.* REPLACE ({scaled}, self_device_ns * 0 + coalesce(launched_ns, 0) AS self_device_ns)
            FROM (FROM events WHERE {scope.recorded}) events LEFT JOIN (
                SELECT process, coalesce(operator, launch) AS id, sum({exposed_ns}) AS launched_ns {work} GROUP BY 1, 2
            ) USING (process, id)
        )""",
        f"(SELECT * REPLACE ({scaled}) FROM module_calls WHERE {scope.recorded})",
        f"(SELECT * REPLACE ({exposed_ns} AS duration_ns) {work})",
    )


def share_of_host_time(database: Database, scope: Scope) -> float:
    """That is the steady steps' own. The host can spend the first of them waiting for earlier work."""
    on_host = database.value(f"SELECT sum(duration_ns) FROM phases WHERE {COUNTED} AND {scope.steady}")
    stepped = database.value(f"SELECT sum(duration_ns) FROM steps WHERE {scope.steady}")
    return min(float(stepped / on_host), 1) if scope.kind and on_host else 1


def _slowdowns(database: Database, scope: Scope) -> str:
    """In SQL, the factor for a row with a `phase`. Operators on several threads can outlast their phase."""

    def by_phase(amount: str, rows: str, where: str) -> Row:
        found = database.rows(f"SELECT phase, sum({amount})::DOUBLE AS ns FROM {rows} WHERE {where} GROUP BY phase")
        return dict.fromkeys(PHASES, 0) | {row["phase"]: row["ns"] for row in found}

    has_work = database.value(f"SELECT EXISTS (FROM events WHERE kind != 'annotation' AND {scope.recorded})")
    shown = "kind != 'annotation'" if has_work else "true"
    usual = by_phase("duration_ns", "phases", scope.steady)
    wanted = share_of_host_time(database, scope) * scope.recorded_steps / scope.steady_steps
    recorded = (
        by_phase("phases.duration_ns * recorded", "phases JOIN steps USING (process, step)", scope.recorded),
        by_phase("self_ns", "events", f"{shown} AND {scope.recorded}"),
        by_phase("self_ns", "module_calls", scope.recorded),
    )
    factors = {phase: min(usual[phase] * wanted / max(1, *(each[phase] for each in recorded)), 1) for phase in PHASES}
    return f"CASE phase {' '.join(f'WHEN {literal(phase)} THEN {factors[phase]:.12e}' for phase in PHASES)} ELSE 0 END"
