"""A slow stretch that coincides with throttling, swapping or another process on the GPU."""

from collections.abc import Iterator

from stepscope.analyses.machine import SlowStretch, slow_stretches
from stepscope.contract.counters import COUNTERS, reading
from stepscope.contract.units import duration
from stepscope.diagnose import assumptions
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, rule
from stepscope.diagnose.remedies import Advice

_SHORT_OF_MEMORY = "Give the job more memory, or use fewer loader workers and a smaller prefetch_factor."
# For each trouble: its words, its fix, and the counters that bear it out.
_TROUBLES = {
    "gpu_processes": (
        "another process used the GPU",
        "Give the job a GPU of its own. nvidia-smi lists the processes on it.",
        ("gpu_processes",),
    ),
    "gpu_heat_limited": (
        "the GPU was throttled for heat",
        "Have the GPU's cooling checked, or move to another host.",
        ("gpu_mhz", "gpu_celsius"),
    ),
    "gpu_hardware_limited": (
        "the GPU's hardware slowed it down",
        "Have the host's power supply and cooling checked, or move to another host.",
        ("gpu_mhz", "gpu_watts"),
    ),
    "gpu_power_limited": (
        "the GPU was throttled for power",
        "Raise the power limit with nvidia-smi -pl, if it is below the GPU's highest.",
        ("gpu_mhz", "gpu_watts"),
    ),
    "swap_in": ("the host was swapping", _SHORT_OF_MEMORY, ("swap_in",)),
    "memory_pressure": ("memory was short", _SHORT_OF_MEMORY, ("memory_pressure", "disk_read")),
    "cpu_throttled": (
        "the container's CPU quota ran out",
        "Raise the container's CPU limit, or use fewer threads and loader workers.",
        ("cpu_throttled",),
    ),
}


@rule(
    "machine",
    finds="Steps that were slower during [throttling, swapping or another process on the GPU](hangs.md#the-machine)",
    leaves="The time of the steps without it",
    seen_in=("steps",),
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    if not (budget.scope.kind and budget.process["watched"]):
        return
    for found in slow_stretches(budget.database, budget.process["process"], budget.scope.kind):
        words, fix, counters = _TROUBLES[found.trouble]
        yield Candidate(
            title=f"Steps were slower while {words}",
            remedy=Advice(fix),
            evidence=[
                f"{found.steps:,} steps between {found.first_step:,} and {found.last_step:,} took "
                f"{duration(found.step_ns)} on average, against {duration(found.usual_ns)} at other times.",
                *_compared(found, counters),
            ],
            spread=assumptions.QUIET_MACHINE,
            extra_ns=found.lost_ns,
            side="work" if found.trouble.startswith("gpu") else "host",
        )


def _compared(found: SlowStretch, names: tuple[str, ...]) -> Iterator[str]:
    for counter in COUNTERS:
        if counter.name in names and counter.name in found.during.keys() & found.otherwise.keys():
            during, otherwise = (reading(counter, each[counter.name]) for each in (found.during, found.otherwise))
            yield f"{counter.label}: {during} then, and {otherwise} otherwise."
