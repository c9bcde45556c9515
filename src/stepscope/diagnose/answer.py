"""Runs the rules, prices what they suspect, and keeps what is worth fixing."""

from stepscope.analyses.scope import Scope, main_scope
from stepscope.analyses.table import Data
from stepscope.contract.warnings import HOST_BOUND_BY_PROFILING, warning
from stepscope.diagnose.contention import busy_machine
from stepscope.diagnose.ledger import Ledger
from stepscope.diagnose.pieces import Operation
from stepscope.diagnose.pricing import Pricing
from stepscope.diagnose.row import finding_row
from stepscope.diagnose.rules import RULES
from stepscope.diagnose.stalls import stalls
from stepscope.diagnose.suspect import Suspect, sample_count
from stepscope.diagnose.unexamined import unexamined
from stepscope.peaks.peak import Peaks
from stepscope.store.database import Database, Row

_WORTH_FIXING = 0.05  # of the step
_FEWEST_SAMPLES = 4


def findings(database: Database, peaks: Peaks, ranks: Data | None = None) -> Data:
    """`ranks` is the comparison of the job's ranks, if it has several."""
    priced, stalled = _priced(database, peaks, ranks), stalls(database)
    return priced | stalled | {"warnings": priced["warnings"] + stalled["warnings"]}


def _priced(database: Database, peaks: Peaks, ranks: Data | None) -> Data:
    scope = main_scope(database)
    process = _slowest_process(database, scope, ranks["straggler"] if ranks else None)
    if process is None:
        return {"findings": [], "findings_basis": None, "warnings": []}
    ledger = Ledger(database, scope, process, peaks, ranks)
    pricing, least, warnings = Pricing(ledger), _WORTH_FIXING * ledger.times.step_ns, []
    worth_it: list[Suspect] = []
    for rule in RULES if least else ():  # a step of no length has nothing to save
        for suspect in list(rule(ledger, pricing)):
            if _is_claimed(suspect, ledger) or 0 < sample_count(suspect) < _FEWEST_SAMPLES:
                continue
            if pricing.over_the_run(suspect, pricing.saving([suspect])) >= least:
                _claim(suspect, ledger)
                worth_it.append(suspect)
            elif suspect.is_host_bound_verdict and pricing.saving([suspect], as_recorded=True) >= 2 * least:
                message = "The recorded steps wait for the host, but without the profiler's cost they would not."
                warnings.append(warning(HOST_BOUND_BY_PROFILING, message))

    prices = pricing.prices(worth_it, least) if worth_it else {}
    ranked = sorted(prices, key=lambda each: -pricing.over_the_run(each, prices[each].saving_ns))
    rows = [finding_row(ledger, each, prices[each]) for each in ranked]
    warnings += unexamined(ledger) + busy_machine(ledger)
    basis = {
        "rank": process["rank"],
        "step_ns": round(ledger.times.step_ns),
        "has_operators": bool(ledger.operations(claimed_too=True)),
        "window_slowdown": _window_slowdown(ledger),
    }
    return {"findings": rows, "findings_basis": basis, "warnings": warnings}


def _slowest_process(database: Database, scope: Scope, straggler: int | None) -> Row | None:
    """Ranks wait for each other in backward, so the one that takes longest outside it sets the pace."""
    rows = database.rows(
        f"""
        SELECT processes.* FROM processes LEFT JOIN (
            SELECT process, avg(duration_ns - backward_ns) AS own_ns FROM steps WHERE {scope.steady} GROUP BY process
        ) USING (process)
        WHERE coalesce(tool, '') NOT IN ('mxnet', 'allocator', 'ring') AND end_ns > start_ns
        AND {"own_ns IS NOT NULL" if scope.kind else "NOT watched"}
        ORDER BY rank IS DISTINCT FROM ?, own_ns DESC, rank LIMIT 1
        """,
        [straggler],
    )
    return rows[0] if rows else None


def _sides(suspect: Suspect, ledger: Ledger) -> list[str]:
    """On a GPU an operator's time on the host and its kernels' are two pieces."""
    sides = {"host": ["is_claimed"], "work": ["is_work_claimed"]}
    return sides[suspect.of] if ledger.on_gpu and suspect.of in sides else ["is_claimed", "is_work_claimed"]


def _is_claimed(suspect: Suspect, ledger: Ledger) -> bool:
    """Drops what an earlier finding has, and says whether that leaves nothing."""
    sides = _sides(suspect, ledger)
    suspect.cuts = {
        piece: share
        for piece, share in suspect.cuts.items()
        if not any(getattr(piece, side, piece.is_claimed) for side in sides)
    }
    return not (suspect.cuts or suspect.extra_ns or suspect.warmup_ns or suspect.waits)


def _claim(suspect: Suspect, ledger: Ledger) -> None:
    for piece in suspect.cuts:
        for side in _sides(suspect, ledger) if isinstance(piece, Operation) else ["is_claimed"]:
            setattr(piece, side, True)


def _window_slowdown(ledger: Ledger) -> float | None:
    slowdown: float | None = ledger.database.value(
        """
        SELECT median(duration_ns) FILTER (list_contains(?, step) AND recorded > 0.99 AND NOT warmup)
               / nullif(median(duration_ns) FILTER (steady AND recorded = 0), 0)
        FROM steps WHERE process = ? AND kind = ?
        """,
        [ledger.stretch.steps.number.tolist(), ledger.id, ledger.scope.kind],
    )
    return slowdown
