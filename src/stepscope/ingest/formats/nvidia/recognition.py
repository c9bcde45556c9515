"""Tells databases and Nsight reports from other files."""

from pathlib import Path

from stepscope.ingest.files import head_of
from stepscope.ingest.formats.nvidia.database import MAGIC

REPORT_SUFFIXES = (".nsys-rep", ".qdrep")
DATABASE_SUFFIXES = (".sqlite", ".nvvp", ".nvprof")

_REPORT_MAGIC = b"NVIDIA Tegra Profiler Report"


def is_database(path: Path) -> bool:
    return head_of(path).startswith(MAGIC)


def is_report(path: Path) -> bool:
    head = head_of(path)
    if head.startswith(_REPORT_MAGIC):
        return True
    # The format is not published, so its first bytes may change.
    return path.suffix.lower() in REPORT_SUFFIXES and not head.lstrip().startswith((MAGIC, b"{", b"["))


def journals(path: Path) -> list[Path]:
    """A database that was not closed has its last changes in one of these."""
    beside = (Path(f"{path.resolve()}-{ending}") for ending in ("wal", "journal"))
    return [file for file in beside if len(file.name) < 256 and file.is_file() and file.stat().st_size]
