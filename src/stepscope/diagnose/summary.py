"""Puts the summary together from a step's breakdown, its findings and the comparison of ranks."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

from stepscope.analyses.breakdown import StepBreakdown, step_breakdown
from stepscope.analyses.common.scope import main_scope
from stepscope.analyses.ranks.comparison import RanksResult, RanksSummary, ranks_summary
from stepscope.analyses.tokens import TokenUse, token_use
from stepscope.analyses.tuning import Tuning
from stepscope.diagnose.findings import Diagnosis, diagnose
from stepscope.launch.hangs.verdict import Hangs
from stepscope.peaks.peak import Peaks
from stepscope.store.database import Database


class Summary(Diagnosis, StepBreakdown, Tuning, Hangs):
    """The step's time, what to fix, and the step's largest parts."""

    ranks: Annotated[RanksSummary | None, "[The comparison of ranks](ranks.md), where there is one"]
    tokens: Annotated[TokenUse | None, "Useful tokens, where [the inspection](savings.md#the-inspection) saw padding"]


def summarise(
    database: Database, peaks: Peaks, compare_ranks: Callable[[], RanksResult | None], tuning: Tuning, hangs: Hangs
) -> Summary:
    """`compare_ranks` is called while the breakdown is under way, and returns None if there is nothing to compare."""
    # The breakdown is nearly all SQL and the findings are half Python, so the two overlap well.
    with database.for_another_thread() as its_own, ThreadPoolExecutor(1) as thread:
        under_way = thread.submit(step_breakdown, its_own, peaks)
        ranks = compare_ranks()
        diagnosis, tokens = diagnose(database, peaks, ranks), token_use(database, main_scope(database))
        breakdown = under_way.result()
    warnings = breakdown["warnings"] + diagnosis["warnings"] + tuning["warnings"] + hangs["warnings"]
    if ranks and ranks["ranks"] > 1:
        warnings += ranks["warnings"]
    of_ranks = ranks_summary(ranks) if ranks else None
    return {**diagnosis, **breakdown, **tuning, **hangs, "ranks": of_ranks, "tokens": tokens, "warnings": warnings}
