"""The Python interface and the drop-ins on a real GPU."""

import time

import pytest
import torch

import stepscope
from profiles import calls, sql
from stepscope.compat import torch_profiler

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture
def x():
    matrix = torch.ones(512, 512, device="cuda")
    (matrix @ matrix).sum().item()
    return matrix


def test_a_window_of_kernels_alone_has_no_operators(x):
    with stepscope.profile(schedule=[(stepscope.Operators(), 0, 1), (stepscope.DeviceOnly(), 1, 2)]) as profile:
        for _ in range(2):
            x.sin()
            profile.step()
    assert calls(profile)["aten::sin"] == 1
    query = "SELECT step, operator IS NOT NULL FROM device_events WHERE kind = 'kernel' ORDER BY step"
    assert sql(profile, query) == [(0, True), (1, False)]


def test_a_pause_holds_no_kernels_and_is_not_idle_time(x):
    with stepscope.profile() as profile:
        x.sin()
        profile.pause()
        x.cos()
        time.sleep(0.2)
        profile.resume()
        x.sin()
    (device,) = profile.load().device().rows
    assert (device["kernels"], device["idle_ns"]) == (2, 0)


def test_ranges_are_charged_their_kernels_in_backward_too(x):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.sin()

        @staticmethod
        def backward(ctx, gradient):
            return gradient.cos()

    with stepscope.wrap(Sine, "forward"), stepscope.wrap(Sine, "backward"), stepscope.profile() as profile:
        Sine.apply(x.requires_grad_()).sum().backward()
    assert sql(profile, "SELECT device_ns > 0 FROM events WHERE name LIKE 'Sine.%'") == [(True,), (True,)]


def test_the_memory_collector_sees_the_device(x):
    with stepscope.profile(collectors=stepscope.Memory()) as profile:
        x.sin()
    assert sql(profile, "SELECT bytes FROM allocations WHERE device = 0 ORDER BY time_ns") == [(1 << 20,), (-1 << 20,)]


def test_the_drop_in_has_torchs_kernels_and_calls(x):
    def rows(make_profile):
        with make_profile() as profile:
            for _ in range(3):
                x.sin()
            torch.cuda.synchronize()
        averages = profile.key_averages()
        return {(row.key, row.count, row.self_device_time_total > 0) for row in averages if "sin" in row.key}

    assert rows(torch_profiler.profile) == rows(torch.profiler.profile)
    assert [row[1:] for row in rows(torch_profiler.profile)] == [(3, True)] * 2  # the operator and its kernel
