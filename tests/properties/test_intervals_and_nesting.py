"""Nesting, self time, unions and times, on generated input, against plain loops."""

from decimal import Decimal

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from properties.generated import as_intervals, disjoint, repeatable, span, spans
from reading import made_traces, oracle
from reading.made_traces import read_trace
from stepscope.ingest.derive.nesting import nest
from stepscope.ingest.recording import Spans
from stepscope.store import intervals

threaded = st.lists(st.tuples(st.integers(0, 1), span), min_size=1, max_size=25)


def nested(rows):
    start, end = np.array([each for _, each in rows], np.int64).T.copy()
    tree = nest(Spans(start, end, np.array([thread for thread, _ in rows], np.int32), np.zeros(len(rows), np.int32)))
    return tree, list(zip(tree.spans.thread.tolist(), tree.spans.start.tolist(), tree.spans.end.tolist(), strict=True))


@repeatable
@given(threaded)
def test_a_parent_is_the_last_span_that_holds_its_child(rows):
    tree, ordered = nested(rows)
    assert ordered == sorted(((thread, *each) for thread, each in rows), key=lambda row: (row[0], row[1], -row[2]))
    assert tree.parent.tolist() == oracle.parents(ordered)


@repeatable
@given(threaded)
def test_self_time_is_the_length_less_the_union_of_children(rows):
    tree, ordered = nested(rows)
    parents = oracle.parents(ordered)
    assert tree.self_time().tolist() == [
        end - start - oracle.union(child[1:] for child, parent in zip(ordered, parents, strict=True) if parent == at)
        for at, (_, start, end) in enumerate(ordered)
    ]


@repeatable
@given(threaded)
def test_totals_include_every_descendant(rows):
    tree, ordered = nested(rows)
    parents, expected = oracle.parents(ordered), [0] * len(rows)
    for position in range(len(rows)):
        ancestor = position
        while ancestor >= 0:
            expected[ancestor] += 1 << position
            ancestor = parents[ancestor]
    assert tree.totals(1 << np.arange(len(rows), dtype=np.int64)).tolist() == expected


@repeatable
@given(threaded)
def test_the_innermost_span_at_each_instant_is_the_last_to_have_begun(rows):
    tree, ordered = nested(rows)
    moments = [(thread, time) for thread in (0, 1) for time in range(34)]
    assert tree.innermost().at(*np.array(moments).T).tolist() == [
        max((at for at, (its, start, end) in enumerate(ordered) if its == thread and start <= time < end), default=-1)
        for thread, time in moments
    ]


@repeatable
@given(spans)
def test_a_union_counts_each_instant_once(pairs):
    instants = {instant for start, end in pairs for instant in range(start, end)}
    assert intervals.union_length(as_intervals(sorted(pairs))) == oracle.union(pairs) == len(instants)
    joined = intervals.union(as_intervals(sorted(pairs)))
    assert [instant for pair in zip(joined.start, joined.end, strict=True) for instant in range(*pair)] == sorted(
        instants
    )
    assert (joined.start[1:] > joined.end[:-1]).all()


@repeatable
@given(disjoint, spans)
def test_coverage_and_containment(pairs, queries):
    holder = {instant: at for at, (start, end) in enumerate(pairs) for instant in range(start, end)}
    assert intervals.containing(as_intervals(pairs), np.arange(34)).tolist() == [holder.get(t, -1) for t in range(34)]
    expected = [sum(instant in holder for instant in range(start, end)) for start, end in queries]
    assert intervals.covered(as_intervals(pairs), as_intervals(queries)).tolist() == expected


@repeatable
@given(st.lists(st.integers(1, 61).flatmap(lambda bits: st.integers(2**bits // 2, 2**bits)), min_size=1, max_size=4))
def test_every_nanosecond_of_a_time_survives(tmp_path_factory, times):
    template = '{{"ph": "X", "cat": "cpu_op", "name": "a", "pid": 1, "tid": 1, "ts": {0}, "dur": 2.240}}'
    path = tmp_path_factory.getbasetemp() / "times.json"
    path.write_text("[" + ",".join(template.format(Decimal(time).scaleb(-3)) for time in times) + "]")
    events = read_trace(path).events
    assert (events.start.tolist(), events.end.tolist()) == (times, [time + 2240 for time in times])


@settings(repeatable, max_examples=4)
@given(st.lists(st.tuples(span, st.integers(0, 5), st.integers(0, 3), st.integers(0, 2)), min_size=20, max_size=60))
def test_device_time_over_streams_and_devices(tmp_path_factory, work):
    names = [("gemm", "kernel"), ("ncclDevKernel", "kernel"), ("Memcpy", "gpu_memcpy"), ("Memset", "gpu_memset")]
    events = [
        made_traces.kernel(3 * start, end - start, None, names[kind][0], stream, device, names[kind][1])
        for (start, end), device, kind, stream in work
    ]
    expected = oracle.device_figures({"traceEvents": events})
    rows = made_traces.load(tmp_path_factory.mktemp("device"), events).device().rows
    assert {row["device"]: {key: row[key] for key in expected[row["device"]]} for row in rows} == expected
