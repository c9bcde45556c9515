"""Ranks stand idle while data moves between them."""

from collections.abc import Iterator

from stepscope.analyses.common.stacks import NO_LINE
from stepscope.analyses.ranks.cause import HOST_WAITS
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate
from stepscope.diagnose.savings import SavingEstimator
from stepscope.diagnose.wording import ms
from stepscope.store.database import Row

_SMALL_BYTES = 64 << 10
_USUALLY_SAVED = 0.5  # as by halving the bytes
_WORTH_FIXING = 0.1  # of the step, since some communication can never be hidden
_GRADIENTS = (
    "Send less: reduce gradients in 16 bits (DDP's bf16_compress_hook, or FSDP's reduce_dtype), or raise the batch "
    "size per rank."
)
_FIXES = {
    "all_reduce": _GRADIENTS,
    "reduce_scatter": _GRADIENTS,
    "all_gather": "Gather less, or earlier: use a 16-bit param_dtype, reshard_after_forward=False, or prefetching.",
    "broadcast": "If these are DDP's buffers, pass broadcast_buffers=False. Otherwise broadcast less often.",
}
_WHILE_ACCUMULATING = (
    "While accumulating, run all but the last batch under DDP's no_sync() or FSDP's set_requires_gradient_sync(False)."
)
_IN_GENERAL = "Send less or less often, or start it with async_op=True and compute while it runs."


def suspects(ledger: StepBudget, _: SavingEstimator) -> Iterator[Candidate]:
    if not ledger.ranks:
        return
    _set_waits_aside(ledger)
    rows = [row for row in ledger.ranks["rows"] if row["exposed_ns"] is not None]
    if not rows or ledger.ranks["world_size"] == 1:
        return
    # The rank that waits least sets the pace, and what it cannot hide is what all pay.
    pace = min(rows, key=lambda row: row["blocking_ns"])
    exposed = pace["blocking_ns"] - (pace["wait_ns"] or 0)
    if exposed < _WORTH_FIXING * ledger.times.step_ns:
        return
    worst = max(
        ledger.ranks["collectives"], key=lambda row: min(row["exposed_ns"], row["time_ns"] - (row["wait_ns"] or 0))
    )
    hidden = f", and hides another {ms(pace['overlapped_ns'])}" * (pace["overlapped_ns"] >= exposed / 100)
    evidence = [
        f"Rank {pace['rank']} computes nothing for {ms(exposed)} a step while data moves{hidden}.",
        f"The largest part is {worst['name']} in {worst['phase']}.",
    ]
    is_split = pace["wait_ns"] is not None and not ledger.ranks["missing_ranks"]
    if not is_split:
        evidence.append("Without every rank's capture, some of that may be waiting for a late one.")
    title, share, spread = "Communication is not hidden behind computation", _USUALLY_SAVED, (0.4, 1.8)
    fix = _FIXES.get(worst["name"], _IN_GENERAL) if worst["phase"] in ("forward", "backward") else _IN_GENERAL
    if worst["phase"] == "backward" and (rounds := _rounds_of_reduction(ledger)) > 1:
        title, share, spread = f"Gradients are reduced {rounds} times in each step", 1 - 1 / rounds, (0.6, 1.2)
        fix = _WHILE_ACCUMULATING
    elif _is_latency(worst):
        fix = "These are small, so their number is the cost. Join them into one tensor, or run them every few steps."
    elif worst["phase"] == "forward" and worst["name"] == "all_reduce":
        fix = "Keep tensor parallelism within one host, or lower its degree. " + _IN_GENERAL
    place = (worst["file"], worst["line"]) if worst["file"] else _where_sampled(ledger, worst["phase"])
    spread = spread if is_split else (0.1, spread[1])
    cause = min(exposed, ledger.times.step_ns)
    yield Candidate("communication", title, fix, evidence, {}, spread, place=place, extra_ns=cause, extra_share=share)


def _is_latency(collective: Row) -> bool:
    return (
        collective["name"] != "broadcast" and 0 < (collective["bytes"] or 0) < _SMALL_BYTES and collective["calls"] > 2
    )


def _where_sampled(ledger: StepBudget, phase: str) -> tuple[str | None, int | None]:
    pieces = [each for each in ledger.all_sampled if each.phase == phase and each.place != NO_LINE]
    return max(pieces, key=lambda each: each.sampled_ns).place if pieces else NO_LINE


def _set_waits_aside(ledger: StepBudget) -> None:
    """A host that waits for gloo would seem to be running operators or Python."""
    for row in ledger.rows(
        f"""
        SELECT phase, file, line, median(ns) AS ns FROM (
            SELECT step, phase, file, line, sum(exposed_ns) AS ns FROM {HOST_WAITS}
            WHERE process = $1 AND {ledger.scope.recorded} GROUP BY ALL
        ) GROUP BY ALL ORDER BY ALL
        """
    ):
        ledger.set_aside(row["phase"], (row["file"], row["line"]), row["ns"], is_waiting=True)


def _rounds_of_reduction(ledger: StepBudget) -> int:
    """How many of a step's backward passes reduce the same amount, with no update of the weights between them."""
    rounds = ledger.database.value(
        """
        WITH passes AS (
            SELECT step, start_ns, phase, lag(phase) OVER (PARTITION BY step ORDER BY start_ns) AS before
            FROM phases WHERE process = $1 AND phase IN ('forward', 'backward')
        ), reduced AS (
            SELECT sent.step, passes.start_ns, sum(bytes) AS bytes
            FROM (FROM collectives WHERE process = $1 AND phase = 'backward' AND name LIKE '%reduce%') sent
            ASOF JOIN (FROM passes WHERE phase = 'backward' AND before = 'forward') passes
            ON sent.step = passes.step AND sent.start_ns >= passes.start_ns GROUP BY ALL
        )
        SELECT median(rounds)::INT FROM (
            SELECT if(min(bytes) = max(bytes), count(*), 1) AS rounds FROM reduced GROUP BY step
        )
        """,
        [ledger.id],
    )
    return int(rounds or 1)
