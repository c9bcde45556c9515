"""The GPU's cached memory is given back in every step, and has to be fetched from the driver again."""

from collections.abc import Iterator

import numpy as np

from stepscope.contract.units import counted
from stepscope.diagnose import assumptions
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, heaviest_line, is_most_of, rule
from stepscope.diagnose.remedies import Switch
from stepscope.diagnose.wording import a_step, time_each_step
from stepscope.ingest.derive.filters import sorted_by_start
from stepscope.store.intervals import Intervals, containing, covered, union

_FREES = ("cudaFree", "hipFree", "cuMemUnmap", "cuMemRelease")
_ALLOCATES = ("cudaMalloc", "hipMalloc", "cuMemCreate", "cuMemMap", "cuMemSetAccess")


@rule(
    "empty_cache",
    finds="GPU memory that is given back to the driver outside any operator, in most steps",
    leaves="Nothing of the time for which the GPU is idle during the driver's calls",
    seen_in=("steps",),
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    recorded, events = budget.recorded, budget.recorded.events
    if not (recorded.has_device and budget.scope.kind):
        return
    step = containing(recorded.steps, events["start"])
    frees = np.flatnonzero(recorded.named(events, _FREES.__contains__) & (budget.outermost < 0) & (step >= 0))
    if not is_most_of(len(set(step[frees].tolist())), len(recorded.steps)):
        return
    calls = np.append(frees, np.flatnonzero(recorded.named(events, _ALLOCATES.__contains__) & (step >= 0)))
    spans = union(sorted_by_start(Intervals(events["start"][calls], events["end"][calls])))
    busy = union(sorted_by_start(Intervals(recorded.work["start"], recorded.work["end"])))
    idle_ns = budget.per_step(float((spans.end - spans.start - covered(busy, spans)).sum()))
    yield Candidate(
        title="The GPU's cache of memory is emptied in every step",
        remedy=Switch.KEEP_CACHED_MEMORY,
        evidence=[
            f"{a_step(budget)} makes {counted(budget.per_step(len(calls)), 'call')} that free or fetch memory.",
            f"The GPU is idle in them for {time_each_step(budget, idle_ns)}.",
        ],
        spread=assumptions.KEPT_CACHE,
        extra_ns=idle_ns,
        place=heaviest_line((recorded.lines[code], 1) for code in events["place"][frees].tolist()),
    )
