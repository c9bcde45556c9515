"""Figures and places as they stand in a finding's sentences."""

import os
from collections import Counter
from collections.abc import Sequence

from stepscope.analyses.common.stacks import Line, library_call
from stepscope.diagnose.budget.pieces import Operation, SampledPiece, Shape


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


def at(place: Line) -> str:
    return f"{os.path.basename(place[0] or '?')}:{place[1]}"


def sized(shape: Shape) -> str:
    return " x ".join(map(str, shape))


def main_operators(operations: Sequence[Operation], count: int = 3) -> str:
    times: Counter[str] = Counter()
    all_on_host = not any(each.work_ns for each in operations)
    for each in operations:
        times[each.name] += round(each.work_ns or each.host_ns * all_on_host)
    return ", ".join(name for name, _ in times.most_common(count))


def main_callee(pieces: list[SampledPiece]) -> str | None:
    times: Counter[str | None] = Counter()
    for each in pieces:
        called = library_call(each.frames)
        times[called.in_words if called else each.callee] += round(each.ns)
    name, ns = times.most_common(1)[0]
    return name if ns > times.total() / 2 and name != "operator" else None
