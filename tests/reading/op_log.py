"""Reads an op log: `# op log`, and then a line of start, end and name for each operator, in nanoseconds."""

import re
from pathlib import Path

from stepscope.contract.errors import StepscopeError
from stepscope.ingest.files import Content, Progress
from stepscope.ingest.recording import EventKind, Events, Process, Recording


def is_op_log(path: Path) -> bool:
    with Content(path) as content:
        return content.read(8).startswith(b"# op log")


def read_op_log(path: Path, progress: Progress | None) -> Recording:
    with Content(path, progress) as content:
        lines = content.read_all().decode(errors="replace").splitlines()
    recording, starts, ends, names = Recording(Process(path.name, tool="oplog")), [], [], []
    for number, line in enumerate(lines[1:], 2):
        if not (row := re.fullmatch(r"(\d{1,18}) (\d{1,18}) (.+)", line)) or int(row[1]) > int(row[2]):
            raise StepscopeError(f"{path}: line {number} is not a start, a later end and a name")
        starts.append(int(row[1]))
        ends.append(int(row[2]))
        names.append(recording.names[row[3]])
    recording.events = Events.of(starts, ends, thread=recording.threads["0", "0"], code=names, kind=EventKind.OPERATOR)
    return recording
