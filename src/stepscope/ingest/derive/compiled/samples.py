"""Gives the stack samples that fell inside a compiled graph the lines that the graph was made from.

All of them show the one line at which Dynamo calls the graph. They are dealt out among its source lines in proportion
to those lines' time in the window, so that every figure by line works as it does in eager mode.
"""

from collections import defaultdict
from dataclasses import replace
from functools import cache

import numpy as np

from stepscope.ingest.derive.attribution.host_events import HostEvents
from stepscope.ingest.derive.compiled.attribution import Part
from stepscope.ingest.recording import Samples

_CALLS_A_GRAPH = "torch/_inductor/output_code.py"


def with_source_lines(host: HostEvents, parts: list[Part], samples: Samples) -> Samples:
    recording, events = host.recording, host.recording.events
    by_caller: defaultdict[int, defaultdict[int, float]] = defaultdict(lambda: defaultdict(float))
    for part in parts:
        if host.backward.node[part.event] < 0:
            by_caller[part.called_at][part.site] += part.share * (events.end[part.event] - events.start[part.event] + 1)
    if not (by_caller and samples):
        return samples
    stacks, sites = list(recording.stacks), list(recording.sites)
    entry: list[int] = []  # for each stack, the one at which it enters a graph
    users: list[int] = []  # and its innermost site of the user's
    for stack, (caller, site) in enumerate(stacks):
        enters = (sites[site].file or "").endswith(_CALLS_A_GRAPH)
        entry.append(-1 if sites[site].user else stack if enters else entry[caller] if caller >= 0 else -1)
        users.append(site if sites[site].user else users[caller] if caller >= 0 else -1)

    @cache
    def with_line(stack: int, line: int) -> int:
        caller, site = stacks[stack]
        return recording.stacks[
            recording.stacks[caller, line] if entry[stack] == stack else with_line(caller, line), site
        ]

    # The sampler and the tracer agree on a line, but not always on the name of its function.
    lines = {sites[caller][:2]: times for caller, times in by_caller.items() if caller >= 0}
    inside = np.flatnonzero((np.array(entry)[samples.stack] >= 0) & (samples.worker < 0))
    callers, relined = np.array(users)[samples.stack[inside]], samples.stack.copy()
    for caller in np.unique(callers).tolist():
        if caller >= 0 and (times := lines.get(sites[caller][:2])):
            rows, sources = inside[callers == caller], list(times)
            bounds = np.cumsum(list(times.values())) / sum(times.values())
            # Multiples of the golden ratio cover the interval evenly, over any run of samples.
            chosen = np.searchsorted(bounds, (np.arange(len(rows)) + 0.5) * 0.6180339887 % 1).clip(max=len(sources) - 1)
            pairs, which = np.unique(samples.stack[rows] << 32 | chosen, return_inverse=True)
            relined[rows] = np.array([with_line(pair >> 32, sources[pair & 0xFFFF_FFFF]) for pair in pairs.tolist()])[
                which
            ]
    return replace(samples, stack=relined)
