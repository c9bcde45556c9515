"""Holds work against the fastest that its device could do it.

An analysis groups the rows of `rated` with `SELECT_SUMS`, and those of `spent` with `SELECT_COVERED`. Those sums can be
added up further, as for a module's children, before `work_of` and `coverage_of` turn them into a result's figures.
"""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Annotated, Any, Literal, TypedDict

from stepscope.analyses.common import provenance
from stepscope.analyses.common.scope import COUNTED, EVERYTHING
from stepscope.contract import warnings as codes
from stepscope.contract.results import all_null, select_keys
from stepscope.contract.warnings import WarningRow, warning
from stepscope.costs.model import Family
from stepscope.peaks.peak import PRECISIONS, Peaks
from stepscope.store.database import Database

SELECT_SUMS = """
    sum(flops) FILTER (time_ns IS NOT NULL) AS timed_flops, sum(time_ns) FILTER (flops IS NOT NULL) AS flops_ns,
    sum(bytes) FILTER (time_ns IS NOT NULL) AS timed_bytes, sum(time_ns) FILTER (bytes IS NOT NULL) AS bytes_ns,
    sum(least(ideal_ns, time_ns)) FILTER (ideal_ns IS NOT NULL) AS ideal_ns,
    sum(time_ns) FILTER (ideal_ns IS NOT NULL AND compute_ns > memory_ns) AS compute_bound_ns,
    sum(time_ns) FILTER (ideal_ns IS NOT NULL AND compute_ns <= memory_ns) AS memory_bound_ns,
    sum(time_ns) FILTER (family IN ('collective', 'transfer')) AS link_bound_ns
"""
SELECT_COVERED = """
    sum(spent_ns) AS spent_ns,
    sum(spent_ns) FILTER (flops_known) AS flops_known_ns, sum(spent_ns) FILTER (bytes_known) AS bytes_known_ns
"""
_WELL_COVERED = 0.95
_FULLY_COVERED = 0.99
COMPILED = "^(triton_|CompiledFunction|Torch-Compiled Region|## Call CompiledFxGraph)|cpp_fused"
_FROM_STEPS_LENGTHS = f"assumed AND family = '{Family.ATTENTION}' AND contains(sizes, 'keys')"

Bound = Literal["compute", "memory", "link"]
_BOUNDS: tuple[Bound, ...] = ("compute", "memory", "link")
FlopsCoverage = Annotated[float | None, "The share of the time for which FLOPs are known"]
BytesCoverage = Annotated[float | None, "The share of the time for which bytes are known"]


class Work(TypedDict):
    """What was computed and moved, and how near that came to the device's peaks."""

    flops: Annotated[float | None, "Operations by [formula](flops.md#formulas), where a multiply-add is 2"]
    bytes: Annotated[float | None, "Each input read once, and each result written once"]
    flops_per_second: Annotated[float | None, "FLOPs over the time of the calls that have them"]
    bytes_per_second: Annotated[float | None, "Bytes over the time of the calls that have them"]
    bound: Annotated[Bound | None, "The limit of the device that holds for most of the time"]
    efficiency: Annotated[float | None, "The time at the roofline over the real time"]
    lost_ns: Annotated[int | None, "The real time less the time at the roofline, summed call by call"]
    rated_ns: Annotated[int | None, "The time of the calls with known work, which those two figures are of"]


class Coverage(TypedDict):
    """How much of the time the formulas explain."""

    flops_coverage: FlopsCoverage
    bytes_coverage: BytesCoverage


class PeakUsed(TypedDict):
    """The peaks of one kind of device, against which work was held."""

    name: Annotated[str, "The device"]
    source: Annotated[Literal["published", "measured", "given"], "Where [the peaks](peaks.md) come from"]
    flops: Annotated[dict[str, float], "Dense FLOPs a second, by precision"]
    bandwidth: Annotated[float | None, "Bytes a second"]


PeaksUsed = Annotated[list[PeakUsed], "The peaks that rates were held against"]


class WorkTotals(Coverage):
    """The work of a whole capture."""

    total_flops: Annotated[float | None, "The FLOPs of the whole capture"]
    total_bytes: Annotated[float | None, "The bytes of the whole capture"]
    peaks: PeaksUsed
    no_work: Annotated[str | None, "Why there are no FLOPs and bytes, if there are none"]


def rated(peaks: Peaks, work: str = "costs") -> str:
    """SQL for the rows of `work`, with the time that their FLOPs alone, and their bytes alone, take at the peak."""
    ceilings = [
        f"({process:d}, {-1 if device is None else device:d}, '{precision}', "
        f"{peak.flops.get(precision) or 'NULL'}::DOUBLE, {peak.bandwidth or 'NULL'}::DOUBLE)"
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


def spent(database: Database) -> str:
    """SQL for the time that coverage is a share of: device work if there is any, or else operators' self time."""
    if provenance.has_device_work(database):
        return f"""(
            SELECT process, step, module, coalesce(operator, launch) AS event, launch, name, duration_ns AS spent_ns,
                   flops IS NOT NULL AS flops_known, traffic_bytes IS NOT NULL AS bytes_known
            FROM device_events WHERE coalesce({COUNTED}, true)
        )"""
    return f"""(
        SELECT process, step, module, id AS event, NULL::INTEGER AS launch, name, self_ns AS spent_ns,
                   flops_known, bytes_known
        FROM events WHERE {COUNTED} AND (kind = 'operator' OR flops IS NOT NULL OR name LIKE '## Call Compiled%')
    )"""


def spenders(database: Database) -> str:
    """SQL for the events that `spent` gives any time to. Beside a device they are few, which speeds a join."""
    return "(FROM events WHERE self_device_ns > 0)" if provenance.has_device_work(database) else "events"


def work_of(sums: Mapping[str, Any]) -> Work:
    """Turn `flops`, `bytes` and the columns of `SELECT_SUMS` into figures.

    Rates count only the calls that have a time. A call that beats the roofline, from a cache, loses nothing.
    """
    by_bound = {bound: sums.get(f"{bound}_bound_ns") or 0 for bound in _BOUNDS}
    rated_ns = by_bound["compute"] + by_bound["memory"]
    return {
        "flops": sums.get("flops"),
        "bytes": sums.get("bytes"),
        "flops_per_second": 1e9 * sums["timed_flops"] / sums["flops_ns"] if sums.get("flops_ns") else None,
        "bytes_per_second": 1e9 * sums["timed_bytes"] / sums["bytes_ns"] if sums.get("bytes_ns") else None,
        "bound": max(by_bound, key=by_bound.__getitem__) if any(by_bound.values()) else None,
        "efficiency": sums["ideal_ns"] / rated_ns if rated_ns else None,
        "lost_ns": round(rated_ns - sums["ideal_ns"]) if rated_ns else None,
        "rated_ns": round(rated_ns) or None,
    }


def coverage_of(sums: Mapping[str, Any]) -> Coverage:
    """Turn the columns of `SELECT_COVERED` into shares."""
    spent_ns = sums.get("spent_ns")
    return {
        "flops_coverage": (sums.get("flops_known_ns") or 0) / spent_ns if spent_ns else None,
        "bytes_coverage": (sums.get("bytes_known_ns") or 0) / spent_ns if spent_ns else None,
    }


def work_totals(database: Database, peaks: Peaks, where: str = EVERYTHING) -> tuple[WorkTotals, list[WarningRow]]:
    """Add up the capture's work, and warn of what the sums leave out or assume."""
    (work,) = database.rows(
        f"""
        SELECT count(*) AS charged, sum(flops) AS flops, sum(bytes) AS bytes,
               count(*) FILTER (assumed AND family != 'fused') AS assumed,
               count(*) FILTER (assumed AND family = '{Family.EXPERTS}') AS of_experts,
               count(*) FILTER ({_FROM_STEPS_LENGTHS}) AS of_caches,
               coalesce(sum(flops) FILTER (time_ns IS NULL), 0) AS untimed_flops
        FROM costs WHERE {COUNTED} AND {where}
        """
    )
    if not work["charged"]:
        return {**all_null(WorkTotals), "peaks": [], "no_work": _why_no_work(database)}, []
    times = spent(database)
    covered = coverage_of(database.rows(f"SELECT {SELECT_COVERED} FROM {times} WHERE {where}")[0])
    found = list(peaks.warnings)
    if (covered["flops_coverage"] or 0) < _FULLY_COVERED:
        found += _unknown_flops_warnings(database, times, where)
    if work["assumed"]:
        found.append(_assumed_warning(work))
    if work["of_experts"] or work["of_caches"]:
        found += _refuted_warnings(database, peaks, where)
    if work["untimed_flops"] > (1 - _FULLY_COVERED) * (work["flops"] or 0):
        found.append(_untimed_flops_warning(database, work["untimed_flops"] / work["flops"]))
    distinct = {repr(peak): peak for peak in peaks.of.values()}
    used = [select_keys(PeakUsed, asdict(peak)) for peak in distinct.values()]
    return WorkTotals(total_flops=work["flops"], total_bytes=work["bytes"], **covered, peaks=used, no_work=None), found


def _why_no_work(database: Database) -> str | None:
    if provenance.is_foreign_to_torch(database) or not provenance.has_operators(database):
        return None
    if provenance.has_shapes(database):
        return "No operator here has a formula for its FLOPs and bytes."
    if provenance.is_from_ring(database):
        return "FLOPs and bytes need the operators' shapes, which the flight recorder does not keep."
    return f"FLOPs and bytes need the operators' shapes. {shapes_remedy(database)}"


def shapes_remedy(database: Database) -> str:
    remedy = "emit_nvtx(record_shapes=True)" if provenance.is_from_nvtx(database) else "record_shapes=True"
    if provenance.is_watched(database):
        remedy += ", or the Operators collector"
    return f"Record them with {remedy}."


def _assumed_warning(work: Mapping[str, int]) -> WarningRow:
    sentences = []
    if work["of_experts"]:
        sentences.append(
            "The experts that tokens went to were not recorded. They are taken to be chosen evenly, and to be on this "
            "device unless the arguments say otherwise."
        )
    if work["of_caches"]:
        sentences.append("Attention over a cache is taken to see the whole lengths that the step's label gives.")
    if work["assumed"] > work["of_experts"] + work["of_caches"]:
        sentences.append(
            "Some operators' arguments were not recorded, so their FLOPs and bytes are inferred from the capture."
        )
    return warning(codes.COSTS_ASSUMED, " ".join(sentences), work["assumed"])


def _refuted_warnings(database: Database, peaks: Peaks, where: str) -> list[WarningRow]:
    """Work that would have beaten the roofline shows that what was assumed of its sizes is wrong."""
    refuted = database.rows(
        f"""
        SELECT name, sum(ideal_ns) / sum(time_ns) AS times FROM {rated(peaks)}
        WHERE (family = '{Family.EXPERTS}' OR {_FROM_STEPS_LENGTHS}) AND ideal_ns IS NOT NULL AND {COUNTED} AND {where}
        GROUP BY name HAVING sum(ideal_ns) > sum(time_ns) AND sum(time_ns) > 0 ORDER BY times DESC, name
        """
    )
    if not refuted:
        return []
    message = (
        f"With the sizes assumed, {refuted[0]['name']} would have run at {refuted[0]['times']:.1f} times the peak. So "
        "its FLOPs or bytes are too high, as with experts on other devices or a sliding window, and there is no MFU."
    )
    return [warning(codes.ABOVE_PEAK, message)]


def _untimed_flops_warning(database: Database, share: float) -> WarningRow:
    if provenance.has_device_work(database):
        why = "ran nothing on a device, such as those captured into a graph or run on the host. Coverage"
    else:
        why = "computed nothing, because their tensors were meta or fake. A step's FLOPs"
    message = f"{share:.0%} of the FLOPs are of operators that {why}, rates and MFU leave them out."
    return warning(codes.FLOPS_WITHOUT_KERNELS, message)


def _unknown_flops_warnings(database: Database, times: str, where: str) -> list[WarningRow]:
    unknown = database.rows(
        f"""
        SELECT coalesce(operator, 'kernels with no launch') AS name, coalesce(min(kind), 'runtime') AS kind,
               regexp_matches(kernel, '{COMPILED}') AS is_compiled,
               sum(ns) / (SELECT sum(spent_ns) FROM {times} WHERE {where}) AS share
        FROM (
            SELECT events.name AS operator, kind, unknown.name AS kernel, sum(spent_ns) AS ns
            FROM (FROM {times} WHERE NOT flops_known AND spent_ns > 0 AND {where}) unknown
            LEFT JOIN {spenders(database)} events ON events.process = unknown.process AND events.id = unknown.event
            GROUP BY ALL
        )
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
        found.append(warning(codes.FUSED_KERNELS, message))
    if (share := sum(row["share"] for row in others)) > 1 - _WELL_COVERED:
        names = ", ".join(row["name"][:48] for row in others[:3])
        message = f"FLOPs are unknown for {share:.0%} of the time, most of it in {names}."
        if others[0]["kind"] != "runtime" and not others[0]["name"].startswith("aten::"):
            message += " stepscope.formula can supply them."
        found.append(warning(codes.FLOPS_UNKNOWN, message))
    return found
