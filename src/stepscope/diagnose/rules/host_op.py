"""Operators that compute on the CPU while the GPU has nothing to do."""

import re
from collections.abc import Iterator

from stepscope.contract.units import counted, duration
from stepscope.diagnose import assumptions
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, by_line, cut, rule
from stepscope.diagnose.remedies import Advice
from stepscope.diagnose.wording import a_step, main_operators

# The time of a shorter operator is mostly that of being called, and so is that of one which calls many small ones.
_SHORTEST_NS = 200_000
_SHORTEST_PER_EVENT_NS = 50_000
_ALLOCATES = re.compile(r"(new_)?empty|resize|_?pin_memory|set$")
_MAKES = re.compile(r"rand|normal|uniform|bernoulli|zeros|ones|full|arange|linspace|eye")


@rule(
    "host_op",
    finds="torch's operators that compute on the CPU, for 0.2 ms or more each, while the GPU waits",
    leaves=f"{assumptions.MOVED_TO_THE_GPU.left:.0%}",
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    # Where no kernel is tied to an operator, every operator would seem to run on the CPU.
    if not (budget.recorded.has_device and any(each.work_ns for each in budget.operations())):
        return
    calls_the_driver = set(budget.outermost[budget.recorded.events["is_runtime"]].tolist())
    on_the_cpu = [
        each
        for each in budget.operations("host")
        # Only torch's own operators are known to run on a GPU too.
        if each.name.startswith("aten::")
        and not _ALLOCATES.match(each.short_name)
        and each.host_ns >= max(_SHORTEST_NS, _SHORTEST_PER_EVENT_NS * each.events)
        and not (each.work_ns or each.row in calls_the_driver)
    ]
    for own in by_line(on_the_cpu):
        longest = max(own, key=lambda each: each.host_ns)
        if _MAKES.match(longest.short_name):
            advice = "Make the tensor on the GPU, by passing device=, or make it once outside the step."
        else:
            advice = "Move its inputs to the GPU first, or do this work once, or in a DataLoader's workers."
        spent, calls = duration(budget.replayed.host_ns(own)), counted(budget.per_step(len(own)), "call")
        yield Candidate(
            title=f"The GPU waits while {longest.name} runs on the CPU",
            remedy=Advice(advice),
            evidence=[f"{a_step(budget)} spends {spent} in {calls} of {main_operators(own)} without GPU work."],
            cuts=cut(own, assumptions.MOVED_TO_THE_GPU.share),
            spread=assumptions.MOVED_TO_THE_GPU.spread,
        )
