"""How far is the work from the fastest that its device could do it?"""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from stepscope.analyses.common.provenance import is_foreign_to_torch, is_from_nvtx, is_from_ring, is_watched
from stepscope.analyses.common.scope import COUNTED, EVERYTHING
from stepscope.analyses.table import Data
from stepscope.contract.warnings import COSTS_ASSUMED, FLOPS_UNKNOWN, FLOPS_WITHOUT_KERNELS, FUSED_KERNELS, warning
from stepscope.peaks.peak import PRECISIONS, Peaks
from stepscope.store.database import Database, Row

COLUMNS = [
    *("flops", "bytes", "flops_per_second", "bytes_per_second", "bound", "efficiency", "lost_ns"),
    *("flops_coverage", "bytes_coverage"),
]
# Over rows of `rated`. They can be added up further, and `rates` turns them into what a reader wants.
SUMS = {
    "timed_flops": "sum(flops) FILTER (time_ns IS NOT NULL)",
    "flops_ns": "sum(time_ns) FILTER (flops IS NOT NULL)",
    "timed_bytes": "sum(bytes) FILTER (time_ns IS NOT NULL)",
    "bytes_ns": "sum(time_ns) FILTER (bytes IS NOT NULL)",
    "ideal_ns": "sum(least(ideal_ns, time_ns)) FILTER (ideal_ns IS NOT NULL)",
    "compute": "sum(time_ns) FILTER (ideal_ns IS NOT NULL AND compute_ns > memory_ns)",
    "memory": "sum(time_ns) FILTER (ideal_ns IS NOT NULL AND compute_ns <= memory_ns)",
    "link": "sum(time_ns) FILTER (family IN ('collective', 'transfer'))",
}
SELECT_SUMS = ", ".join(f'{expression} AS "{name}"' for name, expression in SUMS.items())
_WELL_COVERED = 0.95
_ALL_BUT_TRACES = 0.99
_COMPILED = "^(triton_|CompiledFunction|Torch-Compiled Region|## Call CompiledFxGraph)|cpp_fused"


def rated(peaks: Peaks, work: str = "costs") -> str:
    """The rows of `work` with the time that their FLOPs alone, and their bytes alone, would take at the peak."""
    ceilings = [
        f"({process:d}, {-1 if device is None else device:d}, '{precision}', {_number(peak.flops.get(precision))}, "
        f"{_number(peak.bandwidth)})"
        for (process, device), peak in peaks.of.items()
        for precision in PRECISIONS
    ]
    return f"""(
        SELECT work.*, CASE flops WHEN 0 THEN 0 ELSE 1e9 * flops / peak_flops END AS compute_ns,
               1e9 * bytes / bandwidth AS memory_ns,
               CASE WHEN family NOT IN ('collective', 'transfer') AND compute_ns + memory_ns + time_ns IS NOT NULL
                    THEN greatest(compute_ns, memory_ns) END AS ideal_ns
        FROM {work} work
        LEFT JOIN (VALUES {", ".join(ceilings) or "(-1, -1, '', 0.0, 0.0)"})
            peak(process, device, precision, peak_flops, bandwidth)
        ON (peak.process, peak.device, peak.precision) = (work.process, coalesce(work.device, -1), work.precision)
    )"""


def _number(value: float | None) -> str:
    return f"{value or 'NULL'}::DOUBLE"


def rates(sums: Mapping[str, Any]) -> Row:
    """Of the calls that have both the figure and a time. One that beats the roofline, from a cache, loses nothing."""
    by_bound = {bound: sums.get(bound) or 0 for bound in ("compute", "memory", "link")}
    rated_ns = by_bound["compute"] + by_bound["memory"]
    return {
        "flops_per_second": 1e9 * sums["timed_flops"] / sums["flops_ns"] if sums.get("flops_ns") else None,
        "bytes_per_second": 1e9 * sums["timed_bytes"] / sums["bytes_ns"] if sums.get("bytes_ns") else None,
        "bound": max(by_bound, key=by_bound.__getitem__) if any(by_bound.values()) else None,
        "efficiency": sums["ideal_ns"] / rated_ns if rated_ns else None,
        "lost_ns": round(rated_ns - sums["ideal_ns"]) if rated_ns else None,
    }


def coverage(sums: Mapping[str, Any]) -> Row:
    """From the columns of `SELECT_COVERED`."""
    spent = sums.get("spent_ns")
    return {
        f"{each}_coverage": (sums.get(f"{each}_known_ns") or 0) / spent if spent else None
        for each in ("flops", "bytes")
    }


COVERED = {
    "spent_ns": "sum(spent_ns)",
    **{f"{each}_known_ns": f"sum(spent_ns) FILTER ({each}_known)" for each in ("flops", "bytes")},
}
SELECT_COVERED = ", ".join(f"{expression} AS {name}" for name, expression in COVERED.items())


def spent(database: Database) -> str:
    """The time that coverage is a share of: device work if there is any, or else the self time of operators."""
    if database.value("SELECT EXISTS (FROM device_events)"):
        return f"""(
            SELECT process, step, module, coalesce(operator, launch) AS event, name, duration_ns AS spent_ns,
                   flops IS NOT NULL AS flops_known, traffic_bytes IS NOT NULL AS bytes_known
            FROM device_events WHERE coalesce({COUNTED}, true)
        )"""
    return f"""(
        SELECT process, step, module, id AS event, name, self_ns AS spent_ns, flops_known, bytes_known
        FROM events WHERE {COUNTED} AND (kind = 'operator' OR flops IS NOT NULL OR name LIKE '## Call Compiled%')
    )"""


def totals(database: Database, peaks: Peaks, where: str = EVERYTHING) -> Data:
    """The whole capture's work, how much of the time that explains, and what a reader should know about it."""
    (work,) = database.rows(
        f"""
        SELECT count(*) AS charged, sum(flops) AS total_flops, sum(bytes) AS total_bytes,
               count(*) FILTER (assumed AND family != 'fused') AS assumed,
               coalesce(sum(flops) FILTER (time_ns IS NULL), 0) AS untimed_flops
        FROM costs WHERE {COUNTED} AND {where}
        """
    )
    if not work["charged"]:
        nothing = dict.fromkeys(("total_flops", "total_bytes", "flops_coverage", "bytes_coverage"))
        return {**nothing, "peaks": [], "no_work": _why_no_work(database), "warnings": []}
    times = spent(database)
    covered = coverage(database.rows(f"SELECT {SELECT_COVERED} FROM {times} WHERE {where}")[0])
    found = list(peaks.warnings)
    if (covered["flops_coverage"] or 0) < _ALL_BUT_TRACES:
        found += _unexplained(database, times, where)
    if work["assumed"]:
        message = "Some operators' arguments were not recorded, so their FLOPs and bytes are inferred from the capture."
        found.append(warning(COSTS_ASSUMED, message, work["assumed"]))
    if work["untimed_flops"] > (1 - _ALL_BUT_TRACES) * (work["total_flops"] or 0):
        message = (
            f"{work['untimed_flops'] / work['total_flops']:.0%} of the FLOPs are of operators that "
            + (
                "ran nothing on a device, such as those captured into a graph or run on the host. Coverage, rates "
                if database.value("SELECT EXISTS (FROM device_events)")
                else "computed nothing, because their tensors were meta or fake. A step's FLOPs, rates "
            )
            + "and MFU leave them out."
        )
        found.append(warning(FLOPS_WITHOUT_KERNELS, message))
    distinct = {repr(peak): asdict(peak) for peak in peaks.of.values()}
    amounts = {key: work[key] for key in ("total_flops", "total_bytes")}
    return {**amounts, **covered, "peaks": list(distinct.values()), "no_work": None, "warnings": found}


def _why_no_work(database: Database) -> str | None:
    if is_foreign_to_torch(database) or not database.value("SELECT EXISTS (FROM events WHERE kind = 'operator')"):
        return None
    if database.value("SELECT EXISTS (FROM events WHERE shapes IS NOT NULL)"):
        return "No operator here has a formula for its FLOPs and bytes."
    if is_from_ring(database):
        return "FLOPs and bytes need the operators' shapes, which the flight recorder does not keep."
    remedy = "emit_nvtx(record_shapes=True)" if is_from_nvtx(database) else "record_shapes=True"
    remedy += ", or the Operators collector" * is_watched(database)
    return f"FLOPs and bytes need the operators' shapes. Record them with {remedy}."


def _unexplained(database: Database, times: str, where: str) -> list[Row]:
    unknown = database.rows(
        f"""
        SELECT coalesce(events.name, 'kernels with no launch') AS name, coalesce(min(kind), 'runtime') AS kind,
               regexp_matches(unknown.name, '{_COMPILED}') AS is_compiled,
               sum(spent_ns) / (SELECT sum(spent_ns) FROM {times} WHERE {where}) AS share
        FROM (FROM {times} WHERE NOT flops_known AND spent_ns > 0 AND {where}) unknown
        LEFT JOIN events ON (events.process, events.id) = (unknown.process, unknown.event)
        GROUP BY 1, 3 ORDER BY share DESC, 1
        """
    )
    found, others = [], [row for row in unknown if not row["is_compiled"]]
    if compiled := sum(row["share"] for row in unknown if row["is_compiled"]):
        amount = f"{compiled:.0%}" if compiled >= 0.01 else "Under 1%"
        message = (
            f"{amount} of the time is in code that torch.compile generated. Its FLOPs are unknown, and its bytes "
            "are those of its arguments, where they are recorded."
        )
        found.append(warning(FUSED_KERNELS, message))
    if (share := sum(row["share"] for row in others)) > 1 - _WELL_COVERED:
        message = f"FLOPs are unknown for {share:.0%} of the time, most of it in "
        message += ", ".join(row["name"][:48] for row in others[:3]) + "."
        is_custom = others[0]["kind"] != "runtime" and not others[0]["name"].startswith("aten::")
        found.append(warning(FLOPS_UNKNOWN, message + " stepscope.formula can supply them." * is_custom))
    return found
