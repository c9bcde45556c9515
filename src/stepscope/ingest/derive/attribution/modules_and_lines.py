"""Gives each event its module, its line of the user's code and its labels, and each allocation its event."""

import json
from dataclasses import dataclass

import numpy as np

from stepscope.ingest.derive.attribution.autograd import BackwardLinks
from stepscope.ingest.derive.attribution.recomputation import causes_of_backward
from stepscope.ingest.derive.nesting import Tree
from stepscope.ingest.recording import EventKind, Module, Recording
from stepscope.store.arrays import Array, pick, where_value
from stepscope.store.columns import Coded

# The backward of recomputed or differentiated backward work is at most this many links from a first forward.
_LINKS = 3


@dataclass
class Attribution:
    """For each event, these hold its codes in the recording's modules and sites."""

    module: Array
    site: Array


def attribute(
    recording: Recording, tree: Tree, module_calls: Tree, backward: BackwardLinks, is_recomputed: Array
) -> Attribution:
    events = recording.events
    call = module_calls.innermost().at(events.thread, events.start)
    module = pick(recording.module_calls.code, call)

    is_user = where_value(recording.sites, recording.frames.code, lambda site: site.user)
    site = events.site.copy()
    # Lines come first, as a frame tells only the function.
    for spans in (recording.lines, recording.frames.take(is_user)):
        if spans:
            site = np.where(site >= 0, site, pick(spans.code, Tree(spans).innermost().at(events.thread, events.start)))
    if (events.site >= 0).any():
        tree.inherit(site)

    # A module called from inside a node is being recomputed, and its operators are its own.
    has_own_call = (call >= 0) & (pick(recording.module_calls.start, call) >= pick(events.start, backward.node))
    linked = np.flatnonzero((backward.forward >= 0) & ~has_own_call)
    forward = causes_of_backward(recording, tree, backward, is_recomputed)[linked]
    # A hook or a custom backward is the user's own code, and keeps its own line.
    is_own = (site[linked] >= 0) & (site[linked] != site[backward.node[linked]])
    for _ in range(_LINKS):
        module[linked], of_forward = pick(module, forward), pick(site, forward)
        site[linked] = np.where((of_forward >= 0) & ~is_own, of_forward, site[linked])
    return Attribution(module, site)


def allocating_events(recording: Recording, tree: Tree) -> Array:
    """Sort the allocations by thread and time, and return the innermost event that each one happened in."""
    allocations = recording.allocations
    if not allocations:
        return np.empty(0, np.int32)
    allocations.reorder(np.lexsort([allocations.start, allocations.thread]))
    innermost = tree.innermost().at(allocations.thread, allocations.start)
    return pick(tree.nearest(recording.events.kind != EventKind.RUNTIME), innermost)


def placed_modules(recording: Recording, module_calls: Tree) -> list[Module]:
    """List the modules, giving each that has no path the place that it was first called from."""
    modules, code = list(recording.modules), recording.module_calls.code
    by_time = np.argsort(recording.module_calls.start, kind="stable")
    for call in by_time[np.sort(np.unique(code[by_time], return_index=True)[1])]:
        module, caller = modules[code[call]], module_calls.parent[call]
        if module.path is None and caller < 0:
            modules[code[call]] = module._replace(path="")
        elif module.path is None:
            outer = modules[code[caller]]
            modules[code[call]] = Module(outer.model, f"{outer.path}.{module.model}".lstrip("."), module.type)
    return modules


def labels_around(recording: Recording, tree: Tree, rows: Array, is_label: Array) -> Coded:
    """Return the names of the labels around each of these events as a JSON list, outermost first."""
    events, names = recording.events, list(recording.names)
    around = tree.nearest(is_label)
    current = pick(around, rows)
    chain = np.zeros(len(rows), np.int64)
    chains: list[tuple[str, ...]] = [()]
    while len(inside := np.flatnonzero(current >= 0)):
        pairs, pair = np.unique(chain[inside] * len(names) + events.code[current[inside]], return_inverse=True)
        chain[inside] = len(chains) + pair
        chains += [(names[key % len(names)], *chains[key // len(names)]) for key in pairs.tolist()]
        current[inside] = pick(around, tree.parent[current[inside]])
    used, chain = np.unique(chain, return_inverse=True)
    return Coded(chain, [json.dumps(chains[each], ensure_ascii=False) for each in used])
