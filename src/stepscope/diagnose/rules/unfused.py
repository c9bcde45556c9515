"""Chains of elementwise operators, each of which reads and writes a large tensor that the next one reads again."""

from collections.abc import Iterator

from stepscope.diagnose.budget.pieces import Operation, Piece
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate
from stepscope.diagnose.savings import SavingEstimator
from stepscope.diagnose.wording import main_operators, ms

_FUSIBLE = ("pointwise", "reduction", "copy")
_SMALLEST = 1 << 18  # elements; below that the time is the call's, not the memory's
_OPERATORS_PER_PASS = 4  # a long chain is often several side by side, as for queries and keys
# Every eager model has some, so it is no fault until this much of the step could be saved.
_LARGE_PART = 0.2


def suspects(ledger: StepBudget, _: SavingEstimator) -> Iterator[Candidate]:
    cuts: dict[Piece, float] = {}
    # One operator over and over is a loop over separate tensors, each of which must be read anyway.
    chains = [own for own in _chains(ledger.operations(claimed_too=True)) if len({each.name for each in own}) > 1]
    for chain in chains:
        spent = sum(each.work_ns for each in chain)
        fused = max(spent / _OPERATORS_PER_PASS, *(each.work_ns for each in chain))
        cuts |= dict.fromkeys(chain, 1 - fused / spent)
    chained = [each for chain in chains for each in chain]
    if sum(ledger.work_per_step([each]) * cuts[each] for each in chained) < _LARGE_PART * ledger.times.step_ns:
        return
    spent = ledger.work_per_step(chained)
    yield Candidate(
        "unfused",
        "Elementwise operators pass large tensors through memory one at a time",
        "Fuse them with torch.compile, or call a fused operator such as F.rms_norm.",
        [
            f"A step has {len(chained) / ledger.recorded_steps:,.0f} of them in chains, which take {ms(spent)}.",
            f"The main ones are {main_operators(chained)}.",
        ],
        cuts,
        (0.6, 1.3),
        of="work",
    )


def _chains(operations: list[Operation]) -> Iterator[list[Operation]]:
    """Traces have no data flow, so a chain is whatever runs between two large operators of other kinds."""
    chain: list[Operation] = []
    for each in operations:
        if each.largest_input < _SMALLEST or each.family == "free" or not each.work_ns:
            continue
        is_fusible = each.family in _FUSIBLE and each.phase in ("forward", "backward")
        is_fusible &= not (each.is_compiled or each.is_work_claimed)
        if chain and not (is_fusible and (each.step, each.phase) == (chain[0].step, chain[0].phase)):
            yield chain
            chain = []
        if is_fusible:
            chain.append(each)
    yield chain
