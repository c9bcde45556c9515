"""Each kind of work as a point of a roofline plot, and each operator by the line that called it."""

from stepscope.analyses import roofline
from stepscope.analyses.scope import COUNTED
from stepscope.peaks.peak import Peaks
from stepscope.store.database import Database, Row


def work_points(database: Database, peaks: Peaks, process: int, device: int | None) -> list[Row]:
    """One for each operator, shape, phase and line on one device, the most time first."""
    rows = database.rows(
        f"""
        SELECT name, shapes, precision, phase, file, line, count(*) AS calls,
               sum(time_ns)::BIGINT AS duration_ns,
               sum(flops) AS flops, sum(bytes) AS bytes, {roofline.SELECT_SUMS}
        FROM (
            FROM {roofline.rated(peaks)} WHERE process = $1 AND device IS NOT DISTINCT FROM $2 AND {COUNTED}
            AND flops > 0 AND bytes > 0 AND time_ns > 0 AND family NOT IN ('collective', 'transfer')
        ) JOIN (SELECT id AS event, shapes, file, line FROM events WHERE process = $1 AND flops > 0) USING (event)
        GROUP BY 1, 2, 3, 4, 5, 6 ORDER BY duration_ns DESC, 1, 2, 3, 4, 5, 6
        """,
        [process, device],
    )
    return [row | roofline.rates(row) | {"intensity": row["flops"] / row["bytes"]} for row in rows]


def operators_by_line(database: Database) -> list[Row]:
    return database.rows(
        f"""
        SELECT name, file, line, phase, count(*) FILTER (repeats IS NULL) AS calls, sum(self_ns)::BIGINT AS self_cpu_ns,
               sum(self_device_ns)::BIGINT AS self_device_ns, sum(flops) AS flops, sum(bytes) AS bytes
        FROM events WHERE {COUNTED} AND file IS NOT NULL AND kind != 'annotation'
        GROUP BY 1, 2, 3, 4 ORDER BY coalesce(sum(self_device_ns), 0) + sum(self_ns) DESC, 1, 2, 3, 4
        """
    )
