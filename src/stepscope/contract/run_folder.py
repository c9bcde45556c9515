"""Reads what a run folder says of itself: its manifest, its version and how the job ended."""

import json
from pathlib import Path
from typing import Annotated, Any, NotRequired, TypedDict

from stepscope.contract import layout
from stepscope.contract.errors import StepscopeError


class Starter(TypedDict):
    """The launcher or the Ray driver that started the run."""

    host: Annotated[str, "The name of its host"]
    pid: Annotated[int, "Its process id"]
    start_ns: Annotated[int, "When it made the folder"]


class FlightOptions(TypedDict):
    """The options of the flight recorder."""

    megabytes: Annotated[float, "The size of each thread's buffer, and the most that one save takes"]
    saves: Annotated[int, "How many saved buffers each process keeps"]
    cache: Annotated[str, "The folder in which its native library is kept"]


class ManifestKeys(TypedDict):
    """What was run, and with which options.

    A profile made in Python has no `command`, `window`, `started_by` or `launcher_pid`.
    """

    format: Annotated[str, "Always `stepscope-run`"]
    format_version: Annotated[int, "The version of the folder's format"]
    stepscope: Annotated[str, "The version of stepscope that wrote it"]
    window: NotRequired[Annotated[dict[str, float | bool], "The options that concern windows", layout.WindowLimits]]
    segment_bytes: NotRequired[
        Annotated[int, "The size at which a file of the step log is full, which is an eighth of `--log-megabytes`"]
    ]
    flight_recorder: NotRequired[Annotated[FlightOptions, "It is there only if the flight recorder was asked for"]]
    started_by: NotRequired[Annotated[Starter, "It tells whether the run is [still going](#a-run-that-is-still-going)"]]
    launcher_pid: NotRequired[
        Annotated[
            int | None,
            "The launcher's process id, by which its child knows itself. It is null where `launchers/` lists several",
        ]
    ]
    world_size: NotRequired[Annotated[int, "The number of ranks, where their profiles share the folder"]]


class Ending(TypedDict):
    """How the job ended."""

    status: Annotated[int, "Its exit status, which is negative for a signal"]
    description: Annotated[str, "The same in words"]


def is_run_folder(folder: Path) -> bool:
    return (folder / layout.MANIFEST).is_file() and (folder / layout.PROCESSES).is_dir()


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / layout.MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise StepscopeError(f"{path}: the run's manifest is not valid JSON ({error})") from None
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if not isinstance(version, int) or manifest.get("format") != layout.FORMAT:
        raise StepscopeError(f"{path}: not the manifest of a stepscope run")
    if version > layout.FORMAT_VERSION:
        raise StepscopeError(
            f"{folder}: its format version is {version}, newer than the {layout.FORMAT_VERSION} that this "
            "stepscope reads; upgrade stepscope"
        )
    return dict(manifest)


def read_ending(folder: Path) -> dict[str, Any] | None:
    """How the program ended, unless it is still running or the launcher could not say."""
    try:
        ending = json.loads((folder / layout.ENDING).read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return ending if isinstance(ending, dict) and isinstance(ending.get("description"), str | None) else None


def is_under_way(folder: Path) -> bool:
    """Whether `stepscope run` has yet to close the folder."""
    return "launcher_pid" in read_manifest(folder) and read_ending(folder) is None


def read_interpreter(folder: Path, process: str) -> str | None:
    """The Python that a process ran in, from the first line of its log."""
    try:
        with (folder / layout.PROCESSES / process / layout.LOG).open("rb") as lines:
            return str(json.loads(lines.readline())["facts"][0]["executable"] or "") or None
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None


def read_facts(process: Path) -> dict[str, Any]:
    """What a process has said of itself at the start and at the end of its log, which must be whole."""
    segments = dict.fromkeys((layout.LOG, layout.log_file(layout.segments_in(process)[-1])))
    lines = (line for name in segments for line in (process / name).read_bytes().splitlines() if b'"facts":' in line)
    return {key: value for line in lines for facts in json.loads(line).get("facts", ()) for key, value in facts.items()}
