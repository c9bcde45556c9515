"""One `stepscope tune` from start to end: the recording, the search, and what is left in the run folder."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from stepscope.analyses.tuning import Ending, Tuning, no_tuning, write_tuning
from stepscope.contract import layout
from stepscope.contract.errors import StepscopeError
from stepscope.contract.trials import Survey
from stepscope.contract.warnings import SOURCE_CHANGED, TRIALS_CUT_SHORT, TRIALS_DISTURBED, WarningRow, warning
from stepscope.diagnose.findings import remedies_with_shares
from stepscope.ingest.building import store_tables
from stepscope.ingest.databases import open_source
from stepscope.launch.sharing import Lease
from stepscope.peaks.selection import peaks_of
from stepscope.tune import reporting
from stepscope.tune.candidates import contenders_for
from stepscope.tune.editing.patches import as_patch, read_patch
from stepscope.tune.editing.source import Sources
from stepscope.tune.measuring.bench import Bench
from stepscope.tune.measuring.entry import Entry
from stepscope.tune.measuring.heat import OutOfTime
from stepscope.tune.measuring.process import Launcher, TrialFailure, Version
from stepscope.tune.measuring.schedule import schedule_for
from stepscope.tune.recording import ProgramFailed, record
from stepscope.tune.remedies.catalogue import REMEDIES
from stepscope.tune.remedies.change import Program
from stepscope.tune.sandbox.sandboxes import Sandboxes
from stepscope.tune.search import Search

_CLOSING_SECONDS = 4  # for starting, and for the report
_CONTAINMENT = "Trials write to scratch space, with trackers offline. The program's own network calls still go out."


class Request(NamedTuple):
    command: Sequence[str]
    budget: float  # in seconds
    remedies: Sequence[str] | None = None  # None stands for all.
    patch: Path | None = None


def tune(request: Request, take_folder: Callable[[], Lease], on_status: Callable[[str], None]) -> tuple[Path, Tuning]:
    """Return the run folder and what it holds. The folder is taken only once nothing can refuse the request."""
    deadline, work = time.monotonic() + request.budget - _CLOSING_SECONDS, Path.cwd()
    if unknown := [name for name in request.remedies or () if name not in REMEDIES]:
        raise StepscopeError(f"there is no remedy {unknown[0]!r}; choose from {', '.join(REMEDIES)}")
    given = read_patch(request.patch, work) if request.patch else None
    with Sandboxes(work) as sandboxes:
        launcher, lease = Launcher(sandboxes, request.command), take_folder()
        lease.keep_fresh()
        try:
            on_status(_CONTAINMENT)
            on_status("recording")
            # A single patch leaves time for longer trials, which reach more of its lines.
            survey = record(launcher, lease.run, request.budget / (30 if given else 100), deadline)
        except BaseException:
            lease.leave(1, "stopped by stepscope tune before its trials")
            raise
        lease.leave(0, "exit status 0")
        bench = Bench(
            launcher, survey, schedule_for(survey, deadline - time.monotonic(), bool(given)), deadline, on_status
        )
        session = _Session(lease.run, bench, survey, Sources(_root(work, survey), request.command))
        return lease.run, session.measure(request, given)


class _Session:
    def __init__(self, run: Path, bench: Bench, survey: Survey, sources: Sources) -> None:
        self._run, self._bench, self._survey, self._sources = run, bench, survey, sources
        self._search = Search(bench, survey, [], on_heat=lambda: self._save("interrupt"))
        self._given: tuple[bytes, Entry] | None = None

    def measure(self, request: Request, given: tuple[bytes, dict[Path, bytes | None]] | None) -> Tuning:
        try:
            if given and request.patch:
                entry = Entry(
                    request.patch.name, Version(given[1]), may_compile=b"compile" in given[0], may_end_early=False
                )
                self._given = given[0], entry
                self._search.measure_given(entry)
            else:
                program = Program(self._survey, self._sources, self._findings())
                self._search.contenders += contenders_for(program, request.remedies or list(REMEDIES))
                self._search.run()
        except KeyboardInterrupt:
            return self._save("interrupt")
        except OutOfTime:
            return self._save("budget")
        except (TrialFailure, StepscopeError) as failure:
            error = ProgramFailed(failure) if isinstance(failure, TrialFailure) else failure
            if not self._bench.step_ns:
                raise error from None
            return self._save("failure", warning(TRIALS_CUT_SHORT, f"The search ended early, because {error}"))
        return self._save("budget" if self._search.ran_out_of_time else "done")

    def _findings(self) -> list[tuple[object, float]]:
        store_tables(self._run, None)
        database = open_source(self._run, None, None, None, None, None).whole
        return list(remedies_with_shares(database, peaks_of(self._run, database, None)))

    def _save(self, ended_by: Ending, *warnings: WarningRow) -> Tuning:
        """This is called after every heat, so that even a kill keeps what was measured."""
        bench, search, tuning = self._bench, self._search, no_tuning()
        evidence, tuning["warnings"] = bench.baseline.evidence, list(warnings)
        tuning["tuning"] = {
            "step_ns": round(bench.step_ns) if bench.step_ns else None,
            "peak_bytes": evidence.peak_bytes if evidence else None,
            "steps": bench.schedule.steps,
            "ended_by": ended_by,
            "folder": str(self._sources.root),
        }
        patches = search.patches()
        rows = [
            reporting.trial_row(bench, each, patches, search.reason_to_leave_out(each) or search.doubt_about(each))
            for each in search.contenders
        ]
        tuning["trials"] = reporting.in_order(rows)
        originals = self._sources.contents()
        for name, key in ((layout.FIX_PATCH, "patch"), (layout.PRECISION_PATCH, "precision_patch")):
            if patch := patches.get(name):
                contents = {path: content or b"" for path, content in patch.entry.version.files.items()}
                (self._run / name).write_bytes(text := as_patch(contents, originals, self._sources.root))
                changes = [each.change for each in patch.contenders]
                tuning[key] = reporting.patch_row(bench, patch.entry, name, changes, text)  # type: ignore[literal-required]
            else:
                (self._run / name).unlink(missing_ok=True)
        if self._given:
            text, entry = self._given
            (self._run / layout.GIVEN_PATCH).write_bytes(text)
            tuning["trials"] = [reporting.given_row(bench, entry, layout.GIVEN_PATCH)]
            tuning["patch"] = reporting.patch_row(bench, entry, layout.GIVEN_PATCH, [], text)
        if bench.busy_runs:
            message = "Timings that other processes disturbed were thrown away. The figures rest on the others."
            tuning["warnings"].append(warning(TRIALS_DISTURBED, message, bench.busy_runs))
        if changed := [
            path.name for path, content in originals.items() if not path.is_file() or path.read_bytes() != content
        ]:
            message = f"{changed[0]} was changed during the trials, so the comparison may be wrong."
            tuning["warnings"].append(warning(SOURCE_CHANGED, message))
        write_tuning(self._run, tuning)
        return tuning


def _root(work: Path, survey: Survey) -> Path:
    """Patches apply in the working directory, unless the program lies outside it, where git would refuse them."""
    files = [Path(site.file).resolve() for site in survey.loop]
    is_outside = files and not any(file.is_relative_to(work.resolve()) for file in files)
    return files[0].parent if is_outside and "site-packages" not in files[0].parts else work
