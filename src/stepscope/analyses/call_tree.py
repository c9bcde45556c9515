"""Where was Python? Stacks merged into a tree under each phase, for a flame graph."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from stepscope.analyses.common.scope import COUNTED, Scope
from stepscope.analyses.common.stacks import StackFrame, StackTable, below_user_code, library_call
from stepscope.store.database import Database, Row
from stepscope.store.schema import PHASES

_MOST_STACKS = 50_000


@dataclass(slots=True)
class Node:
    ns: float = 0
    children: dict[StackFrame, "Node"] = field(default_factory=dict)


def boxes(frames: Sequence[StackFrame], callee: str | None, only_users: bool) -> list[StackFrame]:
    """`only_users` keeps the user's frames, and what the innermost of them called.

    A library's frames lose their line, so that one function is one box.
    """
    shown = [frame if frame.is_users else frame._replace(line=None) for frame in frames]
    shown += [StackFrame(callee)] if callee and callee != "operator" else []
    if not only_users:
        return shown
    own = [frame for frame in shown if frame.is_users]
    return [*own, *below_user_code(shown)[:1]] if own else []


def weighed_stacks(database: Database, process: int, where: str, in_workers: bool) -> list[Row]:
    """On the stepping thread each phase's length is known exactly, and samples only share it out."""
    own = f"process = {process:d} AND ({in_workers} OR {COUNTED}) AND {where}"
    exact = f"SELECT phase, sum(duration_ns) AS phase_ns FROM phases WHERE {own} GROUP BY phase"
    scale = "1" if in_workers else "phase_ns / nullif(sum(weight) OVER (PARTITION BY phase), 0)"
    return database.rows(
        f"""
        SELECT phase, stack, callee, coalesce(weight * {scale}, phase_ns) AS ns FROM (
            SELECT {"'input'" if in_workers else "phase"} AS phase, stack, callee, sum(weight_ns) AS weight
            FROM samples WHERE {own} AND (worker IS NOT NULL) = {in_workers} GROUP BY ALL
        ) {"LEFT" if in_workers else "FULL"} JOIN ({exact}) USING (phase)
        QUALIFY count(stack) OVER () > 0 ORDER BY ns DESC, phase, stack, callee
        """
    )


def call_tree(stacks: StackTable, weighed: list[Row], only_users: bool) -> Node:
    """The root's children are the phases. The lightest stacks of a huge capture count towards their phase alone."""
    lengths: Counter[str] = Counter()
    for row in weighed:
        lengths[row["phase"]] += row["ns"] or 0
    root = Node(lengths.total(), {StackFrame(phase): Node(lengths[phase]) for phase in PHASES if lengths[phase]})
    for row in filter(lambda row: row["ns"], weighed[:_MOST_STACKS]):
        node = root.children[StackFrame(row["phase"])]
        for frame in boxes(stacks[row["stack"]], row["callee"], only_users):
            node = node.children.get(frame) or node.children.setdefault(frame, Node())
            node.ns += row["ns"]
    return root


# MERGED What fills the phase `other`, where one line such as `trainer.train()` holds the whole step?


def library_calls(database: Database, scope: Scope) -> list[Row]:
    """Totals over the steady steps."""
    times: Counter[tuple[str, str]] = Counter()
    for process in database.rows("SELECT process FROM processes WHERE watched"):
        stacks = StackTable(database, process["process"])
        for row in weighed_stacks(database, process["process"], f"phase = 'other' AND {scope.steady}", False):
            if called := library_call(stacks[row["stack"]]):
                times[called.library, called.function] += round(row["ns"] or 0)
    return [{"library": library, "function": function, "time_ns": ns} for (library, function), ns in times.items()]
