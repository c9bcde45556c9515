"""Which calls, modules and lines was each fused kernel made from?"""

from collections import defaultdict
from typing import Annotated, TypedDict

from stepscope.analyses.common.scope import COUNTED
from stepscope.contract.results import SourceFile, SourceLine, select_keys
from stepscope.store.database import Database

_FUSED = f"""(
    SELECT process, id AS event, name, flops, bytes, duration_ns AS ns FROM events
    WHERE compiled AND name LIKE 'cpp_fused%' AND {COUNTED}
    UNION ALL SELECT process, operator, name, flops, traffic_bytes, duration_ns FROM device_events
    WHERE regexp_matches(name, '^triton_([a-z]{{3}}_|$)') AND coalesce({COUNTED}, true)
)"""


class KernelSource(TypedDict):
    """A call of the program that went into a fused kernel."""

    operator: Annotated[str, "The call, such as `layer_norm`"]
    path: Annotated[str | None, "Its module"]
    file: SourceFile
    line: SourceLine
    share: Annotated[float, "Its [share](compile.md#fused-kernels) of the kernel's time"]


class FusedKernel(TypedDict):
    """All launches of one generated kernel, which can serve many layers."""

    name: Annotated[str, "Its name"]
    calls: Annotated[int, "How often it ran"]
    duration_ns: Annotated[int, "Its time, on the GPU if it ran there"]
    flops: Annotated[float | None, "Its FLOPs"]
    bytes: Annotated[float | None, "Each argument read or written once"]
    sources: Annotated[list[KernelSource], "What it was made from, the largest share first"]


def fused_kernels(database: Database, process: int) -> list[FusedKernel]:
    sources = sources_by(database, "(process, name)")
    rows = database.rows(
        f"""
        SELECT name, count(*) AS calls, sum(ns)::BIGINT AS duration_ns, sum(flops)::DOUBLE AS flops,
               sum(bytes)::DOUBLE AS bytes
        FROM {_FUSED} WHERE process = ? GROUP BY name ORDER BY duration_ns DESC, name
        """,
        [process],
    )
    return [select_keys(FusedKernel, {**row, "sources": sources.get((process, row["name"]), [])}) for row in rows]


def sources_by(database: Database, key: str) -> dict[object, list[KernelSource]]:
    """`key` is SQL over `name`, `process` and `event`, which tells the kernels apart."""
    found: defaultdict[object, list[KernelSource]] = defaultdict(list)
    for row in database.rows(
        f"""
        SELECT {key} AS key, operator, path, file, line,
               sum(share * (ns + 1)) / sum(sum(share * (ns + 1))) OVER (PARTITION BY {key}) AS share
        FROM compiled_parts JOIN {_FUSED} USING (process, event)
        GROUP BY {key}, operator, path, file, line ORDER BY share DESC, operator, path, file, line
        """
    ):
        found[row["key"]].append(select_keys(KernelSource, row))
    return dict(found)
