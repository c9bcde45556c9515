"""Timing by CUDA events, against a simulated stream. tests/gpu does the same on a real one."""

import json
from collections import defaultdict

import pytest
import torch

import stepscope
from stepscope.capture.process.log import Log
from stepscope.capture.torch_internals import cuda, features, graph_captures
from stepscope.capture.watching import device_clock
from stepscope.capture.watching.device_clock import DeviceClock
from stepscope.contract.layout import Call

MS = 1_000_000
START = 1_700_000_000_000 * MS
DEVICE_MEMORY = cuda.device_memory


class Stream:
    """Runs queued work in order. Its events offer no way to wait."""

    def __init__(self):
        self.host = self.busy_until = START

    def launch(self, host_ms, device_ms):
        self.busy_until = max(self.busy_until, self.host) + device_ms * MS
        self.host += host_ms * MS


class Event:
    def record(self, stream):
        self.stream, self.passed_at = stream, max(stream.host, stream.busy_until)

    def query(self):
        return self.passed_at <= self.stream.host

    def elapsed_time(self, later):
        assert self.query() and later.query()
        return (later.passed_at - self.passed_at) / MS


@pytest.fixture
def stream(monkeypatch):
    stream = Stream()
    monkeypatch.setattr(cuda, "stream_getter", lambda device: lambda: stream)
    monkeypatch.setattr(device_clock, "_spare_by_device", defaultdict(list))
    monkeypatch.setattr(cuda, "new_timing_event", Event)
    monkeypatch.setattr(features, "GPU_TIMER", features.Feature("gpu_timer", "", ()))
    monkeypatch.setattr(cuda, "device_memory", lambda device: (1 << 20, 2 << 20))
    return stream


def clock_of(log):
    clock = DeviceClock(log)
    clock.is_sought = True
    clock.follow(0)
    return clock


def steps_of(stream, folder, blocking_read, slower_from=None, only_memory=False):
    """The host spends 5 ms loading and 1 ms on each other phase; the device 20, 40 and 4 ms on those."""
    (folder / "run.json").write_text(json.dumps({"format": "stepscope-run", "format_version": 1}))
    log = Log(str(folder / "processes" / "host-1" / "watch.jsonl"))
    log.add(("facts", {"start_ns": START, "device_name": "NVIDIA H200"}))
    clock = clock_of(log)
    for step in range(20):
        if step == slower_from:
            news = {"start_ns": stream.host, "end_ns": stream.host + 1, "saved": True, "only_memory": only_memory}
            log.add(("windows", {"window": 0, "has_trace": False, "has_lines": False} | news))
        stream.launch(10 * (step >= (slower_from or 20)), 0)
        for call, *lengths in (
            (Call.FETCH, 5, 0),
            (Call.FORWARD, 1, 20),
            (Call.BACKWARD, 1, 40),
            (Call.OPTIMIZER, 1, 4),
        ):
            clock.mark(start := stream.host)
            stream.launch(*lengths)
            clock.mark(stream.host)
            log.add(("calls", (call, 1, start, stream.host, 3, 8)))
        if blocking_read:
            stream.host = stream.busy_until
    stream.host = stream.busy_until
    clock.read(stream.host)
    log.flush()
    return stepscope.load(folder).summary()


@pytest.mark.parametrize(("blocking_read", "input_ms"), [(True, 5), (False, 0)], ids=["synced", "running ahead"])
def test_phases_last_as_long_as_the_device_took(stream, tmp_path, blocking_read, input_ms):
    summary = steps_of(stream, tmp_path, blocking_read)
    assert (summary.clock, summary.step_ns, summary.peak_device_bytes) == ("device", (64 + input_ms) * MS, 2 << 20)
    assert [time // MS for time in summary.phases.values()] == [input_ms, 20, 40, 4, 0]


@pytest.mark.parametrize(("blocking_read", "kinds"), [(True, ["input_wait"]), (False, [])], ids=["synced", "hidden"])
def test_loading_is_a_finding_only_if_the_device_waits_for_it(stream, tmp_path, blocking_read, kinds):
    assert [finding["kind"] for finding in steps_of(stream, tmp_path, blocking_read).findings] == kinds


def test_nothing_is_recorded_into_a_graph_being_captured(stream, monkeypatch, tmp_path):
    monkeypatch.setattr(graph_captures, "is_on_this_stream", lambda: True)
    summary = steps_of(stream, tmp_path, blocking_read=False)
    assert (summary.clock, summary.step_ns) == ("host", 8 * MS)


def test_a_capture_is_not_spoilt_by_a_query(stream, monkeypatch, tmp_path):
    clock = clock_of(log := Log(str(tmp_path / "watch.jsonl")))
    stream.launch(0, 5)
    clock.mark(stream.host)
    monkeypatch.setattr(graph_captures, "is_on_this_stream", lambda: True)
    monkeypatch.setattr(Event, "query", lambda _: pytest.fail("an event was queried"))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: pytest.fail("the stream was queried"))
    clock.read(stream.host)
    assert not cuda.comes_to_rest()
    log.flush()
    assert "notices" not in (tmp_path / "watch.jsonl").read_text()


def test_an_allocator_without_figures_costs_only_the_figures(stream, monkeypatch, tmp_path):
    def refuse(device):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")

    monkeypatch.setattr(cuda, "device_memory", DEVICE_MEMORY)
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", refuse)
    summary = steps_of(stream, tmp_path, blocking_read=True)
    assert (summary.clock, summary.step_ns, summary.peak_device_bytes) == ("device", 69 * MS, None)
    monkeypatch.setattr(cuda, "is_in_use", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert cuda.device_in_use() == 1


@pytest.mark.parametrize(("slower_from", "only_memory"), [(None, False), (8, False), (8, True)])
def test_steps_that_stay_slower_after_a_window_are_reported(stream, tmp_path, slower_from, only_memory):
    summary = steps_of(stream, tmp_path, blocking_read=True, slower_from=slower_from, only_memory=only_memory)
    messages = [each["message"] for each in summary.warnings if each["code"] == "slower_after_window"]
    expected = ["Steps took 69.0 ms before the profiled steps and 79.0 ms after them"] if slower_from else []
    assert [message.partition(". torch")[0] for message in messages] == expected
