"""Where was Python? Sampled stacks become a tree under each phase, for a flame graph."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypedDict

from stepscope.analyses.common.scope import COUNTED
from stepscope.analyses.common.stacks import StackFrame, StackTable, below_user_code
from stepscope.store.database import Database
from stepscope.store.schema import PHASES

_MOST_STACKS = 50_000


class TimedStack(TypedDict):
    """The time of one stack in one phase. A phase without samples has one row, with no stack."""

    phase: str
    stack: int | None
    callee: str | None
    ns: float | None


@dataclass(slots=True)
class CallNode:
    ns: float = 0
    children: dict[StackFrame, "CallNode"] = field(default_factory=dict)


def timed_stacks(database: Database, process: int, where: str, in_workers: bool = False) -> list[TimedStack]:
    """Time the stacks of the stepping thread, or of its loaders' workers, the longest first.

    On the stepping thread each phase's length is known exactly, and samples only share it out.
    """
    own = f"process = {process:d} AND ({in_workers} OR {COUNTED}) AND {where}"
    exact = f"SELECT phase, sum(duration_ns) AS phase_ns FROM phases WHERE {own} GROUP BY phase"
    scale = "1" if in_workers else "phase_ns / nullif(sum(weight) OVER (PARTITION BY phase), 0)"
    return database.rows_as(
        TimedStack,
        f"""
        SELECT phase, stack, callee, coalesce(weight * {scale}, phase_ns) AS ns FROM (
            SELECT {"'input'" if in_workers else "phase"} AS phase, stack, callee, sum(weight_ns) AS weight
            FROM samples WHERE {own} AND (worker IS NOT NULL) = {in_workers} GROUP BY ALL
        ) {"LEFT" if in_workers else "FULL"} JOIN ({exact}) USING (phase)
        QUALIFY count(stack) OVER () > 0 ORDER BY ns DESC, phase, stack, callee
        """,
    )


def call_tree(stacks: StackTable, timed: list[TimedStack], only_users: bool) -> CallNode:
    """The root's children are the phases. The lightest stacks of a huge capture count towards their phase alone."""
    lengths = {phase: sum(row["ns"] or 0 for row in timed if row["phase"] == phase) for phase in PHASES}
    phases = {StackFrame(phase): CallNode(length) for phase, length in lengths.items() if length}
    for row in timed[:_MOST_STACKS]:
        if not row["ns"]:
            continue
        node = phases[StackFrame(row["phase"])]
        for frame in flame_frames(stacks[row["stack"]], row["callee"], only_users):
            node = node.children.get(frame) or node.children.setdefault(frame, CallNode())
            node.ns += row["ns"]
    return CallNode(sum(row["ns"] or 0 for row in timed), phases)


def flame_frames(frames: Sequence[StackFrame], callee: str | None, only_users: bool) -> list[StackFrame]:
    """The boxes that one stack has in a flame graph. A library's frames lose their line, so a function is one box.

    `only_users` keeps just the user's frames, and what the innermost of them called.
    """
    shown = [frame if frame.is_users else frame._replace(line=None) for frame in frames]
    if callee and callee != "operator":
        shown.append(StackFrame(callee))
    if not only_users:
        return shown
    own = [frame for frame in shown if frame.is_users]
    return [*own, *below_user_code(shown)[:1]] if own else []
