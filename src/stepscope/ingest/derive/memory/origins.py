"""Finds where in the program each allocation or free happened, and guesses from that what its block is for."""

from dataclasses import dataclass

import numpy as np

from stepscope.contract.layout import Category
from stepscope.ingest.derive.attribution.host_events import AttributedEvents
from stepscope.ingest.derive.attribution.modules_and_lines import allocating_events
from stepscope.ingest.derive.filters import name_starts_with
from stepscope.ingest.derive.nesting import Tree
from stepscope.ingest.derive.timeline import BACKWARD, FORWARD, INPUT, OPTIMIZER, OTHER, StepTimeline
from stepscope.ingest.recording import TracedAllocations
from stepscope.store.arrays import Array, column_of, pick
from stepscope.store.intervals import containing

NEVER = np.iinfo(np.int64).max  # the end of a block that was not freed


@dataclass
class Origins(TracedAllocations):
    """Allocations and frees in order of time. `end` is when the phase ended, and `operator_end` the operator."""

    module: Array = column_of(np.int32)
    operator: Array = column_of(np.int32)
    operator_end: Array = column_of(np.int64)


def origins_of(host: AttributedEvents, timeline: StepTimeline) -> Origins:
    changes = host.recording.allocations
    if isinstance(changes, TracedAllocations):
        found = Origins.of(**vars(changes) | {"end": _next_phase_in_history(changes)})
    else:
        found = _from_events(host, timeline)
    found.reorder(np.argsort(found.start, kind="stable"))
    return found


def categories(made: Origins, freed_ns: Array, freed_phase: Array, state_is_known: bool) -> Array:
    """Guess each block's category from the phase that made it, and whether it outlived that phase."""
    lasts = (freed_ns > made.end) | ((freed_phase >= 0) & (freed_phase != made.phase))
    rules = {
        Category.TEMPORARY: freed_ns <= made.operator_end,
        Category.ACTIVATIONS: made.phase == FORWARD,
        Category.GRADIENTS: (made.phase == BACKWARD) & lasts,
        Category.OPTIMIZER: (made.phase == OPTIMIZER) & lasts & (not state_is_known),
        Category.INPUTS: (made.phase == INPUT) & lasts,
        Category.UNKNOWN: freed_ns == NEVER,
    }
    guessed = np.select(list(rules.values()), list(rules), Category.TEMPORARY)
    return np.where((made.category >= 0) & ~rules[Category.TEMPORARY], made.category, guessed).astype(np.int8)


def earlier_categories(freed: Origins) -> Array:
    """Guess the categories of blocks from before the history by what freed them.

    What an optimizer frees is state that it has replaced.
    """
    is_state = (freed.phase == OPTIMIZER) & (freed.category < 0)
    return np.select(
        [freed.category == Category.GRADIENTS, is_state], [Category.GRADIENTS, Category.OPTIMIZER], Category.UNKNOWN
    )


def _next_phase_in_history(changes: TracedAllocations) -> Array:
    """Return for each change the time of the next allocation in another phase."""
    made = np.flatnonzero(changes.bytes > 0)
    turns = made[1:][np.diff(changes.phase[made]) != 0]
    return np.append(changes.start[turns], NEVER - 1).take(np.searchsorted(turns, np.arange(len(changes)), "right"))


def _from_events(host: AttributedEvents, timeline: StepTimeline) -> Origins:
    recording, tree, attribution = host.recording, host.tree, host.attribution
    events, event = recording.events, allocating_events(recording, tree)
    changes = recording.allocations
    outermost = pick(tree.nearest(tree.outermost(name_starts_with(recording, "aten::"))), event)
    in_node = pick(host.backward.node, event) >= 0

    # Compiled code allocates outside any operator, where the line and module of a range's start may be long past.
    module, site = pick(attribution.module, event), pick(attribution.site, event)
    for found, spans in ((module, recording.module_calls), (site, recording.lines)):
        if spans:
            running = pick(spans.code, Tree(spans).innermost().at(changes.thread, changes.start))
            np.copyto(found, running, where=(outermost < 0) & ~in_node & (running >= 0))

    stretch = containing(timeline.stretches, changes.start)
    timed_phase = pick(timeline.phase, stretch, OTHER)
    # A call that raised, as when memory ran out, is in no phase.
    phase = np.select([in_node, (timed_phase >= OTHER) & (module >= 0)], [BACKWARD, FORWARD], timed_phase)
    turns = np.flatnonzero(np.diff(timeline.phase, append=-1))
    phase_end = np.append(timeline.stretches.end[turns], NEVER - 1)[np.searchsorted(turns, stretch)]
    clears = pick(name_starts_with(recording, "Optimizer.zero_grad"), event, False)
    told = {Category.ACTIVATIONS: pick(host.is_recomputed, event, False), Category.GRADIENTS: clears}
    return Origins(
        **vars(changes) | {"end": np.where((phase == timed_phase) & (stretch >= 0), phase_end, NEVER - 1)},
        site=site,
        phase=phase.astype(np.int8),
        category=np.select(list(told.values()), list(told), -1).astype(np.int8),
        module=module,
        operator=pick(events.code, np.where(outermost >= 0, outermost, event)),
        operator_end=pick(events.end, outermost),
    )
