"""Which lines of the user's own code take the time?

Each phase's length is known exactly. It is shared among lines in proportion to the stack samples in that phase,
or for backward, whose samples all show one line, to the time of the operators that each forward line caused.
Hooks and custom backwards have samples of their own.
"""

from collections import Counter, defaultdict

from stepscope.analyses.common.provenance import has_stacks, is_foreign_to_torch, is_from_nvtx, is_from_ring, is_watched
from stepscope.analyses.common.scope import (
    COUNTED,
    EVERYTHING,
    EventTables,
    Scope,
    main_scope,
    recorded_tables,
    share_of_host_time,
    steps_where,
)
from stepscope.analyses.common.stacks import FUNCTION_OF_LINE, NO_LINE, SAMPLES_WITH_LINES, Line
from stepscope.analyses.table import Data
from stepscope.contract.warnings import FEW_SAMPLES, LINES_ARE_FUNCTIONS, NO_LINES, warning
from stepscope.store.database import Database, Row

_COLUMNS = ["file", "line", "function", "time_ns", "per_step_ns", "backward_ns", "op_cpu_ns", "device_ns", "worker_ns"]
_ENOUGH_IN_A_PHASE = 5
_ENOUGH_IN_ALL = 30

ByPhase = dict[str, Counter[Line]]

# The user's frames that autograd called: hooks and custom backwards.
_IN_A_HOOK = """(process, stack) IN (
    WITH RECURSIVE called AS (
        SELECT process, stack, false AS is_users FROM stacks WHERE file LIKE '%torch/autograd/%'
        UNION SELECT stacks.process, stacks.stack, is_users OR coalesce(user_stack = stacks.stack, false)
        FROM stacks JOIN called ON (stacks.process, stacks.parent) = (called.process, called.stack)
    ) SELECT (process, stack) FROM called WHERE is_users
)"""


def lines(database: Database, whole_run: bool = False) -> Data:
    """Over the steady steps of every kind, unless `whole_run` adds start-up, warm-up and the rest."""
    scope = main_scope(database)
    if whole_run or not scope.kind:
        return lines_where(database, EVERYTHING, EventTables())
    table = lines_where(database, steps_where("steady"), EventTables())
    main = lines_of_a_step(database, scope, recorded_tables(database, scope))["rows"]
    per_step = {(row["file"], row["line"]): row["per_step_ns"] for row in main}
    rows = [row | {"per_step_ns": per_step.get((row["file"], row["line"]), 0)} for row in table["rows"]]
    return table | {"rows": rows}


def lines_of_a_step(database: Database, scope: Scope, recorded: EventTables) -> Data:
    """Over the steady steps of the main kind, whose time the headline quotes."""
    table = lines_where(database, scope.steady, recorded, share_of_host_time(database, scope))
    for row in table["rows"] if scope.steady_steps else ():
        row["per_step_ns"] = round(row["time_ns"] / scope.steady_steps)
    return table


def lines_where(database: Database, timed: str, recorded: EventTables, own_share: float = 1) -> Data:
    watched = is_watched(database)
    on_thread = f"worker IS NULL AND {timed}"
    sampled = _by_phase(database, SAMPLES_WITH_LINES, "weight_ns", on_thread)
    counts = _totals(database, "samples", "1", on_thread)
    operated = _by_phase(database, recorded.events, "self_ns", "kind != 'annotation'")
    time: ByPhase = {}
    for phase, on_host in _totals(database, "phases", "duration_ns", timed).items():
        length = round(on_host * own_share)
        too_few = counts.get(phase, 0) < (_ENOUGH_IN_A_PHASE if watched and phase != "other" else 1)
        by_operators = (phase == "backward" or too_few) and operated[phase].keys() - {NO_LINE}
        time[phase] = _shared(length, operated[phase] if by_operators else sampled[phase])
        if phase == "backward" and by_operators:
            in_hooks = _by_phase(
                database, SAMPLES_WITH_LINES, "weight_ns", f"{on_thread} AND phase = 'backward' AND {_IN_A_HOOK}"
            )[phase]
            not_recomputed = (+in_hooks).keys() - operated["forward"].keys()
            own = Counter({line: length * in_hooks[line] // sampled[phase].total() for line in not_recomputed})
            others = Counter({line: ns for line, ns in operated[phase].items() if line not in own})
            time[phase] = own + _shared(length - own.total(), others)

    figures = {
        "time_ns": _in_all(time),
        "backward_ns": time.get("backward", Counter()),
        "op_cpu_ns": _in_all(operated),
        "device_ns": _in_all(_by_phase(database, recorded.device_events, "duration_ns", EVERYTHING)),
        "worker_ns": _in_all(_by_phase(database, SAMPLES_WITH_LINES, "weight_ns", f"worker IS NOT NULL AND {timed}")),
    }
    functions = _functions(database)
    unknown = {name: None for name in ("op_cpu_ns", "device_ns", "worker_ns") if not figures[name]}
    rows: list[Row] = [
        dict.fromkeys(_COLUMNS)
        | {"file": line[0], "line": line[1], "function": functions[line]}
        | {name: amounts[line] for name, amounts in figures.items()}
        | unknown
        for line in set().union(*figures.values()) - {NO_LINE}
    ]
    rows.sort(key=lambda row: (-row["time_ns"], -(row["worker_ns"] or 0), row["file"], row["line"]))
    return {
        "columns": _COLUMNS,
        "rows": rows,
        "total_ns": figures["time_ns"].total(),
        "unattributed_ns": figures["time_ns"][NO_LINE],
        "warnings": _limits(database, watched, bool(rows), sum(counts.values())),
    }


def _functions(database: Database) -> dict[Line, str]:
    rows = database.rows(
        f"""
        SELECT file, line, {FUNCTION_OF_LINE} AS function
        FROM (SELECT file, line, function FROM events UNION SELECT file, line, function FROM stacks) GROUP BY ALL
        """
    )
    return {(row["file"], row["line"]): row["function"] for row in rows}


def _totals(database: Database, table: str, amount: str, where: str) -> dict[str, int]:
    query = f"SELECT phase, sum({amount})::BIGINT AS amount FROM {table} WHERE {COUNTED} AND {where}"
    return {row["phase"]: row["amount"] for row in database.rows(f"{query} GROUP BY phase")}


def _by_phase(database: Database, table: str, amount: str, where: str) -> ByPhase:
    amounts: ByPhase = defaultdict(Counter)
    for row in database.rows(
        f"SELECT phase, file, line, sum({amount})::BIGINT AS amount FROM {table} WHERE {where} GROUP BY ALL"
    ):
        amounts[row["phase"]][row["file"], row["line"]] = row["amount"]
    return amounts


def _in_all(amounts: ByPhase) -> Counter[Line]:
    return sum(amounts.values(), Counter())


def _shared(length: int, weights: Counter[Line]) -> Counter[Line]:
    total = weights.total() or 1
    shares = Counter({line: length * weight // total for line, weight in weights.items()})
    shares[NO_LINE] += length - shares.total()
    return shares


def _limits(database: Database, watched: bool, any_rows: bool, samples: int) -> list[Row]:
    if watched and samples < _ENOUGH_IN_ALL:
        return [warning(FEW_SAMPLES, f"Few stack samples fell here ({samples}), so times by line are rough.")]
    if is_foreign_to_torch(database):
        return []
    if not watched and is_from_ring(database):
        return [warning(NO_LINES, "A ring has lines only while it lies in its run folder.")]
    if not any_rows and is_from_nvtx(database):
        return [warning(NO_LINES, "Only PyProf's markers give Nsight and nvprof lines. Or use `stepscope run`.")]
    if not watched and not any_rows and has_stacks(database):
        message = "The trace's stacks hold only Python's and installed packages' frames here, and none of your code."
        return [warning(NO_LINES, message)]
    if not watched and not any_rows:
        message = "The trace has no frames of the user's code. Record it with with_stack=True, or use `stepscope run`."
        return [warning(NO_LINES, message)]
    if not watched and samples:
        return [warning(LINES_ARE_FUNCTIONS, "torch records where each function begins, not the line that ran.")]
    return []
