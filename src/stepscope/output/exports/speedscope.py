"""Flame graphs for speedscope.app: Python stacks, and time by phase, module and operator."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import msgspec

from stepscope.analyses.common.scope import COUNTED
from stepscope.store.arrays import Pool
from stepscope.store.database import Database, Row

Frame = tuple[str, str | None, int | None]  # name, file, line
Weighted = list[tuple[list[Frame], int]]


def write_speedscope(database: Database, file: BinaryIO, name: str) -> None:
    frames: Pool[Frame] = Pool()
    profiles = [
        {
            "type": "sampled",
            "name": title,
            "unit": "nanoseconds",
            "startValue": 0,
            "endValue": sum(weight for _, weight in stacks),
            "samples": [[frames[frame] for frame in stack] for stack, _ in stacks],
            "weights": [weight for _, weight in stacks],
        }
        for process in database.rows("SELECT process, rank FROM processes ORDER BY rank")
        for title, stacks in _profiles(database, process)
        if stacks
    ]
    shared = [{k: v for k, v in zip(("name", "file", "line"), f, strict=True) if v is not None} for f in frames]
    document = {"$schema": "https://www.speedscope.app/file-format-schema.json", "name": name, "exporter": "stepscope"}
    file.write(msgspec.json.encode({**document, "shared": {"frames": shared}, "profiles": profiles}))


def _profiles(database: Database, process: Row) -> Iterator[tuple[str, Weighted]]:
    own, rank = f"process = {process['process']}", f"Rank {process['rank']}"
    stacks = {row["stack"]: row for row in database.rows(f"FROM stacks WHERE {own}")}
    for title, where in (
        ("Python, in steps", "worker IS NULL AND step IS NOT NULL"),
        ("Python, outside steps", "worker IS NULL AND step IS NULL"),
        ("DataLoader workers", "worker IS NOT NULL"),
    ):
        yield f"{rank}: {title}", _python(database, stacks, f"{own} AND {COUNTED} AND {where}")
    operators = _work(database, "events", "self_ns", f"{own} AND kind != 'annotation'")
    yield f"{rank}: operators", operators
    if not operators:  # speedscope refuses a file without profiles
        yield f"{rank}: annotations", _work(database, "events", "self_ns", own)
    yield f"{rank}: device work", _work(database, "device_events", "duration_ns", own)


def _python(database: Database, stacks: dict[int, Row], where: str) -> Weighted:
    def frames(stack: Any) -> list[Frame]:
        found = []
        while stack is not None:
            row = stacks[stack]
            found.append((row["function"], row["file"], row["line"]))
            stack = row["parent"]
        return found[::-1]

    query = f"SELECT stack, sum(weight_ns) AS weight FROM samples WHERE {where} GROUP BY stack ORDER BY stack"
    return [(frames(row["stack"]), row["weight"]) for row in database.rows(query)]


def _work(database: Database, table: str, weight: str, where: str) -> Weighted:
    query = f"SELECT phase, path, name, sum({weight}) AS weight FROM {table} WHERE {where} GROUP BY ALL ORDER BY ALL"
    return [
        ([(name, None, None) for name in (row["phase"], *(row["path"] or "").split("."), row["name"]) if name], total)
        for row in database.rows(query)
        if (total := row["weight"])
    ]
