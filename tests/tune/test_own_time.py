"""The time that a trial spends following its steps is left out of its laps."""

from types import SimpleNamespace

import pytest

from stepscope.capture.process import patches
from stepscope.capture.trial import own_time


@pytest.mark.parametrize(("gpu_is_behind", "expected"), [(False, [30 + 20 + 5, 7]), (True, [5, 0])])
def test_listeners_are_timed_once_unless_a_gpu_works_on_meanwhile(monkeypatch, gpu_is_behind, expected):
    clock, own, laps = [1], own_time.OwnTime(), []

    def spend(ns):
        clock[0] += ns

    def end_a_lap(*_):
        spend(5)
        laps.append(own.take())
        spend(1000)  # The launcher lets others take their turns.
        own.take()
        spend(7)

    monkeypatch.setattr(own_time, "perf_counter_ns", lambda: clock[0])
    monkeypatch.setattr(patches, "call_listener", patches.call_listener)
    device = SimpleNamespace(is_running=True, is_behind=lambda: gpu_is_behind)
    watch = SimpleNamespace(device=device, mark_step=end_a_lap, begin_compiled=None, _end=lambda *_: spend(20))
    model = patches.Patches(pytest.fail).wrapper(lambda: spend(400), lambda *_: spend(30) or watch._end)
    own.follow(watch)
    model()
    watch.mark_step()
    assert [*laps, own.take()] == expected
