"""Puts one frame of `stepscope top` together, and remembers how far it has read."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from stepscope.analyses.live.ranks import LiveRank, RankTail
from stepscope.analyses.live.recent import LiveStall, RecentLog, RecentSteps
from stepscope.contract import layout
from stepscope.contract.errors import StepscopeError
from stepscope.contract.results import Located, TableResult, table_of
from stepscope.contract.run_folder import is_run_folder, read_ending, read_manifest
from stepscope.launch.hangs.evidence import silences
from stepscope.launch.hangs.verdict import Hang, Hangs, read_hangs
from stepscope.launch.liveness import now_by_files

_BYTES_OF_ALL_RANKS, _FEW_RANKS = 4 << 20, 16  # A refresh reads no more than this of their logs.
_SILENT_NS = 15 * 10**9


class LiveFinding(Located):
    """A finding of a summary of the run so far."""

    kind: Annotated[str, "The [rule](rules.md) that found it"]
    title: Annotated[str, "The cause, in a few words"]
    saving_ns: Annotated[int, "The estimated saving in a mean step"]
    share: Annotated[float, "The saving as a share of all steps' time"]


class SummarySoFar(NamedTuple):
    findings: list[LiveFinding]
    stalls: list[LiveStall]
    end_ns: int


class TopResult(TableResult[LiveRank]):
    """A job at one moment, with a row for each rank."""

    run: Annotated[str, "The run folder"]
    state: Annotated[
        Literal["starting", "running", "silent", "ended"], "`silent` if nothing is written, as after a kill"
    ]
    ending: Annotated[str | None, "How the job ended"]
    hang: Annotated[Hang | None, "[The hang](hangs.md) that the job is in, or that it ended in"]
    pause: Annotated[Hang | None, "The long pause that it is in"]
    rank: Annotated[int | None, "The rank that the keys below are of"]
    recent: Annotated[RecentSteps | None, "Its latest steps"]
    machine: Annotated[dict[str, float], "The latest reading of [its machine](tables.md#machine)"]
    findings: Annotated[list[LiveFinding] | None, "The findings so far, or null if they are not ready"]
    stalls: Annotated[list[LiveStall], "The stalls so far, the latest last"]


class LiveRun:
    def __init__(self, run: Path) -> None:
        if not is_run_folder(run):
            raise StepscopeError(f"{run}: " + ("not a run folder" if run.exists() else "no such folder"))
        if read_manifest(run)["format_version"] < 2:
            raise StepscopeError(f"{run}: an earlier release recorded it, without what `top` reads; use `summary`")
        self.run = run
        self.ranks: list[int] = []
        self._tails: dict[str, RankTail] = {}
        self._recent: RecentLog | None = None
        self._hangs: tuple[object, Hangs] = None, {"hang": None, "pauses": [], "warnings": []}

    def frame(self, rank: int | None = None, so_far: SummarySoFar | None = None) -> TopResult:
        """Read what is new. The details are of `rank`, or else of the lowest."""
        tails, now, ending = self._refreshed_tails(), now_by_files(self.run), read_ending(self.run)
        self.ranks = sorted(tails)
        if rank is not None and tails and rank not in tails:
            raise StepscopeError(f"{self.run}: has no rank {rank}; its ranks are {self.ranks[0]} to {self.ranks[-1]}")
        leads = [lead for tail in tails.values() if (lead := tail.lead_ns) is not None]
        rows = [tails[each].row(each, now, min(leads) if len(leads) > 1 else None) for each in self.ranks]
        shown = min(tails, default=None) if rank is None or not tails else rank
        if shown is not None:
            if not self._recent or self._recent.folder != tails[shown].folder:
                self._recent = RecentLog(tails[shown].folder)
            self._recent.refresh()
        recent, hangs = self._recent, self._latest_silence()
        # A pause lasts until a step ends after its start.
        last_step_ns = max((tail.beat.last_step_ns for tail in tails.values() if tail.beat), default=0)
        pauses = (each for each in hangs["pauses"] if last_step_ns < each["began_ns"] + each["silent_ns"] / 2)
        is_silent = rows and min(row["unheard_ns"] for row in rows) > _SILENT_NS
        return {
            **table_of(LiveRank, rows, hangs["warnings"]),
            "run": str(self.run),
            "state": "ended" if ending else "silent" if is_silent else "running" if rows else "starting",
            "ending": ending.get("description") if ending else None,
            "hang": hangs["hang"],
            "pause": None if ending else next((each for each in pauses if each["state"] == "pause"), None),
            "rank": shown,
            "recent": recent.steps if recent else None,
            "machine": recent.counters if recent else {},
            "findings": so_far.findings if so_far else None,
            "stalls": _stalls(so_far, recent.stalls if recent else []),
        }

    def _refreshed_tails(self) -> dict[int, RankTail]:
        """Of a rank that was restarted, the latest process counts. Processes that name no rank are numbered."""
        names = sorted(os.listdir(self.run / layout.PROCESSES))
        for name in names:
            if name not in self._tails and not name.startswith("."):
                self._tails[name] = RankTail(
                    self.run / layout.PROCESSES / name, _BYTES_OF_ALL_RANKS // max(len(names), _FEW_RANKS)
                )
        for tail in self._tails.values():
            tail.refresh()
        beating = [(tail.beat, tail) for tail in self._tails.values() if tail.beat]
        named = {beat.rank: tail for beat, tail in sorted(beating, key=lambda each: each[1].written) if beat.rank >= 0}
        return named or dict(enumerate([tail for beat, tail in beating if beat.steps] or [tail for _, tail in beating]))

    def _latest_silence(self) -> Hangs:
        try:
            files = [
                (file, file.stat().st_mtime_ns) for each in silences(self.run)[-1:] for file in each.glob("*.json")
            ]
        except OSError:
            return self._hangs[1]
        if files != self._hangs[0]:
            self._hangs = files, read_hangs(self.run, only_latest=True)
        return self._hangs[1]


def _stalls(so_far: SummarySoFar | None, recent: Sequence[LiveStall]) -> list[LiveStall]:
    if so_far is None:
        return list(recent)
    return so_far.stalls + [each for each in recent if (each["start_ns"] or 0) + each["duration_ns"] > so_far.end_ns]
