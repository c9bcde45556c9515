"""Flame graphs for speedscope.app: Python stacks, and time by phase, module and operator."""

from collections.abc import Iterator, Sequence
from typing import BinaryIO

import msgspec

from stepscope.analyses.common.scope import COUNTED
from stepscope.analyses.common.stacks import StackFrame, StackTable
from stepscope.store.arrays import Pool
from stepscope.store.database import Database

_Profile = list[tuple[Sequence[StackFrame], int]]  # Each stack comes with its time.


def write_speedscope(database: Database, file: BinaryIO, name: str) -> None:
    frames = Pool[tuple[str, str | None, int | None]]()
    profiles = [
        {
            "type": "sampled",
            "name": title,
            "unit": "nanoseconds",
            "startValue": 0,
            "endValue": sum(weight for _, weight in stacks),
            "samples": [[frames[frame.function, frame.file, frame.line] for frame in stack] for stack, _ in stacks],
            "weights": [weight for _, weight in stacks],
        }
        for process in database.rows("SELECT process, rank FROM processes ORDER BY rank")
        for title, stacks in _profiles(database, process["process"], process["rank"])
        if stacks
    ]
    keys = ("name", "file", "line")
    shared = [{key: part for key, part in zip(keys, frame, strict=True) if part is not None} for frame in frames]
    document = {"$schema": "https://www.speedscope.app/file-format-schema.json", "name": name, "exporter": "stepscope"}
    file.write(msgspec.json.encode({**document, "shared": {"frames": shared}, "profiles": profiles}))


def _profiles(database: Database, process: int, rank: int) -> Iterator[tuple[str, _Profile]]:
    own, stacks = f"process = {process:d}", StackTable(database, process)
    for title, where in (
        ("Python, in steps", "worker IS NULL AND step IS NOT NULL"),
        ("Python, outside steps", "worker IS NULL AND step IS NULL"),
        ("DataLoader workers", "worker IS NOT NULL"),
    ):
        query = f"SELECT stack, sum(weight_ns) AS ns FROM samples WHERE {own} AND {COUNTED} AND {where}"
        sampled = database.rows(f"{query} GROUP BY stack ORDER BY stack")
        yield f"Rank {rank}: {title}", [(stacks[row["stack"]], row["ns"]) for row in sampled]
    operators = _work(database, "events", "self_ns", f"{own} AND kind != 'annotation'")
    yield f"Rank {rank}: operators", operators
    if not operators:  # speedscope refuses a file without profiles.
        yield f"Rank {rank}: annotations", _work(database, "events", "self_ns", own)
    yield f"Rank {rank}: device work", _work(database, "device_events", "duration_ns", own)


def _work(database: Database, table: str, weight: str, where: str) -> _Profile:
    """Make each row a stack of its phase, the parts of its module's path, and its name."""
    query = f"SELECT phase, path, name, sum({weight}) AS ns FROM {table} WHERE {where} GROUP BY ALL ORDER BY ALL"
    return [
        ([StackFrame(name) for name in (row["phase"], *(row["path"] or "").split("."), row["name"]) if name], row["ns"])
        for row in database.rows(query)
        if row["ns"]
    ]
