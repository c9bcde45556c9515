"""Other tools' records of memory: allocator snapshots, torch's raw timeline, and the events of traces."""

import gzip
import json
import os
import pickle
from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import stepscope
from memory import made_snapshots as made
from memory.made_snapshots import FORWARD, MIB, MOVE, UPDATE, entry, free, segment, snapshot, write
from stepscope.cli.main import main
from support import TRACES, needs_traces, warning_counts

ONE_STEP = snapshot(
    [segment(0, (10, MOVE), (10, []), (4, None), (20, UPDATE), (6, None)), segment(100, (64, None))],
    [
        *free(10, 10, [made.frame(f"{made.LIBRARY}/optim/optimizer.py", 1, "zero_grad")]),
        entry("segment_alloc", 100, 64),
        entry("alloc", 100, 60, FORWARD),
        entry("alloc", 20, 4),  # autograd's thread has no frames
        entry("alloc", 10, 10),
        *free(20, 4),
        *free(100, 60),
        entry("alloc", 24, 20, UPDATE),
        entry("alloc", 44, 6, UPDATE),
        *free(44, 6, UPDATE),
    ],
)


def memory(path, **options):
    return stepscope.load(path).memory(**options)


def in_mib(sizes):
    return {name: size / MIB for name, size in sizes.items() if size}


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_hand_worked_snapshot_in_every_protocol(tmp_path, protocol):
    result = memory(write(tmp_path / "snapshot.pickle", ONE_STEP, protocol))
    assert [(row["category"], row["file"], row["line"], row["bytes"] / MIB) for row in result.rows] == [
        ("activations", "/app/model.py", 12, 60),
        ("gradients", None, None, 10),
        ("parameters", "/app/train.py", 40, 10),
        ("temporary", None, None, 4),
    ]
    assert (result.peak_bytes, result.reserved_bytes, result.device) == (84 * MIB, 114 * MIB, 0)
    first, last = result.timeline[0], result.timeline[-1]
    assert (first["gradients_bytes"], first["allocated_bytes"]) == (10 * MIB, 20 * MIB)
    assert (first["reserved_bytes"], last["optimizer_bytes"], last["allocated_bytes"]) == (50 * MIB, 20 * MIB, 40 * MIB)
    gaps = result.fragmentation
    assert [gaps[f"{key}_bytes"] / MIB for key in ("stranded", "releasable", "largest_free")] == [10, 64, 64]
    assert gaps["share"] == 10 / 114
    assert warning_counts(result).keys() == {"history_starts_mid_run", "categories_inferred"}


def test_a_history_from_the_start_is_not_said_to_start_mid_run(tmp_path):
    data = snapshot([segment(0, (2, None))], [entry("segment_alloc", 0, 2), entry("alloc", 0, 2), *free(0, 2)])
    assert "history_starts_mid_run" not in warning_counts(memory(write(tmp_path / "s.pickle", data)))


def test_compressed_renamed_and_by_rank(tmp_path):
    (tmp_path / "packed").write_bytes(gzip.compress(pickle.dumps(ONE_STEP)))
    assert memory(tmp_path / "packed").peak_bytes == 84 * MIB
    write(tmp_path / "rank0.pickle", snapshot([segment(0, (1, []))]))
    write(tmp_path / "rank1.pkl", ONE_STEP)
    assert (memory(tmp_path).rank, memory(tmp_path).peak_bytes) == (1, 84 * MIB)
    assert memory(tmp_path, rank=0).peak_bytes == MIB


def test_each_gpu_has_its_own_peak(tmp_path):
    data = snapshot(
        [segment(0, (8, [])), segment(50, (30, None), device=1)], [], [entry("alloc", 50, 30), *free(50, 30)]
    )
    path = write(tmp_path / "s.pickle", data)
    assert [(each["device"], each["peak_bytes"] / MIB) for each in memory(path).histories] == [(1, 30), (0, 8)]
    assert memory(path, device=0).peak_bytes == memory(path, device="cuda:0").peak_bytes == 8 * MIB


def test_a_bare_list_of_segments_in_the_layout_of_2022(tmp_path):
    block = {"size": 1024, "state": "active_allocated", "history": [{"real_size": 1000, "frames": FORWARD}]}
    result = memory(write(tmp_path / "s.pickle", [{"address": 4096, "total_size": 1024, "blocks": [block]}]))
    assert [(row["category"], row["line"], row["bytes"]) for row in result.rows] == [("activations", 12, 1000)]
    assert result.fragmentation["rounding_bytes"] == 24 and "no_history" in warning_counts(result)


def test_a_block_that_another_stream_still_uses_is_alive(tmp_path):
    requested, completed = free(0, 5)
    trace = [entry("alloc", 0, 5), requested, entry("alloc", 5, 5), completed, *free(5, 5)]
    assert memory(write(tmp_path / "s.pickle", snapshot([segment(0, (10, None))], trace))).peak_bytes == 10 * MIB


def test_a_failed_request(tmp_path, capsys):
    failed = {"action": "oom", "size": 900 * MIB, "device_free": MIB, "frames": FORWARD}
    data = snapshot([segment(0, (10, MOVE), (60, None))], [entry("alloc", 10, 60, FORWARD), failed, *free(10, 60)])
    failure = memory(write(tmp_path / "s.pickle", data)).out_of_memory
    assert (failure["requested_bytes"], failure["line"], failure["device"]) == (900 * MIB, 12, 0)
    assert in_mib(failure["categories"]) == {"parameters": 10, "activations": 60}
    assert main(["summary", str(tmp_path / "s.pickle")]) == 0
    assert capsys.readouterr().out.startswith("Out of memory on GPU 0: a request for 900 MiB failed")


def test_a_first_request_that_failed(tmp_path, capsys):
    path = write(tmp_path / "s.pickle", snapshot([], [{"action": "oom", "size": 900 * MIB, "frames": FORWARD}]))
    for command in ("memory", "summary"):
        assert main([command, str(path)]) == 0
        assert "a request for 900 MiB failed" in capsys.readouterr().out


def test_a_file_name_that_is_not_text(tmp_path):
    data = snapshot([segment(0, (1, [made.frame("/app/\udcff.py", 3, "main")]))])
    assert memory(write(tmp_path / "s.pickle", data)).rows[0]["file"] == "/app/?.py"


def test_a_snapshot_beside_a_trace_is_said_to_be_left_out(tmp_path):
    (tmp_path / "raw.json").write_text("[[5, 2, 512, 4]]")
    write(tmp_path / "s.pickle", ONE_STEP)
    assert (memory(tmp_path).peak_bytes, warning_counts(memory(tmp_path))) == (512, {"file_skipped": 1})


def test_the_export_has_a_counter_for_each_category(tmp_path):
    stepscope.load(write(tmp_path / "s.pickle", ONE_STEP)).export(tmp_path / "out.json")
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    assert max(each["args"]["bytes"] for each in events if each["name"] == "activations on device 0") == 60 * MIB


def test_lost_frees_never_pass_for_more_memory_than_the_card_has(tmp_path):
    again = snapshot([segment(0, (80, []))], [entry("alloc", 0, 80)] * 3)
    result = memory(write(tmp_path / "again.pickle", again))
    assert (result.peak_bytes, warning_counts(result)["frees_missing"]) == (80 * MIB, 2)
    overlapping = snapshot([segment(0, (80, None))], [entry("alloc", 0, 80), entry("alloc", 1, 30)])
    assert "peak_exceeds_capacity" in warning_counts(memory(write(tmp_path / "overlapping.pickle", overlapping)))


def test_a_long_history_is_thinned_for_drawing_and_keeps_its_peak(tmp_path):
    trace = [
        each
        for at in range(5000)
        for size in [99 if at == 3333 else 1]
        for each in (entry("alloc", 0, size), *free(0, size))
    ]
    result = memory(write(tmp_path / "s.pickle", snapshot([segment(0, (99, None))], trace)))
    assert len(result.timeline) <= 1000
    assert max(point["allocated_bytes"] for point in result.timeline) == result.peak_bytes == 99 * MIB


class _MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def refusal(path, capsys):
    assert main(["memory", str(path)]) == 2
    printed = capsys.readouterr()
    assert printed.out == "" and printed.err.count("\n") == 1
    return printed.err


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_pickle_that_names_code_is_refused_and_none_of_it_runs(tmp_path, capsys, protocol):
    path = write(tmp_path / "s.pickle", ONE_STEP | {"extra": _MakesAFolder(tmp_path / "made")}, protocol)
    assert "names code (posix.mkdir)" in refusal(path, capsys)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("kept", [1, 2, 20, 400, -1])
def test_a_cut_pickle(tmp_path, capsys, kept):
    (tmp_path / "s.pickle").write_bytes(pickle.dumps(ONE_STEP)[:kept])
    assert "cut short" in refusal(tmp_path / "s.pickle", capsys)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"weights": [1.0]}, "it lacks 'segments'"),
        (7, "not a memory snapshot"),
        (snapshot([]), "the snapshot is empty"),
        (snapshot([], [entry("alloc", 0, -1)]), "is no size"),
        (snapshot([], [entry("alloc", 0, 1) | {"size": "1"}]), "not a memory snapshot"),
    ],
)
def test_a_pickle_of_something_else(tmp_path, capsys, data, cause):
    assert cause in refusal(write(tmp_path / "s.pickle", data), capsys)


@needs_traces
@pytest.mark.parametrize("name", ["bcrafton-2026", "magma-2026", "wedson-train"])
def test_public_snapshots_equal_a_plain_replay(name):
    path = TRACES / "memory" / f"cs336-{name}.pickle"
    (peak, at_start), result = made.replayed_peak(path), memory(path)
    assert result.peak_bytes == sum(row["bytes"] for row in result.rows) == peak < result.reserved_bytes
    assert result.timeline[0]["allocated_bytes"] == at_start
    assert warning_counts(result).keys() == {"history_starts_mid_run", "categories_inferred"}
    assert {row["file"][-3:] for row in result.rows if row["file"]} == {".py"}
    assert not any("site-packages" in (row["file"] or "") for row in result.rows)


@needs_traces
def test_the_public_raw_timeline():
    path = TRACES / "memory" / "hta-memory-timeline.raw.json.gz"
    rows, profile = json.loads(gzip.decompress(path.read_bytes())), stepscope.load(path)
    assert profile.memory().peak_bytes == max(accumulate(row[2] for row in rows))
    moment = sorted({row[0] for row in rows})[744]
    alive = f"coalesce(start_ns, 0) <= {moment} AND coalesce(end_ns > {moment}, true)"
    found = profile.sql(f"SELECT category, sum(bytes) AS bytes FROM blocks WHERE {alive} GROUP BY 1").rows
    # As HolisticTraceAnalysis publishes them.
    assert {row["category"]: row["bytes"] for row in found} == {
        "parameters": 102440608,
        "optimizer": 102228128,
        "inputs": 19395584,
        "activations": 2618160128,
        "gradients": 58417152,
        "temporary": 41811968,
        "unknown": 25494440,
    }


def test_torchs_other_timeline_and_a_cut_one_are_refused(tmp_path, capsys):
    (tmp_path / "sizes.json").write_text("[[1, 2], [[0, 5], [0, 6]]]")
    assert "ends in raw.json.gz" in refusal(tmp_path / "sizes.json", capsys)
    (tmp_path / "cut.json").write_text("[[1, 2, 512, 4], [2, 4, -5")
    assert "cut short" in refusal(tmp_path / "cut.json", capsys)


@needs_traces
@pytest.mark.parametrize(
    "name",
    [
        *("tl-h100-bert", "tl-h100-timesformer", "tl-mi300-qwen", "tl-normalization", "tl-sglang-decode-capture"),
        "tb-resnet50-2021-06-workers4/span1",
    ],
)
@pytest.mark.slow(keep=2)
def test_public_traces_peak_where_their_own_events_do(name):
    path = TRACES / "kineto" / f"{name}.json.gz"
    events = [
        each for each in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"] if each["name"] == "[memory]"
    ]
    on_gpu = [each["args"] for each in sorted(events, key=lambda each: each["ts"]) if each["args"]["Device Type"]]
    totals = [each["Total Allocated"] for each in on_gpu if "Total Allocated" in each]
    result = memory(path)
    assert result.peak_bytes == max(totals or accumulate(each["Bytes"] for each in on_gpu))
    assert sum(row["bytes"] for row in result.rows) == result.peak_bytes
    assert min(row["bytes"] for row in result.rows) > 0
    assert result.peak_reserved_bytes == (max(each["Total Reserved"] for each in on_gpu) if totals else None)
    assert "history_starts_mid_run" in warning_counts(result)


def test_a_trace_of_torchs_with_a_failed_request(tmp_path):
    with torch.profiler.profile(profile_memory=True) as profile:
        kept = torch.empty(1000)
        with pytest.raises(RuntimeError):
            torch.empty(1 << 50)
        del kept
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    result = memory(tmp_path / "trace.json")
    assert (result.out_of_memory["requested_bytes"], result.out_of_memory["alive_bytes"]) == (4 << 50, 4000)
    assert result.peak_bytes == 4000


@settings(max_examples=25, deadline=None)
@given(st.lists(st.integers(0, 7), min_size=1, max_size=60), st.sets(st.integers(0, 7)), st.booleans())
@pytest.mark.slow
def test_any_history_of_a_trace_peaks_as_a_plain_replay_does(tmp_path_factory, turns, earlier, has_addresses):
    """Each turn allocates a slot or frees it. Some are taken before the trace begins."""
    sizes, alive, events, levels = [512 * (1 + slot % 3) for slot in range(8)], set(earlier), [], [0]
    for time, slot in enumerate(turns):
        change = -sizes[slot] if slot in alive else sizes[slot]
        alive ^= {slot}
        levels.append(levels[-1] + change)
        args = {"Bytes": change, "Device Type": 1, "Device Id": 0}
        if has_addresses:
            args |= {"Addr": 4096 * (slot + 1), "Total Allocated": sum(sizes[each] for each in alive)}
        events.append({"ph": "i", "name": "[memory]", "pid": 1, "tid": 1, "ts": 100 + time // 3, "args": args})
    events.append({"ph": "X", "cat": "cpu_op", "name": "aten::add", "pid": 1, "tid": 1, "ts": 1, "dur": 1})
    path = tmp_path_factory.mktemp("trace") / "trace.json"
    path.write_text(json.dumps({"traceEvents": events}))
    at_start = sum(sizes[slot] for slot in earlier)
    if not has_addresses:  # then only a free that finds no block of its size shows an earlier one
        changes = [event["args"]["Bytes"] for event in events[:-1]]
        at_start = -sum(min(accumulate((c for c in changes if abs(c) == size), initial=0)) for size in set(sizes))
    result = memory(path)
    assert result.peak_bytes == sum(row["bytes"] for row in result.rows) == at_start + max(levels)
