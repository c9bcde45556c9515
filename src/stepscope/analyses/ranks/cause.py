"""Follows a late rank to the phase and the line in which it takes longer than a typical peer."""

from collections import Counter

from stepscope.analyses.common.provenance import is_watched
from stepscope.analyses.common.scope import EventTables, main_scope
from stepscope.analyses.lines import lines_where
from stepscope.analyses.ranks.lateness import own_work
from stepscope.store.database import Database, Row
from stepscope.store.schema import PHASES

_EXPLAINS = 0.25  # of the lateness
NO_CAUSE = dict.fromkeys(("phase", "phase_ns", "on_device", "file", "line", "function", "line_ns", "in_workers"))
# A trace's backward ends with its last operator, so DDP's wait for gloo can lie in a later phase than its call.
HOST_WAITS = """(
    SELECT sent.* REPLACE (coalesce(phases.phase, sent.phase) AS phase)
    FROM (FROM collectives WHERE device IS NULL) sent ASOF LEFT JOIN phases
    ON sent.process = phases.process AND sent.start_ns + sent.duration_ns - exposed_ns // 2 >= phases.start_ns
)"""


def find_cause(late: Database, peer: Database, late_ns: float, by_own_work: bool) -> Row:
    """Each database is of one rank. `phase_ns` and `line_ns` are the excess in a step."""
    own, usual = (_steady_phases(each) if by_own_work else _recorded_phases(each) for each in (late, peer))
    (phase, on_device), phase_ns = max(((key, own[key] - usual[key]) for key in own), key=lambda pair: pair[1])
    if phase_ns < _EXPLAINS * late_ns:
        return dict(NO_CAUSE)
    found = NO_CAUSE | {"phase": phase, "phase_ns": round(phase_ns), "on_device": on_device}
    lines, peers_lines = _lines(late, phase), _lines(peer, phase)
    for measure in ["device_ns"] if on_device else ["worker_ns"] * (phase == "input") + ["time_ns", "op_cpu_ns"]:
        for (file, line, function), line_ns in (lines[measure] - peers_lines[measure]).most_common(1):
            if line_ns >= _EXPLAINS * phase_ns:
                place = {"file": file, "line": line, "function": function}
                return found | place | {"line_ns": line_ns, "in_workers": measure == "worker_ns"}
    return found


def _steady_phases(database: Database) -> dict[tuple[str, bool], float]:
    means = ", ".join(f"coalesce(avg({phase}), 0) AS {phase}" for phase in PHASES)
    (row,) = database.rows(f"SELECT {means} FROM {own_work(database, main_scope(database).kind or '')}")
    return {(phase, False): ns for phase, ns in row.items()}


def _recorded_phases(database: Database) -> dict[tuple[str, bool], float]:
    """The host's time without its waits, and the device's computation."""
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


def _lines(database: Database, phase: str) -> dict[str, Counter[tuple[str, int, str]]]:
    scope, in_phase = main_scope(database), f" AND phase = '{phase}'"
    rows = lines_where(database, scope.steady + in_phase, EventTables.where(scope.recorded + in_phase))["rows"]
    # Workers load ahead in whichever phase the loop is.
    loading = lines_where(database, scope.steady, EventTables.where("false"))["rows"] if is_watched(database) else []
    recorded = scope.recorded_steps or 1
    sources = {
        "time_ns": (rows, scope.steady_steps or 1),
        "worker_ns": (loading, scope.steady_steps or 1),
        "op_cpu_ns": (rows, recorded),
        "device_ns": (rows, recorded),
    }
    return {
        measure: Counter(
            {(row["file"], row["line"], row["function"]): round((row[measure] or 0) / steps) for row in own}
        )
        for measure, (own, steps) in sources.items()
    }
