"""Times each entry into compiled code, and charges the entries that graph breaks add to those breaks."""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np

from stepscope.contract.compiled import Compilation, Part
from stepscope.ingest.derive.attribution.charging import COMPILING
from stepscope.ingest.derive.attribution.host_events import HostEvents
from stepscope.ingest.derive.device.launches import Launches
from stepscope.ingest.derive.filters import name_starts_with, named, rows_by_start
from stepscope.ingest.recording import CALLS_A_GRAPH, EventKind, Recording
from stepscope.store.arrays import Array, pick, sum_by, where_value
from stepscope.store.intervals import Intervals, containing, union

REGION = "Torch-Compiled Region"
_GUARDS = "TorchDynamo Cache Lookup"
_AUTOGRAD_FUNCTIONS = ("CompiledFunction", "CompiledFunctionBackward")
_OPERATOR = re.compile(r"(?!autograd::|torch::autograd::)\w+::")
# Each stage lies inside the one before. torch has renamed their ranges.
_STAGES = (
    re.compile(r"backend_compile|OutputGraph\.call_user_compiler|entire_backward_compile|backward\._backward_impl"),
    re.compile(r"inductor_compile|compile_fx_inner"),
    re.compile(r"code_gen|GraphLowering\.compile_to_(module|fn)"),
)


@dataclass
class Crossings:
    time: Array
    places: list[tuple[str, int]]
    regions: Array
    entry: Array
    eager: Array
    eager_device: Array
    is_left_eager: Array  # for each event


class Regions:
    """`rows` are the events of regions in order of time, and the other arrays have an entry for each of those.

    `is_inside` has one for each event, and marks those of compiled graphs.
    """

    def __init__(self, host: HostEvents, launches: Launches) -> None:
        self._host, self._launches = host, launches
        recording, tree, events = host.recording, host.tree, host.recording.events
        is_region = name_starts_with(recording, REGION)
        self.rows = rows_by_start(events, is_region)
        # Only Inductor's graphs have a range of their own.
        is_function = named(recording, _AUTOGRAD_FUNCTIONS.__contains__)
        is_graph = next(
            (each for each in (name_starts_with(recording, CALLS_A_GRAPH), is_function) if each.any()), is_region
        )
        self.is_inside = tree.nearest(is_graph) >= 0
        self.guards = self.wrappers = self.in_graph = self.on_device = np.zeros(len(self.rows), np.int64)
        if not len(self.rows):
            return
        place = np.full(len(events), -1, np.int32)
        place[self.rows] = np.arange(len(self.rows))
        around = tree.inherit(place)
        owner = np.where(host.backward.node >= 0, pick(around, host.backward.forward), around)
        length = self._without_compiling()

        def total(rows: Array, amounts: Array) -> Array:
            return sum_by(owner[rows], amounts, len(self.rows))

        graphs = np.flatnonzero(is_graph)
        nested = sum_by(pick(tree.nearest(is_graph), tree.parent[graphs]), length[graphs], len(events))
        self.in_graph = total(graphs, (length - nested)[graphs])
        work, origin = recording.device_events, launches.origin
        launched = pick(self.is_inside, origin, False)
        self.on_device = total(origin[launched], (work.end - work.start)[launched])

        checks = rows_by_start(events, named(recording, _GUARDS.__eq__))
        following = np.searchsorted(events.start[self.rows], events.start[checks])
        following[following == len(self.rows)] = -1
        self.guards = sum_by(following, length[checks], len(self.rows))

        # A region also holds the Python after its graph, so its wrappers are what comes before, and autograd's part.
        functions = np.flatnonzero(is_function)
        inside = sum_by(pick(tree.nearest(is_function), graphs), length[graphs], len(events))
        first = np.flatnonzero((is_function | is_graph) & (host.backward.node < 0) & (around >= 0))
        begins = events.end[self.rows].copy()
        np.minimum.at(begins, around[first], events.start[first])
        before = np.where(begins < events.end[self.rows], begins - events.start[self.rows], 0)
        self.wrappers = before + total(functions, (length - inside)[functions])

    @cached_property
    def compilations(self) -> list[Compilation]:
        return _compilations(self._host)

    @cached_property
    def crossings(self) -> Crossings:
        """All regions of a call but its first are there because of a break.

        The rest of a function is due to the break before it, and any other function to the next one.
        """
        recording, events = self._host.recording, self._host.recording.events
        bounds = np.array([each for window in recording.compiled for each in window.work.calls], np.int64)
        calls = union(Intervals(*bounds.reshape(-1, 2).T))
        # The callers of a function that breaks resume too, and the same line can also run outside compiled code.
        listed = {each[:2] for each in recording.watch.described["graph_breaks"]} if recording.watch else set()
        crossed = sorted(each for window in recording.compiled for each in window.work.crossings if each[1:] in listed)
        crossed = list(compress(crossed, containing(calls, np.array([each[0] for each in crossed], np.int64)) >= 0))
        time, places = np.array([each[0] for each in crossed], np.int64), [each[1:] for each in crossed]
        if not crossed:
            return Crossings(time, places, time, time, time, time, np.zeros(len(events), bool))
        call_of_crossing = containing(calls, time)

        def nearest(moments: Array, looks_back: Array) -> Array:
            call, after = containing(calls, moments), np.searchsorted(time, moments)
            earlier, later = (
                np.where((call >= 0) & (call_of_crossing[each] == call), each, -1)
                for each in ((after - 1).clip(min=0), after.clip(max=len(time) - 1))
            )
            return np.where(np.where(looks_back, earlier >= 0, later < 0), earlier, later)

        rests = {f"{REGION}: {each.region}" for each in self.compilations if each.resumes_at is not None}
        is_rest, start = named(recording, rests.__contains__)[self.rows], events.start[self.rows]
        # The call of a function's rest is itself the crossing, and comes just inside its region.
        cause = nearest(
            np.where(is_rest, np.minimum(start + self._to_first_child(), events.end[self.rows]), start), is_rest
        )
        cause[np.diff(containing(calls, start), prepend=-2) != 0] = -1

        is_operator = named(recording, _OPERATOR.match, EventKind.OPERATOR)
        is_eager = self._host.tree.outermost(is_operator) & ~self.is_inside & ~self._is_compiling()
        rows = np.flatnonzero(is_eager & (self._host.backward.node < 0))
        of_event = np.full(len(events), -1, np.int32)
        of_event[rows] = nearest(events.start[rows], self._looks_back(rows, time, places))
        # A function that is past its limit runs eagerly too, and no break is to blame for that.
        limited = {(each.file, each.function) for each in self.compilations if each.outcome == "limit"}
        is_limited = where_value(
            recording.sites, self._host.attribution.site[rows], lambda it: (it.file, it.function) in limited
        )
        call = containing(calls, events.start[rows])
        of_event[rows[np.isin(call, call[is_limited]) & ~self._is_on_line(rows, of_event[rows], places)]] = -1
        of_event = self._host.tree.inherit(of_event)
        in_backward = (self._host.backward.node >= 0) & ~self.is_inside
        of_event[in_backward] = pick(of_event, self._host.backward.forward[in_backward])
        rows, work, count = np.flatnonzero(is_eager), recording.device_events, len(time)
        return Crossings(
            time,
            places,
            sum_by(cause, np.ones(len(cause), np.int64), count),
            sum_by(cause, self.guards + self.wrappers, count),
            sum_by(of_event[rows], (events.end - events.start)[rows], count),
            sum_by(pick(of_event, self._launches.origin), work.end - work.start, count),
            of_event >= 0,
        )

    def _looks_back(self, rows: Array, time: Array, places: list[tuple[str, int]]) -> Array:
        """An operator on the line of the next crossing belongs to that one."""
        following = np.searchsorted(time, self._host.recording.events.start[rows]).clip(max=len(time) - 1)
        looks_back: Array = ~self._is_on_line(rows, following, places)
        return looks_back

    def _is_on_line(self, rows: Array, crossing: Array, places: list[tuple[str, int]]) -> Array:
        lines = {place: number for number, place in enumerate(places)}
        of_site = np.array(
            [lines.get((site.file or "", site.line or 0), -2) for site in self._host.recording.sites], np.int64
        )
        of_crossing = np.array([lines[place] for place in places], np.int64)
        is_same: Array = pick(of_site, self._host.attribution.site[rows], -2) == pick(of_crossing, crossing)
        return is_same

    def _to_first_child(self) -> Array:
        events, parent = self._host.recording.events, self._host.tree.parent
        following = (self.rows + 1).clip(max=len(events) - 1)
        until = np.where(parent[following] == self.rows, events.start[following], events.end[self.rows])
        delay: Array = until - events.start[self.rows]
        return delay

    def _is_compiling(self) -> Array:
        is_compiling: Array = self._host.tree.nearest(named(self._host.recording, COMPILING.__contains__)) >= 0
        return is_compiling

    def _without_compiling(self) -> Array:
        """Return each event's length, less any compilation inside it."""
        events, tree = self._host.recording.events, self._host.tree
        length = events.end - events.start
        compiles = tree.outermost(named(self._host.recording, COMPILING.__contains__))
        left: Array = length - tree.totals(length * compiles) if compiles.any() else length
        return left


def _compilations(host: HostEvents) -> list[Compilation]:
    """A job logs them. In a trace they are ranges, which name no function."""
    recording, tree, events = host.recording, host.tree, host.recording.events
    if recording.watch:
        # A profile logs again what torch has kept of earlier ones.
        logged = {each[:2]: Compilation(*each) for each in reversed(recording.watch.described["compilations"])}
        return [logged[key] for key in sorted(logged)]
    if not COMPILING & recording.names.keys():
        return []
    is_whole = tree.outermost(named(recording, COMPILING.__contains__))
    rows, whole, length = rows_by_start(events, is_whole), tree.nearest(is_whole), events.end - events.start
    totals = [length[rows]]
    for stage in _STAGES:
        inner = np.flatnonzero(tree.outermost(named(recording, stage.match)))
        totals.append(np.minimum(sum_by(whole[inner], length[inner], len(events))[rows], totals[-1]))
    stages = -np.diff(totals, axis=0, append=0)
    return [
        Compilation(
            int(events.start[row]), int(length[row]), None, None, None, None, None, None,
            _part(recording, row), "compiled", None, *stages[:, at].tolist(),
        )
        for at, row in enumerate(rows.tolist())
    ]  # fmt: skip


def _part(recording: Recording, row: int) -> Part:
    return "backward" if "backward" in list(recording.names)[recording.events.code[row]] else "forward"
