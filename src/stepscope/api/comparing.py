"""`diff`, and the ways to name a side's runs."""

import os
from collections.abc import Iterable
from pathlib import Path

from stepscope.analyses.diff import comparison
from stepscope.analyses.diff.comparison import parse_threshold
from stepscope.api.loading import Profile, load
from stepscope.api.reporting import diff_page
from stepscope.api.result import Result
from stepscope.contract.errors import StepscopeError
from stepscope.contract.run_folder import is_run_folder
from stepscope.ingest.building import OnProgress
from stepscope.output.files import atomic_output

_PRINTED_ROWS = 5

Source = str | os.PathLike[str] | Profile
Sources = Source | Iterable[Source]


def diff(
    before: Sources,
    after: Sources,
    *,
    fail_above: str | float | None = None,
    limit: int | None = None,
    rank: int | None = None,
    report: str | os.PathLike[str] | None = None,
    share: bool = False,
    on_progress: OnProgress | None = None,
) -> Result:
    """Compare step time. Each side is a source, a loaded profile, a folder of runs, or a list of those.

    `fail_above` is a threshold such as "5%" or 0.05. A failed gate raises nothing: read the result's `gate`.
    `report` names a file for a before-and-after page, and `share` leaves folders out of it.
    """
    threshold = None if fail_above is None else parse_threshold(fail_above)
    if limit is not None and limit < 0:
        raise StepscopeError(f"the limit must be 0 or more, not {limit}")
    if share and report is None:
        raise StepscopeError("sharing applies to the page; name a file for it with --report")
    sides = [_runs(name, side, on_progress) for name, side in (("before", before), ("after", after))]
    old, new = ([comparison.NamedRun(str(run.source), run._database(rank)) for run in side] for side in sides)
    whole = Result("diff", comparison.diff(old, new, threshold))
    if report is not None:
        with atomic_output(report, [run.source for side in sides for run in side]) as draft:
            draft.write_bytes(diff_page(whole, (old, new), [side[0].summary(rank=rank) for side in sides], share))
    return Result(
        "diff",
        comparison.limit_rows(whole, limit),
        comparison.limit_rows(whole, _PRINTED_ROWS) if limit is None else None,
    )


def _runs(name: str, side: Sources, on_progress: OnProgress | None) -> list[Profile]:
    runs: dict[Path, Profile] = {}
    for given in side if isinstance(side, Iterable) and not isinstance(side, str) else [side]:
        for source in _expanded(given):
            run = source if isinstance(source, Profile) else load(source, on_progress=on_progress)
            if (place := run.source.resolve()) in runs:
                raise StepscopeError(f"{run.source}: named twice among the runs {name}, which would hide their noise")
            runs[place] = run
    if not runs:
        raise StepscopeError(f"no runs were named for the side `{name}`")
    return list(runs.values())


def _expanded(source: Source) -> list[Source]:
    """A folder stands for the run folders in it, or for its subfolders if it has nothing else. Files are ranks."""
    if not isinstance(source, str | os.PathLike | Profile):
        raise StepscopeError(f"a source is a path or what stepscope.load returns, not {type(source).__name__}")
    if isinstance(source, Profile) or not os.fspath(source):
        return [source]
    folder = Path(source).expanduser()
    try:
        if not folder.is_dir() or is_run_folder(folder):
            return [source]
        entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
        runs = entries if all(entry.is_dir() for entry in entries) else list(filter(is_run_folder, entries))
    except OSError as error:
        raise StepscopeError(f"{error.filename or folder}: {error.strerror or error}") from None
    return [*runs] or [source]
