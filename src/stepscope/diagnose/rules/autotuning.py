"""cuDNN times its algorithms for every new shape, which never ends if shapes keep changing."""

from collections.abc import Iterator

from stepscope.diagnose import assumptions
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, cut, is_most_of, rule
from stepscope.diagnose.remedies import Switch
from stepscope.diagnose.wording import a_step, work_each_step


@rule(
    "autotuning",
    finds="Convolutions that wait for timed trials of their algorithms, in most steady steps",
    leaves=f"{assumptions.NO_AUTOTUNING.left:.0%} of those convolutions",
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    recorded = budget.recorded
    if not (recorded.has_device and budget.scope.kind):
        return
    timing = set(
        budget.outermost[recorded.named(recorded.events, lambda name: name.endswith("EventSynchronize"))].tolist()
    )
    tuned = [each for each in budget.operations("both") if each.row in timing and "conv" in each.name]
    if not is_most_of(len({each.step for each in tuned}), len(recorded.steps)):
        return
    yield Candidate(
        title="cuDNN tries out its algorithms again in every step",
        remedy=Switch.CUDNN_BENCHMARK_OFF,
        evidence=[
            f"{a_step(budget)} has {budget.per_step(len(tuned)):,.0f} convolutions of a shape that is new to it.",
            f"With those tries, they take {work_each_step(budget, tuned)}.",
        ],
        cuts=cut(tuned, assumptions.NO_AUTOTUNING.share),
        spread=assumptions.NO_AUTOTUNING.spread,
        side="both",
        waits=budget.replayed.waits_in(tuned),
    )
