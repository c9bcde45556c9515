"""Ranks stand idle while data moves between them."""

import re
from collections.abc import Iterator

from stepscope.analyses.common.stacks import NO_LINE, Line
from stepscope.analyses.ranks.collectives import CollectiveRow
from stepscope.contract.units import duration
from stepscope.diagnose import assumptions
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, rule
from stepscope.diagnose.remedies import Advice, NoSync, Remedy
from stepscope.diagnose.wording import time_each_step

_WORTH_FIXING = 0.1  # Some communication can never be hidden, so less than this share of the step is no fault.
_WORTH_MENTIONING = 0.01  # of the exposed time
# More than so many calls in a step, each of fewer bytes than this, cost by their number and not by their size.
_FEW_CALLS = 2
_SMALL_BYTES = 65_536

_FIRST_WITH_FORWARD_SYNC_BUFFERS = (2, 13)
_IN_GENERAL = "Send less or less often, or start it with async_op=True and compute while it runs."


@rule(
    "communication",
    finds="Transfer that no computation hides, from a tenth of the step; gradients reduced for every accumulated batch",
    leaves=f"{assumptions.SENDING_LESS.left:.0%} of it; one reduction a step",
    seen_in=("collectives", "operators"),
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    if not (ranks := budget.ranks) or ranks["world_size"] == 1:
        return
    if not (rows := [row for row in ranks["rows"] if row["exposed_ns"] is not None]):
        return
    # The rank that waits least sets the pace, and what it cannot hide is what all pay.
    pace = min(rows, key=lambda row: row["blocking_ns"] or 0)
    exposed_ns, hidden_ns = (pace["blocking_ns"] or 0) - (pace["wait_ns"] or 0), pace["overlapped_ns"] or 0
    if exposed_ns < _WORTH_FIXING * budget.times.step_ns:
        return
    worst = max(ranks["collectives"], key=lambda row: min(row["exposed_ns"], row["time_ns"] - (row["wait_ns"] or 0)))
    hidden = f", and hides another {duration(hidden_ns)}" if hidden_ns >= _WORTH_MENTIONING * exposed_ns else ""
    evidence = [
        f"Rank {pace['rank']} computes nothing for {time_each_step(budget, exposed_ns)} while data moves{hidden}.",
        f"The largest part is {worst['name']} in {worst['phase']}.",
    ]
    remedy: Remedy
    if worst["phase"] == "backward" and (rounds := _rounds_of_reduction(budget)) > 1:
        title, remedy = f"Gradients are reduced {rounds} times in each step", NoSync(rounds)
        share, spread = 1 - 1 / rounds, assumptions.REDUCING_ONCE
    else:
        title, remedy = "Communication is not hidden behind computation", Advice(_advice(budget, worst))
        share, spread = assumptions.SENDING_LESS
    if pace["wait_ns"] is None or ranks["missing_ranks"]:
        evidence.append("Without every rank's capture, some of that may be waiting for a late one.")
        spread = spread._replace(low=assumptions.LOW_WITH_MISSING_RANKS)
    yield Candidate(
        title=title,
        remedy=remedy,
        evidence=evidence,
        spread=spread,
        place=(worst["file"], worst["line"]) if worst["file"] else _most_sampled_line(budget, worst["phase"]),
        extra_ns=min(exposed_ns, budget.times.step_ns),
        extra_share=share,
    )


def _advice(budget: StepBudget, collective: CollectiveRow) -> str:
    name, phase = collective["name"], collective["phase"]
    if name != "broadcast" and 0 < (collective["bytes"] or 0) < _SMALL_BYTES and collective["calls"] > _FEW_CALLS:
        return "These are small, so their number is the cost. Join them into one tensor, or run them every few steps."
    if phase == "forward" and name == "all_reduce":
        return f"Keep tensor parallelism within one host, or lower its degree. {_IN_GENERAL}"
    match name if phase in ("forward", "backward") else None:
        case "all_reduce" | "reduce_scatter":
            hook = (
                "bf16_compress_hook" if budget.on_gpu else "fp16_compress_hook"
            )  # DDP refuses the first without NCCL.
            return (
                f"Send less: reduce gradients in 16 bits (DDP's {hook}, or FSDP's reduce_dtype), or raise the batch "
                "size per rank."
            )
        case "all_gather":
            return (
                "Gather less, or earlier: with fully_shard, use a 16-bit param_dtype, reshard_after_forward=False, or "
                "prefetching."
            )
        case "broadcast":
            option = unsynced_buffers(budget.process["torch_version"])
            return f"If these are DDP's buffers, pass {option}. Otherwise broadcast less often."
    return _IN_GENERAL


def unsynced_buffers(torch_version: str | None) -> str:
    """Name the option that keeps DDP from broadcasting its buffers in every forward."""
    if not (found := re.match(r"(\d+)\.(\d+)", torch_version or "")):
        return "forward_sync_buffers=False (before torch 2.13, broadcast_buffers=False)"
    is_renamed = (int(found[1]), int(found[2])) >= _FIRST_WITH_FORWARD_SYNC_BUFFERS
    return "forward_sync_buffers=False" if is_renamed else "broadcast_buffers=False"


def _most_sampled_line(budget: StepBudget, phase: str | None) -> Line:
    pieces = [each for each in budget.all_sampled if each.phase == phase and each.place != NO_LINE]
    return max(pieces, key=lambda each: each.sampled_ns).place if pieces else NO_LINE


def _rounds_of_reduction(budget: StepBudget) -> int:
    """Count the backward passes of a step that reduce the same amount, with no update of the weights between them."""
    (found,) = budget.rows(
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
        SELECT median(rounds)::INT AS rounds FROM (
            SELECT if(min(bytes) = max(bytes), count(*), 1) AS rounds FROM reduced GROUP BY step
        )
        """
    )
    return int(found["rounds"] or 1)
