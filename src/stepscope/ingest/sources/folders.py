"""Chooses the files of a folder to read, and says why any other that may hold a capture is not."""

import os
import re
from itertools import islice
from pathlib import Path

from stepscope.ingest.files import unpacked_name
from stepscope.ingest.formats.memory_snapshot import SNAPSHOT_SUFFIXES
from stepscope.ingest.formats.nvidia.captures import REPORT_SUFFIXES
from stepscope.ingest.formats.registry import has_capture_suffix, is_capture, is_companion
from stepscope.ingest.sources.archives import ARCHIVE_SUFFIXES
from stepscope.store.memo import depends_on

_FOLDERS_SEARCHED = 20  # within each subfolder, which may be a data set
_FILES_SEARCHED = 1000


def entries_of(folder: Path) -> list[Path]:
    """List a folder, without hidden entries and the folder that macOS adds to a zip."""
    entries = (entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))
    return sorted(entries, key=_by_numbers)


def choose(entries: list[Path]) -> tuple[list[Path], dict[Path, str]]:
    """Return the files to read, and the others that may hold captures, each with the reason for leaving it out.

    Only the first kind of file that the folder has is read. A snapshot beside a trace would be taken for one more rank,
    and an archive is more likely a copy, a checkpoint or a data set.
    """
    captures: list[Path] = []
    companions: list[Path] = []
    snapshots: list[Path] = []
    archives: list[Path] = []
    left_out = {}
    depends_on(*entries)
    for entry in entries:
        suffix = Path(unpacked_name(entry.name)).suffix.lower()
        if os.path.isdir(entry):
            if _may_hold_captures(entry):
                left_out[entry] = "folders inside the source are not read; name it alone to read it"
        elif not os.path.isfile(entry):
            if has_capture_suffix(entry.name):
                left_out[entry] = "it is a broken link, or not a regular file"
        elif suffix in SNAPSHOT_SUFFIXES:
            snapshots.append(entry)
        elif not has_capture_suffix(entry.name) and {suffix, entry.suffix.lower()} & {*ARCHIVE_SUFFIXES}:
            archives.append(entry)
        elif is_capture(entry):
            (companions if is_companion(entry) else captures).append(entry)
    chosen, *others = [kind for kind in (captures, companions, snapshots, archives) if kind] or [[]]
    reason = "beside captures of another kind it would be taken for more ranks; name it alone to read it"
    return _without_exported_reports(chosen), left_out | {file: reason for kind in others for file in kind}


def _may_hold_captures(folder: Path) -> bool:
    for parent, folders, names in islice(os.walk(folder), _FOLDERS_SEARCHED):
        if any(map(has_capture_suffix, names[:_FILES_SEARCHED])):
            return True
        depends_on(*(os.path.join(parent, each) for each in folders[:_FOLDERS_SEARCHED]))
    return False


def _without_exported_reports(files: list[Path]) -> list[Path]:
    """`nsys profile --stats=true` leaves a report and its database side by side, and they are one capture."""
    names = {unpacked_name(file.name) for file in files}
    return [file for file in files if file.suffix.lower() not in REPORT_SUFFIXES or f"{file.stem}.sqlite" not in names]


def _by_numbers(file: Path) -> list[str]:
    """Files that name no rank are numbered in this order, in which `rank2` comes before `rank10`."""
    return [part.zfill(32) if part.isdecimal() else part for part in re.split(r"(\d+)", file.name)]
