"""Lists the largest gaps between a step and what the hardware could do, and what no rule could check.

A gap is no fault. It bounds what any change to that part could gain, so that the user knows where to look.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, NamedTuple

from stepscope.analyses.common.stacks import NO_LINE, Line
from stepscope.analyses.contention import MUCH_OF_THE_TIME
from stepscope.contract.layout import INSPECTED_STEPS
from stepscope.contract.results import Located
from stepscope.contract.units import percent
from stepscope.costs.model import BUILT_IN, Family
from stepscope.diagnose.activities import Activity
from stepscope.diagnose.assumptions import Spread
from stepscope.diagnose.budget.pieces import Operation, Piece, Side, total
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, heaviest_line, is_most_of
from stepscope.diagnose.remedies import Advice
from stepscope.diagnose.savings import SavingEstimator

_MOST_GAPS = 5
_WORTH_LISTING = 0.02  # of the step
_NOTICEABLE = 0.1  # of the step
_TINY_NS = 20_000  # The time of a shorter operator on a CPU is nearly all that of being called.
_CALLING, _OUTSIDE, _INPUT = "Calling operators", "Python between operators", "Waiting for input"
_STARVED = "Waiting for a free core"
_FUSE = "torch.compile can fuse it with its neighbours."
_WHAT_TO_TRY = (
    (
        r"^(cpp|triton_\w+)_fused",
        "It is fused already. A lower precision moves fewer bytes; `stepscope compile` has its sources.",
    ),
    (r"bernoulli|dropout", "This draws dropout's random numbers, which torch.compile can fuse with its neighbours."),
    (r"log_softmax|nll_loss", "The loss goes over every logit. A fused loss, or torch.compile, does that in one pass."),
    (r"_fused_|_foreach_", "The update is paid once a step, so a larger batch or accumulation spreads it."),
    (
        r"attention|softmax",
        "For attention, try scaled_dot_product_attention without a mask or dropout, which fuses it.",
    ),
    (r"conv", "Try channels_last, a lower precision, a larger batch, or on a GPU cudnn.benchmark."),
    (r"mm$|mv$|matmul|linear|lstm|gru|rnn", "Try a lower precision or a larger batch."),
    (r"copy|clone|cat|fill|zero", "Look for casts, permutes and joins that can be left out."),
    (_CALLING, "That is the overhead of each call. Try a larger batch, or torch.compile."),
    (_OUTSIDE, "`stepscope lines` shows where."),
    (_STARVED, "Other processes compete for the cores. Try fewer threads, or record again on a quiet machine."),
    (_INPUT, "Try more workers, or loading that is cheaper."),
)


class Gap(Located):
    """A part of the step that takes longer than the hardware needs, at the line with the most of it."""

    name: Annotated[str, "The operator, or the kind of work outside operators"]
    time_ns: Annotated[int, "Its time in a mean step. For an operator on a GPU, that of its kernels"]
    efficiency: Annotated[float | None, "The share of that time that it needs at the peak, if a formula says"]
    saving_ns: Annotated[int, "The estimated saving if it ran at the peak, or without a formula if it took no time"]
    share: Annotated[float, "That saving as a share of the step"]
    hint: Annotated[str, "What could narrow the gap"]


class Headroom(NamedTuple):
    name: str
    time_ns: float
    efficiency: float | None
    saving_ns: float
    place: Line
    hint: str


class _Part:
    """All the pieces' time that goes under one name."""

    def __init__(self) -> None:
        self.cuts: dict[Piece, float] = defaultdict(float)
        self.time_ns = self.gap_ns = 0.0
        self.is_rated = False
        self.side: Side = "host"

    def add(self, piece: Piece, whole_ns: float, share: float, gap_share: float) -> None:
        self.cuts[piece] = min(self.cuts[piece] + gap_share, 1)
        self.time_ns, self.gap_ns = self.time_ns + whole_ns * share, self.gap_ns + whole_ns * gap_share


def largest_gaps(left: StepBudget, estimator: SavingEstimator) -> list[Headroom]:
    """`left` is what no finding has claimed. Each gap is priced alone, so on a GPU two savings can overlap."""
    gaps, least_ns = [], _WORTH_LISTING * left.times.step_ns
    for name, part in sorted(_parts(left).items(), key=lambda item: -item[1].gap_ns)[: _MOST_GAPS + 2]:
        if part.gap_ns < least_ns:
            break
        hint = next((text for pattern, text in _WHAT_TO_TRY if re.search(pattern, name)), _FUSE)
        if name == _OUTSIDE and not any(getattr(each, "frames", None) for each in part.cuts):
            hint = "`stepscope run` shows where."
        if "torch.compile" in hint and is_most_of(total(it for it in part.cuts if _is_compiled(it)), total(part.cuts)):
            hint = "It is compiled already. Try a larger batch."
        fix = Candidate(
            title=name, remedy=Advice(hint), evidence=(), spread=Spread(0, 1), cuts=part.cuts, side=part.side
        )
        place = heaviest_line((each.place, each.ns * share) for each, share in part.cuts.items()) or NO_LINE
        efficiency = 1 - part.gap_ns / part.time_ns if part.is_rated else None
        # The replay also drops the waits for a GPU inside these pieces, which are no part of the gap.
        saving_ns = min(estimator.together([fix]), part.gap_ns)
        gaps.append(Headroom(name, part.time_ns, efficiency, saving_ns, place, hint))
    return sorted((each for each in gaps if each.saving_ns >= least_ns), key=lambda each: -each.saving_ns)[:_MOST_GAPS]


def _is_compiled(piece: Piece) -> bool:
    return isinstance(piece, Operation) and piece.is_compiled


def _parts(left: StepBudget) -> dict[str, _Part]:
    parts: dict[str, _Part] = defaultdict(_Part)
    for name, activities in ((_OUTSIDE, (Activity.PYTHON, Activity.NUMPY)), (_INPUT, (Activity.INPUT,))):
        for piece in left.sampled(*activities):
            parts[name].add(piece, piece.ns, 1, 1)
    # Without its cores, any operator is far from the peak.
    if not left.on_gpu and (off_the_cpu := left.share_off_the_cpu()) >= MUCH_OF_THE_TIME:
        for each in left.operations():
            parts[_STARVED].add(each, each.ns, off_the_cpu, off_the_cpu)
        return parts
    for each in left.operations("work"):
        whole_ns, charged = left.work_ns([each]), max(sum(ns for _, ns, _ in each.parts), each.work_ns, 1)
        for name, ns, ideal_ns in each.parts or [(each.name, each.work_ns, None)]:
            if ns and each.family != "collective" and not _is_all_call(left, each):
                part = parts[name]
                part.add(each, whole_ns, ns / charged, max(ns - (ideal_ns or 0), 0) / charged)
                part.side, part.is_rated = "work", part.is_rated or ideal_ns is not None
    for each in left.operations("host"):
        if share := _share_calling(left, each):
            parts[_CALLING].add(each, each.ns, share, share)
    return parts


def _is_all_call(budget: StepBudget, operation: Operation) -> bool:
    """Say whether an operator is tiny or only makes a view. A view that has had to copy is charged with that."""
    formula = BUILT_IN.get(operation.name)
    is_a_view = not operation.parts and formula is not None and formula.family is Family.FREE
    return is_a_view or (not budget.on_gpu and operation.work_ns < _TINY_NS)


def _share_calling(budget: StepBudget, operation: Operation) -> float:
    """Return the share of an operation's time on the host that lies outside the work that is charged to it."""
    if budget.on_gpu or _is_all_call(budget, operation):
        return 1
    return max(1 - sum(ns for _, ns, _ in operation.parts) / max(operation.work_ns, 1), 0) if operation.parts else 0


def unchecked(budget: StepBudget) -> Iterator[str]:
    """Say what the rules could not look at in this capture, and how to let them."""
    operations, seen = budget.all_operations, budget.inspected.window
    needless = "Padding, results that never change or are never read, and spare memory"
    if not operations:
        yield "Operators, since none were recorded."
    elif not budget.process["command"]:
        yield f"{needless}, which only `stepscope run` looks for."
    elif not seen:
        yield f"{needless}, since no steps were inspected. That needs a program of at least 11 steps."
    elif seen["steps"] < INSPECTED_STEPS:
        yield "Results that never change, since the inspection ended before its second step."
    if operations and not any(each.inputs[0] for each in operations):
        yield "The operators' speed, since their shapes were not recorded."
    elif operations and not budget.peak:
        yield "The operators' speed, since the device's peak is unknown."
    step_ns = budget.times.step_ns
    if is_compiled := budget.work_ns(each for each in operations if each.is_compiled) > _NOTICEABLE * step_ns:
        yield "Needless results inside compiled code."
    others = sum(ns for (kind, _), ns in budget.times.phases.items() if kind != budget.scope.kind)
    if operations and others > _NOTICEABLE * step_ns:
        yield f"The operators of evaluation and other kinds of step, which take {percent(others, step_ns)} of the time."
    example = "a lower precision" if is_compiled else "torch.compile"
    yield f"Changes whose gain must be measured, such as {example}. `stepscope tune` tries them."
