"""Chooses the steps that a figure is about, and scales the recorded ones to the mean step that the summary quotes."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from stepscope.analyses.common.provenance import has_operators, is_watched
from stepscope.analyses.common.step_totals import percentiles
from stepscope.store.database import Database, literal
from stepscope.store.schema import PHASES, STEP_KINDS, UNCOUNTED_PHASES

# These three are conditions in SQL.
EVERYTHING = "true"
COUNTED = f"phase NOT IN {UNCOUNTED_PHASES}"
# A cost that comes only now and then is best sought in all of these steps, even where few of them are steady.
ORDINARY = "(steady OR after_change)"
# A profile also knows of compilations that came before it, which are none of its time.
COMPILATIONS = """(
    SELECT compilations.*, compilations.start_ns + duration_ns < processes.start_ns AS is_earlier
    FROM compilations JOIN processes USING (process)
)"""
_STEP_KEY = "process * 4294967296 + step"


@dataclass
class Scope:
    """The steps of the main kind, which is training if there is any. Without a `kind`, it is the whole capture.

    `steady`, `ordinary` and `recorded` are conditions in SQL on any table that has `process` and `step`.
    """

    kind: str | None
    steady_steps: int
    recorded_steps: float
    mean_step_ns: int = 0
    is_recorded: str = "recorded > 0"  # This is a condition on the table `steps`.
    database: Database | None = field(default=None, repr=False, compare=False)

    @property
    def steady(self) -> str:
        return self._steps_that("steady") if self.kind else EVERYTHING

    @property
    def ordinary(self) -> str:
        return self._steps_that(ORDINARY) if self.kind else EVERYTHING

    @property
    def recorded(self) -> str:
        return self._steps_that(self.is_recorded) if self.recorded_steps else EVERYTHING

    @cached_property
    def host_share(self) -> float:
        """The share of the host's time in the steady steps that belongs to them.

        It is below 1 where the host spends the first of those steps waiting for the device to finish earlier work.
        """
        if not (self.kind and self.database):
            return 1
        on_host = self.database.value(f"SELECT sum(duration_ns) FROM phases WHERE {COUNTED} AND {self.steady}")
        stepped = self.database.value(f"SELECT sum(duration_ns) FROM steps WHERE {self.steady}")
        return min(float(stepped / on_host), 1) if on_host else 1

    def _steps_that(self, condition: str) -> str:
        return steps_where(f"kind = {literal(self.kind or '')} AND {condition}")


class EventTables(NamedTuple):
    """SQL that stands for each of these tables, or for some of its rows."""

    events: str = "events"
    module_calls: str = "module_calls"
    device_events: str = "device_events"

    @classmethod
    def where(cls, condition: str) -> "EventTables":
        return cls(*(f"(FROM {name} WHERE {condition})" for name in cls._fields))


def main_scope(database: Database) -> Scope:
    if not is_watched(database):  # A trace has all of its steps recorded, so the steady ones speak for it.
        recorded = "steady"
    elif has_operators(database):
        # A window of kernels alone would dilute the operators' time per step.
        recorded = f"recorded > 0 AND {_STEP_KEY} IN (SELECT {_STEP_KEY} FROM events WHERE kind = 'operator')"
    else:
        recorded = "recorded > 0"
    kinds = database.rows(
        f"""
        SELECT kind, count(*) FILTER (steady) AS steady_steps,
               coalesce(sum(recorded) FILTER ({recorded}), 0) AS recorded_steps,
               coalesce(avg(duration_ns) FILTER (steady), 0)::BIGINT AS mean_step_ns
        FROM steps GROUP BY kind
        """
    )
    if not kinds:
        return Scope(None, 0, 0)
    main = min(kinds, key=lambda row: STEP_KINDS.index(row["kind"]))
    return Scope(**main, is_recorded=recorded, database=database)


def steps_where(condition: str) -> str:
    """Turn a condition on the table `steps` into one on any table that has `process` and `step`."""
    return f"{_STEP_KEY} IN (SELECT {_STEP_KEY} FROM steps WHERE {condition})"


def step_time(database: Database, scope: Scope) -> int:
    """The median steady step, which is the step time that every command quotes."""
    return percentiles(database, (0.5,)).get(scope.kind or "", [0])[0]


def sum_by_phase(database: Database, amount: str, table: str, where: str = EVERYTHING) -> Counter[str]:
    """Sum an expression in SQL over each phase's rows, without the pauses."""
    query = f"SELECT phase, sum({amount}) AS total FROM {table} WHERE {COUNTED} AND {where} GROUP BY 1 ORDER BY 1"
    return Counter({row["phase"]: row["total"] for row in database.rows(query)})


def recorded_tables(database: Database, scope: Scope) -> EventTables:
    """The events of the recorded steps, scaled so that the parts of a step add up to no more than the mean step.

    As stored they add up to more, because a window slows the host and device work overlaps. So each phase is brought
    down to its usual length, and device work keeps only its exposed time.
    """
    work = f"FROM device_events WHERE {scope.recorded}"
    on_host, on_device = "1", 1.0
    if scope.recorded_steps:
        on_host = _phase_factors(database, scope)
        exposed = database.value(f"SELECT sum(exposed_ns) {work}") or 1
        on_device = min(scope.mean_step_ns * scope.recorded_steps / float(exposed), 1)
    exposed_ns = f"(exposed_ns * {on_device:.12e})::BIGINT"
    scaled = f"(self_ns * {on_host})::BIGINT AS self_ns, (duration_ns * {on_host})::BIGINT AS duration_ns"
    return EventTables(
        f"""(
            SELECT * EXCLUDE (self_device_ns) REPLACE ({scaled}), self_device_ns > 0 AS launches
            FROM events WHERE {scope.recorded}
        )""",
        f"(SELECT * REPLACE ({scaled}) FROM module_calls WHERE {scope.recorded})",
        f"(SELECT * REPLACE ({exposed_ns} AS duration_ns) {work})",
    )


def with_launched_time(recorded: EventTables) -> str:
    """SQL for those events with their `self_device_ns`. The join is costly, so only those that launch take part."""
    return f"""(
        SELECT *, if(launches IS NULL, NULL, 0::BIGINT) AS self_device_ns
        FROM {recorded.events} WHERE launches IS NOT true
        UNION ALL
        SELECT events.*, coalesce(launched_ns, 0) FROM (FROM {recorded.events} WHERE launches) events LEFT JOIN (
            SELECT process, coalesce(operator, launch) AS id, sum(duration_ns)::BIGINT AS launched_ns
            FROM {recorded.device_events} GROUP BY 1, 2
        ) USING (process, id)
    )"""


def _phase_factors(database: Database, scope: Scope) -> str:
    """SQL for the factor that brings a row of a recorded step down to the usual length of its `phase`."""
    has_work = database.has_rows(f"events WHERE kind != 'annotation' AND {scope.recorded}")
    shown = "kind != 'annotation'" if has_work else EVERYTHING
    usual = sum_by_phase(database, "duration_ns", "phases", scope.steady)
    wanted = scope.host_share * scope.recorded_steps / scope.steady_steps
    with_steps = "phases JOIN steps USING (process, step)"
    # The largest of these counts, because operators on several threads can add up to more than their phase.
    recorded = (
        sum_by_phase(database, "phases.duration_ns * recorded", with_steps, scope.recorded),
        sum_by_phase(database, "self_ns", "events", f"{shown} AND {scope.recorded}"),
        sum_by_phase(database, "self_ns", "module_calls", scope.recorded),
    )
    factors = {phase: min(usual[phase] * wanted / max(1, *(each[phase] for each in recorded)), 1) for phase in PHASES}
    return f"CASE phase {' '.join(f'WHEN {literal(phase)} THEN {factors[phase]:.12e}' for phase in PHASES)} ELSE 0 END"
