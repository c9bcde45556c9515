"""A measured peak, and the files that keep such peaks."""

import contextlib
import os
import uuid
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from stepscope.peaks.hardware import Hardware
from stepscope.peaks.peak import PRECISIONS, Peak

_Rate = Annotated[float, msgspec.Meta(gt=0)]


class Measurement(msgspec.Struct, frozen=True, kw_only=True):
    kind: Literal["cpu", "gpu"]
    name: str | None = None
    threads: int | None = None
    memory_bytes: int | None = None
    multiprocessors: int | None = None
    torch_version: str
    flops: Annotated[dict[str, _Rate], msgspec.Meta(min_length=1)]
    bandwidth: _Rate | None = None
    disturbed: bool = False  # other processes were using the cores, so the figures are estimates

    @property
    def hardware(self) -> Hardware:
        return Hardware(self.kind, self.name, self.threads, self.memory_bytes, self.multiprocessors)

    @property
    def peak(self) -> Peak:
        flops = {precision: self.flops[precision] for precision in PRECISIONS if precision in self.flops}
        name = self.hardware.title + (", estimated while busy" if self.disturbed else "")
        return Peak(name, "measured", flops, self.bandwidth)


def read(path: Path) -> list[Measurement]:
    """A missing or damaged file holds nothing, and is replaced by the next measurement."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=list[Measurement])
    except (OSError, ValueError, msgspec.DecodeError):
        return []


def write(path: Path, measurements: list[Measurement]) -> None:
    """Moved into place, because others may be reading. A read-only or full disk costs only the keeping."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(measurements)) + b"\n")
        os.replace(draft, path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
