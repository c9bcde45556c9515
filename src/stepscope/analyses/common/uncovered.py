"""Says what fills the time whose FLOPs are unknown, why they are, and what would make them known."""

from collections import Counter, defaultdict
from typing import Annotated, Literal, TypedDict

from stepscope.analyses.common import provenance
from stepscope.analyses.common.roofline import COMPILED, shapes_remedy, spenders, spent
from stepscope.costs.evaluation import formula_for
from stepscope.costs.kernel_names import short_name
from stepscope.costs.model import Context, Family
from stepscope.store.database import Database, Row

Reason = Literal[
    "no_formula", "no_shapes", "no_arguments", "device_sizes", "compiled", "graph_replay", "no_operator", "no_launch"
]

_NAMED = 5
_COPIES = ("Memcpy", "Memset")
_OF_KERNELS = ("compiled", "graph_replay", "no_operator", "no_launch")  # These have no operator that is worth naming.
_REMEDIES: dict[Reason, str] = {
    "no_formula": "stepscope.formula can supply one.",
    "no_arguments": "stepscope.formula can supply the figures.",
    "device_sizes": "If you know them, stepscope.formula can supply the figures.",
    "compiled": "Only `stepscope run` sees inside such code, and only if Inductor compiled it.",
    "graph_replay": "Give a trace of their capture to --graph-capture, or record without graphs.",
    "no_operator": "Name the calls with stepscope.wrap, and give them a stepscope.formula.",
    "no_launch": "Wait for the device before the recording starts, or record more steps.",
}
_RECORD_LENGTHS = "vLLM's detailed_trace_annotation records the lengths of sequences."


class UncoveredName(TypedDict):
    """An operator whose FLOPs are unknown, or a kernel where there is no operator to name."""

    name: Annotated[str, "The operator's name, or the kernel's short name"]
    share: Annotated[float, "Its share of all the time"]


class Uncovered(TypedDict):
    """The time whose FLOPs are unknown for one reason."""

    reason: Annotated[Reason, "[Why](flops.md#what-is-not-covered) they are unknown"]
    share: Annotated[float, "Its share of all the time"]
    largest: Annotated[list[UncoveredName], "The operators or kernels that take most of it"]
    remedy: Annotated[str | None, "What would make them known, if anything would"]


def uncovered(database: Database, where: str) -> list[Uncovered]:
    """Return an entry for each reason, the largest first. Their shares and the coverage add up to 1."""
    times = spent(database)
    rows = database.rows(
        f"""
        SELECT * EXCLUDE (ns),
               regexp_matches(name, '{COMPILED}') OR regexp_matches(operator, '{COMPILED}') AS is_compiled,
               ns / (SELECT sum(spent_ns) FROM {times} WHERE {where}) AS share
        FROM (
            SELECT unknown.name, own.name AS operator, own.kind, own.shapes IS NOT NULL AS has_shapes,
                   is_replay AND NOT coalesce(own.replayed, false) AS is_bare_replay, sum(spent_ns) AS ns
            FROM (
                SELECT work.*, replays.id IS NOT NULL AS is_replay
                FROM (FROM {times} WHERE NOT flops_known AND spent_ns > 0 AND {where}) work
                LEFT JOIN (FROM events WHERE kind = 'runtime' AND contains(name, 'GraphLaunch')) replays
                ON replays.process = work.process AND replays.id = work.launch
            ) unknown
            LEFT JOIN {spenders(database)} own ON own.process = unknown.process AND own.id = unknown.event GROUP BY ALL
        ) ORDER BY ALL
        """
    )
    if not rows:
        return []
    is_foreign, has_shapes = provenance.is_foreign_to_torch(database), provenance.has_shapes(database)
    has_operators = provenance.has_operators(database)
    shares: defaultdict[Reason, Counter[str]] = defaultdict(Counter)
    for row in rows:
        reason = _reason(row, has_operators, has_shapes or is_foreign)
        kernel = row["name"] if row["name"].startswith(_COPIES) else short_name(row["name"])
        shares[reason][kernel if reason in _OF_KERNELS else row["operator"]] += row["share"]
    found = [
        Uncovered(
            reason=reason,
            share=sum(names.values()),
            largest=[UncoveredName(name=name, share=share) for name, share in names.most_common(_NAMED)],
            remedy=None if is_foreign else _remedy(database, reason, names.most_common(1)[0][0]),
        )
        for reason, names in shares.items()
    ]
    return sorted(found, key=lambda each: -each["share"])


def _reason(row: Row, has_operators: bool, has_any_shapes: bool) -> Reason:
    if row["is_bare_replay"]:
        return "graph_replay"
    if row["is_compiled"]:
        return "compiled"
    if row["kind"] in (None, "runtime"):
        return "no_launch" if row["kind"] is None and has_operators else "no_operator"
    formula = formula_for(row["operator"])
    if not has_any_shapes or (formula and not row["has_shapes"]):
        return "no_shapes"
    if not formula:
        return "no_formula"
    return "device_sizes" if formula.family in (Family.ATTENTION, Family.EXPERTS) else "no_arguments"


def _remedy(database: Database, reason: Reason, largest: str) -> str | None:
    is_from_nvtx = provenance.is_from_nvtx(database)
    if reason == "no_operator" and not provenance.has_operators(database):
        return "Record torch's operators too, with " + (
            "emit_nvtx(record_shapes=True)." if is_from_nvtx else "the CPU activity and record_shapes=True."
        )
    if reason == "no_shapes":
        can_record = not (provenance.is_from_ring(database) or provenance.has_shapes(database))
        return shapes_remedy(database) if can_record else None
    if reason == "graph_replay" and is_from_nvtx:
        return "Record without graphs."
    if reason == "device_sizes" and (formula := formula_for(largest)) and formula.context is Context.LENGTHS:
        return f"{_RECORD_LENGTHS} {_REMEDIES[reason]}"
    return _REMEDIES[reason]
