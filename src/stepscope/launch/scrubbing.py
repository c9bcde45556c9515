"""Takes secrets out of the labels and messages in the files that a process has recorded.

The job redacts what passes through its hands. This finds the rest, such as a label that C++ code gave to torch.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from stepscope.contract.redaction import SIGNS, redact_text

_CHUNK_BYTES = 1 << 20
_SIGNS = [re.compile(sign.encode()) for sign in SIGNS]


def scrub(process: Path) -> None:
    """Blank secrets in place and at the same length, which needs no disk space and loses nothing being appended."""
    for path in (*process.glob("*.json"), *process.glob("*.jsonl"), *process.glob("*.bin")):
        with contextlib.suppress(OSError), path.open("r+b") as file:
            before, start, has_changed = os.fstat(file.fileno()), 0, False
            is_ring = path.suffix == ".bin"  # only its first line is text
            while not (is_ring and start) and (chunk := file.read(0 if is_ring else _CHUNK_BYTES) + file.readline()):
                for at, line in _lines_with_signs(chunk):
                    if (scrubbed := _scrubbed(line)) != line:
                        os.pwrite(file.fileno(), scrubbed, start + at)
                        has_changed = True
                start += len(chunk)
            if has_changed:  # a log's time says whether its process is still running
                os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def _lines_with_signs(chunk: bytes) -> Iterator[tuple[int, bytes]]:
    lowered, lines = chunk.lower(), set()
    for sign in _SIGNS:
        end = 0
        while found := sign.search(lowered, end):
            end = lowered.find(b"\n", found.start()) + 1 or len(chunk)
            lines.add((lowered.rfind(b"\n", 0, found.start()) + 1, end))
    return ((start, chunk[start:end]) for start, end in lines)


def _scrubbed(line: bytes) -> bytes:
    def dots(secret: str) -> str:
        return "." * len(secret.encode(errors="surrogateescape"))

    return redact_text(line.decode(errors="surrogateescape"), dots).encode(errors="surrogateescape")
