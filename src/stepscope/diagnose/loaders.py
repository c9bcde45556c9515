"""What the stacks of a DataLoader and of its workers tell."""

import re
from collections import Counter
from collections.abc import Sequence
from statistics import median_high

from stepscope.analyses.common.stacks import NO_LINE, StackFrame, below_user_code
from stepscope.diagnose.budget.pieces import SampledPiece
from stepscope.diagnose.budget.samples import place_of
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.wording import at

STARTS_OR_STOPS_WORKERS = re.compile(r"_MultiProcessingDataLoaderIter\.(__init__|_shutdown_workers|__del__)")
HAS_WORKERS = re.compile(r"_MultiProcessingDataLoaderIter|_try_get_data")
RECEIVES = re.compile(r"_try_get_data")
ASKS_THE_SAMPLER = re.compile(r"_BaseDataLoaderIter\._next_index")
_OF_THE_BUSIEST = 0.1

Weighed = list[tuple[Sequence[StackFrame], float]]


def under(pieces: list[SampledPiece], function: re.Pattern[str]) -> list[SampledPiece]:
    return [each for each in pieces if any(function.search(frame.function) for frame in each.frames)]


class LoaderWorkers:
    """Those that serve the ordinary steps. The workers of another loader, such as evaluation's, are idle in them."""

    def __init__(self, ledger: StepBudget) -> None:
        rows = ledger.rows(
            "SELECT worker, stack, sum(weight_ns)::BIGINT AS ns, list(DISTINCT step) AS steps FROM samples "
            f"WHERE process = $1 AND worker IS NOT NULL AND {ledger.scope.ordinary} GROUP BY ALL"
        )
        loads = [(row, frames) for row in rows if _is_loading(frames := ledger.stacks[row["stack"]])]
        loading, sampled = Counter[int](), Counter[int]()
        for row in rows:
            sampled[row["worker"]] += row["ns"]
        for row, _ in loads:
            loading[row["worker"]] += row["ns"]
        shares = {worker: loading[worker] / ns for worker, ns in sampled.items() if ns}
        self.share_loading = max(shares.values(), default=1)  # of the busiest; unsampled ones count as busy
        serving = {worker for worker, share in shares.items() if share >= _OF_THE_BUSIEST * self.share_loading}
        self.loading: Weighed = [(frames, row["ns"]) for row, frames in loads if row["worker"] in serving]
        seen = {(step, row["worker"]) for row in rows if row["worker"] in serving for step in row["steps"]}
        # At once, since each epoch may start new ones.
        self.count = median_high(Counter(step for step, _ in seen).values()) if seen else 0


def busiest(stacks: Weighed, whole: str) -> list[str]:
    """A sentence on the user's line, or where there is none inside the loader, on the library's function."""
    times: Counter[str] = Counter()
    for frames, ns in stacks:
        inner = below_user_code(frames)
        named = [frame for frame in inner if frame.file]
        if _is_loading(inner) and named:
            times[named[-1].in_words] += round(ns)
        elif place_of(frames) != NO_LINE:
            times[at(place_of(frames))] += round(ns)
    return [
        f"{ns / sum(ns for _, ns in stacks):.0%} of {whole} is in {name}." for name, ns in times.most_common(1) if ns
    ]


def _is_loading(frames: Sequence[StackFrame]) -> bool:
    return any(frame.function.endswith(".fetch") for frame in frames)
