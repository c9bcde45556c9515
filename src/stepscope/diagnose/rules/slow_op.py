"""An operator far from its roofline, or work that moves far more data than its result needs."""

import re
from collections import defaultdict
from collections.abc import Iterator

from stepscope.diagnose.contention import MUCH_OF_THE_TIME, share_off_the_cpu
from stepscope.diagnose.grouping import repeated_calls
from stepscope.diagnose.ledger import Ledger
from stepscope.diagnose.pieces import Operation
from stepscope.diagnose.pricing import Pricing
from stepscope.diagnose.suspect import Suspect, cut, with_backward
from stepscope.diagnose.usual import is_matrix_work, usual_ns
from stepscope.diagnose.wasted_data import wasted_data
from stepscope.diagnose.wording import main_operators, ms, sized

# So many times what a healthy one takes. Other families vary too much to judge: random numbers, sorting, pooling.
_FAR = {"matmul": 4, "convolution": 6, "copy": 8, "pointwise": 12, "reduction": 12}
_FAR_ON_A_GPU = 4
_SHORTEST_NS = 100_000
_SHORTEST_ON_A_GPU_NS = 20_000
_PLAIN = re.compile(r"add|sub|mul|sum|mean|copy|clone|contiguous|reshape|flatten|to|cat|stack")


def suspects(ledger: Ledger, _: Pricing) -> Iterator[Suspect]:
    operations = [each for each in ledger.operations() if not each.is_work_claimed]
    for waste in wasted_data(operations):
        affected = with_backward(waste.operations, operations)
        evidence = [
            waste.evidence,
            f"That takes {ms(ledger.work_per_step(affected))} a step, in {main_operators(affected)}.",
        ]
        yield Suspect(
            "slow_op", waste.title, waste.fix, evidence, cut(affected, waste.share), (0.65, 1.15), "work", waste.place
        )

    if share_off_the_cpu(ledger) >= MUCH_OF_THE_TIME:  # without its cores any operator is far from the roofline
        return
    # An operator that is slow by its nature is so in every call, and one that was interrupted only in some.
    slow = [
        each
        for calls in repeated_calls(operations)
        if _is_far_from_its_roofline(min(calls, key=lambda each: each.work_ns), ledger.on_gpu)
        for each in calls
    ]
    groups = defaultdict(list)
    for each in slow:
        groups[(each.forward or each).name, each.place].append(each)
    for (name, _place), own in groups.items():
        worst = max(own, key=lambda each: each.work_ns)
        ideal = sum(max(each.compute_ns or 0, each.memory_ns or 0) for each in own)
        yield Suspect(
            "slow_op",
            f"{name} is far from its roofline",
            _fix(worst),
            [
                f"It takes {ms(ledger.work_per_step(own))} a step, at {ideal / sum(each.work_ns for each in own):.1%}"
                " of what the device can do.",
                f"The slowest call is {worst.name} on {' and '.join(map(sized, worst.shapes[:3]))}.",
            ],
            cut(own, lambda each: 1 - 2 * (usual_ns(each) or 0) / each.work_ns),
            (0.4, 1.2),
            of="work",
        )


def _is_far_from_its_roofline(operation: Operation, on_gpu: bool) -> bool:
    usual, times = usual_ns(operation), _FAR.get(operation.family or "")
    if not (usual and times) or not (is_matrix_work(operation) or _PLAIN.fullmatch(operation.short_name)):
        return False
    shortest, times = (_SHORTEST_ON_A_GPU_NS, _FAR_ON_A_GPU) if on_gpu else (_SHORTEST_NS, times)
    return operation.work_ns > max(shortest, times * usual)


def _fix(operation: Operation) -> str:
    if any(strides and strides[-1] > 1 for strides in operation.strides) and not is_matrix_work(operation):
        return (
            "It reads memory out of order. Keep the tensor in the layout that is used, so that it need not be permuted."
        )
    if operation.family == "convolution":
        return "Try channels_last, or a smaller, undilated kernel. On a CPU, try torch.set_flush_denormal(True)."
    if is_matrix_work(operation):
        return "Join small products into one, and keep inputs contiguous. On a CPU, try torch.set_flush_denormal(True)."
    return "Write into a tensor that exists already, or fuse it with its neighbours by torch.compile."
