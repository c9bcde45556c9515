"""Shares the time and work of fused kernels among the modules and lines that they were made from."""

from collections.abc import Sequence

from stepscope.analyses.common.scope import EventTables
from stepscope.store.database import Database

BY_MODULE, BY_LINE = ("module",), ("file", "line")


def by_source(
    database: Database, table: str, event: str, keys: Sequence[str], amounts: Sequence[str], flops: Sequence[str] = ()
) -> str:
    """SQL for a table in which the row of a fused kernel is repeated for each of its parts, with that part's share.

    `event` is the column with the kernel's event, and `keys` are those that each part has a value of its own for.
    """
    if not database.has_rows("compiled_parts"):
        return table
    replaced = [f"if(part.event IS NULL, whole.{key}, part.{key}) AS {key}" for key in keys]
    for share, columns in (("share", amounts), ("flops_share", flops)):
        replaced += [
            f"if(part.event IS NULL, whole.{it}, (whole.{it} * part.{share})::BIGINT) AS {it}" for it in columns
        ]
    return f"""(
        SELECT whole.* REPLACE ({", ".join(replaced)}) FROM {table} whole
        LEFT JOIN compiled_parts part ON part.process = whole.process AND part.event = whole.{event}
    )"""


def tables_by_source(database: Database, tables: EventTables, keys: Sequence[str]) -> EventTables:
    return tables._replace(
        events=by_source(database, tables.events, "id", keys, ("self_ns", "duration_ns")),
        device_events=by_source(database, tables.device_events, "operator", keys, ("duration_ns",)),
    )
