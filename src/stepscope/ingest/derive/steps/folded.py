"""Fits what remains of a long log together with the totals of what was folded."""

import numpy as np

from stepscope.contract.warnings import STEPS_FOLDED
from stepscope.ingest.derive.tables.columns import NamedTables
from stepscope.ingest.derive.timeline import StepIntervals
from stepscope.ingest.folded_log import FoldedLog, Stretch
from stepscope.ingest.recording import Recording, WatchRecording
from stepscope.store.arrays import Array
from stepscope.store.columns import Coded, Columns, from_rows
from stepscope.store.intervals import Intervals, covered
from stepscope.store.schema import STEP_KINDS

_TRAIN, _INFERENCE, _EVAL = map(STEP_KINDS.index, ("train", "inference", "eval"))
_NEVER_STEADY = dict.fromkeys(Stretch._fields[Stretch._fields.index("steady_steps") :], 0)


def steps_around_gaps(watch: WatchRecording, steps: StepIntervals) -> StepIntervals:
    """Drop the steps that lack some of their calls, widen the gaps over them, and number the others as in the run."""
    if not watch.gaps:
        return steps
    steps = steps.take(covered(watch.gaps, steps) == 0)
    part = np.searchsorted(watch.gaps.end, steps.start, side="right")
    # The steps beside a gap may be only a part of a cycle or an evaluation.
    is_inner = (np.diff(part, prepend=0) == 0) & (np.diff(part, append=len(watch.gaps)) == 0)
    steps, part = steps.take(is_inner), part[is_inner]
    for number in np.unique(part[part > 0]).tolist():
        rows = np.flatnonzero(part == number)
        first_ns, last_ns = steps.start[rows[[0, -1]]]
        for anchor in (watch.folded.next, *watch.folded.anchors) if watch.folded else ():
            if first_ns <= anchor.start_ns <= last_ns:
                row = rows[np.searchsorted(steps.start[rows], anchor.start_ns)]
                steps.number[rows[0] :] += anchor.step - steps.number[row]
                break
    after = np.searchsorted(steps.start, watch.gaps.end)
    start = np.append(watch.gaps.start[0], steps.end)[after]
    end = np.append(steps.start, watch.gaps.end[-1])[after]
    _, distinct = np.unique(start, return_index=True)
    watch.gaps = Intervals(start[distinct], end[distinct])
    return steps


def folded_tables(recording: Recording, steps: Columns) -> NamedTables:
    """Yield `steps` with its column `folded`, and the tables of the folded steps."""
    folded = recording.watch.folded if recording.watch else None
    start = np.asarray(steps["start_ns"])
    is_folded = (start >= folded.start_ns) & (start < folded.next.start_ns) if folded else np.zeros(len(start), bool)
    yield "steps", {**steps, "folded": is_folded}
    stretches, times = _as_in_the_whole_run(folded, steps) if folded else ([], [])
    yield "folded_steps", from_rows("folded_steps", [(STEP_KINDS[each.kind], *each[1:]) for each in stretches])
    yield "folded_times", from_rows("folded_times", [(STEP_KINDS[kind], *rest) for kind, *rest in times])
    if folded:
        in_all = sum(each.steps for each in stretches) + np.count_nonzero(~is_folded)
        message = (
            f"Step times, phases and stalls are of all {in_all:,} steps. Lines, findings and lists of steps rest on "
            f"{len(start):,} of them, from all over the run."
        )
        recording.warn(STEPS_FOLDED, 1, message)


def _as_in_the_whole_run(folded: FoldedLog, steps: Columns) -> tuple[list[Stretch], list[tuple[int, int, int]]]:
    """Apply what only the whole run shows: that it trains, and that a window changed its speed for good."""
    kinds = steps["kind"]
    assert isinstance(kinds, Coded)
    changed: Array = np.unique(kinds.codes[np.asarray(steps["after_change"])])
    trains = _TRAIN in kinds.codes or _TRAIN in folded.times

    def kind_of(kind: int) -> int:
        return _EVAL if trains and kind == _INFERENCE else kind

    stretches = [each._replace(kind=kind_of(each.kind)) for each in folded.stretches]
    times = [(kind_of(kind), *each) for kind, counts in folded.times.items() for each in counts.items()]
    return (
        [each._replace(**_NEVER_STEADY) if each.kind in changed else each for each in stretches],
        [each for each in times if each[0] not in changed],
    )
