"""Creates a run folder, and closes it once the job has ended."""

import contextlib
import gzip
import json
import os
import re
import shutil
import subprocess
import time
from itertools import count
from pathlib import Path
from typing import Any

from stepscope.contract import __version__, layout
from stepscope.contract.errors import StepscopeError
from stepscope.contract.redaction import redact_command
from stepscope.contract.run_folder import Ending, ManifestKeys, is_run_folder, read_manifest
from stepscope.launch import liveness
from stepscope.launch.scrubbing import scrub

PARENT_VARIABLE = "STEPSCOPE_RUNS"


def default_parent() -> Path:
    return Path(os.environ.get(PARENT_VARIABLE) or "stepscope-runs")


def create(requested: Path | None, name: str, *, force: bool, manifest: dict[str, Any], spared: str = "") -> Path:
    """Make a run folder and write its manifest. A requested folder that holds only `spared` counts as empty."""
    try:
        force_flag = "--force" if "launcher_pid" in manifest else "force=True"
        folder = _fresh(name) if requested is None else _emptied(requested, force, force_flag, spared)
        (folder / layout.PROCESSES).mkdir()  # of two launchers that were given one folder, one fails here
        if "launcher_pid" in manifest:
            (folder / layout.TRIGGERS).mkdir()  # ahead of need, since NFS remembers that a name was missing
        _write_manifest(folder, manifest)
    except OSError as error:
        raise StepscopeError(
            f"cannot create the run folder {requested or default_parent()}: {error.strerror}"
        ) from None
    return folder


def join(folder: Path, rank: int, world_size: int, *, force: bool, manifest: dict[str, Any]) -> Path:
    """Add a rank to a shared folder. Each rank leaves a file of its number, by which a second run is noticed."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if _holds_other_files(folder):
            raise StepscopeError(f"{folder} already exists and holds other files; name a new or empty one")
        if writer := _in_the_way_of(folder, rank, world_size):
            raise liveness.in_use_error(folder, writer)
        if not force and not is_free_for(folder, rank, world_size):
            held = f"rank {rank}" if (folder / layout.RANKS / str(rank)).exists() else "another job"
            raise StepscopeError(f"{folder} already holds a run of {held}; name another, or pass force=True")
        for name in (layout.PROCESSES, layout.RANKS):
            (folder / name).mkdir(exist_ok=True)
        for claim in (folder / layout.RANKS).iterdir():
            is_surplus = rank == 0 and claim.name.isdecimal() and int(claim.name) >= world_size
            if claim.name == str(rank) or is_surplus:
                _forget_rank(folder, claim)
        (folder / layout.RANKS / str(rank)).write_text(layout.process_name(os.getpid()))
        _write_manifest(folder, manifest | {"world_size": world_size})
    except OSError as error:
        raise StepscopeError(f"cannot create the run folder {folder}: {error.strerror}") from None
    return folder


def _in_the_way_of(folder: Path, rank: int, world_size: int) -> liveness.FolderWriter | None:
    """Find a live writer that keeps this rank out. The other ranks of a job of this size may be its own peers."""
    # The manifest is read twice, because a peer may have joined meanwhile, and it writes the manifest before its log.
    if _is_of_another_job(folder, world_size):
        writer = liveness.find_writer(folder)
        if writer and _is_of_another_job(folder, world_size):
            return writer
    try:
        return liveness.active_process(folder, Path((folder / layout.RANKS / str(rank)).read_text()).name)
    except FileNotFoundError:
        return None


def _is_of_another_job(folder: Path, world_size: int) -> bool:
    try:
        return is_run_folder(folder) and read_manifest(folder).get("world_size") != world_size
    except StepscopeError:
        return True


def is_free_for(folder: Path, rank: int, world_size: int) -> bool:
    """Say whether a rank may join a folder. All ranks of a job get the same answer, whichever have joined already."""
    if not folder.exists():
        return True
    if not folder.is_dir() or world_size == 1:
        return folder.is_dir() and not any(folder.iterdir())
    is_claimed = (folder / layout.RANKS / str(rank)).exists()
    return not (is_claimed or _is_of_another_job(folder, world_size) or _holds_other_files(folder))


def _holds_other_files(folder: Path) -> bool:
    own = {layout.MANIFEST, layout.PEAKS, layout.PROCESSES, layout.RANKS, layout.REPORT}
    return any(entry.name not in own for entry in folder.iterdir())


def _forget_rank(folder: Path, claim: Path) -> None:
    if earlier := Path(claim.read_text()).name:
        shutil.rmtree(folder / layout.PROCESSES / earlier, ignore_errors=True)
    for file in (claim, folder / layout.PEAKS, folder / layout.REPORT):
        file.unlink(missing_ok=True)


def _write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    header: ManifestKeys = {"format": layout.FORMAT, "format_version": layout.FORMAT_VERSION, "stepscope": __version__}
    if "command" in manifest:
        manifest = manifest | {"command": redact_command(manifest["command"]), "started_by": liveness.starter()}
    # The file is moved into place, because other ranks may be writing it too.
    draft = folder / layout.PROCESSES / f".{layout.process_name(os.getpid())}"
    draft.write_text(json.dumps({**header, **manifest}, indent=2) + "\n")
    draft.replace(folder / layout.MANIFEST)


def safe_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name)


def _fresh(name: str) -> Path:
    stem = safe_name(name)[:60] + time.strftime("-%Y%m%d-%H%M%S")
    default_parent().mkdir(parents=True, exist_ok=True)
    for attempt in count(1):
        folder = default_parent() / (stem if attempt == 1 else f"{stem}-{attempt}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def _emptied(folder: Path, force: bool, force_flag: str, spared: str) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    if all(entry.name == spared for entry in folder.iterdir()):
        return folder
    if not is_run_folder(folder):
        raise StepscopeError(f"{folder} already exists and is not a run folder; name a new or empty one")
    if writer := liveness.find_writer(folder):
        raise liveness.in_use_error(folder, writer)
    if not force:
        raise StepscopeError(f"{folder} already exists and holds a run; name another, or replace it with {force_flag}")
    of_launchers = (layout.HANGS, layout.MACHINES)
    for name in (layout.PROCESSES, layout.TABLES, layout.RANKS, layout.LAUNCHERS, layout.TRIGGERS, *of_launchers):
        shutil.rmtree(folder / name, ignore_errors=True)
    of_tuning = (layout.TUNING, layout.FIX_PATCH, layout.PRECISION_PATCH, layout.GIVEN_PATCH)
    for name in (layout.ENDING, layout.PEAKS, layout.REPORT, *of_tuning):
        (folder / name).unlink(missing_ok=True)
    return folder


def git_commit(place: Path) -> str | None:
    try:
        found = subprocess.run(["git", "rev-parse", "--verify", "HEAD"], cwd=place, capture_output=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return found.stdout.decode().strip() if found.returncode == 0 else None


def close(folder: Path, status: int, description: str) -> None:
    """Note how the job ended, scrub its files and compress its windows. A full disk costs no record."""
    with contextlib.suppress(OSError):
        (folder / layout.ENDING).write_text(json.dumps(Ending(status=status, description=description)) + "\n")
    with contextlib.suppress(OSError):  # unless it was used
        (folder / layout.TRIGGERS).rmdir()
    for process in folder.glob(f"{layout.PROCESSES}/*"):
        scrub(process)
    for trace in folder.glob(f"{layout.PROCESSES}/*/*.trace.json"):
        packed = trace.with_suffix(".json.gz")
        try:
            with trace.open("rb") as plain, gzip.open(packed, "wb", compresslevel=3) as compressed:
                shutil.copyfileobj(plain, compressed)
        except OSError:
            packed.unlink(missing_ok=True)
        else:
            trace.unlink()
