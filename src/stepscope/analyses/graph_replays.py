"""Tells a reader of operators or modules that a graph's kernels could have theirs too."""

from stepscope.analyses.scope import is_from_nvtx
from stepscope.contract.warnings import GRAPH_KERNELS_UNMATCHED, GRAPH_WITHOUT_CAPTURE, warning
from stepscope.store.database import Database, Row


def without_capture(database: Database) -> list[Row]:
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
