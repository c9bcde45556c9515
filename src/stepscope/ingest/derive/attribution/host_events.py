"""Gathers all that is derived about a recording's host events, for the stages that follow."""

from dataclasses import dataclass

from stepscope.ingest.derive.attribution.autograd import BackwardLinks, link_backward, recomputed
from stepscope.ingest.derive.attribution.charging import Charges, charge
from stepscope.ingest.derive.attribution.modules_and_lines import Attribution, attribute, placed_modules
from stepscope.ingest.derive.device.launches import move_calls_to_their_operators
from stepscope.ingest.derive.nesting import Tree, nest, nest_measured, sort_outermost_first
from stepscope.ingest.recording import Module, Recording
from stepscope.store.arrays import Array


@dataclass
class AttributedEvents:
    """A recording with the nesting, the autograd links, and the module and line of each of its host events."""

    recording: Recording
    tree: Tree
    backward: BackwardLinks
    attribution: Attribution
    is_recomputed: Array


@dataclass
class HostEvents(AttributedEvents):
    """This adds the events' costs, and the modules with their calls."""

    charges: Charges
    module_calls: Tree
    modules: list[Module]


def attribute_memory_window(recording: Recording) -> AttributedEvents:
    """Attribute the events of a window that recorded only memory, which serve only to place its allocations."""
    events = recording.events
    tree = nest(events, events.kind, events.external_id)
    sort_outermost_first(recording.frames)
    sort_outermost_first(recording.lines)
    backward = link_backward(recording, tree)
    is_recomputed = recomputed(events, tree, backward)
    attribution = attribute(recording, tree, nest(recording.module_calls), backward, is_recomputed)
    return AttributedEvents(recording, tree, backward, attribution, is_recomputed)


def attribute_graph_capture(recording: Recording) -> HostEvents:
    """Attribute and cost the events in a trace of a CUDA graph's capture, whose launches ran nothing."""
    events = recording.events
    move_calls_to_their_operators(events)
    tree = nest_measured(events, "kind", "external_id")
    sort_outermost_first(recording.frames)
    module_calls, backward = nest_measured(recording.module_calls), link_backward(recording, tree)
    charges, is_recomputed = charge(recording, tree, backward, None), recomputed(events, tree, backward)
    attribution = attribute(recording, tree, module_calls, backward, is_recomputed)
    modules = placed_modules(recording, module_calls)
    return HostEvents(recording, tree, backward, attribution, is_recomputed, charges, module_calls, modules)
