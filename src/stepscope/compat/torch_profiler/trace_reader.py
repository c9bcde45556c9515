"""Reads one window's trace into columns that have a row for each event that torch would list."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from stepscope.capture.api.session import warn
from stepscope.compat.torch_profiler.events import SIZES, TIMES, EventName, FunctionEventColumns, RowKind
from stepscope.contract.warnings import TRUNCATED, UNREADABLE_EVENTS
from stepscope.ingest.derive.attribution.autograd import BackwardLinks, link_backward
from stepscope.ingest.derive.attribution.stacks import stack_track
from stepscope.ingest.derive.device.launches import Launches, link_launches, move_calls_to_their_operators
from stepscope.ingest.derive.nesting import nest, repeats, sort_outermost_first
from stepscope.ingest.formats.kineto.events import ALLOCATION_NAME
from stepscope.ingest.formats.kineto.python_names import MODULE_PREFIX
from stepscope.ingest.formats.kineto.trace import add_trace
from stepscope.ingest.recording import Allocations, EventKind, Events, Process, Recording, Site, Spans, joined
from stepscope.store.arrays import Array, pick, sum_by, where_value

_Block = dict[str, Array]  # These are some of the columns, for the events of one kind.
_DEFAULTS = {
    **dict.fromkeys(("label", "kind", "start", "end", "id", "thread", "forward_thread", "device", "resource"), 0),
    **dict.fromkeys(("parent", "sequence", "inputs", "stack"), -1),
    **dict.fromkeys((TIMES | SIZES).values(), 0),
    "flops": 0,
}
_UNLISTED = {
    "aten::is_leaf",
    "aten::output_nr",
    "aten::_version",
    "profiler::_record_function_enter",
    "profiler::_record_function_enter_new",
    "profiler::_record_function_exit",
}
# A trace does not say which ranges are asynchronous. Those of collectives always are.
_COLLECTIVE = re.compile(r"(?:gloo|nccl|xccl|mpi|ucc):[^:]")
_WITH_OVERLOAD = re.compile(r"(\w+::\w+)\.(\w+)")
_LOSSES = (TRUNCATED, UNREADABLE_EVENTS)
# Stacks leave out our own frames, and those that torch leaves out.
_HIDDEN_FRAME = re.compile(r"(?:^|/)stepscope/(?:api|capture|compat)/|autograd/__init__.*: (?:_make_grads|backward)$")


def read_events(trace: Path, use_device: str | None, with_flops: bool, origin_ns: int | None) -> FunctionEventColumns:
    """Read a trace. The events' times count from `origin_ns`, or else from the first event."""
    recording = Recording(Process(trace.name))
    add_trace(recording, trace, None)
    for notice in recording.notices:
        if notice.code in _LOSSES:
            warn(f"{notice.message} ({notice.occurrences:,} in {trace})")
    reader = _BlockReader(recording, with_flops)
    values = _stacked([block for block in reader.blocks() if len(block["start"])])
    order = np.argsort(values["start"], kind="stable")
    is_listed = np.ones(len(order), bool)
    is_listed[: len(reader.repeated)] = reader.repeated < 0
    if origin_ns is None:
        origin_ns = values["start"].item(order[0]) if len(order) else 0
    return FunctionEventColumns(
        values=values,
        order=order[is_listed[order]],
        labels=[_event_name(name) for name in recording.names],
        inputs=list(recording.inputs),
        frames_of=partial(_frames_of, [_frame_text(site) for site in recording.sites], list(recording.stacks)),
        allocations=recording.allocations,
        origin_ns=origin_ns,
        use_device=use_device,
        with_flops=with_flops,
    )


class _BlockReader:
    def __init__(self, recording: Recording, with_flops: bool) -> None:
        self._recording, self._with_flops = recording, with_flops
        self._pids = np.array([_id(pid) for pid, _ in recording.threads], np.int64)
        self._tids = np.array([_id(tid) for _, tid in recording.threads], np.int64)
        events = recording.events
        is_collective = where_value(recording.names, events.code, _COLLECTIVE.match)
        self._collectives = events.take(is_collective)
        is_set_aside = is_collective | where_value(recording.names, events.code, _UNLISTED.__contains__)
        if is_set_aside.any():
            events.reorder(~is_set_aside)
        move_calls_to_their_operators(events)
        self._tree = nest(events, events.kind, events.external_id)
        with _without_overloads(recording):
            self.repeated = repeats(self._tree)
        # An overload that only forwards to another is listed once, so this maps each event to the row that shows it.
        self._listed_as = np.where(self.repeated >= 0, self.repeated, np.arange(len(events), dtype=np.int32))
        recording.allocations.reorder(np.argsort(recording.allocations.start, kind="stable"))

    def blocks(self) -> Iterator[_Block]:
        """The nested events come first, so their rows are those of the recording."""
        launches = link_launches(self._recording, self._tree) if self._recording.device_events else None
        yield self._nested(launches)
        yield self._on_host(self._collectives) | {"kind": np.full(len(self._collectives), RowKind.COLLECTIVE)}
        yield self._allocations_outside_events()
        if launches:
            yield self._device_work(launches)
            yield self._ranges_on_the_device(launches)

    def _on_host(self, events: Events) -> _Block:
        thread = self._tids[events.thread]
        block = {"label": events.code, "kind": events.kind, "start": events.start, "end": events.end}
        block |= {"thread": thread, "resource": thread, "device": self._pids[events.thread]}
        block |= {"id": np.where(events.kind == EventKind.RUNTIME, events.correlation, events.external_id)}
        block |= {"sequence": events.sequence, "inputs": events.inputs, "cpu_ns": events.end - events.start}
        if allocations := self._recording.allocations:
            # As in torch, allocations count on any thread, so a range around backward has those of the engine.
            first = np.searchsorted(allocations.start, events.start)
            stop = np.searchsorted(allocations.start, events.end, side="right")
            for name, sizes in _sizes_by_place(allocations).items():
                running = np.append(0, np.cumsum(sizes))
                block[name] = running[stop] - running[first]
        return block

    def _nested(self, launches: Launches | None) -> _Block:
        recording, tree, size = self._recording, self._tree, len(self._listed_as)
        block = self._on_host(recording.events)
        own = {"self_cpu_ns": tree.self_time()}
        for name in block.keys() & SIZES.values():
            own[f"self_{name}"] = block[name] - sum_by(tree.parent, block[name], size)
        if launches:
            work = recording.device_events
            own["self_device_ns"] = sum_by(launches.operator, work.end - work.start, size)
            block["device_ns"] = tree.totals(own["self_device_ns"])
        backward = link_backward(recording, tree)
        if self._with_flops:
            own["flops"] = self._charged_flops(backward, launches)
        block |= {name: sum_by(self._listed_as, values, size) for name, values in own.items()}
        block["parent"] = pick(self._listed_as, tree.parent)
        has_forward = recording.events.forward_thread > 0
        block["forward_thread"] = pick(block["thread"], np.where(has_forward, backward.forward, -1), missing=0)
        if recording.frames:
            block["stack"] = _stack_of_each_event(recording, backward)
        return block

    def _charged_flops(self, backward: BackwardLinks, launches: Launches | None) -> Array:
        # The import is late because it loads every formula.
        from stepscope.ingest.derive.attribution.charging import charge

        with _without_overloads(self._recording):
            return charge(self._recording, self._tree, backward, launches).flops()

    def _allocations_outside_events(self) -> _Block:
        recording, times = self._recording, self._recording.allocations.start
        open_events = np.zeros(len(times), np.int64)
        if len(times):
            for events in (recording.events, self._collectives):
                open_events += np.searchsorted(np.sort(events.start), times, side="right")
                open_events -= np.searchsorted(np.sort(events.end), times)
        outside = recording.allocations.take(open_events == 0)
        sizes = _sizes_by_place(outside)
        return {
            "label": np.full(len(outside), recording.names[ALLOCATION_NAME]),
            "kind": np.full(len(outside), RowKind.MEMORY),
            "start": outside.start,
            "end": outside.start,
            "thread": self._tids[outside.thread],
            **sizes,
            **{f"self_{name}": values for name, values in sizes.items()},
        }

    def _device_work(self, launches: Launches) -> _Block:
        work = self._recording.device_events
        block = _on_device(RowKind.DEVICE_WORK, work.code, work.start, work.end, work.device, work.stream)
        thread = pick(self._tids, pick(self._recording.events.thread, launches.origin), missing=0)
        return block | {"id": work.correlation, "thread": thread, "parent": pick(self._listed_as, launches.operator)}

    def _ranges_on_the_device(self, launches: Launches) -> _Block:
        """Repeat each range on each stream, spanning the work for which it was the innermost range."""
        events, work = self._recording.events, self._recording.device_events
        owner = pick(self._tree.nearest(events.kind == EventKind.ANNOTATION), launches.origin)
        inside = work.take(owner >= 0)
        keys = np.stack([owner[owner >= 0], inside.device, inside.stream])
        (ranges, device, stream), group = np.unique(keys, axis=1, return_inverse=True)
        start, end = np.full(len(ranges), np.iinfo(np.int64).max), np.zeros(len(ranges), np.int64)
        np.minimum.at(start, group.ravel(), inside.start)
        np.maximum.at(end, group.ravel(), inside.end)
        block = _on_device(RowKind.DEVICE_ANNOTATION, events.code[ranges], start, end, device, stream)
        return block | {"id": events.external_id[ranges], "thread": self._tids[events.thread[ranges]]}


def _on_device(kind: RowKind, label: Array, start: Array, end: Array, device: Array, stream: Array) -> _Block:
    block = {"label": label, "kind": np.full(len(start), kind), "start": start, "end": end}
    return block | {"device": device, "resource": stream, "device_ns": end - start, "self_device_ns": end - start}


def _sizes_by_place(allocations: Allocations) -> _Block:
    on_host = allocations.device < 0
    return {
        "cpu_bytes": np.where(on_host, allocations.bytes, 0),
        "device_bytes": np.where(on_host, 0, allocations.bytes),
    }


@contextmanager
def _without_overloads(recording: Recording) -> Iterator[None]:
    """Drop overloads from the events' names for a while, so that they nest and are costed as their operator."""
    events, names = recording.events, recording.names
    codes = events.code
    events.code = np.array([names[_event_name(name).trace_name] for name in list(names)], np.int32)[codes]
    yield
    events.code = codes


def _event_name(written: str) -> EventName:
    if found := _WITH_OVERLOAD.fullmatch(written):
        return EventName(found[1], found[1], found[2])
    return EventName(written, "ProfilerStep*" if written.startswith("ProfilerStep#") else written, "")


def _id(written: str) -> int:
    return int(written) if written.removeprefix("-").isdecimal() and len(written) < 19 else 0


def _stacked(blocks: list[_Block]) -> _Block:
    """Join the blocks into whole columns. A column that no block has takes no memory."""
    sizes = [len(block["start"]) for block in blocks]

    def column(name: str, default: int) -> Array:
        if not any(name in block for block in blocks):
            return np.broadcast_to(default, sum(sizes))
        parts = [block.get(name, np.broadcast_to(default, size)) for block, size in zip(blocks, sizes, strict=True)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    return {name: column(name, default) for name, default in _DEFAULTS.items()}


def _frames_of(texts: list[str | None], links: list[tuple[int, int]], stack: int) -> list[str]:
    """List a stack's frames, innermost first. `links` has each stack's parent, and its site's index in `texts`."""
    frames = []
    while stack >= 0:
        stack, site = links[stack]
        if text := texts[site]:
            frames.append(text)
    return frames


def _stack_of_each_event(recording: Recording, backward: BackwardLinks) -> Array:
    """Backward work has the stack of the forward operator that caused it."""
    calls, events = recording.module_calls, recording.events
    sites = [recording.sites[Site(None, None, MODULE_PREFIX + each.model, False)] for each in recording.modules]
    modules = Spans(calls.start, calls.end, calls.thread, np.array(sites, np.int32)[calls.code])
    recording.frames = joined(recording.frames, modules)
    sort_outermost_first(recording.frames)
    stack = stack_track(recording).at(events.thread, events.start)
    return np.where(backward.forward >= 0, pick(stack, backward.forward), stack)


def _frame_text(site: Site) -> str | None:
    text = str(site.function) if site.file is None else f"{site.file}({site.line}): {site.function}"
    return None if _HIDDEN_FRAME.search(text) else text
