"""Follows a late rank to the phase and the line in which it takes longer than a typical peer."""

from collections import Counter
from typing import Annotated, Literal

from stepscope.analyses.common.provenance import is_watched
from stepscope.analyses.common.scope import EventTables, main_scope
from stepscope.analyses.lines import lines_where
from stepscope.analyses.ranks.lateness import own_work
from stepscope.contract.results import Located, all_null
from stepscope.store.database import Database
from stepscope.store.schema import PHASES

# A phase is blamed if it explains this share of the lateness, and a line if it explains this share of the phase's.
_LEAST_SHARE = 0.25
# A trace's backward ends with its last operator, so DDP's wait for gloo can lie in a later phase than its call.
HOST_WAITS = """(
    SELECT sent.* REPLACE (coalesce(phases.phase, sent.phase) AS phase)
    FROM (FROM collectives WHERE device IS NULL) sent ASOF LEFT JOIN phases
    ON sent.process = phases.process AND sent.start_ns + sent.duration_ns - exposed_ns // 2 >= phases.start_ns
)"""


_Measure = Literal["time_ns", "worker_ns", "op_cpu_ns", "device_ns"]
_ByLine = Counter[tuple[str | None, int | None, str | None]]  # by file, line and function


class StragglerCause(Located):
    """Where a straggler takes longer than its peer. What explains too little of its lateness is null."""

    phase: Annotated[str | None, "The phase in which it loses most"]
    phase_ns: Annotated[int | None, "How much longer that phase takes, in a step"]
    on_device: Annotated[bool | None, "Whether that is the device's work"]
    line_ns: Annotated[int | None, "How much longer the line takes, in a step"]
    in_workers: Annotated[bool | None, "Whether the line runs in a loader's workers"]


def find_cause(late: Database, peer: Database, late_ns: float, by_own_work: bool) -> StragglerCause:
    """Each database holds one rank. With `by_own_work`, all steady steps count, and otherwise the recorded ones."""
    cause = all_null(StragglerCause)
    own, peers = map(_steady_phases if by_own_work else _recorded_phases, (late, peer))
    phase, on_device = max(own, key=lambda key: own[key] - peers[key])
    phase_ns = own[phase, on_device] - peers[phase, on_device]
    if phase_ns < _LEAST_SHARE * late_ns:
        return cause
    cause.update({"phase": phase, "phase_ns": round(phase_ns), "on_device": on_device})
    measures: list[_Measure] = ["device_ns"] if on_device else ["time_ns", "op_cpu_ns"]
    if phase == "input" and not on_device:
        measures.insert(0, "worker_ns")
    own_lines, peers_lines = _lines(late, phase), _lines(peer, phase)
    for measure in measures:
        for (file, line, function), line_ns in (own_lines[measure] - peers_lines[measure]).most_common(1):
            if line_ns >= _LEAST_SHARE * phase_ns:
                cause.update({"file": file, "line": line, "function": function})
                return {**cause, "line_ns": line_ns, "in_workers": measure == "worker_ns"}
    return cause


def _steady_phases(database: Database) -> dict[tuple[str, bool], float]:
    """Return a mean step's own work, by phase and by whether it is the device's, which stack samples never are."""
    means = ", ".join(f"coalesce(avg({phase}), 0) AS {phase}" for phase in PHASES)
    (row,) = database.rows(f"SELECT {means} FROM {own_work(database, main_scope(database).kind or '')}")
    return {(phase, False): ns for phase, ns in row.items()}


def _recorded_phases(database: Database) -> dict[tuple[str, bool], float]:
    """Return a mean recorded step by phase: the host's time without its waits, and the device's computation."""
    scope = main_scope(database)
    times = dict.fromkeys(((phase, on_device) for phase in PHASES for on_device in (False, True)), 0.0)
    for row in database.rows(
        f"""
        SELECT phase, on_device, sum(ns) AS ns FROM (
            SELECT process, step, phase, false AS on_device, duration_ns AS ns FROM phases
            UNION ALL SELECT process, step, phase, false, -exposed_ns FROM {HOST_WAITS}
            UNION ALL SELECT process, step, phase, false, -self_ns FROM events
                      WHERE kind = 'runtime' AND regexp_matches(name, 'Synchronize|Memcpy')
            UNION ALL SELECT process, step, phase, true, duration_ns FROM device_events WHERE role != 'communication'
        ) WHERE {scope.recorded} AND phase IN {PHASES} GROUP BY ALL
        """
    ):
        times[row["phase"], row["on_device"]] = row["ns"] / (scope.recorded_steps or 1)
    return times


def _lines(database: Database, phase: str) -> dict[_Measure, _ByLine]:
    """Return each line's time in one phase of a mean step, in each measure."""
    scope, in_phase = main_scope(database), f" AND phase = '{phase}'"
    rows = lines_where(database, scope.steady + in_phase, EventTables.where(scope.recorded + in_phase))["rows"]
    # Workers load ahead in whichever phase the loop is.
    loading = lines_where(database, scope.steady, EventTables.where("false"))["rows"] if is_watched(database) else []
    steady, recorded = scope.steady_steps or 1, scope.recorded_steps or 1

    def per_step(measure: _Measure, steps: float) -> _ByLine:
        return Counter(
            {
                (row["file"], row["line"], row["function"]): round((row[measure] or 0) / steps)
                for row in (loading if measure == "worker_ns" else rows)
            }
        )

    return {
        "time_ns": per_step("time_ns", steady),
        "worker_ns": per_step("worker_ns", steady),
        "op_cpu_ns": per_step("op_cpu_ns", recorded),
        "device_ns": per_step("device_ns", recorded),
    }
