"""Activation checkpointing that saves memory which is not needed."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, takewhile

from stepscope.analyses.common.stacks import StackFrame
from stepscope.contract.units import size
from stepscope.diagnose import assumptions
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, cut, heaviest_line, rule
from stepscope.diagnose.remedies import Switch
from stepscope.diagnose.wording import work_each_step

_MARGIN = 1.5  # Later batches can be longer, and an allocator cannot use every byte.


@rule(
    "checkpointing",
    finds=f"Forward work that backward runs again, where {_MARGIN} times the activations would fit into free memory. "
    "It needs [the inspection](savings.md#the-inspection)",
    leaves="Nothing of the second forward",
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    again, seen = [each for each in budget.operations("both") if each.is_recomputed], budget.inspected.window
    if not (again and seen and 0 < _MARGIN * seen["checkpointed_bytes"] <= (seen["spare_bytes"] or 0)):
        return
    gain, spread = assumptions.NO_RECOMPUTATION
    # The operators' own lines are those of the model, which is not at fault.
    calls = (
        (caller.place, each.sampled_ns)
        for each in budget.all_sampled
        for caller, callee in pairwise(each.frames)
        if caller.is_users and each.phase == "forward" and not callee.is_users and _checkpoints(each.frames, callee)
    )
    yield Candidate(
        title="Activation checkpointing runs forward twice, with memory to spare",
        remedy=Switch.CHECKPOINTING_OFF,
        evidence=[
            f"The second forward takes {work_each_step(budget, again)}.",
            f"Without it, a step would hold about {size(seen['checkpointed_bytes'])} more, and "
            f"{size(seen['spare_bytes'])} is free at its peak.",
        ],
        cuts=cut(again, gain),
        spread=spread,
        side="both",
        place=heaviest_line(calls),
    )


def _checkpoints(frames: Sequence[StackFrame], first: StackFrame) -> bool:
    """Say whether the library's frames from `first` on reach torch's checkpointing before any of the user's code."""
    below = takewhile(lambda frame: not frame.is_users, frames[frames.index(first) :])
    return any((frame.file or "").endswith("torch/utils/checkpoint.py") for frame in below)
