"""How long did each step take, and in which phases?"""

from stepscope.analyses.scope import is_beyond_advice, is_from_nvtx, is_watched
from stepscope.analyses.table import Data, query_table
from stepscope.contract.warnings import NO_STEPS, warning
from stepscope.store.database import Database, Row


def steps(database: Database) -> Data:
    table = query_table(
        database,
        """
        SELECT rank, step, kind, duration_ns, input_ns, forward_ns, backward_ns, optimizer_ns, other_ns, gc_ns,
               samples, resident_bytes, warmup, steady, recorded, clock, start_ns
        FROM steps ORDER BY rank, start_ns
        """,
    )
    return {**table, "warnings": [] if table["rows"] else [no_steps(database)]}


def no_steps(database: Database) -> Row:
    if is_beyond_advice(database):
        return warning(NO_STEPS, "No steps were found, so figures cover the whole capture.")
    watched = is_watched(database)
    remedy = "Call stepscope.step() in the loop" if watched else "Call the profiler's step(), under a schedule,"
    if is_from_nvtx(database):
        remedy = "Put an NVTX range named `step N` around each"
    return warning(NO_STEPS, f"No steps were found, so figures cover the whole capture. {remedy} to mark them.")
