"""Device time and the causes of idleness, worked out by hand."""

from reading.made_traces import US, annotation, call, copy, kernel, load, op, ops_by_name, select
from support import warning_counts


def in_us(profile, *keys):
    (row,) = profile.device().rows
    return tuple(row[f"{key}_ns"] / US for key in keys)


def idle(profile):
    (row,) = profile.device().rows
    return {cause: row[f"idle_{cause}_ns"] / US for cause in ("host", "sync", "launch", "unknown")}


def test_a_late_launch_is_the_hosts_fault_until_it_is_made(tmp_path):
    profile = load(tmp_path, [call(0, 5, 1), kernel(10, 20, 1), call(130, 5, 2), kernel(138, 20, 2)])
    assert idle(profile) == {"host": 100, "sync": 0, "launch": 8, "unknown": 0}


def test_a_gap_before_work_already_queued_is_launch_delay(tmp_path):
    profile = load(tmp_path, [call(0, 5, 1), call(6, 5, 2), kernel(10, 20, 1), kernel(33, 20, 2)])
    assert idle(profile) == {"host": 0, "sync": 0, "launch": 3, "unknown": 0}


def after_a_sync(sync_at):
    sync = call(sync_at, 1015 - sync_at, 2, "cudaStreamSynchronize")
    return [call(0, 5, 1), kernel(10, 1000, 1), sync, call(1310, 5, 3), kernel(1320, 20, 3)]


def test_a_sync_that_kept_the_host_from_running_ahead_is_blamed(tmp_path):
    assert idle(load(tmp_path, after_a_sync(20))) == {"host": 0, "sync": 300, "launch": 10, "unknown": 0}


def test_a_sync_is_blamed_for_no_more_than_it_waited(tmp_path):
    assert idle(load(tmp_path, after_a_sync(970))) == {"host": 260, "sync": 40, "launch": 10, "unknown": 0}


def test_a_sync_on_a_device_already_idle_is_not_blamed(tmp_path):
    assert idle(load(tmp_path, after_a_sync(1012))) == {"host": 300, "sync": 0, "launch": 10, "unknown": 0}


def test_a_gap_before_work_without_a_launch_has_no_known_cause(tmp_path):
    profile = load(tmp_path, [call(0, 5, 1), kernel(10, 20, 1), kernel(70, 20, 2)])
    assert idle(profile) == {"host": 0, "sync": 0, "launch": 0, "unknown": 40}
    assert profile.ops().unattributed_device_ns == 20 * US


def test_a_gap_on_one_stream_is_not_idle_while_another_works(tmp_path):
    profile = load(tmp_path, [kernel(0, 10), kernel(50, 10), kernel(5, 40, stream=8)])
    assert in_us(profile, "span", "busy", "idle") == (60, 55, 5)


def test_communication_and_copies_count_only_where_exposed(tmp_path):
    events = [kernel(0, 100), kernel(60, 90, name="ncclDevKernel_AllReduce", stream=8), copy(140, 30, stream=9)]
    profile = load(tmp_path, [*events, kernel(200, 5, name="Memset (Device)", category="gpu_memset")])
    assert in_us(profile, "compute", "exposed_comm", "exposed_copy", "idle", "span") == (105, 50, 20, 30, 205)
    assert profile.device().rows[0]["kernels"] == 2


def test_launches_whose_kernels_vanished_are_counted(tmp_path):
    events = [call(100 * n, 5, n) for n in range(50)] + [kernel(100 * n + 10, 20, n) for n in range(10, 50)]
    result = load(tmp_path, events).device()
    assert result.rows[0]["kernels"] == 40
    assert warning_counts(result) == {"launches_without_kernel": 10}


def test_a_kernel_that_outlasts_its_successors_is_flagged(tmp_path):
    events = [kernel(0, 1_600_000), *(kernel(100 * n, 50) for n in range(1, 101))]
    assert warning_counts(load(tmp_path, events).device())["impossible_durations"] == 1


def test_the_small_overlap_of_a_dependent_launch_is_legal(tmp_path):
    events = [call(0, 1, 1), call(2, 1, 2), call(4, 1, 3), kernel(10, 52, 1), kernel(60, 50, 2), kernel(110, 5, 3)]
    profile = load(tmp_path, events)
    assert profile.device().warnings == []
    assert in_us(profile, "busy") == (105,)


def test_a_kernel_ahead_of_its_launch_stays_linked_and_the_skew_is_told(tmp_path):
    profile = load(tmp_path, [kernel(0, 5), op("aten::mm", 90, 30), call(100, 5, 1), kernel(97, 20, 1)])
    assert ops_by_name(profile)["aten::mm"]["self_device_ns"] == 20 * US
    (skew,) = [each for each in profile.device().warnings if each["code"] == "kernel_before_launch"]
    assert skew["count"] == 1 and "3.0 us" in skew["message"]
    assert idle(profile) == {"host": 92, "sync": 0, "launch": 0, "unknown": 0}


def test_every_kernel_of_a_graph_belongs_to_its_one_launch(tmp_path):
    host = [annotation("ProfilerStep#4", 0, 200), call(5, 10, 1, "cudaGraphLaunch")]
    host += [call(20, 120, 2, "cudaDeviceSynchronize")]
    profile = load(tmp_path, host + [kernel(30 + 22 * n, 20, 1) for n in range(5)])
    assert select(profile, "SELECT step, count(*) FROM device_events GROUP BY step, launch") == [(4, 5)]
    assert ops_by_name(profile)["cudaGraphLaunch"]["self_device_ns"] == 100 * US
    assert idle(profile) == {"host": 0, "sync": 0, "launch": 8, "unknown": 0}
    assert profile.device().warnings == []


def test_an_annotation_on_the_device_is_not_device_time(tmp_path):
    host = [annotation("block", 0, 50), op("aten::mm", 5, 30), call(10, 5, 1)]
    drawn = kernel(20, 10_000, name="block", category="gpu_user_annotation")
    profile = load(tmp_path, [*host, drawn, kernel(20, 10_000, 1)])
    assert in_us(profile, "busy") == (10_000,)
    assert sum(row["self_device_ns"] for row in profile.ops().rows) == 10_000 * US
    assert ops_by_name(profile)["block"]["total_device_ns"] == 10_000 * US
    assert [(row["name"], row["share"]) for row in profile.summary().ops] == [("aten::mm", 1)]


def test_without_a_device_its_time_is_unknown_and_not_zero(tmp_path):
    profile = load(tmp_path, [op("aten::mm", 0, 10)])
    assert ops_by_name(profile)["aten::mm"]["self_device_ns"] is None
    assert (profile.device().rows, warning_counts(profile.device())) == ([], {"no_device": 1})


def test_without_launch_calls_a_steps_idle_time_has_no_known_cause(tmp_path):
    events = []
    for step in range(4):
        start = 100 * step
        events += [
            annotation(f"ProfilerStep#{step}", start, 100),
            op("aten::mm", start + 5, 10),
            kernel(start + 20, 60),
        ]
    (device,) = load(tmp_path, events).summary().devices_per_step
    assert (device["idle_host_ns"], device["idle_unknown_ns"]) == (0, 40 * US)
