"""Operators that compute on the CPU while the GPU has nothing to do."""

import re
from collections.abc import Iterator

import numpy as np

from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, by_line, cut
from stepscope.diagnose.savings import SavingEstimator
from stepscope.diagnose.wording import counted, main_operators, ms

_SHORTEST_NS = 200_000  # the time of a shorter one is mostly that of being called
_LEAST_NS_PER_EVENT = 50_000  # and so is that of one which calls many small ones, as to make views
_ALLOCATES = re.compile(r"(new_)?empty|resize|_?pin_memory|set$")
_MAKES = re.compile(r"rand|normal|uniform|bernoulli|zeros|ones|full|arange|linspace|eye")


def suspects(ledger: StepBudget, pricing: SavingEstimator) -> Iterator[Candidate]:
    operations, stretch = ledger.operations(), ledger.stretch
    if not (stretch.has_device and any(each.work_ns for each in operations)):  # kernels must be tied to operators
        return
    calls_the_driver = set(np.unique(ledger.call[stretch.events["is_runtime"]]).tolist())
    on_the_cpu = [
        each
        for each in operations
        # Only torch's own operators are known to run on a GPU too.
        if each.name.startswith("aten::") and not _ALLOCATES.match(each.short_name)
        if each.host_ns >= max(_SHORTEST_NS, _LEAST_NS_PER_EVENT * each.events)
        if not (each.work_ns or each.is_claimed or each.row in calls_the_driver)
    ]
    for own in by_line(on_the_cpu).values():
        longest = max(own, key=lambda each: each.host_ns)
        if _MAKES.match(longest.short_name):
            fix = "Make the tensor on the GPU, by passing device=, or make it once outside the step."
        else:
            fix = "Move its inputs to the GPU first, or do this work once, or in a DataLoader's workers."
        calls = counted(len(own) / ledger.recorded_steps, "call")
        yield Candidate(
            "host_op",
            f"The GPU waits while {longest.name} runs on the CPU",
            fix,
            [f"A step spends {ms(pricing.on_host(own))} in {calls} of {main_operators(own)} without GPU work."],
            cut(own, 0.95),
            (0.6, 1.05),
        )
