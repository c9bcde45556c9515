"""Phrases that the findings' sentences share.

A capture without steps stands as one step, and its sentences should not speak of steps. So a rule says "a step" only
through the functions here that take the budget.
"""

import os
from collections import Counter
from collections.abc import Iterable, Sequence

from stepscope.analyses.common.stacks import Line, library_call
from stepscope.analyses.compile.breaks import Break
from stepscope.analyses.compile.recompiles import Recompile
from stepscope.contract.units import counted, duration
from stepscope.diagnose.budget.pieces import Operation, SampledPiece, Shape, total
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import is_most_of


def a_step(budget: StepBudget) -> str:
    """Begin a sentence about what a step does."""
    return "A step" if budget.scope.kind else "The capture"


def each_step(budget: StepBudget, amount: str) -> str:
    """Turn "3 calls" into "3 calls a step"."""
    return f"{amount} a step" if budget.scope.kind else amount


def time_each_step(budget: StepBudget, ns: float) -> str:
    return each_step(budget, duration(ns))


def work_each_step(budget: StepBudget, operations: Iterable[Operation]) -> str:
    return time_each_step(budget, budget.work_ns(operations))


def sampled_cost(budget: StepBudget, pieces: Sequence[SampledPiece]) -> str:
    """Give a cost that came only once whole, and any other as a mean."""
    if budget.came_once(pieces):
        (step,) = max((each for each in pieces if len(each.steps) == 1), key=lambda each: each.ns).steps
        return f"{duration(sum(each.seen_ns for each in pieces))} in step {step} alone"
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


def break_effects(each: Break) -> list[str]:
    sentences = []
    if each["caller_file"]:
        place, caller = at((each["file"], each["line"])), at((each["caller_file"], each["caller_line"]))
        sentences.append(f"It is at {place}, in a library that {caller} calls.")
    if each["fallback"]:
        function = f"{each['eager_function']} at {at((each['eager_file'], each['eager_line']))}"
        part = "all" if each["fallback"] == "function" else "the rest"
        sentences.append(f"Dynamo cannot resume after it, so {part} of {function} runs eagerly.")
    if each["eager_ns"]:
        sentences.append(f"It leaves {duration(each['eager_ns'])} of operators uncompiled.")
    return sentences


def recompile_details(each: Recompile) -> list[str]:
    function = f"{each['function']} at {at((each['function_file'], each['function_line']))}"
    if each["resumes_at"]:
        function = f"The rest of {each['function']} after {at((each['function_file'], each['resumes_at']))}"
    last = "" if each["last_step"] is None else f", last in step {each['last_step']:,}"
    times, took = counted(each["count"], "time"), duration(each["duration_ns"])
    sentences = [f"{function} was compiled again {times}{last}, which took {took}."]
    if each["read_file"] and (each["read_file"], each["read_line"]) != (each["file"], each["line"]):
        sentences.append(f"The compiled code reads the value at {at((each['read_file'], each['read_line']))}.")
    if each["hit_limit"]:
        sentences.append("It then hit torch's limit, so each call that fits no earlier version now runs eagerly.")
    return sentences
