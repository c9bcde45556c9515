"""Phrases that the findings' sentences share.

A capture without steps stands as one step, and its sentences should not speak of steps. So a rule says "a step" only
through the functions here that take the budget.
"""

import os
from collections import Counter
from collections.abc import Iterable, Sequence

from stepscope.analyses.common.stacks import Line, library_call
from stepscope.diagnose.budget.pieces import Operation, SampledPiece, Shape, total
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import is_most_of


def ms(nanoseconds: float) -> str:
    value = nanoseconds / 1e6
    return f"{value:,.0f} ms" if value >= 99.95 else f"{value:.1f} ms" if value >= 0.995 else f"{1000 * value:,.0f} us"


def seconds(nanoseconds: float) -> str:
    value = nanoseconds / 1e9
    return f"{value:,.1f} s" if value >= 0.995 else f"{value:.2f} s" if value >= 0.095 else ms(nanoseconds)


def counted(count: float, noun: str, plural: str = "") -> str:
    """A mean over steps need not be whole, and no count has an exponent."""
    number = f"{count:,.0f}" if count >= 9.95 else f"{count:.{1 if count >= 0.95 else 2}f}".rstrip("0").rstrip(".")
    return f"{number} {noun if number == '1' else plural or noun + 's'}"


def a_step(budget: StepBudget) -> str:
    """Begin a sentence about what a step does."""
    return "A step" if budget.scope.kind else "The capture"


def each_step(budget: StepBudget, amount: str) -> str:
    """Turn "3 calls" into "3 calls a step"."""
    return f"{amount} a step" if budget.scope.kind else amount


def time_each_step(budget: StepBudget, ns: float) -> str:
    return each_step(budget, ms(ns))


def work_each_step(budget: StepBudget, operations: Iterable[Operation]) -> str:
    return time_each_step(budget, budget.work_ns(operations))


def sampled_cost(budget: StepBudget, pieces: Sequence[SampledPiece]) -> str:
    """Give a cost that came only once whole, and any other as a mean."""
    if budget.came_once(pieces):
        (step,) = max((each for each in pieces if len(each.steps) == 1), key=lambda each: each.ns).steps
        return f"{seconds(sum(each.seen_ns for each in pieces))} in step {step} alone"
    return f"{time_each_step(budget, total(pieces))} on average"


def at(place: Line) -> str:
    return f"{os.path.basename(place[0] or '?')}:{place[1]}"


def sized(*shapes: Shape) -> str:
    return " and ".join(" x ".join(map(str, shape)) for shape in shapes)


def main_operators(operations: Sequence[Operation]) -> str:
    """Name the three operators with the most work, or with the most time on the host if none has any work."""
    times: Counter[str] = Counter()
    has_work = any(each.work_ns for each in operations)
    for each in operations:
        times[each.name] += round(each.work_ns if has_work else each.host_ns)
    return ", ".join(name for name, _ in times.most_common(3))


def main_callee(pieces: Sequence[SampledPiece]) -> list[str]:
    """Return a sentence that names the function in which most of their time lies, if there is one."""
    times: Counter[str | None] = Counter()
    for each in pieces:
        called = library_call(each.frames)
        times[called.in_words if called else each.callee] += round(each.ns)
    name, ns = times.most_common(1)[0]
    return [f"Most of it is in {name}."] if name and name != "operator" and is_most_of(ns, times.total()) else []
