"""What the sampled stacks of a DataLoader's workers tell."""

from collections import Counter
from collections.abc import Sequence
from statistics import median_high
from typing import NamedTuple

from stepscope.analyses.common.stacks import StackFrame
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.slow_calls import Stack

_LEAST_OF_THE_BUSIEST = 0.1  # A worker that loads for less than this share of the busiest's time is another loader's.


class LoaderWorkers(NamedTuple):
    """The workers that serve the ordinary steps. Those of another loader, such as evaluation's, are idle in them."""

    at_once: int  # Each epoch may start new ones. It is 0 if none were sampled.
    share_loading: float  # The share of its time for which the busiest was loading, or 1 if none were sampled.
    loading: list[Stack]


def loader_workers(budget: StepBudget, of_one_loader: bool = False) -> LoaderWorkers:
    """With `of_one_loader`, a step has only the loader with the busiest worker, which is the one that it waits for."""
    rows = budget.rows(
        "SELECT worker, loader, stack, callee, sum(weight_ns)::BIGINT AS ns, list(DISTINCT step) AS steps FROM samples "
        f"WHERE process = $1 AND worker IS NOT NULL AND {budget.scope.ordinary} GROUP BY ALL"
    )
    loads = [(row, frames) for row in rows if is_fetching(frames := budget.stacks[row["stack"]])]
    loading, sampled = Counter[int](), Counter[int]()
    for row in rows:
        sampled[row["worker"]] += row["ns"]
    for row, _ in loads:
        loading[row["worker"]] += row["ns"]
    shares = {worker: loading[worker] / ns for worker, ns in sampled.items() if ns}
    busiest = max(shares.values(), default=1)
    serving = {worker for worker, share in shares.items() if share >= _LEAST_OF_THE_BUSIEST * busiest}
    if of_one_loader:
        by_share = sorted(rows, key=lambda row: (shares.get(row["worker"], 0), row["worker"]))
        slowest = {step: row["loader"] for row in by_share for step in row["steps"]}
        # A loader's next epoch has new workers, so several can each be the slowest in most of their steps.
        votes = Counter[int | None]()
        for loader, step in {(row["loader"], step) for row in rows for step in row["steps"]}:
            votes[loader] += 1 if slowest[step] == loader else -1
        serving &= {row["worker"] for row in rows if votes[row["loader"]] > 0}
    seen = {(step, row["worker"]) for row in rows if row["worker"] in serving for step in row["steps"]}
    at_once = median_high(Counter(step for step, _ in seen).values()) if seen else 0
    return LoaderWorkers(
        at_once, busiest, [Stack(frames, row["callee"], row["ns"]) for row, frames in loads if row["worker"] in serving]
    )


def is_fetching(frames: Sequence[StackFrame]) -> bool:
    return any(frame.function.endswith(".fetch") for frame in frames)
