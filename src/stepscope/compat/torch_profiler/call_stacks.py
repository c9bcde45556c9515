"""Each event's Python stack, from the frames in a trace."""

import re

import numpy as np

from stepscope.ingest.derive.attribution.autograd import BackwardLinks
from stepscope.ingest.derive.attribution.stacks import stack_track
from stepscope.ingest.derive.nesting import sort_outermost_first
from stepscope.ingest.formats.kineto.python_names import MODULE_PREFIX
from stepscope.ingest.recording import Recording, Site, Spans, joined
from stepscope.store.arrays import Array, pick

# Our own frames, and those that torch leaves out too.
_HIDDEN = re.compile(r"(?:^|/)stepscope/(?:api|capture|compat)/|autograd/__init__.*: (?:_make_grads|backward)$")


class CallStacks:
    def __init__(self, recording: Recording) -> None:
        self._texts = [_text(site) for site in recording.sites]
        self._links = list(recording.stacks)

    def frames(self, stack: int) -> list[str]:
        """Innermost first."""
        frames = []
        while stack >= 0:
            stack, site = self._links[stack]
            if text := self._texts[site]:
                frames.append(text)
        return frames


def stack_of_each_event(recording: Recording, backward: BackwardLinks) -> Array:
    """Backward work has the stack of the forward operator that caused it."""
    calls, events = recording.module_calls, recording.events
    sites = [recording.sites[Site(None, None, MODULE_PREFIX + each.model, False)] for each in recording.modules]
    modules = Spans(calls.start, calls.end, calls.thread, np.array(sites, np.int32)[calls.code])
    recording.frames = joined(recording.frames, modules)
    sort_outermost_first(recording.frames)
    stack = stack_track(recording).at(events.thread, events.start)
    return np.where(backward.forward >= 0, pick(stack, backward.forward), stack)


def _text(site: Site) -> str | None:
    text = str(site.function) if site.file is None else f"{site.file}({site.line}): {site.function}"
    return None if _HIDDEN.search(text) else text
