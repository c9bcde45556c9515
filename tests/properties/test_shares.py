"""Parts add up to their whole, and equal a count of the instants one by one."""

import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stepscope
from bad_input import made_run
from properties.generated import as_intervals, disjoint, repeatable, span
from properties.one_clock import assert_one_clock
from reading import made_traces as made
from stepscope.contract import layout
from stepscope.contract.layout import Call
from stepscope.ingest.derive.timeline import OTHER, PROFILER, StepIntervals, StepTimeline, phase_spans
from stepscope.store.schema import PHASES
from support import TRACES, needs_traces

# Each example writes tables and queries them.
through_tables = pytest.mark.parametrize("examples", [2, 40])
quick_and_thorough = pytest.mark.slow(keep=1)


@repeatable
@given(st.lists(st.tuples(span, st.integers(0, PROFILER)), min_size=1, max_size=12), disjoint, disjoint)
def test_each_instant_of_a_step_is_in_one_phase_unless_it_is_paused(marked, steps, pauses):
    phases = phase_spans((as_intervals([pair for pair, _ in marked]), np.array([phase for _, phase in marked])))
    timeline = StepTimeline(phases, StepIntervals(**vars(as_intervals(steps))), 0, 33, as_intervals(pauses))
    outermost_first = sorted(marked, key=lambda each: (each[0][0], -each[0][1]))

    def phase_at(instant):
        if any(start <= instant < end for start, end in pauses):
            return None
        return [OTHER, *(phase for (start, end), phase in outermost_first if start <= instant < end)][-1]

    counts = [Counter(map(phase_at, range(*step))) for step in steps]
    parts = timeline.split_steps(timeline.stretches.end - timeline.stretches.start)
    assert parts.tolist() == [[count[phase] for phase in range(len(PHASES))] for count in counts]


def assert_steps_and_lines_add_up(profile):
    steps = profile.steps().rows
    assert all(sum(step[f"{phase}_ns"] for phase in PHASES) == step["duration_ns"] for step in steps)
    assert all(step[f"{phase}_ns"] >= 0 for step in steps for phase in PHASES)
    lines = profile.lines()
    if steps:
        steady = sum(step["duration_ns"] for step in steps if step["steady"])
        assert sum(row["time_ns"] for row in lines.rows) + lines.unattributed_ns == steady
    return steps


@quick_and_thorough
@through_tables
def test_any_order_of_calls_in_a_run(examples, tmp_path_factory):
    call = st.tuples(st.sampled_from(Call), st.integers(0, 1), st.integers(0, 9), st.integers(0, 50), st.integers(0, 3))

    @settings(repeatable, max_examples=examples)
    @given(st.lists(call, min_size=10, max_size=60))
    def check(drawn):
        now, calls, samples = made_run.BEGAN, [], []
        for kind, key, gap, length, mode in drawn:
            calls.append([kind, key, now + gap, now + gap + length, mode, 8])
            samples.append([now, now := now + gap + length, mode % 2])
        run = made_run.write(tmp_path_factory.mktemp("run"))
        log = {"facts": [{"pid": 1, "start_ns": made_run.BEGAN, "end_ns": now}], "calls": calls, "samples": samples}
        log |= {"sites": [["a.py", 1, "f", True], ["b.py", 2, "g", False]], "stacks": [[-1, 0], [-1, 1]]}
        (run / layout.PROCESSES / made_run.PROCESS / layout.LOG).write_text(json.dumps(log) + "\n")
        profile = stepscope.load(run)
        steps = assert_steps_and_lines_add_up(profile)
        assert_one_clock(profile)
        ours = {instant for kind, _, start, end, *_ in calls if kind == Call.PAUSE for instant in range(start, end)}
        instants = [
            set(range(*pair)) for pair in made.select(profile, "SELECT start_ns, end_ns FROM steps ORDER BY step")
        ]
        assert [step["duration_ns"] for step in steps] == [len(each - ours) for each in instants]
        assert sum(map(len, instants)) == len(set().union(*instants))

    check()


@quick_and_thorough
@through_tables
def test_any_operators_and_kernels_in_a_trace(examples, tmp_path_factory):
    names = ("aten::mm", "autograd::engine::evaluate_function: MmBackward0", "aten::item")
    launch = st.tuples(st.sampled_from(names), st.integers(1, 20), span, st.integers(7, 8), st.integers(0, 2))

    @settings(repeatable, max_examples=examples)
    @given(st.lists(st.lists(launch, min_size=1, max_size=6), min_size=2, max_size=5))
    def check(drawn):
        now, events, ends, host, device, busy = 0, [], [0], Counter(), Counter(), set()
        for number, launches in enumerate(drawn):
            began = now
            for name, length, (start, end), stream, line in launches:
                link = len(events)
                events += [made.frame(f"train.py({line}): f", now, length + 1), made.op(name, now, length + 1)]
                events += [
                    made.call(now + 1, length, link),
                    made.kernel(now + 1 + start, end - start, link, "k", stream),
                ]
                host[name] += made.US
                device[name] += (end - start) * made.US
                busy |= set(range(now + 1 + start, now + 1 + end))
                now += length + 2
            events.append(made.annotation(f"ProfilerStep#{number}", began, now - began))
            ends.append(max(now, *(event["ts"] + event["dur"] for event in events)))
        profile = made.load(tmp_path_factory.mktemp("trace"), events)
        assert [step["duration_ns"] for step in profile.steps().rows] == (np.diff(ends) * made.US).tolist()
        assert_one_clock(profile)
        ops = made.ops_by_name(profile)
        assert sum(row["self_cpu_ns"] for row in ops.values()) == now * made.US
        assert {name: (ops[name]["self_cpu_ns"], ops[name]["self_device_ns"]) for name in host} == {
            name: (host[name], device[name]) for name in host
        }
        (gpu,) = profile.device().rows
        idle = [gpu[f"idle_{cause}_ns"] for cause in ("host", "sync", "launch", "unknown")]
        assert min(idle) >= 0 and sum(idle) == gpu["idle_ns"] == gpu["span_ns"] - len(busy) * made.US

    check()


PUBLIC = sorted(
    path
    for pattern in ("kineto/*", "pairs/*", "nsys/*", "nvprof/*.*", "nvprof/*/*.sql*", "mxnet/*", "other/*")
    for path in TRACES.glob(pattern)
)


@needs_traces
@pytest.mark.slow
@pytest.mark.parametrize("path", PUBLIC, ids=lambda path: path.name)
def test_every_figure_of_a_public_capture_is_on_one_clock(path):
    assert_one_clock(stepscope.load(path))
