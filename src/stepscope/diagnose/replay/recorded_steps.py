"""Loads the few steps of one process that are replayed, as arrays. Times count from the first step's start."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from stepscope.analyses.common.scope import Scope
from stepscope.analyses.common.stacks import NO_LINE, Line
from stepscope.diagnose.assumptions import HostCosts
from stepscope.diagnose.replay.host_costs import measure_host_costs
from stepscope.ingest.derive.attribution.charging import COMPILING
from stepscope.ingest.derive.nesting import Tree
from stepscope.ingest.recording import Spans
from stepscope.store.arrays import Array, Pool, column_of, find, pick, where_value
from stepscope.store.database import Database, Row
from stepscope.store.intervals import Intervals
from stepscope.store.schema import PHASES

_MOST_EVENTS = 1_000_000
_MOST_STEPS = 50
WHOLE_STEP = 0.99  # A step counts as whole if this share of it was recorded.
STREAMS_PER_DEVICE = 1 << 32

_PHASE = f"coalesce(list_position({list(PHASES)}, phase) - 1, -1) AS phase"


@dataclass
class StepSpans(Intervals):
    number: Array = column_of(np.int64)
    share: Array = column_of(np.float64)  # The share of each step that was recorded.


@dataclass
class RecordedSteps:
    """The rows of several tables that lie in these steps. Columns have their tables' names, with -1 for null.

    `phase` is a position in `PHASES`, and `name` and `place` are codes into `names` and `lines`. `launch`, `operator`,
    `charged_to` and `call` are rows of `events`. A stream's number includes its device.
    """

    process: Mapping[str, Any]
    origin_ns: int  # The first step's start, since the epoch.
    backlog_ns: int  # For how long after that the device was still busy with earlier work.
    steps: StepSpans
    kind: str | None  # The steps' kind, or None if the capture has no steps and stands as one.
    is_too_large: bool  # A step has too many events, so all were left out.
    events: dict[str, Array]
    tree: Tree
    work: dict[str, Array]  # The table `device_events`, by stream and then by start.
    syncs: dict[str, Array]  # They are in order of time.
    phases: dict[str, Array]
    module_calls: Spans
    names: list[str]
    lines: list[Line]
    host_costs: HostCosts

    @property
    def has_device(self) -> bool:
        return bool(len(self.work["start"]))

    @cached_property
    def count(self) -> float:
        """The number of steps, in which one that was partly recorded counts in part."""
        return float(self.steps.share.sum())

    @property
    def where(self) -> str:
        """An SQL condition that selects these steps from any table with `process` and `start_ns`."""
        first, last = self.origin_ns, self.origin_ns + int(self.steps.end[-1])
        return f"process = {self.process['process']:d} AND start_ns BETWEEN {first:d} AND {last:d}"

    @cached_property
    def in_work(self) -> Array:
        """Which events are, or lie inside, an operator or a runtime call."""
        return self.tree.nearest(self.events["is_operator"] | self.events["is_runtime"]) >= 0

    @cached_property
    def is_compiling(self) -> Array:
        """Which events are, or lie inside, a compilation. The operators there hold no data."""
        return self.tree.nearest(self.named(self.events, COMPILING.__contains__)) >= 0

    @property
    def launchers(self) -> Array:
        """For each piece of device work, its launch, or else its operator, or -1."""
        return np.where(self.work["launch"] >= 0, self.work["launch"], self.work["operator"])

    def named(self, columns: dict[str, Array], test: Callable[[str], object]) -> Array:
        """Mark the rows of `events` or `work` whose name passes the test."""
        return where_value(self.names, columns["name"], test)


def load_recorded_steps(
    database: Database, scope: Scope, process: Mapping[str, Any], events_wanted: int, numbers: Sequence[int] = ()
) -> RecordedSteps:
    """Load about `events_wanted` events, since steps are alike. `numbers` are steps to prefer, so that ranks agree."""
    own = f"process = {process['process']:d}"
    chosen = _choose_steps(database, scope, own, events_wanted, numbers)
    kind = scope.kind if chosen else None
    chosen = chosen or [_whole_capture(database, process)]
    origin, end = chosen[0]["start_ns"], chosen[-1]["end_ns"]
    steps = StepSpans(*(np.array([row[key] for row in chosen]) for key in ("start_ns", "end_ns", "step", "recorded")))
    steps.start, steps.end = steps.start - origin, steps.end - origin
    times = f'start_ns - {origin:d} AS start, start_ns + duration_ns - {origin:d} AS "end"'
    within = f"{own} AND start_ns <= {end:d} AND start_ns + duration_ns >= {origin:d}"
    is_too_large = max(step["events"] for step in chosen) > _MOST_EVENTS
    cause = f"name, {_PHASE}, coalesce(module, -1) AS module, coalesce(file, '') AS file, coalesce(line, -1) AS line"
    events = database.arrays(
        f"""
        SELECT id, thread, kind = 'operator' AND NOT replayed AS is_operator, {times}, {cause},
               kind = 'runtime' AND NOT replayed AS is_runtime, replayed, coalesce(parent, -1) AS parent
        FROM events WHERE {within} AND NOT {is_too_large} ORDER BY id
        """
    )
    # Work that was launched earlier and is still under way holds up what follows it.
    work = database.arrays(
        f"""
        SELECT id, {_stream("device", "coalesce(stream, 0)")} AS stream, role, {times}, {cause},
               coalesce(launch, -1) AS launch, coalesce(operator, -1) AS operator,
               coalesce(charged_to, -1) AS charged_to, coalesce(bytes, -1) AS bytes
        FROM device_events WHERE {own} AND NOT {is_too_large}
        AND (launch IN (SELECT id FROM events WHERE {within}) OR ({within})) ORDER BY 2, start, id
        """
    )
    names, lines = Pool[str](), Pool[Line]({NO_LINE: 0})
    for columns in (events, work):
        columns["name"] = np.fromiter(map(names.__getitem__, columns["name"]), np.int32, len(columns["id"]))
        places = zip(columns.pop("file"), columns.pop("line").tolist(), strict=True)
        columns["place"] = np.array([lines[place] if place[0] else 0 for place in places], np.int32)
    for link in ("launch", "operator", "charged_to"):
        work[link] = event_rows(events, work[link])
    alone = f"coalesce(step, -1) NOT IN (SELECT step FROM steps WHERE {own} AND concurrent)"
    phases = database.arrays(f"SELECT {times}, {_PHASE} FROM phases WHERE {within} AND {alone} ORDER BY start")
    calls = database.arrays(
        f'SELECT {times}, thread, module AS code FROM module_calls WHERE {within} ORDER BY thread, start, "end" DESC'
    )
    return RecordedSteps(
        process=process,
        origin_ns=origin,
        backlog_ns=0 if process["watched"] else chosen[0]["lag_ns"],  # A window opens with the device at rest.
        steps=steps,
        kind=kind,
        is_too_large=is_too_large,
        events=events,
        tree=_tree(events),
        work=work,
        syncs=_syncs(database, own, origin, events),
        phases=phases,
        module_calls=Spans(**calls),
        names=list(names),
        lines=list(lines),
        host_costs=measure_host_costs(database, within),
    )


def event_rows(events: dict[str, Array], ids: Array) -> Array:
    """Turn values of `events.id` into rows of these events, or -1."""
    return find(events["id"], np.arange(len(events["id"])), ids)


def _stream(device: str, stream: str) -> str:
    return f"coalesce({device} * {STREAMS_PER_DEVICE} + {stream} % {STREAMS_PER_DEVICE}, -1)"


def _syncs(database: Database, own: str, origin: int, events: dict[str, Array]) -> dict[str, Array]:
    """Where only an event's stream is known, it is taken to be recorded just before the wait, as torch mostly does."""
    syncs = database.arrays(
        f"""
        SELECT call, kind, coalesce(device, -1) AS device, {_stream("device", "stream")} AS stream,
               {_stream("event_device", "event_stream")} AS event_stream,
               coalesce(event_ns - {origin:d}, 0) AS event_time, event_ns IS NOT NULL AS is_timed
        FROM syncs WHERE {own}
        """
    )
    syncs["call"] = call = event_rows(events, syncs["call"])
    syncs["time"] = time = pick(events["start"], call)
    syncs["event_time"] = np.where(syncs.pop("is_timed"), syncs["event_time"], time)
    rows = np.flatnonzero(call >= 0)
    rows = rows[np.lexsort((call[rows], time[rows]))]
    return {name: column[rows] for name, column in syncs.items()}


def _tree(events: dict[str, Array]) -> Tree:
    """A replayed graph's operators have no length, so only their table knows how they nest."""
    spans = Spans(events["start"], events["end"], events["thread"], events["name"])
    is_replayed, parent = events.pop("replayed"), events.pop("parent")
    if not is_replayed.any():
        return Tree(spans)
    stored = event_rows(events, parent[is_replayed])
    return Tree(spans, np.append(Tree(spans.take(~is_replayed)).parent, stored))


def _choose_steps(database: Database, scope: Scope, own: str, events_wanted: int, numbers: Sequence[int]) -> list[Row]:
    """Choose whole recorded steps if there are any, or else parts of them, or else steps that were only watched."""
    steps = database.rows(
        f"""
        SELECT step, start_ns, end_ns, coalesce(lag_ns, 0) AS lag_ns, recorded, warmup, steady,
               coalesce(events, 0) AS events
        FROM steps LEFT JOIN (SELECT step, count(*) AS events FROM events WHERE {own} GROUP BY step) USING (step)
        WHERE {own} AND kind = ? AND NOT concurrent ORDER BY start_ns
        """,
        [scope.kind],
    )
    for is_preferred in (
        lambda step: step["events"] and step["recorded"] > 0,
        lambda step: step["recorded"] >= WHOLE_STEP if step["events"] else step["steady"],
        lambda step: not step["warmup"],
        lambda step: step["steady"],
        lambda step: step["step"] in numbers,
    ):
        steps = list(filter(is_preferred, steps)) or steps
    fitting = np.searchsorted(np.cumsum([step["events"] for step in steps]), events_wanted) + 1
    count = min(int(fitting), _MOST_STEPS, len(steps))
    first = (len(steps) - count + 1) // 2  # A trace's first steps are often not typical.
    return [step if step["events"] else step | {"recorded": 1.0} for step in steps[first : first + count]]


def _whole_capture(database: Database, process: Mapping[str, Any]) -> Row:
    events = database.value("SELECT count(*) FROM events WHERE process = ?", [process["process"]])
    times = {"start_ns": process["start_ns"], "end_ns": process["end_ns"], "lag_ns": 0}
    return {"step": 0, **times, "recorded": 1.0, "events": events}
