"""The host's time as one line of segments, each with the innermost event that was running.

The stepping thread hands backward to autograd's threads and waits for them, so they take their turn on the same line.
"""

from dataclasses import dataclass, field

import numpy as np

from stepscope.diagnose.replay.stretch import Stretch
from stepscope.ingest.derive.nesting import Tree
from stepscope.store.arrays import Array, column_of, distinct, pick
from stepscope.store.intervals import Intervals, containing
from stepscope.store.schema import PHASES

_BACKWARD = PHASES.index("backward")


@dataclass
class Segments(Intervals):
    """Each step ends with an empty segment for every phase, which stands for whatever was not recorded of it."""

    owner: Array = column_of(np.int32)
    phase: Array = column_of(np.int64)
    step: Array = column_of(np.int32)
    module: Array = column_of(np.int64)
    is_spare: Array = field(default_factory=lambda: np.empty(0, bool))

    def before(self, times: Array) -> Array:
        """How many segments have ended by each time."""
        return np.searchsorted(self.end, times, side="right")


def host_threads(stretch: Stretch) -> list[int]:
    """The stepping thread, then autograd's."""
    events = stretch.events
    in_autograd = stretch.named(events, lambda name: name.startswith("autograd::engine") or "Backward" in name)
    in_autograd &= events["is_operator"]
    marks = stretch.named(events, lambda name: name.startswith(("ProfilerStep#", "Optimizer.step#")))
    forward = events["phase"] != _BACKWARD
    for sign in (marks, events["is_operator"] & forward, forward, events["id"] >= 0):
        if sign.any():
            thread, step = events["thread"][sign], containing(stretch.steps, events["start"][sign])
            # Each of a server's calls can have a thread of its own.
            of_steps = (thread[step == each] for each in distinct(step[step >= 0]))
            mains = dict.fromkeys(int(np.bincount(each).argmax()) for each in (thread, *of_steps))
            launches_backward = events["is_runtime"] & ~forward if not events["is_operator"].any() else in_autograd
            return [*mains, *(set(events["thread"][launches_backward].tolist()) - set(mains))]
    return []


def cut_segments(stretch: Stretch, threads: list[int], extra_cuts: Array) -> Segments:
    events, steps, phases, calls = stretch.events, stretch.steps, stretch.phases, stretch.module_calls
    on_line = np.isin(events["thread"], threads)
    bounds = (events["start"][on_line], events["end"][on_line], phases["start"], calls.start, calls.end)
    cuts = distinct(np.concatenate([*bounds, steps.start, steps.end, extra_cuts]).clip(0, steps.end[-1]))
    spare = np.repeat(steps.end, len(PHASES))
    start, end = np.append(cuts[:-1], spare), np.append(cuts[1:], spare)
    phase = pick(phases["phase"], containing(Intervals(phases["start"], phases["end"]), start))
    phase[len(cuts) - 1 :] = np.tile(np.arange(len(PHASES)), len(steps))
    step = containing(steps, start)
    step[len(cuts) - 1 :] = np.repeat(np.arange(len(steps)), len(PHASES))

    owner, module = np.full(len(start), -1, np.int32), np.full(len(start), -1)
    running = stretch.tree.innermost()
    for thread in threads:
        its = running.at(np.full(len(start), thread), start)
        owner = np.where((its >= 0) & ~pick(stretch.in_work, owner, False), its, owner)
    called = Tree(calls).innermost()
    for thread in threads if calls else ():
        module = np.where(module < 0, pick(calls.code, called.at(np.full(len(start), thread), start)), module)
    module = np.where(pick(stretch.in_work, owner, False), pick(events["module"], owner), module)
    is_spare = start == end
    owner[is_spare] = module[is_spare] = -1
    return Segments(start, end, owner, phase, step, module, is_spare).take(np.lexsort((is_spare, end)))
