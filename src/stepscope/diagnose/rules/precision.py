"""Matrix work in float32, on a processor that is much faster in bfloat16."""

from collections.abc import Iterator

from stepscope.diagnose import assumptions
from stepscope.diagnose.budget.pieces import Operation
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, cut, rule
from stepscope.diagnose.remedies import Autocast
from stepscope.diagnose.wording import work_each_step

_MUCH_FASTER = 1.8
_LARGE_PART = 0.15  # It changes results, so it is not advised for less than this share of the step.


@rule(
    "precision",
    finds=f"float32 on a CPU whose measured bfloat16 peak is {_MUCH_FASTER} times higher, from a saving of "
    f"{_LARGE_PART:.0%} of the step",
    leaves="The products' arithmetic at that peak, the rest of their time, and the casts",
    seen_in=("operators", "roofline"),
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    peaks = budget.peak.flops if budget.peak and not budget.on_gpu else {}
    if not {"bf16", "fp32"} <= peaks.keys() or (faster := peaks["bf16"] / peaks["fp32"]) < _MUCH_FASTER:
        return
    singles = [each for each in budget.operations("work") if each.is_matrix_work and each.precision == "fp32"]

    def saved(each: Operation) -> float:
        computing_ns = min((each.compute_ns or 0) / assumptions.BATCHED_SHARE_OF_PEAK, each.work_ns)
        casting_ns = (each.memory_ns or 0) / assumptions.USUAL_SHARE_OF_BANDWIDTH
        return (computing_ns * (1 - 1 / min(faster, assumptions.MOST_TENSOR_CORE_SPEEDUP)) - casting_ns) / max(
            each.work_ns, 1
        )

    cuts = cut(singles, saved)
    if sum(each.ns * cuts[each] for each in singles) >= _LARGE_PART * budget.times.step_ns:
        yield Candidate(
            title="Matrix work runs in float32, on a processor that has fast bfloat16",
            remedy=Autocast("cpu", "bfloat16", has_tf32=False),
            evidence=[
                f"It takes {work_each_step(budget, singles)}, and the bfloat16 peak is {faster:.1f} times higher."
            ],
            cuts=cuts,
            spread=assumptions.AUTOCAST,
            side="work",
            is_exclusive=False,
        )
