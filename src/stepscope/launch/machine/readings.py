"""The file of one launcher's readings of its machine: a line of JSON for each. It is coarsened as it grows."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import msgspec

from stepscope.contract import layout
from stepscope.launch.log_tails import decoded, whole_lines

MOST_BYTES = 4 << 20

Values = dict[str, Annotated[float, msgspec.Meta(ge=0, lt=1e18)]]  # by the names in `contract/counters.py`
_Time = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]


class Reading(msgspec.Struct, omit_defaults=True):
    """Each line is one reading of the machine. Whenever the file passes 4 MiB, neighbouring lines are averaged."""

    start_ns: Annotated[_Time, "The start of the period that it covers"]
    end_ns: Annotated[_Time, "The end of that period"]
    host: Annotated[Values, "The host's counters, named as in the table `machine`"]
    gpus: Annotated[dict[str, Values], "The counters of each GPU, by its UUID"] = {}

    def seen_by(self, gpu_uuid: str | None) -> Values:
        """Return the host's counters, with those of the GPU that a process uses."""
        return self.host | self.gpus.get(gpu_uuid or "", {})


def readings_file(run: Path, launcher: str) -> Path:
    return run / layout.MACHINES / f"{Path(launcher).name}.jsonl"


def read_readings(file: Path, most_bytes: int = 2 * MOST_BYTES) -> list[Reading]:
    """Read the sound lines among the last so many bytes."""
    with contextlib.suppress(OSError, ValueError), file.open("rb") as opened:
        _, text = whole_lines(opened.fileno(), 0, os.fstat(opened.fileno()).st_size, most_bytes)
        return [each for each in decoded(text.splitlines(), Reading) if each.start_ns < each.end_ns]
    return []


def append(file: Path, reading: Reading, most_bytes: int = MOST_BYTES) -> None:
    with file.open("ab") as opened:
        opened.write(msgspec.json.encode(reading) + b"\n")
        is_full = opened.tell() > most_bytes
    if is_full:
        draft = file.with_name(f".{file.name}")
        draft.write_bytes(msgspec.json.Encoder().encode_lines(_halved(read_readings(file))))
        draft.replace(file)


def _halved(readings: Sequence[Reading]) -> list[Reading]:
    """Average the readings over equal stretches of time, so that at most half as many are left."""
    first, width = readings[0].start_ns, 10**9
    while (readings[-1].start_ns - first) // width > len(readings) // 2:
        width *= 2
    groups = defaultdict(list)
    for each in readings:
        groups[(each.start_ns - first) // width].append(each)
    return [
        Reading(
            group[0].start_ns,
            group[-1].end_ns,
            _mean((each, each.host) for each in group),
            {uuid: _mean((each, each.gpus.get(uuid, {})) for each in group) for uuid in group[-1].gpus},
        )
        for group in groups.values()
    ]


def _mean(parts: Iterable[tuple[Reading, Values]]) -> Values:
    sums: dict[str, list[float]] = defaultdict(lambda: [0, 0])
    for reading, values in parts:
        for name, value in values.items():
            sums[name][0] += value * (reading.end_ns - reading.start_ns)
            sums[name][1] += reading.end_ns - reading.start_ns
    return {name: round(total / length, 4) for name, (total, length) in sums.items()}
