"""Ranges, tasks, marks and counters."""

import asyncio
import json
import threading
import time
import weakref

import numpy as np
import pytest
import torch

import stepscope
from profiles import calls, multiply, sql
from stepscope import annotate, cycle
from stepscope.capture.watching import annotation_log

LABELS = ["前向 ünï 🙂", 'say "hi"', "back\\slash", "two\nlines", "stepscope~41~", "</script>'; --"]


def parent_of(profile, name):
    query = "SELECT above.name FROM events below JOIN events above ON above.id = below.parent WHERE below.name = '{}'"
    return [name for (name,) in sql(profile, query.format(name) + " ORDER BY below.id")]


def test_the_three_forms_each_hold_their_operators():
    @annotate("decorated")
    def work(times):
        """Multiplies."""
        multiply(times)
        return times

    with stepscope.profile() as profile:
        with annotate("block", tag="##"):
            multiply()
        assert work(2) == 2
        explicit = annotate("explicit").start()
        multiply()
        explicit.stop()
        explicit.stop()
    assert parent_of(profile, "aten::mm") == ["## block ##", "decorated", "decorated", "explicit"]
    assert (work.__name__, work.__doc__) == ("work", "Multiplies.")


def test_values_are_kept_and_tensors_are_not():
    tensor = torch.ones(2, 3, dtype=torch.bfloat16)
    alive = weakref.ref(tensor)
    values = 7, 2.5, True, "naïve", float("inf"), None, [1, 2], np.zeros((4, 5)), np.int64(9), object(), 1 << 70
    with stepscope.profile() as profile:
        with annotate("größe", tensor, [tensor, tensor], *values):
            pass
        del tensor
        assert alive() is None
    shapes, types, arguments = map(json.loads, sql(profile, "SELECT shapes, types, arguments FROM annotations")[0])
    assert shapes == [[2, 3], [[2, 3], [2, 3]], [], [], [], [], [], [], [], [4, 5], [], [], []]
    assert types[:6] == ["bfloat16", "list", "int", "float", "bool", "str"]
    assert arguments == [None, None, 7, 2.5, True, "naïve", "inf", None, [1, 2], None, 9, None, None]
    assert profile.load().ops(by_shape=True).rows[0]["input_shapes"][:2] == shapes[:2]


@pytest.mark.parametrize("opener", [annotate, torch.profiler.record_function])
def test_any_label_survives(opener):
    with stepscope.profile() as profile:
        for label in LABELS:
            with opener(label):
                multiply()
    assert parent_of(profile, "aten::mm") == LABELS
    trace = json.loads(profile.windows[0].trace.read_text())
    assert [event["name"] for event in trace["traceEvents"] if event.get("cat") == "user_annotation"] == LABELS


def test_an_exception_ends_the_range_and_shows_no_frame_of_ours():
    @annotate("failing")
    def fail():
        raise KeyError

    with stepscope.profile() as profile:
        with pytest.raises(KeyError) as caught:
            fail()
        multiply()
    assert [entry.name for entry in caught.traceback][1:] == ["fail"]
    assert (calls(profile)["failing"], parent_of(profile, "aten::mm")) == (1, [])


def test_one_object_can_be_entered_inside_itself_and_on_several_threads():
    shared, both_in = annotate("shared"), threading.Barrier(2)

    def work():
        with shared, shared:
            both_in.wait()

    with stepscope.profile() as profile:
        thread = threading.Thread(target=work)
        thread.start()
        work()
        thread.join()
    assert sql(profile, "SELECT count(*) FROM annotations GROUP BY thread") == [(2,), (2,)]


@pytest.mark.parametrize("opener", [annotate, torch.profiler.record_function])
def test_ranges_may_stay_open_across_windows(opener):
    with stepscope.profile(schedule=cycle(active=1, repeat=0)) as profile:
        for _ in range(20):
            with opener("straddling"):
                multiply()
                profile.step()
                torch.ones(2).sin()
    assert parent_of(profile, "aten::mm") == ["straddling"] * 20
    assert parent_of(profile, "aten::sin") == (["straddling"] * 20 if opener is annotate else [])
    beyond = (
        "FROM events, windows WHERE windows.start_ns BETWEEN events.start_ns + 1e5 AND events.start_ns + duration_ns"
    )
    assert sql(profile, beyond) == []


def test_tasks_overlap_and_marks_and_counters_have_their_steps(tmp_path):
    with stepscope.profile(collectors=[]) as profile:
        first = stepscope.task("first", domain="io").start()
        second = stepscope.task("second").start()
        time.sleep(0.01)
        ending = threading.Thread(target=first.stop)
        ending.start()
        ending.join()
        stepscope.counter("loss", torch.tensor(0.5, requires_grad=True))
        profile.step()
        stepscope.mark("saved", "epoch", 3)
        stepscope.counter("loss", float("nan"))
        stepscope.counter("loss", -2)
        second.stop()
        unfinished = annotate("unfinished").start()
        profile.step()
    unfinished.stop()
    rows = sql(profile, "SELECT kind, name, domain, step, arguments, start_ns, start_ns + duration_ns FROM annotations")
    assert [row[:5] for row in rows] == [
        ("task", "first", "io", 0, None),
        ("task", "second", None, 0, None),
        ("mark", "saved", None, 1, '["epoch", 3]'),
        ("range", "unfinished", None, 1, None),
    ]
    assert rows[0][5] < rows[1][5] < rows[0][6] < rows[1][6]
    assert sql(profile, "SELECT step, value FROM counters") == [(0, 0.5), (1, None), (1, -2)]

    profile.load().export(tmp_path / "timeline.json")
    shown = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    assert [event["ph"] for event in shown if event["name"] == "second"] == ["b", "e"]
    assert [event["args"]["values"] for event in shown if event["name"] == "saved"] == [["epoch", 3]]
    assert [event["args"] for event in shown if event["name"] == "loss"] == [{"value": 0.5}, {"value": -2}]


def test_a_coroutine_is_timed_to_its_end():
    @annotate("waiting")
    async def wait():
        await asyncio.sleep(0.02)

    with stepscope.profile(collectors=[]) as profile:
        asyncio.run(wait())
    assert sql(profile, "SELECT kind, duration_ns > 19e6 FROM annotations") == [("task", True)]


def test_a_generator_is_a_range_each_time_that_it_runs():
    @annotate("producing")
    def produce():
        try:
            multiply((yield "first"))
            yield "second"
        except KeyError:
            multiply()
        return "done"

    with stepscope.profile() as profile:
        items = produce()
        assert (next(items), items.send(2)) == ("first", "second")
        torch.ones(2).sin()
        with pytest.raises(StopIteration, match="done"):
            items.throw(KeyError())
    assert parent_of(profile, "aten::mm") == ["producing"] * 3
    assert parent_of(profile, "aten::sin") == []


def test_a_counter_that_is_no_number_warns_and_the_job_goes_on():
    with pytest.warns(match="'loss' is not one number"), stepscope.profile(collectors=[]) as profile:
        stepscope.counter("loss", torch.ones(2))
        stepscope.counter("loss", None)
    assert sql(profile, "SELECT value FROM counters") == [(None,), (None,)]


def test_the_log_of_annotations_is_bounded_and_says_so(monkeypatch):
    monkeypatch.setattr(annotation_log, "MOST_RECORDS", 3)
    with stepscope.profile() as profile:
        for _ in range(5):
            with annotate("many"):
                pass
    assert sql(profile, "SELECT count(*) FROM annotations") == [(3,)]
    assert calls(profile)["many"] == 5
    assert "annotations_dropped" in str(profile.load().ops().warnings)


def test_a_decorator_without_a_name_is_refused():
    with pytest.raises(TypeError, match="name is a string"):
        annotate(multiply)


def test_torchscript_compiles_and_traces_as_usual_during_a_window():
    @annotate("decorated")
    def labelled(x):
        with torch.autograd.profiler.record_function("scripted"):
            return x.sin()

    def annotated(x):
        with annotate("traced", x):
            return x.cos()

    with stepscope.profile() as profile:
        torch.jit.script(labelled)(torch.ones(2))
        traced = torch.jit.trace(annotated, torch.ones(2))
    assert [node.kind() for node in traced.graph.nodes()] == ["aten::cos"]
    assert parent_of(profile, "aten::sin") == ["scripted"]
