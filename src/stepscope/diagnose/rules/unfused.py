"""Chains of elementwise operators, each of which reads and writes a large tensor that the next one reads again."""

from collections.abc import Iterator

from stepscope.contract.units import duration
from stepscope.costs.model import FUSIBLE_FAMILIES
from stepscope.diagnose import assumptions
from stepscope.diagnose.budget.pieces import Operation, Piece
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, cut, rule
from stepscope.diagnose.remedies import Compile
from stepscope.diagnose.wording import a_step, main_operators

_FEWEST_ELEMENTS = 262_144  # The time of a smaller operator is the call's, not the memory's.
_LARGE_PART = 0.2  # Every eager model has some, so it is no fault until this share of the step could be saved.


@rule(
    "unfused",
    finds=f"Chains of elementwise operators, reductions and copies on {_FEWEST_ELEMENTS:,} elements or more, from a "
    "saving of a fifth of the step",
    leaves=f"Each chain's slowest operator, or {1 / assumptions.OPERATORS_PER_FUSED_PASS:.0%} of the chain if that "
    "is more",
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    # One operator over and over is a loop over separate tensors, each of which must be read anyway.
    chains = [own for own in _chains(budget) if len({each.name for each in own}) > 1]
    cuts: dict[Piece, float] = {}
    for chain in chains:
        spent_ns = sum(each.work_ns for each in chain)
        fused_ns = max(spent_ns / assumptions.OPERATORS_PER_FUSED_PASS, *(each.work_ns for each in chain))
        cuts |= cut(chain, 1 - fused_ns / spent_ns)
    chained = [each for chain in chains for each in chain]
    if sum(budget.work_ns([each]) * cuts[each] for each in chained) < _LARGE_PART * budget.times.step_ns:
        return
    count, spent = budget.per_step(len(chained)), duration(budget.work_ns(chained))
    yield Candidate(
        title="Elementwise operators pass large tensors through memory one at a time",
        remedy=Compile(),
        evidence=[
            f"{a_step(budget)} has {count:,.0f} of them in chains, which take {spent}.",
            f"The main ones are {main_operators(chained)}.",
        ],
        cuts=cuts,
        spread=assumptions.FUSED_CHAINS,
        side="work",
    )


def _chains(budget: StepBudget) -> Iterator[list[Operation]]:
    """A chain is what runs between two large operators of other kinds, less what the inspection saw to be separate."""
    chain: list[Operation] = []
    claimed = budget.claimed("work")
    separate = budget.inspected.shares(budget.all_operations, lambda row: not row["is_fusible"])
    for each in budget.all_operations:
        if each.largest_input < _FEWEST_ELEMENTS or each.family == "free" or not each.work_ns:
            continue
        is_in_the_model = each.phase in ("forward", "backward")
        is_fusible = (
            each.family in FUSIBLE_FAMILIES and is_in_the_model and not each.is_compiled and each not in claimed
        )
        if chain and not (is_fusible and (each.step, each.phase) == (chain[0].step, chain[0].phase)):
            yield chain
            chain = []
        if is_fusible and separate[each] < 1:
            chain.append(each)
    yield chain
