"""All that is derived about a recording's host events."""

from typing import NamedTuple

from stepscope.ingest.derive.attribution.autograd import BackwardLinks, link_backward
from stepscope.ingest.derive.attribution.charging import Charges, charge, recomputed
from stepscope.ingest.derive.attribution.modules_and_lines import Attribution, attribute, placed_modules
from stepscope.ingest.derive.device.launches import move_calls_to_their_operators
from stepscope.ingest.derive.nesting import Tree, nest_measured, sort_outermost_first
from stepscope.ingest.recording import Module, Recording
from stepscope.store.arrays import Array


class HostEvents(NamedTuple):
    recording: Recording
    tree: Tree
    backward: BackwardLinks
    charges: Charges
    is_recomputed: Array
    attribution: Attribution
    module_calls: Tree
    modules: list[Module]


def host_alone(recording: Recording) -> HostEvents:
    """Without regard to device work, as for a graph's capture."""
    events = recording.events
    move_calls_to_their_operators(events)
    tree = nest_measured(events, "kind", "external_id")
    sort_outermost_first(recording.frames)
    module_calls, backward = nest_measured(recording.module_calls), link_backward(recording, tree)
    return HostEvents(
        recording,
        tree,
        backward,
        charge(recording, tree, backward, None),
        recomputed(events, tree, backward),
        attribute(recording, tree, module_calls, backward),
        module_calls,
        placed_modules(recording, module_calls),
    )
