"""A CUDA graph of three known kernels, replayed."""

import pytest
import torch

import stepscope
from profiles import sql

OURS = "kernels.kind = 'kernel' AND regexp_matches(kernels.name, '(sin|cos|exp)_kernel')"


@pytest.fixture
def work():
    x = torch.ones(512, 256, device="cuda")
    x.sin_().cos_().exp_().sum().item()
    return lambda: x.sin_().cos_().exp_()


def replayed(graph):
    with stepscope.profile() as profile:
        for _ in range(4):
            graph.replay()
            profile.step()
    return profile


def test_each_replay_has_its_kernels_in_its_own_step(work):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    query = f"""
        SELECT kernels.step, events.name, count(*) FROM device_events kernels
        JOIN events ON events.id = kernels.launch WHERE {OURS} GROUP BY ALL ORDER BY 1
    """
    assert sql(replayed(graph), query) == [(step, "cudaGraphLaunch", 3) for step in range(4)]


def test_replayed_kernels_get_the_operators_of_their_capture(work, tmp_path):
    with torch.profiler.profile(record_shapes=True) as capture, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    capture.export_chrome_trace(str(tmp_path / "capture.json"))
    profile = stepscope.load(replayed(graph).folder, graph_capture=tmp_path / "capture.json")
    query = f"""
        SELECT events.name FROM device_events kernels JOIN events ON events.id = kernels.operator
        WHERE {OURS} ORDER BY kernels.start_ns
    """
    assert [row["name"] for row in profile.sql(query).rows] == ["aten::sin_", "aten::cos_", "aten::exp_"] * 4


def test_a_profile_that_ends_during_a_capture_does_not_spoil_it():
    x = torch.zeros(4, device="cuda")
    profile = stepscope.profile(schedule=[(stepscope.Operators(), 5, 6)]).start()
    profile.step()  # from here on the GPU is timed
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        x.add_(1)
        profile.stop()
    assert sql(replayed(graph), "SELECT count(*) FROM device_events WHERE name LIKE '%add%'") == [(4,)]
