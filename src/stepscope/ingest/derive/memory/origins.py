"""Where each allocation came from, and what that says of its block."""

from dataclasses import dataclass

import numpy as np

from stepscope.contract.layout import Category
from stepscope.ingest.derive.attribution.autograd import BackwardLinks, link_backward
from stepscope.ingest.derive.attribution.charging import recomputed
from stepscope.ingest.derive.attribution.modules_and_lines import Attribution, allocating_events, attribute
from stepscope.ingest.derive.nesting import Tree, nest, sort_outermost_first
from stepscope.ingest.derive.timeline import BACKWARD, FORWARD, INPUT, OPTIMIZER, OTHER, StepTimeline
from stepscope.ingest.recording import Recording, TracedAllocations
from stepscope.store.arrays import Array, column_of, pick, where_value
from stepscope.store.intervals import containing

NEVER = np.iinfo(np.int64).max


@dataclass
class AllocatingEvents:
    """The recording that holds the allocations, with what has been derived of its events."""

    recording: Recording
    tree: Tree
    backward: BackwardLinks
    attribution: Attribution
    is_recomputed: Array


def placed_operators(recording: Recording) -> AllocatingEvents:
    events = recording.events
    tree = nest(events, events.kind, events.external_id)
    sort_outermost_first(recording.frames)
    sort_outermost_first(recording.lines)
    backward = link_backward(recording, tree)
    attribution = attribute(recording, tree, nest(recording.module_calls), backward)
    return AllocatingEvents(recording, tree, backward, attribution, recomputed(events, tree, backward))


@dataclass
class Origins(TracedAllocations):
    """In order of time. `end` is when the phase was over, and `operator_end` when the operator was."""

    module: Array = column_of(np.int32)
    operator: Array = column_of(np.int32)
    operator_end: Array = column_of(np.int64)


def origins_of(operators: AllocatingEvents, timeline: StepTimeline) -> Origins:
    changes = operators.recording.allocations
    if isinstance(changes, TracedAllocations):
        none = np.full(len(changes), -1, np.int32)
        found = Origins(**vars(changes), module=none, operator=none, operator_end=none)
        found.end = _next_phase_in_history(changes)
    else:
        found = _from_operators(operators, timeline)
    found.reorder(np.argsort(found.start, kind="stable"))
    return found


def _next_phase_in_history(changes: TracedAllocations) -> Array:
    """The time of the next allocation in another phase."""
    made = np.flatnonzero(changes.bytes > 0)
    turns = made[1:][np.diff(changes.phase[made]) != 0]
    times: Array = np.append(changes.start[turns], NEVER - 1)[np.searchsorted(turns, np.arange(len(changes)), "right")]
    return times


def _from_operators(operators: AllocatingEvents, timeline: StepTimeline) -> Origins:
    recording, tree, attribution = operators.recording, operators.tree, operators.attribution
    events, event = recording.events, allocating_events(recording, tree)
    changes = recording.allocations
    is_aten = where_value(recording.names, events.code, lambda name: name.startswith("aten::"))
    outermost = pick(tree.nearest(is_aten & (pick(tree.nearest(is_aten), tree.parent) < 0)), event)
    in_node = pick(operators.backward.node, event) >= 0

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
    clears = where_value(recording.names, pick(events.code, event), lambda name: name.startswith("Optimizer.zero_grad"))
    told = {Category.ACTIVATIONS: pick(operators.is_recomputed, event, False), Category.GRADIENTS: clears}
    return Origins(
        **vars(changes) | {"end": np.where((phase == timed_phase) & (stretch >= 0), phase_end, NEVER - 1)},
        site=site,
        phase=phase.astype(np.int8),
        category=np.select(list(told.values()), list(told), -1).astype(np.int8),
        module=module,
        operator=pick(events.code, np.where(outermost >= 0, outermost, event)),
        operator_end=pick(events.end, outermost),
    )


def categories(made: Origins, freed_ns: Array, freed_phase: Array, state_is_known: bool) -> Array:
    """By the phase that made each block, and whether the block outlived it."""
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
    """Of blocks from before the history, by what freed them. An optimizer frees state that it has replaced."""
    is_state = (freed.phase == OPTIMIZER) & (freed.category < 0)
    return np.select(
        [freed.category == Category.GRADIENTS, is_state], [Category.GRADIENTS, Category.OPTIMIZER], Category.UNKNOWN
    )
