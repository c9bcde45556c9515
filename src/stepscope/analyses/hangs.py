"""Does the job hang, and where is each of its threads? The evidence is a run's, or torch's dumps of collectives."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated

from stepscope.contract.results import Located, TableResult, table_of
from stepscope.launch.hangs.activity import place_in
from stepscope.launch.hangs.collectives import Collective
from stepscope.launch.hangs.evidence import Process, Rank, Thread, read_silence, silences
from stepscope.launch.hangs.verdict import Hangs, judge, judge_records, ranks_in, read_hangs
from stepscope.store.database import Database


class ThreadFrame(Located):
    """A frame of a stack."""

    is_users: Annotated[bool, "Whether it is in your own code"]


class ThreadRow(Located):
    """Threads of one sort that have equal stacks. The place is their innermost line of your own code."""

    ranks: Annotated[list[int], "The ranks that have such a thread"]
    process: Annotated[str, "`rank`, `worker` for a DataLoader's, or the name of another child"]
    thread: Annotated[str, "The thread's name"]
    threads: Annotated[int, "How many such threads there are"]
    state: Annotated[str, "`running`, or what it is blocked on, and whether it holds the GIL"]
    stack: Annotated[list[ThreadFrame], "Its frames, outermost first"]


class HangResult(TableResult[ThreadRow], Hangs):
    """A job's hang, with every thread as it was then. Without a hang, the rows are of the latest pause."""


def hangs(source: Path, database: Database) -> Hangs:
    """`database` must hold all ranks."""
    records = defaultdict(list)
    for row in database.rows("SELECT * EXCLUDE (process) FROM collective_calls"):
        records[row.pop("rank")].append(Collective(**row))
    if not records:
        return read_hangs(source)
    world_size = database.value("SELECT greatest(max(world_size), max(rank) + 1) FROM processes")
    return {"hang": judge_records(records, world_size), "pauses": [], "warnings": []}


def hang_with_threads(source: Path, found: Hangs) -> HangResult:
    shown = found["hang"] or next(reversed(found["pauses"]), None)
    ranks: list[Rank] = []
    for folder in reversed(silences(source)) if shown else ():
        evidence = list(read_silence(folder)[0].values())
        if shown and (verdict := judge(evidence)) and verdict["began_ns"] == shown["began_ns"]:
            ranks = ranks_in(evidence)
            break
    alike: dict[object, ThreadRow] = {}
    for rank in ranks:
        for process in (rank.process, *rank.descendants):
            for thread in process.threads or [Thread(0)] * (process is rank.process):
                row = _row(rank, process, thread)
                row = alike.setdefault((row["process"], row["state"], repr(row["stack"])), row)
                row["ranks"], row["threads"] = sorted({*row["ranks"], rank.rank}), row["threads"] + 1
    odd = shown["rank"] if shown else 0
    rows = sorted(alike.values(), key=lambda row: (odd not in row["ranks"], row["process"] != "rank"))
    return {**table_of(ThreadRow, rows), **found}


def _row(rank: Rank, process: Process, thread: Thread) -> ThreadRow:
    stack = thread.stacks[-1] if thread.stacks else rank.last_stack if process is rank.process else []
    own = place_in([frame for frame in stack if frame.is_users])
    blocked = f"blocked: {thread.blocker.replace('_', ' ')}" if thread.blocker else "waiting"
    state = "running" if thread.is_busy else " ".join(filter(None, (blocked, thread.target)))
    if process.state != "alive" or not (thread.stacks or process is not rank.process):
        state = f"{process.state}, last seen here" if stack and not thread.stacks else process.state
    is_worker = any(
        frame.function == "_worker_loop" for each in process.threads[:1] for s in each.stacks for frame in s
    )
    return {
        "ranks": [],
        "process": "rank" if process is rank.process else "worker" if is_worker else process.name,
        "thread": thread.name or "MainThread",
        "threads": 0,
        "state": state + (", holds the GIL" if thread.holds_gil else ""),
        "file": own.file if own else None,
        "line": own.line if own else None,
        "function": own.function if own else None,
        "stack": [{"file": f.file, "line": f.line, "function": f.function, "is_users": f.is_users} for f in stack],
    }
